"""Keeps track of the program's CUDA graphs, of which neither the driver nor PyTorch has a list."""

from __future__ import annotations

import contextlib
import functools
import gc
import time
import traceback
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.cuda import CUDAGraph

from mtier import _cuda, _torch
from mtier._library import native
from mtier.errors import MTierError, MTierInvalidArgumentError

_capturing: set[int] = set()
#: Each with its GPU, where that is known, and the time of its capture. A WeakKeyDictionary would
#: run Python as a graph is dropped, and so could swallow a Ctrl-C.
_captured: dict[weakref.ref[CUDAGraph], tuple[int | None, float]] = {}


def count_on(*devices: torch.device, since: float = 0) -> int:
    """Counts the graphs there. Each may hold the address of any tensor older than itself."""
    gpus = {device.index for device in devices if device.type == "cuda"}

    def count() -> int:
        captures = _captured.copy().values()
        return sum(gpu in (None, *gpus) and when >= since for gpu, when in captures)

    if not (gpus and count()):
        return 0
    gc.collect()
    return count()


def check_none_on(devices: Iterable[torch.device]) -> None:
    """Raises if a graph may use tensors on these devices, which are about to move."""
    if count := count_on(*set(devices)):
        raise MTierInvalidArgumentError(
            f"this GPU has {count} captured CUDA graph{'s' * (count > 1)}, which would go on using "
            "the tensors' old addresses. Call reset() on each, and capture it again once they are "
            "back; or if none uses these tensors, pass unrelated_graphs=True"
        )


def _note_capture(graph: CUDAGraph, *, begins: bool) -> None:
    if begins != (id(graph) in _capturing):
        _capturing.symmetric_difference_update([id(graph)])
        with contextlib.suppress(MTierError):  # without libmtier, nothing can spoil a capture
            native.note_capture(begins)


def _is_for_inductor() -> bool:
    """Inductor's graphs do not count, since it checks their inputs' addresses at each replay."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return _torch.INDUCTOR_GRAPHS in modules


def watch() -> None:
    """Wraps the methods of CUDAGraph that begin, end and reset a capture."""
    begin, end, reset = CUDAGraph.capture_begin, CUDAGraph.capture_end, CUDAGraph.reset

    @functools.wraps(begin)
    def capture_begin(graph: CUDAGraph, *args: Any, **kwargs: Any) -> None:
        _note_capture(graph, begins=True)
        try:
            begin(graph, *args, **kwargs)
        except BaseException:
            _note_capture(graph, begins=False)
            raise

    @functools.wraps(end)
    def capture_end(graph: CUDAGraph) -> None:
        try:
            end(graph)
        finally:
            _note_capture(graph, begins=False)
        if not _is_for_inductor():
            _captured[weakref.ref(graph, _captured.pop)] = (
                torch.cuda.current_device(),
                time.monotonic(),
            )

    @functools.wraps(reset)
    def forget(graph: CUDAGraph) -> None:
        reset(graph)
        _captured.pop(weakref.ref(graph), None)

    kind: Any = CUDAGraph
    kind.capture_begin, kind.capture_end, kind.reset = capture_begin, capture_end, forget
    if _cuda.in_use():  # some may be older than this import
        older = (each for each in gc.get_referrers(kind) if type(each) is kind)
        _captured.update({weakref.ref(graph, _captured.pop): (None, 0) for graph in older})
