"""The pictures in the docs."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch

import mtier
from bench import far, fit, fit_jobs, rivals
from bench.gpu_steps import link_rates
from bench.measure import GIB, KIB, MIB, Effort, alternate, size_text

_WAYS: dict[str, Callable[[torch.Tensor, torch.Tensor, torch.Tensor], object]] = {
    "mtier, host bank": lambda source, _, target: mtier.offload(source, "ram").prefetch(target),
    "two plain copies": lambda source, middle, target: target.copy_(middle.copy_(source)),
    "PyTorch's shared memory": lambda source, _, target: rivals.shared_memory(source, target),
    "mtier, disk bank": lambda source, _, target: mtier.offload(source, "ssd").prefetch(target),
}


def rates(file: Path, effort: Effort) -> None:
    """The rate of a round trip against its size, beside the baselines."""
    sizes = [size for n in range(9) if (size := 4 * KIB << 2 * n) <= effort.size(256 * MIB)]
    seen: dict[str, list[float]] = {name: [] for name in _WAYS}
    with far.drive() as path:
        banks = ["name=ram,kind=host,size=1GiB", f"name=ssd,kind=disk,size=1GiB,path={path}"]
        with mtier.local_daemon(banks):
            for size in sizes:
                tensors = [torch.ones(size, dtype=torch.uint8) for _ in range(3)]
                calls = {name: functools.partial(way, *tensors) for name, way in _WAYS.items()}
                timings = alternate(calls, effort)
                for name, found in seen.items():
                    found.append(2 * size / timings.seconds(name) / 1e9)

    axes = _axes()
    for name, found in seen.items():
        axes.loglog(sizes, found, "o-" if "mtier" in name else "s--", label=name, markersize=4)
    axes.set_xticks(sizes, [size_text(size) for size in sizes])
    axes.set(xlabel="size of the tensor", ylabel="GB/s, there and back")
    _save(axes, file)


def budgets(file: Path, effort: Effort) -> None:
    """A step's time against its memory, with fit and with the alternatives."""
    found = fit.sweep(fit_jobs.mlp_blocks, effort)
    axes = _axes()
    for name, costs in {"mtier.fit": list(found.fitted.values()), **found.rivals}.items():
        memory = [cost.peak_bytes / GIB for cost in costs]
        times = [cost.seconds / found.plain.seconds for cost in costs]
        style = "o-" if "mtier" in name else "s--" if len(costs) > 1 else "D"
        axes.plot(memory, times, style, label=name, markersize=5)
    link = f"{min(link_rates(effort)) / 1e9:.0f} GB/s"
    simulated = "FAKE_CUDA_CLOCK" in os.environ
    where = "Modelled on a simulated H100" if simulated else torch.cuda.get_device_name()
    axes.set(xlabel="peak memory on the GPU, in GiB", ylabel="times the plain step's time")
    axes.set(title=f"{where}, with a link of {link}", xlim=0, yscale="log")
    axes.set_ylim(top=7)  # room for the legend
    axes.set_yticks([1, 1.25, 1.5, 2, 3, 4, 5])
    _save(axes, file)


def _axes() -> Any:
    return plt.subplots(figsize=(7.5, 4), layout="constrained")[1]


def _save(axes: Any, file: Path) -> None:
    plt.rcParams["svg.fonttype"] = "none"
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    axes.legend(ncols=2)
    axes.figure.savefig(file, metadata={"Date": None, "Creator": None})
