"""How the native module is found, and how it gets on with Python's threads and its exit."""

import os
import sys
import threading
import time

import pytest

import mtier
from mtier._library import native
from tests.harness import BUILD, PATIENCE, run_python

# Large enough to go on after the call.
OFFLOAD = "mtier.offload(torch.ones(1 << 24), non_blocking=True)"


def test_it_is_found_beside_a_library_on_the_loaders_path(daemon):
    program = """
import pathlib, mtier
mtier._library._IN_WHEEL = mtier._library._IN_ENVIRONMENT = pathlib.Path("/absent")
print(mtier.banks()[0].name)
"""
    paths = os.pathsep.join([str(BUILD / "lib"), *filter(None, [os.getenv("LD_LIBRARY_PATH")])])
    ran = run_python(program, MTIER_LIB_PATH="", LD_LIBRARY_PATH=paths, MTIER_SOCKET=daemon.socket)
    assert ran.stdout == b"ram\n", ran.stderr


def test_tensors_are_let_go_though_pythons_threads_are_patched_as_by_gevent(daemon):
    program = f"""
import _thread, torch, mtier
from tests.harness import until
_thread.start_new_thread = lambda *_: 1
remote = {OFFLOAD}
until(lambda: not mtier._library.native.transfers_under_way())
"""
    ran = run_python(program, MTIER_SOCKET=daemon.socket)
    assert (ran.returncode, ran.stderr) == (0, b"")


def test_first_use_after_mtiers_exit_handler_starts_no_thread_that_could_abort_the_exit(daemon):
    program = f"""
import atexit, torch
from tests.harness import thread_names
@atexit.register
def save():
    print({OFFLOAD}.prefetch().all().item(), "mtier-release" in thread_names())
import mtier
"""
    ran = run_python(program, MTIER_SOCKET=daemon.socket)
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, b"True False\n", b"")


@pytest.mark.parametrize("call", ["disconnect", "usage"])
def test_other_threads_run_during_calls_that_may_wait_for_the_gpu(daemon, call):
    turns, is_over = 0, False

    def count():
        nonlocal turns
        while not is_over:
            turns += 1
            time.sleep(1e-4)

    def lets_it_run():
        clients = [native.connect(os.fsencode(daemon.socket))] if call == "disconnect" else []
        before = turns
        clients.clear() if clients else mtier.memory_allocated()
        return turns > before

    interval, deadline = sys.getswitchinterval(), time.monotonic() + PATIENCE
    sys.setswitchinterval(2 * PATIENCE)  # so only a call can hand the GIL over
    counter = threading.Thread(target=count)
    counter.start()
    try:
        while not lets_it_run():
            assert time.monotonic() < deadline
    finally:
        is_over = True
        sys.setswitchinterval(interval)
        counter.join()
