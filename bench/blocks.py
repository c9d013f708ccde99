"""The cost of cutting blocks, and how much of a bank they can fill."""

from __future__ import annotations

import contextlib
import json
import random
import shutil
import subprocess
from collections.abc import Iterator

import torch

import mtier
from bench.measure import BUILD, KIB, MIB, Effort, Result, Timings

_PROGRAM = str(BUILD / "bin" / "bench_arena")


def _system_calls() -> Iterator[Result]:
    if shutil.which("strace") is None:
        return
    traced = subprocess.run(["strace", _PROGRAM, "calls"], capture_output=True, check=False)
    marks = [n for n, line in enumerate(traced.stderr.splitlines()) if line.startswith(b"getppid")]
    if len(marks) == 2:  # else tracing is forbidden here
        calls = marks[1] - marks[0] - 1
        yield Result("C++ allocate and free, warm", calls, "system calls", "in 100,000", at_most=0)


def allocation(effort: Effort) -> Iterator[Result]:
    crowd = effort.count(1_000_000, quick=10_000)
    flags = [
        "--benchmark_format=json",
        "--benchmark_enable_random_interleaving=true",
        f"--benchmark_repetitions={effort.count(15)}",
        f"--benchmark_min_time={0.001 if effort.quick else 0.05}",
    ]
    with mtier.local_daemon("kind=host,size=2GiB,reserve=0"):
        report = json.loads(subprocess.check_output([_PROGRAM, *flags, str(crowd)]))
        yield from _system_calls()
    rounds: dict[str, list[float]] = {}
    for run in report["benchmarks"]:
        rounds.setdefault(run["name"], []).append(run["real_time"] * 1e-9)
    timings = Timings(rounds)
    for name, ours, baseline, unit, bound in (
        ("C++ allocate and free, 256 B to 128 KiB", "mtier", "malloc", "x malloc", 5),
        (f"the same among {crowd:,} live blocks", "many", "few", "x among 1,000", 2),
    ):
        ratio, detail = timings.ratio(ours, baseline), timings.compare(ours, baseline)
        yield Result(name, ratio, unit, detail, at_most=bound)


def _payload(capacity: int, size: int) -> float:
    held = []
    mtier.memory.clear_cache()  # of segments cut for another size
    with contextlib.suppress(mtier.MTierOutOfMemoryError):
        while True:
            held.append(mtier.allocate(size, torch.uint8))
    return len(held) * size / capacity


def packing(effort: Effort) -> Iterator[Result]:
    capacity = effort.size(256 * MIB)
    least, most = 64 * KIB, capacity // 16
    draw = random.Random(0)
    # Just past a power of two is the worst case for most allocators.
    sizes = [most, *((least << n) + 1 for n in range((most // least).bit_length() - 1))]
    sizes += [round(least * (most / least) ** draw.random()) for _ in range(effort.count(40))]
    sizes += [capacity // n + 1 for n in range(17, 17 + effort.count(8))]
    with mtier.local_daemon(f"kind=host,size={capacity},reserve=0"):
        worst, size = min((_payload(capacity, size), size) for size in sizes)
    detail = f"the worst of {len(sizes)} sizes, {size:,} B"
    yield Result("a bank filled with equal tensors", 100 * worst, "% payload", detail, at_least=90)
