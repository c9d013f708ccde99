"""Many tensors at once, many processes at once, and a small lease among large ones."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator

import torch

import mtier
from bench import children
from bench.measure import GIB, KIB, MIB, Effort, Result, Timings, duration, until


def small_tensors(effort: Effort) -> Iterator[Result]:
    count = effort.count(4096, quick=16)
    sources = [torch.randn(KIB) for _ in range(count)]
    middles, targets = ([torch.zeros(KIB) for _ in range(count)] for _ in range(2))
    rounds: dict[str, list[float]] = {"offload_many": [], "prefetch_many": [], "copy_": []}

    def copy(outs: list[torch.Tensor], ins: list[torch.Tensor]) -> None:
        for out, tensor in zip(outs, ins):
            out.copy_(tensor)

    with mtier.local_daemon("kind=host,size=1GiB,reserve=0"):
        for _ in range(effort.count(101)):
            marks = [time.perf_counter()]
            copy(middles, sources)
            copy(targets, middles)
            marks.append(time.perf_counter())
            remotes = mtier.offload_many(sources)
            marks.append(time.perf_counter())
            mtier.prefetch_many(remotes, targets)
            del remotes
            marks.append(time.perf_counter())
            rounds["copy_"].append((marks[1] - marks[0]) / count / 2)
            rounds["offload_many"].append((marks[2] - marks[1]) / count)
            rounds["prefetch_many"].append((marks[3] - marks[2]) / count)
    timings = Timings(rounds)
    for name in ("offload_many", "prefetch_many"):
        ratio, detail = timings.ratio(name, "copy_"), timings.compare(name, "copy_")
        yield Result(f"{name}, {count:,} of 4 KiB", ratio, "x a copy_ each", detail, at_most=2)


def processes(effort: Effort) -> Iterator[Result]:
    count, size, trips = effort.count(64, quick=2), effort.size(16 * MIB), 8
    own = functools.cache(lambda: [torch.full((size,), n, dtype=torch.uint8) for n in range(3)])

    def plain() -> None:
        source, middle, target = own()
        for _ in range(trips):
            middle.copy_(source)
            target.copy_(middle)

    def through_mtier() -> None:
        source, _, target = own()
        for _trip in range(trips):
            mtier.offload(source).prefetch(target)

    rounds: dict[str, list[float]] = {"plain": [], "mtier": []}
    with contextlib.ExitStack() as running:
        running.enter_context(mtier.local_daemon(f"kind=host,size={2 * count * size},reserve=0"))
        crowd = [running.enter_context(children.child(plain, through_mtier)) for _ in range(count)]
        for _ in range(effort.count(8, quick=2)):
            for task, seconds in enumerate(rounds.values()):
                start = time.perf_counter()
                children.together(crowd, task)
                seconds.append(time.perf_counter() - start)
    warm = Timings({name: seconds[1:] for name, seconds in rounds.items()})
    ours, theirs = (2 * trips * count * size / warm.seconds(n) / 1e9 for n in ("mtier", "plain"))
    yield Result(
        f"{count} processes moving 16 MiB tensors",
        warm.ratio("plain", "mtier"),
        "of the rate of plain copies",
        f"{ours:.1f} GB/s against {theirs:.1f}",
        at_least=0.9,
    )


def _small_leases(over: threading.Event) -> list[float]:
    seconds: list[float] = []
    while len(seconds) < 2 or not over.is_set():
        start = time.perf_counter()
        remote = mtier.allocate(4 * KIB, torch.uint8)
        seconds.append(time.perf_counter() - start)
        remote.free()
    return seconds


def _under_load(take: Callable[[int], object], size: int, faulters: int) -> list[float]:
    with contextlib.ExitStack() as running:
        victim = running.enter_context(children.holding(lambda: take(2 * size)))
        others = [
            running.enter_context(children.child(lambda: take(size // faulters)))
            for _ in range(faulters)
        ]
        over = threading.Event()
        leases = running.enter_context(concurrent.futures.ThreadPoolExecutor(1))
        running.callback(over.set)
        seconds = leases.submit(_small_leases, over)
        victim.kill()
        children.together(others)
        victim.await_exit()
        until(lambda: mtier.banks()[0].leased_bytes < 2 * size, "the victim's memory", 0.05)
    until(lambda: mtier.banks()[0].leased_bytes == 0, "the bank to be free")
    return seconds.result()


def lease_tail(effort: Effort) -> Iterator[Result]:
    size = effort.size(4 * GIB)
    # The daemon faults a segment on every core.
    cores = min(len(os.sched_getaffinity(0)), 16)
    ours: list[float] = []
    theirs: list[float] = []
    with mtier.local_daemon(f"kind=host,size={3 * size + 16 * MIB},reserve=0"):
        mtier.memory.set_cache_limit(0)
        for _ in range(effort.count(3)):
            theirs += _under_load(children.faulted_memfd, size, cores)
            ours += _under_load(children.mapped_lease, size, 1)
    tail, baseline = (
        statistics.quantiles(s, n=100, method="inclusive")[-1] for s in (ours, theirs)
    )
    yield Result(
        "a small lease's 99th percentile, loaded",
        tail / baseline,
        "x under a load beside the daemon",
        f"{duration(tail)} against {duration(baseline)}; "
        f"the longest {duration(max(ours))} against {duration(max(theirs))}",
        at_most=5,
    )
