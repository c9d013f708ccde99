"""The size of the pages that a job on a CPU faults in."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
from pathlib import Path

import torch

_PR_SET_THP_DISABLE, _PR_GET_THP_DISABLE = 41, 42
# Among the fields of /proc/self/stat that follow the command's name.
_START_BRK = 44

_libc = ctypes.CDLL(None)
_libc.sbrk.restype = ctypes.c_size_t


def _prctl(option: int, value: int = 0) -> int:
    return int(_libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


@functools.cache
def _allows_huge_pages() -> bool:
    """Before mtier first suspends them."""
    return _prctl(_PR_GET_THP_DISABLE) == 0


def suspend_huge_pages(*, suspended: bool) -> None:
    if _allows_huge_pages():
        _prctl(_PR_SET_THP_DISABLE, suspended)


@functools.cache
def _heap_start() -> int:
    return int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[_START_BRK])


def prefer_huge_heap() -> None:
    """What a trim gives back is soon touched again, and a fault for each small page is slow."""
    size = _libc.sbrk(ctypes.c_ssize_t(0)) - _heap_start()
    _libc.madvise(ctypes.c_void_p(_heap_start()), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)


def untouched(size: int) -> torch.Tensor:
    """Bytes in small pages, none of which is resident."""
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # the kernel has no huge pages
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)
