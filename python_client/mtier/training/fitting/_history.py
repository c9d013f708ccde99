"""The steps that have been measured, and which of them tells of the next."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple

import torch

from mtier.training.fitting import _planner
from mtier.training.fitting._planner import State
from mtier.training.fitting._profile import Link, Plan, Profile

_MOST_KEPT = 48
_DEEPEST_INPUT = 4
# A plan serves for budgets that differ from its own by this part, and for inputs down to this.
_TOLERANCE = 1 / 128
_NEAR = 0.85


def inputs_in(value: object, depth: int = _DEEPEST_INPUT) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        if not value.is_nested:
            yield value
    elif depth and isinstance(value, (list, tuple, Mapping)):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from inputs_in(each, depth - 1)


class Signature(NamedTuple):
    """What can be told of a step as it begins."""

    #: The module that is called, and how many dimensions each input has.
    family: Hashable
    #: Whether gradients will be computed, and whatever else decides the operations.
    learns: bool
    mode: object
    #: The inputs' dimensions, and their elements in all.
    dimensions: tuple[int, ...]
    size: int


@dataclasses.dataclass
class Measured:
    signature: Signature
    profile: Profile
    #: Whether it is to be measured again, as one is whose kernels were still warming up.
    is_doubted: bool
    #: What its plans have been found to lack, as when the allocator rounds otherwise.
    shortfall: int = 0
    _planned: tuple[State, int, Plan | None] | None = None

    @functools.cached_property
    def largest(self) -> tuple[int, int]:
        """Its most growth between two events, and its largest saved tensor."""
        events = self.profile.events
        return max(e.growth for e in events), max(e.size * (type(e.key) is int) for e in events)

    def is_near(self, signature: Signature) -> bool:
        return signature.size >= _NEAR * self.signature.size

    def scale_to(self, signature: Signature) -> float:
        """The most that its memory could grow by. That of attention goes with a length's square."""
        own = self.signature
        ratios = (new / max(old, 1) for new, old in zip(signature.dimensions, own.dimensions))
        return max(signature.size / max(own.size, 1), 1) * max([1, *ratios])

    @property
    def last_plan(self) -> Plan | None:
        return self._planned[2] if self._planned else None

    def has_plan(self, state: State, budget: int) -> bool:
        if self._planned is None or self._planned[0] != state:
            return False
        _, own, plan = self._planned
        if plan is not None and not plan.moves(sum(state.sizes)):
            return budget >= own - plan.schedule.spare
        return abs(budget - own) <= abs(own) * _TOLERANCE

    def note_shortfall(self, size: int, budget: int) -> None:
        """However little a plan has lacked, that stalls a step, so the next must have another."""
        self.shortfall += max(size, int(budget * _TOLERANCE) + 1)

    def plan(self, state: State, budget: int, link: Callable[[], Link]) -> Plan | None:
        if self._planned is None or not self.has_plan(state, budget):
            self._planned = state, budget, _planner.plan(self.profile, state, budget, link)
        return self._planned[2]


class History:
    def __init__(self) -> None:
        #: Apart, so that generating text does not push the training steps out.
        self._measured: dict[bool, list[Measured]] = {False: [], True: []}

    def add(self, signature: Signature, profile: Profile) -> Measured:
        kept = self._measured[signature.learns]
        is_first = all(each.signature[:3] != signature[:3] for each in kept)
        measured = Measured(signature, profile, is_doubted=is_first)
        kept[:] = [each for each in kept[-_MOST_KEPT:] if each.signature != signature] + [measured]
        return measured

    def clear(self) -> None:
        for kept in self._measured.values():
            kept.clear()

    def covering(self, signature: Signature) -> Measured | None:
        """The smallest like step whose inputs were at least as large, so that its plan is safe."""
        like = [
            each
            for each in self._measured[signature.learns]
            if each.signature[:3] == signature[:3]
            and all(map(operator.ge, each.signature.dimensions, signature.dimensions))
        ]
        return min(like, key=lambda each: each.signature.size, default=None)

    def nearest(self, signature: Signature) -> Measured | None:
        """The step of the same module that best bounds this one."""
        kinds = (self._measured[kind] for kind in {True, signature.learns})
        related = [each for kept in kinds for each in kept if each.signature[0] == signature[0]]
        return min(
            related,
            key=lambda each: (each.scale_to(signature), each.signature.learns, each.signature.size),
            default=None,
        )
