"""push and pull against the safetensors package, and against shares that Python makes and reads."""

import itertools
import math
import os
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import mtier
from mtier import _client
from tests.ctl.support import ctl, output, refusal
from tests.harness import PATIENCE, ROOT, on_fake_driver

pytestmark = pytest.mark.usefixtures("daemon")

DTYPES = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float4_e2m1fn_x2 float8_e4m3fn
float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float16 bfloat16 float32 float64
complex64"""
METADATA = {"format": "pt", "": "", 'k"\\\n': "模型\0\x1b😀"}


@pytest.fixture
def _connected(daemon):
    mtier.connect(daemon.socket)
    yield
    _client.replace(None)


def noise(*shape, dtype=torch.float32):
    size = math.prod(shape) * dtype.itemsize
    data = torch.randint(2 if dtype == torch.bool else 256, (size,), dtype=torch.uint8)
    return data.view(dtype).view(shape)


def assorted():
    return {
        **{name: noise(3, 5, dtype=getattr(torch, name)) for name in DTYPES.split()},
        "scalar": torch.tensor(2.5),
        "empty": torch.empty(3, 0, 2),
        "several chunks": noise(1201, 2003),
        'a "name"/\\\n.模型': noise(7),
        "": noise(1),
    }


def permuted():
    small = noise(2, 3, 1, 5)
    return {
        **{str(order): small.permute(order) for order in itertools.permutations(range(4))},
        "transposed bytes": noise(2503, 2111, dtype=torch.uint8).t(),
        "transposed doubles": noise(1031, 1109, dtype=torch.float64).t(),
        "two columns": noise(2, 1_500_007, dtype=torch.bfloat16).t(),
        "channels last": noise(5, 67, 61, 71).contiguous(memory_format=torch.channels_last),
        "whole rows": noise(3, 5, 100_003).transpose(0, 1),
        "empty": torch.empty(3, 0).t(),
    }


def facts(tensors):
    def bits(tensor):
        return tensor.reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()

    # A hash, or a failure would print megabytes.
    return {name: (t.dtype, t.shape, hash(bits(t))) for name, t in tensors.items()}


def round_trip(tensors, out, metadata=None, env=None):
    source, back = out / "source.SafeTensors", out / "back.SAFETENSORS"
    save_file(tensors, source, metadata)
    for command in (["push", source, "model"], ["pull", "model", back]):
        result = ctl(*command, env=env)
        assert (result.returncode, result.stderr) == (0, "")
    assert facts(load_file(back)) == facts(tensors)
    with safe_open(back, "pt") as opened:
        assert opened.metadata() == metadata


def test_tensors_and_metadata_come_back_as_they_were(out):
    round_trip(assorted(), out, METADATA)


@pytest.mark.parametrize("tensors", [{}, {"empty": torch.empty(0)}], ids=["none", "empty"])
def test_a_file_with_no_data_comes_back(out, tensors):
    round_trip(tensors, out)


def test_ten_thousand_tensors_come_back(out):
    round_trip({f"layer.{i}": noise(i % 97 + 1) for i in range(10_000)}, out)


def test_tensors_pass_through_a_gpu_bank(start_daemon, out):
    gpu = start_daemon("kind=gpu,size=64MiB", env=on_fake_driver())
    round_trip(assorted(), out, METADATA, {**on_fake_driver(), "MTIER_SOCKET": gpu.socket})


@pytest.mark.usefixtures("_connected")
def test_python_attaches_a_pushed_file_as_aligned_tensors(out):
    tensors = assorted()
    save_file(tensors, out / "model.safetensors", METADATA)
    output("push", out / "model.safetensors", "model")
    attached = mtier.attach("model")
    assert facts(attached) == facts(tensors)
    assert {tensor.data_ptr() % 256 for tensor in attached.values()} == {0}


@pytest.mark.usefixtures("_connected")
def test_a_plain_file_is_one_tensor_of_bytes(make_file, out):
    source = make_file(1000)
    output("push", source, "blob")
    output("pull", "blob", out / "blob.safetensors")
    expected = {"data": torch.tensor(list(source.read_bytes()), dtype=torch.uint8)}
    assert facts(mtier.attach("blob")) == facts(expected)
    assert facts(load_file(out / "blob.safetensors")) == facts(expected)


@pytest.mark.usefixtures("_connected")
@pytest.mark.parametrize("make", [assorted, permuted])
def test_a_share_from_python_is_written_row_major(out, make):
    tensors = make()
    tensors["tied"] = tensors["tied too"] = noise(9, 4)
    mtier.publish("model", tensors)
    output("pull", "model", out / "model.safetensors")
    assert facts(load_file(out / "model.safetensors")) == facts(tensors)


def test_permuted_tensors_in_a_gpu_bank_are_written_row_major(start_daemon, out):
    gpu = start_daemon("kind=gpu,size=64MiB", env=on_fake_driver())
    env = {**on_fake_driver(), "MTIER_SOCKET": gpu.socket}
    tensors = permuted()
    torch.save(tensors, out / "model.pt")
    publish = "import mtier, sys, torch; mtier.publish('model', torch.load(sys.argv[1]))"
    subprocess.run(
        [sys.executable, "-c", publish, out / "model.pt"],
        env={**os.environ, **env, "PYTHONPATH": str(ROOT / "python_client")},
        timeout=PATIENCE,
        check=True,
    )
    output("pull", "model", out / "model.safetensors", env=env)
    assert facts(load_file(out / "model.safetensors")) == facts(tensors)


@pytest.mark.usefixtures("_connected")
def test_nested_state_survives_a_file(out):
    state = {"state": {0: {"step": torch.tensor(3.0)}}, "groups": [{"betas": (0.9, None)}]}
    mtier.publish("before", state)
    output("pull", "before", out / "state.safetensors")
    output("push", out / "state.safetensors", "after")
    assert dict(mtier.attach("after")) == state


@pytest.mark.usefixtures("_connected")
@pytest.mark.parametrize(
    ("tensors", "file", "reason"),
    [
        ({"__metadata__": noise(1)}, "a.safetensors", "a tensor is named __metadata__"),
        ({"w": noise(1, dtype=torch.complex128)}, "a.safetensors", '"complex128"'),
        ({"w": noise(dtype=torch.float4_e2m1fn_x2)}, "a.safetensors", "is a scalar"),
        ({"data": noise(1)}, "a.bin", "ends in .safetensors"),
        ({"w": noise(1, dtype=torch.uint8)}, "a.bin", "ends in .safetensors"),
        ({"data": noise(1, dtype=torch.uint8), "w": noise(1)}, "a.bin", "ends in .safetensors"),
    ],
)
def test_what_a_file_cannot_hold_is_refused(out, tensors, file, reason):
    mtier.publish("model", tensors)
    assert reason in refusal("pull", "model", out / file)
    assert os.listdir(out) == []
