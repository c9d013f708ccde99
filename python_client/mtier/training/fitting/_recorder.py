"""Watches each function that a forward pass calls: what it writes, and how to run it again.

A dispatch mode would see finer operations. But PyTorch takes other paths under one, and some of
those round differently.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch
from torch.overrides import TorchFunctionMode

from mtier import _dynamo, _layout, _torch
from mtier.training import _storage
from mtier.training._operators import tensors_in
from mtier.training._saved_tensor import is_weight, unpack
from mtier.training._storage import Storage, View, WeakStorage
from mtier.training.fitting import _autocast
from mtier.training.fitting._functions import PRODUCTS, Effect, effect_of
from mtier.training.fitting._held import HeldValues
from mtier.training.fitting._profile import OperationProfile
from mtier.training.fitting._profiler import Profiler
from mtier.training.fitting._value import (
    RESULT,
    Operand,
    Operation,
    Value,
    kernel_settings,
    next_serial,
)

_CONSTANTS = (
    *(bool, int, float, complex, str, type(None)),
    *(torch.dtype, torch.device, torch.memory_format, torch.layout, torch.Size),
)
_REPEATABLE = (Effect.COMPUTES, Effect.UPDATES, Effect.NORMALIZES)

_active: Recorder | None = None


class Guide(Protocol):
    """The step that is being recorded."""

    def begin_operation(self, function: object) -> OperationProfile | None:
        """Returns what is expected of it, if it is to be recorded."""

    def expect(self, size: int) -> None:
        """A tensor of that size is about to be made, if no plan has allowed for it."""

    def place(self, number: int, value: Value, operation: Operation | None = None) -> None:
        """Does what was planned for a value of that number."""


class _Call:
    """A call that is running, and that could be run again."""

    def __init__(
        self, expected: OperationProfile | None, inputs: list[Value], *, in_place: bool
    ) -> None:
        self.expected = expected
        self.operation: Operation | None = None
        #: Values that were known before it are none of its products.
        self.first_serial = next_serial()
        #: If it works in place, the key of the storage that it writes.
        self.target = inputs[0].key if in_place else None
        #: The keys of the other storages that it has been given, or has made.
        self.known = {value.key for value in inputs} - {self.target}


def _is_plain(argument: Any) -> bool:
    if type(argument) in (list, tuple):
        return all(map(_is_plain, argument))
    return type(argument) in _CONSTANTS or type(argument) in _layout.PLAIN_TYPES


def _product_bytes(tensors: list[torch.Tensor]) -> int:
    """About the size of a matrix product of the first with the last or the second."""
    if len(tensors) < 2 or any(each.is_nested or each.dim() < 2 for each in tensors[:2]):
        return 0
    left, right = tensors[:2]
    rows = left.numel() // max(left.shape[-1], 1)
    return rows * right.shape[-2 if right.shape[-1] == left.shape[-1] else -1] * left.element_size()


class Recorder(TorchFunctionMode):
    def __init__(self, guide: Guide, held: HeldValues, device: torch.device) -> None:
        super().__init__()
        #: Whether the step has no plan, and must be told of large results beforehand.
        self.warns = False
        #: Whether any operation may be recorded.
        self.records = False
        self.settings = kernel_settings(device)
        #: Whether autocast may give out casts that it made before the weights were changed.
        self.has_old_casts = False
        self._guide = guide
        self._held = held
        self._device = device
        self._stream = self._current_stream()
        #: How many tensors the running function has saved, or None between functions.
        self._saves: int | None = None
        self._call: _Call | None = None
        self._exposed: dict[int, WeakStorage] = {}
        self._written: set[int] = set()
        #: Nothing else holds a dropped result until something takes it as an input.
        self._products: list[Value] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        global _active
        _wrap_pytorch()
        modes = map(_torch.function_mode_at, range(_torch.function_mode_count()))
        # Another mode may change what a function does, and will be gone in backward.
        self.records &= all(map(_torch.is_default_device_mode, modes))
        try:
            _active = self
            with self:
                yield
        finally:
            _active = None
            self._held.end_call()
            self._products.clear()

    @_dynamo.traced
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _dynamo.is_tracing():
            if func is torch.Tensor.unflatten:  # Dynamo knows the method, but cannot trace its code
                return args[0].unflatten(*args[1:], **kwargs)
            return func(*args, **kwargs)
        effect, name = effect_of(func)
        if effect is Effect.NONE:
            return func(*args, **kwargs)
        expected = self._guide.begin_operation(func)
        try:
            if self.warns or self.records or self._held:
                with _torch.no_torch_functions():
                    self._prepare(func, effect, name, expected, (args, kwargs))
            self._saves = 0
            result = func(*args, **kwargs)
            if self._call is not None:
                self._note_results(self._call, result)
            elif name == "data" and len(args) > 1:
                self._held.note_replaced(args[0])
            return result
        finally:
            self._call = self._saves = None

    def next_slot(self) -> int | None:
        """For a tensor that is being saved. None unless one of PyTorch's functions is saving it."""
        if (slot := self._saves) is not None:
            self._saves = slot + 1
        return slot

    def note_saved(self, value: Value, slot: int) -> None:
        if (call := self._call) is not None:
            if call.target is None:
                self._note_product(call, value, slot)
            elif value.key == call.target:
                self._note_product(call, value, RESULT)

    def note_writes(self, values: Iterable[object], *, exposes: bool = False) -> None:
        with _torch.no_torch_functions():
            for tensor in tensors_in(values):
                for storage in filter(None, map(_storage.of, _storage.parts(tensor))):
                    self._held.before_write(storage)
                    self._written.add(_torch.storage_key(storage))
                    if exposes:
                        self._exposed[_torch.storage_key(storage)] = WeakStorage(storage)

    def _current_stream(self) -> int:
        return _torch.current_raw_stream(self._device.index) if self._device.type == "cuda" else 0

    def _prepare(
        self,
        function: Any,
        effect: Effect,
        name: str,
        expected: OperationProfile | None,
        arguments: tuple[Any, dict[str, Any]],
    ) -> None:
        args, kwargs = arguments
        if kwargs.get("inplace"):
            effect = Effect.UPDATES if effect is Effect.COMPUTES else Effect.WRITES
        # Another stream may use a tensor after the program has let go of it.
        is_aside = self._current_stream() != self._stream
        if effect is not Effect.EXPOSES and (is_aside or kwargs.get("out") is not None):
            effect = Effect.WRITES
        records = self.records and effect in _REPEATABLE and bool(expected or self._held.profiler)
        if effect in (Effect.READS, Effect.COMPUTES) and not (records or self.warns):
            return
        tensors = list(tensors_in((*args, *kwargs.values())))
        if self.warns and name in PRODUCTS:
            self._guide.expect(_product_bytes(tensors))
        if records and (storages := self._repeatable_storages(tensors, arguments)):
            values = list(map(self._held.value_of, tensors, storages))
            self._call = call = _Call(expected, values, in_place=effect is Effect.UPDATES)
            if expected is not None:
                operands = list(map(self._operand, tensors, storages, values))
                for number, value in zip(expected.inputs, values):
                    self._guide.place(number, value)
                in_place = call.target is not None
                call.operation = Operation(function, name, arguments, operands, in_place=in_place)
            if profiler := self._held.profiler:
                self._profile(profiler, tensors, storages, values)
        if effect in (Effect.UPDATES, Effect.WRITES_FIRST):
            self.note_writes(tensors[:1])
        elif effect is Effect.NORMALIZES:
            self.note_writes(tensors[1:])
        elif effect in (Effect.WRITES, Effect.EXPOSES):
            self.note_writes(tensors, exposes=effect is Effect.EXPOSES)

    def _profile(
        self,
        profiler: Profiler,
        tensors: list[torch.Tensor],
        storages: list[Storage],
        values: list[Value],
    ) -> None:
        with profiler.gauge.paused():
            for tensor, storage, value in zip(tensors, storages, values):
                self._held.watch(value, tensor)
                profiler.note_bytes(value, storage, is_weight=is_weight(tensor))
        profiler.note_operation(values)

    def _repeatable_storages(
        self, tensors: list[torch.Tensor], arguments: tuple[Any, dict[str, Any]]
    ) -> list[Storage] | None:
        """Those of the tensors, unless a second call could give another result."""
        if not (
            torch.is_grad_enabled()
            and _is_plain((*arguments[0], *arguments[1].values()))
            and not (
                _torch.dispatch_mode_count() or _torch.in_forward_mode() or _torch.in_transform()
            )
            and kernel_settings(self._device) == self.settings
        ):
            return None
        storages = []
        for tensor in tensors:
            if (
                (storage := _storage.of(tensor)) is None
                or storage.device != self._device
                or tensor.is_inference()
                or (
                    (self.has_old_casts or _torch.storage_key(storage) in self._written)
                    and _autocast.may_be_cached(tensor)
                )
                or _torch.storage_key(storage) in self._exposed
                or self._may_change_unseen(tensor, storage)
            ):
                return None
            storages.append(storage)
        return storages

    def _may_change_unseen(self, tensor: torch.Tensor, storage: Storage) -> bool:
        """Another view of a weight, such as an earlier `.data`, may count its own versions."""
        if not is_weight(tensor):
            return _storage.is_foreign(storage)
        own = 1 if _torch.base(tensor) is None else 2
        return _storage.holders(storage) > own and not self._held.find(_torch.storage_key(storage))

    def _operand(self, tensor: torch.Tensor, storage: Storage, value: Value) -> Operand:
        value.is_operand = True
        if value.operation is None:
            value.memory = storage
            self._held.watch(value, tensor)
        return Operand(value, View.of(tensor), tensor.requires_grad, id(tensor))

    def _note_results(self, call: _Call, result: object) -> None:
        if profiler := self._held.profiler:
            profiler.gauge.pause()
        for place, tensor in enumerate(tensors_in([result])):
            if (storage := _storage.of(tensor)) is None:
                continue
            if (value := self._held.find(key := _torch.storage_key(storage))) is None:
                if key not in call.known and storage.device == self._device:
                    value = self._held.value_of(tensor, storage)
                    self._note_product(call, value, RESULT - place)
            elif value.serial >= call.first_serial:
                value.version = _torch.version(tensor)
            if profiler and value and value.serial >= call.first_serial:
                profiler.note_bytes(value, storage)
        if profiler:
            profiler.gauge.resume()

    def _note_product(self, call: _Call, value: Value, slot: int) -> None:
        if value.key in call.known or value.serial < call.first_serial:
            return
        call.known.add(value.key)
        if profiler := self._held.profiler:
            profiler.note_product(value, slot, in_place=call.target is not None)
        if call.operation and call.expected and (n := call.expected.products.get(slot)) is not None:
            call.operation.products[slot] = weakref.ref(value)
            self._guide.place(n, value, call.operation)
            if value.operation is not None:
                self._products.append(value)


@functools.cache
def _wrap_pytorch() -> None:
    """Custom functions and collectives may write their tensors from native code, unseen."""
    base = _torch.CUSTOM_FUNCTION_BASE

    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _active is not None:
            _active.note_writes((*args, *kwargs.values()))
        return super(base, cls).apply(*args, **kwargs)

    def noting(check: Callable[..., None]) -> Callable[..., None]:
        def note_and_check(tensors: object, name: str) -> None:
            if _active is not None:
                _active.note_writes([tensors])
            check(tensors, name)

        return note_and_check

    base.apply = classmethod(apply)
    _torch.suspend_hooks_in_transforms(unpack)
    if collectives := sys.modules.get("torch.distributed.distributed_c10d"):
        for name in _torch.COLLECTIVE_CHECKS:
            setattr(collectives, name, noting(getattr(collectives, name)))
