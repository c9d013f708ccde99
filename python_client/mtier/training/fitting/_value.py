"""The contents of a storage, and the operation that can make them again."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from mtier import _torch
from mtier.errors import MTierError
from mtier.training import _memory, _operators, _storage
from mtier.training._storage import Storage, View, WeakStorage
from mtier.training._transfers import BankedStorage
from mtier.training.fitting._functions import RANDOM
from mtier.training.stats import TransferStats

#: The slot of an operation's first result. Later results count down from it.
RESULT = -1

#: Values are numbered in the order of their making.
next_serial = itertools.count().__next__


class Witness(NamedTuple):
    """A tensor whose version shows whether a value has been written unseen."""

    tensor: torch.Tensor
    version: int

    def agrees(self) -> bool:
        return _torch.version(self.tensor) == self.version


class Value(BankedStorage):
    """It lives for as long as saved tensors or operations need it.

    Its bytes are in `memory` or `remote`, or else `operation` makes them.
    """

    def __init__(self, storage: Storage, stats: TransferStats) -> None:
        super().__init__(storage.device, storage.nbytes(), stats)
        self.serial = next_serial()
        self.key = _torch.storage_key(storage)
        #: This also keeps `key` from being reused.
        self.original = WeakStorage(storage)
        #: That of the program's tensors over it, if that is known.
        self.version: int | None = None
        self.operation: Operation | None = None
        self.witnesses: list[Witness] = []
        self.is_saved = self.is_operand = False
        #: Whether it has been sent, or that has been tried.
        self.was_sent = False
        #: The program's storage, if that was written later. As in PyTorch, backward gets this.
        self.overwritten: Storage | None = None

    def is_in_use(self) -> bool:
        """Whether any tensor but its own has its memory."""
        if self.memory is not None:
            return _storage.holders(self.memory) > 0
        if self._copy is not None:
            return not self._reading and _storage.holders(self._copy.untyped_storage()) > 1
        return _torch.storage_use_count(self.key) > 0

    def was_written_unseen(self) -> bool:
        return not all(map(Witness.agrees, self.witnesses))

    def start_loading(self) -> None:
        if not self.is_loaded():
            super().start_loading()
            if self._copy is not None and self._copy.is_cpu:
                _memory.make_resident(self._copy)  # or the meter would not count it yet

    def end_write(self, *, stored: bool) -> None:
        if stored:
            self.memory = None
        else:
            self.remote = None

    def evict(self) -> None:
        super().evict()
        self.memory = None


class Operand(NamedTuple):
    value: Value
    view: View
    requires_grad: bool
    #: Equal for arguments that are one object. Attention chooses its kernels by that.
    identity: int


def kernel_settings(device: torch.device) -> list[object]:
    """What else decides how a function rounds."""
    settings = [read() for read in _torch.KERNEL_SETTINGS]
    return [*settings, torch.get_default_dtype(), device.type == "cpu" and torch.get_num_threads()]


class NotRepeatableError(MTierError):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__(
            f"fit cannot recompute {name} for backward, since {cause} after the forward pass, "
            "unlike in the steps that it measured. Clear the gradients and run the step again. "
            "From now on fit recomputes nothing"
        )


def _with_operands(argument: Any, operands: Iterator[Operand]) -> Any:
    if type(argument) in (list, tuple):
        return type(argument)(_with_operands(each, operands) for each in argument)
    return next(operands) if isinstance(argument, torch.Tensor) else argument


def _with_tensors(argument: Any, tensors: dict[int, torch.Tensor]) -> Any:
    if type(argument) in (list, tuple):
        return type(argument)(_with_tensors(each, tensors) for each in argument)
    return tensors[argument.identity] if type(argument) is Operand else argument


class _EnoughError(Exception):
    """Ends a rerun that has made all that is wanted."""


class Operation:
    """A call of one of PyTorch's functions, which can be made again with the same result.

    Its *products* are the storages that it allocates. Each has a *slot*: its place among the
    tensors that the call saves for backward, or among those that it returns.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        arguments: tuple[Any, dict[str, Any]],
        operands: list[Operand],
        *,
        in_place: bool,
    ) -> None:
        """There is one of the `operands` for each tensor in `arguments`, in order."""
        self.name = name
        self.operands = operands
        self.products: dict[int, weakref.ref[Value]] = {}
        #: The memory that a rerun is expected to take.
        self.growth = 0
        self._function = function
        each = iter(operands)
        self._args = _with_operands(arguments[0], each)
        self._kwargs = {key: _with_operands(value, each) for key, value in arguments[1].items()}
        self._in_place = in_place
        self._device = device = operands[0].value.device
        autocast = torch.is_autocast_enabled(device.type)
        self._autocast = torch.get_autocast_dtype(device.type) if autocast else None
        self._settings = kernel_settings(device)
        self._random = self._generator().get_state() if name in RANDOM else None

    def _generator(self) -> torch.Generator:
        if self._device.type == "cpu":
            return torch.default_generator
        return torch.cuda.default_generators[self._device.index]

    def rerun(self, inputs: dict[Value, torch.Tensor]) -> list[Value]:
        """Gives memory to the products that lack it, and returns them. `inputs` are flat."""
        for value, flat in inputs.items():
            if flat.nbytes != value.size or value.was_written_unseen():
                raise NotRepeatableError(self.name, "one of its inputs has been changed")
        if kernel_settings(self._device) != self._settings:
            raise NotRepeatableError(self.name, "PyTorch's choice of kernels has been changed")
        products = ((slot, reference()) for slot, reference in self.products.items())
        wanted = {slot: value for slot, value in products if value and value.operation is self}
        # Other operations may need these inputs as they are.
        for operand in self.operands[1:] if self.name == "batch_norm" else ():
            inputs[operand.value] = inputs[operand.value].clone()
        if self._in_place:
            inputs[self.operands[0].value] = inputs[self.operands[0].value].clone()
        made = self._call(inputs, set(wanted))
        for slot, value in wanted.items():
            if slot not in made or made[slot].nbytes() != value.size:
                raise NotRepeatableError(self.name, "PyTorch has chosen another kernel")
            value.memory, value.operation = made[slot], None
        return list(wanted.values())

    def _call(self, inputs: dict[Value, torch.Tensor], slots: set[int]) -> dict[int, Storage]:
        made: dict[int, Storage] = {}
        saves = itertools.count()

        def capture(tensor: torch.Tensor) -> None:
            if (slot := next(saves)) in slots:
                made[slot] = tensor.untyped_storage()
                if len(made) == len(slots):
                    raise _EnoughError

        with self._as_it_was(), torch.autograd.graph.saved_tensors_hooks(capture, torch.empty):
            tensors = self._tensors(inputs)
            kwargs = {name: _with_tensors(each, tensors) for name, each in self._kwargs.items()}
            try:
                result = self._function(*_with_tensors(self._args, tensors), **kwargs)
            except _EnoughError:
                return made
        for place, tensor in enumerate(_operators.tensors_in([result])):
            made[RESULT - place] = tensor.untyped_storage()
        return made

    def _tensors(self, inputs: dict[Value, torch.Tensor]) -> dict[int, torch.Tensor]:
        # PyTorch chooses kernels by `requires_grad`, but refuses to update a leaf that has it.
        return {
            identity: view.on(inputs[value].untyped_storage()).requires_grad_(
                requires_grad and not self._in_place
            )
            for value, view, requires_grad, identity in self.operands
        }

    @contextlib.contextmanager
    def _as_it_was(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            undo.enter_context(torch.enable_grad())
            if self._autocast or torch.is_autocast_enabled(self._device.type):
                kind, dtype = self._device.type, self._autocast
                # On backward's own thread this block is outermost, and would clear the cache.
                torch.autocast_increment_nesting()
                undo.callback(torch.autocast_decrement_nesting)
                undo.enter_context(torch.autocast(kind, dtype, bool(dtype), cache_enabled=False))
            if self._random is not None:
                generator = self._generator()
                undo.callback(generator.set_state, generator.get_state())
                generator.set_state(self._random)
            yield
