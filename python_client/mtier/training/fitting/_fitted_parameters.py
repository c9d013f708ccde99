"""The weights and gradients of fitted models, any of which may be streamed."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from mtier import _graphs, _torch
from mtier._weak import WeakSet
from mtier.bank_info import BankRef
from mtier.errors import MTierOutOfMemoryError
from mtier.training import _replicas, _storage, _unmovable
from mtier.training._gradient_pager import GradientPager
from mtier.training._paged_tensor import PagedTensor, storages_in
from mtier.training._util import overriding
from mtier.training._weight_pager import UseOrder, WeightPager
from mtier.training._weight_store import (
    WeightSelection,
    hook_state_dicts,
    is_hooked,
    make_ordinary,
    store,
    tensors_of,
)
from mtier.training.fitting._placement import Share


class Movable(NamedTuple):
    """A weight with its storage's size, or a parameter with its gradient's."""

    parameter: weakref.ref[torch.Tensor]
    size: int


def _alive(movables: Iterable[Movable]) -> list[torch.Tensor]:
    return [p for each in movables if (p := each.parameter()) is not None]


class FittedParameters:
    """It holds the models weakly."""

    def __init__(self, device: torch.device, bank: BankRef) -> None:
        #: In the models' order.
        self.weights: list[Movable] = []
        self.gradients: list[Movable] = []
        self.all: WeakSet[torch.Tensor] = WeakSet()
        self._device = device
        self._models: WeakSet[nn.Module] = WeakSet()
        #: Those that are still to move to the device.
        self._arriving: WeakSet[nn.Module] = WeakSet()
        self._weight_pager = WeightPager(bank)
        self._gradient_pager = GradientPager(bank, self._weight_pager.stats)
        self._hooks: list[RemovableHandle] = []
        self._seen: object = None
        #: The places of those that are streamed. The weights' is None if the lists have changed.
        self._streamed_weights: Collection[int] | None = None
        self._staying_weights = 0
        self._staying_gradients: list[Movable] = []
        self._streamed_gradients = self._gradient_pager.parameters

    def add(self, model: nn.Module) -> None:
        self._models.add(model)
        if all(parameter.device != self._device for parameter in model.parameters()):
            self._arriving.add(model)

    def survey(self) -> bool:
        """Lists what can move again, and returns True, if the models' parameters have changed."""
        models = nn.ModuleList(self._models)
        seen = [(id(p), p.requires_grad, p.dtype, p.is_cpu, type(p)) for p in models.parameters()]
        # A graph would miss that a weight had left, or break at it and so round differently.
        compiled = _torch.compiled_parameters(models)
        version = seen, compiled, _replicas.replicated(), len(self._models)
        if version == self._seen:
            return False
        self._seen, self.all = version, WeakSet(models.parameters())
        chosen = WeightSelection(models, self._can_move(models)).weights()
        self.gradients = [
            Movable(weakref.ref(p), _storage.bytes_of(p)) for p in chosen if p.requires_grad
        ]
        self.weights, counted = [], set[object]()
        for weight in (each for each in chosen if id(each) not in compiled):
            sizes = dict(map(_key_and_size, _storage.parts(weight)))
            if size := sum(sizes[key] for key in sizes.keys() - counted):
                self.weights.append(Movable(weakref.ref(weight), size))
            counted.update(sizes)
        self._streamed_weights = None
        self._staying_weights = sum(
            each.size for each in self.weights if self._is_here(each.parameter())
        )
        self._staying_gradients = [
            each for each in self.gradients if each.parameter() not in self._streamed_gradients
        ]
        return True

    def held(self) -> int:
        gradients = sum(each.size for each in self._staying_gradients if _has_gradient(each))
        paged = self._weight_pager.held() + self._gradient_pager.held()
        return self._staying_weights + gradients + paged

    def missing(self) -> int:
        return sum(each.size for each in self.gradients if not _has_gradient(each))

    def flush(self) -> None:
        self._weight_pager.flush()
        self._gradient_pager.flush()

    def under_graphs(self, share: Share) -> Share:
        """Leaves those that a graph holds where they are. `autograd.grad` would not find them."""
        streamed = set(share.streamed)
        for place, each in enumerate(self.weights):
            weight = each.parameter()
            if weight is not None and weight.requires_grad and _torch.use_count(weight) > 1:
                (streamed.add if storages_in([weight]) else streamed.discard)(place)
        staying = sum(each.size for at, each in enumerate(self.weights) if at not in streamed)
        return share._replace(streamed=frozenset(streamed), staying=staying)

    def place(self, weights: Share, gradients: Share) -> None:
        """What is to leave does so before anything comes back."""
        self._weight_pager.allow(weights.allowance, weights.largest)
        self.stream_gradients(gradients)
        if weights.streamed != self._streamed_weights:
            self._place_weights(_alive(self.weights[place] for place in sorted(weights.streamed)))
            self._streamed_weights, self._staying_weights = weights.streamed, weights.staying
        staying = [each for at, each in enumerate(self.gradients) if at not in gradients.streamed]
        streamed = {id(self.gradients[place].parameter()) for place in gradients.streamed}
        for parameter in self._streamed_gradients:
            if id(parameter) not in streamed:
                self._gradient_pager.stop(parameter)
        self._staying_gradients = staying

    def stream_gradients(self, gradients: Share) -> None:
        """It brings none back, and is safe within a step."""
        self._gradient_pager.allow(gradients.allowance, gradients.largest)
        for place in gradients.streamed:
            parameter = self.gradients[place].parameter()
            if parameter is None or not parameter.requires_grad:
                continue
            if parameter not in self._streamed_gradients:
                _graphs.check_none_on([self._device])
                self._gradient_pager.start(parameter, place)
        self._staying_gradients = [
            each
            for each in self._staying_gradients
            if each.parameter() not in self._streamed_gradients
        ]

    def remove(self) -> None:
        nothing = Share(frozenset(), 0, 0, 0)
        self._arriving, self._streamed_weights = WeakSet(), None
        self.place(nothing, nothing)
        while self._hooks:
            self._hooks.pop().remove()
        self._models, self._seen = WeakSet(), None

    def _can_move(self, models: nn.Module) -> Callable[[torch.Tensor], bool]:
        """FSDP gathers its weights itself, and DDP holds the trainable ones and their gradients."""
        sharded = filter(_torch.is_sharded, models.modules())
        fixed = _replicas.replicated() | {id(p) for each in sharded for p in each.parameters()}
        arriving = {id(p) for model in self._arriving for p in model.parameters()}
        return lambda weight: (
            id(weight) not in fixed
            and not is_hooked(weight)
            and (weight.device == self._device or id(weight) in arriving)
            and all(paged.pager is self._weight_pager for paged in storages_in([weight]))
        )

    def _is_here(self, weight: Any) -> bool:
        return weight.device == self._device and not storages_in([weight])

    def _place_weights(self, streamed: list[torch.Tensor]) -> None:
        models, pager = nn.ModuleList(self._models), self._weight_pager
        if leaving := [weight for weight in streamed if not storages_in([weight])]:
            _unmovable.await_gpus({each.device for each in leaving}, unrelated_graphs=False)
            fixed = _replicas.replicated()
            store(models, leaving, lambda tensor: id(tensor) not in fixed, pager, self._device)
            while self._hooks:
                self._hooks.pop().remove()
            self._hooks = hook_state_dicts(models)
        if self._hooks:
            away = set(storages_in(streamed))
            returning = (e for e in tensors_of(models) if away.isdisjoint(storages_in([e.tensor])))
            try:
                make_ordinary(pager, list(returning))
            except torch.OutOfMemoryError as error:
                raise MTierOutOfMemoryError(
                    f"the weights must come back to {self._device}, which has no room for them. "
                    "DDP, torch.compile and remove() need them there. Use FSDP in place of DDP, "
                    "or do not compile"
                ) from error
        for model in self._arriving:
            with overriding(pager, pages_results=True):
                model.to(self._device)
            self._arriving.discard(model)
        pager.order = UseOrder(storages_in(streamed))
        pager.flush()


def _has_gradient(movable: Movable) -> bool:
    gradient = getattr(movable.parameter(), "grad", None)
    return gradient is not None and not gradient.is_sparse


def _key_and_size(part: torch.Tensor) -> tuple[object, int]:
    if isinstance(part, PagedTensor):
        return part.paged, part.paged.size
    return _storage.key_of(part), part.untyped_storage().nbytes()
