"""Under `mtierctl fit`, the scripts in unedited/ keep to a budget and give the same results."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.harness import MIB, MTIERCTL, PATIENCE, ROOT
from tests.python import gpus
from tests.training.support import assert_same

SCRIPTS = Path(__file__).with_name("unedited")
TORCHRUN = [
    *("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"),
    *("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
]
LIBRARIES = {
    "trainer": ["transformers", "accelerate"],
    "trl": ["trl", "peft"],
    "lightning": ["lightning"],
    "accelerate": ["accelerate"],
}
# The first words of str(fitted).
REPORT = "mtier.fit, with a budget"

full = pytest.mark.full


def case(script, variant="", marks=()):
    return pytest.param(script, variant, marks=marks, id=f"{script} {variant}".strip())


class Job:
    def __init__(self, directory, daemon, device, script, variant):
        if missing := [n for n in LIBRARIES.get(script, []) if not importlib.util.find_spec(n)]:
            pytest.skip(f"needs {missing}")
        self.directory, self.variant = directory, variant
        self.command = [sys.executable, *TORCHRUN * (script == "torchrun")]
        self.command += [SCRIPTS / f"with_{script}.py", device]
        self.variables = {
            **os.environ,
            "MTIER_SOCKET": daemon.socket,
            "PYTHONPATH": str(ROOT / "python_client"),
            "HF_HUB_OFFLINE": "1",
        }
        if script != "torchrun":  # with more GPUs, the Trainer would use DataParallel
            first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
            self.variables["CUDA_VISIBLE_DEVICES"] = first if device == "cuda" else ""

    def attempt(self, name, prefix=(), **variables):
        (self.directory / name).mkdir()
        return subprocess.run(
            [*prefix, *self.command, self.directory / name, self.variant],
            env={**self.variables, **variables},
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            check=False,
        )

    def outcomes(self, name, ran):
        """Of each rank."""
        assert ran.returncode == 0, ran.stderr
        return [torch.load(path) for path in sorted((self.directory / name).glob("rank-*.pt"))]

    def plain(self):
        self.expected = self.outcomes("plain", self.attempt("plain"))
        return self.expected[0]

    def fitted(self, *options, **variables):
        """Checks the results, and returns the highest peak of any rank."""
        ran = self.attempt("fitted", [MTIERCTL, "fit", *options, "--"], **variables)
        outcomes = self.outcomes("fitted", ran)
        assert_same(*([rank["results"] for rank in run] for run in (outcomes, self.expected)))
        assert ran.stderr.count(REPORT) == 1, ran.stderr
        assert "nothing moves" not in ran.stderr
        assert "MTierWarning" not in ran.stderr
        return max(rank["peak"] for rank in outcomes)


def weight_bytes(outcome):
    return sum(each.nbytes for each in outcome["results"][0]["weights"].values())


@pytest.fixture
def job(tmp_path, start_daemon, disk):
    daemon = start_daemon("name=ram,kind=host,size=1GiB,reserve=0", disk.replace("256MiB", "1GiB"))
    return lambda *choices: Job(tmp_path, daemon, *choices)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("script", "variant"),
    [
        *map(case, LIBRARIES),
        case("torchrun", "ddp"),
        case("torchrun", "fsdp2"),
        case("a_loop", "compiled layers"),
        case("a_loop", "reference", full),
        case("torchrun", "ddp large", full),
        case("torchrun", "fsdp2 large", full),
    ],
)
def test_a_run_and_its_resume_keep_to_the_budget(job, script, variant):
    job = job("cuda", script, variant)
    plain = job.plain()
    budget = plain["floor"] + (plain["peak"] - plain["floor"]) * 3 // 4
    assert job.fitted(f"--memory={budget}") <= budget


@full
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("script", "variant"),
    [
        *(case(script, "large") for script in LIBRARIES),
        case("trl", "large checkpointing"),
        case("a_loop", "large reference"),
    ],
)
def test_a_model_larger_than_the_budget_is_streamed(job, script, variant):
    job = job("cuda", script, variant)
    plain = job.plain()
    budget = plain["floor"] + weight_bytes(plain) * 2 // 3
    assert job.fitted(f"--memory={budget}") <= budget


@pytest.mark.gpu
@pytest.mark.skipif(not gpus.SIMULATED, reason="only the simulated GPU can be made small")
def test_a_model_larger_than_the_gpu_is_streamed(job):
    job, memory = job("cuda", "a_loop", "very large"), 64 * MIB
    assert weight_bytes(job.plain()) > memory
    job.fitted(FAKE_CUDA_MEMORY=str(memory))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("script", "variant"),
    [
        case("a_loop", "large"),
        *(case(script, "large", full) for script in ("trainer", "lightning", "accelerate")),
        case("a_loop", "large compiled layers", full),
    ],
)
def test_a_resume_fits_where_the_weights_do_and_the_optimizer_does_not(job, script, variant):
    job = job("cuda", script, variant)
    plain = job.plain()
    budget = plain["floor"] + weight_bytes(plain) * 3 // 2
    assert job.fitted(f"--memory={budget}") <= budget


@full
@pytest.mark.parametrize(
    ("script", "variant"),
    [
        case("lightning", "batch"),
        case("torchrun", "ddp batch"),
        case("a_loop", "compiled layers batch"),
    ],
)
def test_a_run_on_the_cpu_gives_the_same_results(job, script, variant):
    job = job("cpu", script, variant)
    job.plain()
    job.fitted("--memory=224MiB")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("variant", "error"),
    [
        ("compiled model", "or compile the model layer by layer"),
        ("compiled step", "this model is called from a function that torch.compile has compiled"),
    ],
    ids=["model", "step"],
)
def test_a_job_that_is_compiled_whole_and_would_exceed_the_budget_is_refused(job, variant, error):
    ran = job("cuda", "a_loop", variant).attempt("fitted", [MTIERCTL, "fit", "--memory=5MiB", "--"])
    assert ran.returncode == 1
    assert error in ran.stderr
    assert REPORT not in ran.stderr
