"""What `fit` takes and refuses, how it ends, and its budget on a CPU."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import mtier
from tests.harness import MIB, run_python
from tests.training import support
from tests.training.support import assert_same


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: "llama", {}, "the model is a str"),
        (list, {}, "the list of models is empty"),
        (lambda: nn.Linear(2, 2, device="meta"), {}, "'weight' is on meta"),
        (nn.ReLU, {"memory": "lots"}, "not a size"),
        (nn.ReLU, {"memory": "120%"}, "memory"),
        (nn.ReLU, {"memory": -1}, "not a size"),
        (nn.ReLU, {"memory": 0}, "memory is 0"),
        (nn.ReLU, {"memory": 0.5}, "not a size"),
        (nn.ReLU, {"bank_id": "other"}, "other"),
        (nn.ReLU, {"bank_id": None}, "only a disk or dpu bank saves memory"),
    ],
)
def test_bad_arguments_are_named(ram, model, options, message):
    with pytest.raises(mtier.MTierInvalidArgumentError, match=message):
        mtier.fit(model(), **{"bank_id": "ram", **options})


def test_a_model_is_fitted_once_at_a_time(ram):
    model = support.transformer()
    fitted = mtier.fit(model, bank_id="ram")
    with pytest.raises(mtier.MTierInvalidArgumentError, match="fitted already"):
        mtier.fit(model.blocks, bank_id="ram")
    assert "no plan yet" in str(fitted)
    fitted.remove()
    fitted.remove()
    support.train(model, torch.optim.SGD(model.parameters()))
    assert fitted.steps == 0
    mtier.fit(model, bank_id="ram")


def test_several_models_share_a_budget(ram, device):
    def train(prepare):
        models = [support.transformer(device), support.transformer(device, layers=1)]
        optimizer = torch.optim.AdamW(nn.ModuleList(models).parameters())
        fitted = prepare(models)
        for step in range(3):
            sum(model(support.batch(step, device)) for model in models).backward()
            optimizer.step()
        return fitted, models

    fitted, models = train(lambda models: mtier.fit(models, "50%", bank_id="ram"))
    assert fitted.steps == 3
    assert_same(models, train(id)[1])


@pytest.mark.parametrize("when", ["forward", "backward"])
def test_a_job_goes_on_after_ctrl_c(ram, device, when):
    def interrupt(*_):
        raise KeyboardInterrupt

    def train(prepare):
        model = support.transformer(device)
        optimizer = torch.optim.AdamW(model.parameters())
        prepare(model)
        support.train(model, optimizer)
        block = model.blocks[1]
        add = block.register_forward_hook if when == "forward" else block.up.weight.register_hook
        with add(interrupt), pytest.raises(KeyboardInterrupt):
            support.train(model, optimizer)
        optimizer.zero_grad()
        return support.train(model, optimizer), model

    assert_same(train(lambda model: mtier.fit(model, bank_id="ram")), train(id))


ON_A_CPU = """
import re, sys, torch, mtier
from torch import nn
def resident(name):
    return int(re.findall(name + r":\\s*(\\d+)", open("/proc/self/status").read())[0]) << 10
torch.manual_seed(0)
class Block(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        return x * (1 + torch.tanh((((x + 1) + 2) + 3) + 4 - 5 - 5))  # leaves holes in the heap
class Head(nn.Linear):
    def forward(self, x):
        return super().forward(x).logsumexp(1)  # a peak within one operation
model = nn.Sequential(*(Block(64, 64) for _ in range(24)), Head(64, 512))
x = torch.randn(16384, 64)
model(x[:64]).sum().backward()
start, had_huge_pages = resident("VmRSS"), resident("THP_enabled")
if sys.argv[1:]:
    mtier.fit(model, sys.argv[1])
for _ in range(3):
    model(x).square().mean().backward()
assert resident("THP_enabled") == had_huge_pages
print(resident("VmHWM") - start, sum(p.grad.double().sum().item() for p in model.parameters()))
"""


@pytest.mark.parametrize("huge_pages", [0, 1])
def test_on_a_cpu_the_budget_bounds_resident_memory_and_the_bank_is_on_disk(
    start_daemon, disk, monkeypatch, huge_pages
):
    monkeypatch.setenv("GLIBC_TUNABLES", f"glibc.malloc.hugetlb={huge_pages}")
    banks = "name=ram,kind=host,size=512MiB,reserve=0", disk.replace("256MiB", "512MiB")
    monkeypatch.setenv("MTIER_SOCKET", start_daemon(*banks).socket)
    (plain, expected), (peak, result) = (
        subprocess.check_output([sys.executable, "-c", ON_A_CPU, *budget]).split()
        for budget in ([], ["224MiB"])
    )
    assert int(peak) <= 224 * MIB < int(plain) / 2
    assert result == expected


AFTER_A_HIGHER_PEAK = """
import torch, mtier
from torch import nn
torch.ones(1 << 28)
model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(24)))
x = torch.randn(1 << 16, 64)
model(x[:64]).sum().backward()
mtier.fit(model, "192MiB")
for _ in range(3):
    model(x).square().mean().backward()
"""


def test_on_a_cpu_an_earlier_peak_brings_no_false_warning(start_daemon, disk):
    daemon = start_daemon(disk.replace("256MiB", "512MiB"))
    ran = run_python(AFTER_A_HIGHER_PEAK, MTIER_SOCKET=daemon.socket)
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, b"", b"")
