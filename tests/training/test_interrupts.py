"""Python code that runs as an object is dropped could swallow a Ctrl-C."""

import torch

import mtier
from tests.python.test_share_interrupts import python_run_by_dropping
from tests.training.support import batch, everything, transformer


def test_dropping_offloaded_activations_runs_no_python(ram, device):
    model = transformer(device)
    with everything() as offloader:
        held = [model(batch(0, device))]
    assert offloader.stats.offloaded_bytes > 0
    assert python_run_by_dropping(held) == []


def test_dropping_streamed_weights_runs_no_python(ram, device):
    held = [transformer(device).eval()]
    held.append(mtier.offload_weights(held[0], min_bytes=0))
    held[0](batch(0, device))
    assert held[1].stats.prefetched_bytes > 0
    # Once anything has been compiled, Dynamo itself watches every module.
    assert [c for c in python_run_by_dropping(held) if "torch/_dynamo" not in c.co_filename] == []


def test_dropping_state_that_is_in_memory_runs_no_python(ram, device):
    weight = torch.ones(1 << 16, device=device, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = mtier.OffloadOptimizer(torch.optim.Adam([weight]))
    optimizer.step()
    view = optimizer.state_dict()["state"][0]["exp_avg"].untyped_storage()
    assert view.nbytes() == weight.nbytes
    assert python_run_by_dropping(optimizer.state) == []
