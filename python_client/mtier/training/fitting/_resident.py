"""Keeps a job's values within the budget, whatever was planned."""

from __future__ import annotations

import functools
import math
import operator
import threading
import weakref
from collections.abc import Iterable

import torch

from mtier import _torch
from mtier._weak import WeakValues
from mtier.bank_info import BankRef
from mtier.training import _storage
from mtier.training._fence import DeferredFrees, DeviceFence
from mtier.training._saved_tensor import SavedTensor, movable_storage
from mtier.training._storage import Storage
from mtier.training._transfers import REFUSALS, WriteQueue, first_bytes
from mtier.training.fitting._held import HeldValues
from mtier.training.fitting._meter import Meter
from mtier.training.fitting._model_state import ModelState
from mtier.training.fitting._value import NotRepeatableError, Value
from mtier.training.stats import TransferStats, WarnOnce


class ResidentValues:
    """The values that only mtier holds. It holds them weakly, so they end with their graph."""

    def __init__(self, budget: int, meter: Meter, bank: BankRef, state: ModelState) -> None:
        #: Backward has threads of its own, and may overlap a call of the model.
        self.lock = threading.RLock()
        self.stats = TransferStats()
        self.held = HeldValues(self.stats)
        self.held.on_release = self._add
        #: Smaller tensors are not worth a transfer.
        self.least_bytes = min(max(budget >> 12, 256), 64 << 10)
        #: The most that was lacking in this step, once the writes under way had ended.
        self.shortfall = 0
        self.failed_to_repeat = False
        self._budget = budget
        self._meter = meter
        self._bank = bank
        self.state = state
        self._warning = WarnOnce("some activations stay resident")
        self._writes = WriteQueue(self.stats, self._warning)
        self._frees = DeferredFrees()
        self._values = WeakValues[int, Value]()
        #: Saved tensors that hold their own memory, which is quicker while there is room.
        self._untracked: list[weakref.ref[SavedTensor]] = []
        self._sent: list[weakref.ref[Value]] = []
        #: At least so much is free. The meter is slow, so it is read only when this runs out.
        self._slack = 0

    def start_step(self) -> None:
        self._writes.wait()
        self._writes.refused_size = math.inf
        self._warning.start_step()
        self._untracked = [each for each in self._untracked if each()]
        self._sent = [each for each in self._sent if each()]
        self.held.saved = [each for each in self.held.saved if each[0]()]
        self._slack = self.shortfall = 0

    def end_backward(self) -> None:
        self._frees.release(held_too=True)

    def bytes(self) -> int:
        return sum(value.size for value in self._loaded())

    def keep(self, saved: SavedTensor) -> None:
        self._untracked.append(weakref.ref(saved))

    def track(self, saved: SavedTensor, storage: Storage) -> Value:
        value = self.held.value_of(saved.tensor, storage)
        value.is_saved = True
        if value.operation is None:
            value.memory = storage
        saved.let_go(functools.partial(self._for_backward, value))
        return value

    def send(self, values: Iterable[Value]) -> None:
        """Starts the writes. Their memory stays until `make_room` needs it."""
        fence = None
        for value in values:
            if value.memory is None or value.was_sent or not self.held.has_let_go(value):
                continue
            value.was_sent = True
            if value.size >= self._writes.refused_size:
                self.stats.refused_bytes += value.size
            elif fence := fence or DeviceFence.make(value.device):
                source = {value: _storage.flat(value.memory)}
                try:
                    self._writes.start(source, fence, bank_id=self._bank, hold=True)
                    self._sent.append(weakref.ref(value))
                except REFUSALS as error:
                    self._writes.note_refusal(error, value.size)

    def load_ahead(self, value: Value, reserve: int) -> bool:
        """Returns False if that would leave less than `reserve` free."""
        if value.remote is not None and not value.is_loaded():
            if not self._has_room(value.size + reserve):
                return False
            self._add(value)
            value.start_loading()
        return True

    def load_latest(self, reserve: int) -> None:
        """For a step with no plan, in which backward is taken to need the latest first."""
        while self._sent and ((value := self._sent[-1]()) is None or value.is_loaded()):
            self._sent.pop()
        if self._sent and value is not None and self.load_ahead(value, reserve):
            self._sent.pop()

    def make_room(self, needed: int, wanted: int = 0) -> bool:
        """Returns whether `needed` bytes are free. Only values leave for more, up to `wanted`."""
        size = max(needed, wanted)
        if self._has_room(size):
            return True
        self.shortfall = max(self.shortfall, -self._slack)
        self._track_all()
        # Sending more than is lacking lets the next copies overlap the work.
        while idle := first_bytes(self._idle(), size // 2 - self._slack):
            for value in idle:
                if value.remote is not None:
                    value.evict()
            self.send(idle)
            if self._has_room(size):
                return True
        lack = needed - size - self._slack
        return lack <= 0 or self.state.shed(lack) >= lack

    def _has_room(self, size: int) -> bool:
        """Waits for writes if that helps. `_slack` is then what would be left."""
        self._slack -= size
        while self._slack < 0:
            self._slack = self._room() - size
            if self._slack < 0 and self._meter.reclaim():
                self._slack = self._room() - size
            if self._slack >= 0 or not (pending := self._writes.pending_bytes()):
                break
            self._writes.wait(pending + self._slack)
        return self._slack >= 0

    def _room(self) -> int:
        """Streamed weights and gradients may take the rest of their limit at any time."""
        room, state = self._meter.room(self._budget), self.state
        sizes = state.sizes()
        if state.most < (streamable := sizes.weights + sizes.gradients):
            room -= max(int(min(state.most, streamable - state.missing())) - state.held(), 0)
        return room

    def _add(self, value: Value) -> None:
        self._values[value.serial] = value

    def _loaded(self) -> list[Value]:
        values = self._values.values()
        for value in values:
            if not value.is_loaded():
                self._values.discard(value.serial)
        return list(filter(Value.is_loaded, values))

    def _idle(self) -> list[Value]:
        """Those that could leave, the oldest first."""
        return [
            value
            for value in sorted(self._loaded(), key=operator.attrgetter("serial"))
            if value.size >= self.least_bytes
            and (value.remote or not value.was_sent)
            and not value.is_in_use()
        ]

    def _track_all(self) -> None:
        untracked, self._untracked = self._untracked, []
        for saved in filter(None, (each() for each in untracked)):
            if storage := movable_storage(saved.tensor):
                self.track(saved, storage)
        self.held.poll()

    def _for_backward(self, value: Value) -> Storage:
        with self.lock, _torch.no_torch_functions(), _torch.outside_transforms():
            self._frees.release()
            storage = value.overwritten or self._fetch(value)
            if value.remote and value.device.type == "cuda" and _torch.in_custom_backward():
                self._frees.add(storage)
            return storage

    def _fetch(self, value: Value) -> Storage:
        if (operation := value.operation) is not None:
            # These tensors keep each input from leaving again while the next one comes.
            inputs: dict[Value, torch.Tensor] = {}
            for operand in operation.operands:
                inputs[operand.value] = _storage.flat(self._fetch(operand.value))
            self.make_room(operation.growth)
            try:
                with _torch.outside_modes():
                    products = operation.rerun(inputs)
            except NotRepeatableError:
                self.failed_to_repeat = True
                raise
            for product in products:
                self._add(product)
        elif not value.is_loaded():
            self.make_room(value.size)
            self._add(value)
        return value.get()
