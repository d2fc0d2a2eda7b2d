"""A limiter: a capacity in calls and bytes, with a bounded first-in-first-out queue behind it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from milvus_queue.core.errors import Overloaded


class Bounds(NamedTuple):
    capacity: int
    max_queue: int
    max_bytes: int  # for running calls, and as much again for waiting ones
    disabled: bool = False


@dataclass(slots=True, eq=False)
class Grant:
    size: int
    asked_at: float
    active: bool = False
    on_active: Callable[[], object] | None = None  # for one that had to wait


class Limiter:
    def __init__(self, name: str, bounds: Bounds) -> None:
        self.name, self.bounds = name, bounds
        self.active = self.active_bytes = self.waiting_bytes = 0
        self.waiting: dict[Grant, None] = {}
        self.admitted = self.shed = self.waits = 0
        self.wait_s = self.longest_wait_s = 0.0

    def has_room(self, size: int) -> bool:
        """Whether a grant would be active at once."""
        return not self.waiting and self._fits(size)

    def ask(self, size: int, now: float) -> Grant:
        """A grant that is active or waiting. Raises `Overloaded` if it can be neither."""
        grant = Grant(size, now)
        if self.has_room(size):
            self._activate(grant)
        elif (
            len(self.waiting) < self.bounds.max_queue
            and self.waiting_bytes + size <= self.bounds.max_bytes
        ):
            self.waiting[grant] = None
            self.waiting_bytes += size
        else:
            self.shed += 1
            raise Overloaded(
                f"milvus-queue is overloaded: {self.active} {self.name} are running and "
                f"{len(self.waiting)} waiting; try again shortly, or raise [admission] capacity"
            )
        return grant

    def release(self, grant: Grant, now: float) -> None:
        """End a grant, active or waiting. Releasing it again does nothing."""
        if grant.active:
            grant.active = False
            self.active -= 1
            self.active_bytes -= grant.size
        elif grant in self.waiting:
            self._dequeue(grant)
        self._promote(now)

    def rebound(self, bounds: Bounds, now: float) -> None:
        self.bounds = bounds
        self._promote(now)

    def _fits(self, size: int) -> bool:
        capacity, _, max_bytes, disabled = self.bounds
        room = self.active < capacity and self.active_bytes + size <= max_bytes
        return room or disabled or not self.active

    def _activate(self, grant: Grant) -> None:
        grant.active = True
        self.active += 1
        self.active_bytes += grant.size
        self.admitted += 1

    def _dequeue(self, grant: Grant) -> None:
        del self.waiting[grant]
        self.waiting_bytes -= grant.size

    def _promote(self, now: float) -> None:
        while self.waiting and self._fits((grant := next(iter(self.waiting))).size):
            self._dequeue(grant)
            self._activate(grant)
            self.waits += 1
            self.wait_s += now - grant.asked_at
            self.longest_wait_s = max(self.longest_wait_s, now - grant.asked_at)
            if grant.on_active:
                grant.on_active()
