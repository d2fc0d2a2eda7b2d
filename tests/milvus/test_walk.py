"""The id walk, against servers that page badly."""

import random
import re

import pytest

from milvus_queue.milvus.walk import Walk, WalkFailed


def within(ids, filter):
    bounds = {sign: int(bound) for sign, bound in re.findall(r"id (>|<=) (-?\d+)", filter)}
    return [i for i in ids if i > bounds.get(">", i - 1) and i <= bounds.get("<=", i)]


def walk(ids, choose=lambda found, limit: sorted(found)[:limit], counts=None, page=10, **choices):
    def count(_):
        return counts.pop(0) if counts else len(set(ids))

    return Walk("id", lambda f, limit: choose(within(ids, f), limit), count, page=page, **choices)


def read(walk):
    return [key for page in walk for key in page]


@pytest.mark.parametrize("size", [0, 1, 9, 10, 11, 100])
def test_every_id_comes_once_whatever_the_last_page_holds(size):
    ids = list(range(-5, size - 5))
    assert read(walked := walk(ids)) == ids and walked.report["complete"]


def test_a_short_page_does_not_end_the_walk():
    assert read(walk(range(50), lambda found, _: found[:3])) == list(range(50))


@pytest.mark.parametrize("seed", range(5))
def test_full_pages_in_any_order_are_split_until_nothing_is_missed(seed):
    chance = random.Random(seed)
    ids = chance.sample(range(10_000), 500)
    assert read(walk(ids, lambda found, n: chance.sample(found, min(n, len(found))))) == sorted(ids)


def test_a_server_that_ignores_the_cursor_is_an_error_and_not_a_loop():
    with pytest.raises(WalkFailed, match="does not advance"):
        read(walk(range(50), lambda _, limit: list(range(limit))))


def test_pages_that_never_narrow_hit_the_depth_limit():
    with pytest.raises(WalkFailed, match="splits"):
        read(walk(range(1000), lambda found, limit: found[::-1][:limit]))


@pytest.mark.parametrize("consistency", ["strict", "stable-rows"])
def test_ascending_pages_that_skip_ids_are_never_a_short_answer(consistency):
    with pytest.raises(WalkFailed, match="read 10 ids"):
        read(walk(range(100), lambda found, limit: found[-limit:], consistency=consistency))


def test_an_id_that_comes_twice_is_given_once_or_refused():
    assert read(walk([1, 2, 2, 3])) == [1, 2, 3]
    with pytest.raises(WalkFailed, match="twice"):
        read(walk([1, 2, 2, 3], consistency="stable-rows"))


def test_strict_allows_a_count_that_moved_only_if_the_rows_lie_between():
    walked = walk(range(20), counts=[18, 21])
    assert len(read(walked)) == 20 and not walked.report["complete"]
    with pytest.raises(WalkFailed, match="stable-rows"):
        read(walk(range(20), counts=[21, 22]))


@pytest.mark.parametrize(
    ("counts", "tolerance"), [([2000] * 3, 2), ([2000, 2003, 2001], 7), ([2000, 2500, 2000], 20)]
)
def test_stable_rows_allows_its_tolerance_and_no_more(counts, tolerance):
    choices = {"consistency": "stable-rows", "page": 500}
    read(walked := walk(range(2000 - tolerance), counts=[*counts], **choices))
    assert walked.report["tolerance"] == walked.report["shortfall"] == tolerance
    assert "complete" not in walked.report
    with pytest.raises(WalkFailed, match="short"):
        read(walk(range(1999 - tolerance), counts=[*counts], **choices))


@pytest.mark.parametrize(("limit", "complete"), [(0, False), (10, False), (15, False), (20, True)])
def test_a_limit_is_exact_and_says_whether_it_cut_anything(limit, complete):
    assert read(walked := walk(range(20), limit=limit)) == list(range(limit))
    assert walked.report["complete"] == complete
