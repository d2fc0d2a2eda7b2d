"""The overlay and the mirror beside a server that took the same writes directly."""

import time

import pytest

from tests.reads.side_by_side import Pair

SHAPES = [
    {"metric": "COSINE", "text_keys": True, "partitions": False},
    {"metric": "L2", "text_keys": False, "partitions": True},
    {"metric": "IP", "text_keys": True, "partitions": True},
]
READS = 30


def run_story(milvus, name, rigs, seed, rounds):
    pair = Pair(milvus, name, seed, **SHAPES[seed % len(SHAPES)])
    for _ in range(4):
        pair.write_as_another_host()
    rig = rigs(milvus, [name], mirror={"refresh": "0.3s"}, drain={"timeout": "2s"})

    def write(count):
        for _ in range(count):
            pair.write(rig.queue, rig.port)

    def compare():
        assert pair.compare(rig.queue, rig.port, READS) > READS * 0.6

    for _ in range(rounds):
        # Slow replies stretch the filling or refreshing, so that writes and a kill fall inside it.
        rig.proxy.delay(0.02)
        write(8)
        time.sleep(pair.dice.random() * 0.2)
        rig.restart()
        write(8)
        rig.proxy.heal()
        rig.daemon.wait_drained()

        rig.pause()
        write(15)
        before = rig.daemon.status()["reads"]["overlay"]
        compare()
        assert rig.daemon.status()["reads"]["overlay"] > before

        rig.await_mirror(name)
        rig.outage()
        rig.pause(False)
        write(10)
        compare()
        rig.restart()
        write(5)
        compare()

        rig.recover()
        rig.daemon.wait_drained()
        pair.write_as_another_host()
        milvus.rows(name)
        rig.await_refresh(name)
        rig.outage()
        compare()
        rig.recover()
    assert rig.daemon.status()["dead"] == 0
    assert rig.daemon.logs("mirror discarded") == []


def test_local_answers_are_the_servers(milvus, name, rigs):
    run_story(milvus, name, rigs, seed={"standin": 0, "lite": 1}.get(milvus.kind, 2), rounds=1)


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(3, 12))
def test_local_answers_are_the_servers_for_many_seeds(milvus, name, rigs, seed):
    run_story(milvus, name, rigs, seed, rounds=2)
