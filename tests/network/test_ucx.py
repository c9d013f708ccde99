"""What UCX does to a client, and what a client does when UCX cannot be used."""

import os
import signal
import sysconfig
from pathlib import Path

import pytest

import mtier
from tests.ctl.support import ctl
from tests.daemon.launchers import unshared
from tests.end_to_end.support import leased, listing
from tests.harness import FAKE_CUDA, run_python, until

pytestmark = pytest.mark.parametrize("transport", ["ucx"], indirect=True)

STARTS_CUDA = """
import ctypes, torch, mtier
driver = ctypes.CDLL("libcuda.so.1")
{before}
sent = torch.arange(1 << 20)
assert torch.equal(mtier.offload(sent).prefetch(), sent)
maps = open("/proc/self/maps").read()
assert "libucx/lib/libucp" in maps
print(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0, "libuct_cuda" in maps)
"""


@pytest.fixture
def nvidias_ucx(tmp_path):
    """The variables for a UCX that is built with CUDA, on the fake driver."""
    (tmp_path / "libnvidia-ml.so.1").symlink_to(FAKE_CUDA)  # linked to, and not called
    ucx = Path(sysconfig.get_path("purelib"), "libucx/lib")
    return {"LD_LIBRARY_PATH": f"{ucx}:{FAKE_CUDA.parent}:{tmp_path}"}


@pytest.mark.parametrize(
    ("before", "variables", "started"),
    [("", {}, False), ("driver.cuInit(0)", {}, True), ("", {"UCX_MODULES": "all"}, True)],
    ids=["not started", "started by the program", "asked for"],
)
def test_ucx_gets_its_cuda_modules_only_where_they_start_nothing(
    start_agent, start_node, nvidias_ucx, transport, before, variables, started
):
    daemon = start_node(start_agent(env=nvidias_ucx).bank_spec(transport=transport))
    program = STARTS_CUDA.format(before=before)
    ran = run_python(program, MTIER_SOCKET=daemon.socket, **nvidias_ucx, **variables)
    assert ran.stdout.decode().split() == [str(started)] * 2, ran.stderr


def test_ucx_that_cannot_connect_refuses_the_first_tensor(start_cluster):
    agent, node, _ = start_cluster(grace="20s")
    port = f"ipproto tcp dport {agent.port}"
    node.host.run("ip", f"rule add pref 1 {port} lookup main", "rule add pref 2 blackhole")
    with pytest.raises(mtier.MTierServiceUnavailableError, match="though TCP does"):
        node.worker.run("len(store(1, MIB, non_blocking=True))")
    until(lambda: leased(agent) == 0, "the lease to be given back")
    node.host.run("ip", "rule del pref 2")
    assert node.worker.run("whole(store(1, MIB))")


@pytest.mark.usefixtures("transport")
def test_auto_says_that_a_client_with_no_device_file_is_on_tcp(start_agent, start_node, tmp_path):
    # As in a container, which lists the host's devices and cannot open them.
    (tmp_path / "class/infiniband/mlx5_0/ports/1").mkdir(parents=True)
    (tmp_path / "class/net").symlink_to("../devices/virtual/net")
    mount = f'mount --bind {tmp_path}/class /sys/class && exec "$@"'
    prefix = [*unshared("--mount"), "sh", "-c", mount, "sh"]
    daemon = start_node(start_agent(prefix=prefix).bank_spec(), prefix=prefix)
    [bank] = listing(daemon, "banks")
    assert bank["detail"].endswith("UCX, which no client has tried yet"), bank["fallbacks"]

    (tmp_path / "file").write_text("data")
    result = ctl("push", tmp_path / "file", "file", "--socket", daemon.socket, prefix=prefix)
    assert result.returncode == 0
    [line] = result.stderr.splitlines()
    [bank] = listing(daemon, "banks")
    assert bank["detail"].endswith("over TCP")
    assert "/dev/infiniband" in line
    assert "/dev/infiniband" in bank["fallbacks"][0]


def test_an_agent_that_hangs_in_ucx_is_given_up_and_no_loss_is_reported(
    start_agent, start_node, start_worker, transport, tmp_path
):
    # As it loads, UCX waits for a reader of its log.
    os.mkfifo(tmp_path / "log")
    agent = start_agent(grace="4s", env={"UCX_LOG_FILE": str(tmp_path / "log")})
    worker = start_worker(start_node(agent.bank_spec(transport=transport)))
    try:
        with pytest.raises(mtier.MTierServiceUnavailableError, match="though TCP does"):
            worker.run("len(store(1, MIB))")
    finally:
        agent.stop(signal.SIGKILL)
