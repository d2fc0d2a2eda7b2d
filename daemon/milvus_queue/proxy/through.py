"""The caller's side of a write-through: giving it a place, and waiting for Milvus's answer."""

from dataclasses import dataclass
from functools import partial
from math import inf

from milvus_queue.concurrency.admission import WaitingRoom
from milvus_queue.core.errors import OutcomeUnknown, QueueError
from milvus_queue.core.ops import Request
from milvus_queue.delivery.in_flight import InFlightLog
from milvus_queue.delivery.sender import Sender
from milvus_queue.delivery.senders import Senders
from milvus_queue.delivery.write_through import Answer, WriteThrough
from milvus_queue.intake.intake import Intake, Submission
from milvus_queue.intake.validation import Prepared
from milvus_queue.milvus import methods, mutations
from milvus_queue.milvus.collection import Collection
from milvus_queue.milvus.faults import Fault
from milvus_queue.milvus.link import decode_reply
from milvus_queue.milvus.proto import keys_in
from milvus_queue.proxy.call import Call
from milvus_queue.proxy.relay import Relay


@dataclass(eq=False)
class WriteThroughs:
    """Both methods raise `Fault` if the write was sent, or failed to be, and got no reply."""

    _senders: Senders
    _intake: Intake
    _in_flight: InFlightLog
    _relay: Relay
    _room: WaitingRoom

    def __post_init__(self) -> None:
        self._state, self._link = self._senders.shared.ledger.state, self._senders.shared.link

    async def in_its_turn(
        self, call: Call, request: Request, prepared: Prepared, wait_s: float, *, repeatable: bool
    ) -> Answer | None:
        """None, with nothing sent, if the collection is held up or its turn comes too late.

        For a `repeatable` write, also if it was sent and the caller can wait no longer.
        """
        write = WriteThrough(partial(self._send, call, prepared.collection))
        was_in_doubt = call.may_have_landed
        write.schema_timestamp = 0 if call.send else getattr(call.request, "schema_timestamp", 0)
        one = Submission(
            request, call.size, call.is_awaited, prepared=prepared, write_through=write
        )
        with self._room.place(call.lane() or "", call.size), write:
            receipt = await self._intake.accept(one)
            holder = partial(self._state.lane_holding, receipt.lane, receipt.seq)

            def decided(sender: Sender) -> bool:
                return write.taken or sender.held_up or not holder()

            await self._senders.until(
                lambda: holder() or receipt.lane, decided, wait_s, urgent=True
            )
            if not write.taken:
                return None
            answer_s = call.patience_s() if repeatable else inf
            if not await write.answered.until(lambda: write.outcome, answer_s):
                return None
        answer = _answer_of(write)
        if answer.fault and (answer.fault.unapplied or repeatable):
            call.may_have_landed = was_in_doubt or not answer.fault.unapplied
            await self._relay.require_served(call, answer.reply)
        return answer

    async def at_once(
        self, call: Call, request: Request, prepared: Prepared, sender: Sender
    ) -> Answer:
        """For a job of the sender's, which has closed the gate and has found nothing pending."""
        write, collection = WriteThrough(partial(self._send, call, None)), prepared.collection
        one = Submission(
            request, call.size, call.is_awaited, prepared=prepared, write_through=write
        )
        one.gate_holder = sender.lane
        with write:
            receipt = await self._intake.accept(one)
            collection_id = collection.id if collection else 0
            await self._in_flight.send_through(
                sender, [receipt.lane], collection_id, receipt.seq, write
            )
        return _answer_of(write)

    async def _send(self, call: Call, collection: Collection | None) -> Answer:
        answer = await self._relay.exchange(call, blocks_others=True)
        reply = decode_reply(call.method, answer)
        if (fault := self._link.fault_in(reply)) or call.method not in methods.WRITES:
            return Answer(answer, fault)
        keys = keys_in(reply.IDs) if mutations.makes_keys(call.method, collection) else None
        return Answer(answer, None, reply.timestamp, keys)


def _answer_of(write: WriteThrough) -> Answer:
    outcome = write.outcome
    if isinstance(outcome, Answer):
        return outcome
    if isinstance(outcome, Fault | QueueError):
        raise outcome
    raise OutcomeUnknown(f"milvus-queue failed on this call, which may have landed: {outcome!r}")
