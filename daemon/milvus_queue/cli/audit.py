"""audit."""

import sys
from pathlib import Path

import click

from milvus_queue.cli import options
from milvus_queue.cli.history import open_history, with_archive
from milvus_queue.cli.ids import print_keys
from milvus_queue.cli.options import COLLECTION, Place, printable, with_place
from milvus_queue.core.units import counted
from milvus_queue.history.audit import Audit, Findings
from milvus_queue.history.in_milvus import InMilvus


@click.command()
@click.argument("collection", type=COLLECTION)
@with_archive
@options.as_json
@with_place
def audit(place: Place, collection: str, archive: Path | None, as_json: bool) -> None:
    """Compare every row in Milvus with the journal's history.

    It exits 1 if a row is missing, different, undeleted or unexplained, and also if the history
    is not enough to vouch for the collection.

    \b
    Example:
      milvus-queue audit memories
    """
    stored = InMilvus(place, collection)
    with options.progress("audit", "row") as bar:
        findings = Audit(open_history(place, archive), stored, bar.update).run()
    if as_json:
        options.print_json(vars(findings) | {"ok": findings.ok})
    else:
        _print(findings)
    sys.exit(0 if findings.ok else 1)


def _print(findings: Findings) -> None:
    lane = findings.collection
    click.echo(
        f"{lane}: {counted(findings.in_milvus, 'row')} in Milvus. History expects "
        f"{counted(findings.expected, 'row')} and {counted(findings.deleted, 'deletion')}, and "
        f"cannot vouch for {counted(findings.unknown, 'key')}."
    )
    print_keys("missing", findings.missing)
    print_keys("deleted, and still there", findings.undeleted)
    print_keys(
        f"different in {printable(', '.join(findings.different_fields))}", findings.different
    )
    print_keys("in Milvus, and not in the history", findings.unexplained)
    for doubt in findings.doubts:
        click.echo(doubt, err=True)
    if findings.not_compared:
        click.echo(f"Not compared, because of their types: {', '.join(findings.not_compared)}.")
    if findings.missing or findings.undeleted or findings.different:
        click.echo(
            f"See why with `milvus-queue trace {lane} KEY`. Unless these were changed past the "
            f"queue on purpose, refill a new collection: `milvus-queue reinject {lane} --into NEW`."
        )
    elif findings.ok:
        click.echo("Milvus agrees with the history.")
    else:
        click.echo("The history cannot vouch for this collection.")
