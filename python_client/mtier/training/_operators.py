"""What PyTorch's operators do to their operands, by their schemas."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from mtier import _torch
from mtier.training._storage import bytes_of
from mtier.training._util import in_buckets


def in_autocast() -> bool:
    """Autocast switches itself off while it casts, so only its depth shows that it is on."""
    depth: int = torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    return depth > 0


@functools.cache
def may_view(operator: Any) -> bool:
    """Whether it is made of others, and may or may not copy, as `reshape` is."""
    composite = _torch.has_kernel(operator, "CompositeImplicitAutograd")
    return operator.is_view and composite and not _torch.has_kernel(operator, "ADInplaceOrView")


@functools.cache
def always_views(operator: Any) -> bool:
    """Whether its results view its only tensor, whose elements it does not need."""
    tensors = [each for each in _torch.schema(operator).arguments if "Tensor" in str(each.type)]
    native = operator.namespace == "aten"
    return native and operator.is_view and len(tensors) == 1 and not may_view(operator)


def callers_autocast(operator: Any, on_gpu: bool) -> contextlib.AbstractContextManager[Any]:
    """Turns autocast back on for an operator that it skipped, so it reaches the inner operators."""
    whole = _torch.schema(operator).name == "aten::_transformer_encoder_layer_fwd"
    passed_over = (
        (whole or torch.is_inference_mode_enabled())
        and in_autocast()
        and not _torch.has_kernel(operator, "AutocastCUDA" if on_gpu else "AutocastCPU")
    )
    return _torch.callers_dispatch_state() if passed_over else contextlib.nullcontext()


@functools.cache
def before_setting_data(hook: Callable[[torch.Tensor, torch.Tensor], None]) -> object:
    """Runs `hook(tensor, data)` before `tensor.data = data`, if either is of a wrapper subclass.

    The assignment is no operator, but the check that it begins with is one.
    """
    check = _torch.aten("has_compatible_shallow_copy_type")

    def hooked(tensor: torch.Tensor, data: torch.Tensor) -> object:
        hook(tensor, data)
        return _torch.run_composite(check, tensor, data)

    library: Any = torch.library.Library
    registration = library("aten", "IMPL")
    registration.impl(check, hooked, "PythonTLSSnapshot")
    return registration


# PyTorch's own tree functions make cycles, which would keep each operand until a collection.
def tensors_in(values: Iterable[object]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(value)


def map_tensors(change: Callable[[Any], object], value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map_tensors(change, v) for v in value)
    return change(value) if isinstance(value, torch.Tensor) else value


@functools.cache
def _written_arguments(operator: Any) -> list[tuple[int, str]]:
    # The schemas of batch norms and of collectives leave their writes out.
    schema = _torch.schema(operator)
    collective = operator.namespace == "c10d" and schema.name != "c10d::send"
    return [
        (place, argument.name)
        for place, argument in enumerate(schema.arguments)
        if collective
        or (argument.name.startswith("running_") and "backward" not in schema.name)
        or (argument.alias_info and argument.alias_info.is_write)
    ]


def written(operator: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[torch.Tensor]:
    places = _written_arguments(operator)
    return tensors_in(args[at] if at < len(args) else kwargs.get(name) for at, name in places)


@functools.cache
def is_foreach(operator: Any) -> bool:
    """Whether it does the same to each member of its lists, whatever the others are."""
    fused = ("adam_", "adamw_", "adagrad_", "sgd_")
    name: str = _torch.schema(operator).name
    each = name.startswith("aten::_foreach_") or name.removeprefix("aten::_fused_") in fused
    each |= name == "aten::_amp_foreach_non_finite_check_and_unscale_"
    return each and not any(argument.is_out for argument in _torch.schema(operator).arguments)


def split_foreach(args: Any, most_bytes: float) -> Iterator[list[Any]]:
    """The arguments of calls that together do what one `foreach` call does with these."""
    lists = [value for value in args if isinstance(value, (list, tuple)) and value]
    if len(set(map(len, lists))) != 1:  # PyTorch will say what is wrong
        yield list(args)
        return

    def has_each(value: Any) -> bool:
        is_scalars = isinstance(value, torch.Tensor) and value.shape == (len(lists[0]),)
        return is_scalars or isinstance(value, (list, tuple))

    sizes = (sum(map(bytes_of, members)) for members in zip(*lists))
    for bucket in in_buckets(enumerate(sizes), most_bytes):
        yield [value[bucket[0] : bucket[-1] + 1] if has_each(value) else value for value in args]
