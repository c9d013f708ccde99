"""Fitting a job into a budget of memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from mtier import _cuda
from mtier.bank_info import BankRef, banks, memory_allocated
from mtier.errors import MTierInvalidArgumentError, MTierOutOfMemoryError
from mtier.training import _parked_guards
from mtier.training._util import require_recent_pytorch, size_or_part
from mtier.training.fitting import _calls, _report
from mtier.training.fitting._job import Job
from mtier.training.fitting._meter import CpuMeter, GpuMeter, Meter
from mtier.training.fitting._private_daemon import ensure_daemon


class Fitted:
    """What `fit` returns. Print it to see the plan. The job stays fitted without it."""

    def __init__(self, job: Job) -> None:
        self._job = job

    @property
    def steps(self) -> int:
        """The backward passes so far."""
        return self._job.steps

    def add(self, model: nn.Module) -> None:
        """Brings another model, or one that wraps a fitted one, under the same budget."""
        _check([model], self._job)
        self._job.add(model)

    def remove(self) -> None:
        """Brings everything back, and leaves the job as it was. Call it between steps."""
        self._job.remove()

    def __repr__(self) -> str:
        job = self._job
        heading = _report.heading(job.budget, job.device)
        if job.latest is None:
            return f"{heading}\nIt has no plan yet. It measures the first step."
        state, plan = job.sizes(), job.plan_to_show(job.latest)
        lines = _report.describe(job.latest.profile, state, job.budget, plan, job.link)
        return "\n".join([heading, *lines])


def _check(models: Sequence[nn.Module], job: Job | None) -> None:
    for model in models:
        if not isinstance(model, nn.Module):
            raise MTierInvalidArgumentError(
                f"the model is a {type(model).__name__}. Give a Module, or a list of them"
            )
        if any(_calls.runner_of(module) not in (None, job) for module in model.modules()):
            raise MTierInvalidArgumentError("this model is fitted already. Call remove() first")
        _parked_guards.check_unparked(model.parameters())
        if names := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
            raise MTierInvalidArgumentError(f"{names[0]!r:.200} is on meta. Load the weights first")


def _device_of(models: Sequence[nn.Module]) -> torch.device:
    gpus = {p.device for model in models for p in model.parameters()} - {_cuda.CPU}
    if len(gpus) > 1:
        names = " and ".join(sorted(map(str, gpus)))
        raise MTierInvalidArgumentError(
            f"the model is on {names}, and a budget is for one device. Fit each part by itself"
        )
    return _cuda.resolve(gpus.pop()) if gpus else _cuda.CPU


def _budget(memory: int | str | None, meter: Meter) -> int:
    size, part = (0, 1.0) if memory is None else size_or_part(memory, "memory")
    if not (size or part):
        raise MTierInvalidArgumentError("memory is 0. Give a size, or None for all that is free")
    if size:
        return min(size, meter.most)
    if meter.most > 0 and meter.fair <= 0:
        raise MTierOutOfMemoryError(
            "this task already uses its equal part of the Slurm step's memory. Raise --mem, or "
            "give fit a size"
        )
    return min(int(part * meter.total), meter.fair)


def _saving_bank() -> BankRef:
    """A host bank is mapped into the process, so it saves a job on the CPU nothing."""
    for bank in banks():
        if bank.kind in ("disk", "dpu"):
            return bank.id
    raise MTierInvalidArgumentError(
        "on a CPU only a disk or dpu bank saves memory, and the daemon has neither. Add one"
    )


def fit(
    model: nn.Module | Sequence[nn.Module],
    memory: int | str | None = None,
    *,
    device: _cuda.DeviceRef | None = None,
    bank_id: BankRef = None,
) -> Fitted:
    """Makes a job run within a budget of memory, as fast as it can, with the same results.

        fitted = mtier.fit(model, "20GiB")    # and then train as before

    It measures a step, and then keeps, offloads or recomputes each activation. If that is not
    enough, it moves the optimizer's state, the gradients and the weights too.

    Args:
        model: One or a list. It is changed in place, and its optimizers are found.
        memory: The most for all the process's tensors on the device: a size, or a percentage of
            the device. By default, what is free. On a CPU, the most that resident memory may grow.
        device: Where a model that is on the CPU, and may not fit, is to run.
        bank_id: As for `offload`. On a CPU the default is the first disk or dpu bank.

    Raises:
        MTierOutOfMemoryError: At the end of a step, if no plan could meet the budget.
    """
    require_recent_pytorch("fit")
    models: list[Any] = list(model) if isinstance(model, (list, tuple)) else [model]
    if not models:
        raise MTierInvalidArgumentError("the list of models is empty. Give a Module")
    _check(models, None)
    where = _device_of(models) if device is None else _cuda.resolve(device)
    ensure_daemon()
    bank = _saving_bank() if bank_id is None and where.type == "cpu" else bank_id
    memory_allocated(bank)  # so that a wrong bank, or no daemon, is an error now
    meter = CpuMeter() if where.type == "cpu" else GpuMeter(where)
    job = Job(where, _budget(memory, meter), meter, bank)
    try:
        for each in models:
            job.add(each)
    except BaseException:
        job.remove()
        raise
    return Fitted(job)
