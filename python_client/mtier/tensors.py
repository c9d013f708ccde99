"""Putting tensors into banks, and fetching many at once."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar, overload

import torch

from mtier import _client, _cuda, _dtypes, _layout, _transfer
from mtier._client import BankRef
from mtier._copy import SOURCE, as_source, reconcile, stored_form, writing
from mtier._dtypes import StoredDtype
from mtier._layout import PLAIN_TYPES
from mtier._library import ADDRESSABLE, MAX_BYTES, native
from mtier.errors import MTierDataLossError, MTierInvalidArgumentError, MTierUnsupportedError
from mtier.remote import RemoteTensor, fetch

K = TypeVar("K")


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
    [copy] = _offload((tensor,), bank_id, non_blocking, stream, dtype, False)
    remote: RemoteTensor = copy.stored
    return remote


def _offload(
    tensors: Sequence[Any],
    bank_id: BankRef,
    non_blocking: bool,
    stream: _cuda.StreamRef | None,
    dtype: StoredDtype | None,
    hold: bool,
    may_retry: bool = True,
) -> list[native.Copy]:
    bank = None if bank_id is None else _client.bank_text(bank_id)
    own_stream = None if stream is None else _cuda.checked_stream(stream)
    copies: list[native.Copy] = []
    computed = False
    try:
        # All the room is found first, so that a full bank is met before any work is done.
        for tensor in tensors:
            copy = native.describe(tensor, PLAIN_TYPES, as_source)
            form = None if dtype is None and copy.is_plain else stored_form(copy, dtype)
            if not copy.allocate(_client.current(), bank, form, RemoteTensor):
                reconcile(copy, SOURCE)
            copies.append(copy)
            if tensor.grad_fn is not None:
                computed = True
        _transfer.write(copies, non_blocking, own_stream, hold)
        if non_blocking or computed:
            _note_offloads(copies, hold)
        return copies
    except BaseException as error:
        # The traceback would hold their room while the caller tries something smaller.
        for copy in copies:
            copy.block.free()
        if not (may_retry and isinstance(error, MTierDataLossError)):
            raise
    # The room was lost, with an agent perhaps, but the tensors are still here.
    return _offload(tensors, bank_id, non_blocking, stream, dtype, hold, may_retry=False)


def _note_offloads(copies: list[native.Copy], hold: bool) -> None:
    for copy in copies:
        if copy.pending is not None or copy.given.grad_fn is not None:
            copy.stored._note_write(copy)
        if hold and copy.pending is not None:
            copy.stored._held = held = [copy.given.detach()]
            copy.pending.transfer.then(functools.partial(_let_go, held))


def _let_go(held: list[torch.Tensor], succeeded: bool) -> None:
    if succeeded:
        held.clear()


def copy_many(remotes: Iterable[RemoteTensor], tensors: Iterable[torch.Tensor]) -> None:
    """Fills new remote tensors, outside autograd, as one blocking transfer for each device."""
    copies = [writing(each, each._live_block(), tensor) for each, tensor in zip(remotes, tensors)]
    _transfer.write(copies, False, None)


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
    where = _cuda.ordinal(_cuda.resolve(torch.empty(0).device if device is None else device))
    client, size = _client.current(), _dtypes.stored_bytes(shape.numel(), dtype)
    request = _client.bank_text(bank_id), size, where
    try:
        block = client.allocate(*request, ADDRESSABLE)
    except MTierUnsupportedError:  # the bank itself has no addresses
        block = client.allocate(*request, 0)
    strides = _layout.dense(shape, (0,) * len(shape))
    return native.new_stored(RemoteTensor, block, shape, strides, dtype, dtype, where, None)


def _shape(dims: Any, itemsize: int) -> torch.Size:
    with contextlib.suppress(TypeError):
        sizes = [operator.index(n) for n in (dims if isinstance(dims, Iterable) else [dims])]
        reach = itemsize
        for size in sizes:
            reach = min(reach * max(size, 1), MAX_BYTES + 1)
        if reach <= MAX_BYTES and all(size >= 0 for size in sizes):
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
    copies = _offload(_items(tensors, "tensors"), bank_id, non_blocking, stream, dtype, hold)
    return _like(tensors, [copy.stored for copy in copies])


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
    requests = list(zip(items, _destinations(remotes, dst_tensors, len(items))))
    targets = [copy.given for copy in fetch(requests, device, reuse, non_blocking, stream)]
    if non_blocking:
        return _like(remotes, items)
    result = _like(remotes, targets)
    try:
        for remote in items:
            remote._note_prefetch(reuse)
    except BaseException:
        for remote, target in () if reuse else zip(items, targets):
            remote._consume_for_wait(target)
        raise
    return result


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
