"""The caller of an attended write, as the collection's sender and its passes know it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from milvus_queue.concurrency.signals import Signal
from milvus_queue.core.ops import Key
from milvus_queue.milvus.faults import Fault


class Answer(NamedTuple):
    """What Milvus said to an attended write."""

    reply: bytes
    fault: Fault | None  # if the reply is a refusal
    timestamp: int = 0
    made_keys: list[Key] | None = None


@dataclass(eq=False)
class Attendant:
    """The caller waits inside `with attendant`. On leaving, a write not yet taken is withdrawn."""

    send: Callable[[], Awaitable[Answer]]  # raises `Fault` if Milvus gives no reply
    taken: bool = False  # a pass has begun to send the write
    outcome: Answer | Exception | None = None
    answered: Signal = field(default_factory=Signal)
    gone: bool = False
    on_leave: Callable[[], None] | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.gone, on_leave, self.on_leave = True, self.on_leave, None
        if on_leave:
            on_leave()
