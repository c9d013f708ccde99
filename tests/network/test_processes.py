"""A client forks or exits while it has transfers to an agent under way."""

import os
import signal

import pytest

from tests.end_to_end.support import leased
from tests.harness import run_python, until


def test_forks_under_load_harm_nobody(start_agent, start_node, start_worker, transport):
    agent = start_agent("kind=host,size=256MiB,reserve=0")
    daemon = start_node(agent.bank_spec(transport=transport))
    assert start_worker(daemon).run(f"""
        import ctypes, threading
        from concurrent.futures import ThreadPoolExecutor

        held, done = store(4, MIB), threading.Event()

        def transfer():
            while not done.is_set():
                assert whole(store(2, 3 * MIB, 5, non_blocking=True), 5)

        def use_mtier():
            try:
                return whole(store(1, MIB, 9), 9) and {transport == "tcp"}
            except mtier.MTierUnsupportedError as error:  # UCX does not survive a fork
                return "spawn" in str(error) and {transport == "ucx"}

        def run_exit_handlers():
            ctypes.CDLL(None).exit(0)

        with ThreadPoolExecutor(1) as pool:
            load = pool.submit(transfer)
            bodies = [use_mtier, held.copy] * 10 + [run_exit_handlers] * 2
            ended = [succeeds(in_child(body)) for body in bodies]
            done.set()
        all(ended) and not load.result() and whole(held)
    """)


def test_parents_space_is_freed_though_its_idle_child_lives_on(
    start_agent, start_node, start_worker, transport
):
    agent = start_agent(grace="1s")
    daemon = start_node(agent.bank_spec(transport=transport))
    parent = start_worker(daemon)
    child = parent.run("""
        held = store(1, MIB) + store(4, 4 * MIB, non_blocking=True)
        in_child(signal.pause)
    """)
    try:
        daemon.stop(signal.SIGKILL)  # or it would tell the agent
        assert leased(agent) > 0
        parent.kill()
        until(lambda: leased(agent) == 0)
    finally:
        os.kill(child, signal.SIGKILL)


@pytest.mark.parametrize("trouble", [0, signal.SIGSTOP, signal.SIGKILL])
def test_exit_with_transfers_under_way_is_prompt_and_quiet(agent, start_node, transport, trouble):
    daemon = start_node(agent.bank_spec(transport=transport))
    program = f"""
import os, torch, mtier
mtier.reserve("60MiB")
first = mtier.offload(torch.ones(1 << 21))
os.kill({agent.pid}, {int(trouble)})
held = [mtier.offload(torch.ones(1 << 20), non_blocking=True) for _ in range(10)]
for remote in held:
    remote.prefetch(non_blocking=True)
"""
    ran = run_python(program, MTIER_SOCKET=daemon.socket, MTIER_TIMEOUT="3600")
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, b"", b"")
    if not trouble:
        until(lambda: leased(agent) == 0)
