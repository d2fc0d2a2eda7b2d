"""enqueue."""

import io
import os
from contextlib import suppress
from typing import Any

import click
import msgspec

from milvus_queue.cli import options
from milvus_queue.cli.batching import Batcher, Shape
from milvus_queue.cli.failures import Failure, failure_of, what_of
from milvus_queue.cli.options import COLLECTION, Place, with_place
from milvus_queue.cli.rows_file import Entry, RowsFile, Unreadable
from milvus_queue.core.errors import InvalidWrite, QueueError
from milvus_queue.core.ops import Op
from milvus_queue.core.units import counted
from milvus_queue.store.export import restore_bytes

_OPS = {op.word: op for op in Op}


class _Exported(msgspec.Struct, forbid_unknown_fields=True):
    """A line that `export` printed."""

    seq: int
    time: str
    collection: str
    op: str
    row: dict[str, Any] | None = None
    id: int | str | None = None
    filter: str | None = None
    partition: str = ""
    namespace: str | None = None
    field_ops: dict[str, str] | None = None
    base64: list[list[str]] | None = None


@click.command()
@click.argument("collection", type=COLLECTION)
@click.argument("file", type=click.File("rb"), default="-")
@click.option(
    "--op",
    type=click.Choice(["upsert", "insert", "update", "delete"], case_sensitive=False),
    default="upsert",
    show_default=True,
    help="For delete, give ids or rows that hold them. Lines from `export` carry their own.",
)
@click.option("--partition", default="", help="The partition to write to.")
@options.as_json
@with_place
def enqueue(
    place: Place, collection: str, file: io.BufferedReader, op: str, partition: str, as_json: bool
) -> None:
    """Queue rows from JSON Lines or a JSON array.

    With no FILE, it reads standard input. It stops at the first bad row, and says what was queued.

    \b
    Example:
      milvus-queue enqueue memories rows.jsonl
    """
    batcher = Batcher(*place.writer(collection, patient=True))
    rows, reader = RowsFile(file), _Reader(place, collection, Shape(_OPS[op], partition))
    try:
        _queue(rows, reader, batcher)
    except (Unreadable, QueueError, OSError, KeyboardInterrupt) as error:
        raise _stopped(error, rows.unit, batcher) from None
    if as_json:
        options.print_json({"collection": collection, "queued": batcher.queued})
    else:
        click.echo(f"Queued {counted(batcher.queued, 'row')} for {collection}.")


class _Reader:
    """Turns each value in the file into an op and its item."""

    def __init__(self, place: Place, lane: str, shape: Shape) -> None:
        self._place, self._lane, self._shape = place, lane, shape
        self._key: str | None = None
        self._source: str | None = None

    def read(self, entry: Entry) -> tuple[Shape, Any]:
        value = entry.value
        if type(value) is dict and "seq" in value and (line := _as_exported(value)):
            if line.collection != (self._source or line.collection):
                why = f"it is from {line.collection}, and earlier ones are from {self._source}"
                raise Unreadable(entry.place, f"{why}; export with --collection")
            self._source = line.collection
            try:
                restore_bytes(line.row or {}, line.base64 or [])
            except (LookupError, TypeError, ValueError):
                raise Unreadable(entry.place, "its `base64` does not fit its row") from None
            partition = self._shape.partition or line.partition
            item = next(v for v in (line.row, line.id, line.filter) if v is not None)
            return Shape(_OPS[line.op], partition, line.namespace, line.field_ops), item
        if self._shape.op == Op.DELETE and type(value) is dict:
            try:
                self._key = self._key or self._place.ask("describe", lane=self._lane)["key"]
                return self._shape, value[self._key]
            except KeyError:
                raise Unreadable(entry.place, f"it has no {self._key!r} to delete by") from None
            except QueueError as error:
                why = f"which field is the key is not known, so give bare ids ({error})"
                raise Unreadable(entry.place, why) from None
        return self._shape, value


def _as_exported(value: dict[str, Any]) -> _Exported | None:
    with suppress(msgspec.ValidationError):
        line = msgspec.convert(value, _Exported)
        if line.op in _OPS and [line.row, line.id, line.filter].count(None) == 2:
            return line
    return None


def _queue(rows: RowsFile, reader: _Reader, batcher: Batcher) -> None:
    try:
        with options.progress("enqueue", "row") as bar:
            for entry in rows:
                batcher.add(*reader.read(entry), entry.place, entry.size)
                if not entry.more_is_ready:
                    batcher.flush()
                bar.update()
    except Unreadable:
        batcher.flush()  # what came before it is still queued
        raise
    batcher.flush()


def _stopped(error: BaseException, unit: str, batcher: Batcher) -> Failure:
    place = error.place if isinstance(error, Unreadable) else batcher.failed_at
    why = what_of(error)
    if isinstance(error, InvalidWrite):
        why = f"field {error.field!r}: {error.rule}" if error.field else error.rule
    queued = "nothing"
    if batcher.queued:
        queued = f"{counted(batcher.queued, 'row')}, all before {unit} {place}"
    rest = f"Not queued: {unit} {place} and all after it."
    if batcher.in_doubt:
        rest = f"Unknown: {unit}s {place} to {batcher.last_tried}. Not queued: all after those."
    known = failure_of(error)
    code = known.exit_code if known else os.EX_DATAERR
    return Failure(f"{unit} {place}: {why}\nQueued: {queued}. {rest}", code)
