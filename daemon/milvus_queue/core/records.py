"""The heads of journal records: all that the state is built from. Each starts with its type."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

Head: TypeAlias = tuple[Any, ...]
Span: TypeAlias = Sequence[int]
"""A first and a last sequence number."""

WRITE, BEGIN, END, CLEAR, PAUSE, DROP, RETRY, TARGET, REJECTED = range(9)
ATTEND, ANSWER, MOVE, TRIM, ERASE = range(9, 14)

OF_A_LANE = frozenset({WRITE, BEGIN, END, CLEAR, ATTEND, ANSWER, MOVE})
"""The types whose second member is a lane."""

DISCARD = "discard"
"""The tag on a replayed record: it changes the state and causes nothing else."""

ERASED_REASON = "the reason was removed, because it may have quoted an erased row"

Verdict: TypeAlias = Literal["delivered", "refused", "unknown"]
"""What became of an attended write. One that was never sent counts as refused."""


class Refusal(NamedTuple):
    """Rows of one write that will not be delivered."""

    seq: int
    rows: Sequence[int] | None  # places in the write; None for all of them
    reason: str
    in_doubt: bool = False  # they may have landed


def write(lane: str, op: int, rows: int, session: bytes | None = None, call: int = 0) -> Head:
    return WRITE, lane, op, rows, session, call


def rewrite(lane: str, op: int, rows: int, origin: int) -> Head:
    """A write made by a retry. It has no session, and `origin` is in the place of the call."""
    return write(lane, op, rows, None, origin)


def origin_of(seq: int, head: Head) -> int:
    """A write's place in the order in which callers made them. A retry keeps its first place."""
    retried = head[0] == WRITE and head[4] is None and 0 < head[5] < seq
    return head[5] if retried else seq


def begin(lane: str, last: int, once: bool) -> Head:
    """The run up to `last` is about to be sent. If it is `once`, it must never be sent again."""
    return BEGIN, lane, last, once


def end(
    lane: str,
    last: int = 0,
    *,
    coalesced: int = 0,
    refusals: Sequence[Refusal] = (),
    failed: int = 0,
    late: bool = False,
) -> Head:
    """A pass is over, and writes up to `last` are settled. `late`: a call of it may still land."""
    return END, lane, last, coalesced, refusals, failed, late


def attend(lane: str, op: int, rows: int) -> Head:
    """An attended write takes its place in the lane. It is sent only while its caller waits."""
    return ATTEND, lane, op, rows


def answer(lane: str, seq: int, verdict: Verdict) -> Head:
    """An attended write leaves the lane. The body, if any, lists the keys that Milvus made."""
    return ANSWER, lane, seq, verdict


def move(lane: str, into: str, since: int) -> Head:
    """The lane's writes from `since` to here belong to the collection `into`.

    Either the lane's name has turned out to be an alias or, with a `since` of 0, the collection
    was renamed.
    """
    return MOVE, lane, into, since


def clear(lane: str, last: int) -> Head:
    return CLEAR, lane, last


def pause(lane: str | None, paused: bool) -> Head:
    return PAUSE, lane, paused


def drop(letters: Sequence[int]) -> Head:
    return DROP, letters


def retry(letter: int, writes: int = 1, left: Sequence[int] = ()) -> Head:
    """The next `writes` records queue a dead letter again, but for the rows that are `left` dead.

    Rows that are in neither were superseded by a later write.
    """
    return RETRY, letter, writes, left


def erase(letter: int, left: Sequence[int], reason: bool) -> Head:
    """Only the rows that are `left` stay in a dead letter. With `reason`, that is erased too."""
    return ERASE, letter, left, reason


def trim(pruned: Sequence[Span]) -> Head:
    """These records are pruned, so the state need no longer say what became of their writes."""
    return TRIM, pruned


def target(uri: str) -> Head:
    return TARGET, uri


def rejected(calls: int) -> Head:
    return REJECTED, calls
