"""`mtierctl fit`: its arguments, and how it reaches each Python."""

import os
import signal
import subprocess
import sys
import sysconfig

import pytest

from tests.ctl.support import ctl, output
from tests.harness import MTIERCTL, PATIENCE, ROOT

HOOKED = "import sys; print('mtier_startup' in sys.modules)"
BASE_PYTHON = os.path.realpath(sys.executable)

pytestmark = pytest.mark.usefixtures("daemon")


@pytest.mark.parametrize(
    ("given", "passed"), [(None, "free"), ("1.5 KiB", "1536"), (" 12.5 % ", "12.5%")]
)
def test_the_budget_reaches_the_command(given, passed):
    memory = ["--memory", given] if given else []
    assert output("fit", *memory, "--", "printenv", "MTIER_FIT") == f"{passed}\n"


@pytest.mark.parametrize(
    ("size", "cause"),
    [
        *((size, "not a size") for size in ("", "lots", "1.5", "-1G", "%", "free")),
        *((size, "more than 0") for size in ("0", "0%")),
        ("101%", "more than 100%"),
    ],
)
def test_a_bad_budget_is_named_and_the_command_does_not_run(size, cause):
    result = ctl("fit", "--memory", size, "--", "echo", "ran")
    assert (result.returncode, result.stdout) == (2, "")
    assert "--memory" in result.stderr
    assert cause in result.stderr


@pytest.mark.parametrize("words", [[], ["--"], ["echo", "a", "--", "b"]])
def test_a_command_that_is_absent_or_divided_is_wrong_usage(words):
    result = ctl("fit", *words)
    assert result.returncode == 2
    assert "mtierctl fit [--memory SIZE] -- COMMAND" in result.stderr


def test_the_exit_status_and_signals_are_the_commands(tmp_path):
    assert ctl("fit", "--", "sh", "-c", "exit 42").returncode == 42
    assert ctl("fit", "--", tmp_path / "missing").returncode == 127
    command = [MTIERCTL, "fit", "--", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(PATIENCE) == 128 + signal.SIGTERM


def test_a_named_daemon_is_used_and_a_dead_one_is_an_error(daemon, tmp_path):
    dead = str(tmp_path / "dead.sock")
    show = ["--", "printenv", "MTIER_SOCKET"]
    named = output("fit", "--socket", daemon.socket, *show, env={"MTIER_SOCKET": dead})
    assert named == output("fit", *show) == f"{daemon.socket}\n"
    for result in (
        ctl("fit", "--socket", dead, *show),
        ctl("fit", *show, env={"MTIER_SOCKET": dead}),
    ):
        assert (result.returncode, result.stdout) == (3, "")
        assert dead in result.stderr


@pytest.mark.parametrize(
    "script",
    [
        f'"{BASE_PYTHON}" -c "$0"',
        f'PYTHONPATH=/elsewhere "{sys.executable}" -c "$0"',
        f'"{sys.executable}" -I -c "$0"',
    ],
    ids=["without mtier", "another PYTHONPATH", "isolated"],
)
def test_a_python_under_a_shell_is_reached(script):
    assert output("fit", "--", "sh", "-c", script, HOOKED) == "True\n"
    assert subprocess.check_output(["sh", "-c", script, HOOKED]) == b"False\n"


@pytest.mark.parametrize("own", [["sitecustomize", "usercustomize"], []], ids=["own", "system's"])
@pytest.mark.parametrize("depth", [1, 2])
def test_python_starts_as_it_would_have(tmp_path, own, depth):
    for name in own:
        (tmp_path / f"{name}.py").write_text("print(__name__, 'ran')")
    program = (
        "import sys; print(sys.path, sys.modules.get('sitecustomize'),"
        "{'torch', 'mtier'} & set(sys.modules))"
    )
    command, variables = [BASE_PYTHON, "-c", program], {"PYTHONPATH": str(tmp_path)}
    plain = subprocess.check_output(command, env={**os.environ, **variables}, text=True)
    assert all(f"{name} ran" in plain for name in own)
    result = ctl("fit", "--", *[MTIERCTL, "fit", "--"] * (depth - 1), *command, env=variables)
    assert (result.stdout, result.stderr) == (plain, "")


def test_pytorch_without_training_does_not_import_mtier():
    program = """
import importlib.util, sys
assert importlib.util.find_spec("torch")
import torch
model = torch.nn.Conv2d(1, 1, 1).to(torch.float64, memory_format=torch.channels_last).eval()
print(model(torch.ones(1, 1, 1, dtype=torch.float64)).dtype, "mtier" in sys.modules)
"""
    result = ctl("fit", "--", sys.executable, "-c", program)
    assert (result.stdout, result.stderr) == ("torch.float64 False\n", "")


def test_a_python_that_lacks_mtier_fails_only_once_it_trains():
    program = """
import torch
loss = torch.nn.Linear(1, 1)(torch.ones(1))
print("inferred")
loss.backward()
print("trained")
"""
    variables = {"PYTHONPATH": sysconfig.get_path("purelib")}
    result = ctl("fit", "--", BASE_PYTHON, "-c", program, env=variables)
    assert (result.returncode, result.stdout) == (1, "inferred\n")
    assert f"cannot fit this process: {BASE_PYTHON} cannot import mtier" in result.stderr


def fitted(program):
    """The daemon is a private one, which has a disk bank."""
    start = "import torch; model, x = torch.nn.Linear(1, 1), torch.ones(1)\n"
    command = [MTIERCTL, "fit", "--memory=1GiB", "--", sys.executable, "-c", start + program]
    return ctl("run", "--", *command, env={"PYTHONPATH": str(ROOT / "python_client")})


@pytest.mark.parametrize(
    "program",
    [
        "model(x).backward()",
        "torch.optim.SGD(model.parameters()).step(lambda: model(x).backward())",
    ],
    ids=["no optimizer", "closure"],
)
def test_a_model_is_fitted_from_its_first_call(program):
    result = fitted(program)
    assert result.returncode == 0
    assert "with a budget of 1 GiB on cpu\nThe step's peak" in result.stderr


def test_a_script_that_calls_fit_keeps_its_own_budget():
    result = fitted("""
import mtier
own = mtier.fit(model, "2GiB")
model(torch.nn.Linear(1, 1)(x)).backward()
print(own.steps, own)
""")
    assert result.stdout.startswith("1 mtier.fit, with a budget of 2 GiB")
    assert (result.returncode, result.stderr) == (0, "")


def test_a_model_on_the_cpu_that_only_prepares_data_is_left_alone():
    result = fitted("x.requires_grad_().sum().backward(); model.requires_grad_(False)(x)")
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("parameters", "status", "message"),
    [("model.parameters()", 1, "no call of the model"), ("[x]", 0, "so nothing is fitted")],
)
def test_a_process_that_trains_unfitted_says_so(parameters, status, message):
    result = fitted(f"""
torch.optim.SGD({parameters}, lr=0).step()  # as a resume may
print("resumed")
torch.optim.SGD({parameters}).step()
""")
    assert (result.returncode, result.stdout) == (status, "resumed\n")
    assert message in result.stderr
