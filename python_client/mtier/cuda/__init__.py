"""Ordinary CUDA tensors that live in a bank, and elementwise kernels that know the L2 cache.

Importing this needs no GPU. It also defines torch.ops.mtier.memcpy, one_to_one and elementwise.
"""

from mtier.cuda import _ops  # noqa: F401
from mtier.cuda.kernels import create_kernel
from mtier.cuda.pools import allocator, mem_pool
from mtier.cuda.sides import SideInfo, side_aware, side_index, side_info

__all__ = [
    "SideInfo",
    "allocator",
    "create_kernel",
    "mem_pool",
    "side_aware",
    "side_index",
    "side_info",
]
