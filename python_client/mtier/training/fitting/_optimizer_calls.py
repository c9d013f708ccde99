"""Notices the steps, saves and loads of the optimizers of fitted models."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from mtier import _torch
from mtier._weak import WeakSet
from mtier.errors import MTierUnsupportedError
from mtier.training._optimizer_classes import intercept, is_known
from mtier.training.fitting._fitted_optimizer import FittedOptimizer

Function = Callable[..., Any]


class Owner(Protocol):
    def claim(self, optimizer: Optimizer) -> FittedOptimizer | None:
        """None unless it keeps that optimizer's state."""


_owners: WeakSet[Owner] = WeakSet()
#: Gives steps back to PyTorch, since `torch.compile` cannot trace those that are noticed.
_undo = contextlib.ExitStack()


def _fitted(optimizer: Optimizer) -> FittedOptimizer | None:
    return next(filter(None, (owner.claim(optimizer) for owner in _owners)), None)


def _through(method: Function, original: Function) -> Function:
    @functools.wraps(original)
    def call(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if (fitted := _fitted(optimizer)) is None or fitted.is_busy:
            return original(optimizer, *args, **kwargs)
        return method(fitted, original, *args, **kwargs)

    return call


def _stepping(bare: Function) -> Function:
    """A closure runs first if it may, since it decides what room there is, and what is fitted."""
    through = _through(FittedOptimizer.step, bare)

    def step(optimizer: Optimizer, /, *args: Any, **options: Any) -> Any:
        if not is_known(type(optimizer), bare):
            return through(optimizer, *args, **options)
        closure = args[0] if args else options.pop("closure", None)
        with torch.enable_grad():
            loss = None if closure is None else closure()
        through(optimizer, **options)
        return loss

    return step


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if _torch.dynamo_callback() and _fitted(optimizer) is not None:
        raise MTierUnsupportedError(
            "fit cannot move the state of an optimizer whose step torch.compile has compiled. Call "
            "step() outside it"
        )
    if any(map(callable, (*args, *kwargs.values()))) or _fitted(optimizer) is not None:
        intercept(type(optimizer), _stepping, _undo)


@functools.cache
def _wrap_checkpoints() -> None:
    kind: Any = Optimizer
    kind.state_dict = _through(FittedOptimizer.save, kind.state_dict)
    kind.load_state_dict = _through(FittedOptimizer.load, kind.load_state_dict)


def watch(owner: Owner) -> None:
    _wrap_checkpoints()
    _torch.compile_callees(_before_step)  # or it could not tell that its caller is compiled
    if not _owners:
        _undo.close()
        _undo.enter_context(register_optimizer_step_pre_hook(_before_step))
    _owners.add(owner)


def forget(owner: Owner) -> None:
    _owners.discard(owner)
    if not _owners:
        _undo.close()


class _Nobody:
    @staticmethod
    def claim(optimizer: Optimizer) -> None:
        return None


def wrap_pytorch() -> None:
    """For good, for a process in which a step's own closure may fit its model."""
    watch(_Nobody)
