"""What a write and a read answer with."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, NoReturn

from milvus_queue.core.errors import MilvusAway

WriteState = Literal["pending", "delivered", "dead", "cleared", "unknown"]


@dataclass(slots=True)
class Receipt:
    """Proof that a write is in the journal. `wait` returns it again with its latest `state`."""

    seq: int
    count: int  # rows in the write
    depth: int  # rows pending, these included
    durable: bool
    lane: str  # the collection, behind its database unless that is the default
    tips: Sequence[str] = ()
    state: WriteState = "pending"
    reason: str | None = None  # why it is dead
    journal: str | None = None  # the identity of the journal that issued it


class Mirrored(list[Any]):
    """A read's result that came from the mirror, since Milvus is away.

    It has every write made through this daemon. What other hosts wrote in the last `age_s` seconds
    may be missing.
    """

    def __init__(self, results: Iterable[Any], age_s: float) -> None:
        super().__init__(results)
        self.age_s = age_s


@dataclass(frozen=True, slots=True)
class Degraded:
    """A read that could not be answered. It refuses to act as a result, empty or otherwise."""

    operation: str
    retry_after_ms: int
    reconnect_eta_ms: int
    queue_depth: int
    tips: Sequence[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_error(self) -> MilvusAway:
        return MilvusAway(str(self), degraded=self.to_dict())

    def __str__(self) -> str:
        return (
            f"milvus-queue: {self.operation} is degraded (retry_after_ms={self.retry_after_ms}, "
            f"reconnect_eta_ms={self.reconnect_eta_ms}, queue_depth={self.queue_depth}). "
            + " ".join(self.tips)
        )

    def __iter__(self) -> NoReturn:
        raise TypeError(f"this is not a result; check isinstance(result, Degraded). {self}")

    __bool__ = __iter__  # `if not hits` must not take an outage for no rows
