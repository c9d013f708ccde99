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

from mtier import _copy, _cuda, _in_use, _layout, _source
from mtier._cuda import in_use
from mtier._library import HOST, load_nvrtc, native
from mtier._pending import Pending, convert_on_gpu
from mtier._source import Source
from mtier._torch import mark_written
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


def _streams(batch: list[native.Copy], stream: _cuda.Stream | None) -> list[native.Stream]:
    """What these copies follow."""
    if batch[0].device != HOST:
        return [_cuda.raw_stream(batch[0].tensor.device, stream)]
    if stream is not None:
        return [_cuda.raw_stream(stream.device, stream)]
    if in_use():
        for copy in batch:
            # A GPU can reach host memory only if it is pinned, and a block only through a view.
            if copy.block.viewed or copy.tensor.is_pinned():
                return native.current_streams()
    return []


def _prepare(batch: list[native.Copy], stream: _cuda.Stream | None) -> list[native.Stream]:
    """Just before it starts. Returns what it follows."""
    if batch[0].device != HOST:
        if batch[0].casts:
            load_nvrtc()
        if any(copy.block.mapped for copy in batch) or not any(copy.size for copy in batch):
            # libmtier would wait for these itself, but out of reach of Ctrl-C.
            for last in {copy.block.last for copy in batch}:
                if last is not None and last.stream() is None:
                    last.settle(math.inf)
    return _streams(batch, stream)


def write(
    copies: list[native.Copy], non_blocking: bool, stream: _cuda.Stream | None, hold: bool = False
) -> None:
    """With `hold`, the caller keeps its tensors unchanged until they are stored."""
    copied = 0
    for copy in copies:
        if non_blocking:
            copy.is_blocking = not (hold or copy.used is None or _protect(copy, stream, copied))
            copied += copy.copied_bytes
        if copy.used is None:
            _write_from_temporary(copy, stream)
    for transfer, batch in native.start(copies, True, _prepare, stream):
        if batch[0].is_blocking:  # these come last
            transfer.wait()
            continue
        for copy in batch:
            copy.pending = Pending(reads=False)
            copy.pending.follow(transfer)
        if not hold:
            _watch(transfer, batch, stream)


def _protect(copy: native.Copy, stream: _cuda.Stream | None, copied: int) -> bool:
    """Sees that a non-blocking write stores the values at the call. False if it must block.

    The call has already made temporaries of `copied` bytes.
    """
    streams, last = _streams([copy], stream), copy.block.last
    # With no wait, and ahead of the program's next write.
    copies_at_once = not streams or (copy.device != HOST and streams == _streams([copy], None))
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


def _write_from_temporary(copy: native.Copy, stream: _cuda.Stream | None) -> None:
    on_host = copy.device == HOST
    if on_host and (streams := _streams([copy], stream)):  # which may still be writing the tensor
        native.fence(copy.block.client, streams, None).wait()
    with _cuda.working_on(copy.tensor.device, stream):
        strides, dtype = copy.stored.stride(), _copy.temporary_dtype(copy)
        temporary = torch.empty_strided(copy.shape, strides, dtype=dtype, device=copy.tensor.device)
        _layout.copy(temporary, copy.tensor.detach())
    _copy.use(copy, temporary)
    if on_host:
        copy.tensor = temporary


def _watch(
    transfer: native.Transfer, batch: list[native.Copy], stream: _cuda.Stream | None
) -> None:
    """Gives each write its `Source`."""
    if size := sum(copy.copied_bytes for copy in batch):
        forget = functools.partial(_copied_bytes.pop, transfer)
        _copied_bytes[transfer] = size  # no call returns before the next, so Ctrl-C cannot come
        transfer.then(forget)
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


def _leave_to_allocator(transfer: native.Transfer, batch: list[native.Copy]) -> bool:
    """PyTorch can wait for a tensor that it frees in stream order, when it runs out of memory."""
    carrier = transfer.stream()
    tensors = {tensor for copy in batch for tensor in (copy.tensor, copy.used)}
    if carrier is None or not all(map(_cuda.frees_in_stream_order, tensors)):
        return False
    for tensor in tensors:
        tensor.record_stream(_cuda.stream_at(*carrier))
    transfer.let_go()
    return True


def read(copies: list[native.Copy], non_blocking: bool, stream: _cuda.Stream | None) -> None:
    written, converting = [], []
    for copy in copies:
        written.append(copy.tensor)
        if non_blocking:
            copy.is_blocking = False
        source = copy.block.source
        if not (source is None or source.is_stored() or _follow_source(copy, source)):
            copy.used = None  # which leaves it out of the batches
        elif copy.used is None:
            converting.append(_read_into_temporary(copy, stream))
    mark_written(written)
    while True:
        try:
            started = native.start(copies, False, _prepare, stream)
            break
        except MTierDataLossError:
            if not _fill_failed(copies):
                raise
    if not (started or converting):
        return
    for transfer, batch in started:
        _follow_reads(transfer, batch)
        if not non_blocking:
            transfer.wait()
    if not non_blocking:
        for pending in converting:
            pending.wait()


def _fill_failed(copies: list[native.Copy]) -> bool:
    """Does the reads whose writes have failed just now. The others can then be started again."""
    filled = False
    for copy in copies:
        if copy.after is not None and copy.after.ended() and copy.pending.fill_from_source():
            copy.used, filled = None, True
    return filled


def _follow_source(copy: native.Copy, source: Source) -> bool:
    """For a block whose write is not known to have succeeded. False if that leaves no read."""
    fill = functools.partial(
        _fill, copy.tensor.detach(), copy.stored._place(), copy.stored._stored_dtype
    )
    if not (copy.is_blocking or source.is_over()):
        copy.pending = Pending(reads=True)
        copy.pending.source, copy.pending.fill = source, fill
        # If that write fails, it must not fail the other reads of the call.
        copy.after = source.transfer if source.may_fail() else None
        source.allow_read_into(copy.tensor)
    elif (values := source.finish()) is not None:
        fill(values)
        return False
    return True


def _fill(target: torch.Tensor, place: _layout.Place, stored: object, values: torch.Tensor) -> None:
    """Does a read from the values that its block should have had."""
    part = place.view(values)
    _source.copy_now(target, part.to(stored) if isinstance(stored, torch.dtype) else part)


def _read_into_temporary(copy: native.Copy, stream: _cuda.Stream | None) -> Pending:
    strides, dtype = copy.stored.stride(), _copy.temporary_dtype(copy)
    _copy.use(copy, _cuda.empty(copy.shape, strides, dtype, copy.tensor.device, stream))
    pending = copy.pending = copy.pending or Pending(reads=True)
    pending.converts = True
    pending.conversion = copy.block.client, (copy.tensor.detach(), copy.used)
    return pending


def _follow_reads(transfer: native.Transfer, batch: list[native.Copy]) -> None:
    converting = []
    for copy in batch:
        if copy.pending is not None or not copy.is_blocking:
            pending = copy.pending = copy.pending or Pending(reads=True)
            pending.follow(transfer)
            if pending.conversion is not None:
                converting.append((pending, pending.conversion[1]))
    if converting and transfer.stream() is not None:  # so a stream can follow it, with no wait here
        device = batch[0].tensor.device
        transfer.precede(_cuda.raw_stream(device, _cuda.side_stream(device)))
        done = convert_on_gpu(batch[0].block.client, [conversion for _, conversion in converting])
        for pending, _ in converting:
            pending.transfer, pending.conversion = done, None
