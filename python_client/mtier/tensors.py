"""Putting tensors into banks, and fetching many at once."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar, overload

import torch

from mtier import _abi, _client, _cuda, _dtypes, _layout, _quick, _torch
from mtier._batch import SMALL_BYTES, Reads, Writes
from mtier._block import Addressed, Block, allocate_many, free_many
from mtier._client import BankRef
from mtier._dtypes import StoredDtype
from mtier.errors import MTierDataLossError, MTierInvalidArgumentError
from mtier.remote import RemoteTensor

K = TypeVar("K")

# For `map`, which then runs no Python for each tensor of a batch.
_BLOCK, _OFFSET, _SHAPE, _STRIDES, _DTYPE, _STORED_DTYPE = map(
    operator.attrgetter, ("_block", "_offset", "_shape", "_strides", "_dtype", "_stored_dtype")
)
_UNUSABLE, _PENDING, _PARTS, _CLIENT, _STREAMS = map(
    operator.attrgetter, ("_unusable", "_pending", "_left_by_parts", "client", "streams")
)
_SOURCE, _GRAD_FN = map(operator.attrgetter, ("source", "grad_fn"))


def offload(
    tensor: torch.Tensor,
    bank_id: BankRef = None,
    non_blocking: bool = False,
    stream: _cuda.StreamRef | None = None,
    *,
    dtype: StoredDtype | None = None,
) -> RemoteTensor:
    """Copies a CUDA or CPU tensor into a bank. Drop the tensor to free its memory.

    Args:
        tensor: Any strided tensor; of a DTensor, the local shard. It is not changed.
        bank_id: A bank's number or name. None lets the daemon choose the nearest host bank.
        non_blocking: Return at once. The tensor may then be dropped or resized. Writing it before
            the remote tensor's `wait()` returns may lose its values, which is then an error.
        stream: Follow the work on this CUDA stream instead of the current one.
        dtype: Store a floating tensor in this type, unscaled, if it is narrower; or as
            `mtier.scaled_fp8`. It is cast as it is copied.

    Raises:
        MTierOutOfMemoryError: The bank, and each that it overflows to, is full.
    """
    address, size = _layout.simple_bytes(tensor)
    if not size or (non_blocking and size > SMALL_BYTES) or stream is not None or dtype is not None:
        return _offload_all([tensor], bank_id, non_blocking, stream, dtype)[0]
    client = _client.current()
    block = Block(client, None if bank_id is None else _client.bank_text(bank_id), size, _abi.HOST)
    if not block.mapped:  # the wait may be long, and must be open to Ctrl-C
        del block
        return _offload_all([tensor], bank_id, non_blocking, stream, dtype)[0]
    span = _abi.SPAN.pack(block.id, 0, address, size)
    if status := client.lib.mtier_write(client.handle, span, _abi.ONE, None, None):
        _abi.fail(status)
    own = tensor.dtype
    remote = RemoteTensor(block, tensor.shape, tensor.stride(), own, own, _cuda.CPU)
    if tensor.grad_fn is not None:
        remote._note_write(tensor)
    return remote


def _offload_all(
    tensors: Sequence[Any],
    bank_id: BankRef,
    non_blocking: bool,
    stream: _cuda.StreamRef | None,
    dtype: StoredDtype | None,
    *,
    holding: bool = False,
) -> list[RemoteTensor]:
    bank = _client.bank_text(bank_id)

    def attempt() -> list[RemoteTensor]:
        plain = not non_blocking and stream is None and dtype is None
        if plain and (columns := _quick.survey(tensors)):
            return _offload_simple(tensors, columns, bank)
        return _offload_any(
            tensors, bank, Writes(stream, blocking=not non_blocking, holding=holding), dtype
        )

    try:
        return attempt()
    except MTierDataLossError:
        pass  # The room was lost, with an agent perhaps, but the tensors are still here.
    return attempt()


def _offload_simple(
    tensors: Sequence[torch.Tensor], columns: _quick.Columns, bank: bytes | None
) -> list[RemoteTensor]:
    blocks = allocate_many(_client.current(), bank, columns.sizes)
    remotes: list[RemoteTensor] = []
    try:
        with _quick.moving("mtier_write", blocks, [0] * len(blocks), tensors, columns):
            _, _, shapes, strides, dtypes = columns
            devices = itertools.repeat(_cuda.CPU)
            remotes += map(RemoteTensor, blocks, shapes, strides, dtypes, dtypes, devices)
        for index in itertools.compress(itertools.count(), map(_GRAD_FN, tensors)):
            remotes[index]._note_write(tensors[index])
    except BaseException:
        # The traceback would hold their room.
        blocks.clear()
        remotes.clear()
        raise
    return remotes


def _offload_any(
    tensors: Sequence[Any],
    bank: bytes | None,
    writes: Writes,
    dtype: StoredDtype | None,
) -> list[RemoteTensor]:
    sources = [_layout.plain(tensor, "the tensor") for tensor in tensors]
    remotes: list[RemoteTensor] = []
    try:
        # All the room is found first, so that a full bank is met before any work is done.
        for source in sources:
            strides = _layout.dense(source.shape, source.stride())
            stored = _dtypes.narrowed(source.dtype, dtype)
            remotes.append(_new(bank, source.shape, strides, source.dtype, stored, source.device))
        pendings = list(map(writes.add, map(RemoteTensor._stored, remotes), sources, tensors))
        writes.start()
        for remote, tensor, pending in zip(remotes, tensors, pendings):
            remote._device = tensor.device  # a paged tensor's values may come from the host
            remote._note_write(tensor, pending)
    except BaseException:
        # The traceback would hold their room while the caller tries something smaller.
        del writes
        for remote in remotes:
            remote.free()
        raise
    return remotes


def _new(
    bank: bytes | None,
    shape: torch.Size,
    strides: _layout.Strides,
    dtype: torch.dtype,
    stored: StoredDtype,
    device: torch.device,
    *,
    need: Addressed = "no",
) -> RemoteTensor:
    size = _dtypes.stored_bytes(shape.numel(), stored)
    block = Block(_client.current(), bank, size, _cuda.ordinal(device), need)
    return RemoteTensor(block, shape, strides, dtype, stored, device)


def allocate(
    dims: int | Sequence[int],
    dtype: torch.dtype | None = None,
    bank_id: BankRef = None,
    device: _cuda.DeviceRef | None = None,
) -> RemoteTensor:
    """A remote tensor with no source, uninitialised as by `torch.empty`.

    `dtype` and `device`, where `prefetch` will put it, are PyTorch's defaults unless given. It
    never overflows from a host or gpu bank to a disk or dpu bank, where it could not be viewed.
    """
    dtype = torch.get_default_dtype() if dtype is None else dtype
    if not isinstance(dtype, torch.dtype) or _layout.is_quantized(dtype):
        raise MTierInvalidArgumentError(f"dtype is {dtype!r}. Give one such as torch.float32")
    shape = _shape(dims, _layout.item_size(dtype))
    where = _cuda.resolve(torch.empty(0).device if device is None else device)
    strides = _layout.dense(shape, (0,) * len(shape))
    return _new(_client.bank_text(bank_id), shape, strides, dtype, dtype, where, need="first")


def _shape(dims: Any, itemsize: int) -> torch.Size:
    with contextlib.suppress(TypeError):
        sizes = [operator.index(n) for n in (dims if isinstance(dims, Iterable) else [dims])]
        reach = itemsize
        for size in sizes:
            reach = min(reach * max(size, 1), _abi.MAX_BYTES + 1)
        if reach <= _abi.MAX_BYTES and all(size >= 0 for size in sizes):
            return torch.Size(sizes)
    raise MTierInvalidArgumentError(
        f"dims is {dims!r:.200}. Give whole numbers from 0 up, for at most 1 PiB in all"
    )


def _items(collection: Any, name: str) -> list[Any]:
    if isinstance(collection, Mapping):
        return list(collection.values())
    if isinstance(collection, (torch.Tensor, RemoteTensor)) or not isinstance(collection, Iterable):
        raise MTierInvalidArgumentError(
            f"{name} is a {type(collection).__name__}. Give a list or a dict"
        )
    return list(collection)


def _like(collection: Any, items: list[Any]) -> Any:
    return dict(zip(collection, items)) if isinstance(collection, Mapping) else items


@overload
def offload_many(  # type: ignore[overload-overlap]
    tensors: Mapping[K, torch.Tensor],
    bank_id: BankRef = ...,
    non_blocking: bool = ...,
    stream: _cuda.StreamRef | None = ...,
    *,
    dtype: StoredDtype | None = ...,
    hold: bool = ...,
) -> dict[K, RemoteTensor]: ...


@overload
def offload_many(
    tensors: Iterable[torch.Tensor],
    bank_id: BankRef = ...,
    non_blocking: bool = ...,
    stream: _cuda.StreamRef | None = ...,
    *,
    dtype: StoredDtype | None = ...,
    hold: bool = ...,
) -> list[RemoteTensor]: ...


def offload_many(
    tensors: Any,
    bank_id: BankRef = None,
    non_blocking: bool = False,
    stream: _cuda.StreamRef | None = None,
    *,
    dtype: StoredDtype | None = None,
    hold: bool = False,
) -> Any:
    """`offload` for a list or dict, one transfer for each device and cast. Stores all, or none.

    Returns a list or dict of remote tensors, each of which can be prefetched or freed alone.

    With `non_blocking` and `hold`, you promise not to change or resize the tensors until `wait()`.
    mtier then holds each until it is stored, or if that fails until its remote tensor goes. It does
    not call `record_stream`, so memory that you free afterwards does not wait for later copies.
    """
    items = _items(tensors, "tensors")
    remotes = _offload_all(items, bank_id, non_blocking, stream, dtype, holding=hold)
    for remote, tensor in zip(remotes, items) if hold and non_blocking else ():
        remote._holder = write = remote._pending[-1].transfer
        assert write is not None
        write.keep_unless_it_succeeds((write.spare, tensor.detach()))
    return _like(tensors, remotes)


@overload
def prefetch_many(  # type: ignore[overload-overlap]
    remotes: Mapping[K, RemoteTensor],
    dst_tensors: Mapping[K, torch.Tensor] | None = ...,
    device: _cuda.DeviceRef | None = ...,
    reuse: bool = ...,
    non_blocking: Literal[False] = ...,
    stream: _cuda.StreamRef | None = ...,
) -> dict[K, torch.Tensor]: ...


@overload
def prefetch_many(
    remotes: Iterable[RemoteTensor],
    dst_tensors: Iterable[torch.Tensor] | None = ...,
    device: _cuda.DeviceRef | None = ...,
    reuse: bool = ...,
    non_blocking: Literal[False] = ...,
    stream: _cuda.StreamRef | None = ...,
) -> list[torch.Tensor]: ...


@overload
def prefetch_many(
    remotes: Mapping[K, RemoteTensor] | Iterable[RemoteTensor],
    dst_tensors: Mapping[K, torch.Tensor] | Iterable[torch.Tensor] | None = ...,
    device: _cuda.DeviceRef | None = ...,
    reuse: bool = ...,
    non_blocking: bool = ...,
    stream: _cuda.StreamRef | None = ...,
) -> Any: ...


def prefetch_many(
    remotes: Any,
    dst_tensors: Any = None,
    device: _cuda.DeviceRef | None = None,
    reuse: bool = False,
    non_blocking: bool = False,
    stream: _cuda.StreamRef | None = None,
) -> Any:
    """`prefetch` for a list or dict, as one transfer for each device. If it fails, none is freed.

    `dst_tensors` has the same length or keys. Returns a list or dict of tensors, or with
    `non_blocking` of the remote tensors, each of whose `wait()` returns its tensor.
    """
    items = _items(remotes, "remotes")
    for kind in set(map(type, items)):
        if not issubclass(kind, RemoteTensor):
            raise MTierInvalidArgumentError(
                f"remotes holds a {kind.__name__}. Give what offload returned"
            )
    reads = Reads(stream, blocking=not non_blocking)
    given = _destinations(remotes, dst_tensors, len(items))
    targets = given
    if device is not None or any(map(_UNUSABLE, items)) or any(dst is None for dst in given):
        targets = [remote._target(dst, device, stream) for remote, dst in zip(items, given)]
    simple = not non_blocking and stream is None and _read_simple(items, targets)
    if not simple:
        pendings = [remote._add_read(reads, target) for remote, target in zip(items, targets)]
        reads.start()
    if non_blocking:
        for remote, pending, target, dst in zip(items, pendings, targets, given):
            remote._expect_read(pending, target, given=dst is not None, reuse=reuse)
        return _like(remotes, items)
    for remote in filter(_PENDING, items):
        remote._forget_failures()
    result = _like(remotes, targets)
    if not reuse:
        blocks = list(map(_BLOCK, items))
        try:
            for remote in items:
                remote._consume()
            # With no view, only parts, and the tensors of a share, have a block in common.
            if simple and _all_are(None, map(_PARTS, items)) and _all_are(Block, map(type, blocks)):
                free_many(blocks)
        except BaseException:
            for remote, target in zip(items, targets):
                remote._consume_for_wait(target)
            raise
    return result


def _all_are(wanted: object, values: Iterable[object]) -> bool:
    return all(map(operator.is_, values, itertools.repeat(wanted)))


def _read_simple(remotes: list[RemoteTensor], targets: list[torch.Tensor]) -> bool:
    """Does all the copies, if each is a plain one."""
    columns, blocks = _quick.survey(targets), list(map(_BLOCK, remotes))
    if (
        columns is None
        or None in blocks
        or not _all_are(blocks[0].client, map(_CLIENT, blocks))
        or not _all_are(None, map(_STREAMS, blocks))
        or not all(source.is_stored() for source in filter(None, map(_SOURCE, blocks)))
        or list(map(_SHAPE, remotes)) != columns.shapes
        or list(map(_STRIDES, remotes)) != columns.strides
        or not list(map(_DTYPE, remotes)) == list(map(_STORED_DTYPE, remotes)) == columns.dtypes
    ):
        return False
    with _quick.moving("mtier_read", blocks, list(map(_OFFSET, remotes)), targets, columns):
        _torch.mark_written(tuple(targets))
    return True


def _destinations(remotes: Any, given: Any, count: int) -> list[Any]:
    if given is None:
        return [None] * count
    items = _items(given, "dst_tensors")
    if not isinstance(remotes, Mapping):
        if not isinstance(given, Mapping) and len(items) == count:
            return items
    elif isinstance(given, Mapping) and given.keys() == remotes.keys():
        return [given[key] for key in remotes]
    raise MTierInvalidArgumentError(
        "dst_tensors does not match remotes. Give a list of the same length, or a dict with the "
        "same keys"
    )
