"""mtierctl bench, and files through banks that have no addresses."""

import json
import signal

import pytest
import torch
from safetensors.torch import save_file

from tests.agent.support import Agent
from tests.ctl.support import ctl, leased, listing, output, refusal
from tests.harness import KIB, MIB, until


@pytest.fixture
def agent(tmp_path):
    started = Agent(tmp_path / "agent.sock", grace="1s")
    yield started
    started.stop()


@pytest.fixture
def daemon(agent, start_daemon, monkeypatch, tmp_path):
    started = start_daemon(
        "name=ram,kind=host,size=8MiB,reserve=0,overflow=ssd",
        f"name=ssd,kind=disk,size=64MiB,path={tmp_path / 'ssd'}",
        agent.bank_spec(),
    )
    monkeypatch.setenv("MTIER_SOCKET", started.socket)
    until(lambda: listing(started, "banks")[2]["state"] == "ready", "the agent")
    return started


def test_it_measures_every_bank_within_its_room_and_leaves_nothing(daemon):
    rows = json.loads(output("bench", "--json"))
    assert [row["bank"] for row in rows] == ["ram"] * 3 + ["ssd"] * 3 + ["dpu"] * 3
    loads = [(row["size_bytes"], row["batch_size"]) for row in rows[:3]]
    assert loads == [(4 * MIB, 1), (16 * KIB, 256), (16 * KIB, 1)]
    for row in rows:
        for way in ("offload", "prefetch"):
            moved = row[f"{way}_bytes_per_second"] * row[f"{way}_seconds"]
            assert moved == pytest.approx(row["size_bytes"] * row["batch_size"])
    until(lambda: leased(daemon) == 0, "the room to be free")


def test_it_takes_a_bank_a_size_and_a_batch_size(daemon):
    _, row = output("bench", "--bank", "ssd", "--size", "1 kb", "--batch-size", "7").splitlines()
    assert row.split()[:5] == ["ssd", "disk", "1000", "B", "7"]
    assert row.count("GB/s") == 2


def test_a_bank_that_is_too_small_is_not_measured_through_its_overflow(daemon):
    result = ctl("bench", "--json", "--size", "20MiB")
    assert result.returncode == 1
    assert 'cannot measure bank "ram"' in result.stderr
    assert [row["offload_seconds"] is None for row in json.loads(result.stdout)] == [1, 0, 0]


def test_bad_arguments_are_refused(daemon):
    for bad in ("--size=0", "--size=much", "--batch-size=0", "--batch-size=-1", "--batch-size=9e9"):
        result = ctl("bench", bad)
        assert (result.returncode, bad.split("=")[0] in result.stderr) == (2, True), result.stderr
    assert "half of this machine's memory" in refusal("bench", "--size=900T", "--batch-size=99999")
    assert "no bank" in refusal("bench", "--bank", "nvme")


def test_an_agent_that_is_down_is_not_taken_for_the_daemon(daemon, agent, make_file):
    agent.stop(signal.SIGKILL)
    until(lambda: listing(daemon, "banks")[2]["state"] == "offline", "the bank to be offline")
    assert "offline" in ctl("bench", "--bank", "dpu").stderr
    assert agent.address in refusal("push", make_file(1), "s", "--bank", "dpu")


@pytest.mark.parametrize("bank", ["ram", "ssd", "dpu"])
def test_a_file_comes_back_the_same(daemon, out, tmp_path, bank):
    sizes = [0, 1, 4095, 4097, 17 * MIB + 1, 5]
    tensors = {f"t{n}": torch.randint(0, 256, (n,), dtype=torch.uint8) for n in sizes}
    save_file(tensors, path := tmp_path / "in.safetensors")
    assert f'in bank "{bank.replace("ram", "ssd")}"' in output("push", path, "s", "--bank", bank)
    output("pull", "s", out / "back.safetensors")
    assert (out / "back.safetensors").read_bytes() == path.read_bytes()
