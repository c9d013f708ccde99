"""Runs benchmarks on the simulated GPU, at two rates of the link. Its times are modelled."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import mtier
from bench import fit, fit_host, fit_state, gpu_training
from bench.measure import MIB, Effort, Result

_SIM_GPU = Path(__file__).parents[1] / "tests/sim_gpu/launcher.py"
_LINKS = ("50GB", "25GB")
# Polls go on for as long as the copy takes. With the others, PyTorch asks which GPU is current.
_NOT_COUNTED = (b"cuEventQuery", b"cuCtxGetDevice", b"cuDevicePrimaryCtxGetState")


def _driver_calls(effort: Effort) -> Iterator[Result]:
    calls = ctypes.CDLL("libcuda.so.1").fake_cuda_calls

    def count() -> int:
        return int(calls(None) - sum(map(calls, _NOT_COUNTED)))

    with mtier.local_daemon("kind=host,size=64MiB"):
        tensor = torch.empty(4 * MIB, dtype=torch.uint8, device="cuda")
        remote = mtier.offload(tensor)
        transfers: dict[str, Callable[[], object]] = {
            "offload": lambda: mtier.offload(tensor),
            "prefetch": lambda: remote.prefetch(tensor, reuse=True),
            "non-blocking offload": lambda: mtier.offload(tensor, non_blocking=True).wait(),
        }
        for name, transfer in transfers.items():
            counts = []
            for _ in range(effort.count(100, 10)):
                before = count()
                transfer()
                counts.append(count() - before + 1)
            detail = "counted by the fake, with the polls of its wait as one"
            yield Result(f"a warm {name}", statistics.median(counts), "driver calls", detail, 12)


def _host_times(effort: Effort) -> Iterator[Result]:
    """These are measured, and include the fake driver's own time."""
    with mtier.local_daemon("kind=host,size=64MiB"):
        tensor = torch.empty(4 * MIB, dtype=torch.uint8, device="cuda")
        remote = mtier.offload(tensor)
        starts: dict[str, Callable[[], mtier.RemoteTensor]] = {
            "offload": lambda: mtier.offload(tensor, non_blocking=True),
            "prefetch": lambda: remote.prefetch(tensor, reuse=True, non_blocking=True),
        }
        for name, start in starts.items():
            seconds = []
            for _ in range(effort.count(300, 10)):
                before = time.thread_time()
                started = start()
                seconds.append(time.thread_time() - before)
                started.wait()
            detail = "the calling thread's CPU time, with the fake driver's calls"
            title = f"the host's time to start a CUDA {name}"
            yield Result(title, 1e6 * statistics.median(seconds), "us", detail)


_Benchmark = Callable[[Effort], Iterator[Result]]
#: For each group: what is modelled, and what is then counted or measured.
_GROUPS: dict[str, tuple[list[_Benchmark], list[_Benchmark]]] = {
    "fit-model": ([fit.headline, fit_state.beyond_the_gpu], [fit_host.added_time]),
    "budgets-model": ([fit.budgets], []),
    "gpu-model": ([gpu_training.helpers], [_driver_calls, _host_times]),
}


def _in_children(group: str, effort: Effort) -> Iterator[Result]:
    for link in _LINKS[-1:] if effort.quick else _LINKS:
        command = [sys.executable, str(_SIM_GPU), "--shapes-only", "--link", link, "--"]
        command += [sys.executable, "-m", __name__, group, link, str(int(effort.quick))]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            yield from (Result(**json.loads(line)) for line in child.stdout or ())
        if child.returncode:
            raise subprocess.CalledProcessError(child.returncode, command)


GROUPS = {name: functools.partial(_in_children, name) for name in _GROUPS}


def _main(group: str, link: str, quick: str) -> None:
    def send(result: Result) -> None:
        print(json.dumps(dataclasses.asdict(result)), flush=True)

    effort, (modelled, measured) = Effort(quick == "1"), _GROUPS[group]
    for benchmark in modelled:
        for result in benchmark(effort):
            detail = f"modelled at {link}/s: {result.detail}".removesuffix(": ")
            send(dataclasses.replace(result, detail=detail))
    for benchmark in measured if link == _LINKS[-1] else ():
        for result in benchmark(effort):
            send(result)


if __name__ == "__main__":
    _main(*sys.argv[1:])
