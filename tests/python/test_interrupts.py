"""Ctrl-C at each point where Python could deliver it, and what happens with no call at all."""

import ctypes
import gc
import itertools
import os
import signal
import sys
import threading
import weakref

import pytest
import torch

import mtier
from mtier import _weak
from mtier._library import native
from tests.harness import MIB, PATIENCE, run_python, until

pytestmark = pytest.mark.usefixtures("daemon")

TENSORS = [torch.full((64,), float(value)) for value in range(3)]


def interrupted(point, function, *arguments):
    """Whether the call lasted until its `point`th entry to Python or return from C."""
    points = itertools.count()

    def profile(frame, event, _):
        # A generator that is being closed counts as called, though it takes no signal.
        is_point = event in ("call", "c_return") and frame.f_code.co_name != "<genexpr>"
        if is_point and next(points) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        function(*arguments)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert next(points) <= point, "Ctrl-C was swallowed"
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


LARGE = torch.arange(1 << 17, dtype=torch.float32).view(256, -1)
CALLS = {
    "offload": lambda _, bank: mtier.offload(LARGE, bank),
    "non_blocking_offload": lambda _, bank: mtier.offload(LARGE, bank, True).wait(),
    "offload_with_gaps": lambda _, bank: mtier.offload(LARGE[:, ::2], bank, True),
    "copy_from": lambda remote, _: remote.copy_from(LARGE, True).wait(),
    "prefetch": lambda remote, _: remote.prefetch(reuse=True),
    "non_blocking_prefetch": lambda remote, _: remote.prefetch(
        torch.empty(512, 256).t(), reuse=True, non_blocking=True
    ).wait(),
}


@pytest.mark.parametrize("bank", ["ram", "ssd"])
@pytest.mark.parametrize("call", CALLS)
def test_a_transfer_loses_and_leaks_nothing_and_the_next_one_works(connect, disk, call, bank):
    connect("name=ram,kind=host,size=64MiB,reserve=0", disk)
    remote, point = mtier.offload(LARGE, bank), 0
    CALLS[call](remote, bank)
    while interrupted(point, CALLS[call], remote, bank):
        remote.wait()
        assert torch.equal(remote.prefetch(reuse=True), LARGE), point
        assert mtier.memory_allocated() == remote.size, point
        assert not torch.is_inference_mode_enabled(), point
        point += 1
    assert point > 10
    until(lambda: not native.transfers_under_way(), "each transfer to let go of its tensors")


def test_a_signal_at_any_time_reaches_the_program(daemon):
    program = """
import gc, random, signal, sys, torch, mtier
sys.unraisablehook = lambda event: print("swallowed", event.exc_type)
signal.signal(signal.SIGALRM, signal.default_int_handler)
small, large = torch.ones(64), torch.ones(1 << 17)
mtier.offload(large, non_blocking=True).prefetch()
for _ in range(500):
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 1e-3))
        for _ in range(10**4):
            mtier.offload(small).as_tensor()
            mtier.offload(large, non_blocking=True).prefetch(non_blocking=True)
        print("it never came")
    except KeyboardInterrupt:
        pass
print(mtier.memory_allocated())
"""
    ran = run_python(program, MTIER_SOCKET=str(daemon.socket))
    assert ran.stdout.split() == [b"0"], ran.stderr


def test_dropping_runs_no_python_code(device):
    tensor = LARGE.to(device)
    things = [mtier.offload(tensor).as_tensor(), mtier.offload(tensor, "ssd", True)[1:]]
    things.append(mtier.offload(tensor).prefetch(tensor.t().clone().t(), non_blocking=True))
    until(lambda: not native.transfers_under_way())
    mtier.memory_allocated()  # the main thread has now heard of those ends
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    things.clear()
    sys.setprofile(None)
    assert (calls, mtier.memory_allocated()) == ([], 0)


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt(), SystemExit(3)])
def test_an_interrupted_finalizer_runs_again_and_the_program_is_interrupted(interrupt):
    calls, storages = [], [torch.ones(4).untyped_storage()]

    def finalizer():
        calls.append(len(calls))
        if calls == [0]:
            raise interrupt

    def drop():
        storages.clear()
        until(lambda: False, "the interrupt")

    _weak.finalize(storages[0], finalizer)
    assert calls == []
    with pytest.raises(type(interrupt)) as raised:
        drop()
    assert (raised.value, calls) == (interrupt, [0, 1])


def test_dropping_does_not_wait_for_the_daemon(connect, monkeypatch):
    monkeypatch.setenv("MTIER_TIMEOUT", "3600")
    daemon = connect("kind=host,size=64MiB,reserve=0")
    mtier.memory.set_cache_limit(0)
    mtier.publish("s", LARGE)
    things = [mtier.offload(LARGE), mtier.attach("s")]
    os.kill(daemon.pid, signal.SIGSTOP)
    try:
        dropping = threading.Thread(target=things.clear)
        dropping.start()
        dropping.join(PATIENCE)
        assert not dropping.is_alive()
    finally:
        os.kill(daemon.pid, signal.SIGCONT)


def test_a_source_is_let_go_while_the_main_thread_is_blocked():
    memory, freed = (ctypes.c_uint8 * (32 * MIB))(), threading.Event()
    alive = weakref.ref(memory, lambda _: freed.set())
    remote = mtier.offload(torch.frombuffer(memory, dtype=torch.uint8), non_blocking=True)
    del memory
    assert freed.wait(PATIENCE)
    assert alive() is None
    assert remote.is_ready()


def test_transfers_under_way_harm_neither_a_fork_nor_the_exit(daemon):
    program = """
import os, threading, time, torch, mtier
from mtier._library import native
torch.set_num_threads(1)
def start():
    return [mtier.offload(torch.ones(1 << 18), non_blocking=True) for _ in range(20)]
held = start()
if not (child := os.fork()):
    held = start()
    while native.transfers_under_way():
        time.sleep(0.01)
    raise SystemExit
assert os.waitpid(child, 0)[1] == 0
threading.Thread(target=mtier.attach, args=("never", 1e9), daemon=True).start()
class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)  # so that thread wakes while Python exits
slow, held = Slow(), start()
"""
    ran = run_python(program, MTIER_SOCKET=str(daemon.socket))
    assert ran.returncode == 0, ran.stderr
