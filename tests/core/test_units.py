"""Durations, sizes and times."""

import time
from datetime import UTC, datetime

import pytest

from milvus_queue.core.units import duration, moment, size

NOW = 1_800_000_000.0


@pytest.fixture(autouse=True)
def central_european_time(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("7d", 604_800),
        ("7 Days", 604_800),
        ("1w", 604_800),
        (" 90 min ", 5400),
        ("1h30m", 5400),
        ("1.5 hrs", 5400),
        ("250ms", 0.25),
        ("15", 15),
    ],
)
def test_durations_as_people_type_them(text, seconds):
    assert duration(text) == seconds


@pytest.mark.parametrize(
    "text", ["", "1M", "1 month", "-5s", "1,5h", "1h30", "1:30", "inf", "9" * 400]
)
def test_an_unclear_duration_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match="90 min"):
        duration(text)


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("20GB", 20e9),
        ("20 gb", 20e9),
        ("20G", 20e9),
        ("1.5GiB", 3 << 29),
        ("2Mi", 2 << 20),
        ("0", 0),
    ],
)
def test_sizes_as_people_type_them(text, count):
    assert size(text) == count


@pytest.mark.parametrize("text", ["", "20", "1,5GB", "-1GB", "20%", "20 gigs", "20Gbit"])
def test_an_unclear_size_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match="20GB"):
        size(text)


@pytest.mark.parametrize(
    "text",
    [
        "2027-01-01 10:00",
        "2027-01-01T09:00:00Z",
        "2027-01-01t09:00z",
        "2027-01-01 09:00 UTC",
        "2027-01-01 04:00:00 -0500",
        "2027-01-01T14:30:00.000+05:30",
        "20270101T090000Z",
    ],
)
def test_a_time_is_local_unless_it_has_a_zone(text):
    assert moment(text, NOW) == datetime(2027, 1, 1, 9, tzinfo=UTC).timestamp()


def test_a_duration_is_that_long_ago():
    assert [moment(text, NOW) for text in ("2h", "2h ago", "now")] == [NOW - 7200] * 2 + [NOW]


@pytest.mark.parametrize(
    "text",
    [
        "01/02/2027",
        "10:00",
        "1801011200000",  # milliseconds since 1970, which also spell a day in 1801
        "2027-01-01+01:00",
        "2027-01-01 10:00 EST",
        "2027-02-30",
        "2027-10-31 02:30",  # it comes twice
        "2027-03-28 02:30",  # it never comes
    ],
)
def test_an_unclear_time_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match="like"):
        moment(text, NOW)
