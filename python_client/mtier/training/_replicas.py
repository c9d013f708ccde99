"""Knows the parameters that DDP holds.

DDP hooks what lies behind a trainable parameter's object. Paging the parameter replaces that, and
so does making it ordinary again. DDP would then silently stop averaging its gradient.
"""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mtier._weak import WeakSet
from mtier.training._util import instances_of


class Listener(Protocol):
    def before_replicating(self) -> None:
        """DDP is about to take parameters, which `replicated` already lists."""


listeners: WeakSet[Listener] = WeakSet()
#: By the wrapper, the module that it wraps.
_modules: dict[weakref.ref[nn.Module], nn.Module] = {}


def _note(wrapper: nn.Module, module: nn.Module) -> None:
    _modules[weakref.ref(wrapper, _modules.pop)] = module


@functools.cache
def _watch() -> None:
    kind: Any = DistributedDataParallel
    original = kind.__init__

    @functools.wraps(original)
    def init(wrapper: nn.Module, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        _note(wrapper, module)
        for listener in listeners:
            listener.before_replicating()
        original(wrapper, module, *args, **kwargs)

    kind.__init__ = init
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        for wrapper in instances_of(DistributedDataParallel):
            _note(wrapper, getattr(wrapper, "module", nn.Module()))


def count_wrappers() -> int:
    return len(_modules)


def replicated() -> set[int]:
    """The ids of the trainable parameters of every DDP wrapper."""
    _watch()
    return {id(p) for each in list(_modules.values()) for p in each.parameters() if p.requires_grad}


def any_replicated(parameters: Iterable[torch.Tensor]) -> bool:
    trainable = {id(p) for p in parameters if p.requires_grad}
    if not trainable or trainable.isdisjoint(replicated()):
        return False
    gc.collect()  # a wrapper that the program has dropped may be in a cycle
    return not trainable.isdisjoint(replicated())
