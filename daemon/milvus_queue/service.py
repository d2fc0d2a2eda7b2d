"""The whole queue, with no listeners: what the socket, the port and the simulation drive.

This is the one place that knows every part. Each part is handed only those that it uses.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from milvus_queue.concurrency.admission import Admission, WaitingRoom
from milvus_queue.concurrency.workers import Workers
from milvus_queue.core.errors import QueueError
from milvus_queue.core.heartbeat import Heartbeat
from milvus_queue.core.settings import Live
from milvus_queue.delivery.advice import Advice
from milvus_queue.delivery.commands import Commands
from milvus_queue.delivery.conflicts.check import Conflicts
from milvus_queue.delivery.dead_letters import DeadLetters
from milvus_queue.delivery.gates import Gates
from milvus_queue.delivery.in_flight import InFlightLog
from milvus_queue.delivery.names import Names
from milvus_queue.delivery.outages import Outages
from milvus_queue.delivery.passes import Passes
from milvus_queue.delivery.scheduler import Scheduler
from milvus_queue.delivery.senders import Senders
from milvus_queue.intake.capacity import Capacity
from milvus_queue.intake.intake import Intake
from milvus_queue.intake.validation import Validator
from milvus_queue.milvus.catalog import Catalog
from milvus_queue.milvus.channel import Transport, authorization
from milvus_queue.milvus.link import Link
from milvus_queue.milvus.refresher import Refresher
from milvus_queue.proxy.access import Access
from milvus_queue.proxy.changes import Changes
from milvus_queue.proxy.forward import Forwarder
from milvus_queue.proxy.hold import Holder
from milvus_queue.proxy.relay import Relay
from milvus_queue.proxy.router import Router
from milvus_queue.proxy.through import WriteThroughs
from milvus_queue.proxy.writes import Writes
from milvus_queue.reads.client_reads import ClientReads
from milvus_queue.reads.mirror.kept import FOLDER as KEPT
from milvus_queue.reads.mirror.kept import Kept
from milvus_queue.reads.mirror.manager import Mirrors
from milvus_queue.reads.mirror.upkeep import Upstream
from milvus_queue.reads.overlay import Overlay
from milvus_queue.reads.read_your_writes import ReadYourWrites
from milvus_queue.reads.reads import Reads
from milvus_queue.reads.recent import RecentCalls
from milvus_queue.reads.recovery import Recovery
from milvus_queue.reads.snapshots import Snapshots
from milvus_queue.rights.rights import Rights
from milvus_queue.store.committer import Committer
from milvus_queue.store.ledger import Ledger
from milvus_queue.store.maintenance import Maintenance

FINISH_S = 3.0
_READ_THREADS = 4


async def _discard(_: bytes) -> None:
    pass


class Queue:
    def __init__(
        self,
        ledger: Ledger,
        transport: Transport,
        live: Live,
        store_catalog: Callable[[bytes], Awaitable[None]],
        *,
        token: str | None = None,
        store_rights: Callable[[bytes], Awaitable[None]] = _discard,
        store_outages: Callable[[bytes], Awaitable[None]] = _discard,
        chance: Callable[[], float] = random.random,
        threads: bool = True,
    ) -> None:
        self.ledger, self.live = ledger, live
        self.heartbeat = heartbeat = Heartbeat(asyncio.get_running_loop().time)
        self.committer = committer = Committer(ledger, heartbeat, threads=threads)
        self.maintenance = Maintenance(ledger, committer)
        self.link = link = Link(transport, live, chance)
        self.catalog = catalog = Catalog(link)
        self.senders = senders = Senders(ledger, catalog, link)
        names, gates = Names(ledger, catalog, senders), Gates(catalog)
        self.gates, target = gates, ledger.state.target
        self.refresher = refresher = Refresher(link, catalog, senders.run, target, store_catalog)
        self.advice = advice = Advice(ledger, link, senders, live)
        self.write_admission = Admission("writes", live.settings)
        self.read_admission = Admission("reads", live.settings)
        self.room = room = WaitingRoom()

        validator = Validator(link, refresher, has_token=bool(token))
        capacity = Capacity(ledger, advice, live)
        self.checks = checks = Workers("checks", int(threads))
        self.intake = intake = Intake(
            committer,
            senders,
            gates,
            validator,
            capacity,
            self.write_admission,
            room,
            advice,
            checks,
        )

        in_flight = InFlightLog(ledger, committer, link)
        self.dead = dead = DeadLetters(ledger, committer, link, catalog, refresher, names, gates)
        workers = Workers("reads", _READ_THREADS * threads)
        root = getattr(ledger.journal, "directory", None) or Path()  # with none, there is no mirror
        kept = Kept(root / KEPT, workers, ledger.journal.clock)
        self.mirrors = mirrors = Mirrors(
            Upstream(ledger, link, catalog, senders, workers, live, kept)
        )
        self.recent = recent = RecentCalls()
        conflicts = Conflicts(senders.shared, committer, workers, live, mirrors)
        passes = Passes(committer, senders, names, in_flight, conflicts, heartbeat, dead.retry_soon)
        self.scheduler = Scheduler(senders, passes, live, heartbeat)
        self.commands = Commands(committer, senders, names, gates)

        earlier = ReadYourWrites(link, catalog, senders, names, refresher, room, advice)
        self.snapshots = snapshots = Snapshots(ledger, link, senders, workers, live)
        self.overlay = overlay = Overlay(link, senders, snapshots, workers)
        self.reads = reads = Reads(
            link,
            catalog,
            senders,
            earlier,
            snapshots,
            overlay,
            mirrors,
            self.read_admission,
            advice,
            recent,
        )
        self.outages = outages = Outages(ledger, link, lambda: reads.from_mirror, store_outages)
        recovery = Recovery(link, catalog, advice, outages)
        self.client_reads = ClientReads(
            ledger, link, catalog, refresher, reads, self.read_admission, recovery, advice
        )

        own, hashers = authorization(token or ""), Workers("scrypt", int(threads))
        self.rights = Rights(link, catalog, own, target, store_rights, hashers)
        access = Access(link, self.rights, advice)
        relay = Relay(link, self.read_admission, recovery, advice)
        through = WriteThroughs(senders, intake, in_flight, relay, room)
        writes = Writes(
            senders,
            access,
            validator,
            intake,
            through,
            relay,
            earlier,
            self.write_admission,
            checks,
            advice,
            live,
            recent,
        )
        changes = Changes(
            committer,
            senders,
            gates,
            in_flight,
            refresher,
            earlier,
            through,
            relay,
            advice,
            mirrors,
        )
        forwarder = Forwarder(
            ledger, link, catalog, senders, refresher, earlier, reads, access, relay, recent
        )
        self.holder = Holder(link, senders, room, live, outages)
        self.calls = Router(
            ledger, access, writes, changes, forwarder, self.holder, earlier, intake.refusals
        )

    async def run(self, milvus_started: Callable[[], Awaitable[None]] | None = None) -> None:
        """Runs until cancelled. If any of its parts fails, so does it."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.committer.run())
            tasks.create_task(self.scheduler.run())
            tasks.create_task(self.refresher.run())
            tasks.create_task(self.mirrors.run())
            tasks.create_task(self.outages.run())
            if milvus_started:
                await milvus_started()
            tasks.create_task(self.link.watch())

    def reconfigure(self) -> None:
        """The live settings have changed."""
        self.read_admission.configure(self.live.settings)
        self.write_admission.configure(self.live.settings)
        self.scheduler.look_again()
        self.mirrors.reconfigure()

    async def finish(self) -> None:
        """Let passes end, briefly: one that is cut off makes the next start wait for its call."""
        await self.scheduler.stop(FINISH_S)
        await self.refresher.finish()
        with suppress(QueueError):
            await self.intake.refusals.tally()
            await self.committer.sync()
        await self.mirrors.finish()
        await self.outages.finish()
