"""What the simulated GPU's clock assumes, in tests/fake_cuda/clock.h, as this GPU has it."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator

import torch

import mtier
from bench.gpu_steps import link_rates
from bench.measure import GIB, Effort, Result, gpu_seconds

_CALLS = 200


def _best(work: Callable[[], object]) -> float:
    return min(gpu_seconds(work) for _ in range(5))


def _host_seconds(call: Callable[[], object]) -> float:
    def once() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(_CALLS))


def _shortest_kernel(matrix: torch.Tensor, tiny: torch.Tensor) -> float:
    """They are queued behind products, so that the host's launches are not what is timed."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    for _ in range(10):
        torch.mm(matrix, matrix)
    start.record()
    for _ in range(_CALLS):
        tiny.neg_()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / _CALLS


def measured(effort: Effort) -> Iterator[Result]:
    side, size = effort.count(8192, 256), effort.size(GIB)
    matrix = torch.randn(side, side, dtype=torch.bfloat16, device="cuda")
    large, tiny = (torch.zeros(count, dtype=torch.int8, device="cuda") for count in (size, 4096))
    flops = 2 * side**3 / _best(lambda: matrix @ matrix)
    yield Result("bf16 products", flops / 1e12, "TFLOP/s", "kFlopsPerSecond")
    yield Result("memory", 2 * size / _best(large.neg) / 1e12, "TB/s", "kMemoryBytesPerSecond")
    for way, rate in zip(("from", "to"), link_rates(effort)):
        yield Result(f"the link {way} the GPU", rate / 1e9, "GB/s", "--link")
    if torch.cuda.device_count() > 1:
        peer = large.to("cuda:1")
        rate = size / _best(lambda: peer.copy_(large))
        yield Result("a peer", rate / 1e9, "GB/s", "kPeerBytesPerSecond")
    shortest = _shortest_kernel(matrix, tiny)
    yield Result("the shortest kernel", shortest * 1e6, "us", "kShortestOperation")
    yield Result("the host, for a kernel", _host_seconds(tiny.neg) * 1e6, "us", "kLaunchSeconds")
    with mtier.local_daemon("kind=host,size=2GiB,reserve=0"):
        mtier.reserve(size, device="cpu")
        start = time.perf_counter()
        mtier.reserve(size, device="cuda")
        rate = size / (time.perf_counter() - start)
        yield Result("pinning", rate / 1e9, "GB/s", "kPinningBytesPerSecond")
        seconds = _host_seconds(lambda: mtier.offload(tiny, non_blocking=True))
        yield Result("the host, for a transfer", seconds * 1e6, "us", "kTransferSeconds")
