"""A new configuration for a running daemon: all of it, or none."""

import contextlib
import os
import resource
import signal
import socket
from pathlib import Path

import pytest

import mtier
from tests.agent.support import write_token
from tests.daemon.disks import disk, fetch, publish
from tests.daemon.wire import (
    Code,
    assert_fails,
    open_descriptors,
    refused,
    run_mtierd,
    thread_statuses,
)
from tests.harness import MIB, until
from tests.production.support import banks, host, toml


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "mtierd.toml"
    path.write_text(toml(host("ram", "64MiB"), disk(tmp_path / "ssd")))
    return path


@pytest.fixture
def daemon(start_daemon, config):
    return start_daemon(flags=["--config", config])


@pytest.fixture
def reload(daemon, config, connect):
    def apply(*specs, **top):
        config.write_text(toml(*specs, **top))
        connect(daemon, observer=True).call("Reload")

    return apply


@pytest.fixture
def stored(start_daemon, connect, tmp_path):
    """The SPEC of a disk bank that an earlier daemon left the share "w" in."""
    spec = disk(tmp_path / "other", name="other")
    earlier = start_daemon(spec)
    publish(connect(earlier), "w", b"kept")
    earlier.stop()
    return spec


def test_sizes_quotas_and_the_reserve_change_under_a_lease(daemon, reload, connect):
    client = connect(daemon)
    client.lease(1, 32 * MIB)
    reload("name=RAM,kind=host,size=128MiB,client_quota=50%,reserve=4MiB")
    assert client.bank().capacity_bytes == 128 * MIB
    until(lambda: client.bank().reserve_bytes == 4 * MIB)
    assert client.answer().reloaded
    client.lease(2, 32 * MIB)
    with refused(Code.RESOURCE_EXHAUSTED, "quota"):
        client.lease(3, 96 * MIB)
    reload(host("ram", "8MiB"))
    assert (client.bank().leased_bytes, client.bank().available_bytes) == (64 * MIB, 0)


def test_a_running_job_follows_a_new_overflow(daemon, reload, start_worker):
    worker = start_worker(daemon)
    worker.run("held = store(1, 64 * MIB)")
    with pytest.raises(mtier.MTierOutOfMemoryError):
        worker.run("len(store(1, MIB))")
    reload(host("more"), host("ram", "64MiB", ",overflow=0"))
    assert [(name, bank["id"]) for name, bank in banks(daemon).items()] == [
        ("ram", 0),
        ("ssd", 1),
        ("more", 2),
    ]
    assert worker.run("later = store(1, MIB); whole(later) and later[0].bank_id == 2")


def test_a_removed_bank_keeps_what_it_has_and_can_come_back(daemon, reload, start_worker):
    worker = start_worker(daemon)
    worker.run("held = store(2, MIB); mtier.publish('w', {'x': pattern(MIB, 1)})")
    reload(host("new"))
    assert banks(daemon)["ram"]["state"] == "retired"
    assert worker.run("whole(held) and torch.equal(mtier.attach('w')['x'], pattern(MIB, 1))")
    with pytest.raises(mtier.MTierOutOfMemoryError, match="left the configuration"):
        worker.run("len(store(1, 32 * MIB, bank_id='ram'))")
    assert worker.run("store(1, 32 * MIB)[0].bank_id") == 2
    worker.run("del held; mtier.unpublish('w')")
    reload(host("ram"))
    until(
        lambda: (
            banks(daemon)["ram"]["available_bytes"] == 256 * MIB
            or worker.run("mtier.memory.clear_cache()")
        )
    )
    assert worker.run("store(1, 32 * MIB)[0].bank_id") == 0


def test_a_new_disk_bank_brings_its_shares(daemon, reload, connect, stored):
    reload(host("ram"), stored)
    assert fetch(connect(daemon), "w") == b"kept"


def test_a_new_bank_is_refused_if_a_share_in_it_has_a_taken_name(daemon, reload, connect, stored):
    client = connect(daemon)
    client.publish("w")
    with refused(Code.ALREADY_EXISTS, '"other"', '"w"'):
        reload(host("ram"), stored)
    client.unpublish("w")
    reload(host("ram"), stored)
    assert fetch(connect(daemon), "w") == b"kept"


def test_a_reload_that_is_rejected_after_its_banks_started_leaves_nothing(
    daemon, config, start_daemon, connect, stored, tmp_path, cleanup
):
    def threads():
        names = (status["Name"] for status in thread_statuses(daemon))
        return sorted(name for name in names if name == "reserve" or name.startswith("agent-"))

    client = connect(daemon)
    client.publish("w")
    write_token(tmp_path / "token", "a token for the tests")
    # Bound and not listening, so it refuses every connection.
    absent_agent = cleanup.enter_context(socket.socket())
    absent_agent.bind(("127.0.0.1", 0))
    address = "{}:{}".format(*absent_agent.getsockname())
    before = threads(), open_descriptors(daemon)
    config.write_text(
        toml(
            host("ram"),
            "name=reserved,kind=host,size=8MiB,reserve=4MiB",
            disk(tmp_path / "new", name="new"),
            f"name=remote,kind=dpu,address={address},token_file={tmp_path / 'token'}",
            stored,
        )
    )
    with refused(Code.ALREADY_EXISTS, '"other"'):
        client.call("Reload")
    assert not (tmp_path / "new").exists()
    # A reserve is memfds, so it is among the descriptors.
    until(lambda: (threads(), open_descriptors(daemon)) == before, "threads and descriptors to go")
    # The directory's lock is free, and its share is whole.
    assert fetch(connect(start_daemon(stored)), "w") == b"kept"


def test_a_reload_that_is_stuck_in_a_write_holds_up_no_lease(
    start_daemon, config, connect, stored, tmp_path, cleanup
):
    os.mkfifo(tmp_path / "log")
    log = os.open(tmp_path / "log", os.O_RDWR | os.O_NONBLOCK)
    cleanup.callback(os.close, log)
    to_log = ("sh", "-c", 'exec "$@" 2>"$0"', tmp_path / "log")
    client = connect(start_daemon(flags=["--config", config], prefix=to_log))
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(log, b".")
    config.write_text(toml(host("ram"), stored))
    call = client.start("Reload")
    until(lambda: "w" in client.shares(), "the reload to reach its first message")
    assert client.lease(1, MIB).size_bytes == MIB
    assert not call.done()
    os.read(log, MIB)
    call.result()


def test_reloads_do_not_grow_the_daemon(start_daemon, connect, tmp_path):
    # Each setting remembers its file, so a long path makes a kept configuration easy to see.
    config = tmp_path.joinpath(*["d" * 250] * 12, "mtierd.toml")
    config.parent.mkdir(parents=True)
    config.write_text(toml(*(host(f"ram{number}", "4MiB") for number in range(4))))
    daemon = start_daemon(flags=["--config", config])
    client = connect(daemon, observer=True)

    def bytes_after(reloads):
        for _ in range(reloads):
            client.call("Reload")
        status = Path(f"/proc/{daemon.pid}/status").read_text()
        return int(status.split("RssAnon:")[1].split()[0]) * 1024

    warm = bytes_after(50)
    # Kept, these would take 10 MiB.
    assert bytes_after(200) - warm < 4 * MIB


@pytest.mark.parametrize(
    ("specs", "top", "words"),
    [
        ([host("ram"), host("new", "1000TiB")], "", ["mtierd.toml:10", "more than"]),
        ([host("ram", more=",overflow=ram")], "", ["mtierd.toml:7", "cycle"]),
        ([host("ram", more=",client_quota=1")], "", ["mtierd.toml:7", "smallest"]),
        ([host("ram", more=",huge_pages=off")], "", ["mtierd.toml:7", "huge_pages", "Restart"]),
        ([host("ram"), "name=ssd,kind=host"], "", ["kind", "Restart"]),
        ([host("ram"), disk("{tmp}/ssd/", name="renamed")], "", ['"ssd"', "Restart"]),
        ([host("ram"), disk("/proc/none", name="new")], "", ["/proc"]),
        ([host("ram")], "socket_mode = 666", ["socket_mode", "Restart"]),
        ([host("ram")], "metrics.listen = '127.0.0.1'", ["metrics", "Restart"]),
        ([host("ram")], "nonsense", ["mtierd.toml:1"]),
    ],
)
def test_a_wrong_configuration_changes_nothing(daemon, reload, tmp_path, specs, top, words):
    def figures():
        return [(name, b["state"], b["capacity_bytes"]) for name, b in banks(daemon).items()]

    before = figures()
    with pytest.raises(Exception, match="old configuration stays") as caught:
        reload(*(spec.format(tmp=tmp_path) for spec in specs), top=top)
    assert all(word in caught.value.details() for word in words), caught.value.details()
    assert figures() == before


def test_sighup_reloads_and_logs_a_mistake(daemon, config):
    config.write_text("size = ")
    daemon.process.send_signal(signal.SIGHUP)
    until(lambda: "keeping the old configuration" in daemon.log())
    config.write_text(toml(host("ram", "32MiB")))
    for _ in range(20):
        daemon.process.send_signal(signal.SIGHUP)
    until(lambda: banks(daemon)["ram"]["capacity_bytes"] == 32 * MIB)


def test_sighup_with_no_thread_to_be_had_does_not_end_the_daemon(start_daemon, config):
    # Stacks of this size are not kept for reuse, so each new thread needs more address space.
    daemon = start_daemon(flags=["--config", config], prefix=["prlimit", f"--stack={256 * MIB}"])
    mapped = int(Path(f"/proc/{daemon.pid}/statm").read_text().split()[0]) * resource.getpagesize()
    usual = resource.prlimit(daemon.pid, resource.RLIMIT_AS)
    config.write_text(toml(host("ram", "32MiB")))
    resource.prlimit(daemon.pid, resource.RLIMIT_AS, (mapped + 128 * MIB, usual[1]))
    daemon.process.send_signal(signal.SIGHUP)
    until(lambda: "cannot start a thread" in daemon.log())
    resource.prlimit(daemon.pid, resource.RLIMIT_AS, usual)
    daemon.process.send_signal(signal.SIGHUP)
    until(lambda: banks(daemon)["ram"]["capacity_bytes"] == 32 * MIB)


def test_the_flag_reaches_the_running_daemon_and_reports_its_answer(daemon, config):
    flags = ("--config", config, "--socket", daemon.socket, "--reload")
    config.write_text(toml(host("ram", "32MiB")))
    assert run_mtierd(*flags).returncode == 0
    assert banks(daemon)["ram"]["capacity_bytes"] == 32 * MIB
    config.write_text(toml(host("ram", "1000TiB")))
    assert_fails(run_mtierd(*flags), "mtierd.toml:5")
