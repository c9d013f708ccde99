"""Runs the benchmarks, and prints each figure beside its target."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

import mtier
from bench import (
    blocks,
    cache,
    casts,
    crowds,
    files,
    fit,
    fit_state,
    gpu,
    gpu_constants,
    gpu_model,
    gpu_training,
    idle,
    kernels,
    lifetime,
    restarts,
    round_trips,
    scale,
    shares,
    staged,
    training,
)
from bench.measure import BUILD, Effort, Result

_ON_GPU = {
    "gpu-fit": fit.headline,
    "gpu-beyond": fit_state.beyond_the_gpu,
    "gpu-budgets": fit.budgets,
    "gpu-training": gpu_training.helpers,
    "gpu-constants": gpu_constants.measured,
    "gpu": gpu.on_gpu,
}
_GROUPS: dict[str, Callable[[Effort], Iterable[Result]]] = {
    **_ON_GPU,
    **gpu_model.GROUPS,
    "round-trip": round_trips.warm,
    "first-offload": round_trips.first_offload,
    "small-tensors": crowds.small_tensors,
    "processes": crowds.processes,
    "lease-tail": crowds.lease_tail,
    "allocation": blocks.allocation,
    "packing": blocks.packing,
    "cache": cache.caching,
    "casts": casts.on_cpu,
    "kernel-cache": kernels.from_cache,
    "shares": shares.sharing,
    "disk": staged.disk,
    "dpu": staged.dpu,
    "encryption": staged.encryption,
    "footprint": staged.footprint,
    "files": files.push_and_pull,
    "fit": training.fit,
    "activations": training.activations,
    "optimizer": training.optimizer,
    "weights": training.weights,
    "parking": training.parking,
    "hooks": training.hooks,
    "restarts": restarts.under_systemd,
    "death": lifetime.death,
    "import": lifetime.importing,
    "scale": scale.tenfold,
    "daemon-cpu": scale.daemon_cpu,
    "idle": idle.idle_daemon,
}


def _row(result: Result, *, judged: bool) -> str:
    target = ""
    if judged and result.met is not None:
        bound = f"<= {result.at_most}" if result.at_least is None else f">= {result.at_least}"
        target = f"{bound:<7} {'met' if result.met else 'MISSED'}"
    figure = f"{result.value:7.2f} {result.unit}"
    return f"{result.name:<42}{figure:<42}{target:<16}{result.detail}".rstrip()


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(_GROUPS))
    parser.add_argument("--json", action="store_true", help="print an array of objects")
    parser.add_argument("--gpu", action="store_true", help="run only the groups that need a GPU")
    parser.add_argument("--plot", type=Path, metavar="SVG", help="only draw rate against size")
    parser.add_argument(
        "--plot-fit", type=Path, metavar="SVG", help="only draw a step's time against its memory"
    )
    parser.add_argument(
        "--quick", action="store_true", help="tiny sizes, whose figures mean nothing"
    )
    arguments = parser.parse_args()
    if arguments.gpu:
        arguments.groups = list(_ON_GPU)
    if unknown := [name for name in arguments.groups if name not in _GROUPS]:
        parser.error(f"there is no group {unknown[0]!r}. Use: {', '.join(_GROUPS)}")
    if not torch.cuda.is_available():
        if _ON_GPU.keys() & arguments.groups or arguments.plot_fit:
            parser.error("PyTorch sees no GPU")
        if not arguments.groups and not arguments.plot:
            print("PyTorch sees no GPU, so the groups that need one are left out.", file=sys.stderr)
            arguments.groups = [name for name in _GROUPS if name not in _ON_GPU]
    return arguments


def main() -> None:
    arguments = _arguments()
    os.environ.setdefault("MTIER_LIB_PATH", str(BUILD / "lib"))
    os.environ["PYTHONPATH"] = str(Path(mtier.__file__).parent.parent)
    threads = int(os.environ.setdefault("MTIER_COPY_THREADS", str(min(torch.get_num_threads(), 8))))
    torch.set_num_threads(threads)
    print(f"PyTorch {torch.__version__}, copying on {threads} threads.", file=sys.stderr)
    if file := arguments.plot or arguments.plot_fit:
        from bench import plot

        (plot.rates if arguments.plot else plot.budgets)(file, Effort(arguments.quick))
        return
    results, rows = [], sys.stderr if arguments.json else sys.stdout
    for name in arguments.groups or _GROUPS:
        # What other stores print must not get among the results.
        with contextlib.redirect_stdout(sys.stderr):
            for result in _GROUPS[name](Effort(arguments.quick)):
                results.append({"group": name, **dataclasses.asdict(result), "met": result.met})
                print(_row(result, judged=not arguments.quick), file=rows, flush=True)
    if arguments.json:
        print(json.dumps(results, indent=2))


main()
