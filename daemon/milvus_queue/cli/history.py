"""The options that select from the history, and opening it."""

import functools
import math
import os
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import click

from milvus_queue.cli.failures import Failure
from milvus_queue.cli.options import ARCHIVE, TIME, Command, Place
from milvus_queue.core.errors import QueueError
from milvus_queue.history.reader import History, continues
from milvus_queue.history.survey import KnownAs
from roll_journal.cycle import parse_name

_WORTH_SEALING_BYTES = 64 << 20

with_archive = click.option(
    "--from", "archive", type=ARCHIVE, help="Also read this archive, which `prune` made."
)


def with_span(command: Command) -> Command:
    @functools.wraps(command)
    def checked(*, since: float, until: float, **options: Any) -> Any:
        if since >= until:
            raise click.UsageError("--since must be earlier than --until.")
        return command(since=since, until=until, **options)

    decorated: Command = checked
    for option in (
        with_archive,
        click.option("--until", type=TIME, default=math.inf, help="Only writes before this time."),
        click.option("--since", type=TIME, default=0.0, help="Only writes from this time on."),
    ):
        decorated = option(decorated)
    return decorated


def require_archive(archive: Path) -> None:
    firsts = Counter(found[1] for found in map(parse_name, archive.glob("*.lmdb")) if found)
    if not firsts:
        why = f"there are no segments in {archive}; name the directory that holds them"
        raise Failure(why, os.EX_NOINPUT)
    if twice := [first for first, count in firsts.items() if count > 1]:
        raise Failure(
            f"{archive} mixes two journals, since two of its segments start at record "
            f"{min(twice)}; move each journal's segments to a directory of its own",
            os.EX_DATAERR,
        )


def open_history(place: Place, archive: Path | None) -> History:
    """The journal continues an archive of itself. Any other archive is read alone."""
    directory = None
    if not archive:
        directory = place.journal_directory()
    else:
        require_archive(archive)
        with suppress(Failure, QueueError, PermissionError):  # an archive needs no journal
            directory = found if continues(found := place.journal_directory(), archive) else None
    history = History(place, directory, archive)
    newest = history.shelf.segments[-1:] if directory else []
    # The daemon hands the live segment over far more slowly than a sealed one is read from disk.
    if newest and newest[0].path.stat().st_size > _WORTH_SEALING_BYTES:
        with suppress(QueueError):
            place.ask("roll")
    return click.get_current_context().with_resource(closing(history))


def names_of(place: Place, collection: str) -> KnownAs:
    """A collection that Milvus no longer has may still have a history, under its plain name."""
    try:
        described = place.ask("describe", lane=collection)
    except QueueError:
        return KnownAs(collection)
    return KnownAs.described(place, described)
