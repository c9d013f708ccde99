"""Banks behind PyTorch's own CUDA allocation."""

from __future__ import annotations

import functools

import torch
from torch.cuda.memory import CUDAPluggableAllocator

from mtier import _client, _cuda, _torch
from mtier._client import BankRef
from mtier._library import load_nvrtc, native
from mtier.cuda import _allocator_limits
from mtier.errors import MTierUnsupportedError


@functools.cache
def _wrap(client: native.Client, *functions: int) -> CUDAPluggableAllocator:
    # Its constructor finds functions by name, and those for one bank have none.
    made = object.__new__(CUDAPluggableAllocator)
    _torch.init_allocator(made, *functions)
    # PyTorch keeps a bare pointer to it, and frees tensors even after modules have gone.
    native.keep_forever((made, client))
    return made


def _get(bank_id: BankRef, *, is_sole: bool) -> CUDAPluggableAllocator:
    bank = _client.bank_text(bank_id)
    _cuda.require_gpu()
    load_nvrtc()  # for the probe of the L2 cache
    client = _client.current()
    return _wrap(client, *native.get_allocator(client, bank, is_sole))


def mem_pool(bank_id: BankRef = None) -> torch.cuda.MemPool:
    """A pool for the current GPU, whose tensors live in a gpu or host bank.

        pool = mtier.cuda.mem_pool("spare")
        with torch.cuda.use_mem_pool(pool):
            table = torch.empty(1_000_000, 4096, device="cuda")

    Kernels read and write them where they lie, at the speed of the link. The bank gets its room
    back when the pool goes after its tensors, or else at `torch.cuda.empty_cache()` once both have
    gone. A full bank is a `torch.OutOfMemoryError`.
    """
    # Older ones have pools too, but may hand a bank's memory to cudaFree.
    if torch.__version__ < "2.8":
        raise MTierUnsupportedError(
            f"mem_pool needs PyTorch 2.8 or later, and this is {torch.__version__}. Upgrade it, or "
            "use mtier.cuda.allocator()"
        )
    inner = _get(bank_id, is_sole=False).allocator()  # type: ignore[no-untyped-call]
    return torch.cuda.MemPool(inner)


def allocator(bank_id: BankRef = None) -> CUDAPluggableAllocator:
    """To put every CUDA tensor of the process in a gpu or host bank, before CUDA is first used:

        torch.cuda.memory.change_current_allocator(mtier.cuda.allocator("spare"))

    A full bank is a `RuntimeError`. CUDA graphs, `cudnn.benchmark` and PyTorch's memory statistics
    need `mem_pool` instead.
    """
    made = _get(bank_id, is_sole=True)
    _allocator_limits.explain_once_replaced()
    return made
