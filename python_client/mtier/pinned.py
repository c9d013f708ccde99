"""A bounded pool of pinned buffers, for staging copies of one's own."""

from __future__ import annotations

import bisect
import collections
import contextlib
import ctypes
import os
import threading
import weakref
from typing import Any, Protocol

import torch

from mtier import _abi, _client, _cuda, _torch, bank_info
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
    number = _client.whole_number(value)
    if number is None or number <= 0:
        raise MTierInvalidArgumentError(f"{name} is {value!r:.80}. Give a positive whole number")
    return number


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
        # By storage. Each loan has its own, so a stale tensor cannot release the next borrower's.
        self._lent: dict[int, tuple[_Buffer, torch.UntypedStorage]] = {}
        #: The addresses of the blocks that were lent at a fork, and so are never lent again.
        self._inherited: set[int] = set()
        self._start_afresh()
        _pools.add(self)

    def _start_afresh(self) -> None:
        """Also in a forked child, where the locks may be held and the events cannot be used."""
        self._total = sum(len(buffer) for buffer, _ in self._lent.values())
        self._free: dict[int, list[_Buffer]] = {}
        self._capacities: list[int] = []  # the keys of that, in order
        self._pending: list[tuple[_Buffer, Event]] = []
        # Releases wait here and take no lock, since a finalizer may make one inside `acquire`.
        self._released: collections.deque[tuple[_Buffer, Event | None]] = collections.deque()
        self._lock = threading.Lock()
        # Held while waiting or allocating, when the other is not, so that other loans go on.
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
            self._collect()
            self._scan()
            buffer = self._take_free(size)
        if buffer is None:
            with self._growing:
                buffer = self._find(size)
        tensor = torch.frombuffer(buffer, dtype=torch.uint8, count=size)
        storage = tensor.untyped_storage()
        self._lent[_torch.storage_key(storage)] = buffer, storage
        return tensor

    def release(self, tensor: torch.Tensor, event: Event | None = None) -> None:
        """Takes back what `acquire` gave, or any view of it, to reuse once `event` is done."""
        if event is not None and not all(
            callable(getattr(event, method, None)) for method in ("query", "synchronize")
        ):
            raise MTierInvalidArgumentError(
                f"event is a {type(event).__name__}. Give one with query() and synchronize()"
            )
        key = 0
        if isinstance(tensor, torch.Tensor):
            with contextlib.suppress(RuntimeError):  # it has no storage
                key = _torch.storage_key(tensor.untyped_storage())
        if (loan := self._lent.pop(key, None)) is None:
            raise MTierInvalidArgumentError(
                "this tensor is not from this pool, or has been released already. Release each "
                "acquired tensor, or a view of it, once"
            )
        self._released.append((loan[0], event))

    # These need the lock.

    def _collect(self) -> None:
        while self._released:
            buffer, event = self._released.popleft()
            if event is None:
                self._add_free(buffer)
            else:
                self._pending.append((buffer, event))

    def _add_free(self, buffer: _Buffer) -> None:
        if (address := ctypes.addressof(buffer)) in self._inherited:
            self._inherited.remove(address)
            self._total -= len(buffer)
            return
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

    def _scan(self) -> None:
        """Frees the pending blocks whose events are done."""
        if not self._pending:
            return
        done: dict[int, bool] = {}
        for _, event in self._pending:
            if id(event) not in done:
                done[id(event)] = event.query()
        self._settle([entry for entry in self._pending if done[id(entry[1])]])

    def _settle(self, finished: list[tuple[_Buffer, Event]]) -> None:
        """Frees those of these that are still pending."""
        ids = set(map(id, finished))
        before, self._pending = self._pending, [e for e in self._pending if id(e) not in ids]
        for entry in before:
            if id(entry) in ids:
                self._add_free(entry[0])

    # The rest run while growing, so nothing else raises the total.

    def _find(self, size: int) -> _Buffer:
        rounded = max(_LEAST_CAPACITY, 1 << (size - 1).bit_length())
        capacity = size if size > self._align_limit else min(rounded, self._align_limit)
        refusal = None
        while True:
            with self._lock:
                self._collect()
                if (buffer := self._take_free(size)) is not None:
                    return buffer
                fitting = [(len(own), event) for own, event in self._pending if len(own) >= size]
                awaited = min(fitting, key=lambda entry: entry[0])[1] if fitting else None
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
                self._wait_for(awaited)

    def _wait_for(self, event: Event) -> None:
        # It may be recorded again meanwhile, so the wait says nothing of later releases.
        with self._lock:
            covered = [entry for entry in self._pending if entry[1] is event]
        event.synchronize()
        with self._lock:
            self._settle(covered)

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
                    with self._lock:
                        self._total += capacity
                with self._lock:
                    self._add_free(buffer)

    def _allocate(self, capacity: int) -> _Buffer:
        device = _cuda.likeliest_gpu().index if _cuda.usable() else _abi.HOST
        block = Block(_client.current(), self._bank, capacity, device, "yes")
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
        with self._lock:
            self._total += capacity
        return buffer

    def _out_of_memory(self, size: int, capacity: int, refusal: str | None) -> MTierError:
        return MTierOutOfMemoryError(
            f"the pinned pool has no room: requested {size} bytes, aligned {capacity}, pooled "
            f"{self._total}, maximum {self._max_host_bytes}. "
            + (refusal or "Release tensors, or raise max_host_bytes")
        )


_pools: weakref.WeakSet[PinnedMemoryPool] = weakref.WeakSet()


def _before_fork() -> None:
    """The child's tensors would show what the parent's next borrowers write."""
    for pool in list(_pools):
        pool._inherited.update(ctypes.addressof(loan[0]) for loan in pool._lent.copy().values())


def _after_fork() -> None:
    for pool in _pools:
        pool._inherited.clear()
        pool._start_afresh()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
