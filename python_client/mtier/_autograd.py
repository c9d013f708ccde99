"""Carries gradients back through a bank, as `.cpu()` and `.cuda()` carry them between devices.

A block's *history* is a flat tensor with an element for each of the block's, and no memory for
them. It stands for the stored data in autograd's graph.
"""

from __future__ import annotations

from typing import Any

import torch

from mtier import _layout
from mtier._layout import Place


class MTierOffload(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, earlier: torch.Tensor | None, source: torch.Tensor, place: Place, count: int
    ) -> torch.Tensor:
        ctx.place, ctx.device = place, source.device
        device = source.device if earlier is None else earlier.device
        return torch.empty_strided((count,), (0,), dtype=source.dtype, device=device)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        earlier = source = None
        if ctx.needs_input_grad[0]:
            earlier = grad.clone()
            ctx.place.view(earlier).zero_()
        if ctx.needs_input_grad[1]:
            source = ctx.place.view(grad.contiguous()).to(ctx.device)
        return earlier, source, None, None


class MTierPrefetch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, history: torch.Tensor, place: Place, result: list[torch.Tensor]
    ) -> torch.Tensor:
        """The result is in a list, or autograd would return a view that cannot be written."""
        ctx.place, ctx.count, ctx.device = place, len(history), history.device
        return result[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        flat = torch.zeros(ctx.count, dtype=grad.dtype, device=ctx.device)
        ctx.place.view(flat).copy_(grad)
        return flat, None, None


def after_write(
    earlier: torch.Tensor | None, source: torch.Tensor, place: Place, count: int
) -> torch.Tensor | None:
    """The history of a block of `count` elements, once `source` is at `place` in it."""
    if not torch.is_grad_enabled():
        return earlier
    if place.shape.numel() == count:
        earlier = None
    if earlier is None and source.is_leaf:
        return None
    local: Any = source.detach() if source.is_leaf else source
    local = local.to_local() if _layout.is_distributed(local) else local
    history: torch.Tensor = MTierOffload.apply(  # type: ignore[no-untyped-call]
        earlier, local, place, count
    )
    return history


def attached(result: torch.Tensor, history: torch.Tensor, place: Place) -> torch.Tensor:
    """`result`, which is or will be what lies at `place`, as a part of the graph in grad mode."""
    joined: torch.Tensor = MTierPrefetch.apply(history, place, [result])  # type: ignore[no-untyped-call]
    return joined
