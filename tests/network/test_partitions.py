"""A node's packets are dropped, and neither side is told."""

import pytest

import mtier
from tests.harness import KIB, until
from tests.network.support import holding, state


def test_short_cut_in_the_middle_of_transfers_loses_nothing(start_cluster):
    _, node, _ = start_cluster(grace="10s")
    node.worker.run("""
        held = store(1, 24 * MIB, bank_id="ram")
        mtier.reserve(24 * MIB, "ssd")
    """)
    with node.host.crawling():
        with node.host.then_await_traffic(512 * KIB):
            node.worker.run("""
                coming = held[0].prefetch(reuse=True, non_blocking=True)
                going = store(1, 24 * MIB, 7, bank_id="ssd", non_blocking=True)
            """)
        node.host.cut()
    until(node.host.is_dialling, "the connections to be given up")
    assert node.worker.run("not coming.is_ready() and not going[0].is_ready()")
    node.host.heal()
    assert node.worker.run("torch.equal(coming.wait(), pattern(24 * MIB, 0))")
    assert node.worker.run("going[0].wait(); whole(going, 7) and whole(held)")


def test_long_cut_ends_in_typed_errors_and_frees_the_space(start_cluster):
    agent, node, other = start_cluster(grace="1s")
    node.worker.run("held = store(1, 40 * MIB)")
    other.worker.run("held = store(2, MIB, 5)")
    with node.host.crawling():
        with node.host.then_await_traffic(256 * KIB):
            node.worker.send("whole(held)")
        node.host.cut()
    assert other.worker.run("whole(held, 5)")
    with pytest.raises(mtier.MTierServiceUnavailableError, match="out of reach"):
        node.worker.receive()
    with pytest.raises(mtier.MTierServiceUnavailableError):
        node.worker.run("len(store(1, 8 * MIB, bank_id='ssd'))")
    until(lambda: holding(agent, node.worker) == 0, "the agent to free the space")
    assert other.worker.run("whole(held, 5) and whole(store(1, 40 * MIB, 9), 9)")

    node.host.heal()
    until(lambda: state(node.daemon) == "ready", "the daemon to find the agent")
    assert node.worker.run("whole(store(2, MIB, 3), 3)")
    with pytest.raises(mtier.MTierDataLossError, match="grace period"):
        node.worker.run("whole(held)")


def test_copies_that_land_after_their_time_out_change_no_other_tensor(start_cluster):
    _, node, _ = start_cluster()
    node.worker.run("mtier.reserve(32 * MIB); held = store(2, MIB)")
    node.host.cut()
    node.worker.run("""
        late = [held.pop().prefetch(non_blocking=True), *store(1, MIB, 70, non_blocking=True)]
    """)
    for _ in range(2):
        with pytest.raises(mtier.MTierTimeoutError):
            node.worker.run("late.pop().wait(timeout=0.05)")
    node.worker.run("""
        import gc
        gc.collect()
        near = [pattern(MIB, 20 + i) for i in range(8)]
        far = store(8, MIB, 40, non_blocking=True)
    """)
    node.host.heal()
    assert node.worker.run("""
        for remote in far:
            remote.wait()
        until(lambda: not mtier._library.native.transfers_under_way(), "the copies to land")
        kept = all(torch.equal(tensor, pattern(MIB, 20 + i)) for i, tensor in enumerate(near))
        kept and whole(far, 40) and whole(held)
    """)


@pytest.mark.parametrize(
    "call",
    ["store(1, MIB)", "whole(held)", "store(1, MIB, bank_id='ssd')"],
    ids=["offload", "prefetch", "lease"],
)
def test_ctrl_c_interrupts_a_wait_for_the_agent(start_cluster, call):
    _, node, _ = start_cluster()
    node.worker.run("mtier.reserve(8 * MIB); held = store(1, MIB)")
    node.host.cut()
    assert node.worker.run(f"""
        import threading
        from tests.harness import thread_names

        def is_waiting():
            return mtier._library.native.transfers_under_way() or "mtier-call" in thread_names()

        def interrupt():
            calling.wait()
            until(is_waiting)
            os.kill(os.getpid(), signal.SIGINT)

        until(lambda: not is_waiting())
        calling = threading.Event()
        threading.Thread(target=interrupt).start()
        calling.set()
        try:
            {call}
        except KeyboardInterrupt:
            interrupted = True
        interrupted
    """)
    node.host.heal()
    assert node.worker.run("whole(held) and whole(store(2, MIB, 5), 5)")
