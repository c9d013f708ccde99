import contextlib
import signal

import pytest

from tests.agent.support import RAM, Agent
from tests.daemon.test_policy import user  # noqa: F401 (a fixture)
from tests.daemon.wire import Wire
from tests.dpu.support import FarClient, Relay


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def encrypt():
    """Whether a test's agents do. One that must read the traffic parametrizes this."""
    return True


@pytest.fixture
def start_agent(tmp_path, encrypt):
    """Unless a test says otherwise, leases outlast the test with no control connection."""
    started = []

    def start(*banks, grace="600s", encrypt=encrypt, **keys):
        path = tmp_path / f"a{len(started)}.sock"
        started.append(Agent(path, banks or [RAM], grace=grace, encrypt=encrypt, **keys))
        return started[-1]

    yield start
    for agent, status in [(agent, agent.stop()) for agent in started]:
        assert status in (0, -signal.SIGKILL), agent.log()


@pytest.fixture
def agent(start_agent):
    return start_agent()


@pytest.fixture
def connect(cleanup):
    def open_one(daemon, **options):
        return cleanup.enter_context(contextlib.closing(FarClient(daemon.socket, **options)))

    return open_one


@pytest.fixture
def node(agent, start_daemon):
    return start_daemon(agent.bank_spec())


@pytest.fixture
def client(node, connect):
    return connect(node)


@pytest.fixture
def wire(cleanup):
    """Reads the figures of a daemon or an agent, on its own machine."""
    return lambda daemon: cleanup.enter_context(contextlib.closing(Wire(daemon.socket)))


@pytest.fixture
def relay(agent, cleanup):
    return cleanup.enter_context(contextlib.closing(Relay(agent)))
