"""Ctrl-C at each point of a batch where Python could deliver it."""

import gc
import itertools
import sys

import pytest
import torch

import mtier

pytestmark = pytest.mark.usefixtures("daemon")

TENSORS = [torch.full((64,), float(value)) for value in range(3)]


def interrupted(point, function, *arguments):
    """Whether the call lasted until its `point`th entry to Python or return from C."""
    points = itertools.count()

    def profile(frame, event, _):
        # What a finalizer or a closing generator raises never reaches the caller.
        if frame.f_code.co_name == "<genexpr>":
            return
        while frame is not None and frame.f_code.co_name != "__del__":
            frame = frame.f_back
        if frame is None and event in ("call", "c_return") and next(points) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        function(*arguments)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def test_offload_many_leaks_nothing():
    mtier.offload_many(TENSORS)
    point = 0
    while interrupted(point, mtier.offload_many, TENSORS):
        point += 1
    gc.collect()
    assert point > 20
    assert mtier.memory_allocated() == 0


def test_prefetch_many_loses_and_leaks_nothing():
    def recover(remote):
        return remote.wait() if "freed" in repr(remote) else remote.prefetch()

    point = 0
    while interrupted(point, mtier.prefetch_many, remotes := mtier.offload_many(TENSORS)):
        assert all(map(torch.equal, map(recover, remotes), TENSORS)), point
        point += 1
    gc.collect()
    assert point > 20
    assert mtier.memory_allocated() == 0
