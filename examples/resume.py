"""A trainer that keeps its checkpoint in memory, and resumes from it after being killed.

Run it twice against the same daemon. `mtierctl run -- sh` opens a shell that has a private daemon.

    python examples/resume.py --die-at 13    # killed in the middle
    python examples/resume.py                # resumes, and ends with an unbroken run's weights

The checkpoint is a share in a host bank. It outlives the trainer, but ends when the daemon stops.
"""

from __future__ import annotations

import argparse
import hashlib
import os
import signal

import torch

import mtier

STEPS = 30
PUBLISH_EVERY = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--name", default="checkpoint", help="the share's name")
    parser.add_argument("--die-at", type=int, metavar="STEP", help="die by SIGKILL at this step")
    arguments = parser.parse_args()

    torch.ones(1).sqrt()  # MKL's first call can be inexact if several threads make it
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Dropout(0.1), torch.nn.Linear(256, 64)
    )
    optimizer = torch.optim.AdamW(model.parameters())
    done = 0
    try:
        # `device` gives copies. Views would keep this version in the bank until training ends.
        state = mtier.attach(arguments.name, device="cpu")
    except mtier.MTierNotFoundError:
        print("Starting afresh.", flush=True)
    else:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        torch.set_rng_state(state["random"])
        done = state["done"]
        print(f"Resuming after step {done}.", flush=True)

    for step in range(done + 1, STEPS + 1):
        batch = torch.randn(32, 64)
        (model(batch) - batch.flip(1)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == arguments.die_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if step % PUBLISH_EVERY == 0:
            state = {
                "model": model.state_dict(),
                "optimizer": optimizer.state_dict(),
                "random": torch.get_rng_state(),
                "done": step,
            }
            mtier.publish(arguments.name, state, replace=True)

    mtier.unpublish(arguments.name)
    weights = b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters())
    print(f"Final weights: {hashlib.sha256(weights).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
