"""Keeps an optimizer that steps all its parameters at once within the memory of a few buckets.

Some of PyTorch's functions are replaced during the step. On other threads they act as usual. A
TorchFunctionMode would be simpler, but it would also change how a closure's model computes.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from mtier import _dynamo, _torch
from mtier.training import _operators, _optimizer_classes, _storage
from mtier.training._paged_tensor import page_results
from mtier.training._pager import Pager

Function = Callable[..., Any]

# These packages use an address only during the call that takes it.
_BRIEF_USERS = ("mtier", "torch", "triton", "bitsandbytes")
_FOREACH = [name for name in _torch.FOREACH_FUNCTIONS if not name.endswith("_")]


class Step(NamedTuple):
    pager: Pager
    #: The optimizer, and those that it wraps.
    optimizers: list[Optimizer]
    #: Takes a class's bare `step`, and then that one's arguments.
    in_buckets: Function


_step: contextvars.ContextVar[Step | None] = contextvars.ContextVar("step", default=None)
_lock = threading.Lock()
_users: collections.Counter[tuple[object, str]] = collections.Counter()
_originals: dict[tuple[object, str], Any] = {}


@contextlib.contextmanager
def _replaced(owner: object, name: str, wrap: Callable[[Function], Function]) -> Iterator[None]:
    """Wraps a function for as long as any thread is within this."""
    key = owner, name
    with _lock:
        if key not in _originals:
            _originals[key] = vars(owner).get(name)
            setattr(owner, name, wrap(getattr(owner, name)))
        _users[key] += 1
    try:
        yield
    finally:
        with _lock:
            _users[key] -= 1
            if not _users[key]:
                original = _originals.pop(key)
                delattr(owner, name) if original is None else setattr(owner, name, original)


def _noting_addresses(data_ptr: Function) -> Function:
    """An optimizer may keep a table of addresses, and let go of the tensors."""

    def noting(tensor: torch.Tensor) -> Any:
        package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        if _step.get() and package not in _BRIEF_USERS and (storage := _storage.of(tensor)):
            _storage.note_address_taken(storage)
        return data_ptr(tensor)

    return noting


def _paging_results(foreach: Function) -> Function:
    """Pages the results of a `foreach` function, which may be as large as all the gradients."""

    @_dynamo.traced
    def paging(*args: Any, **kwargs: Any) -> Any:
        if _dynamo.is_tracing() or (step := _step.get()) is None:
            return foreach(*args, **kwargs)
        parts = list(_operators.split_foreach(args, step.pager.window))
        if len(parts) == 1 or any(isinstance(value, (list, tuple)) for value in kwargs.values()):
            return foreach(*args, **kwargs)
        results: list[torch.Tensor] = []
        for part in parts:
            results += page_results(step.pager, foreach(*part, **kwargs))
            step.pager.trim(step.pager.window)
        return tuple(results)

    return paging


def _in_buckets(known_step: Function) -> Function:
    """Where a subclass or a wrapper calls a step that is known, that call may go by buckets."""
    bare = _optimizer_classes.without_hooks(known_step)

    @_optimizer_classes.in_place_of(known_step)
    def bucketed(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        step = _step.get()
        if step is None or optimizer not in step.optimizers:
            return bare(optimizer, *args, **kwargs)
        token = _step.set(None)
        try:
            return step.in_buckets(bare, optimizer, *args, **kwargs)
        finally:
            _step.reset(token)

    return bucketed


@contextlib.contextmanager
def stepping(step: Step) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.callback(_step.reset, _step.set(step))
        undo.enter_context(_replaced(torch.Tensor, "data_ptr", _noting_addresses))
        for name in _FOREACH:
            undo.enter_context(_replaced(torch, name, _paging_results))
        for kind in {
            kind for each in step.optimizers for kind in _optimizer_classes.known_bases(type(each))
        }:
            undo.enter_context(_replaced(kind, "step", _in_buckets))
        yield
