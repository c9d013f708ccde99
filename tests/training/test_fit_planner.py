"""The planner alone, on made-up steps."""

import random

import pytest

from mtier.training.fitting import _planner
from mtier.training.fitting._history import Measured
from mtier.training.fitting._planner import State
from mtier.training.fitting._profile import Event, Link, OperationProfile, Profile, ValueProfile

SIZE = 1000
FAST, SLOW = (Link(seconds / SIZE, seconds / SIZE) for seconds in (0.1, 50))


def chain(costs, sizes=None):
    """Each layer makes a value from the one before, and saves it. A cost of None cannot be redone.

    Each event takes a second.
    """
    count, sizes = len(costs), sizes or [SIZE] * len(costs)
    events = [Event("call", growth=sizes[0], seconds=1)]
    events += [Event(n, sizes[n], saves=n, other=sizes[n], seconds=1) for n in range(count)]
    for event, size in zip(events[1:], sizes[1:]):
        event.growth = size
    events += [Event(~n, sizes[n], uses=n, growth=sizes[n], seconds=1) for n in range(count)][::-1]
    values, operations = [], {}
    for n, cost in enumerate(costs):
        values.append(value := ValueProfile(sizes[n], n + 2, held=True, end=2 * count - n + 1))
        if n and cost is not None:
            value.operation, value.seconds, value.growth = n, cost, sizes[n]
            operations[n] = OperationProfile([n - 1], {0: n})
    return Profile([*events, Event("backward")], values, operations)


def plan(profile, budget, link, state=None):
    return _planner.plan(profile, state or State(), budget, lambda: link)


def test_what_fits_stays_and_the_link_is_not_even_measured():
    profile, state = chain([1] * 8), State((500, 500, 1000), 100)
    peak = _planner.plain_peak(profile, state)
    assert peak == 9 * SIZE + 2000
    assert not _planner.plan(profile, state, peak, link=None).moves(2000)


def test_only_as_much_leaves_as_must_and_a_fast_link_hides_it():
    found = plan(chain([1] * 16), 13 * SIZE, FAST)
    assert (found.sent, found.schedule.dropped, found.seconds) == ({0, 1, 2, 3}, set(), 0)


def test_over_a_slow_link_the_cheapest_operations_are_redone():
    found = plan(chain([None, 5, 0.01, 5, 0.01, 5, 0.01, 5, 5, 5]), 8 * SIZE, SLOW)
    assert (found.sent, found.schedule.dropped) == (set(), {2, 4, 6})
    assert found.seconds == pytest.approx(0.03)


def test_a_plan_that_lacks_one_byte_is_replaced_at_once():
    known, budget = Measured(None, chain([None] * 8), is_doubted=False), 5 * SIZE
    assert len(known.plan(State(), budget, lambda: SLOW).sent) == 4
    known.note_shortfall(1, budget)
    assert len(known.plan(State(), budget - known.shortfall, lambda: SLOW).sent) == 5


def test_what_cannot_be_redone_is_sent():
    found = plan(chain([None] * 8), 5 * SIZE, SLOW)
    assert (found.sent, found.schedule.dropped) == ({0, 1, 2, 3}, set())


def test_state_moves_only_when_activations_are_not_enough():
    profile, state = chain([1] * 8), State((4000, 4000, 8000), 500)
    assert plan(profile, 20 * SIZE, FAST, state).state_limit == 16_000
    assert 500 <= plan(profile, 10 * SIZE, FAST, state).state_limit <= 8000


@pytest.mark.parametrize("seed", range(40))
def test_every_budget_from_the_least_has_a_plan_within_it(seed):
    chance = random.Random(seed)
    count = chance.randrange(2, 24)
    costs = [chance.choice([None, 0.01, 1, 20]) for _ in range(count)]
    profile = chain(costs, [chance.randrange(1, 4 * SIZE) for _ in costs])
    state = State([chance.randrange(8 * SIZE) for _ in range(3)], chance.randrange(SIZE))
    least, peak = _planner.least_budget(profile, state), _planner.plain_peak(profile, state)
    link = chance.choice([FAST, SLOW])
    assert plan(profile, least - 1, link, state) is None
    for budget in (least, chance.randint(least, peak), peak):
        found = plan(profile, budget, link, state)
        assert found.schedule.spare >= 0
        assert not found.sent & found.schedule.dropped
        assert all(costs[number] is not None for number in found.schedule.dropped)
    assert found.seconds == 0
