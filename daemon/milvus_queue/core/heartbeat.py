"""Noticing a part of the daemon that has hung."""

from collections.abc import Callable


class Heartbeat:
    """Each part promises when it will next be heard from. A broken promise fails liveness."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._promises: dict[str, float] = {}

    def expect(self, part: str, within_s: float) -> None:
        self._promises[part] = self._now() + within_s

    def rest(self, part: str) -> None:
        self._promises.pop(part, None)

    def overdue(self) -> list[str]:
        """Safe to call from another thread."""
        now = self._now()
        return [part for part, due in self._promises.copy().items() if due < now]
