"""The process's own memory: how much is free, getting some to load into, and giving it back."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import mmap

import torch

from mtier import _cuda
from mtier.remote import RemoteTensor

# Copies under way, and loads ahead of need, may take only this part of a GPU's free memory.
_TRANSFER_SHARE = 0.25
# On the host, a page fault for each 4 KiB would cost more than the load itself.
_HUGE_PAGE = 2 << 20
_LEAST_BETWEEN_TRIMS = 32 << 20
_MADV_POPULATE_WRITE = 23

_libc = ctypes.CDLL(None)


@functools.lru_cache(maxsize=16)  # the latest of each GPU
def _capacity(device: torch.device, reserved: int, fraction: float, _changes: int) -> float:
    """The driver is slow to ask, so this is cached until PyTorch's allocator next calls it."""
    free, total = torch.cuda.mem_get_info(device.index)
    # What is reserved may pass the total, since it counts pools in other banks.
    return min(reserved + free, fraction * total if fraction < 1 else math.inf)


def free_bytes(device: torch.device) -> float:
    """The most that PyTorch can still allocate there. It is infinite if PyTorch cannot tell."""
    if device.type != "cuda" or torch.cuda.get_allocator_backend() == "pluggable":
        return math.inf
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    reserved = stats["reserved_bytes"]["all"]
    fraction = torch.cuda.get_per_process_memory_fraction(device)
    changes = reserved["allocated"] + stats["num_alloc_retries"]
    capacity = _capacity(device, reserved["current"], fraction, changes)
    return capacity - int(stats["active_bytes"]["all"]["current"])


def transfer_budget(free: float) -> float:
    """The bytes that transfers may take, if `free` bytes would be free without them."""
    return max(free * _TRANSFER_SHARE, 0)


def _advise(tensor: torch.Tensor, advice: int) -> None:
    start = ctypes.c_void_p(tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE)
    _libc.madvise(start, ctypes.c_size_t(tensor.nbytes), advice)


def make_resident(tensor: torch.Tensor) -> None:
    _advise(tensor, _MADV_POPULATE_WRITE)


def lasting_target(remote: RemoteTensor, device: torch.device) -> torch.Tensor:
    """An ordinary tensor to load into, for the program to keep."""
    tensor = torch.empty_strided(remote.shape, remote.stride(), dtype=remote.dtype, device=device)
    if tensor.is_cpu and tensor.nbytes >= _HUGE_PAGE:
        _advise(tensor, mmap.MADV_HUGEPAGE)
    return tensor


def temporary_target(remote: RemoteTensor, device: torch.device) -> torch.Tensor:
    """A large one has its own mapping: a drive reads straight into it, and malloc keeps none."""
    size = remote.shape.numel() * remote.dtype.itemsize
    if device.type != "cpu" or size < _HUGE_PAGE:
        return lasting_target(remote, device)
    # The kernel aligns a whole number of huge pages. What is never touched costs nothing.
    pages = mmap.mmap(-1, -(-size // _HUGE_PAGE) * _HUGE_PAGE, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE, 0, size // _HUGE_PAGE * _HUGE_PAGE)
    flat = torch.frombuffer(pages, dtype=remote.dtype, count=remote.shape.numel())
    return flat.as_strided(remote.shape, remote.stride()).detach()


def trim_heap() -> None:
    """Without this, malloc keeps the memory that is freed between live blocks."""
    _libc.malloc_trim(0)


class HeapTrimmer:
    """Trims the heap each time that enough of it has been freed.

    PyTorch's aligned blocks seldom fit the holes that earlier ones left, so it would only grow.
    """

    def __init__(self, slack: int) -> None:
        self._slack = max(slack, _LEAST_BETWEEN_TRIMS)
        self._bytes = 0

    def note_freed(self, size: int) -> None:
        self._bytes += size
        if self._bytes >= self._slack:
            self._bytes = 0
            trim_heap()


def empty_caches() -> None:
    """Lets other processes use what has just been freed."""
    if _cuda.in_use():
        torch.cuda.empty_cache()
    trim_heap()
