"""Making a damaged journal whole again, with the daemon stopped."""

from pathlib import Path
from typing import Any

from milvus_queue.store.ledger import Ledger
from roll_journal import Damaged, Gap, Journal, Segment
from roll_journal.salvage import salvage


def blocker(journal: Journal) -> str | None:
    """The damage that would stop the daemon from starting, if any."""
    try:
        Ledger(journal).replay()
    except Damaged as error:
        return str(error)
    return None


def repair(journal: Journal, damaged: list[Segment]) -> dict[str, Any]:
    """Each step leaves the journal no worse, so it is safe to kill this and run it again."""
    lost: set[Gap] = set()
    originals: list[Path] = []
    firsts = [segment.first for segment in journal.shelf.segments]
    for segment in damaged:
        following = next((first for first in firsts if first > segment.first), None)
        gaps, original = salvage(segment, following)
        lost.update(gaps)
        originals.append(original)
    journal.rescan()
    ledger = Ledger(journal)
    needed: set[Gap] = set()
    ledger.replay(on_loss=needed.add)
    # A lost range of history that nothing needed changes no write's fate.
    rows = sum(ledger.state.give_up(*gap) for gap in sorted(needed))
    journal.resume()
    ledger.roll()  # its checkpoint is past the damage, so no replay meets that again
    ledger.close()
    return {
        "lost": [list(gap) for gap in sorted(lost | needed)],
        "rows_given_up": rows,
        "pending": ledger.state.pending,
        "originals": [str(path) for path in originals],
    }
