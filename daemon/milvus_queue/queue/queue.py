"""The whole queue, with no listeners: what the socket, the port and the simulation drive."""

import asyncio
from bisect import bisect_right
from collections.abc import Awaitable, Callable
from contextlib import suppress

import structlog

from milvus_queue.core import records
from milvus_queue.core.answers import WriteState
from milvus_queue.core.errors import QueueError
from milvus_queue.queue.advice import Advice
from milvus_queue.queue.checking import Checker
from milvus_queue.queue.dead import DeadLetters
from milvus_queue.queue.drain.scheduler import Drain
from milvus_queue.queue.intake import Intake
from milvus_queue.queue.keeper import Keeper
from milvus_queue.queue.parts import Parts
from milvus_queue.queue.reads.waiting import Reads

log = structlog.get_logger()

FINISH_S = 3.0


class Queue:
    def __init__(
        self,
        parts: Parts,
        store_catalog: Callable[[bytes], Awaitable[None]],
        *,
        has_token: bool = False,
    ) -> None:
        self.parts = parts
        self.keeper = Keeper(parts, store_catalog)
        self.drain = Drain(parts)
        self.advice = Advice(parts, self.drain)
        self.intake = Intake(parts, Checker(parts, self.keeper, has_token=has_token), self.advice)
        self.reads = Reads(parts, self.drain, self.keeper, self.advice)
        self.dead = DeadLetters(parts, self.keeper)

    async def run(self, milvus_started: Callable[[], Awaitable[None]] | None = None) -> None:
        """Runs until cancelled. If any of its parts fails, so does it."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.parts.committer.run())
            tasks.create_task(self.drain.run())
            tasks.create_task(self.keeper.run())
            if milvus_started:
                await milvus_started()
            tasks.create_task(self.parts.link.watch())

    async def finish(self) -> None:
        """Let passes end, briefly: one that is cut off makes the next start wait for its call."""
        self.drain.stopping = True
        await self.parts.changed.until(lambda: not self.drain.active, FINISH_S)
        with suppress(QueueError):
            await self.intake.tally()
            await self.parts.committer.settle()

    async def wait(self, lane: str, seq: int, timeout_s: float) -> tuple[WriteState, str | None]:
        state = self.parts.state
        if state.fate(lane, seq)[0] == "pending":
            self.drain.hurry([lane])
            await self.parts.changed.until(lambda: state.fate(lane, seq)[0] != "pending", timeout_s)
        return state.fate(lane, seq)

    async def flush(self, timeout_s: float) -> list[str]:
        """Wait for every write acknowledged so far. Returns the lanes that are still behind."""
        lanes, seq = list(self.parts.state.lanes), self.parts.ledger.last
        self.drain.hurry(lanes)
        await self.parts.changed.until(lambda: not self.drain.behind(lanes, seq), timeout_s)
        return self.drain.behind(lanes, seq)

    async def pause(self, lane: str | None, paused: bool) -> None:
        """After a pause has returned, nothing of it is in flight."""
        parts = self.parts
        real = lane and parts.catalog.real(lane)
        # An alias may have been paused under its own name, before it was known to be one.
        aliases = parts.state.pause_exceptions.intersection(parts.names_of(lane) if lane else ())
        await parts.committer.submit(
            [(records.pause(name, paused), b"") for name in (real, *sorted(aliases - {real}))]
        )
        log.info("delivery paused" if paused else "delivery resumed", collection=real or "all")
        self.drain.retry_now()
        for name in [real] if real else list(parts.sending.users):
            if paused:
                async with parts.sending.take(name):
                    pass

    async def clear(self, lane: str | None) -> dict[str, int]:
        """Give up what is pending now. Returns the rows cleared in each lane."""
        parts, last = self.parts, self.parts.ledger.last
        cleared = {}
        for name in parts.lanes_of(lane) if lane else list(parts.state.lanes):
            async with parts.turn(name):
                if self.drain.behind([name], last):
                    pending = parts.state.lanes[name]
                    count = bisect_right(pending.seqs, last)
                    seqs, cleared[name] = pending.seqs[:count], sum(pending.sizes[:count])
                    await parts.committer.record(records.clear(name, last))
                    parts.ledger.release(seqs)
                    log.warning("pending writes cleared", collection=name, rows=cleared[name])
        return cleared
