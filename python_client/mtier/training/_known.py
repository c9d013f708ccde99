"""Which optimizers are known to treat each parameter alone."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer, lr_scheduler

_OF_PYTORCH = "Adadelta Adafactor Adagrad Adam AdamW Adamax ASGD Muon NAdam RAdam RMSprop Rprop SGD"
# By package and name. The others hand all of their state to native code in one call.
_KNOWN = {
    *(("torch", name) for name in (*_OF_PYTORCH.split(), "SparseAdam")),
    *((package, "FusedAdam") for package in ("apex", "deepspeed", "transformer_engine")),
    *((package, "FusedSGD") for package in ("apex", "transformer_engine")),
    ("deepspeed", "FusedLion"),
}

# What PyTorch wraps a class's `step` in. It runs the hooks.
_HOOK_RUNNER = Optimizer.profile_hook_step(lambda: None).__code__


def bare_step(kind: type[Optimizer]) -> Any:
    step: Any = kind.step
    while getattr(step, "__code__", None) is _HOOK_RUNNER:
        step = step.__wrapped__
    return step


def is_known(kind: type[Optimizer]) -> bool:
    """A subclass is known if it steps as a known class does."""
    return any(
        bare_step(kind) is bare_step(base)
        and getattr(kind, "_init_group", None) is getattr(base, "_init_group", None)
        for base in kind.__mro__
        if (base.__module__.partition(".")[0], base.__name__) in _KNOWN
    )


def is_patched(optimizer: Optimizer) -> bool:
    """Whether the object has a `step` of its own. A scheduler's only notes the call."""
    step = vars(optimizer).get("step")
    source = getattr(getattr(step, "__code__", None), "co_filename", None)
    return step is not None and source != lr_scheduler.__file__


def nested(optimizer: Optimizer) -> list[Optimizer]:
    """It, and those that it wraps."""
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            members = value if type(value) in (list, tuple) else [value]
            found += [each for each in members if isinstance(each, Optimizer) and each not in found]
    return found
