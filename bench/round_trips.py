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

_BOUNDS = {256 * MIB: 1.05, MIB: 1.3, 4 * KIB: 4.0}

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
    size: int, bound: float, others: dict[str, rivals.RoundTrip], effort: Effort
) -> Iterator[Result]:
    source = torch.randint(0, 256, (size,), dtype=torch.uint8)
    target, middle = torch.zeros_like(source), torch.zeros_like(source)

    def limit() -> None:
        middle.copy_(source)
        target.copy_(middle)

    def round_trip() -> None:
        mtier.offload(source).prefetch(dst_tensor=target)

    contenders: dict[str, Callable[[], None]] = {
        name: functools.partial(other, source, target) for name, other in others.items()
    }
    for call in (round_trip, *contenders.values()):
        target.zero_()
        call()
        if not torch.equal(target, source):
            raise AssertionError("a round trip changed the tensor")
    timings = alternate({"mtier": round_trip, "limit": limit, **contenders}, effort)
    for name in ("mtier", *others):
        yield Result(
            f"round trip, {size_text(size)}" if name == "mtier" else f"  through {name}",
            timings.ratio(name, "limit"),
            "x the limit",
            timings.compare(name, "limit"),
            at_most=bound if name == "mtier" else None,
        )


def warm(effort: Effort) -> Iterator[Result]:
    with mtier.local_daemon("kind=host,size=1GiB,reserve=0"), rivals.installed(GIB) as others:
        for size, bound in _BOUNDS.items():
            yield from _compare(effort.size(size), bound, others, effort)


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
