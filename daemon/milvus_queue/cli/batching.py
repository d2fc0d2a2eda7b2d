"""Queueing a stream of rows, in order, in as few calls as it can."""

import time
from contextlib import suppress
from typing import Any, NamedTuple

from milvus_queue.client.blocking import Client
from milvus_queue.core.errors import InvalidWrite, Overloaded, QueueFull
from milvus_queue.core.ops import Op

BATCH_ROWS = 2000
BATCH_BYTES = 4 << 20
_ROOM_S, _PATIENCE_S = 0.25, 60.0


class Shape(NamedTuple):
    """What rows must have in common to share a call."""

    op: Op
    partition: str = ""
    namespace: str | None = None
    field_ops: dict[str, str] | None = None


class Batcher:
    """After an error, exactly the items before `failed_at` have been queued."""

    def __init__(self, client: Client, collection: str) -> None:
        self._client, self._collection = client, collection
        self._shape = Shape(Op.UPSERT)
        self._items: list[Any] = []
        self._places: list[int] = []
        self._size = 0
        self.queued = 0
        self.failed_at = 0  # the place of the first item that was not queued
        self.last_tried = 0

    def add(self, shape: Shape, item: Any, place: int, size: int) -> None:
        # A key may come only once in a call of these kinds.
        alone = shape.op in (Op.FILTER_DELETE, Op.PARTIAL_UPSERT) or shape.field_ops
        if (
            shape != self._shape
            or alone
            or len(self._items) >= BATCH_ROWS
            or self._size + size > BATCH_BYTES
        ):
            self.flush()
        self._shape = shape
        self._items.append(item)
        self._places.append(place)
        self._size += size

    def flush(self) -> None:
        items, places = self._items, self._places
        self._items, self._places, self._size = [], [], 0
        self._send(items, places)

    def _send(self, items: list[Any], places: list[int]) -> None:
        op, partition, namespace, field_ops = self._shape
        start, count = 0, len(items)
        while batch := items[start : start + count]:
            self.failed_at, self.last_tried = places[start], places[start + len(batch) - 1]
            try:
                self._client.write(
                    op, self._collection, batch, None, partition, namespace, field_ops
                )
            except InvalidWrite as error:
                if not error.row:
                    raise
                count = error.row  # the rows before it go first, and it may be good on its own
            except (QueueFull, Overloaded):
                if len(batch) > 1:
                    count = len(batch) // 2  # part of it may fit
                elif not self._wait_for_room():
                    raise
            else:
                self.queued += len(batch)
                start, count = start + len(batch), len(items)

    def _wait_for_room(self) -> bool:
        """Wait while the backlog is going down. False once it has stopped doing so."""
        before = self._client.status()
        with suppress(TimeoutError):
            self._client.flush(_ROOM_S)  # which also hurries the drain
        deadline = time.monotonic() + _PATIENCE_S
        while (now := self._client.status())["counters"]["delivered"] == before["counters"][
            "delivered"
        ]:
            if not now["draining"] or time.monotonic() > deadline:
                return False
            time.sleep(_ROOM_S)
        return True
