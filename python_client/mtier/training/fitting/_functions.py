"""What each of PyTorch's functions may do to its tensors. Any that is not known may write them."""

from __future__ import annotations

import enum
import functools
from typing import Any

import torch

from mtier import _torch


class Effect(enum.Enum):
    #: It makes a view, or gives a fact such as a size.
    NONE = enum.auto()
    READS = enum.auto()
    #: It only reads, and gives the same bits each time.
    COMPUTES = enum.auto()
    #: The same, but the result replaces its first argument.
    UPDATES = enum.auto()
    #: It computes, but may write any tensor but the first, as batch norm does its statistics.
    NORMALIZES = enum.auto()
    WRITES_FIRST = enum.auto()
    WRITES = enum.auto()
    #: It gives out a way to write that cannot be watched.
    EXPOSES = enum.auto()


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: The result of these may be far larger than their operands.
PRODUCTS = _names("linear matmul mm bmm addmm baddbmm einsum scaled_dot_product_attention")
#: These draw random numbers.
RANDOM = _names(
    "dropout dropout1d dropout2d dropout3d alpha_dropout scaled_dot_product_attention "
    "multi_head_attention_forward"
)
# Besides these, PyTorch's elementwise operators compute. Those that add atomically, as a
# transposed convolution or `index_add` may, must never be listed.
_COMPUTING = PRODUCTS | RANDOM
_COMPUTING |= _names(
    "conv1d conv2d conv3d layer_norm rms_norm group_norm normalize softmax log_softmax "
    "gelu silu mish elu leaky_relu relu6 hardtanh hardswish hardsigmoid softplus glu "
    "max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d interpolate "
    "sum mean cat concat stack pad repeat flip roll tril triu masked_fill where "
    "to type type_as float half bfloat16 double contiguous reshape reshape_as flatten clone "
    "__rsub__ __rdiv__ __rpow__ __rmatmul__ __invert__"
)
_FACTS = _names(
    "size dim stride numel element_size is_contiguous is_floating_point is_complex unflatten "
    "requires_grad_ register_hook retain_grad __len__ __hash__ _set_grad_enabled"
)
_READING = _names("__getitem__ __bool__ __int__ __float__ __index__ __repr__ __iter__ tolist cpu")
_EXPOSING = _names(
    "data data_ptr untyped_storage storage numpy set_ __array__ __dlpack__ __cuda_array_interface__"
)


def name_of(function: Any) -> str:
    """That of an attribute, for its getter or setter. It is empty unless PyTorch defines it."""
    name: str = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = function.__self__
        return str(getattr(attribute, "fget", attribute).__name__)
    module = getattr(getattr(function, "__objclass__", function), "__module__", None) or ""
    is_operator = hasattr(function, "overloads") or isinstance(function, _torch.Operator)
    return name if module.partition(".")[0] == "torch" and not is_operator else ""


def _overloads(name: str) -> list[Any]:
    """Those of the operator with this name that work on tensors, and have no `out`."""
    if not name or name.startswith("__") or not hasattr(torch.ops.aten, name):
        return []
    packet = getattr(torch.ops.aten, name)
    return [
        each
        for each in (getattr(packet, overload) for overload in packet.overloads())
        if _torch.is_dispatched(each) and not any(a.is_out for a in _torch.schema(each).arguments)
    ]


def _computes(name: str) -> bool:
    tags = {tag for each in _overloads(name) for tag in each.tags}
    elementwise = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return name in _COMPUTING or elementwise


def _effect_by_schema(name: str) -> Effect:
    overloads = _overloads(name)
    arguments = [argument for each in overloads for argument in _torch.schema(each).arguments]
    if not overloads or any(
        each.name.startswith("running_") or (each.alias_info and each.alias_info.is_write)
        for each in arguments
    ):
        return Effect.WRITES
    return Effect.NONE if all(each.is_view for each in overloads) else Effect.READS


@functools.lru_cache(maxsize=4096)
def effect_of(function: Any) -> tuple[Effect, str]:
    """Also returns its name. The arguments `out` and `inplace` are not considered."""
    name = name_of(function)
    if name in _EXPOSING:
        return Effect.EXPOSES, name
    if name in _FACTS or getattr(function, "__name__", "") in ("__get__", "__set__"):
        return Effect.NONE, name
    if name == "__setitem__" or (name.endswith("_") and not name.startswith("_")):
        name = name.removesuffix("_")
        return Effect.UPDATES if _computes(name) else Effect.WRITES_FIRST, name
    if name == "batch_norm":
        return Effect.NORMALIZES, name
    if name in _READING:
        return Effect.READS, name
    return Effect.COMPUTES if _computes(name) else _effect_by_schema(name), name
