"""Trains a model whose embedding lives in a bank, and so takes none of the GPU's memory.

Run it with: mtierctl run -- python examples/embedding_in_bank.py

A step touches only the rows that it looks up, so with sparse gradients little data moves.
"""

from __future__ import annotations

import sys

import torch

import mtier

ROWS, WIDTH = 200_000, 256


def train(embedding: torch.nn.Embedding, device: str) -> list[float]:
    torch.manual_seed(0)
    torch.nn.init.normal_(embedding.weight)
    model = torch.nn.Sequential(embedding, torch.nn.Linear(WIDTH, 1, device=device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    rows = torch.randperm(ROWS, device=device)[:512]
    losses = []
    for _ in range(5):
        loss = (model(rows) - 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(device: str) -> None:
    pool = mtier.cuda.mem_pool()  # in the nearest host bank, unless you name another bank
    with torch.cuda.use_mem_pool(pool):
        in_bank = torch.nn.Embedding(ROWS, WIDTH, sparse=True, device=device)
    print(f"The embedding takes {mtier.memory.active_memory() >> 20} MiB of a bank.")

    plain = torch.nn.Embedding(ROWS, WIDTH, sparse=True, device=device)
    if train(in_bank, device) != train(plain, device):
        sys.exit("The losses differ.")
    print("The losses equal those with the embedding on the GPU.")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This example needs a GPU.")
    main("cuda")
