"""Gives a tensor that views a share on a GPU memory of its own, before it is written.

Such memory is read-only, and a GPU has no page faults by which to copy it. So a write must be seen
coming: a `ShareView` sees its own, and `_write_hooks` sees those to a model's tensors.
"""

from __future__ import annotations

import copy
import functools
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from mtier import _dynamo, _graphs, _torch
from mtier._aliases import is_strided, memory_of
from mtier._library import native
from mtier._weak import WeakSet
from mtier.errors import MTierInvalidArgumentError

_OPERATORS = "add and floordiv lshift mod mul or pow rshift sub truediv xor"
_IN_PLACE_OPERATORS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())}
_WRITE_NO_ELEMENT = {"requires_grad_", "detach_", "share_memory_"}


class _AttachedShare(NamedTuple):
    addresses: range
    attached_at: float


# This is no WeakKeyDictionary, whose callback is Python and can swallow a Ctrl-C.
_shares: dict[weakref.ref[native.Block], _AttachedShare] = {}
#: By storage, the tensors that must get one copy together.
_views: dict[int, WeakSet[torch.Tensor]] = {}


def _share_of(tensor: object) -> _AttachedShare | None:
    with _torch.no_torch_functions():
        if not (isinstance(tensor, torch.Tensor) and tensor.is_cuda and is_strided(tensor)):
            return None
        try:
            address = tensor.data_ptr()
        except RuntimeError:  # it is wrapped by a transform
            return None
    return next((share for share in _shares.copy().values() if address in share.addresses), None)


def track_view(tensor: torch.Tensor) -> bool:
    """Whether it views a share. If so, it will be copied together with its aliases."""
    if not (_shares and _share_of(tensor)):
        return False
    with _torch.no_torch_functions():
        _views.setdefault(memory_of(tensor), WeakSet()).add(tensor)
    return True


def copy_view(tensor: Any) -> None:
    if (share := _share_of(tensor)) is None:
        return
    if _graphs.count_on(tensor.device, since=share.attached_at):
        raise MTierInvalidArgumentError(
            "this tensor views a share in a gpu bank, so writing it gives it a new address, which "
            "a captured CUDA graph would not use. Call reset() on the graph, or attach with "
            "copy=True before capturing"
        )
    with _torch.no_torch_functions():
        track_view(tensor)
        memory, own = memory_of(tensor), tensor.untyped_storage().clone()
        # The set goes at once, since `swap_tensors` refuses a tensor that has a weak reference.
        for alias in _views.pop(memory):
            if memory_of(alias) == memory:
                with torch.inference_mode(alias.is_inference()):
                    place = own, alias.storage_offset(), alias.shape, alias.stride()
                    alias.data = alias.new_empty(0).set_(*place)
                if type(alias) is ShareView:
                    alias.__class__ = torch.Tensor  # type: ignore[assignment]
    torch.cuda.current_stream(tensor.device).synchronize()  # its next use may be on any stream


def copy_views(tensors: Iterable[object]) -> None:
    """Gives those of them that view a share memory of their own."""
    for tensor in tensors if _shares else ():
        copy_view(tensor)


def is_in_place(name: str) -> bool:
    is_method = name.endswith("_") and not name.endswith("__")
    return name in _IN_PLACE_OPERATORS or (is_method and name not in _WRITE_NO_ELEMENT)


def _flat(values: Iterable[object]) -> Iterator[object]:
    for value in values:
        yield from value if isinstance(value, (list, tuple)) else (value,)


def _written(function: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[object]:
    name = getattr(function, "__name__", "").partition(".")[0]  # an operator's ends in its overload
    arguments = [*args, *kwargs.values()]
    if name.startswith(_torch.FUSED_PREFIX) or kwargs.get("max_norm") is not None:
        return _flat(arguments)
    if is_in_place(name) or name in ("broadcast", "all_reduce") or kwargs.get("inplace"):
        return _flat(arguments[:1])
    return _flat([kwargs.get("out")])


class ShareView(torch.Tensor):
    """A view of a share in a gpu bank. At its first write it becomes a plain tensor, and a copy."""

    @classmethod
    @_dynamo.traced
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if _dynamo.is_tracing():
            with _torch.no_subclass_functions():
                return function(*args, **kwargs or {})
        return _call(function, types, args, kwargs or {})

    def mtier_source(self) -> torch.Tensor:
        """A plain view."""
        with _torch.no_subclass_functions():
            return _torch.make_subclass(torch.Tensor, self, self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.mtier_source().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        return copy.deepcopy(self.mtier_source(), memo)


def _call(function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    copy_views(_written(function, args, kwargs))
    # Compiled code first runs in a dispatch mode that refuses subclasses.
    is_operator = isinstance(function, _torch.Operator)
    if len(types) > 1 or (is_operator and _torch.in_dispatch_mode()):  # another handler comes next
        plain = functools.partial(_torch.tree_map_only, ShareView, ShareView.mtier_source)
        return function(*plain(args), **plain(kwargs))
    with _torch.no_subclass_functions():
        result = function(*args, **kwargs)
    for each in _flat([result]):
        if not any(each is argument for argument in args):
            guard(each)
    return result


def guard(view: Any) -> Any:
    """Makes a `ShareView` of a new plain tensor, if it views a share."""
    if type(view) is torch.Tensor and not _torch.in_dispatch_mode() and track_view(view):
        view.__class__ = ShareView
    return view


def add_share(block: native.Block, views: Iterable[torch.Tensor]) -> None:
    """`block` is a share in a gpu bank, which has just been attached."""
    addresses = range(block.address, block.address + block.size)
    _shares[weakref.ref(block, _shares.pop)] = _AttachedShare(addresses, time.monotonic())
    for memory in [memory for memory, tensors in _views.items() if not tensors]:
        del _views[memory]
    for view in views:
        guard(view)
