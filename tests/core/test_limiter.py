import random

import pytest

from milvus_queue.core.errors import Overloaded
from milvus_queue.core.limiter import Bounds, Limiter


def limiter_of(capacity=1, max_queue=2, max_bytes=100):
    return Limiter("reads", Bounds(capacity, max_queue, max_bytes))


def test_a_call_is_shed_only_when_capacity_and_queue_are_both_full():
    limiter = limiter_of(capacity=2)
    assert [limiter.ask(1, 0).active for _ in range(4)] == [True, True, False, False]
    with pytest.raises(Overloaded, match="2 reads are running and 2 waiting"):
        limiter.ask(1, 0)
    assert (limiter.admitted, limiter.shed) == (2, 1)


def test_a_small_call_does_not_overtake_a_large_one_that_waits():
    limiter = limiter_of(capacity=9)
    first, large, small = limiter.ask(60, 0), limiter.ask(60, 0), limiter.ask(1, 0)
    assert (large.active, small.active) == (False, False)
    limiter.release(first, 0)
    assert (large.active, small.active) == (True, True)


def test_waiting_calls_are_bounded_in_bytes():
    limiter = limiter_of(max_queue=9)
    limiter.ask(1, 0), limiter.ask(60, 0)
    with pytest.raises(Overloaded):
        limiter.ask(60, 0)


def test_a_call_larger_than_the_byte_limit_runs_alone():
    limiter = limiter_of(capacity=9)
    assert limiter.ask(500, 0).active
    assert not limiter.ask(1, 0).active


def test_releasing_twice_frees_one_place():
    limiter = limiter_of()
    first, second, third = (limiter.ask(1, 0) for _ in range(3))
    limiter.release(first, 0)
    limiter.release(first, 0)
    assert (second.active, third.active, limiter.active) == (True, False, 1)


def test_wait_times_count_only_calls_that_waited_and_ran():
    limiter = limiter_of()
    first, gone, served = limiter.ask(1, 0), limiter.ask(1, 1), limiter.ask(1, 2)
    limiter.release(gone, 3)
    limiter.release(first, 7)
    assert served.active
    assert (limiter.waits, limiter.wait_s, limiter.longest_wait_s) == (1, 5, 5)


def test_turning_it_off_wakes_every_waiter_and_sheds_nothing():
    limiter, woken = limiter_of(), []
    limiter.ask(1, 0)
    for place in range(2):
        limiter.ask(1, 0).on_active = lambda place=place: woken.append(place)
    limiter.rebound(limiter.bounds._replace(disabled=True), 0)
    assert woken == [0, 1]
    assert all(limiter.ask(1000, 0).active for _ in range(50))


@pytest.mark.parametrize("seed", range(5))
def test_any_mix_of_asks_and_releases_keeps_the_bounds_and_the_order(seed):
    chance, limiter, grants = random.Random(seed), limiter_of(4, 6), []
    for now in range(2000):
        if grants and chance.random() < 0.45:
            limiter.release(grants.pop(chance.randrange(len(grants))), now)
        else:
            try:
                grants.append(limiter.ask(chance.randrange(50), now))
            except Overloaded:
                assert grants
        running = [grant for grant in grants if grant.active]
        assert grants == running + list(limiter.waiting)
        assert limiter.active == len(running) <= 4
        assert limiter.active_bytes == sum(grant.size for grant in running) <= 100
        assert len(limiter.waiting) <= 6
        assert running or not grants
