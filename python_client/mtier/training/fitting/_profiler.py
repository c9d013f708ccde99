"""Measures a step as it runs."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from mtier.training._saved_tensor import SavedTensor
from mtier.training._storage import Storage
from mtier.training.fitting._checksums import Checksums
from mtier.training.fitting._meter import Meter
from mtier.training.fitting._model_state import ModelState
from mtier.training.fitting._profile import Event, OperationProfile, Profile, ValueProfile
from mtier.training.fitting._value import Value, Witness


class _Gauge:
    """Follows the program's memory and time. What mtier does while it is paused is left out.

    That includes reclaiming, so what malloc keeps counts as growth, as it will in a planned step.
    """

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        meter.reclaim()
        self.in_use = self.peak = meter.lap()[0]
        #: The program's growth since the start, its highest since that was cleared, and the sum of
        #: the rises of all laps.
        self.level = self.top = self.risen = 0
        #: The start and end of each stretch of the program's own work.
        self.stretches: list[tuple[Any, Any]] = []
        self._start = meter.now()
        self._is_paused = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """It may be paused already."""
        if was_running := not self._is_paused:
            self.pause()
        yield
        if was_running:
            self.resume()

    def pause(self) -> None:
        self._is_paused = True
        self.stretches.append((self._start, self._meter.now()))
        before, (self.in_use, peak) = self.in_use, self._meter.lap()
        self.peak = max(self.peak, peak)
        self.top = max(self.top, self.level + peak - before)
        self.risen += peak - before
        self.level += self.in_use - before

    def resume(self) -> None:
        self._meter.reclaim()
        self.in_use, peak = self._meter.lap()
        self.peak = max(self.peak, peak)
        self._start, self._is_paused = self._meter.now(), False

    def times(self) -> list[float]:
        """The program's seconds before each stretch, and after the last."""
        return [0, *itertools.accumulate(itertools.starmap(self._meter.seconds, self.stretches))]


class Profiler:
    def __init__(
        self, meter: Meter, state: ModelState, least_bytes: int, values: Callable[[], int]
    ) -> None:
        """`values` gives the bytes of those that only mtier holds."""
        self.gauge = _Gauge(meter)
        self._functions: list[object] = []
        self._checksums = Checksums()
        self._autocasts = False
        self._least_bytes = least_bytes
        self._state = state
        self._state_held, self._limit = 0, state.most
        self._value_bytes = values
        #: Each with the stretch that follows it.
        self._events: list[tuple[Event, int]] = []
        #: Each value's number, by its serial.
        self._numbers: dict[int, int] = {}
        self._values: list[ValueProfile] = []
        self._witnesses: list[list[Witness]] = []
        self._unreleased: dict[int, Value] = {}
        self._operations: dict[int, OperationProfile] = {}
        self._readers: dict[int, list[int]] = collections.defaultdict(list)
        #: For each product: the stretches of its making, and how many times that will be rerun.
        self._makings: dict[int, tuple[int, int, int]] = {}
        self._operation_start = 0, 0
        #: The value of each save, by the save's number, and by the saved tensor while that lives.
        self._saved: dict[int, int] = {}
        self._live: dict[weakref.ref[SavedTensor], int] = {}
        self._ended: list[weakref.ref[SavedTensor]] = []

    def _number(self, value: Value) -> int:
        if value.serial not in self._numbers:
            self._numbers[value.serial] = len(self._values)
            self._values.append(ValueProfile(0))
            self._witnesses.append(value.witnesses)
            self._unreleased[value.serial] = value
        return self._numbers[value.serial]

    def _profile_of(self, value: Value) -> ValueProfile:
        number = self._numbers.get(value.serial)
        return ValueProfile(0) if number is None else self._values[number]

    def begin_event(self) -> None:
        self.end_unused_checksums()
        self.gauge.pause()
        if self._events:  # state that has left meanwhile may have hidden as much growth
            hidden = max(self._state_held - self._state.held(), 0)
            self._events[-1][0].growth = self.gauge.top + hidden

    def end_event(self, key: Any, size: int) -> None:
        gauge = self.gauge
        gauge.resume()
        gauge.level = gauge.top = 0
        while self._ended:
            self._values[self._live.pop(self._ended.pop())].end = len(self._events)
        self._state_held = self._state.held()
        other = gauge.in_use - self._state_held - self._value_bytes()
        saves, uses = map(self._saved.get, (key, ~key)) if type(key) is int else (None, None)
        event = Event(key, size, saves, uses, other, self._state.missing())
        self._events.append((event, len(gauge.stretches)))

    def note_function(self, function: object, *, autocasts: bool) -> None:
        self.end_unused_checksums()
        self._functions.append(function)
        self._autocasts |= autocasts

    def note_bytes(self, value: Value, storage: Storage, *, is_weight: bool = False) -> None:
        """A rerun would rely on them as they are now. The gauge is paused."""
        self._checksums.begin(self._number(value), storage, is_weight=is_weight)

    def end_unused_checksums(self) -> None:
        self._end_checksums(self._checksums.unused())

    def end_checksums(self) -> None:
        self._end_checksums(list(self._checksums.open))

    def _end_checksums(self, numbers: list[int]) -> None:
        if numbers:
            with self.gauge.paused():
                storages = list(map(self._checksums.end, numbers))
            storages.clear()  # only now, since it is the program that frees them

    def note_saved(self, number: int, saved: SavedTensor, value: Value) -> None:
        reference = weakref.ref(saved, self._ended.append)
        self._saved[number] = self._live[reference] = self._number(value)

    def note_operation(self, inputs: Iterable[Value]) -> None:
        """The latest function is about to run, and could be rerun. The gauge has just resumed."""
        operation, numbers = len(self._functions) - 1, list(map(self._number, inputs))
        self._operations[operation] = OperationProfile(numbers, {})
        for number in numbers:
            self._readers[number].append(operation)
        self._operation_start = len(self.gauge.stretches), self.gauge.risen

    def note_product(self, value: Value, slot: int, *, in_place: bool) -> None:
        """The gauge is paused."""
        operation, number = len(self._functions) - 1, self._number(value)
        if operation not in self._operations:  # it has written a saved tensor
            return
        start, risen = self._operation_start
        self._operations[operation].products[slot] = number
        self._values[number].operation = operation
        # A rerun in place first copies its input.
        self._values[number].growth = self.gauge.risen - risen + in_place * value.size
        self._makings[number] = start, len(self.gauge.stretches), 1 + in_place

    def note_kept(self, value: Value) -> None:
        self._profile_of(value).operation = None

    def note_written(self, value: Value) -> None:
        if (number := self._numbers.get(value.serial)) in self._checksums.open:
            self._end_checksums([number])
        if value.is_saved and value.serial in self._numbers:
            self.note_kept(value)
            self.forget_operations(self._readers[self._numbers[value.serial]])

    def forget_operations(self, operations: Iterable[int]) -> None:
        for operation in operations:
            self._operations.pop(operation, None)

    def note_released(self, value: Value) -> None:
        if self._unreleased.pop(value.serial, None):
            own = self._profile_of(value)
            own.size = value.size if value.size >= self._least_bytes else 0
            own.released, own.held = len(self._events), value.memory is not None

    def profile(self) -> Profile:
        """Of the step so far."""
        self._unreleased = {s: each for s, each in self._unreleased.items() if not each.is_saved}
        for number, witnesses in enumerate(self._witnesses):
            if not all(map(Witness.agrees, witnesses)):
                self.forget_operations(self._readers[number])
        for number in self._checksums.changed():
            self._values[number].operation = None
            self.forget_operations(self._readers[number])
        times, values = self.gauge.times(), list(map(dataclasses.replace, self._values))
        ends = [times[stretch] for _, stretch in self._events[1:]] + times[-1:]
        events = [
            dataclasses.replace(event, seconds=end - times[stretch])
            for (event, stretch), end in zip(self._events, ends)
        ]
        for number in self._live.values():
            values[number].end = len(events)
        for number, (start, end, count) in self._makings.items():
            values[number].seconds = count * (times[end] - times[start])
            if values[number].operation not in self._operations:
                values[number].operation = None
        operations, functions = dict(self._operations), list(self._functions)
        autocasts = self._autocasts or not functions
        return Profile(events, values, operations, functions, self._limit, autocasts)
