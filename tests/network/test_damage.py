"""Bytes are flipped or go missing between a client and its agent."""

import pytest

import mtier
from tests.harness import KIB, MIB
from tests.network.support import Damage, drop, flip

MESSAGES = range(1, KIB)
PAGES = range(KIB, MIB)


@pytest.fixture(params=[True, False], ids=["encrypted", "in clear"])
def encrypt(request):
    return request.param


@pytest.fixture
def agent(start_agent):
    """With the least grace period, a missing byte is waited for least."""
    return start_agent(grace="1s")


@pytest.fixture
def worker(agent, relay, start_node, start_worker):
    worker = start_worker(start_node(agent.bank_spec(address=relay.address, transport="tcp")))
    worker.run("held = store(2, 16 * KIB)")
    return worker


@pytest.mark.parametrize("sizes", [MESSAGES, PAGES], ids=["message", "pages"])
@pytest.mark.parametrize("way", ["out", "back"])
@pytest.mark.parametrize("harm", [flip, drop])
def test_damage_that_happens_once_is_made_good(relay, worker, harm, way, sizes):
    relay.tamper = damage = Damage(harm, ways=[way], sizes=sizes, times=1)
    assert worker.run("whole(store(1, 16 * KIB, 5), 5) and whole(held)")
    assert damage.done == 1


@pytest.mark.parametrize("harm", [flip, drop])
def test_lasting_damage_is_data_loss_and_other_tensors_are_fine(relay, worker, harm):
    sound, relay.tamper = relay.tamper, Damage(harm, ways=["out", "back"], sizes=PAGES)
    worker.run("""
        coming = held[0].prefetch(non_blocking=True)
        going = mtier.offload(pattern(16 * KIB, 5), non_blocking=True)
    """)
    for transfer in ("coming", "going"):
        with pytest.raises(mtier.MTierDataLossError):
            worker.run(f"{transfer}.wait()")
    relay.tamper = sound
    assert worker.run("whole([going], 5)")
    assert worker.run("whole(held) and whole(store(2, MIB, 9), 9)")
