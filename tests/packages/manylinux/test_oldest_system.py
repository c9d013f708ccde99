"""The wheel on glibc 2.28 and the libstdc++ of GCC 8, which is what RHEL 8 has."""

import re

import pytest

from tests.harness import ROOT
from tests.packages.machine import Machine
from tests.packages.manylinux.support import GLIBC_2_28, PYTHON
from tests.packages.support import THROUGH_AN_AGENT, TRAIN, UNEDITED

FIT_BESIDE_GRPCIO = """
import ctypes, os, re, sys

def ours():
    import torch, mtier
    torch.ones(1).sqrt()  # as in TRAIN

    def train(budget):
        torch.manual_seed(0)
        layers = [torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(6)]
        model = torch.nn.Sequential(*layers)
        optimizer = torch.optim.AdamW(model.parameters())
        fitted = budget and mtier.fit(model, budget)
        for _ in range(3):
            model(torch.randn(16, 128, 128)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        if fitted:
            print(fitted)
            fitted.remove()
        return torch.nn.utils.parameters_to_vector(model.parameters())

    assert torch.equal(train("128MiB"), train(None))
    try:
        mtier.attach("absent")
    except mtier.MTierNotFoundError:
        print("an exception crossed libmtier")

def theirs():
    import grpc
    with grpc.insecure_channel("unix:" + os.environ["MTIER_SOCKET"]) as channel:
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\\x08\\x01"

# The worst case: the loader searches the old runtime before anything of ours.
ctypes.CDLL("libstdc++.so.6", os.RTLD_GLOBAL)
for name in sys.argv[1:]:
    globals()[name]()
print(os.confstr("CS_GNU_LIBC_VERSION"), open("/proc/self/maps").read())
"""

PUBLISH = "import torch, mtier; mtier.publish('ramp', {'w': torch.arange(1e6)}, bank_id='disk')"
ATTACH = "import torch, mtier; assert torch.equal(mtier.attach('ramp')['w'], torch.arange(1e6))"


@pytest.fixture(scope="module")
def machine(wheel, tmp_path_factory):
    with Machine(tmp_path_factory.mktemp("oldest"), system=GLIBC_2_28) as machine:
        machine.install_wheel(wheel, PYTHON)
        yield machine


def activated(machine, command, **scripts):
    for name, text in scripts.items():
        (machine.mnt / f"{name}.py").write_text(text)
    return machine.run(f". venv/bin/activate; {command}")


def test_the_readmes_example_starts_its_own_daemon(machine):
    program = re.search(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())[1]
    assert "MiB, down from" in activated(machine, "python job.py", job=program)


@pytest.mark.parametrize("order", ["ours theirs", "theirs ours theirs"])
def test_fit_changes_no_bit_beside_pytorch_and_grpcio(machine, order):
    output = activated(machine, f"mtierctl run -- python job.py {order}", job=FIT_BESIDE_GRPCIO)
    assert "down from" in output
    assert "an exception crossed libmtier" in output
    assert "glibc 2.28" in output
    for library in ("/libtorch_cpu.so", "/cygrpc.", "/libmtier.so.0", "/libstdc++-mtier-"):
        assert library in output
    assert set(re.findall(r"/libstdc\+\+\.so\S*", output)) == {"/libstdc++.so.6.0.25"}


def test_the_helpers_train_and_mtierctl_fits_an_unedited_script(machine):
    assert "/mnt/venv/" in activated(machine, "mtierctl run -- python job.py", job=TRAIN)
    assert "/mnt/venv/" in activated(machine, "mtierctl fit -- python job.py", job=UNEDITED)


def test_a_share_outlives_its_publisher_and_its_daemon(machine):
    activated(machine, "mtierctl run -- python publish.py", publish=PUBLISH)
    activated(machine, "mtierctl run -- python attach.py", attach=ATTACH)
    assert "ramp" in activated(machine, "mtierctl run -- mtierctl shares")
    activated(machine, "mtierctl run -- mtierctl pull ramp ramp.safetensors")
    assert (machine.mnt / "ramp.safetensors").stat().st_size > 4e6


def test_a_tensor_crosses_an_encrypted_connection(machine):
    assert "came back" in activated(machine, "python job.py tcp", job=THROUGH_AN_AGENT)


def test_the_plug_in_works_with_the_oldest_ucx_and_its_errors_are_caught(machine):
    command = "LD_LIBRARY_PATH=/opt/ucx/lib python job.py ucx"
    assert "came back, with /opt/ucx/" in activated(machine, command, job=THROUGH_AN_AGENT)
    output = activated(machine, f"{command} UCX_TLS=none")
    assert re.search("caught: .*cannot use UCX: it does not start on lo", output)
