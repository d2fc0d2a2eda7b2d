"""Options and output that the commands share."""

import functools
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import msgspec

from milvus_queue.cli.failures import Failure
from milvus_queue.client import places
from milvus_queue.client.blocking import Client
from milvus_queue.client.protocol import Call
from milvus_queue.core.errors import DaemonUnavailable, InvalidWrite
from milvus_queue.core.ops import lane_of, split_lane

Command = Callable[..., Any]

PATIENCE_S = 3600.0  # for the daemon to carry out an operator's command


@dataclass
class Place:
    """The daemon, or the state directory, that a command is about."""

    chosen: Path | None
    config: Path | None

    @functools.cached_property
    def client(self) -> Client:
        client = Client(self.chosen and self.chosen / places.SOCKET_NAME)
        client.patient = False
        return client

    def ask(self, name: str, *, wait_s: float | None = None, **arguments: Any) -> Any:
        timeout_s = PATIENCE_S if wait_s is None else None
        return self.client.ask(Call(name, arguments, wait_s=wait_s, timeout_s=timeout_s))

    def writer(self, lane: str) -> tuple[Client, str]:
        """The client, set to the lane's database and to ride out a restart, and the collection."""
        self.client.status()
        self.client.patient, self.client.timeout = True, 60
        self.client.db_name, collection = split_lane(lane)
        return self.client, collection

    def position(self) -> dict[str, Any] | None:
        """Where the running daemon's journal is, and where it ends. None if there is no daemon."""
        try:
            position: dict[str, Any] = self.ask("position")
        except DaemonUnavailable:
            return None
        return position

    def journal_directory(self) -> Path:
        if position := self.position():
            return Path(position["dir"])
        defaults = [places.user_directory(), places.SYSTEM_DIRECTORY]
        for directory in [self.chosen] if self.chosen else defaults:
            if directory.exists() and (directory / "segments").exists():
                return directory
        where = self.chosen or " or ".join(map(str, defaults))
        raise Failure(
            f"there is no journal in {where}; name its directory with --dir", os.EX_NOINPUT
        )


def with_place(command: Command) -> Command:
    """Adds --dir and --config, and passes them on as `place`."""

    @click.option(
        "--dir",
        "directory",
        type=click.Path(file_okay=False, readable=False, path_type=Path),
        envvar="MILVUS_QUEUE_DIR",
        help="The state directory.",
    )
    @click.option(
        "--config",
        type=click.Path(path_type=Path),
        envvar="MILVUS_QUEUE_CONFIG",
        help="The config file.",
    )
    @functools.wraps(command)
    def wrapper(directory: Path | None, config: Path | None, **options: Any) -> Any:
        config = config and config.absolute()
        if directory is None and (config or "MILVUS_QUEUE_JOURNAL_DIR" in os.environ):
            from milvus_queue.service.settings import Sources

            directory = (
                Sources(config, {"milvus": {"uri": options.get("milvus")}}).load().journal.dir
            )
        return command(Place(directory and directory.absolute(), config), **options)

    return wrapper


json_line = msgspec.json.Encoder().encode
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
assume_yes = click.option("--yes", is_flag=True, help="Do not ask first.")


class Parsed(click.ParamType):  # type: ignore[type-arg]
    def __init__(self, name: str, parse: Callable[[Any, str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        from milvus_queue.service import units

        try:
            return self._parse(units, value) if isinstance(value, str) else value
        except (ValueError, OverflowError, InvalidWrite) as error:
            self.fail(str(error), param, ctx)


DURATION = Parsed("duration", lambda units, text: units.duration(text))
AGE = Parsed("duration", lambda units, text: units.duration(text, bare_seconds=False))
SIZE = Parsed("size", lambda units, text: units.size(text))
TIME = Parsed("time", lambda units, text: units.moment(text, time.time()))
COLLECTION = Parsed("collection", lambda _, text: lane_of(*split_lane(text)))


def confirm(question: str, yes: bool) -> None:
    if yes:
        return
    if not sys.stdin.isatty():
        raise click.UsageError(f"{question} There is no terminal to ask on; add --yes.")
    click.confirm(question, abort=True, err=True)


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(json_line(value)))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Numbers go to the right. A cell never breaks its line or moves the cursor."""
    lines = [header, *rows]
    texts = [[printable(f"{c:,}" if type(c) is int else str(c)) for c in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    right = [type(cell) is int for cell in lines[-1]]
    for line in texts:
        cells = zip(line, widths, right, strict=True)
        click.echo("  ".join(c.rjust(w) if r else c.ljust(w) for c, w, r in cells).rstrip())


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]


def progress(what: str, unit: str, total: int | None = None) -> Any:
    """A bar on a terminal, and nothing anywhere else."""
    from tqdm import tqdm

    return tqdm(
        desc=what, unit=unit, total=total, unit_scale=True, disable=None, delay=1, leave=False
    )
