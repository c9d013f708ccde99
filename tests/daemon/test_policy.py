"""Quotas, groups, administrators and users' names, with processes of other users."""

import os
import pwd
import select
import socket
import subprocess
import sys

import pytest

from tests.daemon.disks import disk, fetch, publish
from tests.daemon.wire import SCRATCH, Code, Side, assert_fails, refused, run_mtierd
from tests.harness import MIB, until

ALICE, BOB, TEAM, ADMINS = 61001, 61002, 62001, 62002
OPEN = ["--socket-mode", "0666", "--admin-group", str(ADMINS)]
RAM = "name=ram,kind=host,size=64MiB,reserve=0"

# The daemon takes whoever connects the side socket for the client.
USER = """
import os, socket, sys
side, uid, gid, *groups = map(int, sys.argv[2:])
os.setgroups(groups), os.setgid(gid), os.setuid(uid)
side = socket.socket(fileno=side)
print(side.connect_ex(sys.argv[1]), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def user(cleanup, connect, tmp_path):
    """Connects as a process that has these ids."""
    if os.geteuid() != 0:
        pytest.skip("only root can start processes of other users")
    tmp_path.chmod(0o755)

    def start(daemon, uid, *groups, gid=None, **hello):
        side = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        directory, name = os.path.split(daemon.socket)
        ids = map(str, (side.fileno(), uid, uid if gid is None else gid, *groups))
        command = [sys.executable, "-I", "-c", USER, f"{name}.fd", *ids]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen(command, pass_fds=[side.fileno()], cwd=directory, **pipes)
        if error := int(cleanup.enter_context(process).stdout.readline()):
            raise OSError(error, os.strerror(error))
        return connect(daemon, side=Side(connected=side), **hello)

    return start


def was_asked(client):
    return bool(select.select([client.side.socket], [], [], 0)[0])


def test_the_sockets_mode_decides_who_connects(start_daemon, user):
    daemon = start_daemon(RAM)
    with pytest.raises(PermissionError):
        user(daemon, ALICE)
    assert user(daemon, ALICE, os.getegid()).publish("w").uid == ALICE
    with pytest.raises(PermissionError):
        user(start_daemon(RAM, flags=["--socket-mode", "0600"]), ALICE, os.getegid())


def test_names_are_per_user_and_only_public_shares_cross(start_daemon, user, connect):
    daemon = start_daemon(RAM, flags=OPEN)
    alice, bob, root = user(daemon, ALICE), user(daemon, BOB), connect(daemon)
    alice.publish("w", b"hers")
    bob.publish("w", b"his!")
    root.publish("base", b"ours", is_public=True)
    base = f"{pwd.getpwuid(0).pw_name}/base"
    assert (alice.read(1, "w"), bob.read(1, "w")) == (b"hers", b"his!")
    assert bob.read(2, base) == bob.read(3, "0/base") == b"ours"
    assert set(bob.shares()) == {"w", base}
    assert not bob.shares(f"{ALICE}/w")
    assert set(root.shares()) == {"base", f"{ALICE}/w", f"{BOB}/w"}
    with refused(Code.NOT_FOUND):
        bob.attach(4, "base")
    for other in (bob, root):
        with refused(Code.PERMISSION_DENIED, "private"):
            other.attach(4, f"{ALICE}/w")
    with refused(Code.PERMISSION_DENIED, "another user's"):
        bob.unpublish(base)
    user(daemon, BOB, ADMINS, observer=True).unpublish(f"{ALICE}/w")
    assert list(alice.shares()) == [base]


def test_a_client_quota_asks_only_that_client_and_then_overflows(start_daemon, connect):
    daemon = start_daemon(f"{RAM},client_quota=25%,overflow=1", "kind=host,size=4MiB")
    greedy, other = connect(daemon, job=b"greedy"), connect(daemon)
    greedy.lease(1, 15 * MIB)
    other.lease(1, 16 * MIB)
    call = greedy.ask(2, 8 * MIB)
    greedy.answer()
    with refused(Code.RESOURCE_EXHAUSTED, '"greedy" has 15.0 MiB', "client_quota of 16.0 MiB"):
        call.result()
    call = greedy.ask(2, 2 * MIB)
    greedy.answer()
    assert call.result().bank_id == 1
    greedy.descriptor(2).close()
    call = greedy.ask(3, 8 * MIB)
    greedy.side.expect("notice")
    greedy.release(1)
    assert call.result().bank_id == 0
    assert not was_asked(other)


def test_a_user_quota_counts_all_its_clients_and_versions(start_daemon, user):
    daemon = start_daemon(f"{RAM},user_quota=16MiB", flags=OPEN)
    first, second, bob = user(daemon, ALICE), user(daemon, ALICE), user(daemon, BOB)
    first.publish("w", size=8 * MIB, is_public=True)
    bob.read(1, f"{ALICE}/w")
    bob.lease(2, 16 * MIB)
    first.unpublish("w")
    first.lease(1, 4 * MIB)
    call = second.ask(1, 8 * MIB)
    first.answer()
    words = [f"user {ALICE} has 12.0 MiB", "user_quota of 16.0 MiB", "shares hold 8.0 MiB"]
    with refused(Code.RESOURCE_EXHAUSTED, *words):
        call.result()
    assert not was_asked(bob)
    bob.release(1)
    assert second.lease(1, 12 * MIB).size_bytes == 12 * MIB


def test_a_bank_serves_only_its_groups_and_administrators(start_daemon, user):
    daemon = start_daemon(
        f"name=team,kind=host,size=8MiB,allow_groups=root,{TEAM},overflow=ram",
        "name=small,kind=host,size=1MiB,overflow=team",
        RAM,
        flags=OPEN,
    )
    members = [user(daemon, ALICE, 5, TEAM), user(daemon, ALICE, gid=TEAM)]
    for client in (*members, user(daemon, ALICE, ADMINS)):
        assert client.call("FindBank").banks[0].name == "team"
        assert client.lease(1, 2 * MIB, bank_id=1).bank_id == 0
    members[0].publish("w", is_public=True)
    bob = user(daemon, BOB)
    with refused(Code.PERMISSION_DENIED, '"team"', "allow_groups", str(TEAM)):
        bob.lease(1, MIB)
    with refused(Code.PERMISSION_DENIED, "allow_groups"):
        bob.attach(1, f"{ALICE}/w")
    assert [bank.name for bank in bob.call("FindBank").banks] == ["small", "ram"]
    assert bob.lease(1, 2 * MIB, bank_id=1, overflow_limit=1).bank_id == 2


@pytest.mark.parametrize(
    ("later", "admitted"),
    [
        ("name=renamed", [True, False]),
        (f"name=renamed,allow_groups={BOB}", [False, True]),
        ("name=team", [True, True]),
    ],
)
def test_a_disk_share_keeps_a_renamed_banks_groups_unless_others_are_set(
    start_daemon, user, connect, tmp_path, later, admitted
):
    earlier = start_daemon(f"{disk(tmp_path / 'ssd', name='team')},allow_groups=5:{TEAM}")
    share = publish(connect(earlier), "w", b"ours", is_public=True)
    earlier.stop()
    daemon = start_daemon(f"{later},kind=disk,size=16MiB,path={tmp_path / 'ssd'}", flags=OPEN)
    for client, may in zip([user(daemon, ALICE, TEAM), user(daemon, BOB)], admitted):
        if may:
            assert fetch(client, "0/w") == b"ours"
            continue
        # Nor by saying that it held the share before the restart.
        held = {"lease_id": SCRATCH, "bank": "renamed", "kind": "BANK_KIND_DISK", "size_bytes": 1}
        client.call("Declare", declarations=[{**held, "version_id": share.version_id}])
        with refused(Code.PERMISSION_DENIED, "allow_groups"):
            fetch(client, "0/w")


def test_only_its_owner_and_administrators_see_a_jobs_arguments(start_daemon, user):
    daemon = start_daemon(RAM, flags=[*OPEN, "--log-level", "debug"])
    job = user(daemon, ALICE, command=b"/bin/python train.py --token=SECRET")
    job.lease(1, 64 * MIB)
    for uid, groups, sees in [(ALICE, [], True), (BOB, [ADMINS], True), (BOB, [], False)]:
        call = user(daemon, uid, *groups, observer=True).start("ListClients")
        job.answer()
        (listed,) = call.result().clients
        assert listed.command == "/bin/python" + " train.py --token=SECRET" * sees
    call = user(daemon, BOB).ask(1, MIB)
    job.answer()
    with refused(Code.RESOURCE_EXHAUSTED, '"python", 64.0 MiB'):
        call.result()
    assert '"python" has connected' in daemon.log()
    assert "SECRET" not in daemon.log()


def test_only_administrators_trim_and_resize(start_daemon, user):
    daemon = start_daemon(RAM, flags=OPEN)
    alice, admin = user(daemon, ALICE), user(daemon, BOB, ADMINS, observer=True)
    for method in ("Trim", "Resize"):
        with refused(Code.PERMISSION_DENIED, "administrators", str(ADMINS)):
            alice.call(method, bank="ram")
    alice.lease(1, MIB)
    alice.lease(2, 2 * MIB)
    call = admin.start("Trim")
    notice = alice.side.expect("notice")
    alice.release(2)
    alice.side.send(report={"sequence": notice.sequence})
    assert call.result().freed_bytes == 2 * MIB
    assert admin.call("Resize", bank="RAM", size="1 gib").bank.capacity_bytes == 1024 * MIB


def test_shrinking_takes_nothing_away_and_stops_grants(daemon, connect):
    holder, admin = connect(daemon), connect(daemon)
    holder.lease(1, 8 * MIB)
    for size, word in [("", "missing"), ("lots", "not a size"), ("900TiB", "more than the")]:
        with refused(Code.INVALID_ARGUMENT, 'resize bank "ram"', word):
            admin.call("Resize", bank="ram", size=size)
    call = admin.start("Resize", bank="ram", size="4MiB")
    assert holder.answer().trim_bank_ids == [0]
    assert (call.result().bank.leased_bytes, call.result().bank.available_bytes) == (8 * MIB, 0)
    call = admin.ask(1, MIB)
    holder.answer()
    with refused(Code.RESOURCE_EXHAUSTED, "8.0 MiB of 4.0 MiB", "mtierctl resize ram 9MiB"):
        call.result()
    admin.call("Resize", bank="ram", size="9MiB")
    assert admin.lease(1, MIB).size_bytes == MIB


def test_percentages_follow_a_resize(start_daemon, connect):
    client = connect(start_daemon("kind=host,size=16MiB,reserve=50%,client_quota=25%"))
    for size in (32, 8):
        client.call("Resize", bank="0", size=f"{size}MiB")
        until(lambda size=size: client.bank().reserve_bytes == size * MIB // 2, "the reserve")
        with refused(Code.RESOURCE_EXHAUSTED, f"client_quota of {size // 4}.0 MiB"):
            client.lease(1, size * MIB // 4 + 1)


def test_a_wrong_policy_is_named_with_its_line(tmp_path):
    config = tmp_path / "m.toml"
    for line, words in [
        ('allow_groups = ["root", "no such group"]', 'no group "no such group"'),
        ("allow_groups = []", "names no group"),
        ("client_quota = 0", "remove it"),
        ('user_quota = "101%"', "more than 100%"),
    ]:
        config.write_text(f'[[bank]]\nkind = "host"\n{line}\n')
        assert_fails(run_mtierd("--config", config, "--check"), f"{config}:3", words)
    config.write_text('admin_group = 7\n[[bank]]\nkind = "host"\nallow_groups = ["root", 12]\n')
    shown = run_mtierd("--config", config, "--check").stdout
    assert 'allow_groups "root" "12"' in shown
    assert 'admin_group "7"' in shown
