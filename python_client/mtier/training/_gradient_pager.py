"""Sends gradients to a bank as backward makes them."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch.utils.hooks import RemovableHandle

from mtier import _torch
from mtier._weak import WeakSet, WeakValues
from mtier.bank_info import BankRef
from mtier.training import _replicas, _storage
from mtier.training._paged_tensor import PagedTensor
from mtier.training._pager import PagedStorage
from mtier.training._storage import Storage
from mtier.training._weight_pager import UseOrder, WeightPager
from mtier.training.stats import TransferStats


class GradientPager(WeightPager):
    """A gradient becomes a paged tensor, which accumulation and clipping then use like a weight.

    Autograd still holds a gradient during its hook, so each one leaves when the next arrives.
    """

    def __init__(self, bank: BankRef, stats: TransferStats) -> None:
        super().__init__(bank, "gradients", stats)
        #: Those whose gradients are paged.
        self.parameters: WeakSet[torch.Tensor] = WeakSet()
        #: By the id of the parameter.
        self._hooks: dict[int, RemovableHandle] = {}
        #: By the parameter's place in the model.
        self._gradients: WeakValues[int, PagedStorage] = WeakValues()
        self._is_ordered = True
        _replicas.listeners.add(self)

    def start(self, parameter: torch.Tensor, place: int) -> None:
        """From now on its gradient is paged."""
        self.parameters.add(parameter)
        hook = functools.partial(self._page, place)
        self._hooks[id(parameter)] = parameter.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
        hook(parameter)

    def stop(self, parameter: torch.Tensor) -> None:
        """From now on its gradient is ordinary."""
        if isinstance(gradient := parameter.grad, PagedTensor) and gradient.paged.pager is self:
            parameter.grad = gradient.on(self.take(gradient.paged))
        self._hooks.pop(id(parameter)).remove()
        self.parameters.discard(parameter)

    def before_replicating(self) -> None:
        """DDP takes the addresses of gradients, and keeps a copy of them all in any case."""
        replicated = _replicas.replicated()
        for parameter in self.parameters:
            if id(parameter) in replicated:
                self.stop(parameter)

    def use(self, used: Sequence[PagedStorage]) -> list[Storage]:
        with self.lock:
            if not self._is_ordered:
                found = map(self._gradients.get, sorted(self._gradients.keys()))
                self.order, self._is_ordered = UseOrder(filter(None, found)), True
            return super().use(used)

    def _page(self, place: int, parameter: torch.Tensor) -> None:
        # A dispatch mode is not to take the pager's own operations for the model's.
        with self.lock, _torch.no_dispatch():
            if parameter.grad is not None and _storage.is_pageable(parameter.grad):
                parameter.grad = gradient = PagedTensor.adopt(self, parameter.grad)
                self._gradients[place], self._is_ordered = gradient.paged, False
            self.after_write()
