"""The values whose storages the program still holds, and so may write."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable

import torch

from mtier import _torch
from mtier._weak import WeakValues
from mtier.training import _storage
from mtier.training._saved_tensor import SavedTensor, is_weight, without_bytes
from mtier.training._storage import Storage
from mtier.training.fitting import _late_writes
from mtier.training.fitting._profiler import Profiler
from mtier.training.fitting._value import Value, Witness
from mtier.training.stats import TransferStats

# A smaller weight is copied for the operations that may be rerun. A larger one is watched.
_LEAST_WATCHED = 64 << 10


class HeldValues:
    def __init__(self, stats: TransferStats) -> None:
        self.profiler: Profiler | None = None
        #: Is given each value that the program has let go of.
        self.on_release: Callable[[Value], object] = id
        #: All that the step has saved, each with the number of autograd's next node at that time.
        self.saved: list[tuple[weakref.ref[SavedTensor], int]] = []
        self._stats = stats
        #: By storage key. Weights are apart, since the program never lets go of them.
        self._values = WeakValues[int, Value]()
        self._weights = WeakValues[int, Value]()

    def __bool__(self) -> bool:
        return len(self._values) + len(self._weights) > 0

    def find(self, key: int) -> Value | None:
        return self._values.get(key) or self._weights.get(key)

    def value_of(self, tensor: torch.Tensor, storage: Storage) -> Value:
        key, version = _torch.storage_key(storage), _torch.version(tensor)
        if (value := self.find(key)) and (
            value.version not in (None, version)
            or value.size != storage.nbytes()
            or value.was_written_unseen()
        ):
            self.before_write(storage)  # or after, if its witnesses say so
            value = self.find(key)
        if value is None:
            value = Value(storage, self._stats)
            watched = value.size >= _LEAST_WATCHED and is_weight(tensor)
            (self._weights if watched else self._values)[key] = value
        value.version = version
        return value

    def watch(self, value: Value, tensor: torch.Tensor) -> None:
        if not value.witnesses:
            value.witnesses.append(Witness(without_bytes(tensor), _torch.version(tensor)))

    def before_write(self, storage: Storage) -> None:
        """Saved tensors will see the write, and operations that are rerun must not."""
        if (value := self.find(_torch.storage_key(storage))) is None:
            return
        if self.profiler:
            self.profiler.note_written(value)
        if value.is_saved and not value.is_operand:
            value.memory, value.operation, value.version = storage, None, None
            value.size = storage.nbytes()
            value.witnesses.clear()
            return
        if value.is_saved:
            value.overwritten = storage
        if value.is_operand and value.operation is None and not value.was_written_unseen():
            with _torch.outside_transforms():
                value.memory = _storage.flat(storage).clone().untyped_storage()
        value.witnesses[:] = [each for each in value.witnesses if not each.agrees()]
        self._release(value)

    def end_call(self) -> None:
        """No later write can be seen beforehand."""
        if self.profiler:
            self.profiler.end_unused_checksums()
        self.poll()
        for value in self._values.values():
            if (storage := value.original.get()) is None:
                continue
            if not value.is_saved:
                self.before_write(storage)
                continue
            value.memory, value.operation = storage, None
            if self.profiler:
                self.profiler.note_kept(value)
        if self:
            _late_writes.watch(self)

    def end_step(self) -> None:
        """Another graph may still need them."""
        if not self:
            _late_writes.forget(self)

    def note_replaced(self, tensor: torch.Tensor) -> None:
        """As in PyTorch, backward gets the new data, unless it was saved as its node's result."""
        with _torch.no_torch_functions():
            as_result = tensor.grad_fn and _torch.node_number(tensor.grad_fn) + 1
            for reference, number in self.saved:
                if number != as_result and (saved := reference()) and saved.stands_for(tensor):
                    saved.tensor, saved.moved = tensor.detach(), None

    def note_exposed(self, tensor: torch.Tensor) -> None:
        with _torch.no_torch_functions():
            if tensor.is_cpu and (storage := _storage.of(tensor)):
                self.before_write(storage)

    def note_alias(self, data: torch.Tensor) -> None:
        with _torch.no_torch_functions():
            if not data.is_inference() and (value := self._watched(data)):
                value.witnesses.append(Witness(without_bytes(data), _torch.version(data)))

    def note_stepped(self, weights: Iterable[torch.Tensor]) -> None:
        with _torch.no_torch_functions():
            for value in filter(None, map(self._watched, weights)):
                value.witnesses[0] = value.witnesses[0]._replace(version=-1)

    def _watched(self, tensor: torch.Tensor) -> Value | None:
        value = None if (key := _storage.key_of(tensor)) is None else self.find(key)
        return value if value and value.witnesses else None

    def poll(self) -> None:
        for value in self._values.values():
            self.has_let_go(value)

    def has_let_go(self, value: Value) -> bool:
        if self.find(value.key) is value:
            if value.is_in_use():
                return False
            self._release(value)
        return True

    def _release(self, value: Value) -> None:
        self._values.discard(value.key)
        self._weights.discard(value.key)
        if self.profiler:
            self.profiler.note_released(value)
        self.on_release(value)
