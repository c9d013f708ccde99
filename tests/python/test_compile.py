"""mtier called from code that torch.compile traces."""

import pytest
import torch

import mtier

pytestmark = pytest.mark.usefixtures("daemon")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # PyTorch's own, on loading Dynamo
def test_compiled_function_calls_mtier_as_an_eager_one_does():
    pool = mtier.PinnedMemoryPool(1024)
    traced = set()

    def backend(graph, _):
        traced.update(getattr(node.target, "__name__", "") for node in graph.graph.nodes)
        return graph

    def step(tensor):
        doubled = tensor * 2
        whole = mtier.offload(doubled.t())
        narrow = mtier.offload(doubled[:, ::2], non_blocking=True, dtype=torch.bfloat16)
        mtier.publish("s", {"w": doubled}, replace=True)
        pool.release(pool.acquire(8))
        backs = [whole[1:3].prefetch(), narrow.prefetch(), whole.as_tensor()]
        backs += [mtier.offload(doubled).prefetch(), mtier.attach("s")["w"]]
        return torch.cat([back.flatten() for back in backs])

    compiled = torch.compile(step, backend=backend)
    for tensor in torch.randn(3, 6, 8):
        assert torch.equal(compiled(tensor), step(tensor))
    assert "mul" in traced
    assert not traced & {"empty_strided", "arange"}
