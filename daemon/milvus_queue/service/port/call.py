"""One call on the port."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from google.protobuf.message import DecodeError

from milvus_queue.core.errors import InvalidRequest, InvalidWrite
from milvus_queue.core.ops import DEFAULT_DATABASE, lane_of
from milvus_queue.milvus import proto
from milvus_queue.milvus.channel import Headers
from milvus_queue.milvus.proto import Message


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
        try:
            given = getattr(self.request, "collection_name", "") if name is None else name
            return lane_of(database or self.database, given)
        except InvalidWrite:
            return None

    def remaining_s(self) -> float | None:
        remaining_s: float | None = self.context.time_remaining()
        return remaining_s
