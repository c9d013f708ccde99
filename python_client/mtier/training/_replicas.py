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

from mtier import _torch
from mtier._weak import WeakSet
from mtier.training._util import instances_of


class Listener(Protocol):
    def before_replicating(self) -> None:
        """DDP is about to take parameters, which `replicated` already lists."""


listeners: WeakSet[Listener] = WeakSet()
#: By the wrapper, the parameters that it took. The program may have frozen them since.
_taken: dict[weakref.ref[nn.Module], list[nn.Parameter]] = {}


def _note(wrapper: nn.Module, parameters: Iterable[nn.Parameter]) -> None:
    _taken[weakref.ref(wrapper, _taken.pop)] = list(parameters)


@functools.cache
def _watch() -> None:
    kind: Any = DistributedDataParallel
    original = kind.__init__

    @functools.wraps(original)
    def init(wrapper: nn.Module, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        _note(wrapper, (p for p in module.parameters() if p.requires_grad))
        for listener in listeners:
            listener.before_replicating()
        original(wrapper, module, *args, **kwargs)

    kind.__init__ = init
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        for wrapper in instances_of(DistributedDataParallel):
            # DDP's native code has a reference to each that it took.
            _note(wrapper, (p for p in wrapper.parameters() if _torch.use_count(p) > 1))


def replicated() -> set[int]:
    """The ids of the parameters that any DDP wrapper has taken."""
    _watch()
    return {id(parameter) for each in list(_taken.values()) for parameter in each}


def any_replicated(parameters: Iterable[torch.Tensor]) -> bool:
    ids = set(map(id, parameters))
    if ids.isdisjoint(replicated()):
        return False
    gc.collect()  # a wrapper that the program has dropped may be in a cycle
    return not ids.isdisjoint(replicated())
