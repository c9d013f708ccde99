"""A block of libmtier's, freed when the last remote tensor, part or view of it goes."""

from __future__ import annotations

import ctypes
import functools
import sys
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p
from typing import TYPE_CHECKING, Callable

import torch

from mtier import _abi, _cuda
from mtier._client import Client, interruptibly

if TYPE_CHECKING:
    from mtier._transfer import Transfer


@functools.cache
def allocate_options(device: int, flags: int = 0) -> bytes:
    return _abi.ALLOCATE_OPTIONS.pack(_abi.ALLOCATE_OPTIONS.size, flags, device, 0)


_HOST_FROM_CACHE = allocate_options(_abi.HOST, _abi.NO_WAIT)


class Block:
    __slots__ = ("bank_id", "client", "id", "last", "streams")

    def __init__(self, client: Client, bank: bytes | None, size: int, device: int) -> None:
        self.client = client
        self.id = 0
        #: The latest transfer, unless it is known to have ended.
        self.last: Transfer | None = None
        #: Once it has been viewed: the streams whose kernels may use it.
        self.streams: set[_cuda.Stream] | None = None
        options = _HOST_FROM_CACHE if device < 0 else allocate_options(device, _abi.NO_WAIT)
        status = self._allocate(bank, size, options)
        if status == _abi.WOULD_BLOCK:
            self._lease(bank, size, allocate_options(device))
        elif status:
            _abi.fail(status)

    def _allocate(self, bank: bytes | None, size: int, options: bytes) -> int:
        client = self.client
        block, bank_id = c_uint64(), c_uint32()
        status: int = client.lib.mtier_allocate(
            client.handle, bank, _abi.u64(size), options, byref(block), byref(bank_id)
        )
        if not status:
            self.id = block.value
            self.bank_id = bank_id.value
            client.owned.add(self.id)
        return status

    def _lease(self, bank: bytes | None, size: int, options: bytes) -> None:
        refused, self.client.unfreed = self.client.unfreed, []
        for free in refused:
            free()
        # This holds the block, so that after an interrupt it is freed once it has come.
        interruptibly(lambda: _abi.check(self._allocate(bank, size, options)))

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        client, block = self.client, self.id
        if not block or finalizing():
            return
        if self.streams is None:
            client.owned.discard(block)
            client.lib.mtier_free(client.handle, _abi.u64(block), None, _abi.ZERO)
        else:
            _free_after(client, block, _cuda.pack(self.note_streams()))

    def note_streams(self) -> set[_cuda.Stream]:
        """Marks it as viewed, perhaps by kernels on the streams that are current."""
        streams = self.streams = self.streams or set()
        streams.update(_cuda.current_streams({stream.device for stream in streams}))
        self.client.owned.discard(self.id)
        return streams

    def describe(self) -> _abi.BlockInfo:
        info = _abi.BlockInfo(ctypes.sizeof(_abi.BlockInfo))
        _abi.check(
            self.client.lib.mtier_block_describe(self.client.handle, _abi.u64(self.id), byref(info))
        )
        return info

    def expose(self) -> tuple[int, int]:
        """An address that the program may use until this goes, and whose address that is."""
        device = self.describe().device
        address = c_void_p()
        client = self.client
        _abi.check(
            client.lib.mtier_block_view(client.handle, _abi.u64(self.id), device, byref(address))
        )
        self.note_streams()
        return address.value or 0, device

    def view_bytes(self, offset: int, size: int) -> torch.Tensor:
        """A uint8 tensor over part of it, which keeps it alive."""
        address, device = self.expose()
        if size == 0:
            where = _cuda.CPU if device == _abi.HOST else torch.device("cuda", device)
            return torch.empty(0, dtype=torch.uint8, device=where)
        if device == _abi.HOST:
            memory = (ctypes.c_uint8 * size).from_address(address + offset)
            memory.owner = self  # type: ignore[attr-defined]
            return torch.frombuffer(memory, dtype=torch.uint8)
        tensor = _cuda.view_bytes(address + offset, size, device, self)
        self.note_streams().update(_cuda.current_streams([tensor.device]))
        return tensor


def _free_after(client: Client, block: int, streams: bytes) -> None:
    count = c_size_t(len(streams) // _abi.STREAM.size)
    # A stream that is being captured cannot be waited for until the capture has ended.
    if client.lib.mtier_free(client.handle, _abi.u64(block), streams, count) == _abi.UNSUPPORTED:
        client.unfreed.append(lambda: _free_after(client, block, streams))
