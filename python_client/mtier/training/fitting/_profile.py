"""What is known of a step, and what is decided for it. This is plain data.

A step is a sequence of *events*, at which mtier has control: the start and end of each call of the
model, each save of a large tensor, each use of one in backward, and the end of backward. A *value*
is the contents of one storage. Values and operations are numbered in the order of their appearance.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple


@dataclasses.dataclass
class Event:
    #: Equal for the same event of two like steps.
    key: Hashable
    #: Of the tensor that is saved, or of the model's inputs.
    size: int = 0
    #: The value that is saved, or that is used.
    saves: int | None = None
    uses: int | None = None
    #: The bytes in use that are neither values which could leave, nor the model's state.
    other: int = 0
    #: The bytes of gradients that do not exist yet.
    missing: int = 0
    #: The most by which memory grows, and the time that passes, until the next event.
    growth: int = 0
    seconds: float = 0


@dataclasses.dataclass
class ValueProfile:
    #: 0 if its leaving would free nothing.
    size: int
    #: The first event at which the program no longer holds it.
    released: int = 0
    #: Whether `growth` counts it until then. If not, it was freed before that event.
    held: bool = False
    #: The first event at which autograd no longer holds it, or 0 if it is never saved.
    end: int = 0
    #: The operation that can make it again, with the time and memory that this takes.
    operation: int | None = None
    seconds: float = 0
    growth: int = 0


class OperationProfile(NamedTuple):
    inputs: Sequence[int]
    #: By slot. See `Operation`.
    products: dict[int, int]


class Profile(NamedTuple):
    events: Sequence[Event]
    values: Sequence[ValueProfile]
    #: Those that can be run again.
    operations: Mapping[int, OperationProfile]
    #: The function of every operation.
    functions: Sequence[object] = ()
    #: The limit on the model's state while it was measured.
    state_limit: float = float("inf")
    #: False if autocast was seen to be off throughout.
    autocasts: bool = True

    def without_operations(self) -> Profile:
        values = [dataclasses.replace(value, operation=None) for value in self.values]
        return self._replace(values=values, operations={})


class Link(NamedTuple):
    """The way to a bank and back."""

    #: Seconds for each byte.
    out: float
    back: float
    #: Seconds to start a transfer.
    latency: float = 0
    #: The seconds of computation that each byte displaces, as on a CPU.
    toll: float = 0
    #: The bytes that the bank has room for.
    capacity: float = float("inf")
    #: On a CPU, the seconds for each byte of memory that is given back and then touched again.
    fault: float = 0


class Schedule(NamedTuple):
    """What becomes of a step's values. Those that are neither dropped nor sent stay."""

    dropped: frozenset[int] = frozenset()
    #: For an event, the values that start on their way to the bank there, and back.
    sends: Mapping[int, Sequence[int]] = {}
    loads: Mapping[int, Sequence[int]] = {}
    #: The time that this adds to the step.
    seconds: float = 0
    #: The least memory that is left at any time.
    spare: float = 0


class Plan(NamedTuple):
    schedule: Schedule
    #: The most of the model's state that stays, and the time that moving the rest adds.
    state_limit: float
    state_seconds: float
    #: For each event, the memory that must be free after it.
    reserves: Sequence[int]
    #: The operations that are rerun, the values that are sent, and all that these concern.
    rerun: frozenset[int | None] = frozenset()
    sent: frozenset[int] = frozenset()
    tracked: frozenset[int] = frozenset()

    @property
    def seconds(self) -> float:
        return self.schedule.seconds + self.state_seconds

    def moves(self, state_bytes: int) -> bool:
        return bool(self.tracked) or self.state_limit < state_bytes
