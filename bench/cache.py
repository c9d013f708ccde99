"""How seldom a working program needs the daemon."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Iterator

import torch

import mtier
from bench.measure import KIB, MIB, Effort, Result, duration, size_text


def _chained(size: int, count: int) -> int:
    tensor = torch.ones(size, dtype=torch.uint8)
    mtier.memory.clear_cache()
    before = mtier.memory.stats().system_allocations
    for _ in range(count - 1):
        mtier.offload(tensor, non_blocking=True).free()
    mtier.offload(tensor, non_blocking=True).wait()
    return mtier.memory.stats().system_allocations - before


def _pool(daemon: mtier.LocalDaemon, count: int) -> Result:
    """Counts the calls that would have needed a daemon, by stopping it."""
    pool = mtier.PinnedMemoryPool(64 * MIB)
    sizes = [(1 << n) + 1 for n in range(10, 23)]
    for tensor in [pool.acquire(size) for size in sizes]:
        pool.release(tensor)
    before = mtier.memory.stats().system_allocations
    os.kill(daemon.pid, signal.SIGSTOP)
    try:
        start = time.perf_counter()
        for step in range(count):
            pool.release(pool.acquire(sizes[step % len(sizes)]))
        each = (time.perf_counter() - start) / count
    finally:
        os.kill(daemon.pid, signal.SIGCONT)
    calls = mtier.memory.stats().system_allocations - before
    detail = f"{duration(each)} each, with the daemon stopped"
    return Result("pinned pool, warm acquire and release", calls, "calls", detail, at_most=0)


def caching(effort: Effort) -> Iterator[Result]:
    count = effort.count(1200, quick=20)
    with mtier.local_daemon("kind=host,size=4GiB,reserve=0") as daemon:
        sizes = {effort.size(size) for size in (256 * KIB, MIB, 4 * MIB, 16 * MIB)}
        leases, size = max((_chained(size, count), size) for size in sizes)
        detail = f"the worst of {len(sizes)} sizes, {size_text(size)}"
        yield Result(f"{count:,} chained offloads and frees", leases, "leases", detail, at_most=9)
        yield _pool(daemon, count * 50)
