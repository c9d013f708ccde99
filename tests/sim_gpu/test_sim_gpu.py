"""scripts/sim-gpu, less its build."""

import json
import subprocess
import sys

import pytest

from tests.harness import PATIENCE, SIM_GPU


def simulate(program, *flags, **options):
    command = [*SIM_GPU, *flags, "--", sys.executable, "-c", program]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=PATIENCE, check=False, **options
    )


OPERATORS = """
import copy, torch
from torch import nn
torch.manual_seed(0)
x = torch.randn(2, 8, 8)
for module in (
    nn.TransformerEncoderLayer(8, 2, 16, dropout=0), nn.RMSNorm(8), nn.LSTM(8, 4), nn.GRU(8, 4),
    nn.Conv1d(8, 8, 3, groups=8), nn.BatchNorm1d(8),
):
    results = []
    for own, given in ((copy.deepcopy(module).cuda(), x.cuda()), (module, x)):
        own(given)[0].square().sum().backward()
        results.append([p.grad.cpu() for p in own.parameters()])
    torch.testing.assert_close(*results)
assert x.cuda()[x.cuda() > 0].cpu().equal(x[x > 0])
state = torch.cuda.get_rng_state()
first, second = (nn.functional.dropout(x.cuda()) for _ in range(2))
torch.cuda.set_rng_state(state)
assert nn.functional.dropout(x.cuda()).equal(first) and not first.equal(second)
"""


def test_operators_give_the_cpus_results():
    result = simulate(OPERATORS)
    assert (result.returncode, result.stderr) == (0, "")


RACES = """
import torch, mtier
x, y, side = torch.ones(64, device="cuda"), torch.ones(64, device="cuda"), torch.cuda.Stream()
pinned = torch.empty(64).pin_memory()
for racing in (x.cos, lambda: pinned.copy_(x, True), lambda: torch.ops.mtier.memcpy(x, y)):
    torch.ops.mtier.memcpy(x, y)
    torch.cuda.synchronize()
    x.mul_(2)
    with torch.cuda.stream(side):
        racing()
    torch.cuda.synchronize()
"""


def test_a_race_in_a_child_names_both_operations_and_fails_the_run():
    child = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {RACES!r}])"
    result = simulate(child)
    assert result.returncode == 1
    assert [line for line in result.stderr.splitlines() if line.startswith("sim-gpu")] == [
        f"sim-gpu: race: {what} what aten::mul_ writes on another stream"
        for what in ("aten::cos reads", "a copy from the GPU reads", "a kernel of mtier's writes")
    ]


TIMES = """
import json, torch
def seconds(work):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record(), work(), end.record(), end.synchronize()
    return start.elapsed_time(end) / 1e3
huge = torch.empty(100_000, 100_000, dtype=torch.bfloat16, device="cuda")
pinned = torch.empty(1000, 100_000, dtype=torch.bfloat16, pin_memory=True)
work = [lambda: huge @ huge, lambda: huge.neg(), lambda: huge[:1000].copy_(pinned, True)]
work += [lambda: torch.conv1d(huge[None], huge[:1000, :, None])]
print(json.dumps([torch.cuda.mem_get_info()[1], *map(seconds, work)]))
"""


def test_events_report_modelled_times_at_sizes_that_would_not_fit():
    result = simulate(TIMES, "--shapes-only", "--memory", "50GB", "--link", "25GB")
    assert json.loads(result.stdout) == pytest.approx([50e9, 5, 0.016, 0.008, 0.05], rel=0.01)


def test_the_command_keeps_its_directory_input_and_status(tmp_path):
    program = "import os, sys; print(os.getcwd(), input()); sys.exit(7)"
    result = simulate(program, cwd=tmp_path, input="text")
    assert (result.returncode, result.stdout) == (7, f"{tmp_path} text\n")


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--memory", "lots", "--", "true"], 2, '"lots"'),
        (["--link", "0", "--", "true"], 2, "more than 0"),
        ([], 2, "COMMAND"),
        (["--", "/dev/null/none"], 127, "cannot run '/dev/null/none'"),
    ],
)
def test_bad_arguments_are_named(words, status, message):
    result = subprocess.run([*SIM_GPU, *words], capture_output=True, text=True, check=False)
    assert result.returncode == status
    assert message in result.stderr
