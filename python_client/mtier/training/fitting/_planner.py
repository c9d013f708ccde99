"""From a profile and a budget to a plan. It is a pure function, and knows nothing of PyTorch."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mtier.training.fitting._profile import Link, Plan, Profile, Schedule
from mtier.training.fitting._recompute_order import cheapest_first
from mtier.training.fitting._simulation import operands, simulate

# PyTorch's allocator may give a tensor of over 1 MiB a block that is up to 1 MiB larger.
_BLOCK_SLACK = 1 << 20
# How often each byte of the weights, the gradients and the optimizer's state crosses in a step.
_CROSSINGS = (3, 2, 1)
_REFINEMENTS = 5


class State(NamedTuple):
    """The model's state."""

    #: Of the weights, the gradients and the optimizer's state, which is the order of staying.
    sizes: Sequence[int] = (0, 0, 0)
    #: The least of it that must stay.
    least: int = 0

    def held(self, limit: float, missing: int) -> float:
        """The most that a limit keeps on the device, while so much of the gradients is missing."""
        weights, gradients, optimizer = self.sizes
        staying = min(max(limit - weights - gradients, 0), optimizer)
        return min(limit, weights + gradients - missing) + staying

    def limit_for(self, room: float, missing: int) -> float:
        """The highest limit that keeps no more than `room`."""
        return room + missing if room + missing >= sum(self.sizes[:2]) else room


def _padded(growth: int) -> int:
    return growth + min(growth // _BLOCK_SLACK, 3) * _BLOCK_SLACK


def _values_held(profile: Profile, *, only_needed: bool) -> list[int]:
    """For each event, the bytes of saved values: of all, or of those that could not be away."""
    events = profile.events
    first_use = {event.uses: at for at, event in reversed(list(enumerate(events)))}
    changes = [0] * (len(events) + 1)
    for number, value in enumerate(profile.values):
        arrival = max(value.released - (not value.held), 0)
        spans = [(arrival, value.end)]
        if only_needed:
            back = max(first_use.get(number, value.end), value.released)
            spans = [(arrival, min(value.released, value.end)), (back, value.end)]
        for start, end in spans:
            if start < end:
                changes[start] += value.size
                changes[end] -= value.size
    return list(itertools.accumulate(changes))


def plain_peak(profile: Profile, state: State) -> int:
    """With nothing moved."""
    held, total = _values_held(profile, only_needed=False), sum(state.sizes)
    return max(e.other + e.growth + total - e.missing + own for e, own in zip(profile.events, held))


def working_sets(profile: Profile) -> list[int]:
    """For each event, what the step needs besides the model's state, with all else away."""
    needed = _values_held(profile, only_needed=True)
    return [e.other + _padded(e.growth) + own for e, own in zip(profile.events, needed)]


def least_budget(profile: Profile, state: State) -> int:
    least = min(state.least, sum(state.sizes))
    held = (state.held(least, event.missing) for event in profile.events)
    return int(min(max(map(operator.add, working_sets(profile), held)), plain_peak(profile, state)))


def _state_seconds(state: State, limit: float, link: Link) -> float:
    crossings = 0.0
    for size, times in zip(state.sizes, _CROSSINGS):
        crossings += times * (size - min(size, limit))
        limit -= min(size, limit)
    return crossings * max(link.out, link.back, link.toll)


def _shared(link: Link, state: State, limit: float, seconds: float) -> Link:
    """Where streamed weights and gradients keep the link busy, other copies delay them."""
    streamed = state._replace(sizes=state.sizes[:2])
    busy = min(_state_seconds(streamed, limit, link) / max(seconds, 1e-9), 1)
    return link._replace(toll=link.toll + busy * link.back)


def _best_turn(
    profile: Profile, rooms: Sequence[float], levels: list[list[list[int]]], link: Link
) -> Schedule | None:
    """Recomputing more costs ever more, and waits for the link ever less. This finds the turn."""
    moves = [move for level in levels for move in level]

    @functools.cache
    def schedule(count: int) -> Schedule | None:
        return simulate(profile, rooms, set(itertools.chain(*moves[:count])), link)

    def cost(count: int) -> float:
        return math.inf if (found := schedule(count)) is None else found.seconds

    counts = [0, *itertools.accumulate(map(len, levels))]
    for _ in range(_REFINEMENTS):
        at = counts.index(best := min(counts, key=cost))
        neighbours = counts[max(at - 1, 0) : at + 2]
        counts = sorted({*neighbours, *((best + each) // 2 for each in neighbours)})
    return schedule(min(counts, key=cost))


def _best_schedule(profile: Profile, rooms: Sequence[float], link: Link) -> Schedule | None:
    """Values that are made from one another all come back at once, so it tries shorter chains."""
    best, room, price = None, statistics.median(rooms), link.out + link.back + link.toll
    tried = []
    for longest in (math.inf, room / 2, room / 4):
        if (levels := cheapest_first(profile, price, longest)) not in tried:
            tried.append(levels)
            found = _best_turn(profile, rooms, levels, link)
            best = found if not best or (found and found.seconds < best.seconds) else best
    return best


def _complete(profile: Profile, outline: Plan) -> Plan:
    dropped, sends = outline.schedule[:2]
    sent, inputs = frozenset(itertools.chain(*sends.values())), operands(profile, dropped)
    reserves = list(outline.reserves)
    for number, value in enumerate(profile.values):
        if (value.end or number in inputs) and not (value.held or number in dropped):
            reserves[max(value.released - 1, 0)] += value.size
    rerun = frozenset(profile.values[number].operation for number in dropped)
    return outline._replace(
        reserves=reserves, rerun=rerun, sent=sent, tracked=dropped | sent | inputs
    )


def plan(profile: Profile, state: State, budget: int, link: Callable[[], Link]) -> Plan | None:
    """The cheapest that it finds, or None. `link` is called only if something must move."""
    events, total = profile.events, sum(state.sizes)
    if (spare := budget - plain_peak(profile, state)) >= 0:
        return Plan(Schedule(spare=spare), total + spare, 0, [event.growth for event in events])
    rates = link()
    reserves = [_padded(event.growth) for event in events]
    left = [budget - needed for needed in working_sets(profile)]
    most = min([total, *(state.limit_for(room, e.missing) for room, e in zip(left, events))])
    if most < (least := min(state.least, total)):
        return None
    best: Plan | None = None
    # Moving more state than it must may let copies overlap, which can save more than it costs.
    for limit in dict.fromkeys(max(most - extra * max(reserves), least) for extra in (0, 1, 2, 4)):
        seconds = _state_seconds(state, limit, rates)
        starts_streaming = limit < sum(state.sizes[:2]) <= most
        if best is not None and (seconds >= best.seconds or starts_streaming):
            break
        rooms = [
            budget - event.other - reserve - state.held(limit, event.missing)
            for event, reserve in zip(events, reserves)
        ]
        shared = _shared(rates, state, limit, sum(event.seconds for event in events))
        if (schedule := _best_schedule(profile, rooms, shared)) is not None:
            found = _complete(profile, Plan(schedule, limit, seconds, reserves))
            best = found if best is None or found.seconds < best.seconds else best
    return best
