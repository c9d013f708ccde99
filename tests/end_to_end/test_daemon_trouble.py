"""A job's tensors do not depend on the daemon, and no wait for it is endless."""

import os
import signal

import pytest

import mtier
from tests.end_to_end.support import leased
from tests.harness import run_python, until

BANK = "name=ram,kind=host,size=256MiB,reserve=0"


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_restart_loses_nothing(start_daemon, start_worker, how):
    daemon = start_daemon(BANK)
    worker = start_worker(daemon, MTIER_TIMEOUT="2")
    worker.run("held = store(4, MIB); gone = store(1, MIB)[0]; gone.free()")
    daemon.stop(how)
    assert worker.run("whole(held) and whole(store(2, MIB, seed=9), seed=9)")
    with pytest.raises(mtier.MTierServiceUnavailableError):
        worker.run("len(store(1, 64 * MIB))")
    daemon.start()
    assert worker.run("later = store(2, 64 * MIB, seed=7); whole(later, seed=7) and whole(held)")
    with pytest.raises(mtier.MTierInvalidArgumentError):
        worker.run("gone.prefetch()")


def test_stopped_daemon_times_out_and_leaks_no_lease(start_daemon, start_worker):
    daemon = start_daemon(BANK)
    worker = start_worker(daemon, MTIER_TIMEOUT="1")
    worker.run("held = store(1, MIB)")
    holding = leased(daemon)
    os.kill(daemon.pid, signal.SIGSTOP)
    with pytest.raises(mtier.MTierTimeoutError, match="stopped"):
        worker.run("len(store(1, 64 * MIB))")
    os.kill(daemon.pid, signal.SIGCONT)
    assert worker.run("whole(held) and mtier.is_available()")
    until(lambda: leased(daemon) == holding)


def test_ctrl_c_interrupts_a_wait_for_the_daemon(start_daemon, start_worker):
    daemon = start_daemon(BANK)
    worker = start_worker(daemon, MTIER_TIMEOUT="3600")
    worker.run("held = store(1, MIB)")
    os.kill(daemon.pid, signal.SIGSTOP)
    assert worker.run("""
        import signal, threading
        from tests.harness import thread_names

        def interrupt_the_call():
            until(lambda: "mtier-call" in thread_names())
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        until(lambda: "mtier-call" not in thread_names())
        threading.Thread(target=interrupt_the_call).start()
        try:
            mtier.allocate(64 * MIB, torch.uint8)
        except KeyboardInterrupt:
            interrupted = True
        interrupted
    """)
    os.kill(daemon.pid, signal.SIGCONT)
    worker.run("until(lambda: 'mtier-call' not in thread_names())")
    worker.run("until(lambda: mtier.memory_allocated() == MIB)")
    assert worker.run("whole(held)")


@pytest.mark.parametrize("trouble", [0, signal.SIGSTOP, signal.SIGKILL])
def test_exit_with_transfers_under_way_is_prompt_and_quiet(start_daemon, trouble):
    daemon = start_daemon(BANK)
    program = f"""
import os, torch, mtier
mtier.reserve("200MiB")
view = mtier.offload(torch.ones(8)).as_tensor()
os.kill({daemon.pid}, {int(trouble)})
held = [mtier.offload(torch.ones(1 << 22), non_blocking=True) for _ in range(10)]
for remote in held:
    remote.prefetch(non_blocking=True)
"""
    ran = run_python(program, MTIER_SOCKET=daemon.socket, MTIER_TIMEOUT="3600")
    assert (ran.returncode, ran.stderr) == (0, b"")
