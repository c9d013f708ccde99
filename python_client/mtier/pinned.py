"""A bounded pool of pinned buffers, for staging copies of one's own."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import os
import threading
import weakref
from typing import Any, Protocol

import torch

from mtier import _client, _cuda, _torch, _views, bank_info
from mtier._client import BankRef
from mtier._library import ADDRESSABLE, HOST
from mtier._weak import WeakSet
from mtier.errors import MTierError, MTierInvalidArgumentError, MTierOutOfMemoryError

_LEAST_CAPACITY = 1024

#: An array over a block, which it keeps alive. Its length is the capacity.
_Buffer = Any


class Event(Protocol):
    """What `release` needs of an event, such as a `torch.cuda.Event`."""

    def query(self) -> bool: ...

    def synchronize(self) -> object: ...


@dataclasses.dataclass(eq=False, slots=True)
class _Loan:
    """One use of a buffer, from `acquire` until the buffer is free again."""

    buffer: _Buffer
    #: Each loan has its own, so a stale tensor cannot release the next borrower's.
    storage: torch.UntypedStorage
    #: The event that was given to `release`, until it is known to be done.
    event: Event | None = None
    #: If so, the buffer is never lent again: the child would see what the next borrower writes.
    lent_at_fork: bool = False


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
        self._lent: dict[int, _Loan] = {}  # by storage
        self._start_afresh()
        _pools.add(self)

    def _start_afresh(self) -> None:
        """Also in a forked child, where the locks may be held and the events cannot be used."""
        self._total = sum(len(loan.buffer) for loan in self._lent.values())
        self._free: list[_Buffer] = []  # smallest first
        # `release` appends here without the lock, since a finalizer may call it inside `acquire`.
        self._pending: list[_Loan] = []
        self._lock = threading.Lock()
        # Only its holder waits, allocates or raises the total. Loans of free buffers go on.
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
        self._poll_events()
        if (buffer := self._take_free(size)) is None:
            rounded = max(_LEAST_CAPACITY, 1 << (size - 1).bit_length())
            capacity = size if size > self._align_limit else min(rounded, self._align_limit)
            try:
                with self._growing:
                    buffer = self._wait_or_grow(size, capacity)
            except MTierOutOfMemoryError as error:
                raise MTierOutOfMemoryError(
                    f"the pinned pool has no room: requested {size} bytes, aligned {capacity}, "
                    f"pooled {self._total}, maximum {self._max_host_bytes}. {error}"
                ) from None
        tensor = torch.frombuffer(buffer, dtype=torch.uint8, count=size)
        storage = tensor.untyped_storage()
        self._lent[_torch.storage_key(storage)] = _Loan(buffer, storage)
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
        loan.event = event
        self._pending.append(loan)

    def _poll_events(self) -> None:
        done: dict[int, bool] = {}
        for loan in self._pending.copy():
            if (event := loan.event) is not None:
                if id(event) not in done:
                    done[id(event)] = event.query()
                if done[id(event)]:
                    loan.event = None

    def _wait_for(self, event: Event | None) -> None:
        # It may be recorded again meanwhile, so the wait says nothing of later releases.
        covered = [loan for loan in self._pending.copy() if loan.event is event]
        if event is not None:
            event.synchronize()
        for loan in covered:
            loan.event = None

    def _take_free(self, size: int) -> _Buffer | None:
        with self._lock:
            for loan in self._pending.copy():
                if loan.event is None:
                    self._pending.remove(loan)
                    if loan.lent_at_fork:
                        self._total -= len(loan.buffer)
                    else:
                        bisect.insort(self._free, loan.buffer, key=len)
            at = bisect.bisect_left(self._free, size, key=len)
            return self._free.pop(at) if at < len(self._free) else None

    def _wait_or_grow(self, size: int, capacity: int) -> _Buffer:
        refusal = None
        while (buffer := self._take_free(size)) is None:
            excess = self._total + capacity - self._max_host_bytes
            if excess <= 0 and refusal is None:
                try:
                    return self._allocate(capacity)
                except MTierOutOfMemoryError as error:
                    refusal = str(error)
            with self._lock:
                pending = [(len(loan.buffer), loan.event) for loan in self._pending]
                idle = sum(map(len, self._free)) + sum(own for own, _ in pending)
            # If it was the bank that refused, every idle buffer may be in the way.
            needed = excess if refusal is None else idle
            if fitting := [each for each in pending if each[0] >= size]:
                self._wait_for(min(fitting, key=lambda each: each[0])[1])
            elif not 0 < needed <= idle:
                raise MTierOutOfMemoryError(refusal or "Release tensors, or raise max_host_bytes")
            elif dropped := self._drop_free(needed):
                return self._allocate_or_restore(capacity, dropped)
            elif pending:
                self._wait_for(pending[0][1])
        return buffer

    def _drop_free(self, needed: int) -> list[tuple[int, weakref.ref[_Buffer]]]:
        """Drops that many bytes of the largest free buffers, or none if too few are free."""
        dropped = []
        with self._lock:
            is_enough = needed <= sum(map(len, self._free))
            while is_enough and needed > 0:
                capacity = len(self._free[-1])
                dropped.append((capacity, weakref.ref(self._free.pop())))
                needed -= capacity
                self._total -= capacity
        return dropped

    def _allocate_or_restore(
        self, capacity: int, dropped: list[tuple[int, weakref.ref[_Buffer]]]
    ) -> _Buffer:
        try:
            return self._allocate(capacity)
        except MTierError:
            # This fails only if another process has taken the room in between.
            with contextlib.suppress(MTierError):
                for own, reference in dropped:
                    buffer = reference() or self._new_buffer(own)  # a released tensor may keep it
                    with self._lock:
                        self._total += own
                        bisect.insort(self._free, buffer, key=len)
            raise

    def _allocate(self, capacity: int) -> _Buffer:
        buffer = self._new_buffer(capacity)
        with self._lock:
            self._total += capacity
        return buffer

    def _new_buffer(self, capacity: int) -> _Buffer:
        device = _cuda.likeliest_gpu().index if _cuda.usable() else HOST
        block = _client.current().allocate(self._bank, capacity, device, ADDRESSABLE)
        try:
            if block.device != HOST:
                raise MTierOutOfMemoryError(
                    f"the room was found in bank {block.bank_id}, a gpu bank. Give the pool a host "
                    "bank with room"
                )
            block.view(device)  # which pins it, for a GPU
            return _views.host_array(block)
        finally:
            del block  # or a traceback would hold its room


_pools: WeakSet[PinnedMemoryPool] = WeakSet()


def _before_fork() -> None:
    for pool in _pools:
        for loan in pool._lent.copy().values():
            loan.lent_at_fork = True


def _in_forked_child() -> None:
    for pool in _pools:
        pool._start_afresh()


os.register_at_fork(before=_before_fork, after_in_child=_in_forked_child)
