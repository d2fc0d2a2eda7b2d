"""The running daemon: the queue, its listeners and its watchers, from ready to stopped."""

import asyncio
import signal
import socket
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import structlog

from milvus_queue.core import records
from milvus_queue.core.errors import QueueError
from milvus_queue.core.settings import EMBEDDED, Live
from milvus_queue.listeners.socket.api import Api
from milvus_queue.listeners.socket.unix_server import SocketServer
from milvus_queue.milvus.channel import Channel
from milvus_queue.milvus.lite.embedded import Embedded
from milvus_queue.process import collector, systemd
from milvus_queue.process.launch import Launch
from milvus_queue.process.sockets import Sockets, describe, turn_away
from milvus_queue.process.watchers import watch_segments, watch_settings
from milvus_queue.service import Queue
from milvus_queue.socket_paths import short_path
from milvus_queue.status import status_of
from milvus_queue.store import copies, outage_file
from milvus_queue.store.ledger import Ledger
from roll_journal import files

if TYPE_CHECKING:
    from milvus_queue.listeners.monitor import Monitor

log = structlog.get_logger()

TICK_S = 2.0
_LOOP_STALL_S = 30.0


class Daemon:
    def __init__(
        self, launch: Launch, opened: Sockets, ledger: Ledger, monitor: "Monitor | None"
    ) -> None:
        self._launch, self._opened, self._monitor = launch, opened, monitor
        self._loop = asyncio.get_running_loop()
        self._stop = asyncio.Event()
        uri = launch.settings.milvus.uri
        self._embedded = Embedded(launch.directory) if uri == EMBEDDED else None
        self._channel = Channel(
            self._embedded.uri if self._embedded else uri, launch.token, launch.milvus_tls
        )
        self._queue = queue = Queue(
            ledger,
            self._channel,
            Live(launch.settings),
            partial(self._store, "catalog"),
            token=launch.token,
            store_rights=partial(self._store, "rights"),
            store_outages=partial(self._store, outage_file.NAME),
        )
        if self._embedded:
            queue.link.sync = self._embedded.sync
        self._sockets = SocketServer(Api(queue), queue.intake.refusals.note)

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            self._loop.add_signal_handler(number, self._stop.set)
        queue, embedded = self._queue, self._embedded
        if queue.ledger.journal.durable:
            await self._load_caches()
        try:
            async with asyncio.TaskGroup() as tasks:
                endless = [self._queue.run(self._milvus_started), self._tick()]
                endless += [embedded.supervise()] if embedded else []
                if self._opened.port:
                    endless.append(queue.rights.run())
                running = [*map(tasks.create_task, endless)]
                tasks.create_task(watch_settings(queue, self._launch.sources, self._stop))
                if queue.ledger.journal.durable:
                    tasks.create_task(watch_segments(queue.maintenance, self._stop))
                await self._serve()
                await self._queue.finish()
                async with queue.committer.idle:
                    for task in running:
                        task.cancel()
                    await asyncio.wait(running)  # no commit may start once the journal is closing
        finally:
            await self._channel.close()
        if not queue.committer.unsure:
            queue.ledger.close()
        if queue.ledger.journal.durable:
            copies.mark_as_original(self._launch.directory)
        log.info("stopped", pending=queue.ledger.state.pending)

    async def _serve(self) -> None:
        launch, opened = self._launch, self._opened
        async with AsyncExitStack() as listeners:
            listeners.callback(self._stop.set)  # the watchers end promptly only on this
            listeners.callback(self._sockets.close)
            listeners.callback(launch.socket.unlink, missing_ok=True)
            for listener in (self._bind(), *opened.unix):
                await self._sockets.serve(listener)
            for listener in opened.unwanted:
                turn_away(listener)
            if opened.port:
                from milvus_queue.process import port  # slow to load

                await listeners.enter_async_context(
                    port.serving(launch, opened.port, self._queue, self._channel)
                )
            if self._monitor:
                self._monitor.overdue = self._queue.heartbeat.overdue
                self._monitor.status = self._status_from_thread
            collector.before_serving()
            log.info(
                "ready",
                socket=str(launch.socket),
                port=", ".join(map(describe, opened.port)) or "off",
                milvus=self._queue.ledger.state.target,
            )
            systemd.notify("READY=1")
            await self._stop.wait()
            systemd.notify("STOPPING=1")
            if self._monitor:
                self._monitor.status = None

    def _bind(self) -> socket.socket:
        path = self._launch.socket
        path.unlink(missing_ok=True)  # the directory's lock shows that nobody is using it
        listener = socket.socket(socket.AF_UNIX)
        with short_path(path) as address:
            listener.bind(str(address))
        path.chmod(0o600)
        return listener

    async def _milvus_started(self) -> None:
        if self._embedded:
            self._queue.link.presume_restarted()  # the last one ended with the last daemon
            await self._embedded.started()

    async def _tick(self) -> None:
        queue = self._queue
        period_s = min(TICK_S, (systemd.watchdog_s() or 4 * TICK_S) / 4)
        tally: asyncio.Task[None] | None = None
        while True:
            queue.heartbeat.expect("event loop", _LOOP_STALL_S)
            if not queue.heartbeat.overdue():
                away = "; Milvus is away" * queue.link.away
                counts = (
                    f"{queue.ledger.state.pending} rows pending, {queue.ledger.state.dead} dead"
                )
                systemd.notify("WATCHDOG=1", f"STATUS={counts}{away}")
            self._sockets.close_stalled()
            if queue.maintenance.growth:
                queue.maintenance.growth.measure()
            if tally is None or tally.done():
                tally = asyncio.create_task(self._tally())
            await asyncio.sleep(period_s)

    async def _tally(self) -> None:
        with suppress(QueueError):  # the committer has reported it
            await self._queue.intake.refusals.tally()
            if self._queue.committer.error:  # only a commit shows that the disk is well again
                await self._queue.committer.record(records.Rejected(0))

    def _status_from_thread(self) -> dict[str, Any]:
        async def status() -> dict[str, Any]:
            return status_of(self._queue)

        return asyncio.run_coroutine_threadsafe(status(), self._loop).result(timeout=5)

    async def _load_caches(self) -> None:
        queue, directory = self._queue, self._launch.directory
        with _if_readable("the catalog cannot be read, and will be fetched again"):
            queue.catalog.load((directory / "catalog").read_bytes(), queue.ledger.state.target)
        with _if_readable("callers' rights cannot be read, and will be probed again"):
            await queue.rights.roster.load((directory / "rights").read_bytes())
        with _if_readable("past outages cannot be read, and are forgotten"):
            queue.outages.load((directory / outage_file.NAME).read_bytes())

    async def _store(self, name: str, dumped: bytes) -> None:
        def write() -> None:
            with files.replacing(self._launch.directory / name) as file:
                file.write(dumped)

        if self._queue.ledger.journal.durable:
            await asyncio.to_thread(write)


@contextmanager
def _if_readable(warning: str) -> Iterator[None]:
    """For loading a file that the daemon can start without."""
    try:
        yield
    except FileNotFoundError:
        pass
    except (OSError, ValueError) as error:
        log.warning(warning, reason=str(error))
