"""Chooses which activations leave in a forward pass, and when backward loads them.

Both go by the order of the last backward pass. A wrong guess costs only speed.
"""

from __future__ import annotations

import collections
import heapq
import math
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from mtier import _torch
from mtier._weak import WeakValues
from mtier.training import _backward
from mtier.training._activation import Activation, ActivationWriter, Settings
from mtier.training._fence import DeferredFrees
from mtier.training._memory import HeapTrimmer
from mtier.training._storage import Storage
from mtier.training._transfers import first_bytes, load
from mtier.training.stats import TransferStats, WarnOnce

# An activation that the program holds is checked ever less often, down to once in so many saves.
_LONGEST_PAUSE = 8
# Bounds the work for each use, however small the activations or wrong the guess.
_MOST_AHEAD = 512
# The step of backward that uses an activation is assumed to allocate so many times its size.
_TEMPORARIES = 3

_ByNumber = WeakValues[int, Activation]


class Profile(NamedTuple):
    """How a backward pass went."""

    #: For the index of each activation, in the order of use, the bytes that were used before it.
    used_before: dict[int, int]
    saved_count: int
    saved_bytes: int
    overflowed: bool


class History:
    """What one `offload_activations` line of the program remembers between steps."""

    def __init__(self) -> None:
        self.profile = Profile({}, 0, 0, overflowed=False)
        self.warning = WarnOnce("some activations stay resident")


class ForwardPass:
    """The activations of one forward pass. It holds them weakly, so they end with their graph.

    It is thread-safe, since backward has a thread for each GPU.
    """

    def __init__(self, settings: Settings, history: History, stats: TransferStats) -> None:
        self._settings = settings
        self._history = history
        self._profile = last = history.profile
        self._stats = stats
        history.warning.start_step()
        self._writer = ActivationWriter(settings, stats, history.warning, overflows=last.overflowed)
        self._lock = threading.RLock()
        self._live = _ByNumber()
        #: By storage key. An unsent activation holds its storage, so its key is not reused.
        self._by_storage = _ByNumber()
        self._count = self._saves = 0
        #: The total size of `_counted` activations, some of which may have gone.
        self._bytes = self._counted = 0
        #: For each later save, the held activations to check then: their index and last pause.
        self._held: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
        #: A heap of those that could be sent, needed last on top: negated `_need`, index, size.
        self._resident: list[tuple[float, int, int]] = []
        self._resident_bytes = 0
        self._backward: _BackwardPass | None = None
        self._frees = DeferredFrees()
        self._ended = False

    def is_open(self) -> bool:
        """Whether the forward pass may still be going on."""
        return not self._ended and (self._count == 0 or len(self._live) > 0)

    def save(self, tensor: torch.Tensor, storage: Storage, *, computed: bool) -> Activation:
        """Also sends earlier activations that the program has let go of since."""
        with self._lock:
            key = _torch.storage_key(storage)
            activation = self._by_storage.get(key)
            self._saves += 1
            if activation is None or activation.remote or activation.size != storage.nbytes():
                activation = Activation(self._count, tensor, storage, self._stats)
                self._by_storage[key] = self._live[activation.index] = activation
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
                    self._keep_or_send(other, max(self._bytes, self._profile.saved_bytes))
            return activation

    def end_block(self) -> None:
        """No later save may come to check the held activations, so results on the CPU go now.

        On a GPU they stay, since any stream may yet read one that the program then drops.
        """
        with self._lock:
            if self._ended:
                return
            held, self._held = self._held, collections.defaultdict(list)
            sent_held = False
            for index, _ in sorted(entry for due in held.values() for entry in due):
                if (activation := self._live.get(index)) is None:
                    continue
                still_held = activation.is_held()
                if (activation.computed and activation.on_cpu) or not still_held:
                    self._keep_or_send(activation, self._bytes)
                    sent_held |= still_held
                else:
                    self._held[self._saves + 1].append((index, _LONGEST_PAUSE))
            self._send_excess(self._budget(self._bytes))
            if sent_held:  # resizing it during the copy would crash the program
                self._writer.queue.wait()

    def use(self, activation: Activation) -> Storage:
        with self._lock:
            self._ended = True
            if (task := _torch.backward_id()) < 0:  # the program is looking at the graph
                storage = activation.get()
                activation.unload()
                return storage
            if self._backward is None or self._backward.task != task:
                self._backward = self._begin_backward(task)
            self._frees.release()
            storage = self._backward.use(activation)
            if activation.remote and not activation.on_cpu and _torch.in_custom_backward():
                self._frees.add(storage)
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
        """The lower, the sooner backward needs it. With no profile, the last saved comes first."""
        profile = self._profile
        return profile.used_before.get(index, math.inf) if index < profile.saved_count else -index

    def _keep_or_send(self, activation: Activation, saved_bytes: int) -> None:
        need, budget = self._need(activation.index), self._budget(saved_bytes)
        if activation.size > budget or (need >= budget and budget < saved_bytes):
            self._writer.send(activation, need - budget)
            return
        heapq.heappush(self._resident, (-need, activation.index, activation.size))
        self._resident_bytes += activation.size
        self._send_excess(budget)

    def _send_excess(self, budget: float) -> None:
        while self._resident_bytes > budget:
            negated_need, index, size = heapq.heappop(self._resident)
            self._resident_bytes -= size
            if (activation := self._live.get(index)) is not None:
                self._writer.send(activation, -negated_need - budget)

    def _begin_backward(self, task: int) -> _BackwardPass:
        fits = self._profile.saved_count == self._count
        order = list(self._profile.used_before) if fits else sorted(self._live.keys(), reverse=True)
        if self._backward is not None:  # it raised, or this one is nested in it
            self._backward.end()
        _backward.at_end(self._end_backward)
        return _BackwardPass(task, order, self._live, self._settings.in_flight_bytes)

    def _end_backward(self) -> None:
        with self._lock:
            if (done := self._backward) is not None:
                self._backward = None
                done.end()
                self._frees.release(held_too=True)
                overflowed = len(self._writer.used_banks) > 1
                profile = Profile(done.used_before, self._count, self._bytes, overflowed)
                self._history.profile = profile


class _BackwardPass:
    """Loads a window of bytes ahead of the latest use."""

    def __init__(self, task: int, order: list[int], live: _ByNumber, window: int) -> None:
        self.task = task
        self.used_before: dict[int, int] = {}
        self._order = order
        self._places = {index: place for place, index in enumerate(order)}
        self._live = live
        self._window = window
        self._used_bytes = 0
        self._trimmer = HeapTrimmer(window)
        #: The indexes that are expected next, and those that were loaded and then skipped.
        self._expected: list[int] = []
        self._skipped: list[int] = []

    def use(self, activation: Activation) -> Storage:
        if activation.index not in self.used_before:
            self.used_before[activation.index] = self._used_bytes
            self._used_bytes += activation.size
            self._trimmer.note_freed(activation.size * activation.on_cpu)
            self._move_window(self._places.get(activation.index, len(self._order)))
        coming = list(self._unused(self._expected + self._skipped))
        [storage] = load([activation], coming, {activation.device: _TEMPORARIES * activation.size})
        activation.uses += 1
        if activation.uses >= activation.savers:
            activation.unload()
        return storage

    def end(self) -> None:
        """A graph that is retained keeps nothing that was loaded."""
        for activation in self._live.values():
            activation.uses = 0
            activation.unload()

    def _unused(self, indexes: Iterable[int]) -> Iterator[Activation]:
        return filter(None, (self._live.get(i) for i in indexes if i not in self.used_before))

    def _move_window(self, place: int) -> None:
        before = [*reversed(self._expected), *self._skipped]
        following = self._unused(self._order[place + 1 : place + _MOST_AHEAD])
        self._expected = [each.index for each in first_bytes(following, self._window)]
        # One that was skipped is mostly used a moment later, so a window of those stays loaded.
        expected = set(self._expected)
        others = self._unused(index for index in before if index not in expected)
        skipped = [each for each in others if each.remote and each.is_loaded()]
        self._skipped = [each.index for each in first_bytes(skipped, self._window)]
        for each in skipped[len(self._skipped) :]:
            each.unload()
