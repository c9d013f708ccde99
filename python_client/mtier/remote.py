"""A tensor that is stored in a bank."""

from __future__ import annotations

import collections
import contextlib
import math
import operator
import weakref
from collections.abc import Sequence
from typing import Any, Literal, NoReturn, overload

import torch

from mtier import _autograd, _copy_on_write, _cuda, _dtypes, _in_use, _layout, _transfer
from mtier._copy import TARGET, Stored, as_target, reconcile, writing
from mtier._layout import PLAIN_TYPES
from mtier._library import native
from mtier._pending import DONE, Pending
from mtier._views import Viewer
from mtier.errors import MTierError, MTierInvalidArgumentError, MTierTimeoutError, PartIndexError

_FREED = "has been freed, and its data is gone. Offload the tensor again"
_PREFETCHED = "was freed by its prefetch. Pass reuse=True to prefetch more than once"
_PREFETCHING = "is being prefetched, which frees it. Call wait() for the tensor"
_INTERRUPTED = "was freed by a prefetch that was then interrupted. Call wait() for the tensor"


class RemoteTensor(Stored):
    """A tensor in a bank, made by `offload` or `allocate`. Dropping it frees it.

    It is not a `torch.Tensor`, and belongs to the process that made it.
    """

    _pending: tuple[Pending, ...] = ()
    #: Copies that parts have started, and that need waits of their own. All its parts share it.
    _left_by_parts: collections.deque[Pending] | None = None
    #: What `wait` returns. It is held weakly once returned, so that dropping it frees its memory.
    _result: torch.Tensor | weakref.ref[torch.Tensor] | None = None
    #: The source of an offload with `hold`, until its write has succeeded.
    _held: list[torch.Tensor] | None = None
    #: Why it can no longer be used.
    _unusable: str | None = None

    @property
    def shape(self) -> torch.Size:
        """The tensor's shape."""
        return self._shape

    @property
    def dtype(self) -> torch.dtype:
        """The type that `prefetch` restores, even if it is stored in a narrower one."""
        return self._dtype

    @property
    def stored_dtype(self) -> _dtypes.StoredDtype:
        """The form in which the bank has it: `dtype`, unless `offload` narrowed it."""
        return self._stored_dtype

    @property
    def device(self) -> torch.device:
        """Where it came from, and where `prefetch` puts it by default."""
        return _cuda.device_at(self._device)

    @property
    def size(self) -> int:
        """The bytes stored."""
        return _dtypes.stored_bytes(self._shape.numel(), self._stored_dtype)

    @property
    def bank_id(self) -> int:
        """The number of the bank that has the data, which may be one overflowed to."""
        return self._bank_id

    @property
    def remote_addr(self) -> int | None:
        """Its address in this process; None in a bank that has no addresses."""
        block = self._live_block()
        return block.address + self._offset if block.mapped else None

    @property
    def offset(self) -> int:
        """The bytes before it: for a part, in the whole; for a share's tensor, in the share."""
        return self._offset

    @property
    def view_device(self) -> torch.device | None:
        """Where the view from `as_tensor` lies; None in a bank that has no views."""
        block = self._live_block()
        return _cuda.device_at(block.device) if block.mapped else None

    @overload
    def prefetch(
        self,
        dst_tensor: torch.Tensor | None = ...,
        device: _cuda.DeviceRef | None = ...,
        reuse: bool = ...,
        non_blocking: Literal[False] = ...,
        stream: _cuda.StreamRef | None = ...,
    ) -> torch.Tensor: ...

    @overload
    def prefetch(
        self,
        dst_tensor: torch.Tensor | None = ...,
        device: _cuda.DeviceRef | None = ...,
        reuse: bool = ...,
        *,
        non_blocking: Literal[True],
        stream: _cuda.StreamRef | None = ...,
    ) -> RemoteTensor: ...

    @overload
    def prefetch(
        self,
        dst_tensor: torch.Tensor | None = ...,
        device: _cuda.DeviceRef | None = ...,
        reuse: bool = ...,
        non_blocking: bool = ...,
        stream: _cuda.StreamRef | None = ...,
    ) -> torch.Tensor | RemoteTensor: ...

    def prefetch(
        self,
        dst_tensor: torch.Tensor | None = None,
        device: _cuda.DeviceRef | None = None,
        reuse: bool = False,
        non_blocking: bool = False,
        stream: _cuda.StreamRef | None = None,
    ) -> torch.Tensor | RemoteTensor:
        """Moves the data back and frees the block. If it fails, the data stays.

        In grad mode, a computed tensor comes back attached to its graph, unless into `dst_tensor`.

        Args:
            dst_tensor: Where to put it: the same shape and dtype, on any device.
            device: Where to make a new tensor; by default, where the data came from.
            reuse: Keep the block for another prefetch.
            non_blocking: Return this remote tensor at once; its `wait()` returns the tensor.
            stream: Follow the work on this CUDA stream instead of the current one.
        """
        [copy] = fetch(((self, dst_tensor),), device, reuse, non_blocking, stream)
        target: torch.Tensor = copy.given
        if non_blocking:
            return self
        self._note_prefetch(reuse)
        return target

    def _note_prefetch(self, reuse: bool) -> None:
        """Once a blocking one has succeeded, the failures that a wait has raised are past."""
        if self._pending:
            self._pending = tuple([pending for pending in self._pending if not pending.failed])
        if not reuse:
            self._block, self._unusable = None, _PREFETCHED

    def _consume_for_wait(self, target: torch.Tensor) -> None:
        """The caller will never be given `target`, which has the only copy."""
        self._block, self._unusable, self._result = None, _INTERRUPTED, target

    def _new_target(
        self, device: _cuda.DeviceRef | None, stream: _cuda.Stream | None
    ) -> torch.Tensor:
        where = self.device if device is None else _cuda.resolve(device)
        return self._attached(_cuda.empty(self._shape, self.stride(), self._dtype, where, stream))

    def _attached(self, result: torch.Tensor) -> torch.Tensor:
        history = self._live_block().history
        return result if history is None else _autograd.attached(result, history, self._place())

    def _note_write(self, copy: native.Copy) -> None:
        """Once it has started."""
        block, given, count = copy.block, copy.given, self._shape.numel()
        pending = copy.pending or DONE
        if self._is_part:
            count = block.size // _layout.item_size(self._element_dtype())
        else:
            block.source = pending.source
        if given.requires_grad or block.history is not None:
            block.history = _autograd.after_write(block.history, given, self._place(), count)
        self._leave_to_whole(pending)
        self._expect(pending)

    def _repeat_failed_write(self, block: native.Block) -> None:
        """For a use that needs the block itself to be whole. Waits for the latest whole write."""
        if block.source is not None and (values := block.source.finish()) is not None:
            layout = values.shape, values.stride(), values.dtype, self._stored_dtype, self._device
            whole = native.new_stored(Stored, block, *layout, None)
            _transfer.write([writing(whole, block, values)], False, None)
            block.source = None

    def _expect(self, pending: Pending, result: torch.Tensor | None = None) -> None:
        """Notes a copy that `wait` is to finish."""
        kept = []
        for earlier in self._pending:
            # A failed write shows in each read until it is written over, so only reads are kept.
            if earlier.reads and earlier.needs_own_wait() and not earlier.is_over():
                kept.append(earlier)
        self._pending = (*kept, pending)
        if result is not None or not isinstance(self._result, torch.Tensor):
            self._result = result

    def _note_read(self, copy: native.Copy, is_programs: bool, reuse: bool) -> None:
        """Once a non-blocking one has started, perhaps into a tensor of the program's."""
        pending = copy.pending or DONE
        if is_programs and pending is not DONE:
            self._leave_to_whole(pending)
            _in_use.add(pending, copy.tensor)
            if pending.transfer is not None:
                pending.transfer.hold(pending)  # this remote tensor may go first
        self._expect(pending, copy.given)
        if not reuse:
            self._unusable = _PREFETCHING

    def _leave_to_whole(self, pending: Pending) -> None:
        """A part may be a temporary, and the caller wait for the whole."""
        left = self._left_by_parts
        if self._is_part and left is not None and pending.needs_own_wait():
            left.append(pending)
            _drop_finished(left)

    def copy_from(
        self,
        tensor: torch.Tensor,
        non_blocking: bool = False,
        stream: _cuda.StreamRef | None = None,
    ) -> RemoteTensor:
        """Overwrites it with a tensor of the same shape and dtype, and returns it.

        `non_blocking` and `stream` are as for `offload`.
        """
        block = self._live_block()
        copy = writing(self, block, tensor)
        if self._is_part and block.source is not None and block.source.may_fail():
            self._repeat_failed_write(block)
        _transfer.write(
            [copy], non_blocking, None if stream is None else _cuda.checked_stream(stream)
        )
        self._note_write(copy)
        return self

    def wait(self, timeout: float | None = None) -> torch.Tensor | None:
        """Returns the tensor after a non-blocking prefetch, else None, once its copies have ended.

        For a whole tensor, those include its parts' copies.

        Raises:
            MTierTimeoutError: `timeout` seconds have passed. The copy goes on.
        """
        if not self._finish(_transfer.deadline_after(timeout)):
            raise MTierTimeoutError(
                f"the copy has not ended after {timeout} s, and goes on. It follows the work on "
                "its stream; wait for it again"
            )
        result = self._result
        if isinstance(result, torch.Tensor):
            self._result = weakref.ref(result)
            return result
        again = None if result is None else result()
        if again is None and result is not None and self._unusable:
            self._refuse()
        return again

    def is_ready(self) -> bool:
        """Whether `wait` would return at once."""
        return self._finish(0)

    def _finish(self, deadline: float) -> bool:
        if not self._pending:
            if self._unusable is _FREED and self._result is None:
                self._refuse()
            return self._finish_others(deadline)
        try:
            for pending in self._pending:
                if not pending.wait(deadline):
                    return False
            if not (self._is_part or self._finish_others(deadline)):
                return False
        except MTierError:
            self._result = None
            if self._unusable is _PREFETCHING:
                self._unusable = None
            raise
        self._pending = ()
        if self._unusable is _PREFETCHING:
            self._block, self._unusable = None, _PREFETCHED
        return True

    def _finish_others(self, deadline: float) -> bool:
        """The copies that other parts of the block have started."""
        block, left = self._block, self._left_by_parts
        last = None if block is None else block.last
        if last is not None and not last.settle(deadline):
            return False
        if block is not None and block.source is not None:
            block.source.is_over()  # which stops watching it
        for pending in left.copy() if left else ():
            try:
                if not pending.wait(deadline):
                    return False
            finally:
                _drop_finished(left)
        return True

    def free(self) -> None:
        """Frees it without waiting; a second call does nothing.

        The memory is used again once its copies have ended and its parts and views are gone.
        """
        if self._block is not None:
            self._block = self._held = None
            self._unusable = _FREED

    def as_tensor(self) -> torch.Tensor:
        """A view of the stored data, with no copy, once its copies have ended.

        It is a CPU tensor in a host bank and a CUDA tensor in a gpu bank, has the stored dtype, and
        keeps the memory alive. Kernels may use it on the current stream; for any other, call
        `record_stream`.
        """
        block, dtype = self._live_block(), self._element_dtype()
        if block.mapped:
            self._repeat_failed_write(block)
            if (last := block.last) is not None and last.settle(math.inf) and not last.succeeded():
                block.check_whole()  # that may have been a read, of a batch
        flat = Viewer(block).flat(self._offset, _layout.extent(self._shape, self._strides), dtype)
        view = self._attached(flat.as_strided(self._shape, self._strides))
        _copy_on_write.guard(view)
        return view

    def record_stream(self, stream: _cuda.StreamRef) -> None:
        """Says that kernels on `stream` use a view, so that freeing it waits for them."""
        own = _cuda.checked_stream(stream)
        block = self._live_block()
        if block.mapped:  # any other has no views
            block.record_stream(_cuda.raw_stream(own.device, own))

    def __getitem__(self, index: int | slice) -> RemoteTensor:
        """A part along the first dimension. It shares the data, and keeps it alive."""
        block, dtype = self._live_block(), self._element_dtype()
        shape, strides = self._shape, self._strides
        first, rows, step = _select(index, shape)
        if rows is None:
            shape, own_strides = shape[1:], strides[1:]
        else:
            shape, own_strides = torch.Size((rows, *shape[1:])), (strides[0] * step, *strides[1:])
        offset = 0 if 0 in shape else self._offset + first * strides[0] * _layout.item_size(dtype)
        part = native.new_stored(
            RemoteTensor, block, shape, own_strides, self._dtype, dtype, self._device, offset
        )
        part._left_by_parts = vars(self).setdefault("_left_by_parts", collections.deque())
        return part

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("a remote tensor with no dimensions has no length")
        return self._shape[0]

    def __bool__(self) -> bool:
        """Always true, whatever its length."""
        return True

    def __reduce__(self) -> NoReturn:
        raise MTierInvalidArgumentError(
            "a remote tensor is a handle that only this process can use, so it cannot be saved or "
            "copied. Save its prefetch(reuse=True) instead"
        )

    def __repr__(self) -> str:
        stored = "" if self._stored_dtype is self._dtype else f", stored_as={self._stored_dtype}"
        state = {None: "", _PREFETCHING: ", prefetching"}.get(self._unusable, ", freed")
        return (
            f"RemoteTensor(shape={tuple(self._shape)}, dtype={self._dtype}{stored}, "
            f"device='{self.device}', bank_id={self.bank_id}, size={self.size}{state})"
        )

    def _live_block(self) -> native.Block:
        block = self._block
        if block is None or self._unusable:
            self._refuse()
        return block

    def _element_dtype(self) -> torch.dtype:
        if not isinstance(self._stored_dtype, torch.dtype):
            raise MTierInvalidArgumentError(
                "a tensor stored as scaled_fp8 has no parts or views, since its elements share "
                "their scales. Prefetch the whole"
            )
        return self._stored_dtype

    def _refuse(self) -> NoReturn:
        raise MTierInvalidArgumentError(f"this remote tensor {self._unusable}")


def fetch(
    requests: Sequence[tuple[RemoteTensor, torch.Tensor | None]],
    device: _cuda.DeviceRef | None,
    reuse: bool,
    non_blocking: bool,
    stream: _cuda.StreamRef | None,
) -> list[native.Copy]:
    """Reads each into its destination, or into a new tensor. Frees nothing."""
    own_stream = None if stream is None else _cuda.checked_stream(stream)
    copies = []
    for remote, given in requests:
        if (block := remote._block) is None or remote._unusable:
            remote._refuse()
        target = remote._new_target(device, own_stream) if given is None else given
        copy = native.describe(target, PLAIN_TYPES, as_target)
        if not (device is None or given is None or _cuda.names(device, own := copy.tensor.device)):
            raise MTierInvalidArgumentError(
                f"dst_tensor is on {own}, but device is {device}. Give one or the other"
            )
        if not copy.pair(remote, block):
            reconcile(copy, TARGET)
        copies.append(copy)
    _transfer.read(copies, non_blocking, own_stream)
    if non_blocking:
        for (remote, given), copy in zip(requests, copies):
            remote._note_read(copy, given is not None, reuse)
    return copies


def _drop_finished(pendings: collections.deque[Pending] | None) -> None:
    with contextlib.suppress(IndexError):  # another thread has emptied it
        while pendings and (oldest := pendings[0]).is_over():
            with contextlib.suppress(ValueError):
                pendings.remove(oldest)


def _select(index: Any, shape: torch.Size) -> tuple[int, int | None, int]:
    """The first row, how many (None to drop the dimension), and the step."""
    if not shape:
        raise PartIndexError("a remote tensor with no dimensions has no parts")
    try:
        rows = range(shape[0])[index if isinstance(index, slice) else operator.index(index)]
    except IndexError:
        raise PartIndexError(f"index {index} is outside its {shape[0]} rows") from None
    except (TypeError, ValueError):
        rows = None
    if isinstance(rows, int) and not isinstance(index, bool):
        return rows, None, 1
    if isinstance(rows, range) and rows.step > 0:
        return rows.start, len(rows), rows.step if len(rows) > 1 else 1
    raise MTierInvalidArgumentError(
        f"cannot index with {index!r}. Parts lie along the first dimension: remote[i], remote[i:j]"
    )
