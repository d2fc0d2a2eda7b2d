"""verify, repair and replay."""

import os
import sys
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from milvus_queue.cli import options
from milvus_queue.cli.failures import Failure
from milvus_queue.cli.history import require_archive
from milvus_queue.cli.options import Place, print_json, print_table, with_place
from milvus_queue.core.records import DISCARD
from milvus_queue.store import repair as repairing
from milvus_queue.store.ledger import Ledger
from roll_journal import Journal, Segment, Shelf, salvage

_DAMAGED_PAYLOAD = (
    "A write with a damaged payload is never sent: if it is pending, it becomes a dead letter. "
    "`verify` reports it until its segment is pruned."
)


@click.command()
@click.option("--from", "archive", type=options.ARCHIVE, help="Check an archive instead.")
@options.as_json
@with_place
def verify(place: Place, archive: Path | None, as_json: bool) -> None:
    """Check every record against its checksum.

    It works with the daemon up or down. Exits 1 on any damage.

    \b
    Example:
      milvus-queue verify
    """
    if archive:
        require_archive(archive)
        report = _check(Shelf(archive).segments)
    elif place.position():
        place.ask("roll")  # only a sealed segment can be read from outside the daemon
        sealed = [row for row in place.ask("segments") if not row["live"]]
        report = _check([Segment(Path(row["path"])) for row in sealed])
        report["problems"] += place.ask("missing_segments")
    else:
        with _stopped_journal(place) as journal:
            report = _check(journal.shelf.segments)
            if (blocker := repairing.blocker(journal)) and blocker not in report["problems"]:
                report["problems"].append(blocker)
    if as_json:
        print_json(report | {"ok": not report["problems"]})
    else:
        verdict = "damage found" if report["problems"] else "all sound"
        click.echo(f"{report['records']:,} records in {report['segments']:,} segments: {verdict}.")
        for problem in report["problems"]:
            click.echo(f"  {problem}")
        if report["problems"]:
            click.echo(
                f"{_DAMAGED_PAYLOAD} "
                "For anything else, stop the daemon and run `milvus-queue repair`."
            )
    sys.exit(1 if report["problems"] else 0)


def _stopped_journal(place: Place) -> "closing[Journal]":
    if place.position():
        raise Failure(
            "the daemon is running; stop it first (under systemd, with `systemctl stop "
            "milvus-queue.socket milvus-queue`, or the next client would start it again)",
            os.EX_TEMPFAIL,
        )
    return closing(Journal(place.journal_directory(), readonly=True))


def _check(segments: list[Segment]) -> dict[str, Any]:
    records, problems = 0, []
    with options.progress("verify", "segment", len(segments)) as bar:
        for segment in segments:
            findings = salvage.verify(segment)
            records += findings.records
            problems += [findings.damage] if findings.damage else []
            problems += [
                f"record {seq} in {segment.path} has a damaged payload"
                for seq in findings.bad_bodies
            ]
            bar.update()
    return {"segments": len(segments), "records": records, "problems": problems}


@click.command()
@options.assume_yes
@options.as_json
@with_place
def repair(place: Place, yes: bool, as_json: bool) -> None:
    """Salvage a damaged journal, with the daemon stopped.

    It keeps each original beside its rebuilt segment, and names what is lost.

    \b
    Example:
      milvus-queue repair --yes
    """
    with _stopped_journal(place) as journal:
        findings = {segment: salvage.verify(segment) for segment in journal.shelf.segments}
        damaged = {segment: found.damage for segment, found in findings.items() if found.damage}
        problems = dict.fromkeys(filter(None, [*damaged.values(), repairing.blocker(journal)]))
        if not problems:
            if as_json:
                print_json({"lost": [], "originals": []})
            elif any(found.bad_bodies for found in findings.values()):
                click.echo(f"Nothing that repair can mend. {_DAMAGED_PAYLOAD}")
            else:
                click.echo("Nothing to repair.")
            return
        click.echo("\n".join(problems), err=True)
        options.confirm("Salvage what is sound, and give up the rest?", yes)
        report = repairing.repair(journal, list(damaged))
    if as_json:
        print_json(report)
        return
    for first, last in report["lost"]:
        click.echo(f"Lost: records {first}-{last}, or as many of those as were ever written.")
    for original in report["originals"]:
        click.echo(f"The original is kept as {original}.")
    click.echo(
        f"The journal is whole again, with {report['pending']:,} rows pending. Start the daemon, "
        "then compare Milvus with the history: `milvus-queue audit COLLECTION`."
    )


@click.command()
@click.option("--full", is_flag=True, help="From the earliest checkpoint, not the latest.")
@options.as_json
@with_place
def replay(place: Place, full: bool, as_json: bool) -> None:
    """Rebuild the state, tagged discard, and print it.

    The daemon must be stopped. This changes nothing and sends nothing.

    \b
    Example:
      milvus-queue replay --full
    """
    with (
        _stopped_journal(place) as journal,
        options.progress("replay", "record") as bar,
    ):
        ledger = Ledger(journal)
        ledger.replay(
            full=full, on_progress=None if bar.disable else lambda n: bar.update(n - bar.n)
        )
    state = ledger.state
    rows = state.undelivered()
    if as_json:
        lanes = {name: {"pending": pending, "dead": dead} for name, pending, dead in rows}
        print_json(
            {
                "tag": DISCARD,
                "replay": {"records": ledger.replay_records, "seconds": ledger.replay_s},
                "seq": ledger.last,
                "milvus": state.target,
                "pending": state.pending,
                "dead": state.dead,
                "collections": lanes,
                "counters": asdict(state.counters),
            }
        )
        return
    click.echo(
        f"Replayed {ledger.replay_records:,} records, tagged {DISCARD}, in {ledger.replay_s:.2f} "
        f"s: {state.pending:,} rows pending for {state.target}, {state.dead:,} dead."
    )
    if rows:
        print_table(("COLLECTION", "PENDING", "DEAD"), rows)
