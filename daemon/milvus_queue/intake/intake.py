"""The one way in: admit, check, journal, acknowledge.

Writes that arrive together go through as a group, with no task for any of them: a task would cost
more than the rest of a small write. A write that must wait for something, such as a schema or a
gate, steps aside with a task of its own, and then starts again in a later group. So does a large
write, while a thread checks it.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from milvus_queue.concurrency.admission import Admission, WaitingRoom
from milvus_queue.concurrency.tasks import Background
from milvus_queue.concurrency.workers import Workers
from milvus_queue.core import ops, records
from milvus_queue.core.answers import Receipt
from milvus_queue.core.errors import InvalidWrite, OutcomeUnknown, Overloaded, QueueError
from milvus_queue.core.limiter import Grant
from milvus_queue.core.ops import Op, Request, Write
from milvus_queue.core.wire import Repack
from milvus_queue.delivery.advice import Advice
from milvus_queue.delivery.sender import Sender
from milvus_queue.delivery.senders import Senders
from milvus_queue.delivery.write_through import Attendant
from milvus_queue.intake.capacity import Capacity
from milvus_queue.intake.refusals import Refusals
from milvus_queue.intake.validation import Decode, Validator, body_of, write_of
from milvus_queue.milvus.catalog import Catalog, Collection
from milvus_queue.milvus.fields.base import Unsupported
from milvus_queue.milvus.link import Link
from milvus_queue.store.committer import Committer, promise
from milvus_queue.store.ledger import Ledger

GATE_WAIT_S = 5.0
_SMALL_BYTES = 64 << 10  # a larger write gains nothing from being checked with others
LARGE_BYTES = 1 << 20  # checking more than this on the event loop would hold up other callers
_NO_REFUSAL = (Receipt, Repack, OutcomeUnknown)

Done = Callable[[Receipt | Exception], None]


@dataclass(slots=True, eq=False)
class Submission:
    request: Request
    size: int
    decode: Decode
    gate_holder: str = ""  # the lane whose gate this caller has closed itself
    counts_refusal: bool = True  # not for a caller that may try again, and counts its own
    attendant: Attendant | None = None  # with one, Milvus judges the write and the door does not
    # The rest is the intake's own.
    done: Done = field(init=False)
    grant: Grant | None = None
    collection: Collection | None = None
    name: str = ""
    write: Write = field(init=False)
    packed: bytes | None = None
    body: bytes | None = None  # of a large write, once it has been checked
    looked_up: bool = False
    filter_checked: bool = False


@dataclass(eq=False)
class Intake:
    _ledger: Ledger
    _committer: Committer
    _link: Link
    _catalog: Catalog
    _senders: Senders
    _validator: Validator
    _capacity: Capacity
    _admission: Admission
    _room: WaitingRoom
    _advice: Advice
    _workers: Workers

    def __post_init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._arrived: list[Submission] = []
        self._aside = Background()
        self._sessions: dict[bytes, list[Submission]] = {}  # the open call, and then its resends
        self.refusals = Refusals(self._committer)

    def submit(self, one: Submission, done: Done) -> None:
        """`done` gets the receipt or the error, even if the caller has gone away."""
        one.done = done
        if session := one.request.session:
            calls = self._sessions.setdefault(session, [])
            calls.append(one)
            if len(calls) > 1:
                return  # a resend waits for the outcome of the call that it repeats
        self._enqueue(one)

    async def accept(self, one: Submission) -> Receipt:
        receipt: Receipt = await promise(partial(self.submit, one))
        return receipt

    def _enqueue(self, one: Submission) -> None:
        if not self._arrived:
            self._loop.call_soon(self._take_group)
        self._arrived.append(one)

    def _take_group(self) -> None:
        group, self._arrived = self._arrived, []
        self._capacity.measure()
        alike: defaultdict[object, list[Submission]] = defaultdict(list)
        for one in group:
            try:
                if not self._admit(one):
                    continue
                collection = self._catalog.known(one.name)
                if one.size < LARGE_BYTES:
                    self._decode(one, collection)
                    small = one.size < _SMALL_BYTES and not one.attendant
                    together = small and self._validator.can_check_together(collection, one.write)
                    alike[(collection, one.write.destination) if together else one].append(one)
                elif one.body is not None and one.collection is collection:
                    self._record(one)
                else:
                    work = partial(self._check_large, one, collection)
                    self._come_back_after(one, self._workers.run(work))
            except Exception as error:
                self._failed(one, error)
        for some in alike.values():
            self._check_and_record(some)

    def _admit(self, one: Submission) -> bool:
        """Returns whether the write may go on now."""
        request = one.request
        # A resend is answered before anything can refuse it, since a refusal says "not recorded".
        if session := request.session:
            if self._committer.unsure:
                return self._step_aside(one, self._committer.sync)
            latest = self._ledger.state.sessions.get(session)
            if latest and latest[0] == request.call:
                self._finish(one, self._receipt(*latest[1:]))
                return False
        one.name = name = one.name or ops.lane_of(request.database, request.collection)
        if not (one.looked_up or one.attendant) and self._validator.should_look_up(name):
            return self._look_up(one)
        if gated := self._senders.closed_to(name, one.gate_holder):
            return self._step_aside(one, partial(_wait_at_gate, gated))
        if one.grant is None:
            one.grant = self._admission.ask(one.size, self._loop.time())
            if not one.grant.active:
                one.grant.on_active = partial(self._enqueue, one)
        return one.grant.active

    def _decode(self, one: Submission, collection: Collection | None) -> None:
        if not one.attendant:
            self._validator.require_token()  # before `decode`, whose complaints would hide the cause
        one.collection = collection
        op, items, one.packed = one.decode(collection)
        one.write = write_of(collection, one.request, op, items)

    def _check_and_record(self, alike: list[Submission]) -> None:
        sound = False
        if len(alike) > 1:
            sound = self._validator.all_sound(alike[0].collection, [one.write for one in alike])
        for one in alike:
            try:
                if not sound and (self._check(one) or len(alike) > 1):
                    one.packed = None
                self._record(one)
            except Exception as error:
                self._failed(one, error)

    def _check(self, one: Submission) -> bool:
        """Returns whether that has changed the items."""
        if one.attendant:
            one.write = one.write._replace(fingerprint=0)
            return False
        return self._validator.check(one.collection, one.write)

    def _check_large(self, one: Submission, collection: Collection | None) -> None:
        one.body = None
        self._decode(one, collection)
        changed = self._check(one)
        one.body = body_of(one.write, None if changed else one.packed)

    def _record(self, one: Submission) -> None:
        write, request = one.write, one.request
        if write.op == Op.FILTER_DELETE and not (one.filter_checked or one.attendant):
            one.filter_checked = True
            self._step_aside(one, partial(self._validator.check_filter, one.collection, write))
            return
        lane, rows = one.collection.lane if one.collection else one.name, len(write.items)
        if one.attendant:
            head, queued = records.attend(lane, write.op, rows), 0
        elif rows:
            head, queued = records.write(lane, write.op, rows, request.session, request.call), rows
        else:
            self._finish(one, self._receipt(0, lane, 0))
            return
        body = one.body or body_of(write, one.packed)
        size = len(body)
        self._capacity.take(queued, size)
        del one.write  # the decoded rows take far more memory than the body

        def committed(seq: int | QueueError) -> None:
            self._capacity.give_back(queued, size)
            if one.attendant and isinstance(seq, int):
                self._senders.of(lane).attend(seq, one.attendant)
            self._finish(one, self._receipt(seq, lane, rows) if isinstance(seq, int) else seq)

        self._committer.add([(head, body)], committed)

    def _look_up(self, one: Submission) -> bool:
        one.looked_up, one.filter_checked = True, False
        return self._step_aside(one, partial(self._validator.look_up, one.name))

    def _step_aside(self, one: Submission, wait: Callable[[], Awaitable[None]]) -> bool:
        async def in_the_waiting_room() -> None:
            with self._room.place(one.name or "the journal", one.size):
                await wait()

        self._release(one)
        self._come_back_after(one, in_the_waiting_room())
        return False

    def _come_back_after(self, one: Submission, work: Awaitable[None]) -> None:
        async def work_and_return() -> None:
            try:
                await work
            except Exception as error:
                self._failed(one, error)
            else:
                self._enqueue(one)

        self._aside.start(work_and_return())

    def _failed(self, one: Submission, error: Exception) -> None:
        """A write is refused only against Milvus's present schema, if that can be had."""
        doubtful = isinstance(error, InvalidWrite | Unsupported) and one.name and not one.attendant
        if doubtful and not (one.looked_up or self._link.away):
            self._look_up(one)
        else:
            self._finish(one, error)

    def _finish(self, one: Submission, outcome: Receipt | Exception) -> None:
        self._release(one)
        counted = one.counts_refusal and not isinstance(outcome, _NO_REFUSAL)
        if counted and isinstance(outcome, QueueError):
            self.refusals.note(outcome, one.request.collection)
        if (session := one.request.session) and (resends := self._sessions.pop(session)[1:]):
            self._sessions[session] = resends
            self._enqueue(resends[0])
        one.done(outcome)

    def _release(self, one: Submission) -> None:
        if one.grant:
            self._admission.limiter.release(one.grant, self._loop.time())
            one.grant = None

    def _receipt(self, seq: int, lane: str, rows: int) -> Receipt:
        ledger, tips = self._ledger, self._advice.tips() if self._link.away else ()
        return Receipt(seq, rows, ledger.state.pending, ledger.journal.durable, lane, tips)


async def _wait_at_gate(sender: Sender) -> None:
    if not await sender.changed.until(lambda: not sender.closed, GATE_WAIT_S):
        raise Overloaded(
            f"{sender.lane} takes no writes while it is being refilled, dropped or altered; "
            "try again shortly"
        )
