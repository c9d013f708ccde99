"""The GPU that tests use: a real one where there is one, else the fake driver.

MTIER_TEST_FAKE_CUDA=1 insists on the fake, and 0 on a real GPU.
"""

import ctypes
import os
import threading

import torch

import mtier
from tests.harness import FAKE_CUDA

# Streams share the driver's queues, eight by default, and a held one stalls the rest of its queue.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

_ASKED = os.environ.get("MTIER_TEST_FAKE_CUDA")
FAKE = _ASKED == "1" if _ASKED else not torch.cuda.is_available()

# Loaded before libmtier first looks for a driver, which then finds this one by its name.
fake_driver = ctypes.CDLL(str(FAKE_CUDA)) if FAKE and FAKE_CUDA.exists() else None

# Loading a kernel or growing PyTorch's cache may wait for a held stream. A gate opens by itself
# after this many seconds, so that such a test fails instead of hanging the GPU.
_LONGEST_HOLD = 15


class _RealGate:
    def __init__(self, stream):
        self._flag = torch.zeros(1, dtype=torch.int32).pin_memory()
        wait_for_value = ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2
        address = ctypes.c_uint64(self._flag.data_ptr())
        assert wait_for_value(ctypes.c_void_p(stream.cuda_stream), address, 1, 0) == 0
        self._timer = threading.Timer(_LONGEST_HOLD, self.open)
        self._timer.start()

    def open(self):
        self._timer.cancel()
        self._flag[0] = 1


class RealGpu:
    device = torch.device("cuda", 0)

    def __init__(self):
        self._gates = []
        self._warm(torch.cuda.current_stream())
        ones = torch.ones(64, device=self.device)
        torch.ops.mtier.memcpy(torch.empty_like(ones), ones)
        mtier.offload(ones, "ram", dtype=torch.bfloat16).prefetch()
        mtier.memory.clear_cache()

    def _warm(self, stream):
        with torch.cuda.stream(stream):
            torch.empty(64 << 20, dtype=torch.uint8, device=self.device)
            square = torch.empty(8, 8, device=self.device).fill_(1)
            square.copy_(square.bfloat16())
            square.view(torch.int32).t().contiguous()
        torch.cuda.synchronize()
        return stream

    def put(self, tensor):
        placed = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=self.device
        )
        return placed.copy_(tensor)

    def pinned(self, tensor):
        return tensor.pin_memory()

    def download(self, pinned, tensor):
        pinned.copy_(tensor, non_blocking=True)

    def stream(self):
        return self._warm(torch.cuda.Stream())

    def hold(self, stream=None):
        self._gates.append(_RealGate(stream or torch.cuda.current_stream()))
        return self._gates[-1]

    def close(self):
        for gate in self._gates:
            gate.open()
        torch.cuda.synchronize()
