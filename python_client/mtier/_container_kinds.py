"""The standard kinds of dict and tuple, as a name and a detail that JSON can hold."""

from __future__ import annotations

import collections
import sys
from typing import Any

import torch

from mtier import _torch

Kind = tuple[str, Any]

_FACTORIES = {
    factory.__name__: factory
    for factory in (
        *(bool, int, float, complex, str, bytes, list, tuple, set, frozenset, dict),
        *(collections.OrderedDict, collections.Counter, collections.deque),
    )
}


def of(value: Any) -> Kind | None:
    """None for a plain dict or tuple, and for what is to come back as one."""
    if isinstance(value, collections.OrderedDict):
        return "OrderedDict", getattr(value, _torch.METADATA, None)
    if isinstance(value, collections.Counter):
        return "Counter", None
    if isinstance(value, collections.defaultdict):
        names = (name for name, each in _FACTORIES.items() if each is value.default_factory)
        name = next(names, None)
        return ("defaultdict", name) if name or value.default_factory is None else None
    if isinstance(value, torch.Size):
        return "Size", None
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "namedtuple", [type(value).__module__, type(value).__name__, value._fields]
    return None


def _named_tuple(module: str, name: str, fields: list[str]) -> Any:
    """The program's own class, if it has imported that. Nothing is imported for a share."""
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    is_tuple = isinstance(found, type) and issubclass(found, tuple)
    if is_tuple and getattr(found, "_fields", None) == tuple(fields):
        return found
    return collections.namedtuple(name, fields, rename=True)  # noqa: PYI024 (a field may be "_1")


def make(plain: Any, name: str, detail: Any) -> Any:
    """A kind that only a later mtier knows stays plain."""
    if name == "OrderedDict":
        ordered: Any = collections.OrderedDict(plain)
        if detail is not None:
            setattr(ordered, _torch.METADATA, collections.OrderedDict(detail))
        return ordered
    if name == "Counter":
        return collections.Counter(plain)
    if name == "defaultdict":
        return collections.defaultdict(_FACTORIES.get(detail), plain)
    if name == "Size":
        return torch.Size(plain)
    return tuple.__new__(_named_tuple(*detail), plain) if name == "namedtuple" else plain
