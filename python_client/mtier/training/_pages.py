"""Getting memory to load into, and giving back what was offloaded.

On the host, a page fault for each 4 KiB would cost more than the load itself.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
from ctypes import c_size_t, c_void_p

import torch

from mtier import _cuda, _layout
from mtier.remote import RemoteTensor

_libc = ctypes.CDLL(None)

_HUGE_PAGE = 2 << 20
_LEAST_BETWEEN_TRIMS = 32 << 20


def _empty_like(remote: RemoteTensor, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(remote.shape, remote.stride(), dtype=remote.dtype, device=device)


def lasting_target(remote: RemoteTensor, device: torch.device) -> torch.Tensor:
    """An ordinary tensor, on huge pages where the kernel gives them to those who ask."""
    tensor = _empty_like(remote, device)
    if tensor.is_cpu and remote.size >= _HUGE_PAGE:
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        _libc.madvise(c_void_p(start), c_size_t(remote.size), mmap.MADV_HUGEPAGE)
    return tensor


def passing_target(remote: RemoteTensor, device: torch.device) -> torch.Tensor:
    """With pages of its own: a drive reads straight into them, and malloc cannot keep them."""
    size = remote.shape.numel() * _layout.item_size(remote.dtype)
    if device.type != "cpu" or size < _HUGE_PAGE:
        return _empty_like(remote, device)
    # The kernel aligns a whole number of huge pages. What is never touched costs nothing.
    pages = mmap.mmap(-1, -(-size // _HUGE_PAGE) * _HUGE_PAGE, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE, 0, size // _HUGE_PAGE * _HUGE_PAGE)
    flat = torch.frombuffer(pages, dtype=remote.dtype, count=remote.shape.numel())
    return flat.as_strided(remote.shape, remote.stride()).detach()


def trim_heap() -> None:
    """malloc keeps what is freed between blocks that live on, where it saves nobody anything."""
    with contextlib.suppress(AttributeError):  # only glibc has it
        _libc.malloc_trim(0)


class Trimmer:
    """Trims the heap each time that enough of it has been freed.

    Aligned blocks, as PyTorch's are, mostly do not fit the holes that their like leave, so the heap
    would only grow.
    """

    def __init__(self, slack: int) -> None:
        self._slack = max(slack, _LEAST_BETWEEN_TRIMS)
        self._bytes = 0

    def note(self, size: int) -> None:
        self._bytes += size
        if self._bytes >= self._slack:
            self._bytes = 0
            trim_heap()


def give_back() -> None:
    """So that other processes can use what has just been freed."""
    if _cuda.in_use():
        torch.cuda.empty_cache()
    trim_heap()
