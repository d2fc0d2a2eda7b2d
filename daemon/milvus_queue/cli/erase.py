"""erase."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from milvus_queue.cli import options
from milvus_queue.cli.failures import Failure, failure_of
from milvus_queue.cli.history import open_history
from milvus_queue.cli.ids import print_keys
from milvus_queue.cli.options import ARCHIVE, COLLECTION, Place, with_place
from milvus_queue.client.protocol import Call
from milvus_queue.core.answers import Receipt
from milvus_queue.core.ops import Key
from milvus_queue.core.units import counted
from milvus_queue.history.erase.erasure import Erasure
from milvus_queue.history.erase.plan import Selection
from milvus_queue.history.in_milvus import InMilvus
from roll_journal.prune import exclusively

OUT_OF_REACH = (
    "Milvus's own files, until it compacts them, and its backups",
    "other collections, exports, and archives that were not named",
    "the daemon's log, and backups, snapshots and free blocks of this disk",
)


@click.command()
@click.argument("collection", type=COLLECTION)
@click.argument("ids", metavar="[--ids ID...]", nargs=-1)
@click.option("--ids", "by_ids", is_flag=True, help="Erase the rows with the ids that follow.")
@click.option("--filter", help="Erase the rows that match this Milvus filter.")
@click.option("--archive", type=ARCHIVE, help="Erase them in this archive too.")
@click.option("--dry-run", is_flag=True, help="Only say what would happen.")
@options.assume_yes
@options.as_json
@with_place
def erase(
    place: Place,
    collection: str,
    ids: tuple[str, ...],
    by_ids: bool,
    filter: str | None,
    archive: Path | None,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Delete rows from Milvus, and remove their contents from all that the daemon keeps.

    Only their keys, partitions and namespaces stay. It asks first, other callers go on writing,
    and it is safe to kill and run again. It exits 1 if it had to leave something.

    \b
    Example:
      milvus-queue erase memories --filter 'user == "ada"' --archive /srv/archive
    """
    if by_ids == (filter is not None) or by_ids != bool(ids):
        raise click.UsageError("Give either --ids and at least one id, or --filter.")
    if filter is not None and not filter.strip():
        raise click.UsageError("The filter is empty, and would match every row.")
    stored, history = InMilvus(place, collection), open_history(place, archive)
    if not history.directory:
        raise Failure(f"{archive} is not an archive of this daemon's journal", os.EX_DATAERR)
    selection = Selection(stored.lane, sorted({*map(stored.key_from, ids)}), (filter or "").strip())

    def search() -> Erasure:
        with options.progress("erase", "row") as bar:
            return Erasure(place, history, stored, selection, bar.update)

    with exclusively(history.directory / "segments"):
        report = (erasure := search()).report()
        if erasure.has_work and not dry_run:
            if not yes:
                options.confirm(f"Erase {_summary(report)}? This cannot be undone.", yes)
                erasure = search()  # rows may have changed while the question stood
            report = _carry_out(place, erasure, stored.lane)
        elif not dry_run:
            erasure.scrub_mirror()
    if as_json:
        options.print_json(report | {"dry_run": dry_run, "out_of_reach": OUT_OF_REACH})
    else:
        click.echo(f"{'Would erase' if dry_run else 'Erased'} {_summary(report)}.")
        _print_rest(report, archive)
    left = (report[kind] for kind in ("left", "unowned", "undecided", "filters_left", "left_under"))
    sys.exit(1 if any(left) else 0)


def _carry_out(place: Place, erasure: Erasure, lane: str) -> dict[str, Any]:
    # A gate stays closed only as long as this connection lasts, so it must not ride out a restart.
    client, name = place.writer(lane, patient=False)

    def delete(choose: Callable[[], list[Key]]) -> Receipt | None:
        client.ask(Call("close_gate", {"lane": lane}))
        receipt = client.delete(name, keys) if (keys := choose()) else None
        client.ask(Call("open_gate", {}))
        return receipt

    try:
        return erasure.carry_out(delete)
    except (Exception, KeyboardInterrupt) as error:
        step = "The erasure is not finished. Run the same command again."
        raise failure_of(error, step) or error from None


def _summary(report: dict[str, Any]) -> str:
    broken = len(report["broken_files"])
    return (
        f"{counted(report['in_milvus'], 'row')} of {report['collection']} in Milvus, and "
        f"{counted(report['versions'], 'version')} in the history"
        + f", with the whole of {counted(broken, '.broken file')}"
        * bool(broken)
    )


def _print_rest(report: dict[str, Any], archive: Path | None) -> None:
    if "segments" in report:
        click.echo(
            f"Rewrote {counted(len(report['segments']), 'segment')}, blanked values in "
            f"{counted(report['filters'], 'filter')}, and dropped "
            f"{counted(report['dead_rows'], 'dead row')}."
        )
    print_keys(
        "left, because the key also holds a row that does not match, or one made from a match; "
        "look with `trace`, and erase with --ids",
        report["left"],
    )
    print_keys(
        "left, because only updates of the key are here, and no row says whose they were. Milvus "
        "has no such row, so --ids erases nothing but those updates",
        report["unowned"],
    )
    if report["undecided"]:
        click.echo(
            f"Left {counted(report['undecided'], 'version')} in the history of which only Milvus "
            "could say whether the filter matches. Use plain comparisons, or --ids."
        )
    print_keys(
        "left among the deletes by filter, for holding an erased value and perhaps taking others' "
        "rows too; give any archive, erase by that value alone, or prune these writes",
        report["filter_seqs_left"],
    )
    for name, count in report["left_under"].items():
        click.echo(
            f"Left {counted(count, 'write')} under the name {name}, which this collection may have "
            f"had. If it did, erase in {name} too; if Milvus has no {name}, create it first, empty."
        )
    for name in report["renamed_to"]:
        click.echo(
            f"Kept what was written here before {name} got these rows, as by a rename. If they are "
            f"the same person's, erase in {name} too."
        )
    for first, last in report["gaps"]:
        again = "another --archive" if archive else "--archive"
        click.echo(f"Records {first}-{last} are pruned. If archived, run it again with {again}.")
    if report["other_erasures_unfinished"]:
        click.echo("Another erasure is not finished; run that command again too.")
    click.echo("\n  ".join(["Out of reach:", *OUT_OF_REACH]))
