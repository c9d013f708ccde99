"""The one path of every copy: into batches, to the native module, and on to a `Pending`.

A batch is the copies of a call that one transfer can carry. libmtier does a small batch of host
memory in the call. There is then no transfer, and nothing to hold, to watch or to wait for.
"""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
import os
import time

import torch

from mtier import _cuda, _in_use, _layout, _source, _torch
from mtier._copy import Copy
from mtier._cuda import in_use
from mtier._library import HOST, load_nvrtc, native
from mtier._pending import DONE, Pending, convert_on_gpu
from mtier._source import Source
from mtier.errors import MTierDataLossError, MTierInvalidArgumentError

# A source of up to so many bytes is quicker to copy than to watch.
_SMALL_BYTES = 16 << 10
# Of the temporaries that stand for larger sources. A write that would pass it blocks instead.
_MOST_COPIED_BYTES = 1 << 30
# In seconds; a longer time-out may not fit a float.
_LONGEST = 1e18

#: The bytes of those temporaries, for each transfer under way.
_copied_bytes: dict[native.Transfer, int] = {}
os.register_at_fork(after_in_child=_copied_bytes.clear)


def deadline_after(timeout: float | None) -> float:
    """By `time.monotonic`."""
    if timeout is None:
        return math.inf
    if not (isinstance(timeout, numbers.Real) and timeout >= 0):
        raise MTierInvalidArgumentError(f"timeout is {timeout!r:.80}. Give seconds, or None")
    return time.monotonic() + float(min(timeout, _LONGEST))


def _streams(batch: list[Copy], stream: _cuda.Stream | None) -> list[native.Stream]:
    """What these copies follow."""
    if batch[0].ordinal != HOST:
        return [_cuda.raw_stream(batch[0].device, stream)]
    if stream is not None:
        return [_cuda.raw_stream(stream.device, stream)]
    if in_use():
        for copy in batch:
            # A GPU can reach host memory only if it is pinned, and a block only through a view.
            if copy.block.viewed or copy.tensor.is_pinned():
                return native.current_streams()
    return []


def _start(
    batch: list[Copy], writes: bool, blocking: bool, stream: _cuda.Stream | None
) -> native.Transfer | None:
    first = batch[0]
    if first.ordinal != HOST:
        if first.cast[0]:
            load_nvrtc()
        if any(copy.block.mapped for copy in batch) or not any(c.size for c in batch):
            # libmtier would wait for these itself, but out of reach of Ctrl-C.
            for last in {copy.block.last for copy in batch}:
                if last is not None and last.stream() is None:
                    last.settle(math.inf)
    return native.start(batch, writes, blocking, first.ordinal, _streams(batch, stream), first.cast)


def write(
    copies: list[Copy], non_blocking: bool, stream: _cuda.Stream | None, hold: bool = False
) -> None:
    """With `hold`, the caller keeps its tensors unchanged until they are stored."""
    batches: dict[tuple[bool, int, object, object], list[Copy]] = {}
    copied = 0
    for copy in copies:
        blocking = not non_blocking
        if copy.span is None:
            _write_from_temporary(copy, stream)
        elif non_blocking and not hold:
            blocking = not _protect(copy, stream, copied)
            copied += copy.copied_bytes
        key = blocking, copy.ordinal, copy.cast, copy.block.client
        batches.setdefault(key, []).append(copy)
    awaited = []
    for (blocking, _, _, _), batch in batches.items():
        if (transfer := _start(batch, True, blocking, stream)) is None:
            continue
        if blocking:
            awaited.append(transfer)
            continue
        for copy in batch:
            copy.pending = Pending(reads=False)
            copy.pending.follow(transfer)
        if not hold:
            _watch(transfer, batch, stream)
    for transfer in awaited:
        transfer.wait()


def _protect(copy: Copy, stream: _cuda.Stream | None, copied: int) -> bool:
    """Sees that a non-blocking write stores the values at the call. False if it must block.

    The call has already made temporaries of `copied` bytes.
    """
    streams, last = _streams([copy], stream), copy.block.last
    # With no wait, and ahead of the program's next write.
    copies_at_once = not streams or (copy.ordinal != HOST and streams == _streams([copy], None))
    is_small = copy.size <= _SMALL_BYTES and copies_at_once
    # A part's source is not watched: a change to it would make the whole block unreadable.
    if not (is_small or copy.stored._is_part) and _source.can_watch(copy.given, copy.tensor):
        copy.is_watched = True
        return True
    if not streams and copy.block.mapped and (last is None or last.ended()):
        return False  # the block is as quick to fill as a temporary
    if is_small or copied + copy.size + sum(_copied_bytes.values()) <= _MOST_COPIED_BYTES:
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            _write_from_temporary(copy, stream)
            copy.copied_bytes = 0 if is_small else copy.size
            return True
    return False


def _write_from_temporary(copy: Copy, stream: _cuda.Stream | None) -> None:
    on_host = copy.ordinal == HOST
    if on_host and (streams := _streams([copy], stream)):  # which may still be writing the tensor
        native.fence(copy.block.client, streams, None).wait()
    with _cuda.working_on(copy.device, stream):
        strides, dtype = copy.stored.stride(), copy.temporary_dtype()
        temporary = torch.empty_strided(copy.shape, strides, dtype=dtype, device=copy.device)
        _layout.copy(temporary, copy.tensor.detach())
    copy.use(temporary)
    if on_host:
        copy.tensor = temporary


def _watch(transfer: native.Transfer, batch: list[Copy], stream: _cuda.Stream | None) -> None:
    """Gives each write its `Source`."""
    if size := sum([copy.copied_bytes for copy in batch]):
        _copied_bytes[transfer] = size
        transfer.then(functools.partial(_copied_bytes.pop, transfer))
    fallible = not all(copy.block.mapped for copy in batch)
    left_to_allocator = _leave_to_allocator(transfer, batch)
    for copy in batch:
        given = copy.given if copy.is_watched else None
        source = Source(transfer, copy.used, given, fallible, left_to_allocator)
        copy.pending.source = source
        # On a stream that was named, even a temporary may not have been filled yet.
        if given is not None or stream is not None:
            _in_use.add(source, copy.tensor)
        transfer.then(source.note_end)


def _leave_to_allocator(transfer: native.Transfer, batch: list[Copy]) -> bool:
    """PyTorch can wait for a tensor that it frees in stream order, when it runs out of memory."""
    carrier = transfer.stream()
    tensors = {tensor for copy in batch for tensor in (copy.tensor, copy.used)}
    if carrier is None or not all(map(_cuda.frees_in_stream_order, tensors)):
        return False
    for tensor in tensors:
        tensor.record_stream(_cuda.stream_at(*carrier))
    transfer.let_go()
    return True


def read(copies: list[Copy], non_blocking: bool, stream: _cuda.Stream | None) -> None:
    batches: dict[object, list[Copy]] = {}
    written = []
    for copy in copies:
        written.append(copy.tensor)
        # A write that may fail, which must not fail the other reads of the call.
        after = None
        if (source := copy.block.source) is not None and not source.is_stored():
            if not _follow_source(copy, source, non_blocking):
                continue
            after = source.transfer if source.may_fail() else None
        if copy.span is None:
            _read_into_temporary(copy, stream)
        batches.setdefault((after, copy.ordinal, copy.cast, copy.block.client), []).append(copy)
    _torch.mark_written(written)
    awaited = []
    for batch in batches.values():
        try:
            transfer = _start(batch, False, not non_blocking, stream)
        except MTierDataLossError:
            # The write that they follow may have failed just now.
            if not all(copy.pending.fill_from_source() for copy in batch):
                raise
            continue
        if transfer is not None:
            _follow_reads(transfer, batch, non_blocking)
            awaited.append(transfer)
    if not non_blocking:
        for transfer in awaited:
            transfer.wait()
        for copy in copies:
            if copy.pending is not DONE:
                copy.pending.wait()


def _follow_source(copy: Copy, source: Source, non_blocking: bool) -> bool:
    """For a block whose write is not known to have succeeded. False if that leaves no read."""
    fill = functools.partial(
        _fill, copy.tensor.detach(), copy.stored._place(), copy.stored._stored_dtype
    )
    if non_blocking and not source.is_over():
        copy.pending = Pending(reads=True)
        copy.pending.source, copy.pending.fill = source, fill
        source.allow_read_into(copy.tensor)
    elif (values := source.finish()) is not None:
        fill(values)
        return False
    return True


def _fill(target: torch.Tensor, place: _layout.Place, stored: object, values: torch.Tensor) -> None:
    """Does a read from the values that its block should have had."""
    part = place.view(values)
    _source.copy_now(target, part.to(stored) if isinstance(stored, torch.dtype) else part)


def _read_into_temporary(copy: Copy, stream: _cuda.Stream | None) -> None:
    strides, dtype = copy.stored.stride(), copy.temporary_dtype()
    copy.use(_cuda.empty(copy.shape, strides, dtype, copy.device, stream))
    if copy.pending is DONE:
        copy.pending = Pending(reads=True)
    copy.pending.converts = True
    copy.pending.conversion = copy.block.client, (copy.tensor.detach(), copy.used)


def _follow_reads(transfer: native.Transfer, batch: list[Copy], non_blocking: bool) -> None:
    converting = []
    for copy in batch:
        if non_blocking and copy.pending is DONE:
            copy.pending = Pending(reads=True)
        if copy.pending is not DONE:
            copy.pending.follow(transfer)
        if copy.pending.conversion is not None:
            converting.append((copy.pending, copy.pending.conversion[1]))
    if converting and transfer.stream() is not None:  # so a stream can follow it, with no wait here
        device = batch[0].device
        transfer.precede(_cuda.raw_stream(device, _cuda.side_stream(device)))
        done = convert_on_gpu(batch[0].block.client, [conversion for _, conversion in converting])
        for pending, _ in converting:
            pending.transfer, pending.conversion = done, None
