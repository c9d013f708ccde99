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

_NONE = c_size_t(0)


@functools.cache
def allocate_options(device: int, flags: int = 0) -> bytes:
    return _abi.ALLOCATE_OPTIONS.pack(_abi.ALLOCATE_OPTIONS.size, flags, device, 0)


class Block:
    __slots__ = ("bank_id", "client", "id", "last", "streams")

    def __init__(self, client: Client, bank: bytes | None, size: int, device: int) -> None:
        self.client = client
        self.id = c_uint64()
        self.bank_id = c_uint32()
        #: The latest transfer, unless it is known to have ended.
        self.last: Transfer | None = None
        #: Once it has been viewed: the streams whose kernels may use it.
        self.streams: set[_cuda.Stream] | None = None
        status = client.lib.mtier_allocate(
            client.handle,
            bank,
            c_uint64(size),
            allocate_options(device, _abi.NO_WAIT),
            byref(self.id),
            byref(self.bank_id),
        )
        if status == _abi.WOULD_BLOCK:
            self._lease(bank, size, device)
        elif status:
            _abi.fail(status)
        client.owned.add(self.id.value)

    def _lease(self, bank: bytes | None, size: int, device: int) -> None:
        client = self.client
        refused, client.unfreed = client.unfreed, []
        for free in refused:
            free()
        # This holds the block, so that after an interrupt it is freed once it has come.
        interruptibly(
            lambda: _abi.check(
                client.lib.mtier_allocate(
                    client.handle,
                    bank,
                    c_uint64(size),
                    allocate_options(device),
                    byref(self.id),
                    byref(self.bank_id),
                )
            )
        )

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if finalizing():
            return
        client = self.client
        if self.streams is None:
            client.owned.discard(self.id.value)
            if self.id:
                client.lib.mtier_free(client.handle, self.id, None, _NONE)
        else:
            self.note_streams()
            _free_after(client, self.id, _cuda.pack(self.streams))

    def note_streams(self) -> set[_cuda.Stream]:
        """Marks it as viewed, perhaps by kernels on the streams that are current."""
        streams = self.streams = self.streams or set()
        streams.update(_cuda.current_streams({stream.device for stream in streams}))
        self.client.owned.discard(self.id.value)
        return streams

    def describe(self) -> _abi.BlockInfo:
        info = _abi.BlockInfo(ctypes.sizeof(_abi.BlockInfo))
        _abi.check(self.client.lib.mtier_block_describe(self.client.handle, self.id, byref(info)))
        return info

    def expose(self) -> tuple[int, int]:
        """An address that the program may use until this goes, and whose address that is."""
        device = self.describe().device
        address = c_void_p()
        client = self.client
        _abi.check(client.lib.mtier_block_view(client.handle, self.id, device, byref(address)))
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


def _free_after(client: Client, block: c_uint64, streams: bytes) -> None:
    count = c_size_t(len(streams) // _abi.STREAM.size)
    # A stream that is being captured cannot be waited for until the capture has ended.
    if client.lib.mtier_free(client.handle, block, streams, count) == _abi.UNSUPPORTED:
        client.unfreed.append(lambda: _free_after(client, block, streams))
