"""A job's weights, gradients and optimizer state, kept within a limit on one device."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from mtier._weak import WeakSet
from mtier.bank_info import BankRef
from mtier.training import _replicas
from mtier.training._optimizer_classes import with_wrapped
from mtier.training._optimizer_offloader import parameters_of
from mtier.training._util import instances_of
from mtier.training.fitting import _optimizer_calls
from mtier.training.fitting._fitted_optimizer import FittedOptimizer
from mtier.training.fitting._fitted_parameters import FittedParameters
from mtier.training.fitting._placement import Placement


class Sizes(NamedTuple):
    """Bytes of each kind. The limit is spent on them in this order."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0


class ModelState:
    """It holds the models and their optimizers weakly."""

    def __init__(self, device: torch.device, bank: BankRef, room: Callable[[], float]) -> None:
        """`room` gives the bytes that may still be allocated on the device now."""
        self.room = room
        #: A token of each graph that awaits backward.
        self.graphs: WeakSet[object] = WeakSet()
        self._bank = bank
        self._parameters = FittedParameters(device, bank)
        self._optimizers: dict[weakref.ref[Optimizer], FittedOptimizer] = {}
        self._placement = Placement([], [])
        self._sizes = Sizes()
        #: The limit.
        self.most = math.inf
        #: The limit and the ceiling that the weights and gradients keep to.
        self._placed: tuple[float, float] | None = None

    def add(self, model: nn.Module) -> None:
        self._parameters.add(model)
        self._survey()
        _replicas.listeners.add(self)
        _optimizer_calls.watch(self)
        for optimizer in instances_of(Optimizer):
            if vars(optimizer).get("state"):
                self.claim(optimizer)

    def sizes(self) -> Sizes:
        """All that could move, wherever it is now. Gradients count whether or not they exist."""
        return self._sizes._replace(optimizer=sum(each.size for each in self._fitted()))

    def least(self) -> int:
        """The lowest limit that can be kept."""
        return self._placement.least

    def held(self) -> int:
        """The part of `sizes` that is on the device now, with copies that are under way."""
        return self._parameters.held() + sum(each.held for each in self._fitted())

    def missing(self) -> int:
        """The bytes of the gradients in `sizes` that do not exist now."""
        return self._parameters.missing()

    def away(self) -> int:
        return sum(self.sizes()) - self.missing() - self.held()

    def spare(self) -> float:
        return self.most - sum(self.sizes())

    def limit(self, most: float) -> None:
        """From now on, `held` is at most this. What fits comes back. Call it between steps."""
        self.most = most
        self._survey()
        self._place()

    def make_room(self) -> None:
        self._parameters.flush()
        self._place()

    def shed(self, size: float) -> int:
        """Lowers the limit by up to `size`, as far as is safe within a step. Returns what left."""
        before = self.held()
        with torch.inference_mode(False):
            self._keep_state(sum(each.held for each in self._fitted()) - size)
            if (lack := size - before + self.held()) > 0:
                self._placed = None
                limit = min(self.most, self.held()) - lack
                self._parameters.stream_gradients(self._placement.within(limit, math.inf)[1])
                self._parameters.flush()
        self.most = min(self.most, before - size + self.missing())
        return before - self.held()

    def remove(self) -> None:
        """Everything is ordinary again."""
        with torch.inference_mode(False):
            self._parameters.remove()
            for each in self._fitted():
                each.remove()
        self._optimizers.clear()
        _replicas.listeners.discard(self)
        _optimizer_calls.forget(self)

    def before_replicating(self) -> None:
        self.limit(self.most)

    def claim(self, optimizer: Optimizer) -> FittedOptimizer | None:
        """Of one that wraps others, it takes those as they step. It leaves an OffloadOptimizer."""
        if (fitted := self._optimizers.get(weakref.ref(optimizer))) is None:
            is_ours = any(each in self._parameters.all for each in parameters_of(optimizer))
            if not is_ours or len(with_wrapped(optimizer)) > 1:
                return None
            fitted = FittedOptimizer(optimizer, self._bank, self)
            self._optimizers[weakref.ref(optimizer, self._optimizers.pop)] = fitted
        return None if fitted.is_wrapped() else fitted

    def _fitted(self) -> list[FittedOptimizer]:
        return [each for each in self._optimizers.copy().values() if not each.is_wrapped()]

    def _survey(self) -> None:
        if self._parameters.survey():
            kinds = self._parameters.weights, self._parameters.gradients
            weights, gradients = ([each.size for each in kind] for kind in kinds)
            self._placement, self._placed = Placement(weights, gradients), None
            self._sizes = Sizes(sum(weights), sum(gradients))
        for each in self._fitted():
            each.count()

    def _place(self) -> None:
        ceiling, own = (
            min((each.ceiling for each in self._fitted()), default=math.inf),
            sum(self._sizes),
        )
        left = min(self.most, ceiling) - own
        with torch.inference_mode(False):
            if (bounds := (min(self.most, own), min(ceiling, own))) != self._placed:
                if left <= 0:
                    self._keep_state(0)
                weights, gradients = self._placement.within(*bounds)
                possible = self._parameters.under_graphs(weights) if len(self.graphs) else weights
                self._parameters.place(possible, gradients)
                self._placed = bounds if possible == weights else None
            self._keep_state(left)

    def _keep_state(self, most_bytes: float) -> None:
        for each in self._fitted():
            each.keep(max(most_bytes, 0))
            most_bytes -= each.held
