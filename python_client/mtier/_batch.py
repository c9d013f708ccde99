"""Gathers copies between stored tensors and the caller's, and starts them as few transfers."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import torch

from mtier import _abi, _cuda, _dtypes, _in_use, _layout, _source, _torch, _transfer
from mtier._block import Block
from mtier._client import Client
from mtier._source import Source
from mtier._transfer import Transfer
from mtier.errors import MTierDataLossError, MTierError

#: A source of up to so many bytes is quicker to copy than to watch.
SMALL_BYTES = 16 << 10
# Of the temporaries that stand for larger sources. A write that would pass it blocks instead.
_MOST_COPIED_BYTES = 1 << 30


class Stored(NamedTuple):
    """Where the elements of a remote tensor lie."""

    block: Block
    offset: int
    shape: torch.Size
    strides: _layout.Strides
    dtype: _dtypes.StoredDtype

    def matches(self, tensor: torch.Tensor) -> bool:
        """Whether a transfer can use `tensor` as it is."""
        if self.block.streams is not None:
            info = self.block.describe()
            if 0 <= tensor.data_ptr() - info.address < info.bytes:
                return False  # a view of this very block
        strides = self.dense_strides()
        # A cast is a kernel for each span, so it takes only one.
        castable = tensor.dtype is self.dtype or (
            self.cast(tensor) != _dtypes.NO_CAST
            and strides == self.strides
            and tensor.data_ptr() % tensor.element_size() == 0
        )
        return castable and _layout.is_laid_out(tensor, strides)

    def cast(self, tensor: torch.Tensor) -> _dtypes.Cast:
        return _dtypes.cast(tensor.dtype, self.dtype)

    def stand_in_dtype(self, tensor: torch.Tensor) -> torch.dtype:
        """The smallest that PyTorch can convert `tensor` to, and a transfer can use."""
        return self.dtype if isinstance(self.dtype, torch.dtype) else tensor.dtype

    def dense_strides(self) -> _layout.Strides:
        return _layout.dense(self.shape, self.strides)

    def place(self) -> _layout.Place:
        size = _layout.item_size(self.dtype) if isinstance(self.dtype, torch.dtype) else 1
        return _layout.Place(self.shape, self.strides, self.offset // size)

    def spans(self, tensor: torch.Tensor) -> bytes:
        if tensor.dtype is self.dtype:
            return _layout.spans(self.block.id, self.offset, self.strides, tensor)
        size = _dtypes.stored_bytes(tensor.numel(), self.dtype)
        return _abi.SPAN.pack(self.block.id, self.offset, tensor.data_ptr(), size)


class Pending:
    """What is left of one tensor's copy once its batch has started."""

    __slots__ = (
        "__weakref__",
        "conversion",
        "converts",
        "failed",
        "fallible",
        "fill",
        "reads",
        "source",
        "transfer",
    )

    def __init__(self, *, reads: bool) -> None:
        self.reads = reads
        #: Whether it goes on after its block's transfer has ended.
        self.converts = False
        #: Whether it may fail though later copies of its block succeed.
        self.fallible = False
        #: Whether a wait has raised.
        self.failed = False
        self.transfer: Transfer | None = None
        self.conversion: _Conversion | None = None
        #: What its data comes from, unless that is known to have been stored.
        self.source: Source | None = None
        #: For a read: does it from that source's values, if their write has failed.
        self.fill: Callable[[torch.Tensor], None] | None = None

    def needs_own_wait(self) -> bool:
        """Whether waiting for the next copy of its block is not enough."""
        return self.converts or self.fallible or self.source is not None

    def is_over(self) -> bool:
        """Whether `wait` has nothing left to do or to tell."""
        transfer = self.transfer
        if self.failed or transfer is None:
            return True
        ended = transfer.succeeded() if self.fallible else transfer.ended()
        source = self.source
        return ended and self.conversion is None and (source is None or source.is_stored())

    def let_go(self, *, freeing: bool) -> None:
        """Finishes it, and leaves any error for `wait` to raise."""
        failed = self.failed
        with contextlib.suppress(MTierError):
            self.wait()
        self.failed = failed

    def wait(self, deadline: float = math.inf) -> bool:
        """False if it is unfinished at `deadline`. Raises if it failed."""
        try:
            if not self._await_transfer(deadline):
                return False
        except MTierError:
            self.failed, self.conversion, self.fill = True, None, None
            raise
        if (conversion := self.conversion) is not None:
            client, target, source = conversion
            if target.is_cpu:
                _layout.copy(target, source)
            else:
                self.transfer = _convert_on_gpu(client, [(target, source)])
            self.conversion = None
        return self.transfer is None or self.transfer.wait(deadline)

    def _await_transfer(self, deadline: float) -> bool:
        if (transfer := self.transfer) is None:
            return True
        if self.source is not None:
            if transfer.settle(deadline) == _abi.TIMEOUT:
                return False
            if self.fill_from_source():
                return True
        return transfer.wait(deadline)

    def fill_from_source(self) -> bool:
        """Waits for its source's write. If that failed, it does this read, and returns True."""
        source, fill = self.source, self.fill
        if source is None or (values := source.finish()) is None or fill is None:
            self.fill = None
            return False
        fill(values)
        self.transfer = self.conversion = self.source = self.fill = None
        return True


def _fill(
    target: torch.Tensor, place: _layout.Place, stored: _dtypes.StoredDtype, values: torch.Tensor
) -> None:
    """Does a read from the values that its block should have had."""
    part = place.view(values)
    _source.copy_now(target, part.to(stored) if isinstance(stored, torch.dtype) else part)


class _Conversion(NamedTuple):
    """A tensor to fill once the transfer has ended."""

    client: Client
    target: torch.Tensor
    source: torch.Tensor


def _convert_on_gpu(client: Client, pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> Transfer:
    device = pairs[0][0].device
    side = _cuda.side_stream(device)
    try:
        with _cuda.working_on(device, side):
            for target, source in pairs:
                _layout.copy(target, source)
    finally:
        done = _transfer.fence(client, [side], pairs)
    return done


class _Copy(NamedTuple):
    stored: Stored
    #: The caller's tensor, and the one that the transfer uses, which may be a stand-in.
    own: torch.Tensor
    used: torch.Tensor
    pending: Pending
    #: For a non-blocking write that reads the program's own memory: what the program passed.
    given: torch.Tensor | None = None


class _Group(NamedTuple):
    """What the copies of one transfer have in common."""

    client: Client
    device: torch.device
    cast: _dtypes.Cast
    #: A write that they follow and that may fail, which must not fail the batch's other reads.
    after: Transfer | None


class _Batch:
    """Adding a copy checks it, and moves nothing in or out of a bank until `start`."""

    _FUNCTION: ClassVar[str]

    def __init__(self, stream: _cuda.StreamRef | None, *, blocking: bool) -> None:
        self._stream = None if stream is None else _cuda.checked_stream(stream)
        self._blocking = blocking
        self._groups: dict[_Group, list[_Copy]] = {}

    def _add(self, copy: _Copy) -> Pending:
        source = copy.pending.source
        after = source.transfer if source is not None and source.may_fail() else None
        group = _Group(
            copy.stored.block.client, copy.own.device, copy.stored.cast(copy.used), after
        )
        self._groups.setdefault(group, []).append(copy)
        return copy.pending

    def _streams(self, device: torch.device, copies: Sequence[_Copy]) -> list[_cuda.Stream]:
        """What these copies follow."""
        if device.type != "cpu":
            return [_cuda.stream_for(device, self._stream)]
        if self._stream is not None:
            return [self._stream]
        # A GPU can reach host memory only if it is pinned, and a block only through a view.
        viewers = [c.stored.block.streams for c in copies if c.stored.block.streams is not None]
        if _cuda.in_use() and (viewers or any(copy.own.is_pinned() for copy in copies)):
            return _cuda.current_streams({s.device for streams in viewers for s in streams.copy()})
        return []

    def start(self) -> None:
        """If the batch is blocking, this also waits for it."""
        groups, self._groups = self._groups, {}
        for group, copies in groups.items():
            self._start_group(group, copies)
        if self._blocking:
            for copies in groups.values():
                for copy in copies:
                    copy.pending.wait()

    def _start_group(self, group: _Group, copies: list[_Copy]) -> None:
        raise NotImplementedError

    def _submit(
        self, group: _Group, copies: list[_Copy], sources: Sequence[Source] = ()
    ) -> Transfer:
        client, device, cast, _ = group
        mapped = {copy.stored.block.mapped for copy in copies}
        if device.type != "cpu" and (True in mapped or not any(c.used.numel() for c in copies)):
            # libmtier would wait for these itself, but out of reach of Ctrl-C.
            for last in {copy.stored.block.last for copy in copies}:
                if last is not None and last.on_host:
                    last.settle()
        transfer = _transfer.start(
            client,
            self._FUNCTION,
            b"".join([copy.stored.spans(copy.used) for copy in copies]),
            device=_cuda.ordinal(device),
            streams=self._streams(device, copies),
            tensors=[(copy.own, copy.used, copy.pending) for copy in copies],
            inline=self._blocking,
            cast=cast,
            watchers=[source.note_end for source in sources],
        )
        transfer.on_host |= False in mapped
        for copy in copies:
            copy.stored.block.last = copy.pending.transfer = transfer
            copy.pending.fallible = transfer.on_host
        return transfer


class Writes(_Batch):
    _FUNCTION = "mtier_write"

    def __init__(
        self, stream: _cuda.StreamRef | None, *, blocking: bool, holding: bool = False
    ) -> None:
        """With `holding`, the caller keeps its tensors unchanged until they are stored."""
        super().__init__(stream, blocking=blocking)
        self._holding = holding
        self._copied_bytes = 0

    def _is_callers_care(self) -> bool:
        return self._holding or self._blocking

    def _start_group(self, group: _Group, copies: list[_Copy]) -> None:
        if self._is_callers_care():
            self._submit(group, copies)
            return
        fallible = not all(copy.stored.block.mapped for copy in copies)
        sources = [Source(copy.used, copy.given, fallible=fallible) for copy in copies]
        transfer = self._submit(group, copies, sources)
        transfer.copied_bytes, self._copied_bytes = self._copied_bytes, 0
        for copy, source in zip(copies, sources):
            copy.pending.source, source.transfer = source, transfer
            # On a stream that was named, even a temporary may not have been filled yet.
            if copy.given is not None or self._stream is not None:
                _in_use.add(source, copy.own)
        transfer.leave_to_allocator([t for copy in copies for t in (copy.own, copy.used)])

    def add(
        self, stored: Stored, source: torch.Tensor, given: torch.Tensor | None = None
    ) -> Pending:
        """`given` is what the program passed for `source`. Without it, `source` is not watched."""
        direct = _Copy(stored, source, source, Pending(reads=False))
        if not stored.matches(source):
            return self._add(self._through_temporary(direct))
        if self._is_callers_care():
            return self._add(direct)
        size = source.numel() * source.element_size()
        if size <= SMALL_BYTES and self._can_copy_at_once(direct):
            return self._add(self._through_temporary(direct))
        if _source.can_watch(given, source):
            return self._add(direct._replace(given=given))
        self._copied_bytes += size
        if self._copied_bytes + _transfer.copied_bytes() <= _MOST_COPIED_BYTES:
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                return self._add(self._through_temporary(direct))
        self._blocking = True
        return self._add(direct)

    def _can_copy_at_once(self, direct: _Copy) -> bool:
        """With no wait, and ahead of the program's next write."""
        device = direct.own.device
        return self._streams(device, [direct]) in ([], [_cuda.current_stream_of(device)])

    def _through_temporary(self, direct: _Copy) -> _Copy:
        stored, source = direct.stored, direct.own
        device = source.device
        streams = self._streams(device, [direct])
        if source.is_cpu and streams:  # which may still be writing what the CPU is about to read
            _transfer.fence(stored.block.client, streams, ()).wait()
        with _cuda.working_on(device, self._stream):
            strides, dtype = stored.dense_strides(), stored.stand_in_dtype(source)
            used = torch.empty_strided(stored.shape, strides, dtype=dtype, device=device)
            _layout.copy(used, source)
        return direct._replace(own=used if source.is_cpu else source, used=used)


class Reads(_Batch):
    _FUNCTION = "mtier_read"

    def add(self, stored: Stored, target: torch.Tensor) -> Pending:
        pending = Pending(reads=True)
        if (source := stored.block.source) is not None and not source.is_stored():
            fill = functools.partial(_fill, target, stored.place(), stored.dtype)
            if not (self._blocking or source.is_over()):
                pending.source, pending.fill = source, fill
            elif (values := source.finish()) is not None:
                _torch.mark_written((target,))
                fill(values)
                return pending
        if stored.matches(target):
            return self._add(_Copy(stored, target, target, pending))
        strides, dtype = stored.dense_strides(), stored.stand_in_dtype(target)
        used = _cuda.empty(stored.shape, strides, dtype, target.device, self._stream)
        pending.converts = True
        return self._add(_Copy(stored, target, used, pending))

    def _start_group(self, group: _Group, copies: list[_Copy]) -> None:
        client, device, _, _ = group
        for copy in copies:
            if copy.pending.source is not None:
                copy.pending.source.allow_read_into(copy.own)
            _torch.mark_written((copy.own,))
        try:
            transfer = self._submit(group, copies)
        except MTierDataLossError:
            # The write that they follow may have failed since they were added.
            if group.after is None or not all(copy.pending.fill_from_source() for copy in copies):
                raise
            return
        converted = [copy for copy in copies if copy.pending.converts]
        if transfer.on_host:
            for copy in converted:
                copy.pending.conversion = _Conversion(client, copy.own, copy.used)
        elif converted:
            transfer.precede(_cuda.side_stream(device))
            done = _convert_on_gpu(client, [(copy.own, copy.used) for copy in converted])
            for copy in converted:
                copy.pending.transfer = done
