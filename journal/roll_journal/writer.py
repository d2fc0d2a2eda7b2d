"""The segment that is being written."""

import os
import shutil
from pathlib import Path

import lmdb

from roll_journal import commit as codec
from roll_journal import files
from roll_journal.commit import Kind
from roll_journal.errors import CommitFailed, NoSpace
from roll_journal.segment import SEAL_BYTES, Segment, key, open_environment

_TREE_BYTES = 128 << 10  # more than the tree pages that one commit can add
_AHEAD_BYTES = (1 << 20, 32 << 20)  # least and most to allocate ahead of use
_SMALL_BYTES, _ZEROS_BYTES = 128 << 10, 512 << 10


class LiveSegment(Segment):
    """Appends to one segment, and reads from it through the same LMDB environment."""

    def __init__(self, path: Path, *, draft: bool = False, sync: bool = True) -> None:
        super().__init__(path)
        self._sync = sync
        self._draft = files.draft_of(path) if draft else None
        self._file = files.open_private(self._draft or path)
        self.used_bytes = 0
        try:
            if draft:
                # LMDB wants an empty file, and may report a full disk as any other I/O error.
                self._allocate(_TREE_BYTES)
                self._file.truncate(0)
            self._open()
        except BaseException:
            self.abandon()
            raise

    def _open(self) -> None:
        self._opened = os.fstat(self._file.fileno())
        self._allocated, self._written = self._opened.st_size, 0
        self._writable = self._environment = open_environment(
            self._draft or self.path, readonly=False, sync=self._sync
        )
        self._page_size = self._writable.stat()["psize"]
        self._measure()

    def _measure(self) -> None:
        self.used_bytes = (self._writable.info()["last_pgno"] + 1) * self._page_size

    def make_room(self, size: int) -> None:
        """Claim disk space first: a full disk is then a plain refusal, and syncs are faster."""
        needed = self.used_bytes + size + _TREE_BYTES
        if needed > self._allocated:
            least, most = _AHEAD_BYTES
            try:
                self._allocate(needed + min(max(self.used_bytes, least), most))
            except NoSpace:
                # A failed allocation keeps what it did get, which may be all that was left.
                self._allocated = max(self._allocated, self.used_bytes)
                os.ftruncate(self._file.fileno(), self._allocated)
                self._allocate(needed)

    def _allocate(self, size: int) -> None:
        try:
            os.posix_fallocate(self._file.fileno(), self.used_bytes, size - self.used_bytes)
        except OSError as error:
            raise files.failure(f"cannot grow {self.path}", error) from None
        self._allocated = size

    def _write_ahead(self, size: int) -> None:
        """A sync into blocks that were written before needs no commit of the file system's own.

        That matters to small commits. For large ones it would only double the bytes written.
        """
        if size < _SMALL_BYTES and self._written < self.used_bytes + 2 * _SMALL_BYTES:
            start = max(self._written, self.used_bytes)
            zeros = bytes(min(_ZEROS_BYTES, self._allocated - start))
            self._written = start + os.pwrite(self._file.fileno(), zeros, start)

    def append(self, first: int, value: bytes) -> None:
        self.make_room(len(value))
        try:
            self._write_ahead(len(value))
            with self._writable.begin(write=True) as transaction:
                if not transaction.put(key(first), value, append=True):
                    raise CommitFailed(f"{self.path} already holds record {first}")
        except (lmdb.Error, OSError) as error:
            raise CommitFailed(f"cannot commit to {self.path}: {error}") from None
        self._measure()

    def publish(self) -> None:
        if self._draft:
            files.publish(self._draft, self.path)
            self._draft = None

    @property
    def unlinked(self) -> bool:
        """Whether its name no longer leads to this file: it was removed, moved or replaced."""
        try:
            return not os.path.samestat(self.path.stat(), self._opened)
        except FileNotFoundError:
            return True

    def restore(self) -> None:
        """Put the file back under its name. LMDB would go on committing to an unlinked one."""
        files.make_directory(self.path.parent)
        with files.replacing(self.path) as copy:
            self._file.seek(0)
            shutil.copyfileobj(self._file, copy)
        self._file.close()
        self._file = files.open_private(self.path)
        self.reopen()

    def reopen(self) -> None:
        """After a failed commit, only a fresh environment shows what reached the file."""
        super().close()
        self._open()

    def write_seal(self, end: int, time: float) -> None:
        seal = codec.encode(self.first, end, time, Kind.SEAL).ljust(SEAL_BYTES, b"\0")
        os.pwrite(self._file.fileno(), seal, self.used_bytes)
        self._allocated = self.used_bytes + SEAL_BYTES
        os.ftruncate(self._file.fileno(), self._allocated)
        os.fsync(self._file.fileno())

    def close(self) -> None:
        """Readers share this object, so it stays open until `abandon`."""

    def abandon(self) -> None:
        super().close()
        self._file.close()
        if self._draft:
            self._draft.unlink(missing_ok=True)
