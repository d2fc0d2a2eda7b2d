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
from milvus_queue.client.protocol import Call
from milvus_queue.core.ops import Op
from milvus_queue.core.units import counted
from milvus_queue.store.export import time_text, with_numbers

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
    # The hold lasts as long as its connection, so this client must not ride out a restart.
    client, name = place.writer(lane, patient=False)
    client.ask(Call("hold", {"lane": lane}, timeout_s=_COUNT_S))
    if count := place.ask("count", lane=lane, filter="", wait_s=_COUNT_S):
        raise _refusal(
            f"{lane} holds {counted(count, 'row')}; empty it, or use --into with a new collection"
        )
    history = History(place, archive)
    history.skip_to(since)
    effective = Effective(history, collection if into else lane)
    effective.survey(since, until)
    _require_whole(effective)
    history.mention_pruning()

    batcher = Batcher(client, name)
    try:
        with options.progress("reinject", "row", effective.rows) as bar:
            for record, write in effective.writes():
                shape = Shape(Op(write.op), write.partition, write.namespace, write.field_ops)
                items = write.items if write.vectors == target["vectors"] else with_numbers(write)
                for item in items:
                    batcher.add(shape, item, record.seq, len(record.body or b"") // len(items))
                bar.update(len(items))
            batcher.flush()
    except (Exception, KeyboardInterrupt) as error:
        rows = counted(batcher.queued, "row")
        done = f"The refill stopped after {rows}. Empty {lane} before you run it again."
        raise failure_of(error, done) or error from None
    if as_json:
        options.print_json(
            {"collection": lane, "queued": batcher.queued, "skipped": effective.skipped}
        )
    else:
        click.echo(
            f"Queued {counted(batcher.queued, 'row')} for {lane}, and skipped "
            f"{effective.skipped:,} refused or cleared. Check with `milvus-queue audit {lane}`."
        )


def _require_whole(effective: Effective) -> None:
    if effective.span is None:
        raise _refusal(
            f"the history has no writes to {effective.lane} in that time; "
            "if they were pruned, give their archive with --from"
        )
    if effective.gaps_inside:
        after = effective.whole_from
        raise _refusal(
            f"the history has a gap, records {effective.gaps_inside[0]}. Give the archive that "
            "holds them with --from"
            + (f", or start after them with --since {time_text(after)}" if after else "")
        )


def _refusal(why: str) -> Failure:
    return Failure(f"cannot reinject: {why}", os.EX_DATAERR)
