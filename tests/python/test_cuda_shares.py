"""Shares of CUDA tensors, and in gpu banks."""

import pytest
import torch

import mtier
from tests.harness import MIB, until
from tests.python.samples import random, same

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("bank", ["ram", "hbm", "ipc"])
def test_state_of_both_devices_is_viewed_in_its_bank_and_copied_anywhere(gpu, bank):
    host = {
        "w": random(300, 200),
        "t": random(6, 8).t(),
        "step": torch.tensor(3),
        "none": random(0),
    }
    weight = gpu.put(host["w"])
    mtier.publish("s", {**host, "w": weight, "tied": weight, "t": gpu.put(host["t"])}, bank)
    for device, on_gpu in ((None, bank != "ram"), ("cpu", False), ("cuda", True)):
        back = mtier.attach("s", device=device)
        assert back["tied"] is back["w"]
        assert {tensor.is_cuda for tensor in back.values()} == {on_gpu}
        assert all(same(back[name], tensor) for name, tensor in host.items())
    del back
    mtier.unpublish("s")
    until(lambda: not any(bank.leased_bytes for bank in mtier.banks()))


def test_publish_follows_the_current_stream(gpu):
    mtier.publish("s", {"w": gpu.put(torch.zeros(MIB)).fill_(2)})
    assert (mtier.attach("s")["w"] == 2).all()


def test_view_is_not_unmapped_under_a_queued_kernel(gpu):
    mtier.publish("s", {"w": torch.ones(MIB)}, "hbm")
    view, result = mtier.attach("s")["w"], gpu.put(torch.zeros(MIB))
    gate = gpu.hold()
    result.copy_(view)
    del view
    assert mtier.shares()[0].readers == 1
    gate.open()
    until(lambda: mtier.shares()[0].readers == 0)
    assert result.cpu().all()
