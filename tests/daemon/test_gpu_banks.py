"""GPU banks, on the fake driver."""

import os

import pytest

from tests.daemon.wire import (
    CUDA_FABRIC,
    CUDA_FD,
    CUDA_IPC,
    MEMFD,
    Code,
    assert_fails,
    open_descriptors,
    refused,
    run_mtierd,
)
from tests.harness import FAKE_CUDA, MIB, on_fake_driver, until

pytestmark = pytest.mark.skipif(not FAKE_CUDA.exists(), reason="built without GPU support")

GPU_0, GPU_1 = b"\xa0" * 16, b"\xa1" * 16
GPU_1_NAME = "GPU-a1a1a1a1-a1a1-a1a1-a1a1-a1a1a1a1a1a1"
RAM = "name=ram,kind=host,size=64MiB,reserve=0"


@pytest.mark.parametrize(
    ("device", "visible"), [("1", "0,1"), ("0", "1,0"), (GPU_1_NAME, "0,1"), (GPU_1_NAME, "1")]
)
def test_a_gpu_is_chosen_by_ordinal_or_uuid(start_daemon, connect, device, visible):
    env = {**on_fake_driver(memory=64 * MIB), "CUDA_VISIBLE_DEVICES": visible}
    client = connect(start_daemon(f"kind=gpu,size=25%,device={device}", env=env))
    reply = client.lease(1, 1, gpu_uuid=GPU_0)
    assert (reply.gpu_uuid, reply.size_bytes) == (GPU_1, 2 * MIB)
    assert client.bank().capacity_bytes == 16 * MIB
    assert GPU_1_NAME in client.bank().detail


@pytest.mark.parametrize(
    ("handle", "imex", "expected"),
    [
        ("auto", 0, CUDA_FD),
        ("auto", 1, CUDA_FABRIC),
        ("fabric", 1, CUDA_FABRIC),
        ("fd", 0, CUDA_FD),
        ("fd", 1, CUDA_FD),
        ("ipc", 0, CUDA_IPC),
        ("ipc", 1, CUDA_IPC),
    ],
)
def test_each_handle_setting_gives_its_handle(start_daemon, connect, handle, imex, expected):
    daemon = start_daemon(f"kind=gpu,size=8MiB,handle={handle}", env=on_fake_driver(imex=imex))
    client = connect(daemon)
    fallbacks = client.bank().fallbacks
    assert any("imex" in text for text in fallbacks) == (handle == "auto" and not imex)
    before = open_descriptors(daemon)
    reply = client.lease(1, 8 * MIB)
    assert reply.handle_type == expected
    assert len(reply.handle) == (0 if expected == CUDA_FD else 64)
    client.release(1)
    client.await_leased(0)
    until(lambda: open_descriptors(daemon) <= before, "descriptors to close")


def test_on_auto_a_client_with_no_channel_gets_the_segment_as_a_descriptor(start_daemon, connect):
    client = connect(start_daemon("kind=gpu,size=8MiB", env=on_fake_driver(imex=1)))
    assert client.lease(1, 2 * MIB).handle_type == CUDA_FABRIC
    assert client.lease(1, 2 * MIB, accepted_handles=[CUDA_FD]).handle_type == CUDA_FD
    assert client.bank().leased_bytes == 2 * MIB


@pytest.mark.parametrize(
    ("keys", "machine", "words"),
    [
        ("size=8M,handle=fabric", {"imex": 0}, ["imex-channels", "Use auto or fd"]),
        ("size=8M", {"vmm": 0}, ["cannot share virtual memory", "Use ipc"]),
        ("size=8M,device=2", {}, ['no GPU "2"', GPU_1_NAME]),
        ("size=8M,device=cuda:0", {}, ["number or UUID", "nvidia-smi -L"]),
        ("size=8G", {}, ["8.0 GiB", "4.0 GiB of GPU 0"]),
        ("device=0", {}, ["size: is missing"]),
        ("size=8M", {"init_result": 100}, ["no GPU is visible", "CUDA_VISIBLE_DEVICES"]),
    ],
)
def test_a_bank_that_the_machine_cannot_give_does_not_start(keys, machine, words):
    result = run_mtierd("--check", "--bank", f"kind=gpu,{keys}", env=on_fake_driver(**machine))
    assert_fails(result, *words)


def test_with_no_driver_only_gpu_banks_are_refused(tmp_path):
    # Hides any driver that this machine has.
    (tmp_path / "libcuda.so.1").touch()
    env = {"LD_LIBRARY_PATH": f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}"}
    result = run_mtierd("--check", "--bank", "kind=gpu,size=8M", env=env)
    assert_fails(result, str(tmp_path / "libcuda.so.1"), "Install the NVIDIA driver")
    assert run_mtierd("--check", "--bank", RAM, env=env).returncode == 0


def test_a_gpu_with_no_peer_access_is_refused_or_passed_over(start_daemon, connect):
    daemon = start_daemon(
        "name=own,kind=gpu,device=0,size=2MiB,overflow=peer",
        "name=peer,kind=gpu,device=1,size=8MiB,overflow=ram",
        RAM,
        env=on_fake_driver(peer=0),
    )
    client = connect(daemon)
    with refused(Code.FAILED_PRECONDITION, "no peer access", "Choose another bank"):
        client.lease(1, MIB, bank_id=1, gpu_uuid=GPU_0)
    assert client.lease(1, 4 * MIB, gpu_uuid=GPU_0).bank_id == 2
    assert client.lease(2, 4 * MIB, gpu_uuid=GPU_1, bank_id=1).bank_id == 1
    assert client.call("FindBank").banks[0].name == "ram"


def test_a_gpu_that_something_else_has_filled_overflows(start_daemon, connect):
    daemon = start_daemon(
        "name=a,kind=gpu,size=100%,overflow=ram",
        "name=b,kind=gpu,size=100%",
        RAM,
        env=on_fake_driver(memory=8 * MIB),
    )
    client = connect(daemon)
    client.lease(1, 8 * MIB, bank_id=1)
    call = client.ask(2, 2 * MIB, overflow_limit=0)
    assert client.answer().trim_bank_ids == [0, 1]
    with refused(Code.RESOURCE_EXHAUSTED, "less than that free", "nvidia-smi"):
        call.result()
    call = client.ask(2, 2 * MIB)
    client.answer()
    assert call.result().handle_type == MEMFD
    assert client.bank(0).leased_bytes == 0


@pytest.mark.parametrize("handle", ["fd", "fabric", "ipc"])
def test_a_gpu_share_reaches_readers_with_peer_access(start_daemon, connect, handle):
    daemon = start_daemon(f"kind=gpu,size=8MiB,handle={handle}", env=on_fake_driver(imex=1, peer=0))
    reader = connect(daemon)
    reader.bank()
    before = open_descriptors(daemon)
    publisher = connect(daemon)
    leased = publisher.lease(1, 3 * MIB)
    publisher.call("Publish", lease_id=1, name=b"w")
    publisher.close()
    with refused(Code.FAILED_PRECONDITION, "no peer access"):
        reader.attach(1, "w", gpu_uuid=GPU_1)
    assert reader.attach(1, "w", gpu_uuid=GPU_0).segment == leased
    if handle == "fd":
        reader.descriptor(1).close()
    reader.unpublish("w")
    assert reader.bank().leased_bytes == 4 * MIB
    reader.release(1)
    reader.await_leased(0)
    until(lambda: open_descriptors(daemon) <= before, "descriptors to close")
