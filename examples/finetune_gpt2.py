"""Fine-tunes pretrained GPT-2 with its activations and optimizer state in a bank, then without.

Run it with: mtierctl run -- python examples/finetune_gpt2.py
It needs the transformers package, and downloads GPT-2 (550 MB) the first time. Several runs can
share one daemon.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import mtier

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def peak_since_last() -> int:
    """The most memory in use since the last call: on the GPU, or else resident in RAM."""
    if DEVICE == "cuda":
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
    else:
        peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
        Path("/proc/self/clear_refs").write_text("5")
    return peak


def fine_tune(name: str, tokens: torch.Tensor, steps: int, bank: str | None) -> list[float]:
    """With no bank, this is plain PyTorch."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name)
    model.to(DEVICE).train()
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    offloading: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
    if bank is not None:
        optimizer = mtier.OffloadOptimizer(optimizer, bank)
        offloading = mtier.offload_activations(bank)

    torch.manual_seed(0)
    peak_since_last()
    losses, start = [], time.perf_counter()
    for _ in range(steps):
        with offloading:
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print(
        f"{'plain' if bank is None else 'mtier'}: {peak_since_last() / 2**30:.2f} GiB at the peak, "
        f"{(time.perf_counter() - start) / steps:.1f} s a step, losses",
        *(f"{loss:.4f}" for loss in losses),
    )
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--length", type=int, default=512, help="tokens in each of two sequences")
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    # Some GPU kernels would otherwise differ from one run to the next, with or without mtier.
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(DEVICE == "cuda")
    torch.ones(1).tanh().sqrt()  # MKL's first calls can be inexact if several threads make them

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(arguments.model)
    text = tokenizer(Path(__file__).read_text(), verbose=False).input_ids
    tokens = torch.tensor([text[: arguments.length], text[-arguments.length :]], device=DEVICE)
    # Offloading CPU tensors to RAM would save nothing, so they go to the disk bank.
    bank = mtier.banks()[0 if DEVICE == "cuda" else -1].name
    ours, plain = (fine_tune(arguments.model, tokens, arguments.steps, b) for b in (bank, None))
    if ours != plain:
        sys.exit("The losses differ.")
    print("The losses are equal, bit for bit.")


if __name__ == "__main__":
    main()
