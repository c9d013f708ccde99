"""Ten times the usual work should take no more than ten times the time and the memory."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import mmap
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import mtier
from bench import children, far
from bench.measure import GIB, KIB, MIB, Effort, Result, duration, field

# Seconds, and the growth of the memory that keeps track of it.
Cost = tuple[float, int]
# For the noise of a run, and caches that the smaller one fits.
_BOUND = 15


def _resident(pid: int | str) -> int:
    return field(Path(f"/proc/{pid}/status"), "RssAnon") * KIB


def _clients(count: int) -> Cost:
    with contextlib.ExitStack() as running:
        daemon = running.enter_context(mtier.local_daemon("kind=host,size=1GiB,reserve=0"))

        def connect() -> mtier.RemoteTensor:
            mtier.memory.set_cache_limit(0)
            return mtier.offload(torch.ones(KIB))

        crowd = [running.enter_context(children.child(connect)) for _ in range(count)]
        before, start = _resident(daemon.pid), time.perf_counter()
        children.together(crowd)
        return time.perf_counter() - start, _resident(daemon.pid) - before


def _cpu_seconds(pid: int) -> float:
    """Of all its threads, also those that have ended."""
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock))
    return time.clock_gettime(clock.value)


def _daemon_cpu(count: int) -> list[float]:
    """Each client leases a page, which fills the bank. Then each leases one that overflows."""
    banks = [
        f"name=first,kind=host,size={count * mmap.PAGESIZE},reserve=0,overflow=second",
        "name=second,kind=host,size=64MiB,reserve=0",
    ]

    def lease() -> mtier.RemoteTensor:
        mtier.memory.set_cache_limit(0)
        return mtier.offload(torch.ones(KIB), "first")

    with contextlib.ExitStack() as running:
        daemon = running.enter_context(mtier.local_daemon(banks))
        crowd = [running.enter_context(children.child(lease)) for _ in range(count)]
        marks = [_cpu_seconds(daemon.pid)]
        for _ in range(2):
            children.together(crowd)
            marks.append(_cpu_seconds(daemon.pid))
    return [after - before for before, after in itertools.pairwise(marks)]


def daemon_cpu(effort: Effort) -> Iterator[Result]:
    count = effort.count(200, quick=10)
    few, many = (
        map(statistics.median, zip(*(_daemon_cpu(clients) for _ in range(effort.count(3)))))
        for clients in (count // 10, count)
    )
    for action, small, large in zip(("connect and lease", "overflow a full bank"), few, many):
        detail = f"{duration(large)} against {duration(small)}"
        unit = "x the daemon's CPU for a tenth"
        yield Result(f"{count} clients {action}", large / small, unit, detail, at_most=_BOUND)


def _blocks(count: int) -> Cost:
    batch = [torch.ones(64)] * 1000
    with mtier.local_daemon("kind=host,size=1GiB,reserve=0"):
        ctypes.CDLL(None).malloc_trim(0)
        before, start = _resident("self"), time.perf_counter()
        held = [mtier.offload_many(batch) for _ in range(count // len(batch))]
        grown = _resident("self") - before
        while held:
            mtier.prefetch_many(held.pop(), batch)
        return time.perf_counter() - start, grown


def _shares(count: int) -> Cost:
    state = {"data": torch.ones(KIB)}
    with mtier.local_daemon("kind=host,size=1GiB,reserve=0") as daemon:
        before, start = _resident(daemon.pid), time.perf_counter()
        for number in range(count):
            mtier.publish(str(number), state)
        grown = _resident(daemon.pid) - before
        for share in mtier.shares():
            mtier.attach(share.name)
            mtier.unpublish(share.name)
        return time.perf_counter() - start, grown


def _tensor(size: int) -> Cost:
    tensor = torch.arange(size // 8)
    total = tensor.sum()
    with far.drive() as path, mtier.local_daemon(f"kind=disk,size={2 * size},path={path}"):
        before, start = _resident("self"), time.perf_counter()
        remote = mtier.offload(tensor)
        grown = _resident("self") - before
        remote.prefetch(tensor.zero_())
        seconds = time.perf_counter() - start
    if tensor.sum() != total or tensor[-1] != len(tensor) - 1:
        raise AssertionError("the tensor came back changed")
    return seconds, grown


def tenfold(effort: Effort) -> Iterator[Result]:
    cases: list[tuple[str, Callable[[int], Cost], int]] = [
        ("256 clients", _clients, effort.count(256, quick=10)),
        ("1,000,000 blocks", _blocks, effort.count(1_000_000, quick=10_000)),
        ("4,000 shares", _shares, effort.count(4000, quick=10)),
        ("a tensor of 12 GiB, on disk", _tensor, effort.size(12 * GIB)),
    ]
    for name, cost, large in cases:
        smalls = [cost(round(large / 10)) for _ in range(effort.count(3))]
        small_seconds, small_bytes = map(statistics.median, zip(*smalls))
        seconds, grown = cost(large)
        detail = f"{duration(seconds)} against {duration(small_seconds)}"
        yield Result(name, seconds / small_seconds, "x the time of a tenth", detail, at_most=_BOUND)
        detail = f"{grown / MIB:.1f} MiB against {small_bytes / MIB:.1f}"
        ratio = grown / max(small_bytes, MIB)
        yield Result(name, ratio, "x its memory, or 1 MiB", detail, at_most=_BOUND)
