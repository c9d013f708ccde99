"""Runs a model's own `load_state_dict`, in a way that can be undone.

Its copies into the model's tensors are recorded, and not made. But a module's own loading logic may
use a tensor, and must then see what was loaded. Such a tensor is snapshotted, and written at once.
"""

from __future__ import annotations

import collections
import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from mtier import _aliases, _copy_on_write, _cuda, _torch, _write_hooks
from mtier._aliases import AliasGroup, ModelTensor
from mtier._replace import replace_data

#: For some of a model's tensors, each value that was loaded into it. A tied one may get several.
Values = dict[ModelTensor, list[torch.Tensor]]

_IS_META = torch.Tensor.is_meta.__get__  # type: ignore[attr-defined]
# These read none of a tensor's elements.
_DESCRIPTIONS = {
    *(torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel),
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "ndim", "requires_grad")),
}


def has_loading_logic(module: nn.Module) -> bool:
    """Whether to load it does more than to copy tensors by name."""
    return any(getattr(module, name) for name in _torch.LOAD_HOOKS) or any(
        name in vars(module) or getattr(type(module), name) is not getattr(nn.Module, name)
        for name in ("load_state_dict", _torch.LOAD_METHOD, "set_extra_state")
    )


def _refill(containers: list[tuple[Any, Any]]) -> None:
    for container, contents in containers:
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(contents)


@contextlib.contextmanager
def _without_swapping() -> Iterator[None]:
    """A program may have told PyTorch to swap tensors as it loads them, which drops attributes."""
    future: Any = torch.__future__
    with contextlib.ExitStack() as stack:
        if getattr(future, "get_swap_module_params_on_conversion", bool)():
            future.set_swap_module_params_on_conversion(False)
            stack.callback(future.set_swap_module_params_on_conversion, True)
        yield


class TensorSnapshot:
    """A model's tensor as it was."""

    def __init__(self, target: ModelTensor) -> None:
        self._target = target
        tensor = target.tensor
        self._kind, self._data, self._needs_grad = type(tensor), tensor.data, tensor.requires_grad
        self._values = None if tensor.is_meta else self._data.to(_cuda.CPU, copy=True)

    def restore(self) -> None:
        target, data = self._target, self._data
        if self._values is not None and not torch.equal(data.to(_cuda.CPU), self._values):
            data.copy_(self._values)
        if not _aliases.is_wrapper(data):
            tensor = replace_data(target.tensor, data, target.places)
            if tensor.is_leaf:
                tensor.requires_grad_(self._needs_grad)
            tensor.__class__ = self._kind


class LoadRecorder(TorchFunctionMode):
    """Loads into some modules. `undo` takes all of it back."""

    def __init__(
        self,
        by_id: dict[int, ModelTensor],
        groups: dict[ModelTensor, AliasGroup],
        write: Callable[[AliasGroup, Values], None],
    ) -> None:
        super().__init__()
        self._by_id, self._groups, self._write = by_id, groups, write
        self._share_memory: set[int] = set()
        #: The copies that are recorded and not yet made.
        self.pending: Values = {}
        #: For each tensor that had to be written early, its last value.
        self.written: dict[ModelTensor, torch.Tensor] = {}
        self._snapshotted: set[AliasGroup] = set()
        self.undo = contextlib.ExitStack()

    def load(self, module: nn.Module, state: Any) -> Any:
        # An earlier `load_state_dict(assign=True)` leaves its option there.
        metadata = {
            path: {key: value for key, value in each.items() if key != "assign_to_params_buffers"}
            for path, each in getattr(state, _torch.METADATA).items()
        }
        setattr(state, _torch.METADATA, metadata)
        tensors = (value for value in state.values() if isinstance(value, torch.Tensor))
        self._share_memory.update(map(_aliases.memory_of, tensors))
        with _without_swapping(), _write_hooks.suspended(), self:
            return module.load_state_dict(state, strict=False)

    def defer(self, target: ModelTensor, value: torch.Tensor) -> None:
        self.pending.setdefault(target, []).append(value)

    def unchanged(self) -> Values:
        """Of the tensors that were written, those that the modules' logic only read."""
        return {
            target: [value]
            for target, value in self.written.items()
            if (target.tensor.dtype, target.tensor.shape) == (value.dtype, value.shape)
            and torch.equal(target.tensor, value.to(target.tensor.device))
        }

    def snapshot(self, owner: nn.Module) -> None:
        """Lets `undo` restore the module's attributes and extra state."""
        containers = [
            (value, value.copy() if value else ())
            for value in (vars(owner), *vars(owner).values())
            if type(value) in (dict, collections.OrderedDict, list, set)
        ]
        self.undo.callback(_refill, containers)
        if type(owner).get_extra_state is not nn.Module.get_extra_state:
            with contextlib.suppress(Exception):  # a module that was never loaded may have none
                self.undo.callback(owner.set_extra_state, copy.deepcopy(owner.get_extra_state()))

    def __torch_function__(
        self, function: Any, _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        target = self._by_id.get(id(args[0])) if args else None
        if target is not None:
            if function in _DESCRIPTIONS:
                return function(*args, **kwargs or {})
            if function == _IS_META:
                return False  # or PyTorch warns that copying into it does nothing
            is_copy = function is torch.Tensor.copy_ and len(args) > 1 and target.places
            if is_copy and getattr(args[1], "shape", None) == args[0].shape:
                if args[1] is not args[0]:
                    self.defer(target, self._stable(args[1]))
                return args[0]
        named = {name: self._use(value) for name, value in (kwargs or {}).items()}
        return function(*map(self._use, args), **named)

    def _stable(self, value: torch.Tensor) -> torch.Tensor:
        """A value that will not change. A module may write again to one that it computed."""
        if _aliases.memory_of(value) in self._share_memory and _aliases.is_dense(value):
            return value
        return torch.clone(self._use(value).detach())

    def _use(self, value: Any) -> Any:
        """Makes the recorded copies into a model's tensor, which is about to be used."""
        if type(value) in (list, tuple):
            return type(value)(map(self._use, value))
        if (target := self._by_id.get(id(value))) is None:
            return value
        aliases = self._groups[target]
        if aliases not in self._snapshotted:
            self._snapshotted.add(aliases)
            for member in aliases.members:
                self.undo.callback(TensorSnapshot(member).restore)
            _copy_on_write.copy_views(member.tensor for member in aliases.members)
        if due := {m: self.pending.pop(m) for m in aliases.members if m in self.pending}:
            self._write(aliases, due)
            self.written.update({member: values[-1] for member, values in due.items()})
        return target.tensor
