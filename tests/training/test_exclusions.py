"""What offload_activations is told to leave in memory."""

import contextlib
import threading

import pytest
import torch

import mtier
from tests.harness import MIB, PATIENCE
from tests.training.test_activations import chain

pytestmark = pytest.mark.filterwarnings("error::mtier.MTierWarning")


def test_what_is_small_or_excluded_stays(ram):
    model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Sigmoid())
    x = torch.randn(1000, requires_grad=True)

    def moved(**options):
        h = x * 2
        if options.get("exclude") == "h":
            options["exclude"] = h
        with mtier.offload_activations(
            resident_bytes=0, **{"min_bytes": 0, **options}
        ) as offloader:
            loss = model(h.sin()).sum()
        loss.backward()
        return offloader.stats.offloaded_bytes // 4000

    assert [moved(), moved(min_bytes="4KiB"), moved(exclude=lambda t: True)] == [3, 0, 0]
    assert [moved(exclude=model[1]), moved(exclude=[model]), moved(exclude="h")] == [2, 1, 2]
    assert not model._forward_hooks


class Calls(torch.nn.Module):
    def forward(self, function):
        return function()


@pytest.mark.parametrize("error", [NotImplementedError, KeyboardInterrupt])
def test_an_exception_that_leaves_an_excluded_module_ends_only_its_exclusion(ram, error):
    def fail():
        raise error

    def recover():
        with contextlib.suppress(error):
            inner(fail)
        return chain(2)

    inner, outer = Calls(), Calls()
    with mtier.offload_activations(resident_bytes=0, exclude=[inner, outer]) as offloader:
        loss = outer(recover) + recover()
    loss.backward()
    assert offloader.stats.offloaded_bytes == 2 * MIB


def test_another_threads_call_of_an_excluded_module_excludes_nothing(ram):
    module, inside = Calls(), threading.Barrier(2, timeout=PATIENCE)
    thread = threading.Thread(target=module, args=[lambda: (inside.wait(), inside.wait())])
    with mtier.offload_activations(resident_bytes=0, exclude=module) as offloader:
        thread.start()
        inside.wait()
        loss = chain(2)
        inside.wait()
        thread.join()
        loss = loss + module(lambda: chain(3))
    loss.backward()
    assert offloader.stats.offloaded_bytes == 2 * MIB
