import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

import mtier
from tests.ctl.support import family, kill_at_once
from tests.harness import MIB, MTIERCTL, PATIENCE, until


def test_it_serves_this_process_and_its_children_and_leaves_nothing(daemon):
    before = os.environ["MTIER_SOCKET"]
    banks = ["name=one,kind=host,size=8MiB", {"name": "two", "kind": "host", "size": 16 * MIB}]
    with mtier.local_daemon(banks=banks) as private:
        assert [bank.name for bank in mtier.banks()] == ["one", "two"]
        assert b"two" in subprocess.check_output([MTIERCTL, "banks"])
        remote = mtier.offload(torch.ones(5), "two")
        mtier.connect(private)
    assert not Path(private.socket).parent.exists()
    assert not Path(f"/proc/{private.pid}").exists()
    assert os.environ["MTIER_SOCKET"] == before
    assert [bank.name for bank in mtier.banks()] == ["ram"]
    assert remote.prefetch().sum() == 5


def test_it_has_a_default_bank_and_ends_on_an_exception():
    with pytest.raises(KeyError), mtier.local_daemon() as private:  # noqa: PT012
        assert (mtier.banks()[0].name, mtier.banks()[0].kind) == ("host", "host")
        raise KeyError
    assert not Path(f"/proc/{private.pid}").exists()
    assert not mtier.is_available()


def test_in_a_slurm_job_it_outlasts_sigterm_and_still_stops_cleanly(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr("mtier.daemon._STOP_SECONDS", PATIENCE)
    with mtier.local_daemon("kind=host,size=16MiB") as private:
        os.kill(private.pid, signal.SIGTERM)
        assert b"host" in subprocess.check_output([MTIERCTL, "banks"])
        monkeypatch.setattr(mtier.daemon, "signal", None)  # so that it cannot be killed
    assert not Path(private.socket).parent.exists()


def test_one_that_is_stuck_is_killed(monkeypatch):
    monkeypatch.setattr("mtier.daemon._STOP_SECONDS", 0)
    with mtier.local_daemon("kind=host,size=16MiB") as private:
        client = mtier._client.current()  # else closing it would wait for the daemon
        os.kill(private.pid, signal.SIGSTOP)
    until(lambda: not Path(private.socket).parent.exists(), "its directory to go")
    assert mtier._client.find_daemon(client) is None


@pytest.mark.parametrize("whole_job", [False, True])
def test_a_killed_program_leaves_no_directory(tmp_path, monkeypatch, whole_job):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    program = "import mtier\nwith mtier.local_daemon('kind=host,size=16MiB'): input('\\n')"
    with subprocess.Popen(
        [sys.executable, "-c", program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "TMPDIR": str(tmp_path)},
    ) as process:
        assert process.stdout.readline()
        assert list(tmp_path.glob("mtier-*"))
        kill_at_once(family(process.pid) if whole_job else [process.pid])
        process.communicate(timeout=PATIENCE)

    def is_gone():
        if whole_job:  # none is left to remove it, until the next one
            with mtier.local_daemon("kind=host,size=16MiB"):
                pass
        return not list(tmp_path.glob("mtier-*"))

    until(is_gone, "its directory to go")


def test_it_ends_with_the_block_though_a_fork_lives_on():
    with mtier.local_daemon("kind=host,size=16MiB") as private:
        child = multiprocessing.get_context("fork").Process(target=signal.pause)
        child.start()
    child.kill()
    assert not Path(private.socket).parent.exists()
    child.join()


def test_no_descriptor_is_left_by_one_that_ends_or_fails():
    def use_two():
        with mtier.local_daemon("kind=host,size=16MiB"):
            pass
        with pytest.raises(mtier.MTierInvalidArgumentError), mtier.local_daemon("kind=none"):
            pass

    use_two()
    before = len(os.listdir("/proc/self/fd"))
    use_two()
    until(lambda: len(os.listdir("/proc/self/fd")) <= before, "the descriptors to close")


def test_the_next_one_has_a_share_that_was_asked_for_on_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with mtier.local_daemon():
        mtier.publish("w", {"x": torch.zeros(3)}, "disk")
        mtier.publish("w", {"x": torch.ones(3)}, replace=True)
    with mtier.local_daemon():
        assert torch.equal(mtier.attach("w")["x"], torch.ones(3))


@pytest.mark.parametrize(
    ("banks", "cause"),
    [
        ("kind=host,sise=1GiB", 'Did you mean "size"'),
        ("", "--bank"),
        ("--help", "--bank"),
        (7, "not a bank"),
        ({"name": "a,b"}, "commas"),
    ],
)
def test_wrong_bank_is_explained(banks, cause):
    with pytest.raises(mtier.MTierInvalidArgumentError, match=cause), mtier.local_daemon(banks):
        pass


def test_tensors_of_an_old_connection_may_be_collected_in_a_cycle():
    with mtier.local_daemon("kind=host,size=16MiB"):
        cycle = [mtier.offload(torch.ones(4))]
    cycle.append(cycle)
    block, address = weakref.ref(cycle[0]._block), cycle[0].remote_addr
    assert f"{address:x}-" in Path("/proc/self/maps").read_text()
    del cycle
    gc.collect()
    assert block() is None
    until(lambda: f"{address:x}-" not in Path("/proc/self/maps").read_text(), "the client to go")
