"""Two processes train a small transformer in 40% of the memory that it needs, with one daemon.

Each first trains with plain PyTorch, and compares the memory, the time and the losses.
"""

from __future__ import annotations

import multiprocessing
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import mtier

JOBS = 2
STEPS = 5
PART = 0.4
VOCABULARY = 1024
WIDTH = 256
LAYERS = 6


class Run(NamedTuple):
    losses: list[float]
    step_seconds: float
    peak_bytes: int
    plan: str


def transformer() -> nn.Module:
    layer = nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, batch_first=True, norm_first=True)
    return nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH),
        nn.TransformerEncoder(layer, LAYERS, enable_nested_tensor=False),
        nn.Linear(WIDTH, VOCABULARY),
    )


def peak_since_last(device: str) -> int:
    """The most memory in use since the last call: on the GPU, or else resident in RAM."""
    if device == "cuda":
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    Path("/proc/self/clear_refs").write_text("5")
    return peak


def stopwatch(device: str) -> Callable[[], float]:
    """Returns a function that gives the seconds since this call. On a GPU, it uses CUDA events."""
    if device == "cpu":
        began = time.perf_counter()
        return lambda: time.perf_counter() - began
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    start.record()

    def seconds() -> float:
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    return seconds


def train(seed: int, device: str, budget: int | None, midway: Callable[[], None]) -> Run:
    """With no budget, this is plain PyTorch."""
    torch.manual_seed(seed)
    model = transformer().to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    fitted = None if budget is None else mtier.fit(model, budget)  # nothing else changes

    tokens = torch.randint(VOCABULARY, (16, 129), device=device)
    losses, seconds = [], []
    peak_since_last(device)
    # On a CPU, a budget is for what the process takes from now on.
    before = peak_since_last(device) if device == "cpu" else 0
    for step in range(STEPS):
        elapsed = stopwatch(device)
        logits = model(tokens[:, :-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        if step == 1:
            midway()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(elapsed())
    return Run(losses, min(seconds[2:]), peak_since_last(device) - before, str(fitted))


def job(number: int, device: str, parent: Connection) -> None:
    os.environ["MTIER_JOB"] = name = f"trainer-{number}"
    # Some GPU kernels would otherwise differ from one run to the next, with or without mtier.
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(device == "cuda")
    torch.ones(1).sqrt()  # MKL's first call can be inexact if several threads make it
    torch.set_num_threads(max(1, torch.get_num_threads() // JOBS))

    def wait_to_be_listed() -> None:
        parent.send("between forward and backward")
        parent.recv()

    plain = train(number, device, None, lambda: None)
    ours = train(number, device, int(plain.peak_bytes * PART), wait_to_be_listed)
    if ours.losses != plain.losses:
        sys.exit(f"{name}: the losses {ours.losses} differ from plain PyTorch's {plain.losses}")
    memory = f"{ours.peak_bytes >> 20} MiB at the peak, against {plain.peak_bytes >> 20} MiB"
    seconds = f"{ours.step_seconds:.3g} s a step, against {plain.step_seconds:.3g} s"
    losses = " ".join(f"{loss:.4f}" for loss in ours.losses)
    parent.send(
        f"\n{name}: {ours.plan}\n"
        f"  memory  {memory}: {1 - ours.peak_bytes / plain.peak_bytes:.0%} saved\n"
        f"  time    {seconds}: {ours.step_seconds / plain.step_seconds - 1:+.0%}\n"
        f"  losses  {losses}, equal to plain PyTorch's bit for bit"
    )


def mtierctl(verb: str) -> None:
    print(f"\n$ mtierctl {verb}", flush=True)
    path = os.pathsep.join([str(Path(sys.prefix, "bin")), os.environ["PATH"]])
    subprocess.run(["mtierctl", verb], env={**os.environ, "PATH": path}, check=True)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    context = multiprocessing.get_context("spawn")
    with mtier.local_daemon():
        where = "GPU" if device == "cuda" else "CPU"
        print(f"Training {JOBS} transformers on the {where}, plainly and then fitted.", flush=True)
        if "FAKE_CUDA_CLOCK" in os.environ:
            print("This GPU is simulated, and its times are a model.", flush=True)
        jobs = []
        for number in range(JOBS):
            ours, theirs = context.Pipe()
            process = context.Process(target=job, args=(number, device, theirs), daemon=True)
            process.start()
            theirs.close()
            jobs.append((process, ours))
        try:
            for _, pipe in jobs:
                pipe.recv()
            mtierctl("status")
            mtierctl("clients")
            for _, pipe in jobs:
                pipe.send("go on")
            for process, pipe in jobs:
                print(pipe.recv(), flush=True)
                process.join()
        except EOFError:
            sys.exit("A trainer failed; see above.")


if __name__ == "__main__":
    main()
