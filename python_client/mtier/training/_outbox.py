"""Sends one forward pass's activations: a bounded number of bytes at a time, each to its bank."""

from __future__ import annotations

import collections
import contextlib
import math
import weakref
from typing import NamedTuple

from mtier._dtypes import StoredDtype
from mtier.bank_info import BankRef, banks, describe_bank, memory_available
from mtier.errors import MTierError, MTierOutOfMemoryError, MTierPermissionError
from mtier.remote import RemoteTensor
from mtier.training import _allocator
from mtier.training._fence import DeviceFence
from mtier.training._pages import Trimmer
from mtier.training._saved import Activation
from mtier.training.stats import NO_ROOM, Complaint, TransferStats, stalling

# What unequal tensors can fill of a bank.
_USABLE = 0.9
# A GPU with room for fewer windows of bytes in flight may need those bytes at any moment.
_AMPLE_WINDOWS = 16


class Settings(NamedTuple):
    bank: BankRef
    dtype: StoredDtype | None
    in_flight_bytes: int
    #: What may stay is the first, and that part of all that is saved.
    resident_bytes: int
    resident_part: float


class _Flight(NamedTuple):
    #: Weak, so that its room in the bank is freed with the graph.
    activation: weakref.ref[Activation]
    size: int
    fence: DeviceFence | None


def _rooms(bank: BankRef) -> list[tuple[int, float]]:
    """The bank and each that it overflows to, with the room in it and those before it."""
    known = banks()
    rooms: list[tuple[int, float]] = []
    following: int | None = describe_bank(bank).id
    while following is not None and len(rooms) < len(known):
        before = rooms[-1][1] if rooms else 0
        rooms.append((following, before + _USABLE * memory_available(following)))
        following = known[following].overflow
    return rooms


class Outbox:
    def __init__(
        self, settings: Settings, stats: TransferStats, complaint: Complaint, *, overflows: bool
    ) -> None:
        """If it is expected to overflow, this asks the daemon how much room there is."""
        self._settings = settings
        self._stats = stats
        self._complaint = complaint
        self._flying: collections.deque[_Flight] = collections.deque()
        self._flying_bytes = 0
        self._trimmer = Trimmer(settings.in_flight_bytes)
        # Each refusal is a call to the daemon, which may be a long one.
        self._refused_size = math.inf
        self._rooms: list[tuple[int, float]] = []
        #: Those that took something.
        self.bank_ids: set[int] = set()
        if overflows:
            with contextlib.suppress(MTierError):
                self._rooms = _rooms(settings.bank)

    def send(self, activation: Activation, stored_ahead: float) -> None:
        """`stored_ahead` is the bytes in banks that backward will need before this."""
        size = activation.size
        self._land(self._settings.in_flight_bytes - size)
        if size >= self._refused_size:
            self._stats.refused_bytes += size
            return
        fence, hold, most_flying = None, True, math.inf
        if not activation.on_cpu:
            most_flying = self._limit_if_short(activation)
            with stalling(self._stats):
                if (fence := DeviceFence.make(activation.device)) is None:
                    return
                # Where memory is short, PyTorch's allocator gets the original, so that it can wait
                # for that instead of running out. But if the copy is held up, backward needs it.
                hold = most_flying == math.inf or not fence.wait()
        try:
            remote = self._place(activation, stored_ahead + size, fence, hold=hold)
        except NO_ROOM as error:
            self._note_refusal(error, size)
            return
        if remote is not None:
            self.bank_ids.add(remote.bank_id)
            self._flying.append(_Flight(weakref.ref(activation), size, fence))
            self._flying_bytes += size
            self._trimmer.note(size * activation.on_cpu)
            if most_flying < math.inf:
                self._land(most_flying)

    def flush(self) -> None:
        self._land(-1)

    def _place(
        self, activation: Activation, reach: float, fence: DeviceFence | None, *, hold: bool
    ) -> RemoteTensor | None:
        """The faster banks are left for what is needed sooner, which is mostly made later."""
        bank, dtype = self._settings.bank, self._settings.dtype
        if self._rooms and reach > self._rooms[0][1]:
            slower = next((each for each, room in self._rooms if reach <= room), self._rooms[-1][0])
            with contextlib.suppress(MTierPermissionError, *NO_ROOM):
                return activation.send(slower, dtype, fence, hold=hold)
            self._rooms = []
        return activation.send(bank, dtype, fence, hold=hold)

    def _limit_if_short(self, activation: Activation) -> float:
        """The most bytes that may be in flight where the GPU's memory is short, else infinity."""
        free = _allocator.room(activation.device) + self._flying_bytes + activation.size
        ample = free >= _AMPLE_WINDOWS * max(self._settings.in_flight_bytes, activation.size)
        return math.inf if ample else _allocator.allowance(free)

    def _land(self, most_flying: float) -> None:
        while self._flying:
            reference, size, fence = self._flying[0]
            try:
                if (activation := reference()) and (remote := activation.remote):
                    if self._flying_bytes <= most_flying and not remote.is_ready():
                        return
                    with stalling(self._stats):
                        if fence is not None and not fence.wait():
                            return
                        remote.wait()
            except NO_ROOM as error:
                self._note_refusal(error, size)
            self._flying.popleft()
            self._flying_bytes -= size

    def _note_refusal(self, error: MTierError, size: int) -> None:
        full = isinstance(error, MTierOutOfMemoryError)
        self._refused_size = min(self._refused_size, size if full else 0)
        self._stats.refused_bytes += size
        self._complaint.make(error)
