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

from torch import nn

from mtier import _dynamo, _torch


class Runner(Protocol):
    def run(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes the call."""


#: By the id of each module. The reference removes the entry with the module.
_runners: dict[int, tuple[weakref.ref[nn.Module], Runner]] = {}
#: Held during an outermost call. Calls on other threads meanwhile run as they are.
_running = threading.Lock()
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


@functools.cache
def wrap_pytorch() -> None:
    kind: Any = nn.Module
    original = kind.__call__

    @functools.wraps(original)
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _dynamo.is_tracing() or _running.locked() or _torch.backward_id() >= 0:
            return original(module, *args, **kwargs)
        for observe in observers if runner_of(module) is None else ():
            observe(module)
        if (runner := runner_of(module)) is None:
            return original(module, *args, **kwargs)
        with _running:
            return runner.run(functools.partial(original, module), args, kwargs)

    kind.__call__ = call
