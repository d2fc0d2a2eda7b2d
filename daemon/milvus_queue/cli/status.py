"""status."""

import sys
import time
from heapq import nlargest
from itertools import starmap
from typing import Any

import click
from humanfriendly import format_size

from milvus_queue.cli.failures import Failure, what_of
from milvus_queue.cli.options import (
    Place,
    as_json,
    json_line,
    print_json,
    print_table,
    printable,
    with_place,
)
from milvus_queue.cli.outages import summary
from milvus_queue.core.errors import DaemonUnavailable
from milvus_queue.core.units import counted

_TABLE_ROWS = 12


@click.command()
@click.option("--watch", is_flag=True, help="Refresh every second.")
@as_json
@with_place
def status(place: Place, watch: bool, as_json: bool) -> None:
    """Show health, the backlog, and what holds it up.

    Exits 1 if there is something to fix. With the daemon down it exits 69, and shows what the
    journal has pending and dead.

    \b
    Example:
      milvus-queue status --watch
    """
    # With --watch, a report on one line makes a stream of JSON Lines.
    show = (_print_line if watch else print_json) if as_json else _print_status
    if not watch:
        try:
            show(report := place.client.status())
        except DaemonUnavailable:
            _print_journal(place, as_json)
            raise
        sys.exit(0 if report["healthy"] else 1)
    while True:
        if not as_json:
            click.clear()
        try:
            show(place.client.status())
        except DaemonUnavailable as error:
            click.echo(error, err=True)
        time.sleep(1)


def _print_journal(place: Place, as_json: bool) -> None:
    from milvus_queue.store.ledger import peek  # slow to load, and a running daemon needs none
    from roll_journal import JournalError

    try:
        state = peek(directory := place.directory_on_disk())
    except Failure:
        return  # there is no journal
    except (JournalError, OSError) as error:
        step = "with sudo" if isinstance(error, PermissionError) else "`milvus-queue verify`"
        click.echo(f"Cannot read the journal ({what_of(error)}); try {step}.", err=True)
        return
    rows = [(name, pending, dead) for name, pending, dead in state.undelivered() if pending or dead]
    if as_json:
        totals = {"pending": state.pending, "dead": state.dead, "conflicts": state.in_conflict}
        collections = {name: {"pending": waiting, "dead": dead} for name, waiting, dead in rows}
        print_json({"healthy": False, "running": False, **totals, "collections": collections})
        return
    click.echo(
        f"The journal in {directory} has {counted(state.pending, 'row')} pending and "
        f"{state.dead:,} dead."
    )
    _print_largest(("COLLECTION", "PENDING", "DEAD"), rows)


def _print_line(report: dict[str, Any]) -> None:
    click.echo(json_line(report))


def _print_status(report: dict[str, Any]) -> None:
    milvus, journal, counters = report["milvus"], report["journal"], report["counters"]
    reachable = "up" if milvus["up"] else "not answering"
    kept = f"{format_size(journal['bytes'])} on disk" if journal["durable"] else "in memory only"
    full_in_s = journal["full_in_s"]
    full = f", full in {_age(full_in_s)} at this rate" if full_in_s else ""
    oldest = f", oldest {_age(report['oldest_pending_s'])}" if report["pending"] else ""
    conflicts = f", {report['conflicts']:,} in conflict" if report["conflicts"] else ""
    totals = ("accepted", "delivered", "coalesced", "rejected")
    for label, text in (
        ("Health", "ok" if report["healthy"] else click.style("needs attention", fg="red")),
        ("Milvus", f"{milvus['uri']}, {reachable}, circuit {report['circuit']}"),
        ("Journal", f"{kept}, {format_size(journal['free_bytes'])} free{full}"),
        ("Pending", f"{report['pending']:,} of {report['max_pending']:,} rows{oldest}"),
        ("Dead", counted(report["dead"], "row") + conflicts),
        ("Lifetime", ", ".join(f"{counters[name]:,} {name}" for name in totals)),
    ):
        click.echo(f"{label:<10}{text}")
    if outage := report.get("last_outage"):  # an older daemon may still be running
        click.echo(f"{'Outage':<10}{summary(outage)}")
    collections = [
        (name, one["pending"], one["dead"], _age(one["oldest_pending_s"]), _state(one, report))
        for name, one in report["collections"].items()
    ]
    mirrors = [*starmap(_mirror, report["mirrors"].items())]
    mirrors += [
        (name, kept["rows"], "-", f"kept until {kept['until'][:10]}, for `reinject --from-mirror`")
        for name, kept in report["kept_mirrors"].items()
    ]
    mirrors += [
        (name, 0, "-", "matches no collection") for name in report["unmatched_mirror_names"]
    ]
    _print_largest(("COLLECTION", "PENDING", "DEAD", "OLDEST", "STATE"), collections)
    _print_largest(("MIRROR", "ROWS", "AGE", "STATE"), mirrors)
    for problem in report["problems"]:
        click.echo(f"\n{printable(problem['what'])}\n  Next: {problem['next_step']}")


def _print_largest(header: tuple[str, ...], rows: list[tuple[Any, ...]]) -> None:
    """A table that fits a screen. A row's size is the sum of its numbers."""
    if rows:
        click.echo()
        shown = nlargest(_TABLE_ROWS, rows, key=lambda row: sum(n for n in row if type(n) is int))
        print_table(header, sorted(shown))
        if len(rows) > len(shown):
            click.echo(f"... and {len(rows) - len(shown):,} more; --json lists them all.")


def _mirror(name: str, mirror: dict[str, Any]) -> tuple[Any, ...]:
    state = mirror["state"] + ", shared with another writer" * mirror["shared"]
    state = ": ".join(filter(None, (state, mirror["reason"])))
    return name, mirror["rows"], _age(mirror["age_s"] or 0), state


def _state(lane: dict[str, Any], report: dict[str, Any]) -> str:
    if lane["paused"] or lane["held_by"]:
        return "paused" if lane["paused"] else "held up"
    if not lane["pending"]:
        return "idle"
    return "draining" if report["milvus"]["up"] else "waiting for Milvus"


def _age(seconds: float) -> str:
    for unit, length in (("years", 365 * 86400), ("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s" if seconds else "-"
