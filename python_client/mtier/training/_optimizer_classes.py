"""Which optimizers are known to treat each parameter alone."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from mtier import _torch

_OF_PYTORCH = "Adadelta Adafactor Adagrad Adam AdamW Adamax ASGD Muon NAdam RAdam RMSprop Rprop SGD"
# By package and name. Those from outside PyTorch hand all their state to native code in one call.
_KNOWN = {
    *(("torch", name) for name in (*_OF_PYTORCH.split(), "SparseAdam")),
    *((package, "FusedAdam") for package in ("apex", "deepspeed", "transformer_engine")),
    *((package, "FusedSGD") for package in ("apex", "transformer_engine")),
    ("deepspeed", "FusedLion"),
}
# These treat each element alone.
_ELEMENTWISE = {("torch", name) for name in _OF_PYTORCH.split()} - {
    ("torch", "Adafactor"),
    ("torch", "Muon"),
}

# What PyTorch wraps a class's `step` in. It runs the hooks.
_HOOK_RUNNER = Optimizer.profile_hook_step(lambda: None).__code__


def without_hooks(step: Any) -> Any:
    """A class's `step`, without PyTorch's wrapper that runs the hooks, or that of `in_place_of`."""
    while getattr(step, "__code__", None) is _HOOK_RUNNER:
        step = step.__wrapped__
    return getattr(step, "mtier_bare", step)


def in_place_of(step: Any) -> Callable[[Any], Callable[..., Any]]:
    """A decorator for a function that stands for a class's `step`, and runs hooks if that does."""

    def decorate(function: Any) -> Any:
        function.mtier_bare = without_hooks(step)
        if step.__code__ is not _HOOK_RUNNER:
            return function
        hooked: Any = Optimizer.profile_hook_step(function)
        hooked.hooked = True  # or PyTorch would wrap it again
        return hooked

    return decorate


def intercept(
    kind: type[Optimizer], wrap: Callable[[Any], Any], undo: contextlib.ExitStack
) -> None:
    """Wraps a class's bare `step` within the hooks, once. A hook may do so for its own step.

    Schedulers and Accelerate keep the `step` that they found, so a new one would not be called.
    """
    step = inspect.unwrap(kind.step, stop=lambda f: getattr(f, "__code__", None) is _HOOK_RUNNER)
    if getattr(step, "__code__", None) is _HOOK_RUNNER:
        cell = _torch.cell_within_hooks(step)
        if cell.cell_contents is step.__wrapped__:
            undo.callback(setattr, cell, "cell_contents", step.__wrapped__)
            cell.cell_contents = wrap(step.__wrapped__)


def _name(kind: type) -> tuple[str, str]:
    return kind.__module__.partition(".")[0], kind.__name__


def known_bases(kind: type[Optimizer]) -> list[type[Optimizer]]:
    """Its known base classes, unless it overrides the method by which they gather their state."""
    return [
        base
        for base in kind.__mro__
        if _name(base) in _KNOWN
        and getattr(kind, _torch.INIT_GROUP, None) is getattr(base, _torch.INIT_GROUP, None)
    ]


def _owners(kind: type[Optimizer], step: Any) -> list[type[Optimizer]]:
    return [base for base in known_bases(kind) if without_hooks(step) is without_hooks(base.step)]


def is_known(kind: type[Optimizer], step: Any) -> bool:
    """Whether `step`, called for an optimizer of this kind, treats each parameter alone."""
    return bool(_owners(kind, step))


def is_elementwise(kind: type[Optimizer], step: Any) -> bool:
    return any(_name(base) in _ELEMENTWISE for base in _owners(kind, step))


def is_patched(optimizer: Optimizer) -> bool:
    """Whether the object has a `step` of its own. A scheduler's only notes the call."""
    step = vars(optimizer).get("step", type(optimizer).step)
    if getattr(getattr(step, "__code__", None), "co_filename", None) == lr_scheduler.__file__:
        step = step.__wrapped__
    return without_hooks(step) is not without_hooks(type(optimizer).step)


def with_wrapped(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer, and those that it wraps."""
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            members = value if type(value) in (list, tuple) else [value]
            found += [each for each in members if isinstance(each, Optimizer) and each not in found]
    return found
