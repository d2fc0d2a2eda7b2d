"""The calls whose result is more than the value in their reply."""

from dataclasses import replace
from typing import Any

from msgpack import unpackb

from milvus_queue.client.payloads import UNPACKABLE, for_their_fields, pack_items
from milvus_queue.client.protocol import AGAIN, Call, Session
from milvus_queue.core import wire
from milvus_queue.core.answers import Degraded, Receipt
from milvus_queue.core.errors import InvalidWrite, MilvusAway
from milvus_queue.core.ops import DELETE_OPS

FloatVectors = dict[tuple[str, str], tuple[str, ...]]
"""By database and collection, the fields that the daemon last said to pack as float32."""


class WriteCall(Call):
    """Rows that cannot be packed without their fields' types go with no payload at first. The
    daemon then answers `Repack`, as it does whenever the wrong fields were packed as vectors.
    """

    name = "write"
    _number = 0  # in its session; given once it is packed
    _repack: wire.Repack | None = None  # the daemon's latest, which gives the fields' types

    def __init__(
        self, request: tuple[Any, ...], items: list[Any], timeout: float | None, known: FloatVectors
    ) -> None:
        self.arguments, self.timeout_s, self._items, self._known = request, timeout, items, known

    def frame(self, session: Session) -> tuple[bytes, bytes]:
        request = self.arguments
        if not self._number:
            self._number = session.calls = session.calls + 1
            vectors = () if request[2] in DELETE_OPS else self._known.get(request[:2])
            try:
                self.payload = b"" if vectors is None else pack_items(self._items, vectors)
            except UNPACKABLE:
                self.payload = self._pack_by_field(vectors or ())
            arguments = (*request, vectors if self.payload else None, session.id, self._number)
            self._head = wire.encode_head("write", arguments, len(self.payload))
        return self._head, self.payload

    def _pack_by_field(self, vectors: tuple[str, ...]) -> bytes:
        """Empty if the daemon must first be asked for the fields' types. Ids need none."""
        if not (self._repack or self.arguments[2] in DELETE_OPS):
            return b""
        self._items = for_their_fields(self._items, self._repack.kinds if self._repack else {})
        try:
            return pack_items(self._items, vectors)
        except UNPACKABLE as error:
            raise InvalidWrite.at(str(error)) from None

    def answer(self, reply: wire.Frame) -> Any:
        kind, details, payload = reply
        if kind is None:
            receipt = Receipt(*unpackb(payload))
            receipt.journal = details
            return receipt
        if not isinstance(error := wire.decode_error(kind, details), wire.Repack):
            raise error
        self._repack, self._known[self.arguments[:2]] = error, tuple(error.fields)
        # It is not in the journal, or even a resend would have had its receipt.
        self._number, self.sent, self.in_doubt = 0, False, False
        return AGAIN


class WaitCall(Call):
    def __init__(self, receipt: Receipt, wait_s: float) -> None:
        journal = {"journal": receipt.journal} if receipt.journal else {}
        super().__init__("wait", {"lane": receipt.lane, "seq": receipt.seq} | journal, b"", wait_s)
        self._receipt = receipt

    def answer(self, reply: wire.Frame) -> Receipt:
        state, reason = super().answer(reply)
        return replace(self._receipt, state=state, reason=reason)


class FlushCall(Call):
    def answer(self, reply: wire.Frame) -> None:
        if still_pending := super().answer(reply):
            raise TimeoutError(still_pending)


class ReadCall(Call):
    def answer(self, reply: wire.Frame) -> Any:
        try:
            return super().answer(reply)
        except MilvusAway as away:
            return Degraded(**away.degraded)
