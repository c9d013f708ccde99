"""Runs one step by its plan, or with caution if it has none or strays from it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from mtier import _torch
from mtier._weak import WeakValues
from mtier.training import _backward, _saved_objects, _storage
from mtier.training._saved_tensor import SavedTensor, base_of, movable_storage, unpack
from mtier.training.fitting import _autocast
from mtier.training.fitting._profile import Event, OperationProfile, Plan, Profile
from mtier.training.fitting._profiler import Profiler
from mtier.training.fitting._recorder import Recorder
from mtier.training.fitting._resident import ResidentValues
from mtier.training.fitting._value import Operation, Value, kernel_settings

# The work on a tensor is taken to need so many times its size, and may need twice that.
_TEMPORARIES = 3


class Caution(NamedTuple):
    """For a step with no plan."""

    #: The memory to keep free: at any cost, and as far as values can leave for it.
    needed: int
    wanted: int
    #: The size of the largest tensor that those figures allow for.
    largest: int = 0


class Step:
    """From a call of the model to the end of backward. Backward's threads take turns in it."""

    def __init__(
        self,
        values: ResidentValues,
        device: torch.device,
        caution: Caution,
        planned: tuple[Profile, Plan] | None,
        profiler: Profiler | None,
        on_end: Callable[[Step], None],
    ) -> None:
        """`on_end` is called after each backward pass, or after a call that saves nothing."""
        self.profiler = values.held.profiler = profiler
        self.has_strayed = self.was_short = self.has_run_backward = False
        self._values = values
        self._device = device
        self._caution = caution
        self._profile = planned[0] if planned else Profile([], [], {})
        self._plan = planned[1] if planned else None
        self._on_end = on_end
        self._lock = values.lock
        self._recorder = Recorder(self, values.held, device)
        self._recorder.warns = self._plan is None
        self._recorder.records = bool(profiler or (self._plan and self._plan.rerun))
        self._events = self._operations = self._saves = self._calls = self._saving_call = 0
        self._is_calling = False
        self._backward = -1
        self._sent = WeakValues[int, Value]()
        #: What the first call has saved. Once that has all gone, no backward pass will come.
        self._first_saves: list[weakref.ref[SavedTensor]] = []
        values.start_step()

    def is_open(self) -> bool:
        """Whether another call of the model would be a part of it."""
        return not self.has_run_backward and any(each() for each in self._first_saves)

    def has_plan(self) -> bool:
        return self._plan is not None

    def close(self) -> None:
        """What is left of its graph may yet be used, but not by the plan."""
        self._plan = self.profiler = self._values.held.profiler = None
        self._first_saves.clear()
        self._values.held.end_step()

    def run(self, call: Callable[[], Any], size: int, guess: Callable[[], int]) -> Any:
        """`size` is that of the model's inputs, and `guess` gives the memory that they may need."""
        self._calls += 1
        try:
            with self._lock:
                self._begin(key := ("call", self._calls), size)
                if self._plan is None and self._calls > 1:
                    wanted = max(self._caution.wanted, guess())
                    self._caution = self._caution._replace(wanted=wanted)
                self._end(key, size)
            result = self._call(call)
            with self._lock:
                self._begin(key := ("return", self._calls))
                self._end(key)
        except BaseException:
            self.close()
            raise
        if not self._first_saves:
            self._on_end(self)
        return result

    def _call(self, call: Callable[[], Any]) -> Any:
        self._recorder.has_old_casts = _autocast.was_cached_before(self._device)
        # Under the program's own hooks, as within a checkpoint, those decide what is saved.
        if not torch.is_grad_enabled() or _torch.has_saved_tensor_hooks():
            return call()
        _saved_objects.wrap_pytorch()
        try:
            self._is_calling = True
            hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, unpack)
            with hooks, self._recorder.recording():
                return call()
        finally:
            self._is_calling = False

    def begin_operation(self, function: object) -> OperationProfile | None:
        number, functions = self._operations, self._profile.functions
        self._operations += 1
        if self.profiler:
            autocasts = torch.is_autocast_enabled(self._device.type)
            self.profiler.note_function(function, autocasts=autocasts)
        if (plan := self._plan) is None:
            return None
        if number >= len(functions) or functions[number] != function:
            self._stray()
            self.expect(0)
            return None
        return self._profile.operations[number] if number in plan.rerun else None

    def expect(self, size: int) -> None:
        with self._lock, _torch.no_torch_functions(), _torch.outside_transforms():
            if self.profiler:
                self.profiler.gauge.pause()
            self._make_room_for(size)
            if self.profiler:
                self.profiler.gauge.resume()

    def place(self, number: int, value: Value, operation: Operation | None = None) -> None:
        if (plan := self._plan) is None:
            return
        if number in plan.sent:
            self._sent[number] = value
        elif operation is not None and number in plan.schedule.dropped:
            value.operation, value.memory = operation, None
            operation.growth = max(operation.growth, self._profile.values[number].growth)

    def _pack(self, tensor: torch.Tensor) -> SavedTensor:
        with self._lock, _torch.no_torch_functions():
            saved, number, slot = SavedTensor(tensor), self._saves, self._recorder.next_slot()
            self._saves += 1
            self._values.held.saved.append((weakref.ref(saved), _torch.next_node_number()))
            base = base_of(tensor)
            size = base.numel() * base.element_size()
            # The first counts whatever its size, so that backward is noticed.
            counts = size >= self._values.least_bytes or not self._first_saves
            if (counts and base.device == self._device) or self._expected(number):
                event = self._begin(number, size)
                self._save(tensor, saved, number, slot, event)
                self._end(number, size)
                saved.before_use = functools.partial(self._use, number, size)
                if self._calls != self._saving_call:
                    self._saving_call = self._calls
                    self._values.state.graphs.add(saved)
                if self._calls == 1:
                    self._first_saves.append(weakref.ref(saved))
            return saved

    def _save(
        self,
        tensor: torch.Tensor,
        saved: SavedTensor,
        number: int,
        slot: int | None,
        event: Event | None,
    ) -> None:
        values, plan = self._values, self._plan
        if slot is None and values.held:  # native code is saving it, and may have written it
            self._recorder.note_writes([saved.tensor])
        if plan and event and not self.profiler and event.saves not in plan.tracked:
            if event.saves is not None:
                values.keep(saved)
        elif storage := movable_storage(tensor):
            value = values.track(saved, storage)
            if self.profiler:
                self.profiler.note_saved(number, saved, value)
            if event and event.saves is not None:
                self.place(event.saves, value)
            if slot is not None:
                self._recorder.note_saved(value, slot)

    def _use(self, number: int, size: int, saved: SavedTensor) -> None:
        if (backward := _torch.backward_id()) < 0:  # the program is looking at the graph
            return
        if _torch.in_transform():  # asked first, since the block would slow every use
            with _torch.outside_transforms():
                self._use(number, size, saved)
            return
        with self._lock, _torch.no_torch_functions():
            if self._backward < 0:
                self._begin_backward(backward)
            self._begin(~number, size)
            _in_use = saved.moved and _storage.flat(saved.moved[2]())
            for _ in range(2) if self._plan is None else ():
                self._values.load_latest(self._caution.wanted)
            self._end(~number, size)

    def _begin_backward(self, backward: int) -> None:
        self._backward = backward
        _backward.at_end(self._end_backward)
        if self.profiler and kernel_settings(self._device) != self._recorder.settings:
            self.profiler.forget_operations(range(self._operations))

    def _end_backward(self) -> None:
        with self._lock, _torch.no_torch_functions():
            self._backward = -1
            self._values.end_backward()
            if self.profiler and not self._is_calling:
                self.profiler.end_checksums()
            self._begin("backward")
            self._end("backward")
            if not self._is_calling:
                self.has_run_backward = True
                self._values.held.end_step()
                self._on_end(self)

    def _expected(self, key: Hashable) -> Event | None:
        events = self._profile.events
        if self._plan is None or self._events >= len(events) or events[self._events].key != key:
            return None
        return events[self._events]

    def _stray(self) -> None:
        self._plan, self.has_strayed, self._recorder.warns = None, True, True

    def _begin(self, key: Hashable, size: int = 0) -> Event | None:
        """Starts the copies that are due at an event, and returns that if it is in the plan."""
        if self.profiler:
            self.profiler.begin_event()
            self._values.held.poll()
        if (plan := self._plan) is None:
            return None
        if (event := self._expected(key)) is None or size > event.size:
            self._stray()
            return None
        at, schedule = self._events, plan.schedule
        self._events += 1
        if at in schedule.sends:
            self._values.send(filter(None, map(self._sent.get, schedule.sends[at])))
        if at in schedule.loads:
            for value in filter(None, map(self._sent.get, schedule.loads[at])):
                self._values.load_ahead(value, 0)
        return event

    def _end(self, key: Hashable, size: int = 0) -> None:
        """Makes room for the work up to the next event."""
        if self._plan is not None:
            self.was_short |= not self._values.make_room(self._plan.reserves[self._events - 1])
        elif key != "backward":
            self._make_room_for(size if type(key) is int else 0)
        if self.profiler:
            self.profiler.end_event(key, size)

    def _make_room_for(self, size: int) -> None:
        needed, wanted, largest = self._caution
        if size > largest:
            needed, wanted = max(needed, _TEMPORARIES * size), max(wanted, 2 * _TEMPORARIES * size)
            self._caution = Caution(needed, wanted, size)
        self._values.make_room(needed, wanted)
