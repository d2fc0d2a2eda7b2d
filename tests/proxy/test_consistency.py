"""The view that a read asks Milvus for, long and shortly after a delivery."""

import pytest

from milvus_queue.milvus.consistency import Delivered, include
from milvus_queue.milvus.proto import common, milvus, pairs

STAMP = 1000 << 40
SECOND = 1000 << 18
STRONG, SESSION, BOUNDED = common.Strong, common.Session, common.Bounded


@pytest.mark.parametrize(
    ("level", "asked", "stamp", "age_s", "expected"),
    [
        (STRONG, 0, STAMP, 0, (STRONG, 0)),
        (SESSION, 1, STAMP, 0, (SESSION, STAMP)),
        (SESSION, STAMP + 9, STAMP, 0, (SESSION, STAMP + 9)),
        (BOUNDED, 2, STAMP, 1, (SESSION, STAMP)),
        (BOUNDED, 2, STAMP, 25, (SESSION, STAMP + 20 * SECOND)),
        (STRONG, 2, STAMP, 25, (SESSION, STAMP + 20 * SECOND)),  # how old SDKs say Bounded
        (BOUNDED, 2, STAMP, 61, (BOUNDED, 2)),
        (SESSION, 1, 0, 1, (STRONG, 0)),
        (SESSION, 1, 0, 61, (BOUNDED, 0)),
        (SESSION, STAMP, 0, 61, (STRONG, 0)),
    ],
)
def test_a_guarantee_covers_the_delivery_and_is_never_lowered(level, asked, stamp, age_s, expected):
    request = milvus.QueryRequest(consistency_level=level, guarantee_timestamp=asked)
    include(request, STRONG, Delivered(stamp, 0), age_s)
    assert (request.consistency_level, request.guarantee_timestamp) == expected


@pytest.mark.parametrize(("flag", "changed"), [("True", False), ("False", True)])
def test_only_an_iterator_keeps_an_older_snapshot(flag, changed):
    request = milvus.SearchRequest(
        use_default_consistency=True, guarantee_timestamp=99, search_params=pairs(iterator=flag)
    )
    assert include(request, BOUNDED, Delivered(STAMP, 0), 0) == changed
