"""systemd."""

import sys
from importlib.resources import files
from pathlib import Path

import click

_INSTALLED_AS = "/opt/milvus-queue/bin/milvus-queue"


@click.command()
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
def systemd(directory: Path) -> None:
    """Write the units and example files to DIRECTORY.

    The units name this installation's command. Nothing is installed or started.

    \b
    Example:
      milvus-queue systemd ./units
    """
    packaged = files("milvus_queue") / "systemd"
    source = packaged if packaged.is_dir() else Path(__file__).parents[3] / "systemd"  # a checkout
    command = Path(sys.executable).with_name("milvus-queue")
    directory.mkdir(parents=True, exist_ok=True)
    for file in sorted(source.iterdir(), key=lambda file: file.name):
        (directory / file.name).write_text(file.read_text().replace(_INSTALLED_AS, str(command)))
        click.echo(directory / file.name)
