"""What keeping the catalog fresh costs Milvus."""

import asyncio
from itertools import pairwise

import pytest

from milvus_queue.core.errors import InvalidWrite
from tests.simulation.milvus import Trouble
from tests.simulation.world import row, simulated


@simulated
async def test_a_fresh_look_at_a_known_collection_leaves_its_indexes_alone(world):
    await world.upsert("a", row(1))
    await world.drained()
    before = len(world.milvus.calls)
    with pytest.raises(InvalidWrite):
        await world.upsert("a", row("not a number"))
    methods = [call.method for call in world.milvus.calls[before:]]
    assert "DescribeCollection" in methods and "DescribeIndex" not in methods


@pytest.mark.parametrize(("each_s", "rest_s"), [(0, 30), (0.5, 100), (10, 600)])
@simulated
async def test_a_server_that_is_slow_to_describe_is_asked_less_often(world, each_s, rest_s):
    world.milvus.trouble = lambda call: Trouble(each_s) if call.method == "DescribeIndex" else None
    await asyncio.sleep(2.5 * rest_s)
    _, *sweeps = [call.at for call in world.milvus.calls if call.method == "ShowCollections"]
    gaps = [later - earlier for earlier, later in pairwise(sweeps)]
    assert gaps and all(gap == pytest.approx(rest_s, rel=0.1) for gap in gaps)
