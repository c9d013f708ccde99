"""A bounded pool of pinned buffers, for staging copies of one's own."""

from __future__ import annotations

import bisect
import contextlib
import operator
import threading
import weakref
from typing import Any, Protocol

import torch

from mtier import _abi, _client, _cuda, bank_info
from mtier._block import Block
from mtier._client import BankRef
from mtier.errors import MTierError, MTierInvalidArgumentError, MTierOutOfMemoryError

_LEAST_CAPACITY = 1024

#: A ctypes array over a block, which it keeps alive. Its length is the capacity.
_Buffer = Any


class Event(Protocol):
    """What `release` needs of an event, such as a `torch.cuda.Event`."""

    def query(self) -> bool: ...

    def synchronize(self) -> object: ...


def _positive(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) <= 0:
        raise MTierInvalidArgumentError(f"{name} is {value!r:.80}. Give a positive whole number")
    return operator.index(value)


def _size(value: int | str, name: str) -> int:
    return _positive(bank_info.parse_size(value) if isinstance(value, str) else value, name)


class PinnedMemoryPool:
    """uint8 tensors from a host bank, pinned where there is a GPU. Thread-safe.

    Args:
        max_host_bytes: The most that its blocks may hold together.
        align_limit: Capacities are powers of two up to this, and exact above it.
        bank_id: A host bank; by default the daemon's choice.
    """

    def __init__(
        self, max_host_bytes: int | str, align_limit: int | str = 2 << 30, bank_id: BankRef = None
    ) -> None:
        self._max_host_bytes = _size(max_host_bytes, "max_host_bytes")
        self._align_limit = _size(align_limit, "align_limit")
        self._bank = _client.bank_text(bank_id)
        self._total = 0
        self._free: dict[int, list[_Buffer]] = {}
        self._capacities: list[int] = []  # the keys of that, in order
        self._pending: list[tuple[_Buffer, Event]] = []
        # By storage. Each loan has its own, so a stale tensor cannot release the next borrower's.
        self._lent: dict[int, tuple[_Buffer, torch.UntypedStorage]] = {}
        self._lock = threading.Lock()
        # Held while waiting or allocating, when the other is not, so that releases go on.
        self._growing = threading.Lock()

    @property
    def total_allocated(self) -> int:
        """The capacity of all its blocks: lent, pending and free."""
        return self._total

    @property
    def max_host_bytes(self) -> int:
        """The bound on `total_allocated`."""
        return self._max_host_bytes

    @property
    def align_limit(self) -> int:
        """The largest capacity to which a size is rounded up."""
        return self._align_limit

    def __repr__(self) -> str:
        return (
            f"PinnedMemoryPool(total_allocated={self._total}, "
            f"max_host_bytes={self._max_host_bytes}, align_limit={self._align_limit})"
        )

    def acquire(self, size: int) -> torch.Tensor:
        """Exactly `size` bytes, uninitialised, until they are given to `release`.

        It takes the smallest free block that fits, else a new one, else waits for a pending one,
        else drops idle blocks to make room. If it fails, the pool is as it was.

        Raises:
            MTierOutOfMemoryError: The blocks that are lent leave no room, or the bank has none.
        """
        size = _positive(size, "size")
        with self._lock:
            self._scan()
            buffer = self._take_free(size)
        if buffer is None:
            with self._growing:
                buffer = self._find(size)
        tensor = torch.frombuffer(buffer, dtype=torch.uint8, count=size)
        storage = tensor.untyped_storage()
        with self._lock:
            self._lent[storage._cdata] = buffer, storage
        return tensor

    def release(self, tensor: torch.Tensor, event: Event | None = None) -> None:
        """Takes back what `acquire` gave, or any view of it, to reuse once `event` is done."""
        if event is not None and not all(
            callable(getattr(event, method, None)) for method in ("query", "synchronize")
        ):
            raise MTierInvalidArgumentError(
                f"event is a {type(event).__name__}. Give one with query() and synchronize()"
            )
        key = None
        if isinstance(tensor, torch.Tensor):
            with contextlib.suppress(RuntimeError):  # it has no storage
                key = tensor.untyped_storage()._cdata
        with self._lock:
            if key not in self._lent:
                raise MTierInvalidArgumentError(
                    "this tensor is not from this pool, or has been released already. Release each "
                    "acquired tensor, or a view of it, once"
                )
            buffer, _ = self._lent.pop(key)
            if event is None:
                self._add_free(buffer)
            else:
                self._pending.append((buffer, event))

    # These three need the lock.

    def _add_free(self, buffer: _Buffer) -> None:
        if len(buffer) not in self._free:
            bisect.insort(self._capacities, len(buffer))
        self._free.setdefault(len(buffer), []).append(buffer)

    def _take_free(self, size: int) -> _Buffer | None:
        at = bisect.bisect_left(self._capacities, size)
        if at == len(self._capacities):
            return None
        buffers = self._free[self._capacities[at]]
        if len(buffers) == 1:
            del self._free[self._capacities.pop(at)]
        return buffers.pop()

    def _scan(self, finished: Event | None = None) -> None:
        """Frees the pending blocks whose events are done, or just those of `finished`."""
        done: dict[int, bool] = {}
        for _, event in self._pending:
            if id(event) not in done:
                done[id(event)] = event.query() if finished is None else event is finished
        for buffer, event in self._pending:
            if done[id(event)]:
                self._add_free(buffer)
        self._pending = [entry for entry in self._pending if not done[id(entry[1])]]

    # The rest run while growing, so nothing else changes the total.

    def _find(self, size: int) -> _Buffer:
        rounded = max(_LEAST_CAPACITY, 1 << (size - 1).bit_length())
        capacity = size if size > self._align_limit else min(rounded, self._align_limit)
        refusal = None
        while True:
            with self._lock:
                if (buffer := self._take_free(size)) is not None:
                    return buffer
                fitting = [entry for entry in self._pending if len(entry[0]) >= size]
                awaited = min(fitting, key=lambda entry: len(entry[0]))[1] if fitting else None
            excess = self._total + capacity - self._max_host_bytes
            if excess <= 0 and refusal is None:
                try:
                    return self._allocate(capacity)
                except MTierOutOfMemoryError as error:
                    refusal = str(error)
            if awaited is None:
                # If it was the bank that refused, every idle block may be in the way.
                needed = excess if refusal is None else self._idle_bytes()
                if not 0 < needed <= self._idle_bytes():
                    raise self._out_of_memory(size, capacity, refusal)
                if (buffer := self._replace_idle(needed, size, capacity)) is not None:
                    return buffer
                with self._lock:
                    awaited = self._pending[0][1] if self._pending else None
            if awaited is not None:
                awaited.synchronize()
                with self._lock:
                    self._scan(awaited)

    def _idle_bytes(self) -> int:
        with self._lock:
            free = sum(capacity * len(buffers) for capacity, buffers in self._free.items())
            return free + sum(len(buffer) for buffer, _ in self._pending)

    def _replace_idle(self, needed: int, size: int, capacity: int) -> _Buffer | None:
        """Drops that many bytes of free blocks for a new one. None if too few are free yet."""
        dropped: list[tuple[int, weakref.ref[_Buffer]]] = []
        with self._lock:
            if sum(own * len(buffers) for own, buffers in self._free.items()) < needed:
                return None
            while needed > 0:
                buffer = self._take_free(self._capacities[-1])
                assert buffer is not None
                dropped.append((len(buffer), weakref.ref(buffer)))
                needed -= len(buffer)
                self._total -= len(buffer)
                del buffer
        try:
            return self._allocate(capacity)
        except MTierOutOfMemoryError as error:
            self._restore(dropped)
            raise self._out_of_memory(size, capacity, str(error)) from None
        except BaseException:
            self._restore(dropped)
            raise

    def _restore(self, dropped: list[tuple[int, weakref.ref[_Buffer]]]) -> None:
        # This fails only if another process has taken the room in between.
        with contextlib.suppress(MTierError):
            for capacity, reference in dropped:
                if (buffer := reference()) is None:
                    buffer = self._allocate(capacity)
                else:  # a released tensor still keeps it alive
                    self._total += capacity
                with self._lock:
                    self._add_free(buffer)

    def _allocate(self, capacity: int) -> _Buffer:
        device = _cuda.ordinal(_cuda.resolve("cuda" if _cuda.usable() else "cpu"))
        block = Block(_client.current(), self._bank, capacity, device)
        try:
            if block.describe().device != _abi.HOST:
                raise MTierOutOfMemoryError(
                    f"the room was found in bank {block.bank_id}, a gpu bank. Give the pool a host "
                    "bank with room"
                )
            if device != _abi.HOST:
                block.expose(device)  # which pins it
            buffer = block.host_array()
        finally:
            del block  # or a traceback would hold its room
        self._total += capacity
        return buffer

    def _out_of_memory(self, size: int, capacity: int, refusal: str | None) -> MTierError:
        return MTierOutOfMemoryError(
            f"the pinned pool has no room: requested {size} bytes, aligned {capacity}, pooled "
            f"{self._total}, maximum {self._max_host_bytes}. "
            + (refusal or "Release tensors, or raise max_host_bytes")
        )
