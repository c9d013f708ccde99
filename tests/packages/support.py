"""What the tests of the packages share."""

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

# Each side is the wheel's. Its arguments are the transport, and variables for the client alone.
THROUGH_AN_AGENT = """
import os, re, subprocess, sys, torch, mtier, mtier_native

with open("token", "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as token:
    token.write("a token that is long enough")
transport = sys.argv[1]
shared = f"token_file={os.path.abspath('token')},encrypt={str(transport == 'tcp').lower()}"
command = [f"{mtier_native.__path__[0]}/bin/mtierd", "--config", os.devnull, "--socket=agent.sock"]
command += [f"--agent=listen=127.0.0.1:0,{shared}", "--bank=kind=host,size=256MiB"]
agent = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
try:
    address = next(line for line in agent.stderr if "agent listening on" in line)
    address = re.search("127.0.0.1:[0-9]+", address)[0]
    with mtier.local_daemon(f"kind=dpu,address={address},transport={transport},{shared}"):
        os.environ.update(setting.split("=") for setting in sys.argv[2:])
        tensor = torch.randn(3 << 20)
        assert torch.equal(mtier.offload(tensor).prefetch(), tensor)
        print("came back, with", *set(re.findall("/.*/libucp.*", open("/proc/self/maps").read())))
except mtier.MTierUnsupportedError as error:
    print("caught:", error)
finally:
    agent.terminate()
    assert agent.wait() == 0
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
