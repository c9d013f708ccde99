"""A daemon, a client or the agent is stopped, killed or restarted."""

import signal

import pytest

import mtier
from tests.agent.support import RAM
from tests.dpu.support import stopped
from tests.end_to_end.support import leased
from tests.harness import KIB, MIB, until
from tests.network.support import Damage, flip, holders, holding, state


def test_killing_the_daemon_loses_nothing_held_at_the_agent(
    agent, start_node, start_worker, transport
):
    daemon = start_node(agent.bank_spec(transport=transport))
    worker = start_worker(daemon, MTIER_TIMEOUT="3")
    worker.run("held = store(4, MIB, non_blocking=True)")
    daemon.stop(signal.SIGKILL)
    assert worker.run("whole(held) and whole(store(2, MIB, 9), 9)")
    with pytest.raises(mtier.MTierServiceUnavailableError):
        worker.run("len(store(1, 20 * MIB))")
    daemon.start()
    until(lambda: state(daemon) == "ready")
    assert worker.run("later = store(1, 20 * MIB, 7); whole(later, 7) and whole(held)")
    worker.run("del held, later; mtier.memory.clear_cache()")
    until(lambda: leased(agent) == 0)


def test_links_from_earlier_runs_of_the_daemon_do_not_pile_up(agent, start_node, start_worker):
    daemon = start_node(agent.bank_spec())
    worker = start_worker(daemon)
    use = "assert whole(store(1, KIB)); mtier.memory.clear_cache()"
    worker.run(use)
    for _ in range(3):
        daemon.stop(signal.SIGKILL)
        daemon.start()
        until(lambda: state(daemon) == "ready")
        worker.run(use)
    until(lambda: holders(agent, worker) == 1, "the old links to end")


def test_release_that_is_lost_on_the_way_is_sent_again(agent, relay, start_node, start_worker):
    daemon = start_node(agent.bank_spec(address=relay.address))
    worker = start_worker(daemon)
    worker.run("held = store(1, 16 * MIB); gone = store(1, 16 * MIB)")
    daemon.stop(signal.SIGKILL)
    relay.tamper = damage = Damage(flip, ways=["out"], sizes=range(KIB), times=1)
    worker.run("del gone; mtier.memory.clear_cache()")
    until(lambda: leased(agent) == 16 * MIB, "the release")
    assert damage.done == 1
    assert worker.run("whole(held)")


@pytest.mark.parametrize("daemon_lives", [True, False])
def test_killed_clients_space_is_freed(
    start_agent, start_node, start_worker, transport, daemon_lives
):
    agent = start_agent(grace="600s" if daemon_lives else "1s")
    daemon = start_node(agent.bank_spec(transport=transport))
    worker = start_worker(daemon)
    worker.run("""
        held = store(1, 48 * MIB)
        coming = [held[0].prefetch(reuse=True, non_blocking=True) for _ in range(4)]
    """)
    assert leased(agent) >= 48 * MIB
    if not daemon_lives:
        daemon.stop(signal.SIGKILL)
    worker.kill()
    until(lambda: leased(agent) == 0)


def test_stopped_client_keeps_its_data_past_the_grace_period(
    start_agent, start_node, start_worker, transport
):
    agent = start_agent(grace="1s")
    daemon = start_node(agent.bank_spec(transport=transport))
    worker, witness = start_worker(daemon), start_worker(daemon)
    witness.run("held = store(1, MIB)")
    worker.run("held = store(1, MIB); going = store(4, 4 * MIB, 5, non_blocking=True)")
    daemon.stop(signal.SIGKILL)
    with stopped(worker):
        # With no daemon, only the end of a grace period frees a dead client's space.
        witness.kill()
        until(lambda: holding(agent, witness) == 0)
    assert worker.run("whole(held) and whole(going, 5)")


def test_restarted_agent_has_lost_its_ram_and_kept_its_disk_shares(
    start_agent, start_node, start_worker, disk, transport
):
    agent = start_agent(RAM, disk)
    banks = [agent.bank_spec(b, remote_bank=b, transport=transport) for b in ("ram", "ssd")]
    worker = start_worker(start_node(*banks))
    worker.run("""
        held = store(2, MIB)
        mtier.publish("kept", {"data": pattern(MIB, 3)}, bank_id="ssd")
    """)
    agent.stop(signal.SIGKILL)
    agent.start()
    with pytest.raises(mtier.MTierDataLossError, match="restarted"):
        worker.run("whole(held)")
    assert worker.run("whole(store(2, MIB, 9), 9)")
    assert worker.run('torch.equal(mtier.attach("kept")["data"], pattern(MIB, 3))')
    with pytest.raises(mtier.MTierDataLossError, match="restarted"):
        worker.run("held[1].prefetch()")
    worker.run("held.clear(); mtier.memory.clear_cache()")
    until(lambda: worker.run("mtier.memory.cache_memory() + mtier.memory.active_memory()") == 0)


def test_agent_that_is_down_at_the_start_is_picked_up(agent, start_daemon, start_worker):
    agent.stop()
    daemon = start_daemon(agent.bank_spec())
    worker = start_worker(daemon)
    assert worker.run("mtier.banks()[0].state") == "offline"
    with pytest.raises(mtier.MTierServiceUnavailableError, match=agent.address):
        worker.run("len(store(1, MIB))")
    agent.start()
    until(lambda: state(daemon) == "ready")
    assert worker.run("whole(store(2, MIB))")
