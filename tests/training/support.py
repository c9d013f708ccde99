"""A small transformer, a training loop, and copies that come as late as they may."""

import contextlib
import ctypes
import gc

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import mtier
from mtier._library import HOST, native
from tests.harness import until
from tests.python import gpus
from tests.python.samples import same

VOCABULARY, WIDTH, HEADS = 96, 32, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)])
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        parts = self.qkv(self.norms[0](x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        weights = functional.dropout((q @ k.mT).softmax(-1), 0.1, self.training)
        x = x + self.out((weights @ v).transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norms[1](x))))


class Transformer(nn.Module):
    """Its head is its embedding, which it uses outside that module."""

    def __init__(self, layers=3, reentrant=None):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(layers))
        self.register_buffer("scale", torch.full((WIDTH,), 0.1), persistent=False)
        self.reentrant = reentrant

    def forward(self, tokens):
        x = self.embedding(tokens) * self.scale
        for number, block in enumerate(self.blocks):
            if self.reentrant is None or number == 0:
                x = block(x)
            else:
                x = checkpoint(block, x, use_reentrant=self.reentrant)
        logits = functional.linear(x, self.embedding.weight)
        return functional.cross_entropy(logits.flatten(0, 1), tokens.roll(1, 1).flatten())


def transformer(device="cpu", **options):
    torch.manual_seed(0)
    return Transformer(**options).to(device)


def tune_little(model):
    """As with LoRA: the large weights are frozen, and gradients flow through them."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.dim() == 1 or name == "blocks.1.out.weight")
    return model


def batch(step, device="cpu"):
    generator = torch.Generator().manual_seed(step)
    return torch.randint(VOCABULARY, (4, 16), generator=generator).to(device)


def everything():
    """All that is saved leaves, and little is loaded ahead."""
    return mtier.offload_activations(min_bytes=0, resident_bytes=0, in_flight_bytes="48KiB")


def train(model, optimizer, steps=range(3), around=contextlib.nullcontext):
    device, losses = next(model.parameters()).device, []
    for step in steps:
        torch.manual_seed(step)
        with around():
            loss = model(batch(step, device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def assert_same(one, other, where=()):
    """Nested tensors and values, or modules, bit for bit."""
    if isinstance(one, (nn.Module, torch.optim.Optimizer)):
        assert_same(one.state_dict(), other.state_dict())
    elif isinstance(one, dict):
        assert one.keys() == other.keys(), where
        for key in one:
            assert_same(one[key], other[key], (*where, key))
    elif isinstance(one, (list, tuple)):
        assert_same(dict(enumerate(one)), dict(enumerate(other)), where)
    elif isinstance(one, torch.Tensor):
        assert same(*(t.to_local() if hasattr(t, "to_local") else t for t in (one, other))), where
    else:
        assert one == other, where


@contextlib.contextmanager
def no_collection():
    """What is freed within this did not need the cycle collector."""
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def await_freed(weak):
    until(lambda: weak.get() is None, "the copy to end and its source to be freed")


class LateCopies:
    """Makes each non-blocking copy of CPU memory follow a held stream of the fake driver. Only a
    wait opens it."""

    def __init__(self, monkeypatch):
        driver, context, handle = gpus.fake_driver, ctypes.c_void_p(), ctypes.c_void_p()
        assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
        assert (
            driver.cuCtxSetCurrent(context) == driver.cuStreamCreate(ctypes.byref(handle), 1) == 0
        )
        self._gates = {}
        start = native.start

        def start_held(copies, writes, streams_for, stream):
            gates = {}

            def held_streams(batch, _):
                if batch[0].is_blocking or batch[0].device != HOST:
                    return streams_for(batch, stream)
                gates[batch[0]] = gpus.FakeGate(handle.value)
                return [(handle.value, 0)]

            started = start(copies, writes, held_streams, "any")
            self._gates.update(
                (each, gates[batch[0]]) for each, batch in started if batch[0] in gates
            )
            return started

        def open_up_to(transfer):
            while not transfer.ended() and self._gates:
                self._gates.pop(oldest := next(iter(self._gates))).open()
                if oldest is transfer:
                    break

        monkeypatch.setattr(native, "start", start_held)
        gpus.before_waits(monkeypatch, open_up_to)

    @property
    def held(self):
        return len(self._gates)

    def close(self):
        while self._gates:
            self._gates.popitem()[1].open()


def native_write(tensor, write):
    """As a C++ extension's, which no mode sees and no version counts."""
    with torch._C.DisableTorchFunction():
        write(torch._C.TensorBase.data.__get__(tensor))  # fit watches `Tensor.data`
