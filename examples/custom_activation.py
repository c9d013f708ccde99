"""SwiGLU as one kernel forward and one backward, checked against PyTorch's own operations.

Run it with: python examples/custom_activation.py
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import torch

import mtier

KERNELS = Path(__file__).parent / "kernels"
FORWARD = mtier.cuda.create_kernel((KERNELS / "swiglu.cu").read_text())
BACKWARD = mtier.cuda.create_kernel((KERNELS / "swiglu_backward.cu").read_text())


class SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        gate, up = gate.contiguous(), up.contiguous()
        ctx.save_for_backward(gate, up)
        out = torch.empty_like(gate)
        torch.ops.mtier.elementwise(FORWARD, out, None, None, None, gate, up, None, None)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        gate, up = ctx.saved_tensors
        outs = torch.empty_like(gate), torch.empty_like(up)
        ins = gradient.contiguous(), gate, up
        torch.ops.mtier.elementwise(BACKWARD, *outs, None, None, *ins, None)
        return outs


def main(device: str) -> None:
    gate, up, gradient = torch.randn(3, 64, 1000, device=device).bfloat16().unbind()
    inputs = gate.requires_grad_(), up.requires_grad_()
    ours = SwiGlu.apply(gate, up)  # type: ignore[no-untyped-call]
    theirs = (torch.nn.functional.silu(gate.float()) * up.float()).bfloat16()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        torch.autograd.grad(ours, inputs, gradient), torch.autograd.grad(theirs, inputs, gradient)
    )
    print("The result and both gradients match PyTorch's.")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("The kernels compile. Running them needs a GPU.")
    main("cuda")
