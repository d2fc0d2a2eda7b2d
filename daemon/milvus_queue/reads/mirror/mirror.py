"""One collection's mirror, and the task that keeps it.

It answers when it is `ready`. When it is `stale` in known rows, it answers what they cannot change.
An automatic one answers nothing while its collection is shared with another writer.

state      means                                                  ends when
checking   its files are being verified, after a start            they are; if damaged, it fills
filling    it has never had every row                             a copy from Milvus ends
ready      it has every row, and every write that has settled
stale      it may have missed a change                            the rows are fetched again
off        it has no files: too many rows, too little disk, or    the cause has passed
           a collection that cannot be answered exactly
"""

import shutil
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

import structlog

from milvus_queue.concurrency.signals import Signal, now
from milvus_queue.concurrency.tasks import to_the_end
from milvus_queue.core.circuit import backoff_s
from milvus_queue.core.state import Settled
from milvus_queue.reads.evaluator.rows import Inexact
from milvus_queue.reads.mirror.follower import Follower
from milvus_queue.reads.mirror.lookout import Reply, Sighting
from milvus_queue.reads.mirror.store import MirrorDamaged
from milvus_queue.reads.mirror.upkeep import (
    FIRST_BACKOFF_S,
    LONGEST_BACKOFF_S,
    NoRoom,
    Replaced,
    Upkeep,
    Upstream,
    Usage,
    Vanished,
)

log = structlog.get_logger()

TICK_S = 0.5  # writes gather for this long, since each transaction syncs the journal's disk
_IDLE_TICK_S, _LONGEST_REST_S = 10.0, 3600.0


def status(
    state: str,
    reason: str | None,
    rows: int = 0,
    age_s: float | None = None,
    shared: bool = False,
    may_answer: bool = False,
) -> dict[str, Any]:
    answers = may_answer and state == "ready"
    about = {"state": state, "rows": rows, "age_s": age_s, "reason": reason}
    return about | {"shared": shared, "answers": answers}


class Mirror:
    def __init__(
        self, lane: str, directory: Path, upstream: Upstream, usage: Usage, empty_at: int | None
    ) -> None:
        """`empty_at` is a record at which the collection is known to have had no rows."""
        self.lane, self._directory, self._upstream = lane, directory, upstream
        self.usage, self._empty_at = usage, empty_at
        self.follower: Follower | None = None
        self._upkeep: Upkeep | None = None
        self._changed, self._wake = Signal(), Signal()
        self._woken = self._worth_trying = False
        self.collection_id = 0  # of the one that its files are of
        self.is_being_dropped = False  # through the port, so its rows are not wanted
        self._off: str | None = None  # why it has no files

    @property
    def state(self) -> str:
        if not self.follower:
            return "off" if self._off else "checking"
        if self.follower.exact:
            return "ready"
        return "filling" if self.follower.header.copied_at is None else "stale"

    @property
    def reason(self) -> str | None:
        """Why it is off, or what keeps it from being up to date."""
        if self.follower and self._upkeep:
            return self._upkeep.delay or self.follower.missed
        return self._off

    @property
    def shared(self) -> bool:
        return bool(self.follower and self.follower.header.shared_at)

    @property
    def may_answer(self) -> bool:
        return not (self.usage.automatic and self.shared)

    @property
    def has_rows(self) -> bool:
        """Whether it has them all, or may turn out to."""
        return self.follower.whole if self.follower else not self._off

    def age_s(self) -> float | None:
        return self._upkeep.age_s() if self._upkeep else None

    def status(self) -> dict[str, Any]:
        rows = self.follower.saved_rows if self.follower else 0
        return status(self.state, self.reason, rows, self.age_s(), self.shared, self.may_answer)

    def note_use(self) -> None:
        was_idle, self.usage.used_at = not self.usage.may_query, now()
        if was_idle:
            self._wake_up()

    def note_settled(self, settled: Settled) -> None:
        self.note_use()
        if self.follower and self._upkeep:
            self.follower.note(settled)
            self._upkeep.has_conflict |= any(refusal.conflict for refusal in settled.refusals)

    def note_reply(self, since: int, reply: Reply) -> None:
        """Milvus's answer to a read that saw the writes up to `since`."""
        if (follower := self.follower) and follower.whole:
            sampled = reply.method != "Query" or (self.usage.automatic and not self.shared)
            follower.lookout.note(Sighting(since, follower.tried, reply), sampled=sampled)

    def make_way(self) -> None:
        self.usage.must_make_way = True
        self._wake_up()

    def try_again(self) -> None:
        """Milvus is back, or a setting has changed."""
        if self._upkeep:
            self._upkeep.try_again()
        self._worth_trying = True
        self._wake_up()

    def _wake_up(self) -> None:
        self._woken = True
        self._wake.fire()

    async def caught_up(self, timeout_s: float) -> Follower | None:
        """The follower, if by then it is current, but for keys that must be fetched again."""
        upstream = self._upstream

        def is_decided() -> bool:
            if not (follower := self.follower):
                return self._off is not None
            # A write that a crash has cut off is about to be recorded as one that may have landed.
            sender = upstream.senders.of(self.lane)
            outdated = follower.collection is not upstream.catalog.collections.get(self.lane)
            if (
                behind := follower.behind
                or outdated
                or (self._upkeep and self._upkeep.has_to_judge)
            ):
                self._wake_up()
            cut_off = not sender.sending and any(map(sender.abandoned, sender.lanes().values()))
            return not (behind or cut_off)

        decided = await self._changed.until(is_decided, max(timeout_s, 0))
        return self.follower if decided and self.follower and self.follower.whole else None

    async def await_first_copy(self, timeout_s: float) -> None:
        """Returns at once if that is done, or if something keeps it from going on."""

        def is_under_way() -> bool:
            is_delayed = self._upkeep and self._upkeep.delay
            return self.state in ("checking", "filling") and not is_delayed

        if is_under_way():
            self._wake_up()
            await self._changed.until(lambda: not is_under_way(), timeout_s)

    async def is_exact_within(self, timeout_s: float) -> bool:
        self._wake_up()
        return await self._changed.until(lambda: self.state == "ready", timeout_s)

    async def save(self, timeout_s: float) -> None:
        if upkeep := self._upkeep:
            upkeep.save_soon()
            self._wake_up()
            await self._changed.until(
                lambda: not (self._upkeep and upkeep.has_to_save()), timeout_s
            )

    async def run(self) -> None:
        """Nothing that goes wrong here may stop the daemon: a mirror is only a cache."""
        failures, evictions, usage = 0, 0, self.usage
        while True:
            began, was_off = now(), self._off
            try:
                await self._keep()
            except Exception as error:
                has_vanished = isinstance(error, Vanished)
                failures = failures + 1 if was_off and now() < began + LONGEST_BACKOFF_S else 1
                rest_s = backoff_s(failures, FIRST_BACKOFF_S, LONGEST_BACKOFF_S, 1)
                if isinstance(error, Inexact):
                    rest_s = self._upstream.live.settings.mirror.refresh or _LONGEST_REST_S
                if usage.must_make_way:  # or two that do not fit together would take turns for ever
                    usage.must_make_way, usage.used_at, evictions = False, -inf, evictions + 1
                    rest_s = backoff_s(evictions, 1, _LONGEST_REST_S, 1)
                self._off = str(error) or "it is being built again"
                if self._off != was_off and not isinstance(error, Replaced):
                    unforeseen = not isinstance(error, Inexact | NoRoom | MirrorDamaged)
                    log.warning(
                        "mirror discarded",
                        collection=self.lane,
                        reason=self._off,
                        exc_info=unforeseen,
                    )
            self._empty_at, self._worth_trying = None, False
            self._changed.fire()
            await self.discard(may_be_last_copy=has_vanished)
            await self._wake.until(lambda: self._worth_trying, rest_s)
            await self._wake.until(lambda: usage.may_query)

    async def discard(self, *, may_be_last_copy: bool) -> None:
        """For use while its task has no files open."""
        self._off, upstream = self._off or "it is no longer wanted", self._upstream
        self._changed.fire()
        is_renamed = upstream.catalog.cached_name_of(self.collection_id) not in (None, self.lane)
        if may_be_last_copy and not (self.is_being_dropped or is_renamed):
            await to_the_end(upstream.kept.keep(self._directory))
        else:
            await upstream.workers.run(partial(shutil.rmtree, self._directory, ignore_errors=True))

    async def _keep(self) -> None:
        upstream = self._upstream
        collection = upstream.collection(self.lane)
        upstream.require_room()
        follower = Follower(
            collection,
            partial(upstream.senders.of, self.lane),
            upstream.ledger,
            upstream.link,
            upstream.workers,
        )
        try:
            await follower.open(self._directory)
            self._adopt(follower)
            upkeep = Upkeep(
                follower, upstream, self.usage, self._changed, copy=self._empty_at is not None
            )
            self.follower, self._upkeep = follower, upkeep
            await follower.replay()
            await follower.catch_up()
            while True:
                is_awaited, self._woken = self._woken, False
                await upkeep.follow(may_lag=self.usage.automatic and not is_awaited)
                await upkeep.fetch_if_due()
                self._changed.fire()
                tick_s = TICK_S if self.usage.may_query else _IDLE_TICK_S
                await self._wake.until(lambda: self._woken or follower.damage, tick_s)
        except Vanished:
            while self.follower and follower.behind:
                await follower.catch_up()
            # Whatever has this name next is another collection, with no other writer so far.
            follower.header.shared_at = self.usage.shared_at = None
            raise
        finally:
            if self.follower:
                self.usage.shared_at = follower.header.shared_at
            self.follower = self._upkeep = None
            await follower.close()

    def _adopt(self, follower: Follower) -> None:
        header, source = follower.header, self._upstream.identity_of(follower.collection)
        self._upstream.require_source(header.source or source, follower.collection)
        self.collection_id, self.is_being_dropped = follower.collection.id, False
        if self._empty_at is not None and not header.source:
            header.applied, header.complete = self._empty_at, True
            header.copied_at = self._upstream.ledger.journal.clock()
        if not header.source:
            header.shared_at = self.usage.shared_at
        header.source = source
