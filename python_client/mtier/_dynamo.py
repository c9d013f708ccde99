"""Keeps torch.compile out of this package, so that a call to it is an ordinary graph break.

Traced code makes copies of objects that own handles, and drops tensors whose addresses are in use.
`torch.compiler.disable` would import Dynamo, which takes seconds, and slow every
call. The marks made here cost nothing until something is compiled.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, TypeVar

import torch

from mtier import _torch

#: Whether Dynamo is tracing the caller. Before PyTorch 2.3 this is always False.
is_tracing: Callable[[], bool] = getattr(
    getattr(torch, "compiler", None), "is_dynamo_compiling", bool
)

F = TypeVar("F", bound=Callable[..., Any])


def traced(function: F) -> F:
    """Marks a function that PyTorch itself calls from traced code, and that is fit for that."""
    _torch.allow_tracing(function)
    return function


def constant(function: F) -> F:
    """Marks a function that Dynamo is to call as it traces. The compiled code has its result."""
    _torch.assume_constant(function)
    return traced(function)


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
    """Marks every function in `package`, and in those of its modules that have been imported."""
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(f"{package}."):
            for function in _functions(module, name):
                _torch.forbid_tracing(function)
