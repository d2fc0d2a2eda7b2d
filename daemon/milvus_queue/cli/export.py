"""export."""

import os
import sys
import time
from pathlib import Path

import click

from milvus_queue.cli import options
from milvus_queue.cli.failures import Failure
from milvus_queue.cli.history import History, decoded, is_about, with_span
from milvus_queue.cli.options import COLLECTION, Place, json_line, with_place
from milvus_queue.core import records
from milvus_queue.core.units import counted
from milvus_queue.store.export import lines_of
from roll_journal import Gap


@click.command()
@with_span
@click.option("--collection", type=COLLECTION, help="Only this collection's writes.")
@click.option("--follow", is_flag=True, help="Go on with new writes as they come.")
@with_place
def export(
    place: Place,
    since: float,
    until: float,
    archive: Path | None,
    collection: str | None,
    follow: bool,
) -> None:
    """Print history as JSON Lines, one line for each row.

    It holds every acknowledged write, dead and cleared ones too. `enqueue` reads it back.

    \b
    Example:
      milvus-queue export --collection memories --since 2h
    """
    if follow and archive:
        raise click.UsageError("An archive does not grow, so --follow cannot go with --from.")
    history = History(place, archive, alone=True)
    history.skip_to(since)
    output, printed, damaged = sys.stdout.buffer, 0, 0
    with options.progress("export", "row") as bar:
        bar.disable |= sys.stdout.isatty()
        for record in history.records(follow=follow):
            if record is None:
                output.flush()
                if time.time() >= until:
                    break
            elif isinstance(record, Gap):
                click.echo(f"Records {record} are pruned or lost, so they are left out.", err=True)
            elif is_about(record, (records.WRITE,), collection) and since <= record.time < until:
                try:
                    lines = lines_of(record, decoded(record))
                except Failure as failure:
                    failure.show()
                    damaged += 1
                    continue
                output.writelines(json_line(line) + b"\n" for line in lines)
                printed += len(lines)
                bar.update(len(lines))
    if damaged:
        raise Failure(f"left out {counted(damaged, 'damaged write')}", os.EX_DATAERR)
    if not printed:
        click.echo("No write in the history matches.", err=True)
