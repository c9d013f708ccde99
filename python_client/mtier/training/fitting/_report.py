"""What `fit` tells the user."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterator

import torch

from mtier.training.fitting import _planner
from mtier.training.fitting._functions import effect_of
from mtier.training.fitting._planner import State
from mtier.training.fitting._profile import Link, Plan, Profile

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_KINDS = ("weights", "gradients", "optimizer state")
_MOST_NAMES = 5
# The least that is named has room for what differs between two runs.
_MARGIN = 1.03


def _size(size: float, rounded: Callable[[float], int] = round) -> str:
    """To three digits or more, in a form that `fit` takes."""
    power = min(max(int(size), 1).bit_length() - 1, 49) // 10
    scale = 100 if (amount := size / 1024**power) < 10 else 10 if amount < 100 else 1
    return f"{rounded(amount * scale) / scale:g} {_UNITS[power]}"


def too_small(budget: int, least: int, device: torch.device, *, is_compiled: bool) -> str:
    remedy = "compile the model layer by layer" if is_compiled else "use a smaller batch"
    return (
        f"this job cannot fit in {_size(budget)} on {device}: the least that would do is "
        f"{_size(least * _MARGIN, math.ceil)}. Give it that, or {remedy}"
    )


def bank_was_full(budget: int, peak: int, refused: int) -> str:
    return (
        f"a step took {_size(peak)}, for a budget of {_size(budget)}, since the bank refused "
        f"{_size(refused)} of its activations. Give fit a larger bank, or one that overflows"
    )


def overshot(budget: int, peak: int) -> str:
    return (
        f"a step that fit had not yet measured took {_size(peak)}, for a budget of "
        f"{_size(budget)}. The results are unchanged, and later steps like it will fit"
    )


def heading(budget: int, device: torch.device) -> str:
    return f"mtier.fit, with a budget of {_size(budget)} on {device}"


def _table(profile: Profile, state: State, plan: Plan) -> Iterator[str]:
    values = profile.values
    moved = sum(values[number].size for number in plan.sent)
    dropped = sum(values[n].size for n in plan.schedule.dropped if values[n].end)
    stored = {n for n, value in enumerate(values) if value.end or n in plan.tracked}
    stays = sum(values[number].size for number in stored - plan.schedule.dropped) - moved
    rows: list[tuple[str, tuple[float, ...]]] = [("activations", (stays, moved, dropped))]
    limit = plan.state_limit
    for kind, size in zip(_KINDS, state.sizes):
        rows.append((kind, (kept := min(size, limit), size - kept)))
        limit -= kept
    yield f"{'':15}{'stays':>11}{'moves':>11}{'recomputed':>12}"
    for kind, sizes in rows:
        if any(sizes):
            cells = (f"{_size(size) if size else '-':>{w}}" for size, w in zip(sizes, (11, 11, 12)))
            yield f"{kind:15}{''.join(cells)}"


def _recomputed(profile: Profile, plan: Plan) -> str:
    sizes = collections.Counter[str]()
    for value in (profile.values[number] for number in plan.schedule.dropped):
        if value.operation is not None:
            sizes[effect_of(profile.functions[value.operation])[1].strip("_")] += value.size
    names = ", ".join(name for name, _ in sizes.most_common(_MOST_NAMES))
    return f"Backward recomputes {names}{' and others' * (len(sizes) > _MOST_NAMES)}."


def _cost(profile: Profile, plan: Plan, link: Link) -> str:
    # A plain step would reuse its memory. A measured one has faulted it in, as a planned one will.
    faults = link.fault * sum(event.growth for event in profile.events)
    measured = sum(event.seconds for event in profile.events)
    seconds, plain = plan.seconds + faults, max(measured - faults, measured / 2, 1e-9)
    time = f"{seconds:.1f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"
    if plan.state_seconds:  # how much of that the computation hides is not known
        return f"about {time}"
    return f"{time} ({seconds / plain:.0%})"


def describe(
    profile: Profile, state: State, budget: int, plan: Plan | None, link: Callable[[], Link]
) -> Iterator[str]:
    plain = _planner.plain_peak(profile, state)
    if plan is None:
        least = _size(_planner.least_budget(profile, state) * _MARGIN, math.ceil)
        yield f"Everything moves, and none of it ahead of time. To plan ahead, it needs {least}."
        return
    if not plan.moves(sum(state.sizes)):
        yield f"The step's peak is {_size(plain)}. It fits, so nothing moves or is recomputed."
        return
    yield f"The step's peak is {_size(budget - plan.schedule.spare)}, down from {_size(plain)}."
    yield from _table(profile, state, plan)
    if plan.schedule.dropped:
        yield _recomputed(profile, plan)
    yield f"That should add {_cost(profile, plan, link())} to each step."
    more = (budget + plain) // 2
    if better := _planner.plan(profile, state, more, link):
        cost = _cost(profile, better, link())
        yield f"With {_size(more)} it would add {cost}, and with {_size(plain, math.ceil)} nothing."
