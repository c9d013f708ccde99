"""Making kernels, and on a GPU the speed and power of the side-aware copy."""

from __future__ import annotations

import ctypes
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import mtier
from bench.measure import GIB, Effort, Result, Timings, alternate, size_text
from mtier.cuda import kernels

_EXAMPLES = Path(__file__).resolve().parent.parent / "examples" / "kernels"
_QUEUED = 8
# NVML's reading is an average over up to a second.
_SETTLING = 1.5
_SAMPLING = 2.0

# A process remembers its kernels, so only a new one shows the cache on disk.
_CREATE = """
import json, pathlib, sys, time, mtier
seconds = []
for path in sys.argv[1:]:
    text = pathlib.Path(path).read_text()
    start = time.perf_counter()
    mtier.cuda.create_kernel(text)
    seconds.append(time.perf_counter() - start)
print(json.dumps(seconds))
"""


def from_cache(effort: Effort) -> Iterator[Result]:
    command = [
        sys.executable,
        "-c",
        _CREATE,
        *map(str, sorted(_EXAMPLES.glob("*.cu"), reverse=True)),
    ]
    runs: dict[str, list[list[float]]] = {"compiled": [], "cached": []}
    for _ in range(effort.count(5)):
        with tempfile.TemporaryDirectory() as cache:
            for times in runs.values():
                printed = subprocess.check_output(
                    command, env={**os.environ, "MTIER_KERNEL_CACHE": cache}
                )
                times.append(json.loads(printed))
    for name, part in (("a process's first", slice(1)), ("a later one", slice(1, None))):
        timings = Timings({how: [t for run in own for t in run[part]] for how, own in runs.items()})
        yield Result(
            f"cached create_kernel, {name}",
            timings.ratio("compiled", "cached"),
            "x faster than compiling",
            timings.compare("cached", "compiled"),
            at_least=20,
        )


class _PowerMeter:
    """Of the current GPU."""

    def __init__(self) -> None:
        self._nvml = ctypes.CDLL("libnvidia-ml.so.1")
        self._device = ctypes.c_void_p()
        info = mtier.memory.device_info()
        assert info is not None
        self._call("nvmlInit_v2")
        self._call("nvmlDeviceGetHandleByUUID", info.uuid.encode(), ctypes.byref(self._device))

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._nvml, function)(*arguments):
            raise OSError(f"{function} gave {status}")

    def watts(self, work: Callable[[], None], effort: Effort) -> float:
        """While `work` runs again and again."""
        readings: list[float] = []
        settled = time.monotonic() + (0 if effort.quick else _SETTLING)
        while not readings or (time.monotonic() < settled + _SAMPLING and not effort.quick):
            work()
            milliwatts = ctypes.c_uint()
            self._call("nvmlDeviceGetPowerUsage", self._device, ctypes.byref(milliwatts))
            if time.monotonic() >= settled:
                readings.append(milliwatts.value / 1e3)
        return statistics.mean(readings)


def _many(copy: Callable[[], object]) -> None:
    for _ in range(_QUEUED):
        copy()
    torch.cuda.synchronize()


def copies(bank: str, effort: Effort) -> Iterator[Result]:
    size = effort.size(GIB)
    pool = mtier.cuda.mem_pool(bank)
    with torch.cuda.use_mem_pool(pool):
        source = torch.randint(256, (size,), dtype=torch.uint8, device="cuda")
        target = torch.zeros_like(source)
    torch.ops.mtier.memcpy(target, source)
    if not torch.equal(target, source):
        raise AssertionError("memcpy changed the bytes")
    wrong = kernels.Options(wrong_side=True)
    ways: dict[str, Callable[[], object]] = {
        "own side": lambda: torch.ops.mtier.memcpy(target, source),
        "wrong side": lambda: kernels.launch(kernels.COPY_KERNEL, [target], [source], None, wrong),
        "cudaMemcpyAsync": lambda: target.copy_(source),
    }
    contenders = {name: functools.partial(_many, copy) for name, copy in ways.items()}
    timings = alternate(contenders, effort)
    for name in ("own side", "wrong side"):
        yield Result(
            f"memcpy, {name}, {size_text(size)}",
            timings.ratio("cudaMemcpyAsync", name),
            "x cudaMemcpyAsync's rate",
            f"{_QUEUED * size / timings.seconds(name) / 1e9:.0f} GB/s; {mtier.cuda.side_info()}",
            at_least=0.97 if name == "own side" else None,
        )
    try:
        meter = _PowerMeter()
        for name, work in contenders.items():
            yield Result(f"  power, {name}", meter.watts(work, effort), "W")
    except OSError as error:
        print(f"NVML does not give the power, so it is left out: {error}")
