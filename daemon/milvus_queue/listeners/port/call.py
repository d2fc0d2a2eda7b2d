"""One call on the port."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from google.protobuf.message import DecodeError

from milvus_queue.core.errors import InvalidRequest
from milvus_queue.core.ops import DEFAULT_DATABASE
from milvus_queue.milvus import proto
from milvus_queue.milvus.catalog import lane_if_valid
from milvus_queue.milvus.channel import Headers
from milvus_queue.milvus.proto import Message
from milvus_queue.queue.reads.waiting import WAIT_SHARE

HOLD_S = 600.0  # stands in for the deadline of a call that has none and can hold up a lane


@dataclass
class PortCall:
    method: str
    payload: bytes
    headers: Headers
    context: Any

    @cached_property
    def request(self) -> Message:
        try:
            return proto.request_type(self.method).FromString(self.payload)
        except DecodeError:
            raise InvalidRequest(f"the message is not a valid {self.method} request") from None

    @cached_property
    def database(self) -> str:
        header = next((str(value) for name, value in self.headers if name == "dbname"), "")
        return getattr(self.request, "db_name", "") or header or DEFAULT_DATABASE

    def lane(self, name: str | None = None, database: str | None = None) -> str | None:
        """None if the call names no collection that could exist; Milvus can say so itself."""
        given = getattr(self.request, "collection_name", "") if name is None else name
        return lane_if_valid(database or self.database, given)

    def lanes(self) -> list[str]:
        """Every collection that the call names. An alias or a new name comes last."""
        request = self.request
        if self.method == "RenameCollection":
            lanes = [self.lane(request.oldName), self.lane(request.newName, request.newDBName)]
        else:
            names = [*getattr(request, "collection_names", ()), getattr(request, "alias", "")]
            lanes = [self.lane(), *map(self.lane, filter(None, names))]
        return [lane for lane in lanes if lane]

    def remaining_s(self) -> float | None:
        remaining_s: float | None = self.context.time_remaining()
        return remaining_s

    def wait_s(self) -> float:
        """How long the call may wait for earlier writes."""
        remaining_s = self.remaining_s()
        return HOLD_S if remaining_s is None else min(remaining_s * WAIT_SHARE, HOLD_S)
