"""A block of libmtier's, freed when the last remote tensor, part or view of it goes."""

from __future__ import annotations

import array
import ctypes
import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p
from typing import TYPE_CHECKING, Literal, TypeVar

import torch

from mtier import _abi, _cuda, _layout
from mtier._client import Client, interruptibly
from mtier.errors import MTierUnsupportedError

if TYPE_CHECKING:
    from mtier._source import Source
    from mtier._transfer import Transfer

T = TypeVar("T")

#: Whether a block must have an address: "first" means if the first bank's blocks have.
Addressed = Literal["no", "first", "yes"]


@functools.cache
def allocate_options(device: int, flags: int = 0) -> bytes:
    return _abi.ALLOCATE_OPTIONS.pack(_abi.ALLOCATE_OPTIONS.size, flags, device, 0)


_HOST_FROM_CACHE = allocate_options(_abi.HOST, _abi.NO_WAIT | _abi.ADDRESSABLE)


class Block:
    __slots__ = ("bank_id", "client", "history", "id", "last", "mapped", "source", "streams")

    def __init__(
        self, client: Client, bank: bytes | None, size: int, device: int, need: Addressed = "no"
    ) -> None:
        self.client = client
        self.id = 0
        #: The latest transfer, unless it is known to have ended.
        self.last: Transfer | None = None
        #: That of the latest write of all of it, if that was non-blocking.
        self.source: Source | None = None
        #: See `_autograd`. None unless it holds a computed tensor.
        self.history: torch.Tensor | None = None
        #: Once it has been viewed: the streams whose kernels may use it.
        self.streams: set[_cuda.Stream] | None = None
        #: False in a disk or dpu bank, where a copy may wait long, or fail.
        self.mapped = True
        quick = _abi.NO_WAIT | _abi.ADDRESSABLE
        options = _HOST_FROM_CACHE if device < 0 else allocate_options(device, quick)
        if self._allocate(bank, size, options):
            self._obtain(bank, size, device, need)

    def _obtain(self, bank: bytes | None, size: int, device: int, need: Addressed) -> None:
        flags = 0 if need == "no" else _abi.ADDRESSABLE
        try:
            status = self._allocate(bank, size, allocate_options(device, flags | _abi.NO_WAIT))
            if status == _abi.WOULD_BLOCK:
                self._lease(bank, size, allocate_options(device, flags))
            else:
                _abi.check(status, of_bank=True)
        except MTierUnsupportedError:
            if need != "first":
                raise
        if self.id:
            self.note_place()
        else:
            self._obtain(bank, size, device, "no")

    def note_place(self) -> None:
        info = self.describe()
        self.bank_id: int = info.bank_id
        self.mapped = info.address is not None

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
        # This holds the block, so that after an interrupt it is freed once it has come.
        _asking_daemon(
            self.client, lambda: _abi.check(self._allocate(bank, size, options), of_bank=True)
        )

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
        if self.streams is None:
            self.streams = set()
        streams = self.streams
        streams.update(_cuda.current_streams({stream.device for stream in streams.copy()}))
        self.client.owned.discard(self.id)
        return streams

    def describe(self) -> _abi.BlockInfo:
        info = _abi.BlockInfo(ctypes.sizeof(_abi.BlockInfo))
        _abi.check(
            self.client.lib.mtier_block_describe(self.client.handle, _abi.u64(self.id), byref(info))
        )
        return info

    def expose(self, device: int | None = None) -> tuple[int, int]:
        """An address that the program may use until this goes, and whose address that is."""
        if device is None:
            device = self.describe().device
        address = c_void_p()
        client = self.client
        _abi.check(
            client.lib.mtier_block_view(client.handle, _abi.u64(self.id), device, byref(address))
        )
        self.note_streams()
        return address.value or 0, device

    def host_array(self) -> ctypes.Array[ctypes.c_uint8]:
        """All of a host block as a buffer, which keeps it alive."""
        address, _ = self.expose(_abi.HOST)
        size: int = self.describe().bytes
        buffer = (ctypes.c_uint8 * size).from_address(address)
        buffer.owner = self  # type: ignore[attr-defined]
        return buffer


def _asking_daemon(client: Client, call: Callable[[], T]) -> T:
    refused, client.unfreed = client.unfreed, []
    for free in refused:
        free()
    return interruptibly(call)


def allocate_many(client: Client, bank: bytes | None, sizes: Sequence[int]) -> list[Block]:
    """For CPU tensors, in one call. All or none."""
    wanted, count = array.array("Q", sizes).tobytes(), len(sizes)

    def attempt(flags: int) -> list[Block]:
        ids, bank_ids = array.array("Q", [0]) * count, array.array("I", [0]) * count
        places = (c_void_p(each.buffer_info()[0]) for each in (ids, bank_ids))
        options = allocate_options(_abi.HOST, flags)
        blocks: list[Block] = []
        try:
            status = client.lib.mtier_allocate_many(
                client.handle, bank, wanted, c_size_t(count), options, *places
            )
            if status != _abi.WOULD_BLOCK:
                _abi.check(status, of_bank=True)
                blocks += map(object.__new__, itertools.repeat(Block, count))
                _adopt(client, blocks, ids.tolist(), bank_ids.tolist())
        except BaseException:
            # After an interrupt, only some of the ids have a Block to free them.
            if any(ids):
                _free_ids(client, ids, blocks)
            raise
        return blocks

    return attempt(_abi.NO_WAIT) or _asking_daemon(client, lambda: attempt(0))


def free_many(blocks: Sequence[Block]) -> None:
    """Now, in one call. They are one client's, and nothing else refers to them."""
    _free_ids(blocks[0].client, array.array("Q", [block.id for block in blocks]), blocks)


def _free_ids(client: Client, ids: array.array[int], blocks: Sequence[Block]) -> None:
    packed, count = ids.tobytes(), c_size_t(len(ids))
    client.owned.difference_update(ids)
    try:
        for block in blocks:
            block.client, block.id = client, 0
    finally:
        # If the loop is interrupted some are freed twice, and the library refuses a stale id.
        client.lib.mtier_free_many(client.handle, packed, count)


def _adopt(client: Client, blocks: list[Block], ids: list[int], bank_ids: list[int]) -> None:
    mapped: dict[int, bool] = {}
    client.owned.update(ids)
    for block, own_id, bank_id in zip(blocks, ids, bank_ids):
        block.last = block.source = block.history = block.streams = None
        block.client, block.id, block.bank_id = client, own_id, bank_id
        if bank_id not in mapped:
            mapped[bank_id] = block.describe().address is not None
        block.mapped = mapped[bank_id]


class ShareBlock(Block):
    """A block that is a whole segment: one to be published, or one that has been attached."""

    __slots__ = ("__weakref__",)

    def __init__(self, client: Client) -> None:
        self.client = client
        self.id = 0
        self.last = self.source = self.history = self.streams = None

    def allocate(self, bank: bytes | None, size: int, device: int) -> None:
        self._lease(bank, size, allocate_options(device, _abi.FOR_SHARE))
        self.client.owned.discard(self.id)
        self.note_place()

    def free(self) -> None:
        """Now, whoever still refers to it. It has no views."""
        block, self.id = self.id, 0
        if block:
            self.client.lib.mtier_free(self.client.handle, _abi.u64(block), None, _abi.ZERO)


class Viewer:
    """Makes tensors over a block. Each has a storage of its own, which keeps the block alive."""

    def __init__(self, block: Block) -> None:
        self._block = block
        ordinal = block.describe().device
        self.device = _cuda.CPU if ordinal == _abi.HOST else torch.device("cuda", ordinal)
        if ordinal == _abi.HOST:
            self._memory = block.host_array()
        else:
            self._address, _ = block.expose(ordinal)
            block.note_streams().add(_cuda.stream_for(self.device, None))

    def flat(self, offset: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        if count == 0:
            return torch.empty_strided((0,), (1,), dtype=dtype, device=self.device)
        if self.device is _cuda.CPU:
            return torch.frombuffer(self._memory, dtype=dtype, count=count, offset=offset)
        size = count * _layout.item_size(dtype)
        return _cuda.view_bytes(self._address + offset, size, self.device, self._block).view(dtype)


def _free_after(client: Client, block: int, streams: bytes) -> None:
    count = c_size_t(len(streams) // _abi.STREAM.size)
    # A stream that is being captured cannot be waited for until the capture has ended.
    if client.lib.mtier_free(client.handle, _abi.u64(block), streams, count) == _abi.UNSUPPORTED:
        client.unfreed.append(lambda: _free_after(client, block, streams))
