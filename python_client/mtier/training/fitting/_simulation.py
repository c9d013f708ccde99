"""Plays a step through on paper, as `Step` would run it, to learn what must move and the cost."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mtier.training.fitting._profile import Link, Profile, Schedule

# Recomputing is recursive, both here and in backward.
_DEEPEST = 48
_REPAIRS = 4
# What the bank has no room for goes to a slower one, at best.
_OVERFLOW_PENALTY = 10

_Lists = collections.defaultdict[int, list[int]]


class _Stage(NamedTuple):
    """The time from an event to the next, or the rerun of an operation at that event."""

    event: int
    room: float
    seconds: float
    needs: Sequence[int]
    makes: Sequence[int] = ()


def operands(profile: Profile, dropped: Iterable[int]) -> set[int]:
    """The values from which these are made."""
    operations = {profile.values[number].operation for number in dropped}
    return {n for each in operations if each is not None for n in profile.operations[each].inputs}


class _Simulation:
    def __init__(self, profile: Profile, rooms: Sequence[float], dropped: set[int]) -> None:
        self._profile = profile
        self._sizes = [value.size for value in profile.values]
        #: Only those that backward comes to need.
        self.dropped = {number for number in dropped if profile.values[number].end}
        new = self.dropped
        while new := operands(profile, new).intersection(dropped) - self.dropped:
            self.dropped |= new
        #: Dropped values whose making does not fit.
        self.too_large: set[int] = set()
        self.fits = True
        self._stages: list[_Stage] = []
        #: For each event, its first stage. There is one more, for the end.
        self._starts: list[int] = []
        self._made: set[int] = set()
        for number, (event, room) in enumerate(zip(profile.events, rooms)):
            self._starts.append(len(self._stages))
            if event.uses is not None:
                self._make(event.uses, number, room + event.growth, _DEEPEST)
            needs = () if event.uses is None else (event.uses,)
            self._stages.append(_Stage(number, room, event.seconds, needs))
        self._starts.append(len(self._stages))
        self._first_need: dict[int, int] = {}
        #: For each value that is sent, in order, the stage after the one that needs its memory.
        self._evicted: dict[int, int] = {}
        self._spare: list[float] = []
        self._fill()

    def _make(self, number: int, event: int, room: float, depth: int) -> None:
        values = self._profile.values
        if number not in self.dropped or number in self._made:
            return
        if not depth:
            self.too_large.add(number)
            self.fits = False
            return
        source = values[number].operation
        assert source is not None
        inputs, products = self._profile.operations[source]
        for each in inputs:
            self._make(each, event, room, depth - 1)
        made = [each for each in products.values() if each in self.dropped]
        self._made.update(made)
        last = values[made[-1]]
        self._stages.append(_Stage(event, room - last.growth, last.seconds, inputs, made))

    def _lifetimes(self) -> tuple[dict[int, list[int]], ...]:
        """By stage: the values that arrive, that may leave from then on, and that end."""
        values, starts = self._profile.values, self._starts
        last = {number: starts[value.end] - 1 for number, value in enumerate(values) if value.end}
        for at, stage in enumerate(self._stages):
            for number in (*stage.needs, *stage.makes):
                self._first_need.setdefault(number, at)
                last[number] = max(last.get(number, 0), at)
        arriving, released, ending = (_Lists(list) for _ in range(3))
        for number in sorted(last):
            value = values[number]
            if number in self._made:
                ending[last[number]].append(number)
            elif value.size and number not in self.dropped:
                arrival = starts[max(value.released - (not value.held), 0)]
                if arrival <= last[number]:
                    arriving[arrival].append(number)
                    released[starts[value.released]].append(number)
                    ending[last[number]].append(number)
        return arriving, released, ending

    def _fill(self) -> None:
        """Sends the oldest values, and only as many as the room needs."""
        arriving, released, ending = self._lifetimes()
        sizes, held, failed_at = self._sizes, 0, -1
        present: dict[int, None] = {}
        oldest: collections.deque[int] = collections.deque()
        for at, stage in enumerate(self._stages):
            for number in (*arriving.get(at, ()), *filter(self._evicted.get, stage.needs)):
                if number not in present:
                    present[number] = None
                    held += sizes[number]
            oldest += released.get(at, ())
            while held > stage.room and oldest:
                if (number := oldest.popleft()) in present and not self._is_needed_by(number, at):
                    self._evicted[number] = at + 1
                    del present[number]
                    held -= sizes[number]
            self._spare.append(stage.room - held)
            overflows = held > stage.room
            for number in stage.makes:
                present[number] = None
                held += sizes[number]
            if overflows and failed_at != stage.event:
                self.fits, failed_at = False, stage.event
                self.too_large.update([each for each in present if each in self._made][-1:])
            for number in ending.get(at, ()):
                if number in present:
                    del present[number]
                    held -= sizes[number]

    def _is_needed_by(self, number: int, at: int) -> bool:
        return self._first_need.get(number, len(self._stages)) <= at

    def _plan_loads(self) -> dict[int, int]:
        """For each value that comes back, in the order of need, the earliest stage with room."""
        loads, spare, stages = {}, self._spare, self._stages
        earliest = min(self._first_need.values(), default=0)
        for number, need in self._first_need.items():
            if number not in self._evicted:
                continue
            at = start = need
            while (
                at > max(earliest, self._evicted[number]) and spare[at - 1] >= self._sizes[number]
            ):
                at -= 1
                if self._starts[stages[at].event] == at:
                    start = at
            for at in range(start, need):
                spare[at] -= self._sizes[number]
            loads[number] = earliest = start
        return loads

    def schedule(self, link: Link) -> Schedule:
        values, sizes = self._profile.values, self._sizes
        sends, freeing, loading, loads = (_Lists(list) for _ in range(4))
        for number, after in self._evicted.items():
            sends[values[number].released].append(number)
            freeing[after - 1].append(number)
        for number, at in self._plan_loads().items():
            loading[at].append(number)
            if self._starts[event := self._stages[at].event] == at:
                loads[event].append(number)
        now = out = back = 0.0
        done: dict[int, float] = {}
        for at, stage in enumerate(self._stages):
            for number in sends.get(stage.event, ()) if self._starts[stage.event] == at else ():
                done[number] = out = max(out, now + link.latency) + sizes[number] * link.out
            for number in freeing.get(at, ()):
                now = max(now, done[number])
            for number in loading.get(at, ()):
                done[number] = back = max(back, now + link.latency) + sizes[number] * link.back
            for number in stage.needs:
                now = max(now, done.get(number, 0))
            now += stage.seconds
        sent = sum(sizes[number] for number in self._evicted)
        now += sent * link.toll + max(sent - link.capacity, 0) * link.out * _OVERFLOW_PENALTY
        plain = sum(event.seconds for event in self._profile.events)
        # The shorter a step's operations are, the less time the host has to spare for transfers.
        host_bound = min(link.latency * len(self._profile.functions) / max(plain, 1e-9), 1)
        added = max(now - plain, 0) + 2 * len(self._evicted) * link.latency * host_bound
        dropped, spare = frozenset(self.dropped), min(self._spare)
        return Schedule(dropped, dict(sends), dict(loads), added, spare)


def simulate(
    profile: Profile, rooms: Sequence[float], dropped: set[int], link: Link
) -> Schedule | None:
    """`rooms` is what values may take after each event. None if the step does not fit them.

    A dropped value is stored after all if there is no room to make it.
    """
    for _ in range(_REPAIRS):
        simulation = _Simulation(profile, rooms, dropped)
        if simulation.fits:
            return simulation.schedule(link)
        if not simulation.too_large:
            break
        dropped = dropped - simulation.too_large
    return None
