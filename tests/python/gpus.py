"""The GPU that tests use: a real one, or the simulated one under scripts/sim-gpu."""

import contextlib
import ctypes
import gc
import math
import os
import threading
from unittest import mock

import torch

import mtier
from mtier._library import native
from tests.harness import FAKE_CUDA

# Streams share the driver's queues, eight by default, and a held one stalls the rest of its queue.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

SIMULATED = "FAKE_CUDA_CLOCK" in os.environ
PRESENT = torch.cuda.is_available()
#: With no GPU, tests of CPU tensors still use the fake driver, for gpu banks and held streams.
FAKE = SIMULATED or not PRESENT
NAME = "simulated-gpu" if FAKE else "real-gpu"

# Loaded before libmtier first looks for a driver, which then finds this one by its name.
fake_driver = None
if SIMULATED or (FAKE and FAKE_CUDA.exists()):
    fake_driver = ctypes.CDLL("libcuda.so.1" if SIMULATED else str(FAKE_CUDA))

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


class FakeGate:
    def __init__(self, handle):
        fake_driver.fake_cuda_hold.restype = ctypes.c_uint64
        self._gate = fake_driver.fake_cuda_hold(ctypes.c_void_p(handle))

    def open(self):
        fake_driver.fake_cuda_open(ctypes.c_uint64(self._gate))


def before_waits(monkeypatch, action):
    """Calls `action` with each transfer that mtier is about to wait for, and not just look at."""
    settle, wait = native.Transfer.settle, native.Transfer.wait

    def act(transfer, deadline=math.inf):
        if deadline and not transfer.ended():
            action(transfer)
        return transfer

    monkeypatch.setattr(native.Transfer, "settle", lambda t, until: settle(act(t, until), until))
    monkeypatch.setattr(native.Transfer, "wait", lambda transfer: wait(act(transfer)))


def take_violations():
    """The races and misuses that the simulated GPU has seen since the last call."""
    text = ctypes.create_string_buffer(4096)
    fake_driver.fake_cuda_take_violations(text, ctypes.c_size_t(len(text)))
    return text.value.decode()


@contextlib.contextmanager
def room_for(size):
    """Within this, PyTorch may take only so many more bytes of the GPU."""
    gc.collect()
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + size
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def inductor_without_triton(graph, inputs):
    """A back end for the simulated GPU: Inductor plans the memory, and calls PyTorch's kernels."""
    from torch._inductor import compile_fx, config

    hashing = mock.patch("torch.utils._triton.triton_hash_with_backend", return_value="")
    with config.patch(fallback_by_default=True), hashing:
        return compile_fx.compile_fx(graph, inputs)


class Gpu:
    device = torch.device("cuda", 0)

    def __init__(self):
        self._gates = []
        if SIMULATED:
            return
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

    def stream(self):
        return torch.cuda.Stream() if SIMULATED else self._warm(torch.cuda.Stream())

    def hold(self, stream=None):
        stream = stream or torch.cuda.current_stream()
        self._gates.append(FakeGate(stream.cuda_stream) if SIMULATED else _RealGate(stream))
        return self._gates[-1]

    def close(self):
        for gate in self._gates:
            gate.open()
        torch.cuda.synchronize()
