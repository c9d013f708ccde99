"""The rate of a round trip against its size, beside the baselines, as a picture."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path

import matplotlib.pyplot as plt
import torch

import mtier
from bench import far, rivals
from bench.measure import KIB, MIB, Effort, alternate, size_text

_WAYS: dict[str, Callable[[torch.Tensor, torch.Tensor, torch.Tensor], object]] = {
    "mtier, host bank": lambda source, _, target: mtier.offload(source, "ram").prefetch(target),
    "two plain copies": lambda source, middle, target: target.copy_(middle.copy_(source)),
    "PyTorch's shared memory": lambda source, _, target: rivals.shared_memory(source, target),
    "mtier, disk bank": lambda source, _, target: mtier.offload(source, "ssd").prefetch(target),
}


def draw(file: Path, effort: Effort) -> None:
    sizes = [size for n in range(9) if (size := 4 * KIB << 2 * n) <= effort.size(256 * MIB)]
    rates: dict[str, list[float]] = {name: [] for name in _WAYS}
    with far.drive() as path:
        banks = ["name=ram,kind=host,size=1GiB", f"name=ssd,kind=disk,size=1GiB,path={path}"]
        with mtier.local_daemon(banks):
            for size in sizes:
                tensors = [torch.ones(size, dtype=torch.uint8) for _ in range(3)]
                calls = {name: functools.partial(way, *tensors) for name, way in _WAYS.items()}
                timings = alternate(calls, effort)
                for name, found in rates.items():
                    found.append(2 * size / timings.seconds(name) / 1e9)

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7.5, 4), layout="constrained")
    for name, found in rates.items():
        axes.loglog(sizes, found, "o-" if "mtier" in name else "s--", label=name, markersize=4)
    axes.set_xticks(sizes, [size_text(size) for size in sizes])
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="size of the tensor", ylabel="GB/s, there and back")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(file, metadata={"Date": None, "Creator": None})
