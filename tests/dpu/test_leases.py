"""Leasing from agents that answer."""

import signal

import pytest

from tests.agent import speaker
from tests.agent.support import RAM
from tests.daemon.wire import MEMFD, Code, open_descriptors, refused
from tests.dpu.support import HOST, PAGE, connect_with, read, write
from tests.harness import MIB, until


def test_a_ticket_reaches_its_segment(agent, node, connect):
    client = connect(node, job=b"llama")
    first, second = client.ticket(1, MIB + 1), client.ticket(2, 1)
    assert (first.address, first.size_bytes, first.grace_ms) == (agent.address, MIB + PAGE, 600_000)
    write(agent, first, b"one")
    write(agent, second, b"two")
    assert (read(agent, first), read(agent, second)) == (b"one", b"two")
    assert client.ticket(1, MIB + 1) == first
    assert first.holder_id == second.holder_id != connect(node).ticket(1, 1).holder_id
    assert "llama" in [holder.job for holder in connect(agent).call("ListClients").clients]


def test_a_share_gets_room_for_its_checksums_once(start_agent, start_daemon, connect, tmp_path):
    agent = start_agent(f"kind=disk,size=64MiB,path={tmp_path / 'ssd'}")
    client = connect(start_daemon(HOST, agent.bank_spec()))
    assert client.lease(1, 5 * MIB, for_share=True).size_bytes == 5 * MIB
    assert client.ticket(2, 5 * MIB, bank_id=1, for_share=True).size_bytes == 5 * MIB + 2 * PAGE


def test_memory_with_an_address_never_comes_from_an_agent(agent, start_daemon, connect):
    last = "name=last,kind=host,size=16MiB,reserve=0"
    client = connect(start_daemon(f"{HOST},overflow=dpu", agent.bank_spec(overflow="last"), last))
    assert client.lease(1, 9 * MIB).bank_id == 1
    assert client.lease(2, 9 * MIB, addressable=True).bank_id == 2
    with refused(Code.FAILED_PRECONDITION, '"dpu"', "memory with an address"):
        client.lease(3, MIB, bank_id=1, addressable=True)
    with refused(Code.FAILED_PRECONDITION, "HANDLE_TYPE_TICKET"):
        client.lease(3, MIB, bank_id=1, accepted_handles=[MEMFD])


def test_two_nodes_draw_on_one_agent(agent, client, start_daemon, connect):
    other = connect(start_daemon(agent.bank_spec(overflow="near"), HOST))
    client.lease(1, 60 * MIB)
    bank = other.bank()
    assert (bank.leased_bytes, bank.available_bytes) == (0, 4 * MIB)
    assert other.lease(1, 8 * MIB).bank_id == 1
    with refused(Code.RESOURCE_EXHAUSTED, agent.address, "60.0 MiB of 64.0 MiB are leased"):
        other.lease(2, 8 * MIB, overflow_limit=0)
    # The agent has less than the node would give.
    assert other.lease(2, MIB, preferred_bytes=8 * MIB).size_bytes == 2 * MIB
    assert other.bank().leased_bytes == 2 * MIB


def test_the_remote_bank_overflows_as_the_agent_says(start_agent, start_daemon, connect, wire):
    agent = start_agent("name=small,kind=host,size=4MiB,reserve=0,overflow=ram", RAM)
    client = connect(start_daemon(agent.bank_spec(remote_bank="small")))
    assert client.bank().capacity_bytes == 68 * MIB
    client.lease(1, 4 * MIB)
    client.lease(2, 32 * MIB)
    assert [bank.leased_bytes for bank in wire(agent).call("ListBanks").banks] == [
        4 * MIB,
        32 * MIB,
    ]


def test_released_space_is_at_once_anothers(agent, client, node, start_daemon, connect):
    clients = [client, connect(node), connect(start_daemon(agent.bank_spec()))]
    for each in clients * 4:
        each.lease(1, 48 * MIB)
        each.release(1)
        each.release(1)


def test_a_dead_clients_space_is_at_once_anothers(agent, node, connect, wire):
    for _ in range(8):
        client = connect(node)
        client.lease(1, 48 * MIB)
        client.close()
    wire(agent).await_leased(0)
    wire(node).await_leased(0)
    until(lambda: wire(agent).call("GetStatus").client_count == 0, "the holders to end")


def test_a_client_may_release_for_itself_first(agent, client, wire):
    ticket, kept = client.ticket(1, MIB), client.ticket(2, MIB)
    with connect_with(agent, ticket, speaker.CONTROL) as control:
        control.send(release={"lease_ids": [ticket.lease_id]})
        wire(agent).await_leased(MIB)
    client.release(1)
    client.await_leased(MIB)
    assert read(agent, kept) == b""


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_daemon_that_ends_releases_nothing(agent, node, client, connect, how):
    lease = client.ticket(1, MIB)
    write(agent, lease, b"mine")
    client.push(agent, "w", b"held")
    hold = speaker.kind("Ticket").FromString(client.attach(2, "w").segment.handle)
    client.unpublish("w")
    node.stop(how)
    client.close()
    node.start()
    assert connect(node).bank().available_bytes == 63 * MIB - PAGE
    assert (read(agent, lease), read(agent, hold)) == (b"mine", b"held")


def test_a_lease_outwaits_the_agents_wait_for_a_cache(agent, client, node, start_daemon, connect):
    other = connect(start_daemon(agent.bank_spec()))
    cached = client.ticket(1, 48 * MIB)
    with connect_with(agent, cached, speaker.CONTROL) as control:
        # The agent gives a silent holder longer than a node gives a silent agent.
        call = other.ask(1, 48 * MIB)
        assert control.reply().notice.trim_bank_ids
        assert other.bank().state == "ready"
        with refused(Code.RESOURCE_EXHAUSTED, "48.0 MiB of 64.0 MiB are leased"):
            call.result()


def test_quotas_may_be_parts_of_the_remote_bank(agent, start_daemon, connect):
    node = start_daemon(agent.bank_spec(client_quota="25%", user_quota="24MiB"))
    first, second = connect(node), connect(node)
    with refused(Code.RESOURCE_EXHAUSTED, "client_quota of 16.0 MiB"):
        first.lease(1, 17 * MIB)
    first.lease(1, 16 * MIB)
    call = second.ask(1, 9 * MIB)
    first.answer()
    with refused(Code.RESOURCE_EXHAUSTED, "user_quota of 24.0 MiB"):
        call.result()


def test_many_leases_at_once_leave_nothing_behind(agent, node, client, wire):
    before = open_descriptors(node)
    for call in [client.ask(lease, PAGE) for lease in range(1, 61)]:
        call.result()
    assert wire(agent).bank().leased_bytes == 60 * PAGE
    client.release(*range(1, 61))
    wire(agent).await_leased(0)
    until(lambda: open_descriptors(node) <= before + 4, "connections to close")


def test_two_nodes_may_be_each_others_agent(start_agent, connect):
    first = start_agent()
    second = start_agent(f"{RAM},overflow=dpu", first.bank_spec())
    first.stop()
    first = start_agent(f"{RAM},overflow=dpu", second.bank_spec(), port=first.port)
    for each in (first, second):
        client = connect(each)
        client.await_state("ready", bank=1)
        assert client.bank(1).capacity_bytes == 64 * MIB
        client.lease(1, MIB, bank_id=1)
