"""Nested containers and plain values, as named tensors and a JSON text. Nothing is pickled.

In the text, null, booleans, strings, numbers and lists stand for themselves. Anything else is an
object with one key, which says what it is: {"tensor": "its.name"}, {"dict": [[key, value], ...]},
{"tuple": [...]}, {"int": hex}, {"float": repr}, {"complex": [real, imag]} or {"bytes": base64}.
A second text says which of the dicts and tuples are of a more special kind. See `_container_kinds`.
"""

from __future__ import annotations

import base64
import itertools
import json
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from mtier import _container_kinds, _layout, _torch
from mtier.errors import MTierDataLossError, MTierInvalidArgumentError, MTierUnsupportedError

_MAX_DEPTH = 64
_MAX_VALUES = 1 << 22
# What every JSON reader keeps exactly.
_MAX_PLAIN_INT = 1 << 53

Path = tuple[object, ...]


class Tree(NamedTuple):
    #: None for a flat dict of tensors.
    structure: str | None
    #: None if every dict and tuple is a plain one.
    kinds: str | None


def module_state(module: torch.nn.Module) -> dict[str, Any]:
    """Its state_dict, and the buffers that that leaves out."""
    state = module.state_dict()
    for prefix, owner in module.named_modules(remove_duplicate=False):
        for name in sorted(_torch.unsaved_buffers(owner)):
            if (buffer := _torch.buffers(owner).get(name)) is not None:
                state.setdefault(f"{prefix}.{name}" if prefix else name, buffer)
    return state


def _refusal(path: Path, why: str) -> MTierInvalidArgumentError:
    where = f" at {'.'.join(map(str, path))!r:.200}" if path else ""
    return MTierInvalidArgumentError(f"the value{where} {why}")


class _Flattener:
    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        #: For each dict and tuple, in the order in which they end.
        self.kinds: list[_container_kinds.Kind | None] = []
        self._values = 0

    def encode(self, value: object, path: Path) -> Any:
        self._values += 1
        if len(path) > _MAX_DEPTH or self._values > _MAX_VALUES:
            raise _refusal(
                path[:8],
                f"passes the limit of {_MAX_DEPTH} levels or {_MAX_VALUES:,} values. "
                "Does it contain itself? Put long lists of numbers in tensors",
            )
        if isinstance(value, torch.Tensor):
            return {"tensor": self._add(value, path)}
        if isinstance(value, torch.nn.Module):
            value = module_state(value)
        if isinstance(value, Mapping):
            pairs = [[self._key(k, path), self.encode(v, (*path, k))] for k, v in value.items()]
            return self._container(value, "dict", pairs)
        if isinstance(value, (list, tuple)):
            items = [self.encode(item, (*path, index)) for index, item in enumerate(value)]
            return items if isinstance(value, list) else self._container(value, "tuple", items)
        return self._scalar(value, path)

    def _container(self, value: object, tag: str, items: list[Any]) -> Any:
        self.kinds.append(_container_kinds.of(value))
        return {tag: items}

    def _key(self, key: object, path: Path) -> Any:
        if isinstance(key, tuple) and len(path) <= _MAX_DEPTH:
            return self._container(key, "tuple", [self._key(part, (*path, "key")) for part in key])
        return self._scalar(key, (*path, "key"))

    def _scalar(self, value: Any, path: Path) -> Any:
        if value is None or isinstance(value, (bool, str)):
            return value
        if isinstance(value, numbers.Integral):
            return int(value) if abs(int(value)) < _MAX_PLAIN_INT else {"int": hex(int(value))}
        if isinstance(value, numbers.Real) and not isinstance(value, numbers.Rational):
            return float(value) if math.isfinite(value) else {"float": repr(float(value))}
        if isinstance(value, complex):
            return {"complex": [self._scalar(part, path) for part in (value.real, value.imag)]}
        if isinstance(value, bytes):
            return {"bytes": base64.b64encode(value).decode()}
        raise _refusal(
            path,
            f"is a {type(value).__name__}, and nothing is pickled. Give tensors, modules, dicts, "
            "lists, tuples, numbers, text, bytes or None; for an optimizer, its state_dict()",
        )

    def _add(self, tensor: torch.Tensor, path: Path) -> str:
        if _layout.is_distributed(tensor):
            raise _refusal(path, "is a DTensor. Publish each rank's to_local() under its own name")
        name = wanted = ".".join(map(str, path))
        # libmtier takes only clean, distinct names; the text keeps the real keys.
        name = name.replace("\0", "\\0").encode(errors="backslashreplace").decode()
        while name in self.tensors:
            name += f"#{len(self.tensors)}"
        self.tensors[name] = _layout.plain(tensor, f"the tensor {wanted!r:.200}")
        return name


def _text(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def flatten(value: object) -> tuple[dict[str, torch.Tensor], Tree]:
    """The tensors by name, and the rest."""
    flattener = _Flattener()
    tree = flattener.encode(value, ())
    flat = {"dict": [[name, {"tensor": name}] for name in flattener.tensors]}
    special = [[number, *kind] for number, kind in enumerate(flattener.kinds) if kind]
    try:
        kinds = _text(special) if special else None
    except (TypeError, ValueError) as error:
        raise MTierInvalidArgumentError(
            f"a state_dict's _metadata is not plain JSON ({error!r:.200}). Publish dict() of it"
        ) from None
    return flattener.tensors, Tree(None if tree == flat else _text(tree), kinds)


def unflatten(tensors: Mapping[str, object], tree: Tree) -> Any:
    try:
        return _read(tensors, tree)
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise MTierDataLossError(
            "the share's metadata 'mtier.tree' or 'mtier.kinds' does not describe its tensors "
            f"({error!r:.200}). Publish it again"
        ) from None


def _read(tensors: Mapping[str, object], tree: Tree) -> Any:
    kinds = {number: kind for number, *kind in json.loads(tree.kinds or "[]")}
    counter = itertools.count()

    def container(plain: object) -> object:
        kind = kinds.get(next(counter))
        return plain if kind is None else _container_kinds.make(plain, *kind)

    if tree.structure is None:
        return container(tensors)
    readers: dict[str, Callable[[Any], object]] = {
        "tensor": tensors.__getitem__,
        "dict": lambda pairs: container(dict(pairs)),
        "tuple": lambda items: container(tuple(items)),
        "int": lambda digits: int(digits, 16),
        "float": float,
        "complex": lambda parts: complex(*parts),
        "bytes": base64.b64decode,
    }

    def read(tagged: dict[str, Any]) -> object:
        ((tag, body),) = tagged.items()
        if tag not in readers:
            raise MTierUnsupportedError(
                f"the share holds a {tag!r:.60}, which this mtier does not know. Upgrade it"
            )
        return readers[tag](body)

    return json.loads(tree.structure, object_hook=read)
