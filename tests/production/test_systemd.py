"""The units under a real systemd."""

import re
import shutil
import signal
import stat
from pathlib import Path

import pytest

from tests.daemon.disks import fetch, publish
from tests.daemon.test_policy import ALICE, BOB, TEAM
from tests.daemon.wire import CUDA_FD, SCRATCH, Code, refused
from tests.end_to_end.support import leased
from tests.harness import FAKE_CUDA, MIB, until
from tests.production.support import banks, host, readers, toml

RESTARTS = {
    "restart": lambda systemd: systemd.systemctl("restart"),
    "kill": lambda systemd: systemd.signal(signal.SIGKILL),
    "term": lambda systemd: systemd.signal(signal.SIGTERM),
}


def stored(systemd):
    return int(systemd.show("NFileDescriptorStore")) // 2


def mend(systemd, *specs):
    """In one step, since a daemon may start at any moment, and an empty file is a valid one."""
    draft = systemd.config.with_suffix(".new")
    draft.write_text(toml(*specs))
    draft.replace(systemd.config)


def test_it_is_ready_sandboxed_and_its_own_user(systemd, connect):
    # This returns once the daemon has said that it is ready, so nothing below waits for it.
    systemd.systemctl("start")
    client = connect(systemd.socket)
    assert client.call("GetStatus").pid == int(systemd.show("MainPID"))
    assert client.lease(1, MIB).size_bytes == MIB
    assert not [line for line in client.bank().fallbacks if "refused" in line]
    users = (systemd.run / "root/etc/passwd").read_text()
    uid, gid = re.search(r"mtier:x:(\d+):(\d+)", users).groups()
    status = Path(systemd.socket).stat()
    assert (status.st_uid, status.st_gid) == (int(uid), int(gid))
    assert stat.S_IMODE(status.st_mode) == 0o660
    process = systemd.process().joinpath("status").read_text()
    for line in ("NoNewPrivs:\t1", "Seccomp:\t2", "CapBnd:\t0000000000000000"):
        assert line in process
    directory = Path(systemd.socket).parent.stat().st_ino
    client.close()
    systemd.systemctl("restart")
    systemd.systemctl("stop")
    assert systemd.show("Result") == "success"
    assert Path(systemd.socket).parent.stat().st_ino == directory
    assert not Path(systemd.socket).exists()


@pytest.mark.parametrize("how", RESTARTS)
def test_shares_come_back_with_no_reader(systemd, connect, how):
    systemd.systemctl("start")
    client = connect(systemd.socket)
    client.publish("memory", b"one", manifest=b"first")
    before = client.publish("memory", b"two", manifest=b"second", replace=True, is_public=True)
    client.publish("removed")
    client.unpublish("removed")
    publish(client, "disk", b"kept", bank_id=1)
    client.close()
    for _ in range(2):
        RESTARTS[how](systemd)
        client = connect(systemd.socket)
        assert list(client.shares()) == ["disk", "memory"]
        assert client.shares()["memory"] == before
        assert client.read(1, "memory", 3) == b"two"
        assert client.attach(1, "memory").manifest == b"second"
        client.descriptor(1, "rb").close()
        assert fetch(client, "disk") == b"kept"
    client.release(1)
    client.unpublish("memory")
    client.await_leased(0)
    assert stored(systemd) == 0


@pytest.mark.parametrize("bank", ["host", "disk"])
def test_a_transient_share_stays_with_its_publisher(systemd, start_worker, bank):
    systemd.systemctl("start")
    publisher, reader = start_worker(systemd), start_worker(systemd)
    publisher.run("state = {'x': pattern(MIB, 1), 'unread': torch.ones(3)}")
    publisher.run(f"mtier.publish('w', state, '{bank}', keep=False)")
    systemd.signal()
    assert publisher.run("[share.keep for share in mtier.shares()]") == [False]
    assert reader.run("state = mtier.attach('w'); torch.equal(state['x'], pattern(MIB, 1))")
    systemd.signal()
    publisher.run("len(mtier.shares())")
    until(lambda: readers(systemd) == {"w": 1})
    publisher.kill()
    reader.kill()
    until(lambda: leased(systemd) == 0)
    assert stored(systemd) == 0


def test_a_gpu_share_comes_back_as_its_descriptor(systemd, connect):
    shutil.copy(FAKE_CUDA, systemd.run / "prefix/lib")
    systemd.override("Environment=LD_LIBRARY_PATH=/run/prefix/lib FAKE_CUDA_IMEX=1")
    systemd.config.write_text(toml("name=hbm,kind=gpu,size=64MiB"))
    systemd.systemctl("start")
    client = connect(systemd.socket)
    before = client.lease(SCRATCH, 2 * MIB)
    client.call("Publish", lease_id=SCRATCH, name=b"w")
    systemd.signal()
    after = connect(systemd.socket).attach(1, "w").segment
    assert (after.handle_type, after.gpu_uuid) == (CUDA_FD, before.gpu_uuid)
    assert before.handle_type != CUDA_FD


@pytest.mark.parametrize("device", [0, 1])
def test_a_gpu_share_outlasts_a_restart_with_the_gpu_not_ready(systemd, connect, device):
    shutil.copy(FAKE_CUDA, systemd.run / "prefix/lib")
    systemd.override("Environment=LD_LIBRARY_PATH=/run/prefix/lib FAKE_CUDA_OVERRIDES=/run/gate")
    mend(systemd, "name=hbm,kind=gpu,size=64MiB")
    systemd.systemctl("start")
    client = connect(systemd.socket)
    before = client.lease(SCRATCH, 2 * MIB)
    client.call("Publish", lease_id=SCRATCH, name=b"w")
    (systemd.run / "gate").write_text("FAKE_CUDA_INIT_RESULT=802")
    mend(systemd, f"name=hbm,kind=gpu,size=64MiB,device={device}")
    systemd.systemctl("restart")
    client = connect(systemd.socket)
    assert [(b["state"], b["leased_bytes"]) for b in banks(systemd).values()] == [
        ("offline", 2 * MIB)
    ]
    assert client.attach(1, "w").segment.gpu_uuid == before.gpu_uuid
    (systemd.run / "gate").unlink()
    if device == 1:
        until(lambda: "its shares are on GPU-a0" in client.bank().detail)
        client.release(1)
        client.unpublish("w")
    until(lambda: client.bank().state == "ready")
    client.await_leased(2 * MIB if device == 0 else 0)
    assert stored(systemd) == (1 if device == 0 else 0)


def test_shares_outlast_a_wrong_configuration_and_their_banks_removal(systemd, connect):
    systemd.config.write_text(toml(host("old")))
    systemd.systemctl("start")
    connect(systemd.socket).publish("w", b"kept")
    systemd.config.write_text("nonsense")
    assert systemd.attempt("restart").returncode != 0
    until(lambda: int(systemd.show("NRestarts")) > 5, "more tries than systemd's usual limit")
    mend(systemd, host("new"))
    until(lambda: systemd.show("SubState") == "running")
    assert [(b["name"], b["state"]) for b in banks(systemd).values()] == [
        ("new", "ready"),
        ("old", "retired"),
    ]
    assert connect(systemd.socket).read(1, "w") == b"kept"
    systemd.config.write_text(toml(host("new"), host("old")))
    systemd.systemctl("reload")
    assert connect(systemd.socket).call("FindBank", bank="old").banks[0].state == "ready"
    systemd.systemctl("restart")
    assert connect(systemd.socket).shares()["w"].bank_id == 1


@pytest.mark.parametrize("how", ["reload", "restart"])
def test_a_share_keeps_the_last_groups_of_its_removed_bank(systemd, connect, user, how):
    def configure(bank):
        systemd.config.write_text(toml(bank, top="socket_mode = '0666'"))

    configure(host("old", more=f",allow_groups={BOB}"))
    systemd.systemctl("start")
    connect(systemd.socket).publish("w", b"ours", is_public=True)
    configure(host("old", more=f",allow_groups={TEAM}"))
    systemd.systemctl(how)
    configure(host("new"))
    for _ in range(2):
        systemd.systemctl("restart")
        assert user(systemd, ALICE, TEAM).read(1, "0/w") == b"ours"
        with refused(Code.PERMISSION_DENIED, "allow_groups", str(TEAM)):
            user(systemd, BOB).attach(1, "0/w")


def test_a_share_in_a_retired_bank_does_not_hide_the_bank_that_took_its_name(systemd, start_worker):
    systemd.config.write_text(toml(host("old")))
    systemd.systemctl("start")
    worker = start_worker(systemd)
    worker.run("mtier.publish('w', {'x': torch.ones(3)})")
    systemd.config.write_text(toml(host("new")))
    systemd.systemctl("restart")
    systemd.config.write_text(toml(host("new"), host("old")))
    systemd.systemctl("reload")
    worker.run("held = store(1, MIB, bank_id='old'); state = mtier.attach('w')")
    assert worker.run("whole(store(1, 64 * MIB, bank_id='old'))")


def test_a_job_outlasts_a_configuration_that_cannot_be_read(systemd, start_worker):
    systemd.systemctl("start")
    worker = start_worker(systemd)
    worker.run("held = store(1, MIB)")
    systemd.config.write_text("nonsense")
    assert systemd.attempt("restart").returncode != 0
    until(lambda: int(systemd.show("NRestarts")) > 1, "more tries")
    mend(systemd, host("host"))
    assert worker.run("whole(held) and whole(store(1, 64 * MIB))")


@pytest.mark.parametrize(("handle", "lossy"), [("auto", False), ("fabric", True), ("ipc", True)])
def test_the_status_says_whether_a_restart_loses_data(systemd, handle, lossy):
    shutil.copy(FAKE_CUDA, systemd.run / "prefix/lib")
    systemd.override("Environment=LD_LIBRARY_PATH=/run/prefix/lib FAKE_CUDA_IMEX=1")
    systemd.config.write_text(toml(host("ram")))
    systemd.systemctl("start")
    assert systemd.show("StatusText") == "0 clients, 0 shares"
    # A bank that has left the configuration still holds what it had.
    for more in ([f"name=hbm,kind=gpu,size=64MiB,handle={handle}"], []):
        systemd.config.write_text(toml(host("ram"), *more))
        systemd.systemctl("reload")
        assert ("a restart can lose data" in systemd.show("StatusText")) == lossy


def test_a_wrong_configuration_with_nothing_to_keep_fails_once(systemd):
    systemd.config.write_text("sise = 1")
    assert systemd.attempt("start").returncode != 0
    assert (systemd.show("ActiveState"), systemd.show("NRestarts")) == ("failed", "0")
    assert "mtierd.toml:1" in systemd.log()


def test_reload_applies_a_good_configuration_and_fails_on_a_bad_one(systemd):
    systemd.systemctl("start")
    pid = systemd.show("MainPID")
    systemd.config.write_text(toml(host("host", "32MiB")))
    systemd.systemctl("reload")
    systemd.config.write_text(toml(host("host", "1000TiB")))
    assert systemd.attempt("reload").returncode != 0
    assert banks(systemd)["host"]["capacity_bytes"] == 32 * MIB
    assert systemd.show("MainPID") == pid


def test_the_watchdog_replaces_a_daemon_that_hangs(systemd, connect):
    systemd.override("WatchdogSec=6s\nLimitCORE=0")
    systemd.systemctl("start")
    connect(systemd.socket).publish("w", b"kept")
    until(lambda: systemd.show("StatusText").endswith("1 shares"), "a sign of life")
    systemd.signal(signal.SIGSTOP)
    assert connect(systemd.socket).read(1, "w") == b"kept"


def test_the_agent_runs_beside_the_daemon_and_serves_it(systemd, start_worker):
    token = systemd.run / "token"
    token.write_text("a token that is long enough for an agent")
    token.chmod(0o600)
    users = (systemd.run / "root/etc/passwd").read_text()
    shutil.chown(token, int(re.search(r"mtier:x:(\d+)", users)[1]))
    agent = systemd.config.with_name("agent.toml")
    sample = agent.read_text().replace("/etc/mtier/token", "/run/token")
    agent.write_text(sample.replace('#listen = "192.0.2.1:18517"', 'listen = "127.0.0.1:0"'))
    systemd.unit = "mtier-agent.service"
    systemd.systemctl("start")
    address = re.search(r"127\.0\.0\.1:\d+", systemd.log())[0]
    systemd.unit = "mtierd.service"
    systemd.config.write_text(toml(f"name=far,kind=dpu,address={address},token_file=/run/token"))
    systemd.systemctl("start")
    worker = start_worker(systemd)
    worker.run("held = store(2, MIB)")
    before = leased(systemd)
    systemd.signal()
    until(lambda: leased(systemd) == before)
    assert worker.run("whole(held) and whole(store(1, 32 * MIB))")
    worker.run("del held; mtier.memory.clear_cache()")
    until(lambda: leased(systemd) == 0)


@pytest.mark.parametrize("systemd", ["user"], indirect=True)
def test_the_user_unit_needs_no_configuration_and_keeps_shares(systemd, connect):
    systemd.systemctl("start")
    connect(systemd.socket).publish("w", b"kept")
    systemd.signal()
    assert connect(systemd.socket).read(1, "w") == b"kept"
    (systemd.run / "root/.config/mtier/mtierd.toml").write_text(toml(host("host", "32MiB")))
    systemd.systemctl("reload")
    assert banks(systemd)["host"]["capacity_bytes"] == 32 * MIB
