"""What PyTorch cannot do once its allocator is replaced, and gives the new one no hook for."""

from __future__ import annotations

import functools
import warnings
from typing import Any, NoReturn

import torch

from mtier import _torch
from mtier.errors import MTierUnsupportedError, MTierWarning

_REMEDY = "Use mtier.cuda.mem_pool instead"


def _refuse_statistics(*_: object, **__: object) -> NoReturn:
    raise MTierUnsupportedError(
        f"PyTorch keeps no memory statistics with mtier.cuda.allocator(). {_REMEDY}, or read "
        "mtier.memory.active_memory() and peak_memory()"
    )


def _keep_benchmark_off(wanted: bool) -> None:
    """With it, each new convolution would fail, by asking the allocator for its largest block."""
    _torch.set_cudnn_benchmark(False)
    if wanted:
        message = f"cudnn.benchmark cannot work with mtier.cuda.allocator(), and is off. {_REMEDY}"
        warnings.warn(message, MTierWarning, stacklevel=3)


def _explain() -> None:
    _torch.wrap_builtins(lambda _: _refuse_statistics, *_torch.MEMORY_STATISTICS)
    _torch.wrap_builtins(lambda _: _keep_benchmark_off, _torch.SET_CUDNN_BENCHMARK)
    vars(type(torch.backends.cudnn))["benchmark"].setter = _keep_benchmark_off
    _keep_benchmark_off(torch.backends.cudnn.benchmark)


def _explaining(replace: _torch.Function) -> _torch.Function:
    def replace_and_explain(allocator: Any) -> None:
        replace(allocator)
        _explain()

    return replace_and_explain


@functools.cache
def explain_once_replaced() -> None:
    _torch.wrap_builtins(_explaining, _torch.CHANGE_ALLOCATOR)
