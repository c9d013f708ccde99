"""Notices the writes that no version counts, between a call of the model and its backward pass."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from mtier import _torch
from mtier._weak import WeakSet
from mtier.training._optimizer_offloader import parameters_of


class Watcher(Protocol):
    def note_alias(self, data: torch.Tensor) -> None:
        """The program has taken this `.data`, which has a version counter of its own."""

    def note_replaced(self, tensor: torch.Tensor) -> None:
        """Its `.data` has been set."""

    def note_exposed(self, tensor: torch.Tensor) -> None:
        """The program is about to get a NumPy array over it."""

    def note_stepped(self, weights: Iterable[torch.Tensor]) -> None:
        """An optimizer has written them, and a fused one counts no versions."""


_watchers: WeakSet[Watcher] = WeakSet()
_undo = contextlib.ExitStack()
_NUMPY: Any = torch.Tensor.numpy


# On the class these give PyTorch's own attributes, by which torch functions know them.
class _Data:
    def __get__(self, tensor: torch.Tensor | None, kind: type) -> Any:
        if tensor is None:
            return _torch.DATA
        data = _torch.get_data(tensor)
        for watcher in _watchers:
            watcher.note_alias(data)
        return data

    def __set__(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        _torch.DATA.__set__(tensor, data)
        for watcher in _watchers:
            watcher.note_replaced(tensor)


class _Numpy:
    def __get__(self, tensor: torch.Tensor | None, kind: type) -> Any:
        for watcher in _watchers:
            if tensor is not None:
                watcher.note_exposed(tensor)
        return _NUMPY.__get__(tensor, kind)


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for watcher in filter(None, _watchers):
        watcher.note_stepped(each for each in parameters_of(optimizer) if each.grad is not None)


def watch(watcher: Watcher) -> None:
    if "data" not in vars(torch.Tensor):
        for name, stand_in in (("data", _Data()), ("numpy", _Numpy())):
            setattr(torch.Tensor, name, stand_in)
            _undo.callback(delattr, torch.Tensor, name)
        _undo.enter_context(register_optimizer_step_post_hook(_after_step))
    _watchers.add(watcher)


def forget(watcher: Watcher) -> None:
    _watchers.discard(watcher)
    if not len(_watchers):
        _undo.close()
