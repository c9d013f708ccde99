"""Notices the outermost call of a fitted model, or of any module in it.

`Module.__call__` is wrapped. Hooks would be copied and saved with the model, would miss Ctrl-C,
and would turn off the fast path of PyTorch's transformer, which rounds differently.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import nn

from mtier import _dynamo, _torch
from mtier.errors import MTierUnsupportedError
from mtier.training.fitting._recorder import Recorder

_FAST_PATHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


class Runner(Protocol):
    def add(self, model: nn.Module) -> None:
        """Takes that model too."""

    def run(self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Makes the call of that module."""


#: By the id of each module. The reference removes the entry with the module.
_runners: dict[int, tuple[weakref.ref[nn.Module], Runner]] = {}
#: Held during an outermost call. Calls on other threads meanwhile run as they are.
_running = threading.Lock()
#: The thread that last trained. While it lives, evaluation on any other runs as it is.
_trainer = threading.main_thread()
#: Each is told of every call of a module that is not fitted, outside those that are.
observers: list[Callable[[nn.Module], None]] = []


def watch(modules: Iterable[nn.Module], runner: Runner) -> None:
    wrap_pytorch()
    for module in modules:
        reference = weakref.ref(module, functools.partial(_runners.pop, id(module)))
        _runners[id(module)] = reference, runner


def forget(runner: Runner) -> None:
    for key, (_, own) in list(_runners.items()):
        if own is runner:
            del _runners[key]


def runner_of(module: nn.Module) -> Runner | None:
    entry = _runners.get(id(module))
    return None if entry is None else entry[1]


def _call_within(module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """PyTorch's transformer has a fast path for inference, which any mode would turn off."""
    count = _torch.function_mode_count()
    if module.training or not count or type(_torch.function_mode_at(count - 1)) is not Recorder:
        return call(module, *args, **kwargs)
    mode = _torch.pop_function_mode()
    try:
        return call(module, *args, **kwargs)
    finally:
        _torch.push_function_mode(mode)


def _takes_turn() -> bool:
    """A step that began during another thread's backward pass or update would disturb that."""
    global _trainer
    if torch.is_grad_enabled() or not _trainer.is_alive():
        _trainer = threading.current_thread()
    return _trainer is threading.current_thread()


def _call_outermost(module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if _torch.backward_id() < 0:
        inner = _torch.submodules(module)  # no dict, in TorchScript
        own = inner[_torch.UNCOMPILED] if _torch.UNCOMPILED in inner else module  # noqa: SIM401
        for observe in observers if runner_of(own) is None else ():
            observe(own)
        if (runner := runner_of(own)) is not None and _takes_turn():
            if runner_of(module) is None:
                runner.add(module)
            with _running:
                return runner.run(module, functools.partial(call, module), args, kwargs)
    return call(module, *args, **kwargs)


@_dynamo.constant
def _is_outermost() -> bool:
    return not _running.locked() and _torch.backward_id() < 0


@_dynamo.constant
def _refuse_compiled() -> None:
    raise MTierUnsupportedError(
        "fit cannot keep to its budget, since this model is called from a function that "
        "torch.compile has compiled. Compile the model's layers instead, each with layer.compile()"
    )


@_dynamo.traced
def _check_compiled(module: nn.Module) -> None:
    """No runner can come between compiled code and a module that it calls."""
    if (
        _is_outermost()
        and torch.is_grad_enabled()
        and (observers or id(module) in _runners)
        and any(each.requires_grad for each in module.parameters())
    ):
        _refuse_compiled()


@functools.cache
def wrap_pytorch() -> None:
    kind: Any = nn.Module
    original = kind.__call__

    @functools.wraps(original)
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _dynamo.is_tracing():
            _check_compiled(module)
        elif not _running.locked():
            if not _torch.dynamo_callback():
                return _call_outermost(module, original, args, kwargs)
            _check_compiled(module)
        elif isinstance(module, _FAST_PATHS):
            return _call_within(module, original, args, kwargs)
        return original(module, *args, **kwargs)

    _torch.compile_callees(call)
    kind.__call__ = call
    _torch.forget_compiled_code()  # which has the original inlined
