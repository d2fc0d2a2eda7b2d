"""The heads of journal records: all that the state is built from. Each starts with its type."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

Head: TypeAlias = tuple[Any, ...]

WRITE, BEGIN, END, CLEAR, PAUSE, DROP, RETRY, TARGET, REJECTED = range(9)

DISCARD = "discard"
"""The tag on a replayed record: it changes the state and causes nothing else."""


class Refusal(NamedTuple):
    """Rows of one write that will not be delivered."""

    seq: int
    rows: Sequence[int] | None  # places in the write; None for all of them
    reason: str
    in_doubt: bool = False  # they may have landed


def write(lane: str, op: int, rows: int, session: bytes | None = None, call: int = 0) -> Head:
    return WRITE, lane, op, rows, session, call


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


def clear(lane: str, last: int) -> Head:
    return CLEAR, lane, last


def pause(lane: str | None, paused: bool) -> Head:
    return PAUSE, lane, paused


def drop(letters: Sequence[int]) -> Head:
    return DROP, letters


def retry(letter: int) -> Head:
    """The dead letter is queued again, as the next record of the same commit."""
    return RETRY, letter


def target(uri: str) -> Head:
    return TARGET, uri


def rejected(calls: int) -> Head:
    return REJECTED, calls
