"""Holds the fake driver to every recorded set of answers: its own, and each real driver's."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.harness import BUILD, PATIENCE, on_fake_driver

RECORDS = sorted((Path(__file__).parent / "answers").iterdir())


def ask(*groups, **settings):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("CUDA_", "FAKE_CUDA_"))}
    return subprocess.run(
        [BUILD / "bin" / "cuda_conformance", *groups],
        env={**inherited, **on_fake_driver(**settings)},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
    )


def parse(text):
    pairs = [line.split(" = ", 1) for line in text.splitlines()]
    answers = dict(pairs)
    assert len(answers) == len(pairs), "a question is answered twice"
    return answers


def comparable(text):
    return {name: answer for name, answer in parse(text).items() if not name.startswith("info.")}


@pytest.fixture(scope="module", params=[0, 1, 2], ids="seed{}".format)
def fake_answers(request):
    result = ask(seed=request.param)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "fake CUDA violation" not in result.stderr, "a question's answer is undefined in CUDA"
    return comparable(result.stdout)


@pytest.mark.parametrize("record", RECORDS, ids=lambda path: path.name)
def test_fake_gives_the_recorded_answers(fake_answers, record):
    assert fake_answers == comparable(record.read_text())


def test_only_the_fakes_own_record_is_from_the_fake():
    devices = {path.name: parse(path.read_text())["info.device.name"] for path in RECORDS}
    assert [name for name, device in devices.items() if device == "Fake GPU"] == ["fake.txt"]


def test_fabric_questions_are_asked_where_imex_permits():
    answers = parse(ask("fabric", imex=1).stdout)
    assert answers["info.fabric.import_in_another_process"] == "CUDA_SUCCESS"
    assert answers["fabric.finished"] == "yes"


def test_failed_group_is_an_answer_and_the_next_still_runs():
    result = ask("vmm", "loader", init_result=100)
    answers = parse(result.stdout)
    assert result.returncode == 1
    assert "CUDA_ERROR_NO_DEVICE" in answers["vmm.finished"]
    assert answers["loader.finished"] == "yes"


def test_unknown_group_is_refused_with_the_known_ones():
    result = ask("nonsense")
    assert result.returncode == 2
    assert "vmm" in result.stderr
    assert result.stdout == ""
