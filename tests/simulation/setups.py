"""Short ways to arrange what tests of the drain need."""

from contextlib import asynccontextmanager

from tests.simulation.milvus import refusal
from tests.support.model import Code

BAD = "bad!"


def on_writes(world, trouble, *, times=None, collection=None):
    """From now on, writes run into `trouble`, and nothing else does."""
    hits = []

    def decide(call):
        if call.is_write and collection in (None, call.request.collection_name):
            hits.append(call)
            return trouble if times is None or len(hits) <= times else None
        return None

    world.milvus.trouble = decide


def refuse_bad_rows(world, code=Code.INVALID):
    """From now on, Milvus refuses any write that holds `BAD`."""
    world.milvus.trouble = lambda call: refusal(code) if BAD.encode() in call.payload else None


def heal(world):
    world.milvus.trouble = lambda call: None


@asynccontextmanager
async def one_run(world):
    """The writes made in here are all pending when the drain first looks."""
    await world.ask(lambda queue: queue.commands.pause(None, True))
    yield
    await world.ask(lambda queue: queue.commands.pause(None, False))


async def outage(world):
    world.milvus.kill()
    await world.until(lambda: world.queue.link.circuit.state == "open")


def sent(world):
    return [(call.method, world.milvus.keys(call)) for call in world.milvus.writes]


def reasons(world):
    return [letter["reason"] for letter in world.queue.dead.page(0)]


def keys_in(world, name):
    return [found["id"] for found in world.rows(name)]
