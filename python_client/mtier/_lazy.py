"""What `attach` gives for a disk or dpu share: containers that read a tensor when it is used."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from mtier import _torch


class LazyValue:
    """A value that is made when first asked for. Every thread gets the same one."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    def get(self) -> Any:
        own = vars(self)
        return own["value"] if "value" in own else own.setdefault("value", self._make())

    def __repr__(self) -> str:
        return "<not read yet>"


class LazyDict(dict[Any, Any]):  # noqa: PLW1641 (no dict has a hash)
    """A real dict, since PyTorch's loaders ask for one."""

    def __getitem__(self, key: Any) -> Any:
        value = super().__getitem__(key)
        if type(value) is LazyValue:
            value = self[key] = value.get()
        return value

    def __iter__(self) -> Iterator[Any]:
        # Only with this overridden do dict(x), update(x) and ** go through __getitem__.
        return super().__iter__()

    def copy(self) -> Any:
        return type(self)(super().items())

    def pop(self, key: Any, *default: Any) -> Any:
        self.get(key)  # first, so that a failed read removes nothing
        return super().pop(key, *default)

    def popitem(self, last: bool = True) -> tuple[Any, Any]:
        if not self:
            raise KeyError("the dict is empty")
        key = next(reversed(self) if last else iter(self))
        return key, self.pop(key)

    def __reduce__(self) -> tuple[Any, ...]:
        # What a weights_only load accepts, which a call of `dict` is not.
        return collections.OrderedDict, (), vars(self) or None, None, iter(self.items())

    def __ne__(self, other: object) -> bool:
        return not self == other

    # These are written in terms of __getitem__.
    __eq__ = Mapping.__eq__
    get: Any = Mapping.get
    items: Any = Mapping.items
    values: Any = Mapping.values
    setdefault: Any = MutableMapping.setdefault


class LazyOrderedDict(LazyDict, collections.OrderedDict[Any, Any]):
    __repr__ = dict.__repr__  # which reads nothing


_LAZY_FORMS: dict[type, type] = {dict: LazyDict, collections.OrderedDict: LazyOrderedDict}

_torch.walk_like(LazyDict, dict)
_torch.walk_like(LazyOrderedDict, collections.OrderedDict)


def _is_unread(value: Any) -> bool:
    if isinstance(value, (dict, list, tuple)):
        return any(map(_is_unread, value.values() if isinstance(value, dict) else value))
    return type(value) is LazyValue


def as_lazy_state(value: Any) -> Any:
    """Hides each `LazyValue`: one in a dict is read when its key is used, and any other now."""
    if type(value) is LazyValue:
        return value.get()
    if not _is_unread(value):
        return value
    if type(value) in _LAZY_FORMS:
        lazy = _LAZY_FORMS[type(value)]((key, _deferred(item)) for key, item in value.items())
        vars(lazy).update(getattr(value, "__dict__", ()))
        return lazy
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(as_lazy_state, value))
    if isinstance(value, list):
        return list(map(as_lazy_state, value))
    filled = value.copy()  # a Counter or a defaultdict
    dict.update(filled, {key: as_lazy_state(item) for key, item in value.items()})
    return filled


def _deferred(value: Any) -> Any:
    if type(value) is LazyValue:
        return value
    waits = type(value) not in _LAZY_FORMS and _is_unread(value)
    return LazyValue(functools.partial(as_lazy_state, value)) if waits else as_lazy_state(value)
