import pytest

from milvus_queue.core import records
from milvus_queue.core.lane import InFlight
from milvus_queue.core.records import Refusal
from milvus_queue.core.state import SESSIONS, State


def write(lane="a", rows=1, session=None, call=0):
    return records.Queued(lane, 0, rows, session, call)


def after(*heads):
    """Records count from 1."""
    state = State()
    assert not state.apply(1, heads)
    return state


def stored(head):
    return head if isinstance(head, tuple) else records.plain(head)


def refusing(seq, rows=None, lane="a"):
    return records.End(lane, seq, refusals=[Refusal(seq, rows, "bad")])


def test_the_end_of_a_pass_settles_its_own_lane_up_to_its_position():
    state = after(write(rows=2), write("b"), write(rows=3), records.End("a", 2))
    fates = [state.fate(lane, seq)[0] for seq, lane in enumerate("aba", 1)]
    assert fates == ["delivered", "pending", "pending"]
    assert (state.pending, state.counters.delivered, state.first_pending("a")) == (4, 2, 3)


def test_only_the_refused_rows_of_a_write_are_dead():
    state = after(write(rows=5), refusing(1, [0, 3]))
    assert state.fate("a", 1) == ("dead", "bad")
    assert (state.dead, state.dead_by_lane, state.counters.delivered) == (2, {"a": 2}, 3)


def test_a_refusal_of_a_cleared_write_makes_no_letter():
    state = after(write(), records.Clear("a", 1), refusing(1))
    assert (state.fate("a", 1)[0], state.dead) == ("cleared", 0)


def test_a_clear_spares_earlier_deliveries_and_later_writes():
    state = after(write(), records.End("a", 1), write(), write(), records.Clear("a", 3))
    assert [state.fate("a", seq)[0] for seq in (1, 3, 4)] == ["delivered", "cleared", "pending"]


def test_a_receipt_follows_its_write_through_retries_to_a_drop():
    heads = [write(), refusing(1), records.Retry(1), write(), refusing(4), records.Drop([4])]
    fates = [after(*heads[:count]).fate("a", 1)[0] for count in (2, 4, 5, 6)]
    assert fates == ["dead", "pending", "dead", "cleared"]


def test_an_empty_lane_is_kept_while_a_call_of_it_may_still_land():
    heads = [write(), records.End("a", late=True), records.Clear("a", 1)]
    assert after(*heads).lanes["a"].late
    assert not after(*heads, records.End("a")).lanes


def test_pausing_or_resuming_everything_overrides_single_lanes():
    heads = [records.Pause("a", True), records.Pause(None, True), records.Pause("b", False)]
    states = [after(*heads[:1]), after(*heads), after(*heads, records.Pause(None, False))]
    paused = [[lane for lane in "abc" if state.is_paused(lane)] for state in states]
    assert paused == [["a"], ["a", "c"], []]


def test_pending_writes_and_dead_letters_are_needed_and_nothing_else():
    state = after(write("b"), write(), write(), write(), refusing(3), write("b"))
    assert (list(state.needed(before=7)), list(state.needed(before=4))) == ([1, 3, 4, 6], [1, 3])


def test_writes_lost_to_damage_are_dead_and_never_delivered():
    state = after(write(rows=2), refusing(1), write(rows=3), write())
    assert state.give_up(1, 3) == 5
    assert [state.fate("a", seq)[0] for seq in (1, 3, 4)] == ["dead", "dead", "pending"]
    assert (state.pending, state.dead) == (1, 0)


def sending_from_an_alias():
    """Write 1 to an alias, 2 to its collection and 3 to the alias; a pass takes the first two."""
    return write("nick"), write("a"), write("nick"), records.Begin("a", 2, False, 1, 7, ("nick",))


def test_a_write_to_an_alias_moves_to_its_collection_when_it_is_sent():
    state = after(*sending_from_an_alias(), records.End("a", failed=2))
    assert {name: [*lane.seqs] for name, lane in state.lanes.items()} == {"nick": [3], "a": [1, 2]}
    assert State.restore(state.checkpoint()).lane_holding("nick", 1) == "a"


def test_it_returns_to_the_alias_if_nothing_was_sent():
    state = after(*sending_from_an_alias(), records.End("a", failed=2, unsent=True))
    assert {name: [*lane.seqs] for name, lane in state.lanes.items()} == {"nick": [1, 3], "a": [2]}
    assert state.lanes["a"].tried == 0


def test_its_receipt_finds_its_fate_under_the_name_that_it_was_given():
    cleared = after(*sending_from_an_alias(), records.End("a"), records.Clear("a", 5))
    assert [cleared.fate("nick", seq)[0] for seq in (1, 3)] == ["cleared", "pending"]
    refused = after(*sending_from_an_alias(), refusing(1))
    assert (refused.fate("nick", 1), refused.dead_by_lane) == (("dead", "bad"), {"nick": 1})


def test_only_the_latest_sessions_are_remembered():
    names = [b"%d" % number for number in range(3 * SESSIONS)]
    state = after(*(write(session=name) for name in names))
    assert state.sessions.keys() >= set(names[-SESSIONS:])
    assert len(state.sessions) <= 2 * SESSIONS


def test_a_checkpoint_holds_the_whole_state():
    state = after(
        *(write(rows=3, session=b"s", call=9), refusing(1, [1]), write(), refusing(3)),
        *(records.Drop([3]), write("b"), records.Clear("b", 6), write("c")),
        *(records.End("c", late=True), records.Begin("c", 8, True), records.Pause("d", True)),
        *(records.Target("http://127.0.0.1:1"), records.Rejected(2)),
    )
    state.give_up(20, 30)
    restored = State.restore(state.checkpoint())
    assert restored.lanes["c"].in_flight == InFlight(8, True)
    for name in vars(state).keys() - {"_appliers"}:
        assert getattr(restored, name) == getattr(state, name), name


@pytest.mark.parametrize(
    "head",
    [
        (),
        (99,),
        records.plain(write())[:3],
        write(lane=7),
        records.Pause(7, True),
        records.Begin("a", 1e30, False),
        write(rows=-1),
        write(rows="1"),
    ],
    ids=repr,
)
def test_a_malformed_head_is_reported_and_queues_nothing(head):
    state = State()
    assert state.apply(1, records.parse([stored(head)])) == [1]
    assert (state.pending, list(state.needed(before=9))) == (0, [])
