"""audit."""

import math
import sys
from pathlib import Path

import click

from milvus_queue.cli import options
from milvus_queue.cli.effective import Effective
from milvus_queue.cli.history import History, decoded, is_about, with_archive
from milvus_queue.cli.ids import line_of, walk_of
from milvus_queue.cli.options import COLLECTION, Place, with_place
from milvus_queue.core import records
from milvus_queue.core.ops import DEFAULT_PARTITION, Key, Op, Write
from milvus_queue.core.units import counted

_CATCH_UP_S = 60.0
_SHOWN = 20


class _Expected:
    """What a history says of each key: that it has a row, that it has none, or nothing."""

    def __init__(self, key: str) -> None:
        self._key = key
        self.present: dict[Key, str] = {}  # and the partition that it was last written to
        self.deleted: set[Key] = set()
        self.unknown: set[Key] = set()

    def keys(self, write: Write) -> list[Key]:
        if write.op == Op.DELETE:
            return write.items
        return [row[self._key] for row in write.items if self._key in row]

    def apply(self, write: Write) -> None:
        if write.op == Op.FILTER_DELETE:
            self.doubt(list(self.present))
        elif write.namespace is not None:
            self.doubt(self.keys(write))  # the walk does not look into namespaces
        elif write.op == Op.DELETE and write.partition:
            # The same key may have a row in another partition.
            self.doubt([k for k in write.items if self.present.get(k) == write.partition])
        elif write.op == Op.DELETE:
            self.doubt(write.items)
            self.unknown.difference_update(write.items)
            self.deleted.update(write.items)
        elif write.op != Op.UPDATE:
            keys = self.keys(write)
            self.present.update(dict.fromkeys(keys, write.partition or DEFAULT_PARTITION))
            self.deleted.difference_update(keys)
            self.unknown.difference_update(keys)

    def doubt(self, keys: list[Key]) -> None:
        for key in keys:
            self.present.pop(key, None)
        self.deleted.difference_update(keys)
        self.unknown.update(keys)


@click.command()
@click.argument("collection", type=COLLECTION)
@with_archive
@options.as_json
@with_place
def audit(place: Place, collection: str, archive: Path | None, as_json: bool) -> None:
    """Compare Milvus with the journal's history.

    It reports rows that are missing, and deleted rows that are still there, and then exits 1.
    A key older than a filter delete or a gap in the history counts as unknown.

    \b
    Example:
      milvus-queue audit memories
    """
    described = place.ask("describe", lane=collection)
    lane, expected = described["lane"], _Expected(described["key"])
    end = place.ask("position")["end"]
    place.ask("count", lane=lane, filter="", wait_s=_CATCH_UP_S)  # a read waits for earlier writes
    effective = Effective(History(place, archive), lane)
    effective.survey(0, math.inf)
    effective.history.mention_pruning()
    last_gap = max((gap.last for gap in effective.gaps), default=0)
    with options.progress("audit", "row", effective.rows) as bar:
        for record, write in effective.writes():
            minted = described["auto_id"] and write.op != Op.DELETE
            if write.op != Op.FILTER_DELETE and (record.seq < last_gap or minted):
                expected.doubt(expected.keys(write))
            else:
                expected.apply(write)
            bar.update(len(write.items))
    walk = walk_of(place, lane, consistency="stable-rows")
    found = {key for page in walk for key in page}
    # What was written since the audit began may or may not be in what the walk saw.
    for later in effective.history.records(end):
        if is_about(later, (records.WRITE,), lane):
            write = decoded(later)
            everything = write.op == Op.FILTER_DELETE
            expected.doubt(list(expected.present) if everything else expected.keys(write))
    missing = [key for key in expected.present if key not in found]
    undeleted = sorted(expected.deleted & found)
    counts = {
        "in_milvus": len(found),
        "expected": len(expected.present),
        "deleted": len(expected.deleted),
        "unknown": len(expected.unknown),
    }
    if as_json:
        options.print_json(
            {"collection": lane, **counts, "missing": missing, "undeleted": undeleted}
        )
    else:
        _print(lane, counts, missing, undeleted)
    sys.exit(1 if missing or undeleted else 0)


def _print(lane: str, counts: dict[str, int], missing: list[Key], undeleted: list[Key]) -> None:
    click.echo(
        f"{lane}: {counted(counts['in_milvus'], 'row')} in Milvus. History expects "
        f"{counted(counts['expected'], 'row')} and {counted(counts['deleted'], 'deletion')}, and "
        f"cannot vouch for {counted(counts['unknown'], 'key')}."
    )
    for what, keys in (("missing", missing), ("deleted, and still there", undeleted)):
        if keys:
            click.echo(f"{len(keys):,} {what}{' (--json lists all)' * (len(keys) > _SHOWN)}:")
            click.echo(b"\n".join(b"  " + line_of(key) for key in keys[:_SHOWN]))
    click.echo(
        "Unless these were changed past the queue on purpose, refill an empty collection: "
        f"`milvus-queue reinject {lane} --into NEW`."
        if missing or undeleted
        else "Milvus agrees with the history."
    )
