"""The values whose storages the program still holds, and so may write."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from mtier import _torch
from mtier._weak import WeakSet, WeakValues
from mtier.training import _storage
from mtier.training._optimizer_offloader import parameters_of
from mtier.training._saved_tensor import is_weight, without_bytes
from mtier.training._storage import Storage
from mtier.training.fitting._profiler import Profiler
from mtier.training.fitting._value import Value, Witness
from mtier.training.stats import TransferStats

# A smaller weight is copied for the operations that may be rerun. A larger one is watched.
_LEAST_WATCHED = 64 << 10

_watching: WeakSet[HeldValues] = WeakSet()
#: Ends the watch on optimizers and on `.data`.
_undo = contextlib.ExitStack()


class _WatchedData:
    """Stands for `Tensor.data`, since a write through that has a version counter of its own."""

    def __get__(self, tensor: torch.Tensor | None, kind: type) -> Any:
        if tensor is None:  # torch functions know the attribute by this object
            return _torch.DATA
        data = _torch.get_data(tensor)
        for held in _watching:
            held.note_alias(data)
        return data

    __set__ = staticmethod(_torch.DATA.__set__)


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Fused optimizers count no versions."""
    for held in filter(None, _watching):
        held.note_stepped(each for each in parameters_of(optimizer) if each.grad is not None)


def _watch(held: HeldValues) -> None:
    if "data" not in vars(kind := cast(Any, torch.Tensor)):
        kind.data = _WatchedData()
        _undo.callback(delattr, kind, "data")
        _undo.enter_context(register_optimizer_step_post_hook(_after_step))
    _watching.add(held)


class HeldValues:
    def __init__(self, stats: TransferStats) -> None:
        self.profiler: Profiler | None = None
        #: Is given each value that the program has let go of.
        self.on_release: Callable[[Value], object] = id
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
        if self._watches_any():
            _watch(self)

    def end_step(self) -> None:
        """Another graph may still need them."""
        if not self._watches_any():
            self.stop_watching()

    def stop_watching(self) -> None:
        _watching.discard(self)
        if not len(_watching):
            _undo.close()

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

    def _watches_any(self) -> bool:
        return len(self._weights) > 0 or any(each.witnesses for each in self._values.values())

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
