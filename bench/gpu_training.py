"""Activation offload on a GPU, beside PyTorch's two ways of saving that memory."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

import mtier
from bench.measure import Effort, Result, Timings

# A layer's time grows with the square of its width, and what it saves only with the width. At this
# one, half of it is about 20 GB/s on an H100, which PCIe 4 can carry.
_WIDTH = 8192
_LAYERS = 6


def _step(how: str, layers: torch.nn.ModuleList, tokens: torch.Tensor) -> tuple[float, int]:
    """The seconds, and the bytes that the forward pass leaves for backward at its peak."""
    around: Any = contextlib.nullcontext()
    if how == "mtier":
        around = mtier.offload_activations(resident_bytes="35%", in_flight_bytes=6 * tokens.nbytes)
    elif how == "save_on_cpu":
        around = torch.autograd.graph.save_on_cpu(pin_memory=True)
    _synchronize(tokens)
    before = _memory(tokens, reset=True)
    start = time.perf_counter()
    with around:
        x = tokens
        for layer in layers:
            x = checkpoint(layer, x, use_reentrant=False) if how == "checkpointing" else layer(x)
        loss = x.sum()
    del x
    held = _memory(tokens, reset=False) - before
    loss.backward()  # type: ignore[no-untyped-call]
    _synchronize(tokens)
    return time.perf_counter() - start, held


def _synchronize(tokens: torch.Tensor) -> None:
    if tokens.is_cuda:
        torch.cuda.synchronize()


def _memory(tokens: torch.Tensor, *, reset: bool) -> int:
    if not tokens.is_cuda:
        return int(not reset)
    if reset:
        torch.cuda.reset_peak_memory_stats()
    return torch.cuda.max_memory_allocated()


def activations(effort: Effort, device: str = "cuda") -> Iterator[Result]:
    """On the CPU it only shows that it runs."""
    width, length = effort.count(_WIDTH, 128), effort.count(2048, 128)
    like: Any = {"device": device, "dtype": torch.bfloat16}
    layers = torch.nn.ModuleList(
        torch.nn.TransformerEncoderLayer(
            width, width // 128, 4 * width, 0, batch_first=True, **like
        )
        for _ in range(_LAYERS)
    )
    tokens = torch.randn(4, length, width, requires_grad=True, **like)
    seen: dict[str, list[tuple[float, int]]] = {}
    for _ in range(2 + effort.count(7)):
        for how in ("plain", "mtier", "save_on_cpu", "checkpointing"):
            seen.setdefault(how, []).append(_step(how, layers, tokens))
    timings = Timings({how: [seconds for seconds, _ in steps[2:]] for how, steps in seen.items()})
    for how in list(seen)[1:]:
        title, ours = ("GPU activations", True) if how == "mtier" else (f"  {how}", False)
        held, whole = seen[how][-1][1], seen["plain"][-1][1]
        detail = f"{held / 1e9:.1f} of {whole / 1e9:.1f} GB"
        yield Result(title, 100 * held / whole, "% of the memory", detail, 50 if ours else None)
        slowed, detail = 100 * (timings.ratio(how, "plain") - 1), timings.compare(how, "plain")
        yield Result(f"{title}, the step", slowed, "% slower", detail, 2 if ours else None)
