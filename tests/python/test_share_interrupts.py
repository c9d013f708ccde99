"""Ctrl-C in the calls of shares and pinned pools, and while their objects are dropped."""

import gc
import os
import signal
import sys
import threading

import pytest
import torch

import mtier
from tests.harness import MIB, until


def threads():
    return set(os.listdir("/proc/self/task"))


@pytest.fixture
def interrupt(daemon):
    """Runs a function, and sends Ctrl-C once its native call waits for a stopped daemon."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    waiting = set()

    def send(before):
        until(lambda: threads() - before - {str(threading.get_native_id())})
        waiting.update(threads() - before)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def run(name, function, *arguments):
        def stop_daemon(_frame, event, called):
            if event == "c_call" and called.__name__ == name:
                sys.setprofile(None)
                os.kill(daemon.pid, signal.SIGSTOP)
                os.waitid(os.P_PID, daemon.pid, os.WSTOPPED)
                threading.Thread(target=send, args=(threads(),)).start()

        try:
            with pytest.raises(KeyboardInterrupt):  # noqa: PT012
                sys.setprofile(stop_daemon)
                function(*arguments)
        finally:
            sys.setprofile(None)
            os.kill(daemon.pid, signal.SIGCONT)
        until(lambda: not waiting & threads(), "the abandoned call to end")
        gc.collect()

    yield run
    signal.signal(signal.SIGINT, handler)


def test_an_interrupted_attach_does_not_hold_the_share(interrupt):
    mtier.publish("s", {"w": torch.ones(MIB)})
    interrupt("attach", mtier.attach, "s")
    until(lambda: mtier.shares()[0].readers == 0)


@pytest.mark.parametrize("step", ["allocate", "publish"])
def test_an_interrupted_publish_leaves_a_whole_share_or_nothing(interrupt, step):
    interrupt(step, mtier.publish, "s", {"w": torch.ones(MIB)})
    if mtier.shares():
        assert mtier.attach("s")["w"].all()
        mtier.unpublish("s")
    until(lambda: mtier.banks()[0].leased_bytes == 0)


def test_an_interrupted_publish_is_left_the_block_that_it_is_using(interrupt):
    mtier.publish("s", {"w": torch.zeros(MIB)})
    # It asks where the earlier version is, and only then hands the block over.
    interrupt("publish", lambda: mtier.publish("s", {"w": torch.ones(MIB)}, replace=True))
    assert mtier.attach("s")["w"].all()


def test_an_interrupted_acquire_leaves_the_pool_as_it_was(interrupt):
    pool = mtier.PinnedMemoryPool(MIB)
    interrupt("allocate", pool.acquire, MIB)
    until(lambda: pool.total_allocated == mtier.memory_allocated() == 0)
    assert pool.acquire(MIB).numel() == MIB


def python_run_by_dropping(held):
    """Any of it could swallow a Ctrl-C."""
    called = []
    gc.collect()
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
    held.clear()
    sys.setprofile(None)
    return called


def test_dropping_a_pool_or_a_share_runs_no_python(any_bank):
    mtier.publish("s", {"w": torch.ones(8)})
    held = [mtier.attach("s"), mtier.attach_remote("s"), mtier.PinnedMemoryPool(MIB)]
    if mtier.banks()[0].kind == "host":
        held.append(held[-1].acquire(8))
    assert python_run_by_dropping(held) == []
    until(lambda: mtier.shares()[0].readers == mtier.memory_allocated() == 0)


@pytest.mark.gpu
def test_dropping_views_of_a_gpu_bank_runs_no_python(gpu):
    mtier.publish("s", {"w": torch.ones(8)}, "hbm")
    held = [mtier.attach("s")["w"]]
    held.append(held[0][2:])
    assert python_run_by_dropping(held) == []
    until(lambda: mtier.shares()[0].readers == 0)
