"""Walking every id of a collection, past Milvus's cap on the rows of one query."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from math import ceil
from typing import Any, Literal

from milvus_queue.core.errors import QueueError
from milvus_queue.core.ops import Key
from milvus_queue.milvus.filters.literals import literal

MAX_PAGE = 16_384
MAX_SPLIT_DEPTH = 64

Consistency = Literal["strict", "stable-rows"]


class WalkFailed(QueueError):
    """The ids that were given out cannot be trusted to be all of them."""


def page_timeout_s(page: int) -> float:
    return 10 + page / 500


@dataclass
class Walk:
    """Iterate for the ids, a page at a time. `report` is whole once that has ended."""

    key: str
    read: Callable[[str, int], list[Key]]  # up to so many ids that match a filter
    count: Callable[[str], int]
    filter: str = ""
    consistency: Consistency = "strict"
    page: int = MAX_PAGE
    limit: int | None = None
    report: dict[str, Any] = field(default_factory=dict)

    def __iter__(self) -> Iterator[list[Key]]:
        before = self.count(self.filter)
        halfway, rows = None, 0
        self.report = {"consistency": self.consistency, "count_before": before, "rows": 0}
        for ids in self.pages():
            if self.limit is not None and rows + len(ids) > self.limit:
                yield ids[: self.limit - rows]
                self.report |= {"rows": self.limit, "complete": False, "limited": True}
                return
            yield ids
            rows += len(ids)
            if self.consistency == "stable-rows" and halfway is None and rows * 2 >= before:
                halfway = self.count(self.filter)
        after = self.count(self.filter)
        self.report |= {"rows": rows, "count_after": after}
        if self.consistency == "strict":
            self._judge_strictly(rows, before, after)
        else:
            self._judge_stable_rows(rows, before, after if halfway is None else halfway, after)

    def pages(self) -> Iterator[list[Key]]:
        """The ids, for a caller who does not need them checked against Milvus's counts."""
        return self._between(None, None, 0)

    def _between(self, cursor: Any, high: Any, depth: int) -> Iterator[list[Key]]:
        """Ids above `cursor`, up to `high`. Duplicates shorten a page, so it ends on none."""
        if depth > MAX_SPLIT_DEPTH:
            raise WalkFailed(f"pages are still out of order after {MAX_SPLIT_DEPTH} splits")
        while ids := self.read(self._filter(cursor, high), self.page):
            ordered = sorted(set(ids))
            if (cursor is not None and ordered[0] <= cursor) or (
                high is not None and ordered[-1] > high
            ):
                raise WalkFailed(f"the cursor does not advance past {cursor!r}; check the filter")
            if self.consistency == "stable-rows" and len(ordered) != len(ids):
                raise WalkFailed("Milvus returned an id twice, so ids are not strictly ascending")
            if len(ids) >= self.page and any(a > b for a, b in pairwise(ids)):  # type: ignore[operator]
                # A full page out of order is any subset of the range, not its lowest ids.
                median = ordered[(len(ordered) - 1) // 2]
                yield from self._between(cursor, median, depth + 1)
                cursor = median
            else:
                yield ordered
                cursor = ordered[-1]

    def _filter(self, cursor: Key | None, high: Key | None) -> str:
        terms = [f"({self.filter})"] if self.filter else []
        for sign, bound in ((">", cursor), ("<=", high)):
            if bound is not None:
                terms.append(f"{self.key} {sign} {literal(bound)}")
        return " and ".join(terms)

    def _judge_strictly(self, rows: int, before: int, after: int) -> None:
        if not min(before, after) <= rows <= max(before, after):
            raise WalkFailed(
                f"read {rows} ids, but Milvus counted {before} before and {after} after; "
                "if the collection is being written, use --consistency stable-rows"
            )
        self.report["complete"] = before == after

    def _judge_stable_rows(self, rows: int, before: int, halfway: int, after: int) -> None:
        least = min(before, after)
        moved = abs(halfway - before) + abs(after - halfway)
        tolerance = min(moved + ceil(least / 1000), ceil(least / 100))
        shortfall = max(least - rows, 0)
        self.report |= {"count_halfway": halfway, "tolerance": tolerance, "shortfall": shortfall}
        if shortfall > tolerance:
            raise WalkFailed(
                f"read {rows} ids, {shortfall} short of {least} with a tolerance of {tolerance}; "
                "run it again when the collection is quieter"
            )
