"""Saying what is wrong and what to do next, in the same words wherever it is said."""

from typing import NamedTuple

from grpc import StatusCode
from humanfriendly import format_size

from milvus_queue.core.answers import Degraded
from milvus_queue.core.errors import MilvusAway
from milvus_queue.milvus import faults
from milvus_queue.queue.drain.scheduler import Drain
from milvus_queue.queue.parts import Parts

_RETRY_AFTER_MS = 250
_FORBIDDEN = (StatusCode.UNAUTHENTICATED, StatusCode.PERMISSION_DENIED, 1400, 1401)


class Problem(NamedTuple):
    what: str
    next_step: str


class Advice:
    def __init__(self, parts: Parts, drain: Drain) -> None:
        self._parts, self._drain = parts, drain

    def outage(self) -> Problem | None:
        link = self._parts.link
        if link.away:
            return Problem(
                f"Milvus is away ({link.reason[:200]}).",
                "Writes are kept and will be delivered when it returns; check Milvus.",
            )
        if link.server.wants_token:
            return Problem(
                "Milvus refuses the daemon's credentials.",
                "Put a valid token in [milvus] token_file and restart the daemon.",
            )
        return None

    def shortage(self, wanted_bytes: int = 0) -> Problem | None:
        """New writes stop while there is still room for delivery and pruning to go on."""
        journal = self._parts.ledger.journal
        least = self._parts.live.now.journal.min_free if journal.durable else 0
        free = journal.free_bytes()
        if free - wanted_bytes >= least:
            return None
        if not journal.durable:
            return Problem("The queue's memory is full.", "Wait, or raise [queue] max_memory.")
        return Problem(
            f"The disk is full: {format_size(free)} free, and min_free is {format_size(least)}.",
            "Free some space, for example with `milvus-queue prune --older-than 7d`.",
        )

    def hold(self, lane: str) -> Problem | None:
        """What holds up one lane, apart from an outage."""
        parts, drain = self._parts, self._drain
        if parts.is_paused(lane):
            return Problem(f"Delivery to {lane} is paused.", "Run `milvus-queue resume`.")
        courier = drain.couriers.get(lane)
        if courier is None or parts.link.away:
            return None
        if lane not in drain.active and courier.quiet_until() > parts.now():
            return Problem(
                f"A call to {lane} went unanswered and may still land.",
                f"Delivery goes on once Milvus has been answering for {parts.timeout_s:g} s.",
            )
        if not (fault := courier.fault):
            return None
        if fault.code in faults.NOT_FOUND or fault.code == 200:
            step = f"Create it, or give its writes up with `milvus-queue clear {lane}`."
        elif fault.code in faults.NOT_LOADED:
            step = "Load the collection: updates and filter deletes read it first."
        elif fault.code in _FORBIDDEN:
            step = "Give the daemon's token the right to write to it."
        else:
            step = "Its writes are kept and retried; if this lasts, look at Milvus's log."
        return Problem(f"{lane} is held up: {fault.reason[:200]}.", step)

    def tips(self, lane: str | None = None) -> list[str]:
        lanes = self._parts.lanes_of(lane) if lane else []
        problems = (self.outage(), *map(self.hold, lanes))
        return [sentence for problem in problems if problem for sentence in problem]

    def degraded(self, operation: str, lane: str | None, why: str | None = None) -> MilvusAway:
        parts = self._parts
        eta_ms = (
            0 if parts.link.up else max(int((parts.link.next_probe_at - parts.now()) * 1000), 0)
        )
        tips = ([why] if why else []) + self.tips(lane)
        tips.append("Acknowledged writes are safe. Try again shortly; see `milvus-queue status`.")
        retry_ms = max(eta_ms, _RETRY_AFTER_MS)
        return Degraded(operation, retry_ms, eta_ms, parts.state.pending, tips).to_error()
