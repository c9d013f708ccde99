"""Which tensors can be moved, and how their elements lie in memory.

A transfer copies bytes, so both of its ends must be dense, with the dimensions in the same order.
Strides are in elements.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from mtier import _cuda, _torch
from mtier.errors import MTierInvalidArgumentError

Strides = tuple[int, ...]

PLAIN_TYPES: set[type] = {torch.Tensor, torch.nn.Parameter}

_MAX_RUNS = 1 << 24
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Place(NamedTuple):
    """Where a tensor's elements lie among those of a dense one."""

    shape: torch.Size
    strides: Strides
    first: int

    def view(self, dense: torch.Tensor) -> torch.Tensor:
        return dense.as_strided(self.shape, self.strides, dense.storage_offset() + self.first)


def _has_memory(tensor: torch.Tensor) -> bool:
    """False once its storage has been resized to nothing, as FSDP does."""
    return tensor.data_ptr() != tensor.storage_offset() * tensor.element_size()


def is_distributed(value: object) -> bool:
    return type(value) not in PLAIN_TYPES and _torch.is_dtensor(value)


def _local(tensor: Any) -> Any:
    """A DTensor's own shard."""
    if is_distributed(tensor):
        tensor = _torch.local_shard(tensor)
    if _torch.is_async_collective(tensor):
        tensor = tensor.trigger_wait()
    return tensor


def _obstacle(tensor: torch.Tensor) -> str | None:
    if type(tensor) not in PLAIN_TYPES:
        return (
            f"is a {type(tensor).__name__}, and would not come back as one. "
            "Pass the plain tensors that it holds"
        )
    if tensor.layout is not torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else str(tensor.layout)
        return f"is {kind}, not strided. Pass its values and indices, or a dense copy"
    if tensor.is_quantized:
        return "is quantized, and its scales would be lost. Pass its int_repr()"
    if not (tensor.is_cpu or tensor.is_cuda):
        return f"is on the device {tensor.device}. Only CPU and CUDA tensors have bytes to move"
    try:
        if tensor.numel() and not _has_memory(tensor):
            return "has no memory: its storage was freed. Resize the storage first"
    except RuntimeError as error:
        return f"has no memory of its own ({error}). Use mtier outside vmap and other transforms"
    return None


def check_movable(tensor: torch.Tensor, name: str) -> None:
    if obstacle := _obstacle(tensor):
        raise MTierInvalidArgumentError(f"{name} {obstacle}") from None


def plain(value: object, name: str) -> torch.Tensor:
    """A strided CPU or CUDA tensor with the values of `value`, outside any autograd graph."""
    local = value if type(value) in PLAIN_TYPES else _local(value)
    # A helper's tensor has no memory of its own, and gives its values by this method.
    values = getattr(type(local), "mtier_source", None)
    return writable(local if values is None else values(local), name)


def writable(value: object, name: str) -> torch.Tensor:
    """The same, over the very memory of `value`."""
    tensor = value if type(value) in PLAIN_TYPES else _local(value)
    if not isinstance(tensor, torch.Tensor):
        raise MTierInvalidArgumentError(f"{name} is a {type(value).__name__}. Give a torch.Tensor")
    check_movable(tensor, name)
    # It also keeps the storage alive if the caller gives the original another.
    return tensor.detach()


@functools.cache
def item_size(dtype: torch.dtype) -> int:
    return torch.empty(0, dtype=dtype, device=_cuda.CPU).element_size()


def is_quantized(dtype: torch.dtype) -> bool:
    """A plain tensor of such a type crashes PyTorch."""
    return str(dtype).startswith("torch.q")


def _dimension_order(strides: Strides) -> list[int]:
    """Outermost first. A broadcast dimension has no place in memory, and keeps its position."""
    placed = iter(sorted((d for d, s in enumerate(strides) if s), key=lambda d: -strides[d]))
    return [next(placed) if stride else dimension for dimension, stride in enumerate(strides)]


def alike(shape: Sequence[int], one: Strides, other: Strides) -> bool:
    """Whether both put each element in the same place."""
    return one == other or 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, one, other))


def dense(shape: Sequence[int], strides: Strides) -> Strides:
    """Strides with the same dimension order and no gaps: these very ones, if they have none."""
    packed = [0] * len(shape)
    step = 1
    for dimension in reversed(_dimension_order(strides)):
        packed[dimension] = step
        step *= max(shape[dimension], 1)
    return strides if alike(shape, strides, tuple(packed)) else tuple(packed)


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether its elements are too many for the memory that they span."""
    shape, strides = tensor.shape, tensor.stride()
    return tensor.numel() > extent(shape, strides) or (
        0 not in shape and any(n > 1 and stride == 0 for n, stride in zip(shape, strides))
    )


def is_laid_out(tensor: torch.Tensor, strides: Strides) -> bool:
    """Whether its bytes are those of a tensor with these strides."""
    return not (tensor.is_conj() or tensor.is_neg()) and alike(
        tensor.shape, tensor.stride(), strides
    )


def copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """`copy_`, keeping every bit if the types agree, also types that have no kernels."""
    integer = _INTEGERS.get(source.element_size())
    lazy = target.is_conj() or target.is_neg() or source.is_conj() or source.is_neg()
    # The target may have been made in inference mode, and this may run outside it.
    with _torch.inference_mode(True):
        if lazy and target.dtype is not source.dtype:
            # Between float32 and float16 on a CPU, copy_ loses the negative bit.
            target.copy_(source.resolve_neg().to(target.dtype))
        elif integer is None or lazy or target.dtype is not source.dtype:
            target.copy_(source)
        else:
            target.view(integer).copy_(source.view(integer))


def extent(shape: Sequence[int], strides: Strides) -> int:
    """How many elements lie from the first to the last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides))


def runs(shape: torch.Size, strides: Strides, width: int) -> tuple[int, list[tuple[int, int]]]:
    """How many elements lie side by side, and the counts and byte strides by which that repeats."""
    count = shape.numel()
    if count == extent(shape, strides):
        return count, []
    outer = [d for d in _dimension_order(strides) if shape[d] > 1]
    run = 1
    while strides[outer[-1]] == run:
        run *= shape[outer.pop()]
    if count // run > _MAX_RUNS:
        raise MTierInvalidArgumentError(
            f"this part lies in {count // run} pieces, and the limit is {_MAX_RUNS}. "
            "Offload a contiguous tensor, or move the whole"
        )
    return run, [(shape[dimension], strides[dimension] * width) for dimension in outer]
