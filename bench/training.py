"""The training helpers on the CPU. The bank is on disk, so that the saving is real."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import mtier
from bench import far, gpt2
from bench.gpt2 import Figures
from bench.measure import Effort, Result, Timings, alternate, duration, size_text


@contextlib.contextmanager
def _disk_bank() -> Iterator[Path]:
    with far.drive() as directory, mtier.local_daemon(f"kind=disk,size=8GiB,path={directory}/bank"):
        yield directory


class _Race:
    """Contenders that take steps in turn. Their first round only warms up."""

    def __init__(
        self,
        job: str,
        hows: Sequence[str],
        rounds: int,
        effort: Effort,
        **own: Callable[[], Figures],
    ) -> None:
        self._seen: dict[str, list[Figures]] = {name: [] for name in (*hows, *own)}
        with _disk_bank() as directory, contextlib.ExitStack() as running:
            steps = {
                how: running.enter_context(gpt2.contender(job, how, directory, quick=effort.quick))
                for how in hows
            }
            for _ in range(effort.count(1, 0) + effort.count(rounds)):
                for name, step in {**steps, **own}.items():
                    self._seen[name].append(step())
                if self._seen["mtier"][-1]["result"] != self._seen["plain"][-1]["result"]:
                    raise AssertionError("mtier changed the result")
        self._seen = {name: seen[effort.count(1, 0) :] for name, seen in self._seen.items()}
        self.timings = Timings({k: [f["seconds"] for f in seen] for k, seen in self._seen.items()})

    def median(self, name: str, figure: str) -> float:
        return statistics.median(figures[figure] for figures in self._seen[name])

    def slowdown(
        self, title: str, name: str, baselines: Sequence[str], most: float | None
    ) -> Result:
        slowest = max(baselines, key=self.timings.seconds)
        ratio, detail = self.timings.ratio(name, slowest), self.timings.compare(name, slowest)
        others = [f"{b} {duration(self.timings.seconds(b))}" for b in baselines if b != slowest]
        return Result(title, ratio, f"x {slowest}", "; ".join([detail, *others]), at_most=most)


def _part(title: str, part: float, whole: float, of: str, most: float | None) -> Result:
    detail = f"{part / 1e9:.2f} of {whole / 1e9:.2f} GB"
    return Result(title, 100 * part / whole, f"% of {of}", detail, at_most=most)


def fit(effort: Effort) -> Iterator[Result]:
    race = _Race("fit", ("plain", "mtier"), 4, effort)
    peak = max(race.median("mtier", figure) for figure in ("first", "peak"))
    own, plain = peak - race.median("mtier", "idle"), 4 * race.median("mtier", "budget")
    yield _part("fit, the step's peak", own, plain, "the plain one's", 25)
    yield race.slowdown("fit, the step", "mtier", ["plain"], 1.25)


def activations(effort: Effort) -> Iterator[Result]:
    race = _Race("activations", ("plain", "mtier", "checkpointing"), 4, effort)
    saved = race.median("plain", "saved")
    for name in ("mtier", "checkpointing"):
        title, ours = ("activations", True) if name == "mtier" else (f"  {name}", False)
        kept = race.median(name, "kept")
        yield _part(f"{title}, after forward", kept, saved, "what is saved", 25 if ours else None)
        own, plain = (race.median(n, "peak") - race.median(n, "idle") for n in (name, "plain"))
        yield _part(f"{title}, the step's peak", own, plain, "the plain one's", None)
        yield race.slowdown(f"{title}, the step", name, ["plain"], 1.10 if ours else None)


def _mover(effort: Effort, *, copies: int, writes: bool) -> Callable[[], Figures]:
    """Only moves the model's bytes, as one batch each way, between tensors that exist."""
    tensors = [p.detach().clone() for p in gpt2.build(quick=effort.quick)[0].parameters()]
    tensors += [tensor.clone() for tensor in tensors] * (copies - 1)
    remotes: list[mtier.RemoteTensor] = []

    def step() -> Figures:
        remotes.extend(() if remotes else mtier.offload_many(tensors))
        start = time.perf_counter()
        mtier.prefetch_many(remotes, tensors, reuse=not writes)
        if writes:
            remotes[:] = mtier.offload_many(tensors)
        return {"seconds": time.perf_counter() - start}

    return step


def optimizer(effort: Effort) -> Iterator[Result]:
    moving = _mover(effort, copies=2, writes=True)
    race = _Race("optimizer", ("plain", "mtier"), 9, effort, moving=moving)
    state = race.median("plain", "state")
    yield _part("AdamW, between steps", race.median("mtier", "between"), state, "the state", 25)
    yield _part("AdamW, at the peak", race.median("mtier", "peak"), state, "the state", 25)
    yield _part("  the plain step's", race.median("plain", "peak"), state, "the state", None)
    yield _part(
        "  its largest parameter's", race.median("plain", "largest"), state, "the state", None
    )
    yield race.slowdown("AdamW, the step", "mtier", ["plain", "moving"], 1.2)


def weights(effort: Effort) -> Iterator[Result]:
    hows = ["plain", "mtier", *filter(importlib.util.find_spec, ["accelerate"])]
    race = _Race("weights", hows, 4, effort, loading=_mover(effort, copies=1, writes=False))
    layer, whole = race.median("plain", "layer"), race.median("plain", "weights")
    yield Result("GPT-2's embedding", race.median("plain", "largest") / layer, "layers")
    for name in hows[1:]:
        title = "weights" if name == "mtier" else "  Accelerate's disk offload"
        resident = race.median(name, "resident")
        detail = f"{resident / 1e6:.0f} of {whole / 1e6:.0f} MB"
        ours = name == "mtier"
        yield Result(
            f"{title}, at the peak", resident / layer, "layers", detail, 3 if ours else None
        )
        yield race.slowdown(f"{title}, forward", name, ["plain", "loading"], 1.2 if ours else None)


def parking(effort: Effort) -> Iterator[Result]:
    model, _ = gpt2.build(quick=effort.quick)
    adam = gpt2.with_gradients(model)
    adam.step()
    tensors = [t.detach().clone() for p in model.parameters() for t in (p, p.grad, p, p)]
    rounds: dict[str, list[float]] = {}

    @contextlib.contextmanager
    def timed(name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        rounds.setdefault(name, []).append(time.perf_counter() - start)

    with _disk_bank():
        for _ in range(1 + effort.count(7)):
            with timed("park"):
                parked = mtier.park(model, adam)
            with timed("restore"):
                parked.restore()
            with timed("offload_many"):
                remotes = mtier.offload_many(tensors)
            with timed("prefetch_many"):
                mtier.prefetch_many(remotes, tensors)
    timings = Timings({name: seconds[1:] for name, seconds in rounds.items()})
    for name, baseline in (("park", "offload_many"), ("restore", "prefetch_many")):
        title, rate = f"{name}, {size_text(parked.size)}", timings.ratio(baseline, name)
        yield Result(
            title, rate, "of the bank's rate", timings.compare(name, baseline), at_least=0.85
        )


def hooks(effort: Effort) -> Iterator[Result]:
    small, weight = torch.ones(4, requires_grad=True), torch.nn.Parameter(torch.ones(256, 256))
    saved = {"a small tensor": small * 2, "a weight's view": weight.t()}
    with mtier.local_daemon("kind=host,size=16MiB,reserve=0"):
        identity = torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t)
        contexts = {"mtier": mtier.offload_activations(), "identity": identity}
        for case, tensor in saved.items():
            tensors = [tensor] * 200
            timings = alternate(
                {k: functools.partial(_save_all, c, tensors) for k, c in contexts.items()}, effort
            )
            each = (duration(timings.seconds(name) / len(tensors)) for name in contexts)
            ratio = timings.ratio("mtier", "identity")
            yield Result(f"hooks, {case}", ratio, "x an identity pair", " against ".join(each), 4)


class _Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, tensors: list[torch.Tensor]) -> torch.Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.clone()


def _save_all(context: Any, tensors: list[torch.Tensor]) -> None:
    """Packs and unpacks them all in one node, so that little else is timed."""
    with context:
        result = _Save.apply(torch.ones((), requires_grad=True), tensors)  # type: ignore[no-untyped-call]
    if len(result.grad_fn.saved_tensors) != len(tensors):
        raise AssertionError("a saved tensor is missing")
