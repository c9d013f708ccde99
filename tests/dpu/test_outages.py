"""Agents that are down, stopped, restarted or behind a bad link."""

import resource
import signal

import pytest

from tests.agent import speaker
from tests.agent.support import write_token
from tests.daemon.wire import SCRATCH, Code, refused
from tests.dpu.support import HOST, read, stopped, write
from tests.harness import MIB, until


def lease_code(client):
    error = client.ask(1, MIB).exception()
    return error and error.code()


def test_a_daemon_starts_without_its_agent_and_picks_it_up(agent, start_daemon, connect):
    agent.stop()
    node = start_daemon(agent.bank_spec())
    client = connect(node)
    bank = client.bank()
    assert (bank.state, bank.available_bytes) == ("offline", 0)
    assert "Connection refused" in bank.detail
    for _ in range(3):
        with refused(Code.UNAVAILABLE, '"dpu"', "offline", agent.address, "refused"):
            client.lease(1, MIB)
    agent.start()
    until(lambda: f"agent {agent.address} is ready" in node.log(), "an unprompted dial")
    assert node.log().count("is offline") == 1
    assert client.bank().available_bytes == 64 * MIB


def test_an_agent_that_is_up_is_ready_at_the_start(node):
    assert "64.0 MiB (agent" in node.log().split("ready on")[0]


def test_a_daemon_starts_and_stops_beside_a_silent_agent(agent, start_daemon, connect):
    with stopped(agent):
        node = start_daemon(agent.bank_spec())
        assert "no answer" in connect(node).bank().detail
        assert node.stop() == 0


def test_a_wrong_token_is_named(agent, start_daemon, connect, tmp_path):
    write_token(tmp_path / "wrong", "another token")
    client = connect(start_daemon(agent.bank_spec(token_file=tmp_path / "wrong")))
    assert client.bank().state == "offline"
    assert "token" in client.bank().detail
    with refused(Code.UNAVAILABLE, "token"):
        client.lease(1, MIB)


@pytest.mark.parametrize("encrypt", [True, False])
def test_ends_that_disagree_about_encrypt_are_named(agent, start_daemon, connect, encrypt):
    client = connect(start_daemon(agent.bank_spec(encrypt=not encrypt), agent.bank_spec("same")))
    assert [client.bank(bank).state for bank in (0, 1)] == ["offline", "ready"]
    words = f"the agent has encrypt = {encrypt}", f"bank has encrypt = {not encrypt}"
    with refused(Code.UNAVAILABLE, *map(str.lower, words)):
        client.lease(1, MIB)


def test_an_unknown_remote_bank_takes_no_other_offline(agent, start_daemon, connect):
    client = connect(start_daemon(agent.bank_spec("typo", remote_bank="rum"), agent.bank_spec()))
    assert [client.bank(bank).state for bank in (0, 1)] == ["offline", "ready"]
    with refused(Code.UNAVAILABLE, 'no bank "rum"', '"ram"'):
        client.lease(1, MIB)


def test_a_lease_dials_at_once_and_a_restart_is_survived(agent, client, wire):
    old = client.ticket(1, MIB)
    agent.stop(signal.SIGKILL)
    with refused(Code.ABORTED, "offline"):
        client.lease(2, MIB)
    agent.start()
    assert client.ticket(2, 2 * MIB).holder_id == old.holder_id
    with refused(Code.DATA_LOSS, "has restarted"):
        client.call("Publish", lease_id=1, name=b"w")
    client.release(1)
    client.await_leased(2 * MIB)
    assert wire(agent).bank().leased_bytes == 2 * MIB


def test_after_the_grace_period_nobody_is_told_to_wait(start_agent, start_daemon, connect):
    agent = start_agent(grace="1s")
    client = connect(start_daemon(agent.bank_spec()))
    agent.stop(signal.SIGKILL)
    until(lambda: lease_code(client) == Code.UNAVAILABLE, "the grace period to pass")
    with refused(Code.NOT_FOUND, 'bank "dpu" is offline'):
        client.attach(1, "w")


def test_an_offline_bank_is_passed_over(agent, start_daemon, connect):
    first = "name=first,kind=host,size=1MiB,reserve=0,overflow=dpu"
    client = connect(start_daemon(first, agent.bank_spec(overflow="near"), HOST))
    agent.stop()
    assert client.lease(1, 2 * MIB).bank_id == 2
    with refused(Code.ABORTED, '"first"', "it is offline", '"near"'):
        client.lease(2, 9 * MIB)


def test_a_silent_agent_holds_up_nothing_and_hears_of_it_all_later(
    agent, start_daemon, connect, wire
):
    node = start_daemon(agent.bank_spec(), HOST)
    client, doomed = connect(node), connect(node)
    kept = client.ticket(1, MIB)
    write(agent, kept, b"kept")
    client.lease(2, 2 * MIB)
    doomed.lease(1, 4 * MIB)
    client.push(agent, "remote", size=8 * MIB)
    client.await_leased(15 * MIB)
    with stopped(agent):
        client.release(2)
        doomed.close()
        with refused(Code.ABORTED, "no answer"):
            client.lease(3, MIB)
        assert (client.bank().state, client.bank().available_bytes) == ("offline", 0)
        client.await_leased(9 * MIB)
        client.publish("near", bank_id=1)
        assert client.read(4, "near") == b"data"
        assert (list(client.shares()), client.shares("remote")) == (["near"], {})
        with refused(Code.ABORTED, 'bank "dpu" is offline'):
            client.attach(5, "remote")
        with refused(Code.ABORTED, 'bank "dpu" is offline'):
            client.unpublish("remote")
        with refused(Code.ABORTED, 'bank "dpu" is offline'):
            client.call("Publish", lease_id=1, name=b"later")
    wire(agent).await_leased(9 * MIB)
    assert read(agent, kept) == b"kept"
    assert client.call("Publish", lease_id=1, name=b"later").share.bank == "dpu"


def test_a_healthy_agent_is_not_polled(agent, relay, start_daemon, connect):
    start_daemon(agent.bank_spec(address=relay.address))
    # Another node's wait for a silent agent is the clock.
    before = relay.passed
    other = connect(start_daemon(agent.bank_spec()))
    with stopped(agent):
        other.await_state("offline")
    assert relay.passed == before


@pytest.mark.parametrize("to_agent", [True, False])
def test_damage_to_any_one_frame_costs_nothing(agent, relay, start_daemon, connect, wire, to_agent):
    client = connect(start_daemon(agent.bank_spec(address=relay.address)))
    left = [0]

    def tamper(data, direction):
        left[0] -= direction == to_agent
        hit = direction == to_agent and left[0] == 0
        return data[:-1] + bytes([data[-1] ^ 1]) if hit else data

    relay.tamper = tamper
    for frame in range(1, 100):
        left[0] = frame
        client.push(agent, "w", b"%d" % frame, size=MIB)
        assert client.pull(agent, 1, "w") == b"%d" % frame
        client.unpublish("w")
        client.release(1, SCRATCH)
        wire(agent).await_leased(0)
        if left[0] > 0:
            break
    assert 5 < frame < 99


def test_a_lease_whose_reply_never_came_is_released(agent, relay, start_daemon, connect, wire):
    client, remote = connect(start_daemon(agent.bank_spec(address=relay.address))), wire(agent)
    passing = relay.tamper
    relay.tamper = lambda data, to_agent: (
        data if to_agent or not remote.bank().leased_bytes else b""
    )
    with refused(Code.ABORTED, "no answer"):
        client.lease(1, MIB)
    assert remote.bank().leased_bytes == MIB
    relay.tamper = passing
    remote.await_leased(0)


@pytest.mark.parametrize("encrypt", [False])
def test_a_request_that_is_given_up_ends_with_a_reset(agent, relay, start_daemon, connect):
    """Only then does the kernel stop sending it."""
    client = connect(start_daemon(agent.bank_spec(address=relay.address)))
    call, _ = relay.hold(b"unheard", lambda: client.start("Unpublish", name=b"unheard"))
    call.cancel()
    assert until(lambda: relay.node_endings) == ["reset"]


def test_an_agent_that_takes_no_more_connections_is_passed_over(agent, start_daemon, connect):
    specs = agent.bank_spec(overflow="near"), HOST, agent.bank_spec("alone")
    client = connect(start_daemon(*specs))
    _, most = resource.prlimit(agent.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(agent.pid, resource.RLIMIT_NOFILE, (48, most))
    assert client.lease(1, MIB).bank_id == 1
    with refused(Code.UNAVAILABLE, '"alone"', "48 open files"):
        client.lease(2, MIB, bank_id=2)


@pytest.mark.parametrize(("version", "older"), [(1, "agent"), (7, "node")])
def test_an_agent_of_another_version_is_named(agent, relay, start_daemon, connect, version, older):
    challenge = speaker.frame("Challenge", protocol_version=version)
    relay.tamper = lambda data, to_agent: b"" if to_agent else challenge
    client = connect(start_daemon(agent.bank_spec(address=relay.address)))
    with refused(Code.UNAVAILABLE, f"protocol version {version}", "node speaks version 2"):
        client.lease(1, MIB)
    assert f"Upgrade mtier on the {older}" in client.bank().detail
