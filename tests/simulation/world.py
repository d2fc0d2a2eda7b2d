"""A daemon that can be killed at any step, with the disk and the Milvus that outlive it.

@simulated
async def test_something(world):        # "a" and "b" exist, and the daemon is running
    receipt = await world.upsert("a", row(1, x=2))
    await world.drained()
    assert world.rows("a") == [row(1, x=2)]
"""

import asyncio
import inspect
import random
import struct
from functools import cache, wraps

import msgpack
from pymilvus import CollectionSchema, DataType, FieldSchema
from structlog.testing import capture_logs

from milvus_queue.core import settings
from milvus_queue.core.ops import Op, Request
from milvus_queue.core.wire import Repack
from milvus_queue.milvus.reads import Read
from milvus_queue.queue.parts import Parts
from milvus_queue.queue.queue import Queue
from milvus_queue.store.ledger import Ledger
from tests.simulation.clock import simulate
from tests.simulation.disk import Disk, DiskJournal
from tests.simulation.milvus import Connection, Milvus
from tests.support.model import Model

EPOCH = 1_800_000_000
MAX_TEXT = 32


@cache
def schema(auto_id=False, dim=2):
    fields = [
        FieldSchema("id", DataType.INT64, is_primary=True, auto_id=auto_id),
        FieldSchema("vector", DataType.FLOAT_VECTOR, dim=dim),
        FieldSchema("x", DataType.INT64),
        FieldSchema("text", DataType.VARCHAR, max_length=MAX_TEXT),
        FieldSchema("list", DataType.ARRAY, element_type=DataType.INT64, max_capacity=4096),
    ]
    return CollectionSchema(fields, enable_dynamic_field=True)


def row(key, **fields):
    """With no key, a row for an auto-id collection."""
    whole = {"vector": [1.0, 2.0], "x": 0, "text": "", "list": []} | fields
    return whole if key is None else {"id": key} | whole


class Crashed(Exception):
    """The daemon died before it answered."""


class Life:
    """One run of the daemon. Once it is over, nothing of it reaches the disk or Milvus."""

    def __init__(self, world):
        self._world, self.over, self.tasks = world, False, []
        calls, end = len(world.milvus.calls), world.disk.end
        ledger = Ledger(DiskJournal(world.disk, world.wall_clock, self.step))
        effects = []
        ledger.effects.append(lambda: effects.append("ran"))
        ledger.replay()
        ledger.effects.pop()
        parts = Parts(
            ledger,
            Connection(world.milvus, self.step),
            settings.Live(world.settings),
            chance=random.Random(world.rng.random()).random,
            threads=False,
        )
        assert (effects, len(world.milvus.calls), world.disk.end) == ([], calls, end)
        self.queue = Queue(parts, self._store)
        if world.disk.catalog:
            parts.catalog.load(world.disk.catalog, parts.state.target)
        self.spawn(self._run())

    async def _run(self):
        try:
            await self.queue.run()
        except Exception as error:
            self._world.failure = error
            self.end()

    def spawn(self, coroutine):
        self.tasks.append(task := asyncio.create_task(coroutine))
        return task

    def step(self):
        if not self.over and self._world.dies_here():
            self.end()
        if self.over:
            raise asyncio.CancelledError

    def end(self):
        self.over = True
        self._world.milvus.caller_left(self._world.settings.drain.timeout)
        for task in self.tasks:
            task.cancel()

    async def _store(self, catalog):
        self.step()
        self._world.disk.catalog = catalog


class World:
    def __init__(self, seed=0, **drain):
        self.rng = random.Random(seed)
        self.settings = settings.Settings(drain=settings.Drain(**drain))
        self.now = asyncio.get_running_loop().time
        self.skip = asyncio.get_running_loop().skip  # seconds pass, with nothing run in them
        self.clock_error_s = 0.0
        self.model = Model(lambda: EPOCH + self.now(), stale_reads=True)
        self.milvus, self.disk = Milvus(self.model), Disk()
        self.dies_here = lambda: False
        self.life = None
        self.failure = None  # what ended the daemon, if nobody killed it
        self.logs = []
        self._packed = {}

    def wall_clock(self):
        return EPOCH + self.now() + self.clock_error_s

    def create(self, name, *, alias=None, partitions=(), **options):
        made = self.model.create(
            name, schema(**options), partitions=partitions, consistency_level="Session"
        )
        if alias:
            self.model.databases["default"].aliases[alias] = made

    def rows(self, name, partition=None):
        return self.model.rows(name, partition)

    # The daemon

    def restart(self):
        """Kill the daemon if it is running, and start it."""
        self.require_no_failure()
        if self.life:
            self.life.end()
        self.life = Life(self)

    def require_no_failure(self):
        if self.failure:
            raise self.failure

    def die_when(self, condition):
        """Kill the daemon at the first step at which `condition` holds."""
        life = self.life
        self.dies_here = lambda: self.life is life and condition()

    @property
    def queue(self):
        return self.life.queue

    @property
    def state(self):
        return self.queue.parts.state

    async def ask(self, call):
        """Run `call(queue)` in the daemon, starting that first if it has died."""
        if self.life.over:
            self.restart()
        task = self.life.spawn(call(self.queue))
        await asyncio.wait([task])
        self.require_no_failure()
        if task.cancelled():
            raise Crashed
        return task.result()

    async def until(self, condition, within_s=300, every_s=0.05):
        deadline = self.now() + within_s
        while not condition():
            self.require_no_failure()
            assert self.now() < deadline, f"still waiting after {within_s} s"
            await asyncio.sleep(every_s)

    async def drained(self, within_s=300):
        await self.until(lambda: not self.state.pending, within_s)

    # Callers

    async def write(self, name, op, items, **options):
        while True:
            packed = () if op in (Op.DELETE, Op.FILTER_DELETE) else self._packed.get(name, ())
            payload = msgpack.packb([_pack(item, packed) for item in items])
            request = Request("default", name, op, packed=packed, **options)
            try:
                return await self.ask(lambda q, r=request, p=payload: q.intake.accept_packed(r, p))
            except Repack as repack:
                self._packed[name] = tuple(repack.fields)

    async def upsert(self, name, *rows, **options):
        return await self.write(name, Op.UPSERT, rows, **options)

    async def update(self, name, *rows, **options):
        return await self.write(name, Op.UPDATE, rows, **options)

    async def delete(self, name, *keys, **options):
        return await self.write(name, Op.DELETE, keys, **options)

    async def delete_where(self, name, filter, **options):
        return await self.write(name, Op.FILTER_DELETE, [filter], **options)

    async def query(self, name, filter, timeout_s=10):
        read = Read(filter, output_fields=["*"])
        return await self.ask(lambda queue: queue.reads.read("query", name, read, timeout_s))

    def fate(self, receipt):
        return self.state.fate(receipt.lane, receipt.seq)[0]


def _pack(item, vectors):
    raw = {v: struct.pack(f"<{len(item[v])}f", *item[v]) for v in vectors if v in item}
    return item | raw if raw else item


def simulated(test):
    """Make an async test into a plain one, whose first argument is a running `World`."""

    async def run(arguments):
        world = World()
        world.create("a")
        world.create("b")
        with capture_logs() as world.logs:
            world.restart()
            await asyncio.sleep(0.1)
            await test(world, **arguments)
            world.life.end()
        assert not world.milvus.overlaps, "two writes to one collection were in flight"

    @wraps(test)
    def plain(**arguments):
        simulate(run(arguments))

    plain.__signature__ = inspect.Signature([*inspect.signature(test).parameters.values()][1:])
    del plain.__wrapped__
    return plain
