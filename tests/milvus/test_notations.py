"""Validation takes the times and shapes that Milvus parses, and no others.

The times follow the layouts of Milvus's `ParseTimeTz`; the shapes, the grammar of well-known text.
"""

import pytest

from milvus_queue.milvus.fields.base import Broken
from milvus_queue.milvus.fields.notations import Geometry, Timestamp

SQUARE = "(0 0, 0 1, 1 1, 0 0)"

GOOD_TIMES = [
    "2027-01-01T10:00:00Z",
    "2027-01-01T10:00:00.123456789+14:00",
    "2027-01-01T10:00:00,5-12:00",
    "2027-01-01T10:00:00",
    "2027-01-01 10:00:00",
    "2027-01-01 10:00:00Z",
    "2027-01-01 10:00:00+05:30",
    "2027-01-01 10:00:00.5+08",
]
BAD_TIMES = [
    "2027-01-01",
    "2027-01-01T10:00Z",
    "20270101T100000Z",
    "2027-W01-1T10:00:00Z",
    "2027-01-01T10:00:00+0800",
    "2027-01-01T10:00:00+08",
    "2027-01-01T10:00:00+14:01",
    "2027-01-01T10:00:00-13:00",
    "2027-01-01T10:00:00+00:53:28",
    "2027-01-01t10:00:00z",
    "2027-02-30T10:00:00Z",
    "2027-01-01T10:00:60Z",
    "2027-01-01T10:00:00Z\n",
    1_800_000_000,
]
GOOD_SHAPES = [
    "POINT (1 2)",
    " point(-1.5e3 +.5) ",
    "POINT Z (1 2 3)",
    "POINTZM(1 2 3 4)",
    "POINT EMPTY",
    "LINESTRING (0 0, 1 1)",
    f"POLYGON ({SQUARE}, {SQUARE})",
    "MULTIPOINT (1 2, (3 4), EMPTY)",
    "MULTILINESTRING ((0 0, 1 1), (2 2, 3 3))",
    f"MULTIPOLYGON (({SQUARE}), EMPTY)",
    "GEOMETRYCOLLECTION (POINT (1 2), GEOMETRYCOLLECTION EMPTY)",
]
BAD_SHAPES = [
    "",
    "POINT",
    "POINT ()",
    "POINT (1)",
    "POINT (1, 2)",
    "POINT (1 2, 3 4)",
    "POINT (a b)",
    "POINT (1 1e999)",
    "POINT Z (1 2)",
    "POINT (1 2",
    "POINT (1 2))",
    "LINESTRING (0 0)",
    "LINESTRING (0 0, 1 1 1)",
    "POLYGON (0 0, 0 1, 1 1, 0 0)",
    "POLYGON ((0 0, 0 1, 1 1, 1 0))",
    "POLYGON ((0 0, 1 1, 0 0))",
    "MULTIGEOMETRYCOLLECTION EMPTY",
    "SRID=4326;POINT (1 2)",
    "GEOMETRYCOLLECTION (" * 2000,
    b"POINT (1 2)",
]


@pytest.mark.parametrize(
    ("notation", "good", "bad"),
    [(Timestamp(), GOOD_TIMES, BAD_TIMES), (Geometry(), GOOD_SHAPES, BAD_SHAPES)],
    ids=["times", "shapes"],
)
def test_good_text_is_kept_as_it_is_and_bad_text_is_refused(notation, good, bad):
    assert [*map(notation.check, good)] == good
    for text in bad:
        with pytest.raises(Broken, match="such as"):
            pytest.fail(f"{notation.check(text)!r} was accepted")
