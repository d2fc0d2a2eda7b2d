"""What Milvus holds of one collection, asked through the daemon."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from milvus_queue.core import limits
from milvus_queue.core.errors import InvalidRequest, InvalidWrite, Overloaded
from milvus_queue.core.ops import Key, Row, split_lane
from milvus_queue.history.reader import DaemonCalls
from milvus_queue.history.survey import KnownAs
from milvus_queue.milvus import proto
from milvus_queue.milvus.columns import read_columns
from milvus_queue.milvus.fields.base import Unsupported
from milvus_queue.milvus.fields.scalars import Text
from milvus_queue.milvus.fields.vectors import Dense
from milvus_queue.milvus.filters.literals import keys_filter
from milvus_queue.milvus.schema import Schema
from milvus_queue.milvus.walk import Walk

READ_S = 60.0
KEYS_IN_A_FILTER = 1000
_REPLY_BYTES = 32 << 20


class InMilvus:
    def __init__(self, daemon: DaemonCalls, collection: str) -> None:
        try:
            described = daemon.ask("describe", lane=collection)
        except InvalidRequest as error:
            raise InvalidRequest(
                f"{error}. If it was dropped, create it again, empty and with the same fields: "
                "its history cannot be read without them"
            ) from None
        reply = proto.milvus.DescribeCollectionResponse.FromString(described["described"])
        self._daemon, self.schema = daemon, Schema(reply)
        self.lane: str = described["lane"]
        self.names = KnownAs.described(daemon, described)
        self.has_text_keys = isinstance(self.schema.fields[self.schema.key].type, Text)

    def all_in_database(self) -> dict[str, "InMilvus"]:
        """By name, and with this one among them."""
        database, found = split_lane(self.lane)[0], {}
        for lane in self._daemon.ask("names"):
            with suppress(InvalidRequest):  # it was dropped since, or the queue cannot use it
                if split_lane(lane)[0] == database:
                    other = InMilvus(self._daemon, lane)
                    found[other.lane] = other
        return found | {self.lane: self}

    def key_from(self, text: str) -> Key:
        """A key as an operator types it."""
        if self.has_text_keys:
            return text
        if (
            not re.fullmatch(r"[+-]?[0-9]{1,19}", text.strip())
            or not -(1 << 63) <= int(text) < 1 << 63
        ):
            raise InvalidRequest(
                f"the keys of {self.lane} are integers, and {text!r:.80} is not one"
            )
        return int(text)

    def catch_up(self, timeout_s: float = READ_S) -> int:
        """Wait until every write so far is settled. Returns where the history ended before."""
        end: int = self._daemon.ask("position")["end"]
        if problem := self._daemon.ask("flush", lane=self.lane, wait_s=timeout_s):
            raise Overloaded(problem)
        return end

    def count(self, filter: str = "") -> int:
        return int(self._daemon.ask("count", lane=self.lane, filter=filter, wait_s=READ_S))

    def key_pages(self, filter: str = "") -> Iterator[list[Key]]:
        """Every row that is there from start to end is included."""

        def read(filter: str, limit: int) -> Any:
            return self._daemon.ask(
                "ids", lane=self.lane, filter=filter, limit=limit, wait_s=READ_S
            )

        return Walk(self.schema.key, read, self.count, filter).pages()

    def keys(self, filter: str) -> set[Key]:
        return {key for page in self.key_pages(filter) for key in page}

    def possible(self, keys: Iterable[Key]) -> list[Key]:
        """A refused write, or an earlier collection of this name, may have the other type's."""
        return [key for key in keys if (type(key) is str) == self.has_text_keys]

    def rows(self, keys: Sequence[Key], timeout_s: float = READ_S) -> Iterator[Row]:
        """As Milvus has them, in the journal's form, with no pending write merged in."""
        keys = self.possible(keys)
        for start in range(0, len(keys), self._rows_in_a_reply):
            text = keys_filter(self.schema.key, keys[start : start + self._rows_in_a_reply])
            reply = self._daemon.ask("stored", lane=self.lane, filter=text, wait_s=timeout_s)
            columns = proto.milvus.QueryResults.FromString(reply).fields_data
            readable = [c for c in columns if c.field_name not in self.schema.unsupported]
            try:
                yield from read_columns(readable, self.schema)
            except (InvalidWrite, Unsupported) as error:
                raise InvalidRequest(f"cannot read the rows of {self.lane}: {error}") from None

    @cached_property
    def _rows_in_a_reply(self) -> int:
        widest = limits.JSON_BYTES * self.schema.dynamic
        for field in self.schema.fields.values():
            if isinstance(field.type, Dense):
                widest += field.type.row_bytes
            elif isinstance(field.type, Text):
                widest += int(min(field.type.max_bytes, limits.JSON_BYTES))
            elif getattr(field.type, "array", "") not in ("bool_data", "int_data", "long_data"):
                widest += limits.JSON_BYTES // 4
        return max(min(_REPLY_BYTES // (widest + 1), KEYS_IN_A_FILTER), 1)
