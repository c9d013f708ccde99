"""The training helpers on a GPU, each beside what a user would pick instead.

Times are those of CUDA events, so under scripts/sim-gpu they are modelled.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mtier
from bench.measure import MIB, Effort, Result, duration, gpu_seconds, until
from mtier._library import native

_BLOCKS = 8
# The helpers learn from the first, and the banks are leased and pinned in the first two.
_WARM_UP = 2
_NEAR_BOUND = 1.1
_ADAMW_STEP: Callable[..., Any] = torch.optim.AdamW.step


class _Block(nn.Module):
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


class _OwnAdamW(torch.optim.AdamW):
    """mtier cannot know what its step does, as with an optimizer of another library."""

    def step(self, closure: Any = None) -> Any:
        return _ADAMW_STEP(self, closure)


class _Cost(NamedTuple):
    seconds: float
    peak_bytes: int


def _job(effort: Effort) -> tuple[nn.Sequential, torch.Tensor]:
    width = effort.count(4096, 128)
    with torch.device("cuda"):
        model = nn.Sequential(*(_Block(width).bfloat16() for _ in range(_BLOCKS)))
        return model, torch.randn(width, width, dtype=torch.bfloat16)


def _in_use(figure: str = "current") -> int:
    """This counts memory that has been freed, and still waits for another stream."""
    return int(torch.cuda.memory_stats()[f"active_bytes.all.{figure}"])


def _idle() -> int:
    torch.cuda.synchronize()
    until(lambda: not native.transfers_under_way(), "transfers to let go of their tensors")
    gc.collect()
    torch.cuda.empty_cache()
    return _in_use()


def _measure(step: Callable[[], object], idle: int, effort: Effort) -> _Cost:
    for _ in range(_WARM_UP):
        step()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    seconds = statistics.median(gpu_seconds(step) for _ in range(effort.count(3)))
    return _Cost(seconds, _in_use("peak") - idle)


def _compare(name: str, cost: _Cost, plain: _Cost) -> Result:
    memory = f"{cost.peak_bytes // MIB} MiB against {plain.peak_bytes // MIB}"
    times = f"{duration(cost.seconds)} against {duration(plain.seconds)}"
    return Result(name, cost.seconds / plain.seconds, "x the plain step", f"{times}; {memory}")


def _near_bound(name: str, cost: _Cost, bound: float) -> Result:
    detail = f"{duration(cost.seconds)} against {duration(bound)}"
    return Result(name, cost.seconds / bound, "x what compute and link allow", detail, _NEAR_BOUND)


def _each_step(total_bytes: int, effort: Effort) -> float:
    return total_bytes / (_WARM_UP + effort.count(3))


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


def _activations(effort: Effort, out_rate: float, back_rate: float) -> Iterator[Result]:
    model, tokens = _job(effort)
    tokens.requires_grad_()

    def checkpointed(x: torch.Tensor) -> torch.Tensor:
        for block in model:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    def step(around: Any, forward: Callable[[torch.Tensor], torch.Tensor] = model) -> None:
        with around:
            loss = forward(tokens).sum()
        loss.backward()  # type: ignore[no-untyped-call]

    def measure(*how: Any) -> _Cost:
        return _measure(functools.partial(step, *how), _idle(), effort)

    nothing = contextlib.nullcontext()
    step(nothing)  # so that the gradients count as idle
    plain, offloader = measure(nothing), mtier.offload_activations()
    ours = measure(offloader)
    yield _compare("offload_activations", ours, plain)
    forward = _measure(lambda: model(tokens), 0, effort).seconds
    out = _each_step(offloader.stats.offloaded_bytes, effort) / out_rate
    back = _each_step(offloader.stats.prefetched_bytes, effort) / back_rate
    bound = max(forward, out) + max(plain.seconds - forward, back)
    yield _near_bound("offload_activations, its bound", ours, bound)
    yield _compare("  checkpointing each block", measure(nothing, checkpointed), plain)
    yield _compare("  save_on_cpu", measure(torch.autograd.graph.save_on_cpu(True)), plain)
    with contextlib.suppress(ImportError):
        trl = importlib.import_module("trl.models.activation_offloading")
        yield _compare("  TRL's offloading", measure(trl.OffloadActivations()), plain)


def _weights(effort: Effort, back_rate: float) -> Iterator[Result]:
    def measure(offload: Callable[[nn.Module], Any]) -> tuple[_Cost, Any]:
        idle = _idle()
        model, tokens = _job(effort)
        handle = offload(model.eval())
        return _measure(torch.no_grad()(lambda: model(tokens)), idle, effort), handle

    plain, _ = measure(lambda _: None)
    ours, weights = measure(mtier.offload_weights)
    bound = max(plain.seconds, weights.size / back_rate)
    del weights
    yield _compare("offload_weights, inference", ours, plain)
    yield _near_bound("offload_weights, its bound", ours, bound)
    with contextlib.suppress(ImportError):
        accelerate = importlib.import_module("accelerate")
        theirs, _ = measure(lambda model: accelerate.cpu_offload(model, torch.device("cuda")))
        yield _compare("  Accelerate's cpu_offload", theirs, plain)


def _optimizer(effort: Effort, slower_rate: float) -> Iterator[Result]:
    def measure(make: Callable[[Iterator[nn.Parameter]], Any]) -> tuple[_Cost, _Cost, int]:
        """Of the whole step, and of the optimizer's part; and the bytes of its state."""
        idle = _idle()
        model, tokens = _job(effort)
        optimizer = make(model.parameters())

        def step() -> None:
            optimizer.zero_grad()
            model(tokens).sum().backward()
            optimizer.step()

        state = 2 * sum(parameter.nbytes for parameter in model.parameters())
        return _measure(step, idle, effort), _measure(optimizer.step, idle, effort), state

    plain, plain_part, state = measure(torch.optim.AdamW)
    ours, our_part, _ = measure(lambda given: mtier.OffloadOptimizer(torch.optim.AdamW(given)))
    yield _compare("OffloadOptimizer, AdamW", ours, plain)
    bound = max(plain_part.seconds, state / slower_rate)
    yield _near_bound("OffloadOptimizer.step, its bound", our_part, bound)
    whole, _, _ = measure(lambda given: mtier.OffloadOptimizer(_OwnAdamW(given)))
    yield _compare("OffloadOptimizer, stepping whole", whole, plain)


def helpers(effort: Effort) -> Iterator[Result]:
    out_rate, back_rate = link_rates(effort)
    bank = f"kind=host,size={effort.count(9216, 256)}MiB,reserve=0"
    with mtier.local_daemon(bank):
        yield from _activations(effort, out_rate, back_rate)
        yield from _weights(effort, back_rate)
        yield from _optimizer(effort, min(out_rate, back_rate))
