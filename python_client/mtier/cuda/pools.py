"""Banks behind PyTorch's own CUDA allocation."""

from __future__ import annotations

import ctypes

import torch

from mtier import _abi, _client, _cuda, _kernel_abi, _torch
from mtier._client import BankRef, Client
from mtier.cuda import _allocator_limits
from mtier.errors import MTierUnsupportedError


class _Allocator(torch.cuda.memory.CUDAPluggableAllocator):
    """Its base finds functions by name, and those for one bank have none."""

    def __init__(self, client: Client, functions: _abi.Allocator) -> None:
        self._client = client
        self._functions = functions
        _torch.init_allocator(self, functions.allocate, functions.release, functions.record_stream)


_allocators: dict[int, _Allocator] = {}


def _get(bank_id: BankRef, flags: int) -> _Allocator:
    bank = _client.bank_text(bank_id)
    _cuda.require_gpu()
    _kernel_abi.load_pytorchs_nvrtc()  # for the probe
    client, functions = _client.current(), _abi.Allocator(ctypes.sizeof(_abi.Allocator))
    client.call("mtier_get_allocator", bank, flags, ctypes.byref(functions))
    made = _Allocator(client, functions)
    if _allocators.setdefault(functions.allocate, made) is made:
        # PyTorch keeps a bare pointer to it, and frees tensors even after modules have gone.
        _abi.LEAK(made)
    return _allocators[functions.allocate]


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
    inner = _get(bank_id, 0).allocator()  # type: ignore[no-untyped-call]
    return torch.cuda.MemPool(inner)


def allocator(bank_id: BankRef = None) -> torch.cuda.memory.CUDAPluggableAllocator:
    """To put every CUDA tensor of the process in a gpu or host bank, before CUDA is first used:

        torch.cuda.memory.change_current_allocator(mtier.cuda.allocator("spare"))

    A full bank is a `RuntimeError`. CUDA graphs, `cudnn.benchmark` and PyTorch's memory statistics
    need `mem_pool` instead.
    """
    made = _get(bank_id, _abi.SOLE_ALLOCATOR)
    _allocator_limits.explain_once_replaced()
    return made
