"""What the tests of the wheel and of the Debian packages share."""

import os
import subprocess
import sys

# The interpreter itself, since the environment's link to it may be in the checkout.
PYTHON = os.path.realpath(sys.executable)

TRAIN = """
import contextlib, torch, mtier

# MKL's first call can be inexact if several threads make it (PyTorch issue 188792).
torch.ones(1).sqrt()

def train(offload):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(3)))
    optimizer = torch.optim.AdamW(model.parameters())
    if offload:
        optimizer = mtier.OffloadOptimizer(optimizer)
    losses = []
    for _ in range(3):
        with mtier.offload_activations(min_bytes=0) if offload else contextlib.nullcontext():
            loss = model(torch.randn(512, 512)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses

assert train(True) == train(False)
assert mtier.memory.peak_memory() > 1 << 20
print("trained with", mtier._library.library_path())
"""

UNEDITED = """
import sys, torch

model = torch.nn.Linear(8, 8)
optimizer = torch.optim.AdamW(model.parameters())
model(torch.ones(8)).sum().backward()
optimizer.step()
assert sys.modules["mtier.training.fitting._calls"].runner_of(model)
print("fitted with", sys.modules["mtier"].__file__)
"""


def attempt(*command, cwd="/", **variables):
    """Runs a command with none of the variables that lead to the build."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in ("MTIER_LIB_PATH", "PYTHONPATH", "LD_LIBRARY_PATH")
    }
    return subprocess.run(
        command,
        cwd=cwd,
        env={**inherited, "PATH": "/usr/sbin:/usr/bin:/sbin:/bin", **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )


def run(*command, **options):
    result = attempt(*command, **options)
    assert result.returncode == 0, result.stdout
    return result.stdout
