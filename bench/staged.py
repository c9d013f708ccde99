"""Disk and dpu banks, from Python, beside what their drive and link can do."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch

import mtier
from bench import far, links
from bench.measure import GIB, KIB, MIB, Effort, Result, Timings, size_text

#: Does something once, and gives the seconds that each way of it took.
Turn = Callable[[], Mapping[str, float]]

_WAYS = ("offload", "prefetch")
# Block size and depth. Drives differ in which they prefer, so the better is the baseline.
_FIO_SHAPES = ((512 * KIB, 16), (4 * MIB, 8))
_SMALL = 16 * KIB
_DEFAULT_STAGING = 32 * MIB

_MOVE_MUCH = """
import json, re, sys, torch, mtier
def mib(file, name):
    return int(re.search(name + r":\\s*(\\d+)", open(file).read())[1]) / 1024
bank, size, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
source = torch.randint(0, 256, (size,), dtype=torch.uint8)
target = torch.zeros_like(source)
open("/proc/self/clear_refs", "w").write("5")
own, cache = mib("/proc/self/status", "VmRSS"), mib("/proc/meminfo", "\\nCached")
remotes = [mtier.offload(source, bank, non_blocking=True) for _ in range(count)]
for remote in remotes:
    remote.prefetch(target, reuse=True)
    assert torch.equal(source, target)
own = mib("/proc/self/status", "VmHWM") - own
print(json.dumps([own, mib("/proc/meminfo", "\\nCached") - cache]))
"""


def _take_turns(turns: Mapping[str, Turn], effort: Effort) -> Timings:
    """Its names are "TURN WAY". The first round only warms up."""
    rounds: dict[str, list[float]] = {}
    for _ in range(1 + effort.count(9)):
        for name, turn in turns.items():
            for way, seconds in turn().items():
                rounds.setdefault(f"{name} {way}", []).append(seconds)
    return Timings({name: seconds[1:] for name, seconds in rounds.items()})


def _round_trip(
    bank: str, source: torch.Tensor, pieces: int, clock: Callable[[], float] = time.perf_counter
) -> Turn:
    """Gives the seconds for all of `source`, moved as that many tensors in one batch."""
    target = torch.zeros_like(source)
    sources, targets = source.chunk(pieces), target.chunk(pieces)

    def turn() -> dict[str, float]:
        target.zero_()
        time.sleep(0.02)  # PyTorch's threads spin for a while before they sleep
        start = clock()
        remotes = mtier.offload_many(sources, bank)
        middle = clock()
        mtier.prefetch_many(remotes, targets)
        end = clock()
        if not torch.equal(source, target):
            raise AssertionError("a round trip changed the tensor")
        return {"offload": middle - start, "prefetch": end - middle}

    return turn


def _fio(directory: Path, size: int) -> dict[str, Turn]:
    def turn(block: int, depth: int) -> dict[str, float]:
        verbs = zip(_WAYS, ("write", "read"))
        return {way: links.fio(directory, size, verb, block, depth) for way, verb in verbs}

    return {f"fio-{shape[0]}": functools.partial(turn, *shape) for shape in _FIO_SHAPES}


def _best(timings: Timings, prefix: str, way: str) -> str:
    names = (name for name in timings.rounds if name.startswith(prefix) and name.endswith(way))
    return min(names, key=timings.seconds)


def _torch_files(path: Path, source: torch.Tensor) -> dict[str, float]:
    start = time.perf_counter()
    with path.open("wb") as file:
        torch.save(source, file)
        file.flush()
        os.fsync(file.fileno())
        saving = time.perf_counter() - start
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    torch.load(path)
    loading = time.perf_counter() - start
    path.unlink()
    return {"offload": saving, "prefetch": loading}


def _both_ways(measure: Callable[[], float]) -> Turn:
    return lambda: dict.fromkeys(_WAYS, measure())


def _rate(size: int, seconds: float) -> str:
    return f"{size / seconds / 1e9:.2f} GB/s"


class _Figures:
    """Ratios of rates, from the timings of moving `size` bytes."""

    def __init__(self, timings: Timings, size: int) -> None:
        self._timings = timings
        self._size = size

    def share(self, title: str, name: str, baseline: str, of: str, least: float | None) -> Result:
        rates = (_rate(self._size, self._timings.seconds(each)) for each in (name, baseline))
        ratio = self._timings.ratio(baseline, name)
        return Result(title, ratio, f"of {of}", " against ".join(rates), at_least=least)

    def batch(self, bank: str, count: int) -> Iterator[Result]:
        for way in _WAYS:
            title = f"  {count} x {size_text(_SMALL)}, {way}"
            yield self.share(title, f"{bank}-batch {way}", f"{bank} {way}", "one large", 0.5)


def _batch(bank: str, source: torch.Tensor, count: int) -> Turn:
    """Scaled to the seconds that all of `source` would take."""
    part = source[: count * _SMALL]
    turn = _round_trip(bank, part, count)
    return lambda: {way: took * len(source) / len(part) for way, took in turn().items()}


def disk(effort: Effort) -> Iterator[Result]:
    size, count = effort.size(GIB), effort.count(4096, 16)
    source = torch.randint(0, 256, (size,), dtype=torch.uint8)
    with far.drive() as directory, far.daemon(directory, 3 * GIB):
        turns: dict[str, Turn] = {
            "disk": _round_trip("disk", source, 1),
            "disk-batch": _batch("disk", source, count),
            **_fio(directory, size),
            "torch": functools.partial(_torch_files, directory / "tensor.pt", source),
        }
        timings = _take_turns(turns, effort)
    figures = _Figures(timings, size)
    for way, rival in zip(_WAYS, ("torch.save and fsync", "cold torch.load")):
        best = _best(timings, "fio", way)
        yield figures.share(f"disk, {size_text(size)}, {way}", f"disk {way}", best, "fio", 0.9)
        yield figures.share(f"  {rival}", f"torch {way}", best, "fio", None)
    yield from figures.batch("disk", count)


def dpu(effort: Effort) -> Iterator[Result]:
    size, count = effort.size(256 * MIB), effort.count(4096, 16)
    source = torch.randint(0, 256, (size,), dtype=torch.uint8)
    with far.drive() as directory, far.daemon(directory, 3 * GIB):
        turns: dict[str, Turn] = {
            "iperf3": _both_ways(lambda: links.iperf3(size, 4)),
            "tcp": _round_trip("tcp", source, 1),
            "tcp-batch": _batch("tcp", source, count),
            "tag_bw": _both_ways(lambda: links.ucx_tag_bw(size, size, 3)),
            "cached-tag_bw": _both_ways(lambda: links.ucx_tag_bw(size, MIB, 3)),
            "ucx": _round_trip("ucx", source, 1),
            "far-disk": _round_trip("far-disk", source, 1),
            **_fio(directory, size),
        }
        timings = _take_turns(turns, effort)
    figures = _Figures(timings, size)
    for way in _WAYS:
        title = f"dpu over TCP, {size_text(size)}, {way}"
        yield figures.share(title, f"tcp {way}", f"iperf3 {way}", "iperf3", 0.7)
    yield from figures.batch("tcp", count)
    for way in _WAYS:
        yield figures.share(f"dpu over UCX, {way}", f"ucx {way}", f"tag_bw {way}", "tag_bw", 0.8)
        cached = f"cached-tag_bw {way}"
        yield figures.share("  beside one 1 MiB buffer", f"ucx {way}", cached, "tag_bw", None)
    for way in _WAYS:
        slower = max(f"iperf3 {way}", _best(timings, "fio", way), key=timings.seconds)
        tool = "the slower, " + ("fio" if slower.startswith("fio") else "iperf3")
        yield figures.share(f"dpu to the agent's disk, {way}", f"far-disk {way}", slower, tool, 0.8)


def encryption(effort: Effort) -> Iterator[Result]:
    size = effort.size(256 * MIB)
    source = torch.randint(0, 256, (size,), dtype=torch.uint8)
    with far.drive() as directory, far.daemon(directory, GIB) as cpu_clock:
        turns = {bank: _round_trip(bank, source, 1) for bank in ("tcp", "tls")}
        turns |= {f"{bank}-cpu": _round_trip(bank, source, 1, cpu_clock) for bank in turns}
        figures = _Figures(_take_turns(turns, effort), size)
    for way in _WAYS:
        title, baseline = f"dpu encrypted, {size_text(size)}, {way}", "encrypt = false"
        yield figures.share(title, f"tls {way}", f"tcp {way}", baseline, 0.6)
        title = "  by the CPU time of both ends"
        yield figures.share(title, f"tls-cpu {way}", f"tcp-cpu {way}", baseline, None)


def footprint(effort: Effort) -> Iterator[Result]:
    size, count = effort.size(256 * MIB), effort.count(32, 2)
    env = {**os.environ, "MTIER_STAGING": str(_DEFAULT_STAGING)}
    for bank in ("disk", "tls-disk"):
        with far.drive() as directory, far.daemon(directory, size * count + GIB):
            command = [sys.executable, "-c", _MOVE_MUCH, bank, str(size), str(count)]
            env["MTIER_SOCKET"] = os.environ["MTIER_SOCKET"]
            own, cache = json.loads(subprocess.check_output(command, env=env))
        where = "disk" if bank == "disk" else "an agent's disk"
        yield Result(
            f"{size_text(size * count)} to {where} and back",
            own,
            "MiB of client memory",
            f"with {size_text(_DEFAULT_STAGING)} of staging",
            at_most=_DEFAULT_STAGING // MIB + 64,
        )
        yield Result("  the page cache", cache, "MiB more", "the whole machine's", at_most=16)
