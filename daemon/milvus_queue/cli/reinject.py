"""reinject."""

import os
from pathlib import Path

import click

from milvus_queue.cli import options
from milvus_queue.cli.batching import Batcher, Shape
from milvus_queue.cli.effective import Effective
from milvus_queue.cli.failures import Failure, failure_of
from milvus_queue.cli.history import History, with_span
from milvus_queue.cli.options import COLLECTION, Place, with_place
from milvus_queue.core.errors import QueueError
from milvus_queue.core.ops import Op
from milvus_queue.service.export import with_numbers

_COUNT_S = 60.0


@click.command()
@click.argument("collection", type=COLLECTION)
@with_span
@click.option("--into", type=COLLECTION, help="Refill this collection instead.")
@options.as_json
@with_place
def reinject(
    place: Place,
    collection: str,
    since: float,
    until: float,
    archive: Path | None,
    into: str | None,
    as_json: bool,
) -> None:
    """Refill an empty collection from history.

    It queues COLLECTION's writes again, in order, less the refused and the cleared. Other writes
    to the target are held meanwhile. With --from, the journal goes on where its archive ends.

    \b
    Example:
      milvus-queue reinject memories --from /srv/archive
    """
    target = place.ask("describe", lane=into or collection)
    lane = target["lane"]
    if target["auto_id"]:
        raise _refusal(f"{lane} has auto_id, so past updates and deletes would miss their rows")
    place.ask("hold", lane=lane)
    if count := place.ask("count", lane=lane, filter="", wait_s=_COUNT_S):
        raise _refusal(
            f"{lane} holds {count:,} rows; empty it, or use --into with a new collection"
        )
    history = History(place, archive)
    history.skip_to(since)
    effective = Effective(history, collection if into else lane)
    effective.survey(since, until)
    _require_whole(effective, since)

    batcher = Batcher(*place.writer(lane))
    try:
        with options.progress("reinject", "row", effective.rows) as bar:
            for record, write in effective.writes():
                shape = Shape(Op(write.op), write.partition, write.namespace, write.field_ops)
                items = write.items if write.vectors == target["vectors"] else with_numbers(write)
                for item in items:
                    batcher.add(shape, item, record.seq, len(record.body or b"") // len(items))
                bar.update(len(items))
            batcher.flush()
    except QueueError as error:
        done = f"Stopped at write {batcher.failed_at}, with {batcher.queued:,} rows queued."
        raise failure_of(error, done, f"Empty {lane} before you run this again.") or error from None
    if as_json:
        options.print_json(
            {"collection": lane, "queued": batcher.queued, "skipped": effective.skipped}
        )
    else:
        click.echo(
            f"Queued {batcher.queued:,} rows for {lane}, and skipped {effective.skipped:,} that "
            f"were refused or cleared. Check with `milvus-queue audit {lane}`."
        )


def _require_whole(effective: Effective, since: float) -> None:
    if effective.span is None:
        raise _refusal(f"the history has no writes to {effective.lane} then; is it in an archive?")
    if effective.gaps_inside:
        raise _refusal(
            f"the history has a gap, records {effective.gaps_inside[0]}. Give the archive that "
            "holds them with --from, or start after them with --since"
        )
    if effective.history.first > 1 and not since:
        click.echo(f"Note: history before record {effective.history.first} is pruned.", err=True)


def _refusal(why: str) -> Failure:
    return Failure(f"cannot reinject: {why}", os.EX_DATAERR)
