"""The harness's verdict, on outcomes that are made up. This needs no framework."""

from tests.frameworks.harness import STORY, Outcome, worse

TEA = ("notes", "tea")


def outcome(tea, found=("tea_v2",), failing=(), dead=0):
    answers = [
        {"error": "away"} if method in failing else {"result": list(found)}
        for _, method, *_ in STORY
    ]
    return Outcome(answers, {TEA: tea} if tea else {}, dead)


IDEAL = outcome(["2"])
STALE = outcome(["1"], ["tea_v1"], failing=["replace"])


def test_the_ideal_outcome_and_the_direct_one_are_not_worse():
    assert worse(IDEAL, STALE, IDEAL) == worse(STALE, STALE, IDEAL) == []


def test_neither_version_or_both_is_worse_than_the_old_one():
    for versions in (None, ["1", "2"], ["2", "2"]):
        [way] = worse(outcome(versions), STALE, IDEAL)
        assert f"in Milvus has versions {versions}" in way


def test_a_failed_step_a_stale_search_and_a_dead_letter_are_each_worse():
    assert "works directly" in worse(outcome(["2"], failing=["remove"]), IDEAL, IDEAL)[0]
    assert "in a search" in worse(outcome(["2"], ["tea_v1"]), IDEAL, IDEAL)[0]
    assert worse(outcome(["2"], dead=1), IDEAL, IDEAL) == ["1 rows are dead letters"]
