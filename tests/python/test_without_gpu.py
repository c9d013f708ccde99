"""With no GPU or no NVRTC, the calls that need them say so."""

from tests.harness import run_python

PROGRAM = """
import torch, mtier
x = torch.zeros(3)
torch.ops.mtier.memcpy(x, torch.ones(3))
print(x.tolist(), mtier.cuda.side_aware())
for call in (
    mtier.cuda.allocator,
    mtier.cuda.mem_pool,
    mtier.cuda.side_info,
    lambda: mtier.cuda.side_index(device="cpu"),
    lambda: torch.ops.mtier.one_to_one(0, x, x),
    lambda: mtier.cuda.create_kernel("void element(int64_t, int64_t, float&) {}"),
):
    try:
        call()
    except mtier.MTierUnsupportedError as error:
        print(error)
"""


def test_each_call_names_what_is_missing():
    result = run_python(PROGRAM, CUDA_VISIBLE_DEVICES="", MTIER_NVRTC="/dev/null/libnvrtc.so")
    assert result.returncode == 0, result.stderr.decode()
    copied, *needing_gpu, launch, create = result.stdout.decode().splitlines()
    assert copied == "[1.0, 1.0, 1.0] False"
    assert ["needs a GPU" in line or "needs PyTorch" in line for line in needing_gpu] == [True] * 4
    assert launch.startswith("CUDA is unavailable")
    assert create.startswith("NVRTC cannot be loaded")
