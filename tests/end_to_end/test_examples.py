"""The examples, the demo and the benchmarks run, as their users would run them."""

import json
import os
import re
import subprocess
import sys

import pytest

from bench import systemd
from tests.harness import BUILD, MTIERCTL, ROOT, SIM_GPU


def run(*command):
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "python_client")}
    return subprocess.check_output(command, cwd=ROOT, env=environment, text=True)


def test_cpp_example():
    assert "bank 0 unchanged" in run(MTIERCTL, "run", "--", BUILD / "bin" / "example_offload")


def test_python_example():
    assert "; 0 bytes are left" in run(MTIERCTL, "run", "--", sys.executable, "examples/offload.py")


@pytest.mark.parametrize("under", [(), (*SIM_GPU, "--")], ids=["cpu", "simulated-gpu"])
def test_demo_saves_memory_for_the_same_losses_and_shows_who_holds_what(under):
    printed = run(*under, sys.executable, "examples/demo.py")
    assert not under or "on the GPU" in printed
    assert printed.count("equal to plain PyTorch's bit for bit") == 2
    assert len(re.findall(r"MiB: [6-9]\d% saved\n  time ", printed)) == 2
    assert printed.count("mtier.fit, with a budget of") == 2
    assert len(re.findall(r"trainer-\d +(disk|host) .* MiB", printed)) == 2


def test_a_pretrained_model_is_fine_tuned_to_the_same_losses():
    small = ["--model=distilbert/distilgpt2", "--length=32", "--steps=2"]
    printed = run(MTIERCTL, "run", "--", sys.executable, "examples/finetune_gpt2.py", *small)
    assert "The losses are equal" in printed


def test_workers_serve_one_copy_of_a_pretrained_model():
    printed = run(MTIERCTL, "run", "--", sys.executable, "examples/shared_weights.py")
    assert printed.count("A worker") == 3
    assert "Each text equals the publisher's own." in printed


def test_killed_trainer_resumes_to_the_weights_of_an_unbroken_run(start_daemon, monkeypatch):
    monkeypatch.setenv("MTIER_SOCKET", start_daemon("kind=host,size=64MiB").socket)
    trainer = [sys.executable, "examples/resume.py"]
    unbroken = run(*trainer).splitlines()
    with pytest.raises(subprocess.CalledProcessError, match="SIGKILL"):
        run(*trainer, "--die-at", "13")
    assert run(*trainer).splitlines() == ["Resuming after step 10.", unbroken[1]]


def test_benchmarks_run_at_a_tiny_size():
    results = json.loads(run(sys.executable, "-m", "bench", "--quick", "--json"))
    groups = {result["group"] for result in results if result["met"] is not None}
    assert groups >= {"round-trip", "first-offload", "allocation", "packing", "idle"}
    assert groups >= {"encryption", "daemon-cpu"}
    assert groups >= {"cache", "shares", "disk", "dpu", "footprint", "casts", "kernel-cache"}
    assert groups >= {"activations", "optimizer", "weights", "parking", "hooks", "death", "import"}
    assert groups >= {"small-tensors", "processes", "lease-tail", "scale", "gpu-model"}
    assert groups >= {"fit", "fit-model", "budgets-model"}
    if systemd.obstacle(BUILD) is None:
        kills = [result for result in results if result["name"].startswith("SIGKILL")]
        assert [result["value"] for result in kills] == [0, 0]


def test_the_plot_has_mtier_beside_its_baselines(tmp_path):
    run(sys.executable, "-m", "bench", "--quick", "--plot", tmp_path / "rates.svg")
    assert "two plain copies" in (tmp_path / "rates.svg").read_text()


def test_the_plot_of_fit_says_that_it_is_modelled(tmp_path):
    bench = sys.executable, "-m", "bench", "--quick", "--plot-fit", tmp_path / "fit.svg"
    run(*SIM_GPU, "--shapes-only", "--", *bench)
    drawn = (tmp_path / "fit.svg").read_text()
    assert all(text in drawn for text in ("Modelled", "mtier.fit", "checkpointing", "save_on_cpu"))
