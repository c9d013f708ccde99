"""As much of PyTorch's CUDA side as mtier uses, over the fake driver.

PyTorch cannot run on the fake, so a "CUDA tensor" here is a CPU tensor over the fake's backing
memory that gives out the device address. Its two kernels, copy_ and fill_, are queued on real fake
streams and run late. As in PyTorch, freed memory is reused at once on the stream that allocated it,
and a queued kernel keeps no tensor alive.
"""

import collections
import contextlib
import ctypes
import gc
import itertools
import weakref
from ctypes import byref, c_size_t, c_uint64, c_void_p

import torch

from mtier import _abi, _layout
from mtier.cuda import kernels
from mtier.training import _storage
from tests.python.gpus import fake_driver as driver

DEVICE = torch.device("cuda", 0)

_VIEWS = {"__getitem__", "as_strided", "conj", "expand", "permute", "t", "view"}
_FACTS = {"__get__", "element_size", "is_conj", "is_neg", "numel", "storage_offset", "stride"}
_FACTS |= {"__set__", "dim", "is_contiguous", "is_inference", "untyped_storage"}
_OPERATORS = {"elementwise", "memcpy", "one_to_one"}

_device_addresses = {}  # by the address of a storage's backing
_recorded = set()  # backings that another stream uses too
_kernels = {}
_kernel_ids = itertools.count(1)
_current = []


def _call(function, *arguments):
    """Calls the driver, from whatever thread, in the GPU's context."""
    context = c_void_p()
    assert driver.cuInit(0) == 0
    assert driver.cuDevicePrimaryCtxRetain(byref(context), 0) == 0
    assert driver.cuCtxSetCurrent(context) == 0
    return getattr(driver, function)(*arguments)


@ctypes.CFUNCTYPE(None, c_void_p)
def _run_kernel(key):
    gc.disable()  # a finalizer might call CUDA, which a kernel may not
    try:
        _kernels.pop(key)()
    finally:
        gc.enable()


def _launch(kernel):
    key = next(_kernel_ids)
    _kernels[key] = kernel
    stream = c_void_p(_current[-1].cuda_stream)
    assert _call("fake_cuda_launch", stream, _run_kernel, c_void_p(key)) == 0


def _over(backing, size):
    return (ctypes.c_uint8 * size).from_address(backing)


def _wrap(address, size, on_free):
    driver.fake_cuda_backing.restype = c_void_p
    backing = driver.fake_cuda_backing(c_uint64(address))
    assert backing, f"{address:#x} is not mapped"
    _device_addresses[backing] = address
    memory = _over(backing, size)
    weakref.finalize(memory, on_free, backing).atexit = False
    return torch.frombuffer(memory, dtype=torch.uint8).as_subclass(GpuTensor)


def _bare(tensor):
    """A CPU tensor over the same bytes that does not keep them allocated."""
    with torch._C.DisableTorchFunctionSubclass():
        storage = tensor.untyped_storage()
        flat = torch.frombuffer(_over(storage.data_ptr(), storage.nbytes()), dtype=tensor.dtype)
        bare = flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return bare.conj() if tensor.is_conj() else bare


class GpuTensor(torch.Tensor):
    is_cpu = False
    is_cuda = True
    device = DEVICE

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name = function.__name__
        writes_nothing = name == "zero_" and args[0].numel() == 0
        assert writes_nothing or name in _VIEWS | _FACTS | _OPERATORS, f"{name} would not be queued"
        return super().__torch_function__(function, types, args, kwargs)

    def _backing(self):
        with torch._C.DisableTorchFunctionSubclass():
            return self.untyped_storage().data_ptr()

    def data_ptr(self):
        return _device_addresses[self._backing()] + self.storage_offset() * self.element_size()

    def detach(self):
        return torch.Tensor._make_subclass(GpuTensor, self)

    def record_stream(self, stream):
        _recorded.add(self._backing())

    def copy_(self, source):
        assert isinstance(source, GpuTensor)
        to, bare = _bare(self), _bare(source)
        _launch(torch.inference_mode()(lambda: to.copy_(bare)))
        return self

    def fill_(self, value):
        to = _bare(self)
        _launch(lambda: to.fill_(value))
        return self

    def cpu(self):
        _current[-1].synchronize()
        return _bare(self).clone()

    def __repr__(self):
        return f"GpuTensor{tuple(self.shape)}"


class Stream:
    device = DEVICE

    def __init__(self, device=None, *, default=False):
        handle = c_void_p()
        if not default:
            assert _call("cuStreamCreate", byref(handle), 1) == 0
        self.cuda_stream = handle.value or 0

    def synchronize(self):
        assert _call("cuStreamSynchronize", c_void_p(self.cuda_stream)) == 0


@contextlib.contextmanager
def _on(stream):
    _current.append(stream)
    try:
        yield
    finally:
        _current.pop()


class Gate:
    def __init__(self, stream):
        driver.fake_cuda_hold.restype = c_uint64
        self._gate = _call("fake_cuda_hold", c_void_p(stream.cuda_stream))

    def open(self):
        if gate := self._gate:
            self._gate = None
            driver.fake_cuda_open(c_uint64(gate))


def run_kernels_on_cpu_tensors(monkeypatch):
    """Lets all of PyTorch work beside mtier's kernels, which get CPU memory pinned for the call."""
    launch = kernels.launch

    def pin_and_launch(kernel_id, outputs, inputs, sideband, options):
        storages = [t.untyped_storage() for t in (*outputs, *inputs, sideband) if t is not None]
        sizes = {each.data_ptr(): each.nbytes() for each in storages if each.nbytes()}
        for address, size in sizes.items():
            assert _call("cuMemHostRegister_v2", c_void_p(address), c_size_t(size), 3) == 0
        try:
            launch(kernel_id, outputs, inputs, sideband, options)
        finally:
            assert _call("cuStreamSynchronize", None) == 0
            for address in sizes:
                assert _call("cuMemHostUnregister", c_void_p(address)) == 0

    monkeypatch.setattr(kernels, "launch", pin_and_launch)
    monkeypatch.setattr(kernels, "_stream_of", lambda _: _abi.STREAM.pack(0, 0))


class FakeGpu:
    """The counterpart of `gpus.RealGpu`."""

    device = DEVICE

    def __init__(self, monkeypatch):
        assert driver is not None, "the fake driver was not built: it needs the CUDA headers"
        self._gates = []
        self._allocated = []
        self._pinned = set()
        self._cached = collections.defaultdict(list)  # by stream and size
        self._real_empty_strided = torch.empty_strided
        _current[:] = [Stream(default=True)]
        _recorded.clear()
        for name, stand_in in {
            "Stream": Stream,
            "current_device": lambda: 0,
            "current_stream": lambda device=None: _current[-1],
            "device_count": lambda: 1,
            "empty_cache": lambda: None,
            "is_initialized": lambda: True,
            "get_device_capability": lambda device=None: (9, 0),
            "stream": _on,
        }.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda _: True, raising=False)
        monkeypatch.setattr(torch, "empty_strided", self._empty_strided)
        monkeypatch.setattr(torch, "as_tensor", self._as_tensor)
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda t: t.data_ptr() in self._pinned)
        monkeypatch.setattr(_layout, "PLAIN_TYPES", {*_layout.PLAIN_TYPES, GpuTensor})
        view, is_foreign = _storage.view, _storage.is_foreign

        def on_gpu(storage):
            return storage.data_ptr() in _device_addresses

        def view_anywhere(storage, *place):
            plain = view(storage, *place)
            return torch.Tensor._make_subclass(GpuTensor, plain) if on_gpu(storage) else plain

        monkeypatch.setattr(_storage, "view", view_anywhere)
        monkeypatch.setattr(_storage, "is_foreign", lambda s: not on_gpu(s) and is_foreign(s))
        monkeypatch.setattr(_storage, "nothing_like", lambda t: torch.empty(0, dtype=t.dtype))

    def _empty_strided(self, shape, strides, *, dtype, device):
        if device.type == "cpu":
            return self._real_empty_strided(shape, strides, dtype=dtype, device=device)
        size = max(_layout.extent(shape, tuple(strides)), 1) * _layout.item_size(dtype)
        cache = self._cached[_current[-1].cuda_stream, size]
        address = c_uint64(cache.pop() if cache else 0)
        if not address:
            assert _call("cuMemAlloc_v2", byref(address), c_size_t(size)) == 0
            self._allocated.append(address)
        memory = _wrap(
            address.value, size, lambda own: own in _recorded or cache.append(address.value)
        )
        return memory.view(dtype).as_strided(shape, strides)

    def _as_tensor(self, owner, device):
        interface = owner.__cuda_array_interface__
        assert (interface["typestr"], device) == ("|u1", DEVICE)
        return _wrap(interface["data"][0], *interface["shape"], lambda _, kept=owner: None)

    def put(self, tensor):
        placed = self._empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=DEVICE
        )
        _current[-1].synchronize()
        _bare(placed).copy_(tensor)
        return placed

    def pinned(self, tensor):
        self._pinned.add(tensor.data_ptr())
        return tensor

    def download(self, pinned, tensor):
        bare = _bare(tensor)
        _launch(lambda: pinned.copy_(bare))

    def stream(self):
        return Stream()

    def hold(self, stream=None):
        self._gates.append(Gate(stream or _current[-1]))
        return self._gates[-1]

    def close(self):
        for gate in self._gates:
            gate.open()
        driver.fake_cuda_drain()
        gc.collect()
        for address in self._allocated:
            assert _call("cuMemFree_v2", address) == 0
        text = ctypes.create_string_buffer(4096)
        assert driver.fake_cuda_take_violations(text, c_size_t(len(text))) == 0, text.value
