"""Which optimizers are known to treat each parameter alone."""

from __future__ import annotations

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


def known_bases(kind: type[Optimizer]) -> list[type[Optimizer]]:
    """Its known base classes, unless it overrides the method by which they gather their state."""
    return [
        base
        for base in kind.__mro__
        if (base.__module__.partition(".")[0], base.__name__) in _KNOWN
        and getattr(kind, _torch.INIT_GROUP, None) is getattr(base, _torch.INIT_GROUP, None)
    ]


def is_known(kind: type[Optimizer]) -> bool:
    return any(without_hooks(kind.step) is without_hooks(base.step) for base in known_bases(kind))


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
