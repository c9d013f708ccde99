"""Makes PyTorch wait for the copies that use a tensor, where it would take their memory away.

Holding a storage does not keep its memory: `resize_` frees it, and no hook tells of that. So the
calls that do so are wrapped, once a program first leaves a tensor of its own to a copy.
"""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mtier import _layout, _torch


class User(Protocol):
    """A copy that reads or writes the program's tensor."""

    def let_go(self, *, freeing: bool) -> None:
        """Returns once the memory may be changed or, with `freeing`, given back to PyTorch."""

    def is_over(self) -> bool: ...


class _Use(weakref.ref[User]):
    storage: int | None


# Not a WeakKeyDictionary, which runs Python code when a key goes, and so would swallow Ctrl-C.
_uses: set[_Use] = set()


def storage_id(value: Any) -> int | None:
    """Of a storage, or of a tensor that a copy could use."""
    if isinstance(value, torch.UntypedStorage):
        return _torch.storage_key(value)
    tensor = _torch.local_shard(value) if _layout.is_distributed(value) else value
    if type(tensor) not in _layout.PLAIN_TYPES or not _torch.has_storage(tensor):
        return None
    return storage_id(tensor.untyped_storage())


def add(user: User, tensor: torch.Tensor) -> None:
    _wrap_pytorch()
    use = _Use(user, _uses.discard)
    use.storage = storage_id(tensor)
    _uses.add(use)


def remove(user: User) -> None:
    _uses.discard(_Use(user))


def _let_go(values: Iterable[object], *, freeing: bool = False) -> None:
    if _uses:
        storages = set(map(storage_id, values)) - {None}
        for use in _uses.copy():  # other threads may add and remove meanwhile
            if use.storage in storages and (user := use()) is not None:
                user.let_go(freeing=freeing)


def _waiting_first(method: Callable[..., Any], *, freeing: bool) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapped(owner: object, *args: Any, **kwargs: Any) -> Any:
        _let_go([owner], freeing=freeing)
        return method(owner, *args, **kwargs)

    return wrapped


def _noting_ends(synchronize: Callable[..., Any]) -> Callable[..., Any]:
    """A write right after it comes after the GPU's copies, which no poll may have seen end."""

    @functools.wraps(synchronize)
    def wrapped(*args: Any) -> None:
        synchronize(*args)
        for use in _uses.copy():
            if (user := use()) is not None:
                user.is_over()

    return wrapped


def _stepped(optimizer: torch.optim.Optimizer) -> Iterator[object]:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            yield parameter
            yield parameter.grad
    for state in optimizer.state.values():
        if type(state) is dict:  # any other may be in a bank
            yield from state.values()


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Fused optimizers, and those that write through `.data`, bump no version counter."""
    _let_go(_stepped(optimizer))


@functools.cache
def _wrap_pytorch() -> None:
    storage = torch.UntypedStorage
    for kind, name, freeing in (
        (torch.Tensor, "resize_", False),
        (torch.Tensor, "resize_as_", False),
        # `attach` may have given it methods of its own, which call the unwrapped ones.
        (torch.nn.Parameter, "resize_", False),
        (torch.nn.Parameter, "resize_as_", False),
        (storage, "resize_", True),
        *((storage, name, True) for name in _torch.SHARE_METHODS),
    ):
        setattr(kind, name, _waiting_first(getattr(kind, name), freeing=freeing))
    _torch.wrap_builtins(_noting_ends, *_torch.SYNCHRONIZE)
    register_optimizer_step_pre_hook(_before_step)


os.register_at_fork(after_in_child=_uses.clear)
