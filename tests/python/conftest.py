import gc

import pytest
import torch

import mtier
from mtier import _client
from tests.agent.support import Agent
from tests.python import gpus

# MKL's first call can be inexact if several threads make it (PyTorch issue 188792).
torch.ones(1).sqrt().tanh().exp().log().sin().cos().erf()


@pytest.fixture
def connect(start_daemon):
    """Starts a daemon from bank SPECs and uses it."""

    def start(*banks, **options):
        daemon = start_daemon(*banks, **options)
        mtier.connect(daemon.socket)
        return daemon

    yield start
    gc.collect()
    _client.replace(None)


@pytest.fixture
def daemon(connect):
    return connect("name=ram,kind=host,size=256MiB,reserve=0")


@pytest.fixture
def agent(tmp_path):
    started = Agent(tmp_path / "agent.sock", ["name=ram,kind=host,size=256MiB,reserve=0"])
    yield started
    assert started.stop() == 0, started.log()


@pytest.fixture
def disk(tmp_path):
    return f"name=ssd,kind=disk,size=256MiB,path={tmp_path / 'ssd'}"


@pytest.fixture(params=["host", "disk", "dpu"])
def any_bank(request, connect, disk):
    """A daemon with one bank, of each kind that needs no GPU."""
    if request.param == "dpu":
        return connect(request.getfixturevalue("agent").bank_spec())
    return request.getfixturevalue("daemon") if request.param == "host" else connect(disk)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu, id=gpus.NAME)])
def device(request, connect, disk):
    """Of each kind, with a host bank and a disk bank."""
    connect("name=ram,kind=host,size=64MiB,reserve=0", disk)
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def _no_race(request):
    if request.node.get_closest_marker("gpu") is None:
        yield
        return
    if not gpus.PRESENT:
        pytest.skip("needs a GPU. Run it under scripts/sim-gpu, as scripts/test does")
    yield
    torch.cuda.synchronize()
    assert not gpus.SIMULATED or gpus.take_violations() == ""


@pytest.fixture(params=[gpus.NAME])
def gpu(agent, connect, disk):
    """A GPU, and a daemon with a bank of each kind and handle."""
    connect(
        "name=ram,kind=host,size=512MiB,reserve=0",
        "name=hbm,kind=gpu,size=256MiB",
        "name=ipc,kind=gpu,size=256MiB,handle=ipc",
        "name=tiny,kind=gpu,size=8MiB,overflow=ram",
        disk,
        agent.bank_spec(),
    )
    device = gpus.Gpu()
    yield device
    device.close()
