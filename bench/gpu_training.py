"""The training helpers on a GPU, each beside what a user would pick instead."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mtier
from bench.gpu_steps import (
    WARM_UP,
    Cost,
    blocks,
    compare,
    cost_of,
    idle_bytes,
    link_rates,
    trl_offloading,
)
from bench.measure import Effort, Result, duration

_NEAR_BOUND = 1.1
_ADAMW_STEP: Callable[..., Any] = torch.optim.AdamW.step


class _OwnAdamW(torch.optim.AdamW):
    """mtier cannot know what its step does, as with an optimizer of another library."""

    def step(self, closure: Any = None) -> Any:
        return _ADAMW_STEP(self, closure)


def _near_bound(name: str, cost: Cost, bound: float) -> Result:
    detail = f"{duration(cost.seconds)} against {duration(bound)}"
    return Result(name, cost.seconds / bound, "x what compute and link allow", detail, _NEAR_BOUND)


def _each_step(total_bytes: int, effort: Effort) -> float:
    return total_bytes / (WARM_UP + effort.count(3))


def _activations(effort: Effort, out_rate: float, back_rate: float) -> Iterator[Result]:
    model, tokens = blocks(effort)
    tokens.requires_grad_()

    def checkpointed(x: torch.Tensor) -> torch.Tensor:
        for block in model:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    def step(around: Any, forward: Callable[[torch.Tensor], torch.Tensor] = model) -> None:
        with around:
            loss = forward(tokens).sum()
        loss.backward()  # type: ignore[no-untyped-call]

    def measure(*how: Any) -> Cost:
        return cost_of(functools.partial(step, *how), idle_bytes(), effort)

    nothing = contextlib.nullcontext()
    step(nothing)  # so that the gradients count as idle
    plain, offloader = measure(nothing), mtier.offload_activations()
    ours = measure(offloader)
    yield compare("offload_activations", ours, plain)
    forward = cost_of(lambda: model(tokens), 0, effort).seconds
    out = _each_step(offloader.stats.offloaded_bytes, effort) / out_rate
    back = _each_step(offloader.stats.prefetched_bytes, effort) / back_rate
    bound = max(forward, out) + max(plain.seconds - forward, back)
    yield _near_bound("offload_activations, its bound", ours, bound)
    yield compare("  checkpointing each block", measure(nothing, checkpointed), plain)
    yield compare("  save_on_cpu", measure(torch.autograd.graph.save_on_cpu(True)), plain)
    with contextlib.suppress(ImportError):
        yield compare("  TRL's offloading", measure(trl_offloading()), plain)


def _weights(effort: Effort, back_rate: float) -> Iterator[Result]:
    def measure(offload: Callable[[nn.Module], Any]) -> tuple[Cost, Any]:
        idle = idle_bytes()
        model, tokens = blocks(effort)
        handle = offload(model.eval())
        return cost_of(torch.no_grad()(lambda: model(tokens)), idle, effort), handle

    plain, _ = measure(lambda _: None)
    ours, weights = measure(mtier.offload_weights)
    bound = max(plain.seconds, weights.size / back_rate)
    del weights
    yield compare("offload_weights, inference", ours, plain)
    yield _near_bound("offload_weights, its bound", ours, bound)
    with contextlib.suppress(ImportError):
        accelerate = importlib.import_module("accelerate")
        theirs, _ = measure(lambda model: accelerate.cpu_offload(model, torch.device("cuda")))
        yield compare("  Accelerate's cpu_offload", theirs, plain)


def _optimizer(effort: Effort, slower_rate: float) -> Iterator[Result]:
    def measure(make: Callable[[Iterator[nn.Parameter]], Any]) -> tuple[Cost, Cost, int]:
        """Of the whole step, and of the optimizer's part; and the bytes of its state."""
        idle = idle_bytes()
        model, tokens = blocks(effort)
        optimizer = make(model.parameters())

        def step() -> None:
            optimizer.zero_grad()
            model(tokens).sum().backward()
            optimizer.step()

        state = 2 * sum(parameter.nbytes for parameter in model.parameters())
        return cost_of(step, idle, effort), cost_of(optimizer.step, idle, effort), state

    plain, plain_part, state = measure(torch.optim.AdamW)
    ours, our_part, _ = measure(lambda given: mtier.OffloadOptimizer(torch.optim.AdamW(given)))
    yield compare("OffloadOptimizer, AdamW", ours, plain)
    bound = max(plain_part.seconds, state / slower_rate)
    yield _near_bound("OffloadOptimizer.step, its bound", our_part, bound)
    whole, _, _ = measure(lambda given: mtier.OffloadOptimizer(_OwnAdamW(given)))
    yield compare("OffloadOptimizer, stepping whole", whole, plain)


def helpers(effort: Effort) -> Iterator[Result]:
    out_rate, back_rate = link_rates(effort)
    bank = f"kind=host,size={effort.count(9216, 256)}MiB,reserve=0"
    with mtier.local_daemon(bank):
        yield from _activations(effort, out_rate, back_rate)
        yield from _weights(effort, back_rate)
        yield from _optimizer(effort, min(out_rate, back_rate))
