"""Shares that live at an agent."""

import os
import pwd

import grpc
import pytest

from tests.agent.support import RAM
from tests.ctl.support import ctl, output
from tests.daemon.disks import disk, file_name, names_in
from tests.daemon.test_policy import ADMINS, ALICE, BOB, OPEN, TEAM
from tests.daemon.wire import MEMFD, SCRATCH, Code, refused
from tests.dpu.support import HOST, PAGE, read, ticket_of
from tests.harness import MIB, until


@pytest.fixture
def other(agent, start_daemon, connect):
    """A client of a second node, where the agent is bank 1."""
    return connect(start_daemon(HOST, agent.bank_spec("remote")))


def test_a_share_crosses_to_another_node(agent, client, other):
    manifest = os.urandom(3 * MIB)
    share = client.push(agent, "w", b"over", size=MIB, manifest=manifest)
    assert (share.name, share.bank_id, share.bank, share.size_bytes) == ("w", 0, "dpu", MIB)
    client.close()
    attached = other.attach(1, "w")
    assert (attached.share.bank_id, attached.share.bank, attached.share.readers) == (1, "remote", 1)
    assert (attached.segment.bank_id, attached.segment.size_bytes) == (1, MIB)
    assert attached.manifest == manifest
    assert read(agent, ticket_of(attached.segment)) == b"over"
    assert other.shares() == other.shares("w") == {"w": attached.share}
    assert other.shares("x") == {}


def test_shares_count_against_every_nodes_size(agent, start_daemon, connect, other):
    client = connect(start_daemon(agent.bank_spec(size="16MiB")))
    client.push(agent, "w", size=12 * MIB)
    client.await_leased(12 * MIB)
    assert (client.bank().available_bytes, other.bank(1).leased_bytes) == (4 * MIB, 12 * MIB)
    with refused(Code.RESOURCE_EXHAUSTED, "shares hold 12.0 MiB"):
        client.lease(1, 5 * MIB)
    other.unpublish("w")
    client.lease(1, 16 * MIB)


def test_publishing_may_be_repeated_and_a_refusal_keeps_the_lease(agent, client, other):
    share = client.push(agent, "w")
    assert client.call("Publish", lease_id=SCRATCH, name=b"w").share == share
    with refused(Code.INVALID_ARGUMENT, "no lease"):
        client.call("Publish", lease_id=SCRATCH, name=b"x")
    with refused(Code.ALREADY_EXISTS, '"w"'):
        other.push(agent, "w", b"second", bank_id=1)
    with refused(Code.INVALID_ARGUMENT, "slash"):
        other.call("Publish", lease_id=SCRATCH, name=b"a/b")
    other.call("Publish", lease_id=SCRATCH, name=b"x")
    assert (client.pull(agent, 1, "w"), client.pull(agent, 2, "x")) == (b"data", b"second")


def test_a_hold_keeps_its_version_until_release_or_death(agent, client, other, wire):
    client.push(agent, "w", b"old", size=MIB)
    assert other.pull(agent, 1, "w") == b"old"
    client.push(agent, "w", b"new", size=2 * MIB, replace=True)
    assert (other.pull(agent, 1, "w"), other.pull(agent, 2, "w")) == (b"old", b"new")
    client.unpublish("w")
    with refused(Code.NOT_FOUND, 'no share "w"'):
        other.attach(3, "w")
    with refused(Code.NOT_FOUND, 'no share "w"'):
        other.unpublish("w")
    assert wire(agent).bank().leased_bytes == 3 * MIB
    other.release(1)
    wire(agent).await_leased(2 * MIB)
    other.close()
    wire(agent).await_leased(0)


@pytest.mark.parametrize("encrypt", [False])
def test_the_room_of_a_released_hold_can_be_leased_at_once(agent, relay, start_daemon, connect):
    client = connect(start_daemon(agent.bank_spec(address=relay.address, size="16MiB")))
    client.push(agent, "w", size=12 * MIB)
    client.await_leased(12 * MIB)
    ticket = ticket_of(client.attach(1, "w").segment)
    client.unpublish("w")
    _, pass_release_on = relay.hold(ticket.holder_id, lambda: client.release(1))
    lease = client.ask(2, 16 * MIB)
    with pytest.raises(grpc.FutureTimeoutError):
        lease.result(timeout=0.1)
    pass_release_on()
    assert lease.result().size_bytes == 16 * MIB


def test_holds_at_an_agent_and_leases_have_separate_limits(agent, other):
    other.push(agent, "w", bank_id=1)
    other.attach(9000, "w")
    page = {"bank": "near", "kind": other.bank().kind, "size_bytes": PAGE}
    for first in range(1, 8193, 256):
        other.call("Declare", declarations=[{**page, "lease_id": first + i} for i in range(256)])
    assert other.pull(agent, 9001, "w") == b"data"
    with refused(Code.RESOURCE_EXHAUSTED, "limit of 8192 leases"):
        other.lease(9002, PAGE, bank_id=1)


def test_an_id_names_one_thing(agent, other):
    other.push(agent, "w", bank_id=1)
    other.publish("near")
    other.attach(1, "w")
    other.read(2, "near")
    other.lease(3, PAGE)
    with refused(Code.INVALID_ARGUMENT, "is a hold"):
        other.lease(1, PAGE)
    for lease, name in [(1, "near"), (2, "w"), (3, "w"), (0, "w")]:
        with refused(Code.INVALID_ARGUMENT, "Choose another"):
            other.attach(lease, name)
    with refused(Code.FAILED_PRECONDITION, "HANDLE_TYPE_TICKET"):
        other.attach(4, "w", accepted_handles=[MEMFD])


def test_a_transient_share_ends_with_its_last_holder(agent, client, other):
    assert not client.push(agent, "w", transient=True).keep
    other.attach(1, "w")
    client.close()
    assert list(other.shares()) == ["w"]
    other.release(1)
    until(lambda: not other.shares(), "the share to end")


def test_a_name_means_its_latest_version_and_replacing_spares_other_agents(
    start_agent, start_daemon, connect
):
    agents = start_agent(), start_agent()
    client = connect(start_daemon(agents[0].bank_spec("a"), agents[1].bank_spec("b"), HOST))
    versions = [client.publish("w", bank_id=2).version]
    for last, bank, listed in [(2, 0, [0]), (0, 1, [0, 1]), (1, 2, [0, 1, 2])]:
        client.lease(1, PAGE, bank_id=bank)
        with refused(Code.ALREADY_EXISTS, f'in bank "{client.bank(last).name}"'):
            client.call("Publish", lease_id=1, name=b"w")
        share = client.call("Publish", lease_id=1, name=b"w", replace=True).share
        assert client.shares("w") == {"w": share}
        assert sorted(each.bank_id for each in client.call("ListShares").shares) == listed
        versions.append(share.version)
    assert versions == sorted(set(versions))


def test_a_replacement_in_a_local_bank_leaves_other_nodes_their_copy(agent, client, other):
    client.push(agent, "w", b"remote")
    other.publish("w", b"near", replace=True)
    assert (client.pull(agent, 1, "w"), other.read(1, "w")) == (b"remote", b"near")


def test_a_client_cannot_choose_its_version(other):
    with refused(Code.INVALID_ARGUMENT, "newer_than"):
        other.publish("w", newer_than=1 << 60)


def test_of_racing_publishers_in_two_banks_one_wins(other):
    for lease in range(1, 9):
        other.lease(lease, PAGE, bank_id=lease % 2)
    calls = [other.start("Publish", lease_id=lease, name=b"w") for lease in range(1, 9)]
    assert [call.code() for call in calls].count(Code.ALREADY_EXISTS) == 7
    assert len(other.call("ListShares").shares) == 1


def test_a_damaged_share_at_an_agent_is_data_loss_and_can_be_removed(
    start_agent, start_daemon, user, tmp_path
):
    ssd = tmp_path / "ssd"
    agent = start_agent(disk(ssd))
    node = start_daemon(agent.bank_spec(), HOST, flags=OPEN)
    alice, bob = user(node, ALICE), user(node, BOB)
    for name in ("removed", "replaced", "moved"):
        alice.push(agent, name)
    agent.stop()
    for path in ssd.iterdir():
        os.truncate(path, path.stat().st_size - 1)
    agent.start()
    assert alice.shares() == alice.shares("removed") == {}
    with refused(Code.DATA_LOSS, agent.address, file_name("removed", ALICE), "cut short"):
        alice.attach(1, "removed")
    with refused(Code.DATA_LOSS, "Ask its owner"):
        bob.attach(1, f"{ALICE}/removed")
    with refused(Code.PERMISSION_DENIED, "administrators"):
        bob.unpublish(f"{ALICE}/removed")
    with refused(Code.ALREADY_EXISTS, '"dpu"'):
        alice.publish("moved", bank_id=1)
    alice.release(SCRATCH)
    alice.unpublish("moved")
    alice.unpublish("removed")
    alice.push(agent, "replaced", b"new", replace=True)
    assert alice.pull(agent, 1, "replaced") == b"new"
    assert names_in(ssd) == [file_name("replaced", ALICE)]


def test_a_damaged_share_on_the_node_keeps_its_name(agent, start_daemon, connect, tmp_path):
    ssd = tmp_path / "ssd"
    ssd.mkdir()
    (ssd / file_name("w")).write_text("damaged")
    client = connect(start_daemon(agent.bank_spec(), disk(ssd)))
    with refused(Code.ALREADY_EXISTS, '"ssd"'):
        client.push(agent, "w")
    client.call("Publish", lease_id=SCRATCH, name=b"w", replace=True)
    assert (client.pull(agent, 1, "w"), names_in(ssd)) == (b"data", [])


def test_a_name_taken_during_an_outage_hides_the_remote_share_and_spares_it(
    start_agent, start_daemon, connect, tmp_path
):
    agent = start_agent(f"kind=disk,size=64MiB,path={tmp_path / 'ssd'}")
    client = connect(start_daemon(agent.bank_spec(), HOST))
    client.push(agent, "w", b"remote")
    agent.stop()
    client.publish("w", b"near", bank_id=1)
    agent.start()
    assert [share.bank for share in client.call("ListShares").shares] == ["near", "dpu"]
    assert client.read(1, "w") == b"near"
    client.unpublish("w")
    assert client.pull(agent, 2, "w") == b"remote"


def test_a_replacement_does_not_leave_an_agent_that_is_out_of_reach(
    start_agent, start_daemon, tmp_path
):
    agent = start_agent(disk(tmp_path / "ssd"), grace="1s")
    node = start_daemon(agent.bank_spec(), HOST)
    (tmp_path / "file").write_bytes(b"data")
    push = ["push", "--socket", node.socket, "--replace", tmp_path / "file"]
    output(*push, "w", "--bank", "dpu")
    agent.stop()
    assert "it is offline" in ctl(*push, "w").stderr
    assert 'in bank "near"' in output(*push, "new")
    agent.start()
    assert 'in bank "dpu"' in output(*push, "w")


def test_a_node_sees_each_share_of_its_own_remote_banks_once(start_agent, start_daemon, connect):
    small = "name=small,kind=host,size=4MiB,reserve=0,overflow=ram"
    agent = start_agent(small, RAM, "name=apart,kind=host,size=4MiB,reserve=0")
    for bank, name in enumerate(["s", "r", "a"]):
        connect(agent).publish(name, bank_id=bank)
    chained = agent.bank_spec("chained", remote_bank="small")
    alias = agent.bank_spec("alias", remote_bank="ram", address=f"localhost:{agent.port}")
    for specs, banks in [([chained], "chained"), ([chained, alias], "alias")]:
        client = connect(start_daemon(*specs))
        listing = [(share.name, share.bank) for share in client.call("ListShares").shares]
        assert listing == [("r", banks), ("s", "chained")]
        assert client.pull(agent, 1, "r") == b"data"
        with refused(Code.NOT_FOUND):
            client.attach(2, "a")
        with refused(Code.NOT_FOUND):
            client.unpublish("a")


def test_users_are_matched_by_uid(agent, start_daemon, user, connect):
    here, there = (start_daemon(agent.bank_spec(), flags=OPEN) for _ in range(2))
    alice, bob, admin = user(here, ALICE), user(there, BOB), user(there, BOB + 1, ADMINS)
    alice.push(agent, "w", b"hers")
    bob.push(agent, "w", b"his")
    connect(here).push(agent, "base", b"ours", is_public=True)
    base = f"{pwd.getpwuid(0).pw_name}/base"
    assert (user(there, ALICE).pull(agent, 1, "w"), bob.pull(agent, 1, "w")) == (b"hers", b"his")
    assert (bob.pull(agent, 2, base), bob.attach(3, "0/base").share.name) == (b"ours", base)
    assert list(bob.shares()) == [base, "w"]
    assert list(admin.shares()) == [base, f"{ALICE}/w", f"{BOB}/w"]
    assert bob.shares(f"{ALICE}/w") == {}
    for stranger in (bob, admin):
        with refused(Code.PERMISSION_DENIED, "private"):
            stranger.attach(4, f"{ALICE}/w")
    with refused(Code.PERMISSION_DENIED, "administrators"):
        bob.unpublish(base)
    with refused(Code.NOT_FOUND, "knows no user"):
        bob.attach(4, "no such user/w")
    admin.unpublish(f"{ALICE}/w")
    assert list(alice.shares()) == [base]


def test_groups_and_observers_apply(agent, start_daemon, user, connect):
    node = start_daemon(agent.bank_spec(allow_groups=TEAM), flags=OPEN)
    user(node, ALICE, TEAM).push(agent, "w", is_public=True)
    assert user(node, BOB, TEAM).pull(agent, 1, f"{ALICE}/w") == b"data"
    with refused(Code.PERMISSION_DENIED, "allow_groups"):
        user(node, BOB).attach(1, f"{ALICE}/w")
    observer = connect(node, observer=True)
    assert list(observer.shares()) == [f"{ALICE}/w"]
    with refused(Code.PERMISSION_DENIED, "observer"):
        observer.attach(1, f"{ALICE}/w")
