"""A storage that autograd has saved, and its way to a bank."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import torch

from mtier import _layout
from mtier._dtypes import StoredDtype, scaled_fp8
from mtier.bank_info import BankRef, banks, describe_bank, memory_available
from mtier.errors import MTierError, MTierPermissionError
from mtier.training import _memory, _storage
from mtier.training._fence import DeviceFence
from mtier.training._storage import Storage, WeakStorage
from mtier.training._transfers import REFUSALS, BankedStorage, WriteQueue
from mtier.training.stats import TransferStats, WarnOnce, stalling

# The part of a bank that tensors of unequal sizes can fill.
_USABLE = 0.9
# A GPU is short of memory if it has room for fewer than so many times `in_flight_bytes`.
_AMPLE_WINDOWS = 16


class Settings(NamedTuple):
    bank: BankRef
    dtype: StoredDtype | None
    in_flight_bytes: int
    #: What may stay in memory is `resident_bytes`, plus `resident_part` of all that is saved.
    resident_bytes: int
    resident_part: float


class Activation(BankedStorage):
    """One storage, for all the saved tensors over it. It lives for as long as they do."""

    def __init__(self, index: int, tensor: torch.Tensor, storage: Storage, stats: TransferStats):
        super().__init__(tensor.device, storage.nbytes(), stats)
        self.memory = storage
        #: Its place in the forward pass.
        self.index = index
        self.on_cpu = tensor.is_cpu
        #: Whether it is the result of an operation, and so no weight, buffer or input.
        self.computed = False
        #: How many saved tensors view it, and how many of them this backward pass has used.
        self.savers = self.uses = 0
        #: The write holds the original until it has succeeded, and so for good if it fails.
        self._original = WeakStorage(storage)
        self._fence: DeviceFence | None = None
        #: Whether one of its saved tensors has every byte, so that none is stale padding.
        self._filled = False
        self._dtype = tensor.dtype

    def add_saver(self, tensor: torch.Tensor, *, computed: bool) -> None:
        self.savers += 1
        self.computed |= computed
        self._filled |= tensor.nbytes == self.size and not _layout.overlaps_itself(tensor)
        if tensor.dtype is not self._dtype or self.size % self._dtype.itemsize:
            self._dtype = torch.uint8

    def is_held(self) -> bool:
        """Whether the program has the storage. Then sending would free nothing, and may race."""
        return self.memory is not None and _storage.holders(self.memory) > 0

    def send(
        self, queue: WriteQueue, fence: DeviceFence, settings: Settings, *, hold: bool
    ) -> None:
        """Its memory is freed when the write has succeeded. One that has been resized stays."""
        if self.memory is not None and self.memory.nbytes() == self.size:
            # Stale padding would set the scale of its neighbours.
            dtype = None if settings.dtype is scaled_fp8 and not self._filled else settings.dtype
            source = _storage.flat(self.memory, self._dtype)
            self._fence = fence
            queue.start({self: source}, fence, bank_id=settings.bank, dtype=dtype, hold=hold)
            self.memory = None

    def start_loading(self) -> None:
        """Uses the original instead, if that has not been freed yet."""
        if self.remote is not None and self._fence is not None and not self.is_loaded():
            # Whether values come back narrowed must not depend on timing, unless a read would hang.
            if self.remote.stored_dtype is self.remote.dtype or not self._fence.wait():
                self.memory = self._original.get()
            super().start_loading()

    def get(self) -> Storage:
        try:
            return super().get()
        except MTierError:
            if (original := self._original.get()) is None:
                raise
            return original

    def unload(self) -> None:
        super().unload()
        if self.remote is not None:
            self.memory = None


def _overflow_chain(bank: BankRef) -> dict[int, float]:
    """For the bank and each that it overflows to, the room in it and in those before it."""
    known, rooms, total = banks(), dict[int, float](), 0.0
    following: int | None = describe_bank(bank).id
    while following is not None and following not in rooms:
        rooms[following] = total = total + _USABLE * memory_available(following)
        following = known[following].overflow
    return rooms


class ActivationWriter:
    """Sends the activations of one forward pass, a bounded number of bytes at a time."""

    def __init__(
        self, settings: Settings, stats: TransferStats, warning: WarnOnce, *, overflows: bool
    ) -> None:
        """`overflows` says that the pass is expected to need more than one bank."""
        self._settings = settings
        self._stats = stats
        self._trimmer = _memory.HeapTrimmer(settings.in_flight_bytes)
        self._rooms: dict[int, float] = {}
        self.queue = WriteQueue(stats, warning)
        self.used_banks: set[int] = set()
        if overflows:
            with contextlib.suppress(MTierError):
                self._rooms = _overflow_chain(settings.bank)

    def send(self, activation: Activation, stored_ahead: float) -> None:
        """`stored_ahead` is the bytes that backward will read from banks before this one."""
        size, window, queue = activation.size, self._settings.in_flight_bytes, self.queue
        queue.wait(window - size)
        if size >= queue.refused_size:  # asking the daemon again could take long
            self._stats.refused_bytes += size
            return
        free = _memory.free_bytes(activation.device) + queue.pending_bytes() + size
        is_short = free < _AMPLE_WINDOWS * max(window, size)
        with stalling(self._stats):
            if (fence := DeviceFence.make(activation.device)) is None:
                return
            # When memory is short, PyTorch's allocator gets the original, since it can wait for the
            # copy instead of running out. But if the copy is blocked, backward needs the original.
            hold = not (is_short and fence.wait())
        try:
            self._place(activation, stored_ahead + size, fence, hold=hold)
        except REFUSALS as error:
            queue.note_refusal(error, size)
        if activation.remote is not None:
            self.used_banks.add(activation.remote.bank_id)
            self._trimmer.note_freed(size * activation.on_cpu)
        if is_short:
            queue.wait(_memory.transfer_budget(free))

    def _place(
        self, activation: Activation, reach: float, fence: DeviceFence, *, hold: bool
    ) -> None:
        """Leaves the faster banks for what backward needs sooner, which is mostly saved later."""
        if self._rooms and reach > min(self._rooms.values()):
            fitting = (bank for bank, room in self._rooms.items() if reach <= room)
            slower = self._settings._replace(bank=next(fitting, list(self._rooms)[-1]))
            with contextlib.suppress(MTierPermissionError, *REFUSALS):
                activation.send(self.queue, fence, slower, hold=hold)
                return
            self._rooms = {}
        activation.send(self.queue, fence, self._settings, hold=hold)
