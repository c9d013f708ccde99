"""An optimizer of a fitted model. It is left as it is for as long as there is room."""

from __future__ import annotations

import functools
import math
import typing
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from mtier import _layout
from mtier.bank_info import BankRef
from mtier.training._optimizer_classes import is_elementwise, is_known
from mtier.training._optimizer_offloader import StateOffloader, check_can_move, parameters_of
from mtier.training._optimizer_state import State, movable_bytes, storages_of
from mtier.training._paged_tensor import PagedTensor
from mtier.training._storage import bytes_of
from mtier.training._util import overriding
from mtier.training.fitting._step_memory import Buckets, StepMemory

Function = Callable[..., Any]

# The most state for each byte of a parameter: of a known optimizer, and of one that may keep a
# float32 copy and three float32 moments for bfloat16 weights.
_MOST_STATE, _MOST_UNKNOWN_STATE = 3, 8


class Budget(Protocol):
    def room(self) -> float:
        """The bytes that may still be allocated."""

    def spare(self) -> float:
        """The bytes of new state that the limit has room for."""

    def away(self) -> int:
        """The bytes of the job's state that are in the bank."""

    def held(self) -> int: ...

    def missing(self) -> int: ...

    def make_room(self) -> None:
        """Applies a new `ceiling`."""


class FittedOptimizer:
    """It holds the optimizer weakly. Its methods take the optimizer's own as arguments."""

    def __init__(self, optimizer: Optimizer, bank: BankRef, budget: Budget) -> None:
        #: The bytes of its state, and of the part that is in memory between steps.
        self.size = self.held = 0
        #: Its steps have room while the job's state holds no more than this.
        self.ceiling = math.inf
        self.is_busy = False
        self._optimizer = weakref.ref(optimizer)
        self._bank = bank
        self._budget = weakref.proxy(budget)
        self._offloader: StateOffloader | None = None
        self._counted: object = None
        self._is_stateless = False
        #: No more state would fit in this many bytes than is held.
        self._offered: float = 0
        self.count()

    @property
    def optimizer(self) -> Optimizer:
        return typing.cast(Optimizer, self._optimizer())

    def is_wrapped(self) -> bool:
        """Whether the program has given it to OffloadOptimizer."""
        return self._offloader is None and isinstance(self.optimizer.state, State)

    def count(self, *, force: bool = False) -> None:
        state = self.optimizer.state
        if (version := (id(state), len(state))) != self._counted or force:
            states = [own for own in state.values() if isinstance(own, dict)]
            self.size = sum(map(movable_bytes, states))
            away = (paged.size for paged in storages_of(states) if not paged.is_loaded())
            self.held = self.size - sum(away)
            self._offered *= version == self._counted
            self._counted = version

    def keep(self, most_bytes: float) -> None:
        """So much of its state stays in memory, or comes back."""
        if self.held > most_bytes or (self.held < self.size and most_bytes > self._offered):
            self._offloading().keep(most_bytes)
            self.count(force=True)
            self._offered = most_bytes

    def remove(self) -> None:
        if self._offloader is not None:
            self._offloader.remove()
            self._offloader = None
            self.count()

    def step(self, bare: Function, *args: Any, **options: Any) -> Any:
        with overriding(self, is_busy=True):
            return self._step(bare, *args, **options)

    def save(self, state_dict: Function) -> Any:
        call = functools.partial(state_dict, self.optimizer)
        return call() if self._offloader is None else self._offloader.save(call)

    def load(self, load: Function, state_dict: dict[str, Any]) -> Any:
        saved = (own for own in state_dict.get("state", {}).values() if isinstance(own, dict))
        size = sum(bytes_of(value) for own in saved for value in dict.values(own))
        room = min(self._budget.room(), self._budget.spare() + self.size)
        try:
            if self._offloader is None and size <= room:
                return load(self.optimizer, state_dict)
            return self._offloading().load(functools.partial(load, self.optimizer), state_dict)
        finally:
            self.count()

    def _offloading(self) -> StateOffloader:
        check_can_move(self.optimizer)
        if self._offloader is None:
            self._offloader = StateOffloader(self.optimizer, self._bank, None)
            self._offloader.keep(math.inf)
        return self._offloader

    def _step(self, bare: Function, *args: Any, **options: Any) -> Any:
        optimizer, size = self.optimizer, self.size
        has_closure = bool(args or options.get("closure"))
        stepping = [
            p
            for p in parameters_of(optimizer)
            if p.grad is not None or (has_closure and p.requires_grad)
        ]
        try:
            coming = self._budget.missing() if has_closure else 0
            if (buckets := self._prepare(bare, stepping, coming)) is None:
                self.remove()
                return bare(optimizer, *args, **options)
            offloader = self._offloading()
            offloader.bucket_bytes, offloader.overlaps = buckets
            with offloader.stepping():
                if is_known(type(optimizer), bare):
                    return offloader.step_in_buckets(bare, optimizer, **options)
                with offloader.whole():
                    return bare(optimizer, *args, **options)
        finally:
            if self._offloader is not None:
                self._offloader.loader.spare = 0
            self.count(force=self._offloader is not None)
            self._is_stateless = bool(stepping) and not self.size
            if self.size != size:  # the ceiling rested on a guess
                self.ceiling = math.inf

    def _prepare(self, bare: Function, stepping: list[torch.Tensor], coming: int) -> Buckets | None:
        """Makes room for a step, and for `coming` bytes of gradients. None if it fits as it is."""
        budget, state = self._budget, self.optimizer.state
        fresh = [] if self._is_stateless else [p for p in stepping if not state.get(p)]
        most = _MOST_STATE if is_known(type(self.optimizer), bare) else _MOST_UNKNOWN_STATE
        new = most * sum(map(bytes_of, fresh))
        memory, room = self._memory(bare, stepping), budget.room() - coming
        ratio = most if new else min(self.size / max(memory.total, 1), most)
        capacity, unmoved = room + budget.held(), memory._replace(largest_paged=0)
        self.ceiling = math.inf
        fits = memory.at_once() + new <= room and new <= max(budget.spare(), 0)
        if fits and self.held == self.size and memory == unmoved:
            return None
        if new or budget.spare() < 0 or budget.away() + unmoved.least() > room:
            moving = memory._replace(state=ratio)
            self.ceiling = capacity - moving.needed(moving.preferred(capacity))
            budget.make_room()
            memory, room = self._memory(bare, stepping), budget.room() - coming
        memory = memory._replace(state=ratio if new or self.held < self.size else 0)
        buckets = memory.within(room, capacity)
        self._offloading().loader.spare = min(budget.spare(), room - memory.needed(buckets))
        return buckets

    def _memory(self, bare: Function, stepping: list[torch.Tensor]) -> StepMemory:
        sizes = [(p, bytes_of(p)) for p in stepping]
        slices = is_elementwise(type(self.optimizer), bare)
        whole = (size for p, size in sizes if not slices or _layout.is_distributed(p))
        paged = (n for p, n in sizes if isinstance(p, PagedTensor) or type(p.grad) is PagedTensor)
        return StepMemory(sum(n for _, n in sizes), max(whole, default=0), max(paged, default=0))
