"""A dpu bank's keys, and what it says of itself."""

import select
import shutil
import socket

import pytest

from tests.agent.support import RAM, write_token
from tests.daemon.wire import Code, assert_fails, refused, run_mtierd
from tests.dpu.support import TCP, UCX
from tests.harness import MIB, MTIERD
from tests.production.support import toml


@pytest.fixture
def check(tmp_path):
    write_token(tmp_path / "token")

    def run(prefix=(), **keys):
        keys = {"kind": "dpu", "address": "127.0.0.1", "token_file": tmp_path / "token", **keys}
        spec = ",".join(f"{key}={value}" for key, value in keys.items() if value is not None)
        return run_mtierd("--check", "--bank", spec, prefix=prefix)

    return run


@pytest.fixture
def without_ucx(tmp_path):
    """A prefix that runs a copy of mtierd with no plug-in beside it."""
    (tmp_path / "bin").mkdir()
    return ["sh", "-c", 'shift; exec "$0" "$@"', shutil.copy(MTIERD, tmp_path / "bin")]


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("address", None, "is missing"),
        ("address", "127.0.0.1:99999", "is not an address"),
        ("address", "tcp://127.0.0.1", "is not an address"),
        ("address", "127.0.0.1:0", "the port is 0"),
        ("token_file", None, "is missing"),
        ("token_file", "/dev/null", "is empty"),
        ("transport", "tpc", 'Did you mean "tcp"'),
        ("transport", "ucx", "UCX cannot encrypt"),
        ("encrypt", "flase", 'Did you mean "false"'),
        ("remote_bank", "x" * 65, "cannot name a bank"),
        ("size", "16", "unit missing"),
        ("size", "0%", "less than the smallest"),
        ("size", "101%", "more than 100%"),
        ("client_quota", "16", "less than the smallest"),
        ("user_quota", "lots", "is not a size"),
        ("path", "/tmp", "is not a key of a dpu bank"),
    ],
)
def test_a_bad_value_is_refused_by_name(check, key, value, words):
    assert_fails(check(**{key: value}), key, words)


def test_a_token_that_every_user_can_read_fails_a_check_and_a_reload(
    agent, client, check, tmp_path
):
    for path in (tmp_path / "token", agent.token_file):
        path.chmod(0o644)
    assert_fails(check(), "token_file", f"chmod o-rw '{tmp_path / 'token'}'")
    with refused(Code.INVALID_ARGUMENT, "chmod o-rw", "old configuration stays"):
        client.call("Reload")
    client.lease(1, MIB)


def test_a_bank_of_a_rejected_reload_is_not_polled(agent, start_daemon, connect, tmp_path):
    config = tmp_path / "mtierd.toml"
    config.write_text(toml(agent.bank_spec()))
    node = start_daemon(flags=["--config", config])
    client = connect(node)
    rejected = agent.bank_spec("typo", remote_bank="rum"), "kind=host,size=1000TiB"
    config.write_text(toml(agent.bank_spec(), *rejected))
    with refused(Code.INVALID_ARGUMENT, "old configuration stays"):
        client.call("Reload")
    # A poll's messages are written before the next poll begins.
    assert client.bank().state == client.bank().state == "ready"
    assert 'bank "rum"' not in node.log()


@pytest.mark.parametrize(("encrypt", "words"), [(True, "encrypted"), (False, "in clear")])
def test_the_bank_says_whether_it_encrypts_and_tickets_never_have_the_token(
    agent, client, encrypt, words
):
    assert f"{words} over" in client.bank().detail
    ticket = client.ticket(1, MIB)
    assert ticket.in_clear != encrypt
    assert agent.token.encode() not in ticket.SerializeToString()


def test_check_does_not_dial(check):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        result = check(address=address, size="50%", client_quota="10%")
        assert result.returncode == 0, result
        assert address in result.stdout
        assert "client_quota 10%" in result.stdout
        assert not select.select([listener], [], [], 0)[0]


def test_the_port_has_a_default(check):
    assert "[::1]:18517" in check(address="::1").stdout


def test_a_name_is_looked_up_and_tickets_have_the_number(agent, start_daemon, connect):
    client = connect(start_daemon(agent.bank_spec(address=f"localhost:{agent.port}")))
    assert client.ticket(1, MIB).address == agent.address


def test_remote_bank_is_a_name_or_a_number(start_agent, start_daemon, connect, wire):
    agent = start_agent(RAM, "name=more,kind=host,size=16MiB,reserve=0")
    specs = [agent.bank_spec(f"b{i}", remote_bank=remote) for i, remote in enumerate(["MORE", 1])]
    client = connect(start_daemon(*specs, agent.bank_spec()))
    assert [client.bank(i).capacity_bytes for i in range(3)] == [16 * MIB, 16 * MIB, 64 * MIB]
    assert f'agent {agent.address}, bank "more"' in client.bank().detail
    holders = {client.ticket(i + 1, MIB, bank_id=i).holder_id for i in range(3)}
    assert len(holders) == 1
    assert [bank.leased_bytes for bank in wire(agent).call("ListBanks").banks] == [MIB, 2 * MIB]


@pytest.mark.parametrize(("size", "before", "after"), [("25%", 16, 8), ("48MiB", 48, 32)])
def test_the_size_follows_the_remote_bank(agent, start_daemon, connect, size, before, after):
    client = connect(start_daemon(agent.bank_spec(size=size)))
    assert client.bank().capacity_bytes == before * MIB
    connect(agent).call("Resize", bank="ram", size="32MiB")
    with refused(Code.RESOURCE_EXHAUSTED, f"its whole size is {after}.0 MiB"):
        client.lease(1, after * MIB + 1)
    client.lease(1, after * MIB)
    assert client.bank().capacity_bytes == after * MIB


def test_resizing_sets_this_nodes_cap(client):
    assert client.call("Resize", bank="dpu", size="25%").bank.capacity_bytes == 16 * MIB
    with refused(Code.RESOURCE_EXHAUSTED, "mtierctl resize dpu 24MiB"):
        client.lease(1, 17 * MIB)
    with refused(Code.INVALID_ARGUMENT, "more than the 64.0 MiB that the agent has"):
        client.call("Resize", bank="dpu", size="65MiB")


def test_auto_says_why_it_is_tcp(agent, start_daemon, connect, without_ucx):
    specs = agent.bank_spec(), agent.bank_spec("plain", transport="tcp")
    client = connect(start_daemon(*specs, prefix=without_ucx))
    for bank in (0, 1):
        ticket = client.ticket(bank + 1, MIB, bank_id=bank)
        assert (ticket.transport, ticket.may_fall_back) == (TCP, False)
        assert client.bank(bank).detail.endswith("over TCP")
        assert ("TCP rather than UCX: " in str(client.bank(bank).fallbacks)) == (bank == 0)


def test_ucx_by_name_fails_at_the_start_without_the_plug_in(check, without_ucx):
    assert_fails(check(transport="ucx", encrypt=False, prefix=without_ucx), "transport", "plug-in")


@pytest.mark.parametrize("encrypt", [False])
def test_ucx_by_name_never_becomes_tcp(start_agent, start_daemon, connect, without_ucx):
    able, unable = start_agent(), start_agent(prefix=without_ucx)
    specs = able.bank_spec(transport="ucx"), unable.bank_spec("unable", transport="ucx")
    client = connect(start_daemon(*specs))
    ticket = client.ticket(1, MIB)
    assert (ticket.transport, ticket.may_fall_back) == (UCX, False)
    assert client.bank().detail.endswith("over UCX")
    with refused(Code.FAILED_PRECONDITION, '"unable"', "agent has no UCX plug-in"):
        client.lease(2, MIB, bank_id=1)
    assert client.bank(1).available_bytes == 0
    assert "no UCX plug-in" in client.bank(1).detail
