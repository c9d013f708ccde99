"""Publishing and attaching, beside files."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import mtier
from bench.measure import (
    GIB,
    KIB,
    MIB,
    Effort,
    Result,
    Timings,
    alternate,
    await_reserve,
    field,
    size_text,
)

_READERS = 8
_PAGE = 4 * KIB

# Attaches when told to, reads every byte, and says so.
_READER = """
import torch, mtier
torch.set_num_threads(1)
torch.ones(8, dtype=torch.int64).sum(), mtier.banks()
print(flush=True); input()
data = mtier.attach("large")["data"]
print(int(data.sum()), flush=True); input()
"""


def _resident_cost(effort: Effort) -> Result:
    size, count = effort.size(GIB), effort.count(_READERS, quick=2)
    mtier.publish("large", {"data": torch.ones(size // 8, dtype=torch.int64)})
    with contextlib.ExitStack() as running:
        command = [sys.executable, "-c", _READER]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        readers = [running.enter_context(subprocess.Popen(command, **pipes)) for _ in range(count)]

        def step() -> tuple[list[bytes], int]:
            said = [reader.stdout.readline() for reader in readers if reader.stdout]
            total = sum(field(Path(f"/proc/{r.pid}/smaps_rollup"), "Pss") for r in readers) * KIB
            for reader in readers:
                if reader.stdin:
                    reader.stdin.write(b"\n")
            return said, total

        (_, before), (sums, after) = step(), step()
    mtier.unpublish("large")
    if set(map(int, sums)) != {size // 8}:
        raise AssertionError("a reader saw other bytes")
    name = f"{count} readers of a share of {size_text(size)}"
    return Result(name, (after - before) / size, "x its size, in PSS", at_most=1.05)


def _republish(directory: Path, effort: Effort) -> Iterator[Result]:
    size = effort.size(GIB)
    state = {f"w{i}": torch.rand(size // 4 // 64) for i in range(64)}
    warm = {name: torch.zeros_like(tensor) for name, tensor in state.items()}

    def copy() -> None:
        for name, tensor in state.items():
            warm[name].copy_(tensor)

    contenders: dict[str, Callable[[], object]] = {
        "publish": lambda: mtier.publish("state", state, replace=True),
        "copy": copy,
        "torch.save": lambda: torch.save(state, directory / "state.pt"),
    }
    rounds: dict[str, list[float]] = {name: [] for name in contenders}
    contenders["publish"]()
    for _ in range(effort.count(7)):
        for name, call in contenders.items():
            await_reserve(size)
            start = time.perf_counter()
            call()
            rounds[name].append(time.perf_counter() - start)
    mtier.unpublish("state")
    timings = Timings(rounds)
    for label, name, bound in (
        (f"publish(replace=True) of {size_text(size)}", "publish", 2),
        ("  torch.save, without fsync", "torch.save", None),
    ):
        ratio, detail = timings.ratio(name, "copy"), timings.compare(name, "copy")
        yield Result(label, ratio, "x one warm copy", detail, at_most=bound)


def _touch(model: torch.nn.Module) -> None:
    for parameter in model.parameters():
        parameter.detach().view(-1)[:: _PAGE // parameter.element_size()].sum()


def _load_gpt2(directory: Path, effort: Effort) -> Iterator[Result]:
    """GPT-2's shapes with random weights, which load no differently from its own."""
    transformers = importlib.import_module("transformers")
    safetensors = importlib.import_module("safetensors.torch")
    tiny = {"n_layer": 1, "n_embd": 48, "vocab_size": 50257} if effort.quick else {}
    config = transformers.GPT2Config(**tiny)
    model = transformers.GPT2LMHeadModel(config)
    mtier.publish("gpt2", model)
    torch.save(model.state_dict(), directory / "gpt2.pt")
    safetensors.save_model(model, directory / "gpt2.safetensors")

    def attach(empty: torch.nn.Module) -> None:
        mtier.attach("gpt2", into=empty)

    def torch_load(built: torch.nn.Module) -> None:
        built.load_state_dict(torch.load(directory / "gpt2.pt"))

    def torch_assign(empty: torch.nn.Module) -> None:
        empty.load_state_dict(torch.load(directory / "gpt2.pt"), assign=True)

    def from_safetensors(empty: torch.nn.Module) -> None:
        state = safetensors.load_file(directory / "gpt2.safetensors")
        empty.load_state_dict(state, strict=False, assign=True)
        kept = next(name for name in ("transformer.wte", "lm_head") if f"{name}.weight" in state)
        for name in ("transformer.wte", "lm_head"):
            empty.get_submodule(name).weight = empty.get_submodule(kept).weight

    loaders = {
        "attach": attach,
        "torch.load": torch_load,
        "it with assign=True": torch_assign,
        "safetensors": from_safetensors,
    }
    built = transformers.GPT2LMHeadModel(config)
    rounds: dict[str, list[float]] = {name: [] for name in loaders}
    for _ in range(effort.count(11)):
        for name, load in loaders.items():
            with torch.device("meta"):
                empty = built if load is torch_load else transformers.GPT2LMHeadModel(config)
            start = time.perf_counter()
            load(empty)
            _touch(empty)
            rounds[name].append(time.perf_counter() - start)
            if not all(map(torch.equal, empty.parameters(), model.parameters())):
                raise AssertionError(f"{name} changed the weights")
    mtier.unpublish("gpt2")
    timings = Timings(rounds)
    for other, bound in (("torch.load", 10), ("it with assign=True", 10), ("safetensors", 1)):
        ratio, detail = timings.ratio(other, "attach"), timings.compare("attach", other)
        label = "attach GPT-2, touching every page"
        yield Result(label, ratio, f"x as fast as {other}", detail, at_least=bound)


def _many_tensors(effort: Effort) -> Result:
    counts = {"few": effort.count(1000, quick=10), "many": effort.count(10_000, quick=100)}
    for name, count in counts.items():
        mtier.publish(name, {f"layer.{i}.weight": torch.ones(16, 16) for i in range(count)})
    timings = alternate(
        {"few": lambda: mtier.attach("few"), "many": lambda: mtier.attach("many")}, effort
    )
    ratio, detail = timings.ratio("many", "few"), timings.compare("many", "few")
    label = f"attach {counts['many']:,} tensors"
    return Result(label, ratio, f"x {counts['few']:,} tensors", detail, at_most=12)


def sharing(effort: Effort) -> Iterator[Result]:
    bank = f"kind=host,size={4 * effort.size(GIB) + 64 * MIB},reserve={effort.size(GIB)}"
    with mtier.local_daemon(bank), tempfile.TemporaryDirectory() as directory:
        yield _resident_cost(effort)
        yield from _republish(Path(directory), effort)
        if all(map(importlib.util.find_spec, ("transformers", "safetensors"))):
            yield from _load_gpt2(Path(directory), effort)
        else:
            print("Loading GPT-2 is left out: it needs transformers.", file=sys.stderr)
        yield _many_tensors(effort)
