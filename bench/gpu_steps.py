"""A model for the benchmarks on a GPU, and the time and memory that a step takes there.

Times are those of CUDA events, so under scripts/sim-gpu they are modelled.
"""

from __future__ import annotations

import gc
import importlib
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from bench.measure import MIB, Effort, Result, duration, gpu_seconds, until
from mtier._library import native

_BLOCKS = 8
#: mtier learns from the first, and the banks are leased and pinned in the first two.
WARM_UP = 2


class Block(nn.Module):
    """A transformer's, less attention."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = width * 7 // 2
        self.norm = nn.RMSNorm(width)
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.norm(x)
        added: torch.Tensor = self.down(nn.functional.silu(self.gate(normed)) * self.up(normed))
        return x + added


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int


def blocks(effort: Effort) -> tuple[nn.Sequential, torch.Tensor]:
    width = effort.count(4096, 128)
    with torch.device("cuda"):
        model = nn.Sequential(*(Block(width).bfloat16() for _ in range(_BLOCKS)))
        return model, torch.randn(width, width, dtype=torch.bfloat16)


def in_use(figure: str = "current") -> int:
    """This counts memory that has been freed, and still waits for another stream."""
    return int(torch.cuda.memory_stats()[f"active_bytes.all.{figure}"])


def idle_bytes() -> int:
    torch.cuda.synchronize()
    until(lambda: not native.transfers_under_way(), "transfers to let go of their tensors")
    gc.collect()
    torch.cuda.empty_cache()
    return in_use()


def cost_of(step: Callable[[], object], idle: int, effort: Effort) -> Cost:
    for _ in range(WARM_UP):
        step()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    seconds = statistics.median(gpu_seconds(step) for _ in range(effort.count(3)))
    return Cost(seconds, in_use("peak") - idle)


def compare(name: str, cost: Cost, plain: Cost) -> Result:
    memory = f"{cost.peak_bytes // MIB} MiB against {plain.peak_bytes // MIB}"
    times = f"{duration(cost.seconds)} against {duration(plain.seconds)}"
    return Result(name, cost.seconds / plain.seconds, "x the plain step", f"{times}; {memory}")


def link_rates(effort: Effort) -> tuple[float, float]:
    """Of pinned copies from the GPU and to it, in bytes a second."""
    host = torch.empty(effort.size(256 * MIB), dtype=torch.uint8, pin_memory=True)
    own = host.cuda()
    copies = (
        lambda: host.copy_(own, non_blocking=True),
        lambda: own.copy_(host, non_blocking=True),
    )
    out, back = (host.numel() / min(gpu_seconds(copy) for _ in range(3)) for copy in copies)
    return out, back


def trl_offloading() -> Any:
    offloading = importlib.import_module("trl.models.activation_offloading").OffloadActivations()
    offloading.virtual_memory_safe_pct = 100  # outside Accelerate, its warning about RAM raises
    return offloading
