"""A tensor that is stored in a bank."""

from __future__ import annotations

import collections
import contextlib
import operator
import weakref
from typing import Any, Literal, NoReturn, overload

import torch

from mtier import _abi, _autograd, _cuda, _dtypes, _in_use, _layout, _torch
from mtier._batch import Pending, Reads, Stored, Writes
from mtier._block import Block, Viewer
from mtier._transfer import deadline_after
from mtier.errors import MTierError, MTierInvalidArgumentError, MTierTimeoutError, PartIndexError

_FREED = "has been freed, and its data is gone. Offload the tensor again"
_PREFETCHED = "was freed by its prefetch. Pass reuse=True to prefetch more than once"
_PREFETCHING = "is being prefetched, which frees it. Call wait() for the tensor"
_INTERRUPTED = "was freed by a prefetch that was then interrupted. Call wait() for the tensor"


class RemoteTensor:
    """A tensor in a bank, made by `offload` or `allocate`. Dropping it frees it.

    It is not a `torch.Tensor`, and belongs to the process that made it.
    """

    # Most remote tensors never change these, and are quicker to make without setting them.
    _offset = 0
    _is_part = False
    _pending: tuple[Pending, ...] = ()
    #: Copies that parts have started, and that need waits of their own. All its parts share it.
    _left_by_parts: collections.deque[Pending] | None = None
    #: What `wait` returns. It is held weakly once returned, so that dropping it frees its memory.
    _result: torch.Tensor | weakref.ref[torch.Tensor] | None = None
    #: The write of an offload with `hold`, which keeps the source unless it succeeds.
    _holder: object = None
    #: Why it can no longer be used.
    _unusable: str | None = None

    def __init__(
        self,
        block: Block,
        shape: torch.Size,
        strides: _layout.Strides,
        dtype: torch.dtype,
        stored_dtype: _dtypes.StoredDtype,
        device: torch.device,
    ) -> None:
        self._block: Block | None = block
        self._bank_id = block.bank_id
        self._shape = shape
        self._strides = strides
        self._dtype = dtype
        self._stored_dtype = stored_dtype
        self._device = device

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

    def stride(self) -> _layout.Strides:
        """The strides of the tensor that `prefetch` makes."""
        return _layout.dense(self._shape, self._strides)

    @property
    def device(self) -> torch.device:
        """Where it came from, and where `prefetch` puts it by default."""
        return self._device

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
        address: int | None = self._stored().block.describe().address
        return None if address is None else address + self._offset

    @property
    def offset(self) -> int:
        """The bytes before it: for a part, in the whole; for a share's tensor, in the share."""
        return self._offset

    @property
    def view_device(self) -> torch.device | None:
        """Where the view from `as_tensor` lies; None in a bank that has no views."""
        block = self._stored().block
        if not block.mapped:
            return None
        ordinal = block.describe().device
        return _cuda.CPU if ordinal == _abi.HOST else torch.device("cuda", ordinal)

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
        target = dst_tensor
        if target is None or device is not None or self._unusable:
            target = self._target(target, device, stream)
        if non_blocking or stream is not None or not self._read_simply(target):
            reads = Reads(stream, blocking=not non_blocking)
            pending = self._add_read(reads, target)
            reads.start()
            if non_blocking:
                self._expect_read(pending, target, given=dst_tensor is not None, reuse=reuse)
                return self
        if not reuse:
            self._consume()
        if self._pending:
            self._forget_failures()
        return target

    def _forget_failures(self) -> None:
        """Those that a wait has raised are past once a prefetch has succeeded."""
        self._pending = tuple(pending for pending in self._pending if not pending.failed)

    def _consume(self) -> None:
        self._block = None
        self._unusable = _PREFETCHED

    def _consume_for_wait(self, target: torch.Tensor) -> None:
        """The caller will never be given `target`, which has the only copy."""
        self._block, self._unusable, self._result = None, _INTERRUPTED, target

    def _target(
        self, given: torch.Tensor | None, device: _cuda.DeviceRef | None, stream: Any
    ) -> torch.Tensor:
        if self._unusable:
            self._refuse()
        if given is None:
            if stream is not None:
                stream = _cuda.checked_stream(stream)
            where = self._device if device is None else _cuda.resolve(device)
            strides = _layout.dense(self._shape, self._strides)
            return self._attached(_cuda.empty(self._shape, strides, self._dtype, where, stream))
        if device is not None:
            own = _layout.writable(given, "dst_tensor").device
            if not _cuda.names(device, own):
                raise MTierInvalidArgumentError(
                    f"dst_tensor is on {own}, but device is {device}. Give one or the other"
                )
        return given

    def _attached(self, result: torch.Tensor) -> torch.Tensor:
        block = self._block
        if block is None or block.history is None:
            return result
        return _autograd.attached(result, block.history, self._stored().place())

    def _note_write(self, given: torch.Tensor, pending: Pending | None = None) -> None:
        """Once a write of `given` has started; with no `pending`, once it has ended."""
        stored = self._stored()
        block, count = stored.block, self._shape.numel()
        if self._is_part:
            count = block.describe().bytes // _layout.item_size(self._element_dtype())
        elif pending is not None:
            block.source = pending.source
        if given.requires_grad or block.history is not None:
            block.history = _autograd.after_write(block.history, given, stored.place(), count)
        if pending is not None:
            self._leave_to_whole(pending)
            self._expect(pending)

    def _repeat_failed_write(self) -> None:
        """For a use that needs the block itself to be whole. Waits for the latest whole write."""
        block = self._stored().block
        if block.source is not None and (values := block.source.finish()) is not None:
            writes = Writes(None, blocking=True)
            writes.add(Stored(block, 0, values.shape, values.stride(), self._stored_dtype), values)
            writes.start()
            block.source = None

    def _read_simply(self, target: torch.Tensor) -> bool:
        """Does the whole prefetch, if it is one plain copy with nothing to wait for."""
        block = self._block
        if block is None or not block.mapped or not (block.last is None or block.last.ended()):
            return False
        if block.source is not None and not block.source.is_stored():
            return False
        address, size = _layout.simple_bytes(target)
        if not (
            size
            and block.streams is None
            and target.dtype is self._dtype is self._stored_dtype
            and target.shape == self._shape
            and target.stride() == self._strides
        ):
            return False
        _torch.mark_written((target,))
        client = block.client
        span = _abi.SPAN.pack(block.id, self._offset, address, size)
        if status := client.lib.mtier_read(client.handle, span, _abi.ONE, None, None):
            _abi.fail(status)
        return True

    def _add_read(self, reads: Reads, target: torch.Tensor) -> Pending:
        tensor = _layout.writable(target, "dst_tensor")
        self._check_alike(tensor, "dst_tensor")
        if _layout.overlaps_itself(tensor):
            raise MTierInvalidArgumentError(
                "several elements of dst_tensor share memory, as after expand(). Give a clone"
            )
        return reads.add(self._stored(), tensor)

    def _check_alike(self, tensor: torch.Tensor, name: str) -> None:
        if tensor.shape != self._shape or tensor.dtype is not self._dtype:
            raise MTierInvalidArgumentError(
                f"{name} has shape {tuple(tensor.shape)} and {tensor.dtype}. Give one like the "
                f"remote tensor: shape {tuple(self._shape)} and {self._dtype}"
            )

    def _expect(
        self, pending: Pending, result: torch.Tensor | None = None, *, reuse: bool = True
    ) -> None:
        """Notes a copy that `wait` is to finish."""
        earlier = self._pending
        # A failed write shows in each read until it is written over, so only reads are remembered.
        kept = (p for p in earlier if p.reads and p.needs_own_wait() and not p.is_over())
        self._pending = (*kept, pending)
        if result is not None or not isinstance(self._result, torch.Tensor):
            self._result = result
        if not reuse:
            self._unusable = _PREFETCHING

    def _expect_read(
        self, pending: Pending, target: torch.Tensor, *, given: bool, reuse: bool
    ) -> None:
        if given:
            self._leave_to_whole(pending)
            _in_use.add(pending, target)
        self._expect(pending, target, reuse=reuse)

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
        writes = Writes(stream, blocking=not non_blocking)
        stored, source = self._stored(), _layout.plain(tensor, "the tensor")
        self._check_alike(source, "the tensor")
        if self._is_part and stored.block.source is not None and stored.block.source.may_fail():
            self._repeat_failed_write()
        # A part's source is not watched: a change to it would make the whole block unreadable.
        pending = writes.add(stored, source, None if self._is_part else tensor)
        writes.start()
        self._note_write(tensor, pending)
        return self

    def wait(self, timeout: float | None = None) -> torch.Tensor | None:
        """Returns the tensor after a non-blocking prefetch, else None, once its copies have ended.

        For a whole tensor, those include its parts' copies.

        Raises:
            MTierTimeoutError: `timeout` seconds have passed. The copy goes on.
        """
        if not self._finish(deadline_after(timeout)):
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
            if not all(pending.wait(deadline) for pending in self._pending):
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
            self._consume()
        return True

    def _finish_others(self, deadline: float) -> bool:
        """The copies that other parts of the block have started."""
        block, left = self._block, self._left_by_parts
        last = None if block is None else block.last
        if last is not None and last.settle(deadline) == _abi.TIMEOUT:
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
            self._block = self._holder = None
            self._unusable = _FREED

    def as_tensor(self) -> torch.Tensor:
        """A view of the stored data, with no copy, once its copies have ended.

        It is a CPU tensor in a host bank and a CUDA tensor in a gpu bank, has the stored dtype, and
        keeps the memory alive. Kernels may use it on the current stream; for any other, call
        `record_stream`.
        """
        block, offset, shape, strides, _ = self._stored()
        dtype = self._element_dtype()
        if block.mapped:
            self._repeat_failed_write()
        if block.mapped and block.last is not None and block.last.settle():
            # That may have been a read, of a batch. This fails only if the data is not whole.
            client, nothing = block.client, _abi.SPAN.pack(block.id, 0, 0, 0)
            _abi.check(client.lib.mtier_read(client.handle, nothing, _abi.ONE, None, None))
        flat = Viewer(block).flat(offset, _layout.extent(shape, strides), dtype)
        return self._attached(flat.as_strided(shape, strides))

    def record_stream(self, stream: _cuda.StreamRef) -> None:
        """Says that kernels on `stream` use a view, so that freeing it waits for them."""
        own = _cuda.checked_stream(stream)
        block = self._stored().block
        if block.mapped:  # any other has no views
            block.note_streams().add(own)

    def __getitem__(self, index: int | slice) -> RemoteTensor:
        """A part along the first dimension. It shares the data, and keeps it alive."""
        block, offset, shape, strides, _ = self._stored()
        dtype = self._element_dtype()
        first, rows, step = _select(index, shape)
        if rows is None:
            shape, own_strides = shape[1:], strides[1:]
        else:
            shape, own_strides = torch.Size((rows, *shape[1:])), (strides[0] * step, *strides[1:])
        part = RemoteTensor(block, shape, own_strides, self._dtype, dtype, self._device)
        part._is_part = True
        part._left_by_parts = vars(self).setdefault("_left_by_parts", collections.deque())
        if 0 not in shape:
            part._offset = offset + first * strides[0] * _layout.item_size(dtype)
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
            f"device='{self._device}', bank_id={self.bank_id}, size={self.size}{state})"
        )

    def _stored(self) -> Stored:
        block = self._block
        if block is None or self._unusable:
            self._refuse()
        return Stored(block, self._offset, self._shape, self._strides, self._stored_dtype)

    def _element_dtype(self) -> torch.dtype:
        if not isinstance(self._stored_dtype, torch.dtype):
            raise MTierInvalidArgumentError(
                "a tensor stored as scaled_fp8 has no parts or views, since its elements share "
                "their scales. Prefetch the whole"
            )
        return self._stored_dtype

    def _refuse(self) -> NoReturn:
        raise MTierInvalidArgumentError(f"this remote tensor {self._unusable}")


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
