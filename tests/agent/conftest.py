import contextlib
import signal

import pytest

from tests.agent.speaker import Node
from tests.agent.support import RAM, Agent
from tests.daemon.wire import Client


@pytest.fixture
def start_node(tmp_path):
    """Starts an agent, and returns a Node that is connected to it. Afterwards it stops the agent
    with every connection still open, and checks that it came to no harm."""
    nodes = []

    def start(*banks, **keys):
        nodes.append(Node(Agent(tmp_path / f"a{len(nodes)}.sock", banks or [RAM], **keys)))
        return nodes[-1]

    yield start
    for node, status in [(node, node.agent.stop()) for node in nodes]:
        node.close()
        assert status in (0, -signal.SIGKILL), node.agent.log()


@pytest.fixture
def node(start_node):
    return start_node()


@pytest.fixture
def disk(tmp_path):
    return f"name=ssd,kind=disk,size=64MiB,path={tmp_path / 'ssd'}"


@pytest.fixture(params=["host", "disk"])
def bank(request, disk):
    return RAM if request.param == "host" else disk


@pytest.fixture
def local():
    """Connects to an agent's Unix socket, as mtierctl does on its machine."""
    with contextlib.ExitStack() as stack:
        yield lambda agent: stack.enter_context(contextlib.closing(Client(agent.socket)))
