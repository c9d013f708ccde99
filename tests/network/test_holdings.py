"""What a client holds at an agent, and how it gives that back."""

import contextlib

import pytest

from tests.dpu.support import stopped
from tests.end_to_end.support import descriptors, leased, listing, threads
from tests.harness import MIB, until
from tests.network.support import holding

NEAR = "name=near,kind=host,size=32MiB,reserve=0"


@pytest.mark.parametrize("its_daemon", [contextlib.nullcontext, stopped], ids=["runs", "stopped"])
def test_idle_clients_cache_goes_to_another_node(agent, start_node, start_worker, its_daemon):
    one, two = start_node(agent.bank_spec()), start_node(agent.bank_spec())
    idle, busy = start_worker(one, MTIER_TIMEOUT="3600"), start_worker(two)
    idle.run("held = store(1, MIB); store(1, 40 * MIB).clear()")
    assert holding(agent, idle) > 40 * MIB
    with its_daemon(one):
        assert busy.run("whole(store(1, 40 * MIB, 5), 5)")
        assert idle.run("whole(held)")


def test_agent_lists_a_clients_active_bytes_there_and_no_others(agent, start_node, start_worker):
    worker = start_worker(start_node(agent.bank_spec(), NEAR))
    worker.run("far = store(3, MIB, bank_id='dpu'); near = store(5, MIB, bank_id='near')")
    until(lambda: holding(agent, worker, "active_bytes") == 3 * MIB)
    worker.run("far.clear()")
    until(lambda: holding(agent, worker, "active_bytes") == 0)


def test_two_names_for_one_agent_do_not_end_each_others_holders(agent, start_node, start_worker):
    other_name = agent.bank_spec("other", address=f"localhost:{agent.port}")
    worker = start_worker(start_node(agent.bank_spec(), other_name))
    worker.run("store(1, MIB).clear(); mtier.memory.clear_cache(); held = store(1, MIB, bank_id=1)")
    assert len(listing(agent, "clients")) == 2
    assert worker.run("whole(held) and whole(store(1, MIB, 5), 5)")


def test_descriptors_and_threads_end_where_they_began(agent, start_node, start_worker, transport):
    daemon, elsewhere = start_node(agent.bank_spec(transport=transport)), start_node(NEAR)
    worker = start_worker(daemon)

    def counts():
        return [count(each.pid) for each in (worker, agent) for count in (descriptors, threads)]

    def use_and_leave():
        worker.run(f"mtier.connect({daemon.socket!r})")
        assert worker.run("whole(store(8, 2 * MIB, non_blocking=True))")
        worker.run(f"mtier.connect({elsewhere.socket!r})")
        until(lambda: leased(agent) == 0 and not listing(agent, "clients"))

    use_and_leave()  # some things are made once, on first use
    # The agent may keep a spare thread, or connection from the daemon. A leak would be ten.
    most = [count + spare for count, spare in zip(counts(), (0, 0, 3, 3))]
    for _ in range(10):
        use_and_leave()
    until(lambda: all(now <= limit for now, limit in zip(counts(), most)), f"at most {most}")
