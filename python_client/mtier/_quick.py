"""Blocking copies of many ordinary CPU tensors, at a few microseconds each."""

from __future__ import annotations

import array
import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mtier import _abi, _cuda, _layout, _transfer
from mtier._block import Block

_IS_CPU, _IS_NESTED, _DTYPE, _SHAPE, _ID = map(
    operator.attrgetter, ("is_cpu", "is_nested", "dtype", "shape", "id")
)


class Columns(NamedTuple):
    """What is known of each of some tensors."""

    addresses: list[int]
    sizes: list[int]
    shapes: list[torch.Size]
    strides: list[_layout.Strides]
    dtypes: list[torch.dtype]


def survey(tensors: Sequence[Tensor]) -> Columns | None:
    """None unless all pass `simple_bytes`. A column at a time, it runs no Python for each."""
    if (
        not tensors
        or not _layout.PLAIN_TYPES.issuperset(map(type, tensors))
        or not all(map(_IS_CPU, tensors))
        or any(map(_IS_NESTED, tensors))
    ):
        return None
    dtypes = list(map(_DTYPE, tensors))
    try:
        addresses = list(map(Tensor.data_ptr, tensors))
        item_sizes = list(map(_layout.SIMPLE_DTYPES.__getitem__, dtypes))
    except (RuntimeError, KeyError):
        return None
    shapes = list(map(_SHAPE, tensors))
    sizes = list(map(operator.mul, map(torch.Size.numel, shapes), item_sizes))
    without_storage = map(operator.mul, map(Tensor.storage_offset, tensors), item_sizes)
    if (
        not all(sizes)
        or any(map(operator.eq, addresses, without_storage))
        or not all(map(Tensor.is_contiguous, tensors))
        or any(map(Tensor.is_neg, tensors))
        or (_cuda.in_use() and any(map(Tensor.is_pinned, tensors)))
    ):
        return None
    return Columns(addresses, sizes, shapes, list(map(Tensor.stride, tensors)), dtypes)


@contextlib.contextmanager
def moving(
    function: str,
    blocks: Sequence[Block],
    offsets: Sequence[int],
    tensors: Sequence[Tensor],
    columns: Columns,
) -> Iterator[None]:
    """The copies run beside the body, and are waited for after it.

    The blocks are one client's, and have no views.
    """
    spans = array.array("Q", bytes(_abi.SPAN.size * len(blocks)))
    fields = (list(map(_ID, blocks)), offsets, columns.addresses, columns.sizes)
    for field, values in enumerate(fields):
        spans[field::4] = array.array("Q", values)
    held = list(tensors)
    try:
        transfer = _transfer.start(
            blocks[0].client,
            function,
            spans.tobytes(),
            device=_abi.HOST,
            streams=(),
            tensors=held,
            inline=True,
        )
        if transfer.handle:
            _note(blocks, transfer)
        yield
        transfer.wait()
    except BaseException:
        # After an interrupt the copy goes on, and the caller may give its tensors other memory.
        held[:] = [tensor.detach() for tensor in held]
        raise


def _note(blocks: Sequence[Block], transfer: _transfer.Transfer) -> None:
    """Apart, so that no traceback holds the last block."""
    for block in blocks:
        block.last = transfer
