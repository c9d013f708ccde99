"""Three processes train a transformer each, keeping its state in one daemon's banks between steps.

After each step a process offloads its weights and optimizer state, wipes its own copies, fetches
them back, and checks every bit.
"""

from __future__ import annotations

import multiprocessing
import os
import subprocess
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

import torch

import mtier

JOBS = 3
STEPS = 4
VOCABULARY = 8192
WIDTH = 384


def transformer() -> torch.nn.Module:
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 6, 4 * WIDTH, batch_first=True)
    return torch.nn.Sequential(
        torch.nn.Embedding(VOCABULARY, WIDTH),
        torch.nn.TransformerEncoder(layer, 4),
        torch.nn.Linear(WIDTH, VOCABULARY),
    )


def train(job: int, device: str, parent: Connection) -> None:
    os.environ["MTIER_JOB"] = f"trainer-{job}"
    torch.manual_seed(job)
    torch.set_num_threads(max(1, torch.get_num_threads() // JOBS))
    model = transformer().to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(STEPS):
        tokens = torch.randint(VOCABULARY, (2, 33), device=device)
        logits = model(tokens[:, :-1]).transpose(1, 2)
        torch.nn.functional.cross_entropy(logits, tokens[:, 1:]).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        optimizer.zero_grad()

        state = [p.data for p in model.parameters()]
        state += [t for own in optimizer.state.values() for t in own.values()]
        expected = [tensor.clone() for tensor in state]
        last = step == STEPS - 1
        if last:  # the rates are taken one process at a time
            parent.send("ready")
            parent.recv()
        if device == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        remotes = mtier.offload_many(state)
        offloading = time.perf_counter() - start
        for tensor in state:
            tensor.zero_()
        start = time.perf_counter()
        mtier.prefetch_many(remotes, state, reuse=last)
        prefetching = time.perf_counter() - start
        if not all(map(torch.equal, state, expected)):
            sys.exit(f"trainer-{job}: a tensor came back changed")

    size = sum(remote.size for remote in remotes)
    parent.send(
        f"trainer-{job}: {len(state)} tensors, {size / 2**20:.0f} MiB, equal bit for bit after "
        f"each of {STEPS} steps; offload {size / offloading / 1e9:.1f} GB/s, "
        f"prefetch {size / prefetching / 1e9:.1f} GB/s"
    )
    parent.recv()  # the tensors are held until mtierctl has shown them


def mtierctl(verb: str) -> None:
    print(f"\n$ mtierctl {verb}", flush=True)
    path = os.pathsep.join([str(Path(sys.prefix, "bin")), os.environ["PATH"]])
    subprocess.run(["mtierctl", verb], env={**os.environ, "PATH": path}, check=True)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(
        f"Training {JOBS} transformers on the {'GPU' if device == 'cuda' else 'CPU'}.\n", flush=True
    )
    context = multiprocessing.get_context("spawn")
    with mtier.local_daemon("name=ram,kind=host,size=1GiB"):
        jobs = []
        for job in range(JOBS):
            ours, theirs = context.Pipe()
            process = context.Process(target=train, args=(job, device, theirs), daemon=True)
            process.start()
            theirs.close()
            jobs.append((process, ours))
        try:
            for _, pipe in jobs:
                pipe.recv()
            for _, pipe in jobs:
                pipe.send("go")
                print(pipe.recv())
        except EOFError:
            sys.exit("A trainer failed; see above.")
        mtierctl("status")
        mtierctl("clients")
        for process, pipe in jobs:
            pipe.send("done")
            process.join()


if __name__ == "__main__":
    main()
