"""Tensors over a block's own memory."""

from __future__ import annotations

import ctypes

import torch

from mtier import _cuda, _layout
from mtier._library import HOST, native
from mtier.errors import MTierUnsupportedError


def host_array(block: native.Block) -> ctypes.Array[ctypes.c_uint8]:
    """All of a host block as a buffer, which keeps it alive.

    The native module cannot make one, since buffers enter the limited API only in Python 3.11.
    """
    address = block.view(HOST)
    buffer = (ctypes.c_uint8 * block.size).from_address(address)
    buffer.owner = block  # type: ignore[attr-defined]
    return buffer


class _DeviceBytes:
    def __init__(self, address: int, size: int, owner: object) -> None:
        self.owner = owner
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


class Viewer:
    """Makes tensors over a block. Each has a storage of its own, which keeps the block alive."""

    def __init__(self, block: native.Block) -> None:
        self._block = block
        self.device = _cuda.device_at(block.device)
        if self.device is _cuda.CPU:
            self._memory = host_array(block)
        else:
            self._address = block.view(block.device)
            # `view` knows no stream if PyTorch has yet to start CUDA.
            block.record_stream(
                _cuda.raw_stream(self.device, torch.cuda.current_stream(self.device))
            )

    def flat(self, offset: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        if count == 0:
            return torch.empty_strided((0,), (1,), dtype=dtype, device=self.device)
        if self.device is _cuda.CPU:
            return torch.frombuffer(self._memory, dtype=dtype, count=count, offset=offset)
        address, size = self._address + offset, count * _layout.item_size(dtype)
        tensor = torch.as_tensor(_DeviceBytes(address, size, self._block), device=self.device)
        if tensor.data_ptr() != address:
            raise MTierUnsupportedError(
                f"PyTorch cannot view this bank from {self.device} without a copy. Use prefetch"
            )
        return tensor.view(dtype)
