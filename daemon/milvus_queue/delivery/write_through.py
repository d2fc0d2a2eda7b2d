"""A write-through: the caller's own request, sent in its turn while the caller waits.

It takes its place in the lane and in the history like any other write. But it is not acknowledged,
Milvus judges it, and a refusal leaves no dead letter.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from milvus_queue.concurrency.signals import Signal
from milvus_queue.core.ops import Key
from milvus_queue.milvus.faults import Fault


class Answer(NamedTuple):
    """What Milvus said to a write-through."""

    reply: bytes
    fault: Fault | None  # if the reply is a refusal
    timestamp: int = 0
    made_keys: list[Key] | None = None


@dataclass(eq=False)
class WriteThrough:
    """The caller waits inside `with write`. When it leaves, an unsent write is withdrawn."""

    send: Callable[[], Awaitable[Answer]]  # raises `Fault` if Milvus gives no reply
    schema_timestamp: int = 0  # if the request has one, Milvus refuses it for any other schema
    taken: bool = False  # a pass has begun to send it
    outcome: Answer | Exception | None = None
    answered: Signal = field(default_factory=Signal)
    withdrawn: bool = False
    on_withdrawal: Callable[[], None] | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.withdrawn, on_withdrawal, self.on_withdrawal = True, self.on_withdrawal, None
        if on_withdrawal:
            on_withdrawal()
