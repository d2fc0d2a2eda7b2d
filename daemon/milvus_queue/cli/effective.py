"""The writes in a history that took effect, or still will: not the refused and the cleared."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from milvus_queue.cli.history import History, decoded, is_about
from milvus_queue.core import records
from milvus_queue.core.ops import Write
from roll_journal import Damaged, Gap, Record

_OF_A_LANE = (records.WRITE, records.END, records.CLEAR)
_PRINTED_S = 0.001  # times are shown, and so typed back, cut to the millisecond


@dataclass
class Effective:
    """A write's fate comes after it, so the history is read twice: `survey`, then `writes`."""

    history: History
    lane: str
    gaps: list[Gap] = field(default_factory=list)
    gaps_inside: list[Gap] = field(default_factory=list)  # those that may hide a chosen write
    whole_from: float | None = None  # the time of the first record after the last of those
    span: tuple[int, int] | None = None  # of the lane's writes in the chosen times
    rows: int = 0
    skipped: int = 0
    _refused: dict[int, frozenset[int] | None] = field(default_factory=dict)
    _cleared: list[tuple[int, int]] = field(default_factory=list)

    def survey(self, since: float, until: float) -> None:
        settled, past = 0, False
        for record in self.history.records():
            if isinstance(record, Gap):
                self.gaps.append(record)
                if not past:
                    self.gaps_inside.append(record)
                    self.whole_from = None
                continue
            if record is None:
                continue
            if record.time < since + _PRINTED_S and not self.span:
                self.gaps_inside.clear()
            self.whole_from = self.whole_from or record.time
            past = record.time >= until
            if is_about(record, _OF_A_LANE, self.lane):
                kind, _, last, *rest = record.head
                if kind == records.WRITE:
                    if since <= record.time < until:
                        self.span = (self.span[0] if self.span else record.seq), record.seq
                        self.rows += rest[0]
                    continue
                if kind == records.CLEAR:
                    self._cleared.append((settled, last))
                else:
                    for seq, rows, *_ in rest[1]:
                        self._refused[seq] = rows and frozenset(rows)
                settled = max(settled, last)

    def writes(self) -> Iterator[tuple[Record, Write]]:
        """Raises `Damaged` for a damaged one."""
        first, last = self.span or (1, 0)
        for record in self.history.records(first, last + 1) if self.span else ():
            if isinstance(record, Gap) and record not in self.gaps:
                raise Damaged(f"records {record} were removed while they were being read")
            if not is_about(record, (records.WRITE,), self.lane):
                continue
            refused = self._refused.get(record.seq, frozenset())
            if refused is None or any(after < record.seq <= upto for after, upto in self._cleared):
                self.skipped += record.head[3]
                continue
            write = decoded(record)
            if refused:
                self.skipped += len(refused)
                write = write._replace(
                    items=[v for at, v in enumerate(write.items) if at not in refused]
                )
            if write.items:
                yield record, write
