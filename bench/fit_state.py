"""`fit` on a GPU that holds an eighth of a job's weights, gradients and AdamW state."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
from torch import nn

import mtier
from bench.gpu_steps import Block, cost_of, idle_bytes, in_use, link_rates
from bench.measure import MIB, Effort, Result, duration

_BLOCKS = 20
_TIMES_THE_BUDGET = 8


def _job(effort: Effort, tokens: int) -> tuple[nn.Module, torch.optim.Optimizer, torch.Tensor]:
    width = effort.count(2048, 256)
    with torch.device("cuda"):
        model = nn.Sequential(*(Block(width).bfloat16() for _ in range(_BLOCKS)))
        inputs = torch.randn(effort.count(tokens, 16), width, dtype=torch.bfloat16)
    return model, torch.optim.AdamW(model.parameters()), inputs


def _step(model: nn.Module, optimizer: torch.optim.Optimizer, inputs: torch.Tensor) -> None:
    optimizer.zero_grad()
    model(inputs).sum().backward()
    optimizer.step()


def _bound(effort: Effort, tokens: int, rates: tuple[float, float]) -> tuple[float, int]:
    """The least seconds of a step, and the budget.

    Each part of the step takes the longest of its computation and its copies each way. Forward
    loads the weights. Backward loads them again, and stores the gradients. The optimizer loads
    both and its two moments, and stores all but the gradients. Each part is spared a whole
    budget's worth of weights, and activations count for nothing.
    """
    model, optimizer, inputs = job = _job(effort, tokens)
    size = sum(parameter.nbytes for parameter in model.parameters())
    budget = 4 * size // _TIMES_THE_BUDGET
    parts = functools.partial(_step, *job), lambda: model(inputs), optimizer.step
    whole, forward, update = (cost_of(part, 0, effort).seconds for part in parts)
    out, back = rates
    seconds = (
        max(forward, (size - budget) / back),
        max(whole - forward - update, size / out, (size - budget) / back),
        max(update, (3 * size - budget) / out, (4 * size - budget) / back),
    )
    return sum(seconds), budget


def _fitted(effort: Effort, tokens: int, rates: tuple[float, float]) -> Iterator[Result]:
    bound, budget = _bound(effort, tokens, rates)
    budget += idle_bytes()
    job = _job(effort, tokens)
    mtier.fit(job[0], budget)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        _step(*job)
    first = in_use("peak")
    cost = cost_of(functools.partial(_step, *job), 0, effort)
    title = f"fit, state of {_TIMES_THE_BUDGET} budgets, {tokens} tokens"
    detail = f"{duration(cost.seconds)} against {duration(bound)}"
    yield Result(title, cost.seconds / bound, "x what compute and link allow", detail, 1.15)
    peak = max(first, cost.peak_bytes)
    yield Result("  its peak", peak / budget, "x the budget", f"of {budget // MIB} MiB", 1)


def beyond_the_gpu(effort: Effort) -> Iterator[Result]:
    rates = link_rates(effort)
    with mtier.local_daemon(f"kind=host,size={effort.count(7936, 256)}MiB,reserve=0"):
        # With 2,048 tokens the activations alone are over three budgets, and share the link.
        for tokens in (256, 1024, 2048)[: effort.count(3)]:
            yield from _fitted(effort, tokens, rates)
