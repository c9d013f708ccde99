"""The time that `fit` adds on the host. It needs the simulated GPU, with shapes only."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bench import fit, fit_jobs
from bench.gpu_steps import idle_bytes
from bench.measure import Effort, Result
from mtier.training.fitting._value import Operation

_WARM_UP = 3


class _Counter(TorchDispatchMode):  # type: ignore[no-untyped-call]
    operations = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations += 1
        return func(*args, **(kwargs or {}))


def _seconds(job: fit_jobs.Job, effort: Effort) -> tuple[float, float]:
    """Of a step, and of that less the recomputed functions, which are slow to simulate."""
    make, recomputing = Operation.__init__, [0.0]

    def make_timed(operation: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                recomputing[0] += time.perf_counter() - start

        make(operation, timed, *args, **kwargs)

    steps = []
    with mock.patch.object(Operation, "__init__", make_timed):
        for _ in range(_WARM_UP + effort.count(9)):
            recomputing[0], start = 0, time.perf_counter()
            job.step()
            steps.append((whole := time.perf_counter() - start, whole - recomputing[0]))
            torch.cuda.synchronize()
    wholes, own = zip(*steps[_WARM_UP:])
    return statistics.median(wholes), statistics.median(own)


def added_time(effort: Effort) -> Iterator[Result]:
    job = fit_jobs.llama(effort)
    half = (job.cost(effort).peak_bytes + idle_bytes()) // 2
    with _Counter() as counter:  # type: ignore[no-untyped-call]
        job.step()
    with fit.bank(effort):
        half = max(half, job.least())
        for title, budget in (("fits anyway", None), ("has half its activations' room", half)):
            added = []
            for _ in range(effort.count(5)):
                plain, _ = _seconds(job, effort)
                with job.fitted(budget):
                    added.append([each - plain for each in _seconds(job, effort)])
            whole, own = (
                1e6 * statistics.median(each) / counter.operations for each in zip(*added)
            )
            detail = f"measured: a step of {counter.operations} that {title}"
            detail += f"; {whole:.1f} us with the simulator's time for what is recomputed"
            yield Result("fit, the host's added time", own, "us an operation", detail, 10)
