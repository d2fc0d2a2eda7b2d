"""Random histories. `SEEDS=7` repeats one of them, and `SEEDS=0-999` runs a range."""

import os

import pytest
from structlog.testing import capture_logs

from tests.simulation.clock import simulate
from tests.simulation.history import History

QUICK, SOAK = 600, 100_000


async def _play(seed):
    history = History(seed)
    try:
        await history.run()
    except Exception as error:
        print(history.report())
        error.add_note(f"To repeat this: SEEDS={seed} pytest {__file__} -k chosen")
        raise
    return history


def play(seed):
    with capture_logs() as logs:
        history = simulate(_play(seed))
    faults = [entry for entry in logs if "a fault in the daemon" in entry["event"]]
    assert not faults, f"seed {seed}: {faults}"
    return history


@pytest.mark.parametrize("first", range(0, QUICK, 150))
def test_milvus_ends_as_if_each_write_were_applied_once_in_order(first):
    for seed in range(first, first + 150):
        play(seed)


def test_a_seed_repeats_its_history_exactly():
    for seed in range(20):
        assert play(seed).report() == play(seed).report()


@pytest.mark.skipif("SEEDS" not in os.environ, reason="SEEDS names no history")
def test_chosen_histories():
    first, _, last = os.environ["SEEDS"].partition("-")
    for seed in range(int(first), int(last or first) + 1):
        play(seed)


@pytest.mark.soak
@pytest.mark.parametrize("first", range(0, SOAK, 5000))
def test_a_hundred_thousand_histories(first):
    for seed in range(first, first + 5000):
        play(seed)
