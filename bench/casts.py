"""Casting while offloading, beside casting first."""

from __future__ import annotations

import functools
import subprocess
import sys
from collections.abc import Iterator

import torch

import mtier
from bench.measure import MIB, Effort, Result, alternate, size_text

# In a process of its own, since the kernel keeps one peak for each. The bank's pages are warm.
_EXTRA_MEMORY = """
import pathlib, sys, torch, mtier
from bench.measure import field
tensor = torch.randn(int(sys.argv[1]) // 4)
mtier.offload(tensor[: len(tensor) // 2]).free()
status = pathlib.Path("/proc/self/status")
pathlib.Path("/proc/self/clear_refs").write_text("5")
before = field(status, "VmRSS")
mtier.offload(tensor, dtype=torch.bfloat16).prefetch(tensor)
print((field(status, "VmHWM") - before) / 1024)
"""


def on_cpu(effort: Effort) -> Iterator[Result]:
    size = effort.size(256 * MIB)
    tensor = torch.randn(size // 4)
    with mtier.local_daemon("kind=host,size=2GiB,reserve=0"):
        for dtype in (torch.bfloat16, torch.float16, torch.float8_e4m3fn):
            yield from _beside_two_passes(tensor, dtype, effort)
        timings = alternate(
            {
                "scaled": lambda: mtier.offload(tensor, dtype=mtier.scaled_fp8).prefetch(tensor),
                "plain": lambda: mtier.offload(tensor).prefetch(tensor),
            },
            effort,
        )
        yield Result(
            "round trip as scaled_fp8",
            timings.ratio("scaled", "plain"),
            "x one with no cast",
            timings.compare("scaled", "plain"),
        )
        extra = subprocess.check_output([sys.executable, "-c", _EXTRA_MEMORY, str(size)])
    yield Result(f"bfloat16 round trip, {size_text(size)}", float(extra), "MiB extra", at_most=16)


def _beside_two_passes(
    tensor: torch.Tensor, dtype: torch.dtype, effort: Effort
) -> Iterator[Result]:
    narrow, target = mtier.offload(tensor, dtype=dtype), torch.empty_like(tensor)
    plain = mtier.offload(tensor.to(dtype))
    ways = {
        "offload": (
            lambda: mtier.offload(tensor, dtype=dtype),
            lambda: mtier.offload(tensor.to(dtype)),
        ),
        "prefetch": (
            lambda: narrow.prefetch(target, reuse=True),
            lambda: target.copy_(plain.prefetch(reuse=True)),
        ),
    }
    for way, (fused, apart) in ways.items():
        timings = alternate({"fused": fused, "apart": apart}, effort)
        yield Result(
            f"{way}, float32 as {str(dtype).removeprefix('torch.')}",
            timings.ratio("apart", "fused"),
            "x faster than in two passes",
            timings.compare("fused", "apart"),
            at_least=1.3 if (way, dtype) == ("offload", torch.bfloat16) else None,
        )


def on_gpu(tensor: torch.Tensor, bank: str, effort: Effort) -> Iterator[Result]:
    """`tensor` is of float32."""
    forms = {"float32": None, "bfloat16": torch.bfloat16, "scaled_fp8": mtier.scaled_fp8}
    remotes = {name: mtier.offload(tensor, bank, dtype=dtype) for name, dtype in forms.items()}
    target = torch.empty_like(tensor)
    if not torch.equal(remotes["bfloat16"].prefetch(target, reuse=True), tensor.bfloat16().float()):
        raise AssertionError("the fused cast differs from PyTorch's")
    offloads = {name: functools.partial(each.copy_from, tensor) for name, each in remotes.items()}
    prefetches = {
        name: functools.partial(each.prefetch, target, reuse=True) for name, each in remotes.items()
    }
    for way, contenders in (("offload", offloads), ("prefetch", prefetches)):
        timings = alternate(contenders, effort)
        for name in ("bfloat16", "scaled_fp8"):
            yield Result(
                f"GPU {way} as {name}, {bank} bank",
                timings.ratio("float32", name),
                "x faster than as float32",
                timings.compare(name, "float32"),
                at_least=1.8 if (way, name) == ("offload", "bfloat16") else None,
            )
