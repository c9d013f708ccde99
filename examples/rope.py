"""Rotary position embedding as one kernel, whose `input_index` finds each element's partner.

Run it with: python examples/rope.py
"""

from __future__ import annotations

import sys
from pathlib import Path

import torch

import mtier

ROPE = mtier.cuda.create_kernel((Path(__file__).parent / "kernels" / "rope.cu").read_text())
WIDTH = 128  # kWidth in rope.cu


def rope(
    x: torch.Tensor, positions: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor
) -> torch.Tensor:
    """`x` is [tokens, heads, WIDTH], and `positions` has each token's position."""
    out = torch.empty_like(x)
    torch.ops.mtier.elementwise(
        ROPE,
        *(out, None, None, None),
        *(x, x, cosines, sines),
        sideband_tensor=positions,
        sideband_value=x.shape[1],
    )
    return out


def main(device: str) -> None:
    frequencies = 10_000 ** -(torch.arange(0, WIDTH, 2, device=device) / WIDTH)
    angles = torch.arange(4096, device=device)[:, None] * frequencies
    x = torch.randn(200, 6, WIDTH, device=device).bfloat16()
    positions = torch.randint(len(angles), (len(x),), device=device)

    ours = rope(x, positions, angles.cos(), angles.sin())

    cosines, sines = angles.cos()[positions, None], angles.sin()[positions, None]
    first, second = x.float().chunk(2, dim=-1)
    theirs = torch.cat([first * cosines - second * sines, second * cosines + first * sines], dim=-1)
    torch.testing.assert_close(ours, theirs.bfloat16())
    print("The result matches PyTorch's.")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("The kernel compiles. Running it needs a GPU.")
    main("cuda")
