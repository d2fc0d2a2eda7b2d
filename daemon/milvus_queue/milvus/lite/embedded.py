"""Milvus Lite as the daemon's child. Run as a module, this is the child."""

import asyncio
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import structlog

from milvus_queue.socket_paths import short_path
from roll_journal.files import sync

log = structlog.get_logger()

_RESTART_S = 1.0
_START_TRIES = 600


class Files:
    """Lite does not sync its log or its data files, so this does."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._synced: dict[str, tuple[int, ...]] = {}
        self._lock = threading.Lock()

    def sync(self) -> None:
        with self._lock:
            found = dict(self._scan())
            for path, version in found.items():
                if self._synced.get(path) != version:
                    with suppress(FileNotFoundError):
                        sync(Path(path))
            self._synced = found

    def _scan(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        for folder, folders, names in os.walk(self._directory, topdown=False):
            entries: list[object] = [*folders]
            for path in (f"{folder}/{name}" for name in names):
                with suppress(FileNotFoundError):
                    stat = os.stat(path)  # noqa: PTH116 - twice as fast, on every pass
                    entries.append((path, stat.st_ino))  # a rename can leave the names the same
                    yield path, (stat.st_ino, stat.st_size, stat.st_mtime_ns)
            yield folder, (hash(frozenset(entries)),)
        yield str(self._directory.parent), (self._directory.exists(),)


class Embedded:
    """Listens on a socket in the private state directory, so only the daemon can reach it."""

    def __init__(self, directory: Path) -> None:
        self._data, self._socket = directory / "milvus", directory / "lite.sock"
        self._files = Files(self._data)
        self._open = ExitStack()  # never closed: the channel may connect again until the very end
        self._address = self._open.enter_context(short_path(self._socket))
        self.uri = f"unix:{self._address}"

    async def sync(self) -> None:
        await asyncio.to_thread(self._files.sync)

    async def started(self) -> None:
        """Wait, for a while, until it listens: its start-up is not an outage."""
        for _ in range(_START_TRIES):
            with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                probe.connect(str(self._address))
                return
            await asyncio.sleep(0.05)

    async def supervise(self) -> None:
        command = (sys.executable, "-m", __name__, str(self._data), str(self._socket))
        while True:
            child = await asyncio.create_subprocess_exec(
                *command,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the daemon, which then ends its child
            )
            log.info("embedded Milvus Lite started", pid=child.pid, data=str(self._data))
            try:
                code = await child.wait()
            finally:
                if child.returncode is None:
                    child.kill()  # all that counts as delivered is synced
                    await child.wait()
            log.error("embedded Milvus Lite exited, and will be started again", code=code)
            await asyncio.sleep(_RESTART_S)


def _one_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
    lock = threading.RLock()

    def locked(*args: Any, **kwargs: Any) -> Any:
        with lock:
            return function(*args, **kwargs)

    return locked


def _rebuilding(build_or_load: Callable[..., None]) -> Callable[..., None]:
    """Lite writes an index in place, and never loads a collection whose index was cut short."""

    def load(segment: Any, spec: Any, folder: str, *rest: Any) -> None:
        try:
            build_or_load(segment, spec, folder, *rest)
        except Exception:
            for path in Path(folder).glob(f"{Path(segment.file_path).stem}.{spec.field_name}.*"):
                path.unlink()
            build_or_load(segment, spec, folder, *rest)

    return load


def _without_flushed_logs(recover: Callable[..., Any]) -> Callable[..., Any]:
    """A crash can leave a log behind after its rows have been flushed to a data file.

    Lite would replay it into memory, where reads by key and updates look first. Its old rows and
    deletes would then hide the newer rows in the file.
    """
    from milvus_lite.storage.wal import _cleanup_old_wals

    def recover_unflushed(data_dir: str, schema: Any, manifest: Any) -> Any:
        if manifest.active_wal_number:
            _cleanup_old_wals(f"{data_dir}/wal", manifest.active_wal_number - 1)
        return recover(data_dir, schema, manifest)

    return recover_unflushed


def _serve(data: Path, path: Path) -> None:
    def end_with_parent() -> None:
        os.read(0, 1)  # returns when the daemon is gone, however it went
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=end_with_parent, daemon=True).start()
    from milvus_lite.adapter.grpc.server import run_server
    from milvus_lite.db import MilvusLite
    from milvus_lite.engine import collection
    from milvus_lite.storage.segment import Segment

    # Two first calls at once would each open the collection, and one copy's writes would be lost.
    MilvusLite.get_collection = _one_at_a_time(MilvusLite.get_collection)
    Segment.build_or_load_index = _rebuilding(Segment.build_or_load_index)
    Segment.build_or_load_scalar_index = _rebuilding(Segment.build_or_load_scalar_index)
    collection.execute_recovery = _without_flushed_logs(collection.execute_recovery)
    files = Files(data)

    def sync_first(event: str, arguments: tuple[Any, ...]) -> None:
        # Lite publishes a manifest and removes its log without syncing the files that replace it.
        if event in ("os.rename", "os.remove"):
            files.sync()

    sys.addaudithook(sync_first)
    with short_path(path) as address:
        run_server(str(data), host="unix", port=str(address))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), Path(sys.argv[2]))
