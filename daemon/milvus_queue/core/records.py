"""The heads of journal records: all that the state is built from.

On disk each is an array that starts with its tag. A field that a later format added has a default,
so the shorter arrays of earlier formats are read by the same types.
"""

from collections.abc import Sequence
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeGuard, TypeVar

import msgspec

from milvus_queue.core.ops import Op

Span: TypeAlias = Sequence[int]
"""A first and a last sequence number."""

DISCARD = "discard"
"""The tag on a replayed record: it changes the state and causes nothing else."""

ERASED_REASON = "the reason was removed, because it may have quoted an erased row"

Verdict: TypeAlias = Literal["delivered", "refused", "unknown"]
"""What became of a write-through. One that was never sent counts as refused."""


class Refusal(NamedTuple):
    """Rows of one write that will not be delivered."""

    seq: int
    rows: Sequence[int] | None  # places in the write; None for all of them
    reason: str
    in_doubt: bool = False  # they may have landed
    conflict: bool = False  # they would destroy another writer's change
    spared: str = ""  # of a filter delete that takes some rows: a filter for those it leaves

    def other_rows(self, count: int) -> list[int]:
        """The places of the rows that are still sent, in a write of `count` rows."""
        return sorted(set(range(count)).difference(self.rows)) if self.rows else []


class _Head(msgspec.Struct, array_like=True, frozen=True, gc=False):
    pass


class Queued(_Head, frozen=True, tag=0):
    """A write that is acknowledged now, and delivered later. Its body is an `ops.Write`."""

    lane: str  # the name that its caller gave
    op: Op
    rows: int
    session: bytes | None = None  # with `call`, this identifies a resend
    call: int = 0  # in the retry of a dead letter, which has no session: the original's seq
    alias_of: str = ""  # if the name was cached as an alias, the collection that it stood for


class Begin(_Head, frozen=True, tag=1):
    """The writes from `first` to `last` are about to be sent to the collection named `lane`."""

    lane: str
    last: int
    at_most_once: bool  # they must never be sent again
    first: int = 0
    collection_id: int = 0  # Lite has none
    aliases: tuple[str, ...] = ()  # these lanes' writes up to `last` move into `lane`


class End(_Head, frozen=True, tag=2):
    """A pass is over, and the lane's writes up to `last` are settled."""

    lane: str
    last: int = 0
    coalesced: int = 0  # rows
    refusals: tuple[Refusal, ...] = ()  # each becomes a dead letter
    failed: int = 0  # rows that stay pending
    late: bool = False  # a call went unanswered, and may still land
    unsent: bool = False  # nothing has landed since the latest `Begin`, which is undone
    timestamp: int = 0  # by Milvus's clock, a time by which all that it was sent had landed


class Clear(_Head, frozen=True, tag=3):
    """An operator gave up the lane's writes up to `last`."""

    lane: str
    last: int


class Pause(_Head, frozen=True, tag=4):
    lane: str | None  # None for every collection
    paused: bool
    copied: bool = False  # by the daemon itself, on finding its state directory to be a copy


class Drop(_Head, frozen=True, tag=5):
    """An operator gave up these dead letters."""

    letters: Sequence[int]


class Retry(_Head, frozen=True, tag=6):
    """The next `writes` records queue a dead letter again, but for the rows that are `left` dead.

    Rows that are in neither were superseded by a later write.
    """

    letter: int
    writes: int = 1
    left: Sequence[int] = ()


class Target(_Head, frozen=True, tag=7):
    """The Milvus that the journal feeds."""

    uri: str


class Rejected(_Head, frozen=True, tag=8):
    calls: int


class Through(_Head, frozen=True, tag=9):
    """A write-through takes its place in the lane. It is sent only while its caller waits."""

    lane: str
    op: Op
    rows: int
    alias_of: str = ""


class Answer(_Head, frozen=True, tag=10):
    """Milvus's answer to one write. The body, if any, lists the keys that Milvus made.

    A write-through leaves the lane here, and a queued write with the `End` that follows.
    """

    lane: str
    seq: int
    verdict: Verdict
    timestamp: int = 0  # Milvus's, if it was delivered


class Move(_Head, frozen=True, tag=11):
    """The lane's writes from `since` to here belong to the collection `into`.

    With a `since` of 0, the collection was renamed. Format 2 has any other for an alias.
    """

    lane: str
    into: str
    since: int = 0


class Trim(_Head, frozen=True, tag=12):
    """These records are pruned, so the state need no longer say what became of their writes."""

    pruned: Sequence[tuple[int, int]]


class Erase(_Head, frozen=True, tag=13):
    """Only the rows that are `left` stay in a dead letter. With `reason`, that is erased too."""

    letter: int
    left: Sequence[int]
    reason: bool


class Conflicts(_Head, frozen=True, tag=14):
    """These rows of pending writes must not be sent. They become dead letters in their turn."""

    refusals: tuple[Refusal, ...]


WriteHead: TypeAlias = Queued | Through
Head: TypeAlias = (
    WriteHead | Begin | End | Clear | Pause | Drop | Retry | Target | Rejected | Answer | Move
    | Trim | Erase | Conflicts
)  # fmt: skip
Entry: TypeAlias = tuple[Head, bytes]
"""A record to append: its head and its body."""

H = TypeVar("H", covariant=True)


class Record(NamedTuple, Generic[H]):
    seq: int
    time: float
    head: H
    body: bytes | None  # None when it fails its checksum


WriteRecord: TypeAlias = Record[WriteHead]
AnyRecord: TypeAlias = Record[Head | None]
"""Its head is None if that is malformed: a repair gave it up, and it means nothing."""

_RAW = (bytes,)


class _Heads(msgspec.Struct, array_like=True, gc=False):
    """msgspec keeps its plan for a Struct, and would make one for a bare list at every call."""

    heads: list[Head]


def parse(stored: Sequence[Any]) -> Sequence[Head | None]:
    """Heads as the journal gives them. A malformed one becomes None."""
    try:
        return msgspec.convert((stored,), _Heads, builtin_types=_RAW).heads
    except msgspec.ValidationError:
        return [parse([one])[0] for one in stored] if len(stored) > 1 else [None]


def typed(stored: tuple[int, float, Any, bytes | None]) -> AnyRecord:
    seq, time, head, body = stored
    return Record(seq, time, parse([head])[0], body)


def plain(head: Head) -> Any:
    """A head as the journal takes it."""
    return head.__struct_config__.tag, *msgspec.structs.astuple(head)


def is_write(record: object) -> TypeGuard[WriteRecord]:
    return isinstance(record, Record) and isinstance(record.head, WriteHead)


def origin_of(record: WriteRecord) -> int:
    """A write's place in the order in which callers made them. A retry keeps its first place."""
    head = record.head
    if isinstance(head, Queued) and head.session is None and 0 < head.call < record.seq:
        return head.call
    return record.seq
