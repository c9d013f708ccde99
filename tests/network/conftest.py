from typing import NamedTuple

import pytest

from tests.agent.support import RAM
from tests.dpu.conftest import agent, cleanup, relay, start_agent  # noqa: F401 (fixtures)
from tests.end_to_end.conftest import Worker, start_worker  # noqa: F401 (a fixture)
from tests.harness import BUILD, Daemon, until
from tests.network.namespaces import Host, make_hosts
from tests.network.support import state


class Node(NamedTuple):
    host: Host
    daemon: Daemon
    worker: Worker


@pytest.fixture(params=["tcp", "ucx"])
def transport(request):
    if request.param == "ucx" and not (BUILD / "lib" / "libmtier_ucx.so").exists():
        pytest.skip("the UCX plug-in was not built")
    return request.param


@pytest.fixture
def encrypt(request):
    """UCX cannot."""
    return "transport" not in request.fixturenames or request.getfixturevalue("transport") != "ucx"


@pytest.fixture
def disk(tmp_path):
    return f"name=ssd,kind=disk,size=64MiB,path={tmp_path / 'ssd'}"


@pytest.fixture
def start_node(start_daemon):
    """A daemon that has found its agents."""

    def start(*banks, **options):
        daemon = start_daemon(*banks, **options)
        until(lambda: all(state(daemon, i) == "ready" for i in range(len(banks))), "the agent")
        return daemon

    return start


@pytest.fixture
def start_cluster(cleanup, start_agent, start_node, start_worker, transport, disk):  # noqa: F811
    """An agent and two nodes, each on a host of its own. Their banks are "ram" and "ssd"."""

    def start(**keys):
        far, *near = make_hosts(cleanup, 3)
        server = start_agent(RAM, disk, host=far.address, prefix=far.prefix, **keys)
        banks = [server.bank_spec(b, remote_bank=b, transport=transport) for b in ("ram", "ssd")]
        nodes = []
        for host in near:
            daemon = start_node(*banks, prefix=host.prefix)
            nodes.append(Node(host, daemon, start_worker(daemon)))
            nodes[-1].worker.run(f"enter_namespaces({host.pid})")
        return server, *nodes

    return start
