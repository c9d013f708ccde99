"""Keeps torch.compile out of this package, so that a call to it is an ordinary graph break.

Traced code makes copies of objects that own handles, and drops tensors whose addresses are in use.
`torch.compiler.disable` would import Dynamo, which takes seconds, and slow every
call. The marks made here cost nothing until something is compiled.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, Callable, TypeVar

import torch

# PyTorch 2.0 traces into a disabled function. It can be told to trace another in its place, and
# breaks the graph at one from the standard library.
_INLINES_DISABLED = torch.__version__.startswith("2.0.")

#: Whether Dynamo is tracing the caller. Before PyTorch 2.3 this is always False.
is_tracing: Callable[[], bool] = getattr(
    getattr(torch, "compiler", None), "is_dynamo_compiling", bool
)

F = TypeVar("F", bound=Callable[..., Any])


def traced(function: F) -> F:
    """Marks a function that PyTorch itself calls from traced code, and that is fit for that."""
    function._torchdynamo_disable = False  # type: ignore[attr-defined]
    return function


def _skip(code: CodeType) -> None:
    frames: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
    elif hasattr(frames, "skip_code"):  # before PyTorch 2.7
        frames.skip_code(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _skip(constant)


def _functions(owner: object, module: str) -> Iterator[FunctionType]:
    for member in vars(owner).values():
        value: Any = member.fget if isinstance(member, property) else member
        if getattr(value, "__module__", None) != module:
            continue
        if isinstance(value, type):
            yield from _functions(value, module)
        elif isinstance(function := inspect.unwrap(value), FunctionType):
            yield function


def exempt(package: str) -> None:
    """Marks every function in the modules of `package` that have been imported."""
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{package}."):
            for function in _functions(module, name):
                vars(function).setdefault("_torchdynamo_disable", True)
                if _INLINES_DISABLED:
                    function._torchdynamo_inline = inspect.unwrap  # type: ignore[attr-defined]
                _skip(function.__code__)
