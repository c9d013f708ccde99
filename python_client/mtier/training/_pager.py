"""Storages that live in a bank, and are in memory only while something uses them."""

from __future__ import annotations

import collections
import contextlib
import threading
import weakref
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from mtier import _cuda, _torch
from mtier.bank_info import BankRef
from mtier.remote import RemoteTensor
from mtier.tensors import offload_many
from mtier.training import _allocator, _mapping, _stash, _storage
from mtier.training._buckets import in_buckets
from mtier.training._fence import DeviceFence
from mtier.training._storage import Storage
from mtier.training.stats import NO_ROOM, Complaint, TransferStats, stalling

# In seconds, for other streams.
_PATIENCE = 2


class Cast(NamedTuple):
    source: PagedStorage
    source_dtype: torch.dtype
    dtype: torch.dtype


class PagedStorage(_stash.Stash):
    """Its bytes are those of `memory` if it has any, else of `cast`, else of `remote`."""

    def __init__(self, pager: Pager, device: torch.device, size: int) -> None:
        super().__init__(device, pager.stats)
        self.pager = pager
        self.size = size
        #: It may have been written. `remote` is None once that is certain.
        self.memory: Storage | None = None
        #: A tensor over `memory`, by which another pager sees that it must not move that.
        self.claim: torch.Tensor | None = None
        #: Whether `memory` is only a source of bytes, so that its holders do not keep it here.
        self.borrowed = False
        #: Whether it has been offered to the bank since its last use, which is not done twice.
        self.offered = False
        #: Whether `memory` began as a mapping of the bank or of a file.
        self.mapped = False
        self.cast: Cast | None = None
        self.casts: weakref.WeakSet[PagedStorage] = weakref.WeakSet()
        self._pin: weakref.ref[Storage] | None = None

    def get(self) -> Storage:
        if self.memory is not None:
            return self.memory
        if self.cast is not None:
            source, source_dtype, dtype = self.cast
            return _storage.flat(source.get(), source_dtype).to(dtype).untyped_storage()
        return super().get()

    def is_loaded(self) -> bool:
        return self.memory is not None or super().is_loaded()

    def pin(self) -> Storage:
        """A view of `memory` that holds it. It is one object, since savers tell ties by that."""
        pin = None if self._pin is None else self._pin()
        if pin is None or (pin.data_ptr(), pin.nbytes()) != (self.get().data_ptr(), self.size):
            self._pin = weakref.ref(pin := self.get()[:])
        return pin

    def is_held(self) -> bool:
        """Whether an ordinary tensor, native code or another process may read or write it."""
        if (memory := self.memory) is None or self.borrowed:
            return False
        others = _storage.is_fixed(memory) or _storage.is_shared(memory)
        return others or _storage.holders(memory) > (self.claim is not None)

    def is_mapped(self) -> bool:
        """Whether it is a mapping that no operation has written, and so costs no memory."""
        return self.mapped and self.memory is not None and self.remote is not None

    def is_viewed(self) -> bool:
        """Whether an ordinary tensor views `memory`."""
        own = (self._pin is not None and self._pin() is not None) + (self.claim is not None)
        return self.memory is not None and _storage.holders(self.memory) > own

    def can_leave(self) -> bool:
        return self.memory is not None and self.size > 0 and not (self.offered or self.is_held())

    def is_stored(self) -> bool:
        """Whether the bank has the bytes of `memory`. On a GPU, storing them costs no more."""
        if self.remote is None or self.memory is None or self.memory.device != _cuda.CPU:
            return False
        return _mapping.equals(self.remote, self.memory)


class _Flight(NamedTuple):
    writes: dict[PagedStorage, RemoteTensor]
    fence: DeviceFence | None


class Pager:
    """Keeps the storages that were used last in memory, and lets go of one only once it is stored.

    Thread-safe. What a bank refuses stays in memory, with a warning.
    """

    def __init__(self, bank: BankRef, subject: str) -> None:
        self.bank = bank
        self.stats = TransferStats()
        self.complaint = Complaint(subject)
        #: The bytes that stay in memory between uses, and that one `foreach` call takes at a time.
        self.window = 0
        #: Whether the results of operations are paged too.
        self.pages_results = False
        self.lock = threading.RLock()
        #: Those that have memory, by its identity, in the order of their last use.
        self._resident: weakref.WeakValueDictionary[int, PagedStorage] = (
            weakref.WeakValueDictionary()
        )
        self._flying: collections.deque[_Flight] = collections.deque()

    def add(self, remote: RemoteTensor, device: torch.device) -> PagedStorage:
        """`remote` has no gaps."""
        paged = PagedStorage(self, device, remote.size)
        paged.remote = remote
        return paged

    def adopt(self, memory: Storage) -> PagedStorage:
        """It leaves once no ordinary tensor views it."""
        with self.lock:
            paged = self._resident.get(_torch.storage_key(memory)) or PagedStorage(
                self, memory.device, 0
            )
            self.keep(paged, memory)
            return paged

    def borrow(self, memory: Storage, device: torch.device) -> PagedStorage:
        """For a copy of `memory` on `device`, which is made as it leaves."""
        paged = PagedStorage(self, device, 0)
        self.keep(paged, memory[:])  # with an identity of its own
        paged.borrowed = True
        return paged

    def keep(self, paged: PagedStorage, memory: Storage) -> None:
        """From now on `memory` has its bytes, and may be written at any time."""
        with self.lock:
            for cast in list(paged.casts):
                self.keep(cast, cast.get())
            if paged.cast is not None:
                paged.cast.source.casts.discard(paged)
            if memory is not paged.memory:
                paged.borrowed, paged.mapped, paged.claim = False, False, None
            # In this order, so that a Ctrl-C leaves it with its bytes.
            before, paged.memory, paged.size = paged.memory, memory, memory.nbytes()
            paged.cast, paged.offered, paged.claim = None, False, _storage.flat(memory)
            paged.drop()
            if before is not None:
                self._resident.pop(_torch.storage_key(before), None)
            self._resident[_torch.storage_key(memory)] = paged

    def use(self, used: Sequence[PagedStorage]) -> list[Storage]:
        """For one operation. Any may be written, as an optimizer's own kernels do unannounced."""
        with self.lock:
            self.trim(self.window, used)
            return self.own(used)

    def own(self, owned: Sequence[PagedStorage]) -> list[Storage]:
        """For writing. This frees their room in the bank."""
        with self.lock:
            self._settle(owned)
            _stash.start_loading(owned)
            for paged in owned:
                self.keep(paged, paged.get())
                paged.remote, paged.borrowed = None, False
            return [paged.get() for paged in owned]

    def expose(self, paged: PagedStorage, *, to_save: bool) -> Storage:
        """For the program itself, which may or may not write it.

        A checkpoint holds every tensor at once, so one `to_save` maps the bank or a file.
        """
        with self.lock:
            self._land_if_flying([paged])
            if to_save and not paged.is_mapped() and paged.can_leave():
                self._send([paged])
                self._land()
            if to_save and paged.memory is None and paged.remote and paged.size:
                self.keep(paged, _mapping.of(paged.remote, paged.device))
                paged.mapped, paged.borrowed = True, paged.device != _cuda.CPU
            elif not to_save or paged.memory is None:
                self._settle([paged])
                self.keep(paged, paged.get())
            return paged.get()

    def note_fixed(self) -> None:
        self.complaint.make("the program has taken a tensor's address, and may use it at any time")

    def after_write(self) -> None:
        """Called after an operation that wrote one of its storages."""

    def start_loading(self, due: Sequence[PagedStorage], coming: Sequence[PagedStorage]) -> None:
        """Those that are coming too, unless that would leave too little room for the work."""
        with self.lock:
            _stash.start_loading(due)
            sizes: collections.Counter[torch.device] = collections.Counter()
            for paged in coming:
                sizes[paged.device] += paged.size
            if all(size <= _allocator.allowance(_allocator.room(on)) for on, size in sizes.items()):
                _stash.start_loading(coming)

    def trim(self, most_bytes: int = 0, keeping: Container[PagedStorage] = ()) -> None:
        """Starts to send those that were used longest ago, until no more than so much could go.

        It then waits for the sends before this one, so that the link is not idle in between.
        """
        with self.lock:
            idle = [paged for paged in self._idle() if paged not in keeping]
            excess, leaving = sum(paged.size for paged in idle) - most_bytes, []
            for paged in idle:
                if excess <= 0:
                    break
                excess -= paged.size
                leaving.append(paged)
            self._send(leaving)

    def flush(self) -> None:
        """All that can leave memory has left it on return."""
        with self.lock:
            for bucket in in_buckets(((p, p.size) for p in self._idle()), self.window):
                self._send(bucket)
            self._land()

    def start_round(self) -> None:
        """What a bank refused is offered again."""
        with self.lock:
            self._land()
            self.complaint.start_round()
            for paged in self._resident.values():
                paged.offered = False

    @contextlib.contextmanager
    def paging_results(self) -> Iterator[None]:
        before, self.pages_results = self.pages_results, True
        try:
            yield
        finally:
            self.pages_results = before

    def _idle(self) -> list[PagedStorage]:
        return [paged for paged in self._resident.values() if paged.can_leave()]

    def _forget(self, paged: PagedStorage) -> None:
        if paged.memory is not None:
            memory, paged.claim, paged.memory = paged.memory, None, None
            self._resident.pop(_torch.storage_key(memory), None)

    def _settle(self, used: Iterable[PagedStorage]) -> None:
        """Afterwards none is being sent, and any memory that they have is on their devices."""
        self._land_if_flying(used)
        for paged in used:
            if paged.memory is not None and paged.memory.device != paged.device:
                if paged.is_stored():
                    self._forget(paged)
                else:
                    self.keep(paged, _storage.flat(paged.memory).to(paged.device).untyped_storage())

    def _land_if_flying(self, used: Iterable[PagedStorage]) -> None:
        if any(paged in flight.writes for flight in self._flying for paged in used):
            self._land()

    def _send(self, leaving: list[PagedStorage]) -> None:
        earlier = len(self._flying)
        by_device = collections.defaultdict(list)
        for paged in leaving:
            if paged.is_stored():
                self._forget(paged)
            else:
                paged.remote = None
                by_device[paged.get().device].append(paged)
        for device, there in by_device.items():
            self._start_flight(there, device)
        self._land(earlier if leaving else 0)

    def _start_flight(self, leaving: list[PagedStorage], device: torch.device) -> None:
        fence = stream = None
        for paged in leaving:
            paged.offered = True
        if device.type == "cuda":  # any stream may have written them
            if (fence := DeviceFence.make(device, _PATIENCE)) is None:
                return
            stream = fence.stream
        try:
            flats = (_storage.flat(paged.get()) for paged in leaving)
            remotes = offload_many(flats, self.bank, True, stream, hold=True)
        except NO_ROOM as error:
            self.stats.refused_bytes += sum(paged.size for paged in leaving)
            self.complaint.make(error)
            return
        self._flying.append(_Flight(dict(zip(leaving, remotes)), fence))
        self.stats.offloaded_bytes += sum(remote.size for remote in remotes)

    def _land(self, flights: int | None = None) -> None:
        """Waits for the oldest, or for all."""
        failure = None
        for _ in range(len(self._flying) if flights is None else flights):
            writes, fence = self._flying[0]
            with stalling(self.stats):
                if fence is not None and not fence.wait():
                    writes.clear()  # a stream is held up, so they stay
                for paged, remote in list(writes.items()):
                    try:
                        remote.wait()
                        paged.remote, paged.size = remote, remote.size
                        self._forget(paged)
                    except NO_ROOM as error:
                        failure = type(error)(str(error))  # without the frames that it holds
                        self.stats.refused_bytes += remote.size
                    del writes[paged]
            self._flying.popleft()
        if failure is not None:
            self.complaint.make(failure)
