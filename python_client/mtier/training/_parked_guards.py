"""Makes a parked model raise, where it would otherwise compute with empty tensors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from mtier import _torch
from mtier.errors import MTierInvalidArgumentError

_HARMLESS = {
    *("__format__", "__hash__", "__len__", "data_ptr", "dim", "element_size", "is_complex"),
    *("is_floating_point", "numel", "requires_grad_", "size", "untyped_storage"),
}
_DATA = {"data", "T", "mT", "H", "mH", "real", "imag"}


def refuse() -> NoReturn:
    raise MTierInvalidArgumentError(
        "this is parked, so its tensors are in a bank. Call restore() on what mtier.park returned, "
        "which mtier.Parked.of(model) finds again"
    )


class ParkedTensor:
    """Mixed into the class of each parked tensor."""

    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, function: Any, _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        is_property = name in ("__get__", "__set__") and function.__self__.__name__ not in _DATA
        if not (is_property or name in _HARMLESS):
            refuse()
        with _torch.no_subclass_functions():
            result = function(*args, **(kwargs or {}))
        # An optimizer that was not parked would otherwise count a step before it met the error.
        if name == "__get__" and isinstance(result, ParkedTensor):
            refuse()
        return result

    def __repr__(self, *, tensor_contents: object = None) -> str:
        return "<parked>"


def check_unparked(values: Iterable[object]) -> None:
    if any(isinstance(value, ParkedTensor) for value in values):
        refuse()


@functools.cache
def _guarded(kind: type) -> Any:
    return type(f"Parked{kind.__name__}", (ParkedTensor, kind), {})


def guard_tensor(tensor: torch.Tensor, undo: contextlib.ExitStack) -> None:
    undo.callback(setattr, tensor, "__class__", type(tensor))
    tensor.__class__ = _guarded(type(tensor))


def guard_calls(
    owners: Iterable[nn.Module | Optimizer], hook: Callable[..., None], undo: contextlib.ExitStack
) -> None:
    """The hook goes before all others, such as FSDP's, which would use the tensors."""
    for owner in owners:
        for hooks in _torch.pre_hooks(owner):
            handle = undo.enter_context(RemovableHandle(hooks))
            hooks[handle.id] = hook
            hooks.move_to_end(handle.id, last=False)
