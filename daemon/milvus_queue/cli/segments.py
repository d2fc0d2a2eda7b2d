"""segments and prune."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Protocol

import click
from humanfriendly import format_size

from milvus_queue.cli import options
from milvus_queue.cli.options import AGE, SIZE, Place, print_json, print_table, with_place
from milvus_queue.core.units import counted
from milvus_queue.store.ledger import Ledger
from milvus_queue.store.segments import survey
from roll_journal import Journal
from roll_journal import prune as pruning

Surveyed = dict[str, Any]


class _Writer(Protocol):
    """Whoever has the journal open: the daemon, or this process."""

    def ask(self, name: str) -> Any: ...


class _Offline:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._ledger = journal, Ledger(journal)
        self._ledger.replay()

    def ask(self, name: str) -> Any:
        if name == "roll":
            self._journal.resume()
            self._ledger.roll()
        self._journal.rescan()
        return survey(self._journal, self._ledger.state) if name == "segments" else None


@contextmanager
def _writer(place: Place) -> Iterator[_Writer]:
    if place.position():
        yield place
        return
    with closing(Journal(place.journal_directory(), readonly=True)) as journal:
        yield _Offline(journal)


@click.command()
@options.as_json
@with_place
def segments(place: Place, as_json: bool) -> None:
    """List the segments, and what still needs each.

    \b
    Example:
      milvus-queue segments
    """
    with _writer(place) as writer:
        found = writer.ask("segments")
    if as_json:
        print_json(found)
        return
    rows = [
        (
            row["name"],
            time.strftime("%Y-%m-%d %H:%M", time.strptime(row["period"], "%Y%m%d-%H%M")),
            format_size(row["bytes"]),
            f"{row['first']}-{row['last']}",
            ", ".join(["live"] * row["live"] + row["needed_by"]) or "nothing",
        )
        for row in found
    ]
    print_table(("SEGMENT", "PERIOD (UTC)", "SIZE", "SEQUENCE", "NEEDED BY"), rows)


@click.command()
@click.option("--older-than", type=AGE, help="Remove segments last written longer ago than this.")
@click.option("--keep-size", type=SIZE, help="Remove the oldest until the rest fit in this.")
@click.option(
    "--archive", type=click.Path(file_okay=False, path_type=Path), help="Copy them here first."
)
@click.option("--dry-run", is_flag=True, help="Only say what would happen.")
@options.as_json
@with_place
def prune(
    place: Place,
    older_than: float | None,
    keep_size: int | None,
    archive: Path | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Remove segments that nothing needs.

    It works with the daemon up or down, and is safe to kill and run again.

    \b
    Example:
      milvus-queue prune --older-than 7d --archive /srv/archive
    """
    if (older_than is None) == (keep_size is None):
        raise click.UsageError(
            "Give either --older-than, such as 7d, or --keep-size, such as 20GB."
        )
    with pruning.exclusively(place.journal_directory() / "segments"), _writer(place) as writer:
        removed, kept = _choose(writer.ask("segments"), older_than, keep_size)
        if not dry_run:
            for row in _remove(writer, removed, archive, older_than):
                removed.remove(row)
                kept.append(row | {"needed_by": ["a write that came meanwhile"]})
    freed = sum(row["bytes"] for row in removed)
    if as_json:
        held = [{"name": row["name"], "needed_by": row["needed_by"]} for row in kept]
        names = [row["name"] for row in removed]
        print_json({"dry_run": dry_run, "removed": names, "freed_bytes": freed, "kept": held})
        return
    verb = "Would remove" if dry_run else "Removed"
    for row in removed:
        click.echo(f"{verb} {row['name']} ({format_size(row['bytes'])})")
    for row in kept:
        click.echo(f"Kept {row['name']}: needed by {', '.join(row['needed_by'])}")
    archived = f", after copying to {archive}" if archive and removed else ""
    click.echo(f"{verb} {counted(len(removed), 'segment')}, {format_size(freed)}{archived}.")


def _choose(
    found: list[Surveyed], older_than: float | None, keep_size: int | None
) -> tuple[list[Surveyed], list[Surveyed]]:
    """The segments to remove, and those that would go if nothing needed them."""
    removed: list[Surveyed] = []
    kept: list[Surveyed] = []
    size = sum(row["bytes"] for row in found)
    for row in found:
        old = older_than is not None and _is_older(row, older_than)
        large = keep_size is not None and size > keep_size
        only_a_checkpoint = row["live"] and row["first"] == row["last"]
        if (old or large) and not only_a_checkpoint:
            (kept if row["needed_by"] else removed).append(row)
            size -= 0 if row["needed_by"] else row["bytes"]
    return removed, kept


def _is_older(row: Surveyed, seconds: float) -> bool:
    return bool(row["written_at"] <= time.time() - seconds)


def _remove(
    writer: _Writer, chosen: list[Surveyed], archive: Path | None, older_than: float | None
) -> list[Surveyed]:
    """Returns any that had to stay. A sealed segment that is not needed never is again."""
    stayed = []
    with options.progress("prune", "B", sum(row["bytes"] for row in chosen)) as bar:
        for row in chosen:
            if row["live"]:
                # It must be sealed first, and a write may slip into it until then.
                writer.ask("roll")
                sealed = next(one for one in writer.ask("segments") if one["name"] == row["name"])
                is_young = older_than and not _is_older(sealed, older_than)
                if sealed["live"] or sealed["needed_by"] or is_young:
                    stayed.append(row)
                    continue
            if archive:
                pruning.archive(Path(row["path"]), archive)
            pruning.remove(Path(row["path"]))
            bar.update(row["bytes"])
    writer.ask("rescan")  # a file that the daemon has open would keep its space
    return stayed
