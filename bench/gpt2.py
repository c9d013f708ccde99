"""GPT-2's training and inference steps, one contender to a process, which `serve` runs.

Each has its own process so that the kernel's figures for its memory are its alone.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import mtier
from bench.measure import KIB, field

Figures = dict[str, float]
_STATUS = Path("/proc/self/status")
# For the tiny model of a quick run.
_LEAST_BUDGET = 64 << 20


def build(*, quick: bool) -> tuple[Any, torch.Tensor]:
    """The 124M model, with random weights, and a batch of 4 by 512."""
    transformers = importlib.import_module("transformers")
    tiny = {"n_layer": 4, "n_embd": 96, "vocab_size": 512, "bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(0)
    config = transformers.GPT2Config(use_cache=False, **(tiny if quick else {}))
    tokens = torch.randint(config.vocab_size, (4, 64 if quick else 512))
    transformers.logging.set_verbosity_error()
    return transformers.GPT2LMHeadModel(config), tokens


def _resident() -> int:
    """Without what the allocator keeps of freed memory."""
    ctypes.CDLL(None).malloc_trim(0)
    return field(_STATUS, "RssAnon") * KIB


@contextlib.contextmanager
def _measured(figures: Figures) -> Iterator[None]:
    """Notes the seconds, and the most memory that was resident."""
    Path("/proc/self/clear_refs").write_text("5")
    start = time.perf_counter()
    yield
    figures["seconds"] = time.perf_counter() - start
    figures["peak"] = (field(_STATUS, "VmHWM") - field(_STATUS, "RssFile")) * KIB


def _saved_bytes(model: Any, tokens: torch.Tensor) -> int:
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    sizes = {}

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            sizes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(tokens, labels=tokens)
    return sum(sizes.values())


def _activations(how: str, model: Any, tokens: torch.Tensor) -> Callable[[], Figures]:
    saved = _saved_bytes(model, tokens) if how == "plain" else 0
    if how == "checkpointing":
        model.gradient_checkpointing_enable()

    idle = _resident()
    kept: list[int] = []

    def step() -> Figures:
        figures: Figures = {"saved": saved, "idle": idle}
        torch.manual_seed(1)
        with _measured(figures):
            with mtier.offload_activations() if how == "mtier" else contextlib.nullcontext():
                loss = model(tokens, labels=tokens).loss
            kept[:] = kept or [_resident() - idle]  # in the first step, which is not timed
            loss.backward()
        figures["kept"] = kept[0]
        figures["result"] = sum(p.grad.double().sum().item() for p in model.parameters())
        model.zero_grad()
        return figures

    return step


def _fit(how: str, model: Any, tokens: torch.Tensor) -> Callable[[], Figures]:
    step = _activations("unchanged", model, tokens)
    if how == "plain":
        return step
    plain, idle = step()["peak"], _resident()
    mtier.fit(model, budget := max(int(plain - idle) // 4, _LEAST_BUDGET))
    first = step()["peak"]
    return lambda: step() | {"first": first, "idle": idle, "budget": budget}


def with_gradients(model: Any) -> torch.optim.Optimizer:
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    return torch.optim.AdamW(model.parameters())


def _optimizer(how: str, model: Any, _: torch.Tensor) -> Callable[[], Figures]:
    optimizer = with_gradients(model)
    stateless = _resident()
    optimizer = mtier.OffloadOptimizer(optimizer) if how == "mtier" else optimizer

    def step() -> Figures:
        figures: Figures = {"state": 2 * sum(p.nbytes for p in model.parameters())}
        with _measured(figures):
            optimizer.step()
        figures["peak"] -= stateless
        figures["between"] = field(_STATUS, "RssAnon") * KIB - stateless
        figures["largest"] = 2 * max(p.nbytes for p in model.parameters())
        figures["result"] = sum(p.sum().item() for p in model.parameters())
        return figures

    return step


def _weights(how: str, model: Any, tokens: torch.Tensor) -> Callable[[], Figures]:
    model.eval()
    layer = sum(p.nbytes for p in model.transformer.h[0].parameters())
    sizes = {"layer": layer, "weights": sum(p.nbytes for p in model.parameters())}
    sizes["largest"] = max(p.nbytes for p in model.parameters())
    if how == "mtier":
        mtier.offload_weights(model)
    elif how == "accelerate":
        importlib.import_module("accelerate").disk_offload(model, "accelerate", torch.device("cpu"))
    # A few tokens, so that nothing but the weights takes memory.
    idle = _resident()
    with _measured(short := dict[str, float]()), torch.no_grad():
        model(tokens[:1, :2])
    sizes["resident"] = short["peak"] - idle

    def step() -> Figures:
        figures: Figures = dict(sizes)
        with _measured(figures), torch.no_grad():
            logits = model(tokens).logits
        figures["result"] = logits.sum().item()
        return figures

    return step


_JOBS = {"fit": _fit, "activations": _activations, "optimizer": _optimizer, "weights": _weights}


@contextlib.contextmanager
def contender(
    job: str, how: str, directory: Path, *, quick: bool
) -> Iterator[Callable[[], Figures]]:
    """Yields a function that has it take one step."""
    root = str(Path(__file__).parent.parent)
    program = f"import sys; sys.path.insert(0, {root!r}); from bench import gpt2; gpt2.serve()"
    command = [sys.executable, "-c", program, job, how, str(int(quick))]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, cwd=directory, **pipes) as process:

        def step() -> Figures:
            assert process.stdin is not None
            assert process.stdout is not None
            process.stdin.write(b"\n")
            return dict(json.loads(process.stdout.readline()))

        yield step


def serve() -> None:
    job, how, quick = sys.argv[1:]
    answers, sys.stdout = sys.stdout, sys.stderr
    step = None
    for _ in sys.stdin:
        step = step or _JOBS[job](how, *build(quick=quick == "1"))
        print(json.dumps(step()), file=answers, flush=True)
