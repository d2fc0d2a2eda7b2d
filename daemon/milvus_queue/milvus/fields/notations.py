"""Times and shapes, which travel as text that Milvus parses."""

import math
import re
from collections import deque
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from milvus_queue.core import kinds
from milvus_queue.milvus.fields.base import Broken, Unsupported
from milvus_queue.milvus.fields.scalars import Scalar
from milvus_queue.milvus.proto import Message

# The layouts of Milvus's `ParseTimeTz`. An offset may lack its minutes only after a space.
_TIME = re.compile(
    r"\d{4}-\d\d-\d\d(?:T|( ))\d\d:\d\d:\d\d(?:[.,]\d+)?"
    r"(?:Z|[+-]\d\d(?(1)(?::[0-5]\d)?|:[0-5]\d))?",
    re.ASCII,
)
_WEST_MOST, _EAST_MOST = timedelta(hours=-12), timedelta(hours=14)

_SHAPE_CHARACTERS = 1 << 20  # parsing holds up every other caller
_SHAPE_DEPTH = 32
_SHAPE_TOKEN = re.compile(r"[(),]|[^(),\s]+")
_OPENERS = ("(", "EMPTY")
_SHAPE_NAME = re.compile(r"((?:MULTI)?(?:POINT|LINESTRING|POLYGON)|GEOMETRYCOLLECTION)(ZM|Z|M)?")
_NUMBER = re.compile(r"[+-]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:E[+-]?[0-9]++)?")


class Notation(Scalar):
    def read(self, column: Message) -> list[Any]:
        """SDKs differ on the array that carries the text."""
        found = column.WhichOneof("data")
        if found not in (None, "string_data", self.array):
            raise Unsupported(f"a column sent as {found}")
        return list(getattr(column, found).data) if found else []


class Timestamp(Notation):
    array = "string_data"
    kind = kinds.TIME

    def check(self, value: Any) -> Any:
        if type(value) is str and _TIME.fullmatch(value):
            with suppress(ValueError):
                offset = datetime.fromisoformat(value).utcoffset()
                if offset is None or _WEST_MOST <= offset <= _EAST_MOST:
                    return value
        raise Broken(
            "must be a date and a time with seconds, such as 2027-01-01T10:00:00Z, and any offset "
            "must be from -12:00 to +14:00"
        )


class Geometry(Notation):
    array = "geometry_wkt_data"

    def check(self, value: Any) -> Any:
        if type(value) is not str:
            raise _bad_shape(f"it is of type {type(value).__name__}")
        if len(value) > _SHAPE_CHARACTERS:
            raise _bad_shape(f"it is over the limit of {_SHAPE_CHARACTERS:,} characters")
        _ShapeParser(value).parse()
        return value


class _ShapeParser:
    """Reads well-known text (WKT), only to raise `Broken` if it is not valid."""

    def __init__(self, text: str) -> None:
        self._tokens = deque([*_SHAPE_TOKEN.findall(text.upper()), ""])
        self._sizes = {2, 3, 4}  # how many numbers a point may have; the first point settles it

    def parse(self) -> None:
        self._shape(0)
        self._expect("")

    def _shape(self, depth: int) -> None:
        if not (name := _SHAPE_NAME.fullmatch(self._tokens[0])) or depth > _SHAPE_DEPTH:
            raise _bad_shape(f"{self._tokens[0]!r:.40} cannot begin a shape here")
        self._tokens.popleft()
        if axes := name[2] or self._take("ZM") or self._take("Z") or self._take("M"):
            self._sizes &= {2 + len(axes)}
        self._body(name[1], depth)

    def _body(self, name: str, depth: int) -> None:
        if name != "RING" and self._take("EMPTY"):
            return
        self._expect("(")
        parts = [self._part(name, depth)]
        while name != "POINT" and self._take(","):
            parts.append(self._part(name, depth))
        self._expect(")")
        if name == "LINESTRING" and len(parts) < 2:
            raise _bad_shape("a line needs two points")
        if name == "RING" and (len(parts) < 4 or parts[0][:2] != parts[-1][:2]):
            raise _bad_shape("a polygon's ring needs four points, and must end where it began")

    def _part(self, name: str, depth: int) -> list[float]:
        """One item between the brackets of `name`. Returns its numbers, if it is a bare point."""
        if name == "GEOMETRYCOLLECTION":
            self._shape(depth + 1)
        elif name == "POLYGON":
            self._body("RING", depth)
        elif name.startswith("MULTI") and (name != "MULTIPOINT" or self._tokens[0] in _OPENERS):
            self._body(name.removeprefix("MULTI"), depth)
        else:
            return self._point()
        return []

    def _point(self) -> list[float]:
        point = []
        while _NUMBER.fullmatch(self._tokens[0]):
            point.append(float(self._tokens.popleft()))
        if len(point) not in self._sizes or not all(map(math.isfinite, point)):
            raise _bad_shape("its points must all have the same number of finite coordinates")
        self._sizes = {len(point)}
        return point

    def _take(self, token: str) -> str:
        return self._tokens.popleft() if self._tokens[0] == token else ""

    def _expect(self, token: str) -> None:
        if (found := self._tokens.popleft()) != token:
            raise _bad_shape(f"{found!r:.40} is out of place" if found else "it ends too soon")


def _bad_shape(why: str) -> Broken:
    return Broken(f"must be well-known text, such as POINT (1 2), but {why}")
