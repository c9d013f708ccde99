"""Noticing that a program takes a tensor's address, after which its memory must stay where it is.

An optimizer may keep a table of addresses, and let go of the tensors.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator

import torch

from mtier.training import _storage

TAKEN = (
    "the program has taken a tensor's address, and may use it at any time. An optimizer that "
    "treats each parameter alone avoids that with per_parameter=True"
)

# These use an address only during the call that takes it.
_BRIEF_USERS = ("mtier", "torch", "triton", "bitsandbytes")

_lock = threading.Lock()
_watchers = 0


def _data_ptr(tensor: torch.Tensor) -> int:
    package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
    if package not in _BRIEF_USERS and (storage := _storage.of(tensor)) is not None:
        note_taken(storage)
    return torch._C.TensorBase.data_ptr(tensor)


def note_taken(storage: _storage.Storage) -> None:
    vars(storage)["mtier_addressed"] = True


def was_taken(storage: _storage.Storage) -> bool:
    return "mtier_addressed" in vars(storage)


@contextlib.contextmanager
def watch() -> Iterator[None]:
    """A TorchFunctionMode would see it too, but would change what torch.compile makes."""
    global _watchers
    with _lock:
        _watchers += 1
        torch.Tensor.data_ptr = _data_ptr  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        with _lock:
            _watchers -= 1
            if not _watchers:
                del torch.Tensor.data_ptr
