"""Each helper, and all together, with each habit of PyTorch programs, beside the baseline."""

import importlib
import os
import subprocess
import sys

import pytest
import torch

import mtier
from tests.harness import ROOT, pairs
from tests.python import gpus
from tests.training.recipes import ALL, EACH, Helpers
from tests.training.support import assert_same, batch, transformer

pytestmark = pytest.mark.filterwarnings("error::mtier.MTierWarning")
each_helper = pytest.mark.parametrize("names", [*EACH, ALL])

HABITS = {
    "plain": {},
    "bf16": {"autocast": torch.bfloat16},
    # The scale is too large at first, so that some steps are skipped.
    "fp16-scaler": {"autocast": torch.float16, "scale": 2.0**22},
    "fp16-scaler-fused": {"autocast": torch.float16, "scale": 2.0**22, "fused": True},
    "accumulation-clipping": {"accumulate": 2},
    "checkpoint": {"reentrant": False},
    "reentrant-checkpoint": {"reentrant": True},
}


@pytest.mark.parametrize(
    "name", ["offload_activations", "OffloadOptimizer", "offload_weights", "park", "fit"]
)
def test_each_refuses_an_old_pytorch(monkeypatch, name):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.7.1"))
    message = rf"{name} needs PyTorch 2\.8 or later, and this is 2\.7\.1"
    with pytest.raises(mtier.MTierUnsupportedError, match=message):
        getattr(mtier, name)(None)


def run(helpers, device, autocast=None, scale=None, accumulate=1, reentrant=None, **options):
    """Always with a scheduler. Returns the losses, the model and the optimizer."""
    model = helpers.model(transformer(device, reentrant=reentrant))
    optimizer = helpers.optimizer(model, fused=options.get("fused"))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
    scaler = torch.amp.GradScaler(device.type, scale, backoff_factor=1 / 32) if scale else None
    forward = options.get("compile", lambda module: module)(model)
    losses = []
    for step in range(4):
        for part in range(accumulate):
            torch.manual_seed(step)
            with helpers.forward(), torch.autocast(device.type, autocast, enabled=bool(autocast)):
                loss = forward(batch(10 * step + part, device))
            (scaler.scale(loss) if scaler else loss).backward()
            losses.append(loss.item())
            helpers.pause(model, optimizer)
        if accumulate > 1:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    helpers.check()
    assert not scale or (scaler.get_scale() < scale and optimizer.state)
    return losses, model, optimizer


@pytest.mark.parametrize(
    ("names", "habit", "bank"), pairs([*EACH, ALL], HABITS, ["disk", "late"]), indirect=["bank"]
)
@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step.*before")  # after a skipped step
def test_with_the_habits_of_a_loop(bank, device, names, habit):
    expected = run(Helpers(names, used=False), device, **HABITS[habit])
    assert_same(run(Helpers(names), device, **HABITS[habit]), expected)


@each_helper
@pytest.mark.parametrize("bank", ["late"], indirect=True)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")  # Dynamo's own
def test_with_torch_compile(bank, device, names):
    # Or Inductor's gradient of an embedding differs from run to run. The fixture switches it off.
    torch.use_deterministic_algorithms(True)
    # Streamed weights break the graph, and Inductor rounds otherwise when it cannot fuse.
    # The simulated GPU runs no Triton.
    backend = "aot_eager" if "weights" in names or gpus.SIMULATED else "inductor"
    results = []
    for used in (False, True):
        importlib.import_module("torch._dynamo").reset()
        results.append(run(Helpers(names, used), device, compile=torch.compile(backend=backend)))
    assert_same(*results)


def launch(*command):
    environment = {**os.environ, "PYTHONPATH": f"{ROOT}:{ROOT / 'python_client'}"}
    environment.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    done = subprocess.run(
        [sys.executable, *command], env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout


@pytest.mark.parametrize("parallel", ["ddp", "fsdp2"])
def test_two_ranks_under_torchrun_with_distributed_checkpoints(
    connect, disk, tmp_path, monkeypatch, parallel, device
):
    banks = ["name=ram,kind=host,size=4MiB,reserve=0,overflow=ssd", disk]
    daemon = connect(*banks, *["name=hbm,kind=gpu,size=8MiB"] * (device.type == "cuda"))
    monkeypatch.setenv("MTIER_SOCKET", daemon.socket)
    printed = launch(
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"),
        *("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *("-m", "tests.training.ranks", parallel, device.type, tmp_path),
    )
    assert printed.count("the same as the baseline") == 2 * (5 if parallel == "ddp" else 4)


RESUME = """
import sys, torch
if sys.argv[2] == "without":
    sys.modules["mtier"] = None
saved = torch.load(sys.argv[1])
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.AdamW(model.parameters())
if sys.argv[2] == "with":
    import mtier
    optimizer = mtier.OffloadOptimizer(optimizer)
model.load_state_dict(saved["model"])
optimizer.load_state_dict(saved["optimizer"])
model(torch.ones(8)).square().sum().backward()
optimizer.step()
print(model.weight.tolist())
"""


def test_a_new_process_resumes_with_or_without_mtier(ram, tmp_path, monkeypatch):
    monkeypatch.setenv("MTIER_SOCKET", ram.socket)
    model = torch.nn.Linear(8, 8)
    optimizer = mtier.OffloadOptimizer(torch.optim.AdamW(model.parameters()))
    for _ in range(3):
        torch.save(
            {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "c"
        )
        optimizer.zero_grad()
        model(torch.ones(8)).square().sum().backward()
        optimizer.step()
    for how in ("with", "without"):
        assert launch("-c", RESUME, tmp_path / "c", how) == f"{model.weight.tolist()}\n"
