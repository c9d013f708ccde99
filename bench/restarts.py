"""A daemon that is killed or restarted under systemd, while jobs hold tensors and shares."""

from __future__ import annotations

import concurrent.futures
import contextlib
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import mtier
from bench import far, systemd
from bench.children import holding
from bench.measure import BUILD, KIB, Effort, Result, duration, until

_WIDTH = 512


def _pattern(seed: int) -> torch.Tensor:
    return torch.arange(64 * KIB) + seed


def _train(go_on: Callable[[int], bool], offload: bool) -> tuple[int, float]:
    """Returns the number of steps, and the last loss."""
    torch.ones(1).tanh().sin().sqrt()  # MKL's first calls can be inexact on several threads
    torch.manual_seed(0)
    layers = (part for _ in range(4) for part in (torch.nn.Linear(_WIDTH, _WIDTH), torch.nn.Tanh()))
    model = torch.nn.Sequential(*layers)
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters())
    if offload:
        optimizer = mtier.OffloadOptimizer(optimizer)
    step, loss = 0, torch.zeros(())
    while go_on(step):
        batch = torch.randn(_WIDTH, _WIDTH)
        with mtier.offload_activations(min_bytes=0) if offload else contextlib.nullcontext():
            loss = (model(batch) - batch.sin()).square().mean()
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        step += 1
    return step, loss.item()


class _Belongings:
    """Tensors and shares in both banks. Each step renews one of each, so kills meet those calls."""

    _COUNT = 16

    def __init__(self) -> None:
        self._tensors: dict[int, mtier.RemoteTensor] = {}
        self._seeds: dict[int, int] = {}
        self.checked = self.lost = 0
        for seed in range(self._COUNT):
            self._put(seed)

    def _put(self, seed: int) -> None:
        place = seed % self._COUNT
        self._tensors[place] = mtier.offload(_pattern(seed), place % 2)
        mtier.publish(f"share-{place}", {"data": _pattern(seed)}, place % 2, replace=True)
        self._seeds[place] = seed

    def _check(self, place: int) -> None:
        sources: list[Callable[[], Any]] = [
            self._tensors[place].prefetch,
            lambda: mtier.attach(f"share-{place}")["data"],
        ]
        for source in sources:
            self.checked += 1
            try:
                self.lost += not torch.equal(source(), _pattern(self._seeds[place]))
            except (mtier.MTierNotFoundError, mtier.MTierDataLossError):
                self.lost += 1

    def renew(self, step: int) -> None:
        self._check(step % self._COUNT)
        self._put(step + self._COUNT)
        mtier.memory.clear_cache()

    def check_all(self) -> None:
        for place in range(self._COUNT):
            self._check(place)


def _kills(manager: systemd.Systemd, effort: Effort) -> Iterator[Result]:
    count = effort.count(50, quick=2)

    def kill() -> None:
        moments = random.Random(0)
        for _ in range(count):
            time.sleep(moments.uniform(0.2, 0.8))
            manager.signal()

    belongings = _Belongings()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        killer = pool.submit(kill)

        def go_on(step: int) -> bool:
            belongings.renew(step)
            return not killer.done()

        steps, loss = _train(go_on, offload=True)
        killer.result()
    belongings.check_all()
    _, plain = _train(lambda step: step < steps, offload=False)
    name = f"SIGKILL {count} times under a training job"
    yield Result(
        name, belongings.lost, "tensors or shares lost", f"of {belongings.checked}", at_most=0
    )
    detail = f"{loss!r} against {plain!r}, after {steps} steps"
    yield Result(name, abs(loss - plain), "between the final losses", detail, at_most=0)


def _restart_seconds(manager: systemd.Systemd, effort: Effort) -> float:
    """Until the new daemon counts all that the old one did."""

    def counted() -> tuple[int, int]:
        return sum(bank.leased_bytes for bank in mtier.banks()), len(mtier.shares())

    before, seconds = counted(), []
    for _ in range(effort.count(7)):
        start = time.perf_counter()
        manager.systemctl("restart")
        until(lambda: counted() == before, "all to be counted")
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def _recount(manager: systemd.Systemd, effort: Effort) -> Iterator[Result]:
    clients, shares = effort.count(64, quick=2), effort.count(1000, quick=5)
    empty = _restart_seconds(manager, effort)
    for number in range(shares):
        mtier.publish(f"share-{number}", {"data": torch.ones(KIB)})
    with contextlib.ExitStack() as running:
        for _ in range(clients):
            running.enter_context(holding(lambda: mtier.offload(torch.ones(KIB))))
        full = _restart_seconds(manager, effort)
    yield Result(
        f"restart, {clients} clients and {shares} shares",
        full / (3 * empty + 0.5),
        "x (3 empty restarts + 0.5 s)",
        f"{duration(full)} against {duration(empty)} empty",
        at_most=1,
    )


def under_systemd(effort: Effort) -> Iterator[Result]:
    if why := systemd.obstacle(BUILD):
        print(f"The restarts group is left out: {why}.", file=sys.stderr)
        return
    for measure in (_kills, _recount):
        with (
            far.drive() as directory,
            systemd.running(BUILD, directory) as manager,
        ):
            manager.systemctl("start")
            mtier.connect(manager.socket)
            yield from measure(manager, effort)
