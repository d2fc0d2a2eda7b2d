"""Attended writes: the caller's own request goes to Milvus in its turn, and Milvus judges it.

The write takes its place in the lane and in the history like any other, and is sent by the same
protocol. But it is not acknowledged, it is sent only while its caller waits, and a refusal leaves
no dead letter.
"""

from dataclasses import dataclass
from functools import partial
from math import inf

from milvus_queue.concurrency.admission import WaitingRoom
from milvus_queue.core.errors import OutcomeUnknown, QueueError
from milvus_queue.delivery.in_flight import InFlightLog
from milvus_queue.delivery.sender import Sender
from milvus_queue.delivery.senders import Senders
from milvus_queue.delivery.write_through import Answer, Attendant
from milvus_queue.intake.intake import Intake, Submission
from milvus_queue.intake.validation import Decode
from milvus_queue.milvus import methods, mutations
from milvus_queue.milvus.catalog import Catalog
from milvus_queue.milvus.faults import Fault
from milvus_queue.milvus.link import Link, decode_reply
from milvus_queue.milvus.proto import keys_in
from milvus_queue.proxy.call import Call
from milvus_queue.proxy.relay import Relay


@dataclass(eq=False)
class Attending:
    """Both methods raise `Fault` if the write was sent, or failed to be, and got no reply."""

    _link: Link
    _catalog: Catalog
    _senders: Senders
    _intake: Intake
    _in_flight: InFlightLog
    _relay: Relay
    _room: WaitingRoom

    async def in_its_turn(
        self, call: Call, lane: str, decode: Decode, wait_s: float, *, repeatable: bool
    ) -> Answer | None:
        """None, with nothing sent, if the collection is held up or its turn comes too late.

        For a `repeatable` write, also if it was sent and the caller can wait no longer.
        """
        attendant = Attendant(partial(self._send, call, lane))
        with self._room.place(lane, call.size), attendant:
            receipt = await self._intake.accept(self._submission(call, lane, decode, attendant))

            def decided(sender: Sender) -> bool:
                cleared = not self._senders.is_pending(receipt.lane, receipt.seq)
                return attendant.taken or sender.held_up or cleared

            await self._senders.until(lambda: receipt.lane, decided, wait_s, urgent=True)
            if not attendant.taken:
                return None
            answer_s = call.patience_s() if repeatable else inf
            if not await attendant.answered.until(lambda: attendant.outcome, answer_s):
                return None
        return _answer_of(attendant)

    async def at_once(self, call: Call, sender: Sender, decode: Decode) -> Answer:
        """For a caller that holds the collection's gate and turn, with nothing pending."""
        attendant = Attendant(partial(self._send, call, sender.lane))
        with attendant:
            one = self._submission(call, sender.lane, decode, attendant)
            one.gate_holder = sender.lane
            await self._in_flight.attend(sender, (await self._intake.accept(one)).seq, attendant)
        return _answer_of(attendant)

    def _submission(
        self, call: Call, lane: str, decode: Decode, attendant: Attendant
    ) -> Submission:
        request = mutations.request_of(lane, call.request)
        return Submission(request, call.size, decode, attendant=attendant, counts_refusal=False)

    async def _send(self, call: Call, lane: str) -> Answer:
        answer = await self._relay.exchange(call, has_turn=True)
        reply = decode_reply(call.method, answer)
        fault, collection = self._link.fault_in(reply), self._catalog.known(lane)
        if fault or call.method not in methods.WRITES:
            return Answer(answer, fault)
        keys = keys_in(reply.IDs) if mutations.makes_keys(call.method, collection) else None
        return Answer(answer, None, reply.timestamp, keys)


def _answer_of(attendant: Attendant) -> Answer:
    outcome = attendant.outcome
    if isinstance(outcome, Answer):
        return outcome
    if isinstance(outcome, Fault | QueueError):
        raise outcome
    raise OutcomeUnknown(f"milvus-queue failed on this call, which may have landed: {outcome!r}")
