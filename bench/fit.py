"""`fit` on a GPU, beside what a user would pick instead."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

import mtier
from bench import fit_jobs
from bench.fit_jobs import Job
from bench.gpu_steps import Cost, compare, idle_bytes, in_use, link_rates, trl_offloading
from bench.measure import MIB, Effort, Result, duration

# Between the two rates of the link that have a target.
_FAST_LINK = 37.5e9


def bank(effort: Effort) -> contextlib.AbstractContextManager[object]:
    return mtier.local_daemon(f"kind=host,size={effort.count(11_264, 256)}MiB,reserve=0")


def _fitted(job: Job, budget: int | None, effort: Effort) -> Cost:
    """Its peak is that of every step, from the first."""
    with job.fitted(budget):
        job.step()
        job.step()
        first = in_use("peak")
        cost = job.cost(effort)
    return cost._replace(peak_bytes=max(cost.peak_bytes, first))


def headline(effort: Effort) -> Iterator[Result]:
    most = 0.5 if min(link_rates(effort)) > _FAST_LINK else 0.8
    with bank(effort):
        job = fit_jobs.mlp_blocks(effort)
        plain, theirs = job.cost(effort), job.checkpointed(len(job.layers), effort)
        ours = _fitted(job, theirs.peak_bytes, effort)
        yield compare("fit, at checkpointing's peak", ours, plain)
        yield compare("  checkpointing each block", theirs, plain)
        added = [cost.seconds - plain.seconds for cost in (ours, theirs)]
        detail = " against ".join(map(duration, added))
        yield Result("fit, its added time", added[0] / added[1], "x checkpointing's", detail, most)
        yield Result("fit, its peak", ours.peak_bytes / theirs.peak_bytes, "x the budget", "", 1)
        roomy = compare("fit, for a job that fits anyway", _fitted(job, None, effort), plain)
        yield Result(roomy.name, roomy.value, roomy.unit, roomy.detail, 1.01)


class Sweep(NamedTuple):
    plain: Cost
    #: Each way's settings, and each of fit's budgets.
    rivals: dict[str, list[Cost]]
    fitted: dict[int, Cost]


def sweep(make: Callable[[Effort], Job], effort: Effort) -> Sweep:
    """Over budgets from the least to the plain step's peak."""
    idle_bytes()
    job = make(effort)
    checkpointed = [job.checkpointed(count, effort) for count in range(len(job.layers) + 1)]
    rivals = {"checkpointing some layers": checkpointed}
    rivals["save_on_cpu"] = [job.cost(effort, torch.autograd.graph.save_on_cpu(True))]
    if importlib.util.find_spec("trl"):
        rivals["TRL's offloading"] = [job.cost(effort, trl_offloading())]
    plain, count = checkpointed[0], effort.count(10, 2)
    with bank(effort):
        least = job.least()
        budgets = [least + (plain.peak_bytes - least) * n // (count - 1) for n in range(count)]
        return Sweep(plain, rivals, {each: _fitted(job, each, effort) for each in budgets})


def _judged(name: str, found: Sweep) -> Iterator[Result]:
    rivals = [(cost, way) for way, costs in found.rivals.items() for cost in costs]
    ratios = []
    for budget, ours in found.fitted.items():
        detail = f"its peak is {ours.peak_bytes // MIB} MiB"
        if best := min((each for each in rivals if each[0].peak_bytes <= budget), default=None):
            ratios.append(ours.seconds / best[0].seconds)
            detail += f"; {best[1]} takes {best[0].seconds / found.plain.seconds:.2f}"
        title = f"  {name} in {budget // MIB} MiB"
        yield Result(title, ours.seconds / found.plain.seconds, "x the plain step", detail)
    fullest = max(cost.peak_bytes / budget for budget, cost in found.fitted.items())
    yield Result(f"{name}, the highest peak", fullest, "x its budget", "", 1)
    detail = f"another way meets {len(ratios)} of the budgets"
    yield Result(f"{name}, at worst", round(max(ratios), 3), "x the best other way", detail, 1)


def budgets(effort: Effort) -> Iterator[Result]:
    yield from _judged("the blocks", sweep(fit_jobs.mlp_blocks, effort))
    if importlib.util.find_spec("transformers"):
        yield from _judged("Llama 3.2 1B", sweep(fit_jobs.llama, effort))
        yield from _judged("ResNet-50", sweep(fit_jobs.resnet, effort))
