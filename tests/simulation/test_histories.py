"""Random histories. `SEEDS=7` repeats one of each kind, and `SEEDS=0-999` runs a range."""

import gc
import os
from functools import partial

import pytest
from structlog.testing import capture_logs

from milvus_queue.rights import saved
from tests.simulation.adversary import Adversary
from tests.simulation.clock import simulate
from tests.simulation.history import History
from tests.simulation.hosts import Hosts

QUICK, SOAK = 150, 100_000
RARE = [4415, 7958, 9110, 9880, 15586, 17206, 20070, 25087, 27585, 48415, 51129, 56754]
RARE += [70645, 72420, 87629, 88613, 93125]
STEP = {History: 1, Adversary: 1, Hosts: 5}  # between seeds: two hosts take much longer


@pytest.fixture(params=[History, Adversary, Hosts], ids=["alone", "adversary", "hosts"])
def play(request, monkeypatch):
    monkeypatch.setattr(saved, "_SCRYPT_COST", {"n": 2, "r": 1, "p": 1})

    async def run(seed):
        history = request.param(seed)
        try:
            await history.run()
        except Exception as error:
            print(history.report())
            error.add_note(f"To repeat this: SEEDS={seed} pytest {__file__} -k chosen")
            raise
        return history

    def play(seed):
        with capture_logs() as logs:
            history = simulate(run(seed))
        faults = [entry for entry in logs if entry.get("exc_info")]
        assert not faults, f"seed {seed}: {faults}"
        return history

    play.step = STEP[request.param]
    return play


@pytest.mark.parametrize("first", range(0, QUICK, 150))
def test_milvus_ends_as_if_each_write_were_applied_once_in_order(play, first):
    for seed in range(first, first + 150, play.step):
        play(seed)


@pytest.mark.parametrize("seed", RARE)
def test_rare_histories_that_the_soak_found(play, seed):
    play(seed)


def test_a_seed_repeats_its_history_exactly(play):
    for seed in range(0, 20, play.step):
        assert play(seed).report() == play(seed).report()


@pytest.mark.skipif("SEEDS" not in os.environ, reason="SEEDS names no history")
def test_chosen_histories(play):
    first, _, last = os.environ["SEEDS"].partition("-")
    for seed in range(int(first), int(last or first) + 1):
        play(seed)


@pytest.mark.soak
@pytest.mark.parametrize("first", range(0, SOAK, 5000))
def test_a_hundred_thousand_histories(play, first, request):
    request.addfinalizer(partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(50_000)  # at its usual rate, the collector takes a tenth of the time
    for seed in range(first, first + 5000, play.step):
        play(seed)
