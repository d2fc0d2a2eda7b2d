"""A mirror's dense vectors: one file of float32, with a fixed place for each slot.

The file is read through a map, so the vectors take the page cache and not the heap. It is written
with `pwrite`, because a write through a map would crash the process on a full disk.
"""

import os
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from milvus_queue.core.ops import Row
from milvus_queue.milvus.schema import Schema
from milvus_queue.reads.evaluator.rows import Matrix, float32_matrix, searchable, squared_lengths

_GROWTH_BYTES = 4 << 20


class VectorFile:
    def __init__(self, path: Path, schema: Schema) -> None:
        self._fields = searchable(schema)
        ends = [*accumulate((dense.dim for dense in self._fields.values()), initial=0)]
        self._columns = {name: slice(*ends[n : n + 2]) for n, name in enumerate(self._fields)}
        self._width = max(ends[-1], 1)
        self.slot_bytes = 4 * self._width
        self._file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0)
        self._squares = np.empty((len(self._fields), 0), np.float32)
        self._unsynced = False
        self._map()

    def _map(self) -> None:
        self.slots = os.fstat(self._file.fileno()).st_size // self.slot_bytes
        shape = self.slots, self._width
        mapped = np.memmap(self._file, "<f4", "r", shape=shape) if self.slots else np.empty(shape)
        self._numbers: Any = np.asarray(mapped, "<f4")
        more = (0, 0), (0, self.slots - self._squares.shape[1])
        self._squares = np.pad(self._squares, more, constant_values=np.nan)

    def grow(self) -> range:
        """Returns the new slots."""
        before = self.slots
        more = max(min(before // 4, _GROWTH_BYTES // self.slot_bytes), 16)
        os.posix_fallocate(self._file.fileno(), before * self.slot_bytes, more * self.slot_bytes)
        self._map()
        return range(before, self.slots)

    def pack(self, rows: list[Row]) -> Any:
        """What each row's slot must hold."""
        packed = np.zeros((len(rows), self._width), "<f4")
        for name, dense in self._fields.items():
            packed[:, self._columns[name]] = float32_matrix(dense, [row.get(name) for row in rows])
        return packed

    def read(self, slot: int) -> Any:
        return self._numbers[slot].data

    def raw(self, slot: int, field: str) -> bytes:
        return bytes(self._numbers[slot, self._columns[field]].data)

    def write(self, slot: int, packed: Any) -> None:
        if os.pwrite(self._file.fileno(), packed, slot * self.slot_bytes) != self.slot_bytes:
            raise OSError(f"a write to {self._file.name} was cut short")
        self._unsynced = True

    def occupy(self, slots: list[int]) -> None:
        """Let searches find what the slots hold."""
        step = max(_GROWTH_BYTES // self.slot_bytes, 1)
        for start in range(0, len(slots), step):
            some = slots[start : start + step]
            for squares, columns in zip(self._squares, self._columns.values(), strict=True):
                squares[some] = squared_lengths(self._numbers[some, columns])

    def vacate(self, slots: Iterable[int]) -> None:
        """Overwrite what the slots hold, so that nothing is left of a deleted row."""
        blank = bytes(self.slot_bytes)
        for slot in slots:
            self._squares[:, slot] = np.nan
            if bytes(self.read(slot)) != blank:
                self.write(slot, blank)

    def matrix(self, field: str) -> Matrix:
        squares = self._squares[[*self._fields].index(field)]
        return Matrix(self._numbers[:, self._columns[field]], squares)

    def sync(self) -> None:
        if self._unsynced:
            os.fdatasync(self._file.fileno())
            self._unsynced = False

    def close(self) -> None:
        self._numbers = None
        self._file.close()
