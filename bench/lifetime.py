"""The two ends of a client's life: its import, and its death."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import mtier
from bench import children
from bench.measure import GIB, Effort, Result, Timings, duration, size_text, until

_IMPORTS = """
import os, time
start = time.perf_counter()
import torch
before, between = len(os.listdir("/proc/self/fd")), time.perf_counter()
import mtier
print(between - start, time.perf_counter() - between, len(os.listdir("/proc/self/fd")) - before)
"""


def importing(effort: Effort) -> Iterator[Result]:
    # As after an install, the modules are compiled already.
    variables = {"PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", _IMPORTS]
    with mtier.local_daemon("kind=host,size=16MiB"):
        runs = [
            subprocess.check_output(command, env={**os.environ, **variables}).split()
            for _ in range(effort.count(8))
        ]
    theirs, ours, opened = ([float(text) for text in column] for column in zip(*runs[-7:]))
    timings = Timings({"torch": theirs, "mtier": ours})
    share, detail = 100 * timings.ratio("mtier", "torch"), timings.compare("mtier", "torch")
    yield Result("import mtier", share, "% of import torch", detail, at_most=3)
    yield Result("import mtier", max(opened), "descriptors opened", at_most=0)


def _after_a_kill(take: Callable[[], object], wait: Callable[[children.Child], object]) -> float:
    with children.holding(take) as victim:
        start = time.perf_counter()
        victim.kill()
        wait(victim)
        return time.perf_counter() - start


def death(effort: Effort) -> Iterator[Result]:
    size = effort.size(GIB)

    def available(_: children.Child) -> None:
        until(lambda: mtier.banks()[0].available_bytes == size, "the bank to be free")

    # Small pages on both sides, which are the slower to free. Each child leases what the last had.
    with mtier.local_daemon(f"kind=host,size={size},reserve=0,huge_pages=off"):
        turns = [
            (
                _after_a_kill(lambda: children.faulted_memfd(size), children.Child.await_exit),
                _after_a_kill(lambda: children.mapped_lease(size), available),
            )
            for _ in range(effort.count(7))
        ]
    kernel, ours = map(statistics.median, zip(*turns))
    yield Result(
        f"a killed client's {size_text(size)} can be leased",
        ours / (2 * kernel + 0.05),
        "x (2 plain frees + 50 ms)",
        f"{duration(ours)} against {duration(kernel)} plain",
        at_most=1,
    )
