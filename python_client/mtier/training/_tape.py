"""The activations of one forward pass: which leave, and when they come back.

It refers to them weakly, and they to it, so it ends with its graph. What it expects of backward
decides only the speed.
"""

from __future__ import annotations

import collections
import contextlib
import heapq
import math
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from mtier import _torch
from mtier.errors import MTierError
from mtier.training import _allocator
from mtier.training._outbox import Outbox, Settings
from mtier.training._pages import Trimmer
from mtier.training._readers import UnseenReaders
from mtier.training._saved import Activation
from mtier.training._storage import Storage
from mtier.training.stats import Complaint, TransferStats

# One that the program still holds is looked at ever less often, down to once in this many saves.
_LONGEST_PAUSE = 8
# Bounds the work for each use, however small the activations or wrong the guess.
_MOST_AHEAD = 512
# What the step of backward that uses an activation is taken to allocate, in its sizes.
_TEMPORARIES = 3


class Plan(NamedTuple):
    """How a backward pass went."""

    #: By index, in the order of use: the bytes used before it.
    ahead: dict[int, int]
    saved_count: int
    saved_bytes: int
    overflowed: bool


class History:
    """What one place in the program has learnt."""

    def __init__(self) -> None:
        self.plan = Plan({}, 0, 0, overflowed=False)
        self.complaint = Complaint("some activations stay resident")


class Tape:
    """Thread-safe: each GPU's backward pass has a thread of its own."""

    def __init__(self, settings: Settings, history: History, stats: TransferStats) -> None:
        self._settings = settings
        self._history = history
        self._plan = plan = history.plan
        self._stats = stats
        history.complaint.start_round()
        self._outbox = Outbox(settings, stats, history.complaint, overflows=plan.overflowed)
        self._lock = threading.RLock()
        self._live: weakref.WeakValueDictionary[int, Activation] = weakref.WeakValueDictionary()
        self._count = self._saves = 0
        #: Of so many activations, some of which may have gone.
        self._bytes = self._counted = 0
        #: By storage. They hold theirs, so no other can take its address.
        self._unsent: weakref.WeakValueDictionary[object, Activation] = (
            weakref.WeakValueDictionary()
        )
        #: Those that the program holds, by the save at which to look again: index, and last pause.
        self._held: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
        #: Those that could be sent, needed last first: negated `_need`, index, size.
        self._resident: list[tuple[float, int, int]] = []
        self._resident_bytes = 0
        self._backward: _Backward | None = None
        self._readers = UnseenReaders()
        self._unwound = False

    def is_open(self) -> bool:
        """Whether the forward pass may still be going on."""
        return not self._unwound and (self._count == 0 or len(self._live) > 0)

    def add(self, tensor: torch.Tensor, storage: Storage, *, computed: bool) -> Activation:
        with self._lock:
            key = _torch.storage_key(storage), storage.nbytes()
            activation = self._unsent.get(key)
            self._saves += 1
            if activation is None or activation.remote is not None:
                activation = Activation(self._count, tensor, storage, self._stats)
                self._unsent[key] = self._live[activation.index] = activation
                self._held[self._saves + 1].append((activation.index, 1))
                self._count += 1
                self._note_size(activation.size)
            activation.add_saver(tensor, computed=computed)
            for index, pause in self._held.pop(self._saves, ()):
                if (other := self._live.get(index)) is None:
                    continue
                if other.is_held():
                    self._held[self._saves + pause].append((index, min(2 * pause, _LONGEST_PAUSE)))
                else:
                    self._admit(other, max(self._bytes, self._plan.saved_bytes))
            return activation

    def end_forward(self) -> None:
        """No later save will look at those still held, so results among them go now.

        Not from a GPU, where any stream may yet read one that the program then drops.
        """
        with self._lock:
            if self._unwound:
                return
            held, self._held = self._held, collections.defaultdict(list)
            exposed = False
            for index, _ in sorted(entry for due in held.values() for entry in due):
                if (activation := self._live.get(index)) is None:
                    continue
                still_held = activation.is_held()
                if (activation.computed and activation.on_cpu) or not still_held:
                    self._admit(activation, self._bytes)
                    exposed |= still_held
                else:
                    self._held[self._saves + 1].append((index, _LONGEST_PAUSE))
            self._evict(self._budget(self._bytes))
            if exposed:  # resizing it under the copy would crash the program
                self._outbox.flush()

    def use(self, activation: Activation) -> Storage:
        with self._lock:
            self._unwound = True
            task = _torch.backward_id()
            if task < 0:  # the program is looking at the graph
                storage = activation.get()
                activation.drop()
                return storage
            if self._backward is None or self._backward.task != task:
                self._begin_backward(task)
            assert self._backward is not None
            self._readers.release()
            storage = self._backward.use(activation)
            if activation.remote is not None and not activation.on_cpu:
                self._readers.note(storage)
            return storage

    def _note_size(self, size: int) -> None:
        self._bytes += size
        self._counted += 1
        if self._counted > 2 * len(self._live):  # forward passes are being discarded
            self._bytes = sum(activation.size for activation in self._live.values())
            self._counted = len(self._live)

    def _budget(self, saved_bytes: int) -> float:
        return self._settings.resident_bytes + self._settings.resident_part * saved_bytes

    def _need(self, index: int) -> float:
        """The lower, the sooner it is needed. With nothing learnt, the last saved is the first."""
        return self._plan.ahead.get(index, math.inf) if index < self._plan.saved_count else -index

    def _admit(self, activation: Activation, saved_bytes: int) -> None:
        need, budget = self._need(activation.index), self._budget(saved_bytes)
        if activation.size > budget or (need >= budget and budget < saved_bytes):
            self._outbox.send(activation, need - budget)
            return
        heapq.heappush(self._resident, (-need, activation.index, activation.size))
        self._resident_bytes += activation.size
        self._evict(budget)

    def _evict(self, budget: float) -> None:
        while self._resident_bytes > budget:
            negated_need, index, size = heapq.heappop(self._resident)
            self._resident_bytes -= size
            if (activation := self._live.get(index)) is not None:
                self._outbox.send(activation, -negated_need - budget)

    def _begin_backward(self, task: int) -> None:
        fits = self._plan.saved_count == self._count
        order = list(self._plan.ahead) if fits else sorted(self._live, reverse=True)
        if self._backward is not None:  # it raised, or this is nested in it
            self._backward.end()
        self._backward = _Backward(task, order, self._live, self._settings.in_flight_bytes)
        _torch.after_backward(self._end_backward)

    def _end_backward(self) -> None:
        with self._lock:
            if (backward := self._backward) is not None:
                self._backward = None
                backward.end()
                self._readers.release(held_too=True)
                overflowed = len(self._outbox.bank_ids) > 1
                self._history.plan = Plan(backward.ahead, self._count, self._bytes, overflowed)


class _Backward:
    """One backward pass over a tape. It loads a window of bytes ahead of the latest use."""

    def __init__(
        self,
        task: int,
        order: list[int],
        live: weakref.WeakValueDictionary[int, Activation],
        window: int,
    ) -> None:
        self.task = task
        #: As in Plan.
        self.ahead: dict[int, int] = {}
        self._order = order
        self._places = {index: place for place, index in enumerate(order)}
        self._live = live
        self._window = window
        self._used_bytes = 0
        self._trimmer = Trimmer(window)
        #: Asked for and not yet used, the oldest first: sizes by index.
        self._coming: dict[int, int] = {}

    def use(self, activation: Activation) -> Storage:
        if activation.index not in self.ahead:
            self.ahead[activation.index] = self._used_bytes
            self._used_bytes += activation.size
            self._trimmer.note(activation.size * activation.on_cpu)
            self._coming.pop(activation.index, None)
            # If there is no memory to spare, or a read fails, the use itself will say so.
            with contextlib.suppress(MTierError, torch.cuda.OutOfMemoryError):
                activation.start_loading()
                self._look_ahead(activation)
        try:
            storage = activation.get()
        except torch.cuda.OutOfMemoryError:
            self._make_room(activation.device, list(self._coming), -1)
            storage = activation.get()
        activation.uses += 1
        if activation.uses >= activation.savers:
            activation.drop()
        return storage

    def end(self) -> None:
        """A graph that is retained keeps nothing that was loaded."""
        for activation in list(self._live.values()):
            activation.uses = 0
            activation.drop()

    def _look_ahead(self, used: Activation) -> None:
        place = self._places.get(used.index)
        wanted: dict[int, Activation] = {}
        room = self._window
        for index in () if place is None else self._order[place + 1 : place + _MOST_AHEAD]:
            if room <= 0:
                break
            if index not in self.ahead and (activation := self._live.get(index)) is not None:
                wanted[index] = activation
                room -= activation.size
        # One that was passed over is mostly used a moment later, so a window of them may wait.
        passed = [index for index in self._coming if index not in wanted]
        excess = sum(self._coming[index] for index in passed[:-1]) - self._window
        for index in passed:
            if excess <= 0:
                break
            excess -= self._coming.pop(index)
            if (activation := self._live.get(index)) is not None:
                activation.drop()
        gpus = {each.device for each in wanted.values() if each.remote and not each.on_cpu}
        if self._coming and not used.on_cpu:
            gpus.add(used.device)
        spare: dict[torch.device, float] = collections.defaultdict(lambda: math.inf)
        for gpu in gpus:
            temporaries = _TEMPORARIES * used.size if gpu == used.device else 0
            free = _allocator.room(gpu) + self._loaded_bytes(gpu) - temporaries
            order = [*passed, *reversed(wanted)]
            spare[gpu] = self._make_room(gpu, order, _allocator.allowance(free))
        for index, activation in wanted.items():
            if index not in self._coming:
                spare[activation.device] -= activation.size if activation.remote else 0
                if spare[activation.device] < 0:
                    break
                activation.start_loading()
                self._coming[index] = activation.size

    def _loaded(self, device: torch.device, indexes: Iterable[int]) -> Iterator[Activation]:
        """Those of `indexes` that have been loaded ahead there."""
        coming = filter(None, (self._live.get(i) for i in indexes if i in self._coming))
        return (each for each in coming if each.device == device and each.is_loaded())

    def _loaded_bytes(self, device: torch.device) -> int:
        return sum(activation.size for activation in self._loaded(device, self._coming))

    def _make_room(self, device: torch.device, indexes: list[int], allowed: float) -> float:
        """Evicts those in turn while more is loaded ahead than is allowed. Returns what is left."""
        spare = allowed - self._loaded_bytes(device)
        for activation in self._loaded(device, indexes):
            if spare >= 0:
                break
            activation.evict()
            spare += self._coming.pop(activation.index)
        return spare
