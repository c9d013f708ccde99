"""Blocking copies of many ordinary CPU tensors, at a few microseconds each."""

from __future__ import annotations

import array
import contextlib
from collections.abc import Iterator, Sequence

import torch

from mtier import _abi, _transfer
from mtier._block import Block


@contextlib.contextmanager
def moving(
    function: str,
    blocks: Sequence[Block],
    offsets: Sequence[int],
    tensors: Sequence[torch.Tensor],
    places: Sequence[tuple[int, int]],
) -> Iterator[None]:
    """The copies run beside the body, and are waited for after it.

    `places` are the tensors' `simple_bytes`. The blocks are one client's, and have no views.
    """
    spans = array.array("Q", bytes(_abi.SPAN.size * len(blocks)))
    for field, values in enumerate([[block.id for block in blocks], offsets, *zip(*places)]):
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
