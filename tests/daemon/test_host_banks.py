"""Host banks on a machine that is short of memory or refuses things, and their reserve."""

import contextlib
import os
from pathlib import Path

import pytest

from tests.daemon.launchers import refusing, seeing
from tests.daemon.wire import Code, assert_fails, refused, run_mtierd
from tests.harness import KIB, MIB, until


class Cgroup:
    """Made-up limit files, of both versions, that a daemon finds in place of the real ones."""

    def __init__(self, directory, limit):
        self._directory = directory
        (directory / "memory").mkdir(parents=True)
        self._write("memory.max", "memory.limit_in_bytes", limit)
        self.use(0)
        self.prefix = seeing(directory, at="/sys/fs/cgroup")

    def use(self, size):
        self._write("memory.current", "memory.usage_in_bytes", size)

    def _write(self, version_2, version_1, size):
        for path in (self._directory / version_2, self._directory / "memory" / version_1):
            (self._directory / "new").write_text(f"{size}\n")
            (self._directory / "new").replace(path)


@pytest.fixture
def cgroup(tmp_path):
    return Cgroup(tmp_path / "cgroup", 256 * MIB)


def memfds(daemon):
    """The bytes that back each of the daemon's memfds, by inode."""
    found = {}
    for path in Path(f"/proc/{daemon.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(path).startswith("/memfd:mtier"):
                status = path.stat()
                found[status.st_ino] = status.st_blocks * 512
    return found


def assert_fresh_and_backed(client, lease_id, size):
    """Returns the segment's inode."""
    assert client.ask(lease_id, size).result().size_bytes == size
    with client.descriptor(lease_id) as file:
        status = os.fstat(file.fileno())
        assert status.st_blocks * 512 >= status.st_size == size
        assert file.read() == bytes(size)
        os.pwrite(file.fileno(), b"used", 0)
    return status.st_ino


def await_reserve(client, size, bank=0):
    until(lambda: client.bank(bank).reserve_bytes == size, f"a reserve of {size} bytes")


def test_the_default_bank_is_a_quarter_of_what_the_daemon_may_use(start_daemon, wire, cgroup):
    bank = wire(start_daemon(prefix=cgroup.prefix)).bank()
    assert (bank.name, bank.capacity_bytes) == ("host", 64 * MIB)


def test_a_bank_over_the_cgroup_limit_does_not_start(cgroup, tmp_path):
    flags = ["--socket", tmp_path / "m.sock", "--bank", "kind=host,size=1GiB"]
    assert_fails(run_mtierd(*flags, prefix=cgroup.prefix), "1.0 GiB", "256.0 MiB", "cgroup")


def test_a_lease_is_refused_while_the_cgroup_has_no_room(start_daemon, connect, cgroup):
    daemon = start_daemon("kind=host,size=100%,reserve=0", prefix=cgroup.prefix)
    client = connect(daemon)
    cgroup.use(200 * MIB)
    with refused(Code.RESOURCE_EXHAUSTED, "64.0 MiB", "only 8.0 MiB of the 256.0 MiB"):
        client.lease(1, 64 * MIB)
    assert client.bank().leased_bytes == 0
    assert not memfds(daemon)
    # What was only preferred is not insisted on.
    assert client.lease(1, MIB, preferred_bytes=32 * MIB).size_bytes == MIB
    cgroup.use(0)
    assert_fresh_and_backed(client, 2, 64 * MIB)


def test_a_short_machine_takes_back_the_reserve_of_every_bank(start_daemon, connect, cgroup):
    banks = [f"name={name},kind=host,size=128MiB,reserve=8MiB" for name in "ab"]
    daemon = start_daemon(*banks, prefix=cgroup.prefix)
    client = connect(daemon)
    await_reserve(client, 8 * MIB, bank=0)
    await_reserve(client, 8 * MIB, bank=1)
    cgroup.use(256 * MIB)
    with refused(Code.RESOURCE_EXHAUSTED, "cgroup"):
        client.lease(1, 64 * MIB)
    assert not memfds(daemon)


def test_the_reserve_serves_a_lease_of_any_size_and_fills_again(start_daemon, connect):
    daemon = start_daemon("kind=host,size=128MiB,reserve=8MiB")
    client = connect(daemon)
    for size in (8 * MIB, 3 * MIB + 64 * KIB, 41 * MIB):
        await_reserve(client, 8 * MIB)
        ready = memfds(daemon)
        assert list(ready.values()) == [8 * MIB]
        assert client.bank().available_bytes == 128 * MIB
        assert assert_fresh_and_backed(client, 1, size) in ready
        client.release(1)
        client.await_leased(0)


def test_the_reserve_yields_to_a_bank_that_fills(start_daemon, connect):
    daemon = start_daemon("kind=host,size=64MiB,reserve=100%")
    client = connect(daemon)
    await_reserve(client, 64 * MIB)
    for lease, size in enumerate((2 * MIB, 30 * MIB, 32 * MIB), start=1):
        client.lease(lease, size)
        await_reserve(client, client.bank().available_bytes)
        until(lambda: sum(memfds(daemon).values()) == 64 * MIB, "the bank to hold its size")


@pytest.mark.parametrize(
    ("call", "shown"),
    [
        ("mbind", "mbind is refused"),
        ("MADV_COLLAPSE", "small pages: MADV_COLLAPSE is refused"),
        ("pidfd_open", "pidfd_open is refused"),
    ],
)
def test_a_refused_system_call_is_done_without_and_shown(start_daemon, connect, wire, call, shown):
    daemon = start_daemon("kind=host,size=64MiB,numa_node=0", prefix=refusing(call))
    client = connect(daemon)
    assert_fresh_and_backed(client, 1, 41 * MIB)
    assert any(shown in fallback for fallback in client.bank().fallbacks)
    assert shown in daemon.log()
    client.close()
    wire(daemon).await_leased(0)


def test_an_old_kernel_still_backs_every_page(start_daemon, connect):
    bank = "kind=host,size=16MiB,huge_pages=off"
    client = connect(start_daemon(bank, prefix=refusing("MADV_POPULATE_WRITE")))
    assert_fresh_and_backed(client, 1, 9 * MIB)


def test_huge_pages_asked_for_by_name_do_not_fall_back():
    flags = ["--check", "--bank", "kind=host,size=4MiB,huge_pages=on"]
    assert_fails(run_mtierd(*flags, prefix=refusing("MADV_COLLAPSE")), "huge_pages", "Use auto")
