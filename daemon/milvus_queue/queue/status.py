"""The status report, from which the table, the JSON and the metrics are all made."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from milvus_queue.core.admission import Limiter
from milvus_queue.queue.advice import Problem
from milvus_queue.queue.queue import Queue
from milvus_queue.store.housekeeping import Housekeeping
from roll_journal import Damaged


def status_of(queue: Queue, housekeeping: Housekeeping) -> dict[str, Any]:
    parts = queue.parts
    state, ledger, link = parts.state, parts.ledger, parts.link
    names = sorted({*state.lanes, *state.dead_by_lane, *state.pause_exceptions})
    collections = {name: _lane(queue, name) for name in names}
    problems = [problem._asdict() for problem in _problems(queue, housekeeping) if problem]
    counters = asdict(state.counters)
    counters["rejected"] += queue.intake.untallied
    return {
        "healthy": not problems,
        "problems": problems,
        "pending": state.pending,
        "max_pending": parts.live.now.queue.max_pending,
        "dead": state.dead,
        "circuit": link.circuit.state,
        "draining": bool(queue.drain.active),
        "paused": state.all_paused,
        "oldest_pending_s": max((c["oldest_pending_s"] for c in collections.values()), default=0),
        "collections": collections,
        "milvus": {"uri": state.target, "up": link.up, "version": link.server.version},
        "journal": {
            "durable": ledger.journal.durable,
            "seq": ledger.last,
            "free_bytes": ledger.journal.free_bytes(),
            "accepting": not (parts.committer.error or queue.advice.shortage()),
        },
        "replay": {"records": ledger.replay_records, "seconds": round(ledger.replay_s, 4)},
        "counters": counters,
        "admission": {a.limiter.name: _limiter(a.limiter) for a in (parts.writes, parts.reads)},
    }


def _lane(queue: Queue, name: str) -> dict[str, Any]:
    state, lane = queue.parts.state, queue.parts.state.lanes.get(name)
    hold = queue.advice.hold(name)
    return {
        "pending": lane.pending if lane else 0,
        "dead": state.dead_by_lane[name],
        "oldest_pending_s": _age_s(queue, state.first_pending(name)),
        "paused": queue.parts.is_paused(name),
        "held_by": hold and hold.what,
    }


def _age_s(queue: Queue, seq: int | None) -> float:
    journal = queue.parts.ledger.journal
    try:
        return round(max(journal.clock() - journal.read(seq, body=False).time, 0), 3) if seq else 0
    except Damaged:
        return 0  # reported among the problems


def _problems(queue: Queue, housekeeping: Housekeeping) -> Iterator[Problem | None]:
    parts, advice = queue.parts, queue.advice
    state = parts.state
    if parts.committer.error:
        yield Problem(f"Writes are failing: {parts.committer.error}.", "Check the disk.")
    yield advice.shortage()
    for name, (first, end) in housekeeping.missing().items():
        yield Problem(
            f"Segment {name} was removed, and records {first}-{end - 1} are still needed.",
            "Put it back, or stop the daemon and run `milvus-queue repair`.",
        )
    if state.pending + state.dead >= parts.live.now.queue.max_pending:
        yield Problem(
            "The queue is full and refuses writes.", "Raise [queue] max_pending, or wait."
        )
    yield advice.outage()
    if state.all_paused:
        yield Problem("Delivery is paused.", "Run `milvus-queue resume`.")
    for name in sorted({*state.lanes, *state.pause_exceptions}):
        if not (state.all_paused and queue.parts.is_paused(name)):
            yield advice.hold(name)
    if state.dead:
        yield Problem(
            f"{state.dead} row{' is' if state.dead == 1 else 's are'} dead: kept, not delivered.",
            "Run `milvus-queue dead list`, then `dead retry` or `dead drop`.",
        )
    if parts.live.error:
        yield Problem(f"The last edit was not applied: {parts.live.error}.", "Correct the file.")
    for part in parts.heartbeat.overdue():
        yield Problem(f"The {part} has stopped.", "Restart the daemon.")


def _limiter(limiter: Limiter) -> dict[str, Any]:
    return {
        "capacity": limiter.bounds.capacity,
        "disabled": limiter.bounds.disabled,
        "active": limiter.active,
        "active_bytes": limiter.active_bytes,
        "waiting": len(limiter.waiting),
        "admitted": limiter.admitted,
        "shed": limiter.shed,
        "waits": limiter.waits,
        "wait_s": round(limiter.wait_s, 4),
        "longest_wait_s": round(limiter.longest_wait_s, 4),
    }
