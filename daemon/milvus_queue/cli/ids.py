"""ids."""

import json
import math
import sys
import time
from typing import Any, get_args

import click

from milvus_queue.cli import options
from milvus_queue.cli.options import COLLECTION, DURATION, Place, json_line, with_place
from milvus_queue.core.ops import Key
from milvus_queue.milvus.walk import MAX_PAGE, Consistency, Walk, WalkFailed, page_timeout_s

_SHOWN = 20


def walk_of(place: Place, lane: str, timeout_s: float = math.inf, **choices: Any) -> Walk:
    deadline = time.monotonic() + timeout_s

    def ask(name: str, rows: int, **arguments: Any) -> Any:
        if (remaining_s := deadline - time.monotonic()) <= 0:
            raise WalkFailed(f"the walk did not end within {timeout_s:g} s; raise --timeout")
        return place.ask(
            name, lane=lane, wait_s=min(page_timeout_s(rows), remaining_s), **arguments
        )

    return Walk(
        place.ask("describe", lane=lane)["key"],
        lambda filter, limit: ask("ids", limit, filter=filter, limit=limit),
        lambda filter: ask("count", MAX_PAGE, filter=filter),
        **choices,
    )


def line_of(key: Key) -> bytes:
    """An id as it is, unless it could not be read back from a line: then as a JSON string."""
    text = str(key)
    bare = text and text.isprintable() and text == text.strip() and not text.startswith('"')
    return (text if bare else json.dumps(key)).encode()


def print_keys(what: str, keys: list[Key]) -> None:
    """The first few, under a heading, if there are any."""
    if keys:
        click.echo(f"{len(keys):,} {what}{' (--json lists all)' * (len(keys) > _SHOWN)}:")
        click.echo(b"\n".join(b"  " + line_of(key) for key in keys[:_SHOWN]))


@click.command()
@click.argument("collection", type=COLLECTION)
@click.option("--filter", default="", help="Only rows that match this Milvus filter.")
@click.option(
    "--consistency",
    type=click.Choice(get_args(Consistency), case_sensitive=False),
    default="strict",
    show_default=True,
    help="Use stable-rows while the collection is being written.",
)
@click.option(
    "--page", type=click.IntRange(1, MAX_PAGE), default=MAX_PAGE, help="Ids in one query."
)
@click.option("--limit", type=click.IntRange(0), help="Stop after this many.")
@click.option("--timeout", type=DURATION, default=math.inf, help="For the whole walk.")
@options.as_json
@with_place
def ids(place: Place, collection: str, timeout: float, as_json: bool, **choices: Any) -> None:
    """Print every id, one a line.

    The report goes to standard error. An id with a line break, a leading quote or outer spaces
    is printed as a JSON string; with --json, every id is JSON.

    \b
    Example:
      milvus-queue ids memories --filter 'user == "ada"'
    """
    walk = walk_of(place, collection, timeout, **choices)
    spell = json_line if as_json else line_of
    with options.progress("ids", "id") as bar:
        bar.disable |= sys.stdout.isatty()
        for page in walk:
            sys.stdout.buffer.write(b"".join([spell(key) + b"\n" for key in page]))
            bar.update(len(page))
    sys.stdout.flush()
    words = ", ".join(f"{name}={str(value).lower()}" for name, value in walk.report.items())
    click.echo(json_line(walk.report) if as_json else words, err=True)
