"""Offloading and prefetching CPU tensors from Python."""

from __future__ import annotations

import functools
import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator

import torch

import mtier
from bench import rivals
from bench.measure import (
    GIB,
    KIB,
    MIB,
    Effort,
    Result,
    alternate,
    await_reserve,
    duration,
    size_text,
)

# Blocking, and non-blocking.
_BOUNDS = {256 * MIB: (1.05, 1.05), MIB: (1.3, None), 4 * KIB: (2.5, 5.0)}

# The first includes loading libmtier, connecting, leasing and mapping.
_NEW_PROCESS = """
import sys, time, torch, mtier
tensor = torch.ones(int(sys.argv[1]), dtype=torch.uint8)
seconds = []
for _ in range(6):
    time.sleep(0.01)
    start = time.perf_counter()
    remote = mtier.offload(tensor)
    seconds.append(time.perf_counter() - start)
    remote.free()
print(seconds)
"""


def _compare(
    size: int,
    bounds: tuple[float, float | None],
    others: dict[str, rivals.RoundTrip],
    effort: Effort,
) -> Iterator[Result]:
    source = torch.randint(0, 256, (size,), dtype=torch.uint8)
    target, middle = torch.zeros_like(source), torch.zeros_like(source)

    def limit() -> None:
        middle.copy_(source)
        target.copy_(middle)

    def round_trip() -> None:
        mtier.offload(source).prefetch(dst_tensor=target)

    def non_blocking() -> None:
        remote = mtier.offload(source, non_blocking=True)
        remote.prefetch(dst_tensor=target, non_blocking=True).wait()

    contenders: dict[str, Callable[[], None]] = {
        name: functools.partial(other, source, target) for name, other in others.items()
    }
    for call in (round_trip, non_blocking, *contenders.values()):
        target.zero_()
        call()
        if not torch.equal(target, source):
            raise AssertionError("a round trip changed the tensor")
    ours = {"blocking": round_trip, "non-blocking": non_blocking}
    timings = alternate({**ours, "limit": limit, **contenders}, effort)
    title = f"round trip, {size_text(size)}"
    rows = [("blocking", title, bounds[0]), ("non-blocking", f"{title}, non-blocking", bounds[1])]
    for name, label, bound in rows + [(name, f"  through {name}", None) for name in others]:
        ratio, detail = timings.ratio(name, "limit"), timings.compare(name, "limit")
        yield Result(label, ratio, "x the limit", detail, at_most=bound)


def warm(effort: Effort) -> Iterator[Result]:
    with mtier.local_daemon("kind=host,size=1GiB,reserve=0"), rivals.installed(GIB) as others:
        for size, bounds in _BOUNDS.items():
            yield from _compare(effort.size(size), bounds, others, effort)


def first_offload(effort: Effort) -> Iterator[Result]:
    size = effort.size(256 * MIB)
    firsts, warms = [], []
    with mtier.local_daemon(f"kind=host,size=1GiB,reserve={size}"):
        for _ in range(effort.count(7)):
            await_reserve(size)
            printed = subprocess.check_output([sys.executable, "-c", _NEW_PROCESS, str(size)])
            first, *later = json.loads(printed)
            firsts.append(first)
            warms.append(statistics.median(later))
    yield Result(
        f"first offload in a new process, {size_text(size)}",
        statistics.median(first / later for first, later in zip(firsts, warms)),
        "x a warm one",
        f"{duration(statistics.median(firsts))} against {duration(statistics.median(warms))}",
        at_most=2,
    )
