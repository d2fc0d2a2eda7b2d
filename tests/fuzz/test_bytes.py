"""Socket frames and journal records."""

from contextlib import suppress

import msgpack
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from milvus_queue.core import ops, records, wire
from milvus_queue.core.state import State
from milvus_queue.store.bodies import decode
from milvus_queue.store.ledger import Ledger
from roll_journal import Commit, Damaged, Kind, MemoryJournal, commit
from tests.fuzz import targets

SCALARS = st.one_of(
    st.integers(-2, 9),
    st.sampled_from([None, True, "", "memories", 2**60, -(2**60)]),  # counters end at 2**64
    st.floats(allow_nan=False),
    st.text(max_size=4),
    st.binary(max_size=4),
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(SCALARS, inner, max_size=3),
    max_leaves=6,
)
EXTENSIONS = st.builds(msgpack.ExtType, st.sampled_from(b"\0fd"), st.binary(max_size=9))


@st.composite
def altered(draw, *sound):
    """One of the `sound` structures, packed, with a member replaced and perhaps a byte too."""
    members = [*draw(st.sampled_from(sound))]
    members[draw(st.integers(0, len(members) - 1))] = draw(VALUES | EXTENSIONS)
    data = msgpack.packb(members)
    if draw(st.integers(0, 3)):
        return data
    place = draw(st.integers(0, len(data)))
    return data[:place] + draw(st.binary(max_size=2)) + data[place + 1 :]


SOUND = {
    targets.frames: ("status", {}),
    targets.items: [{"id": 1}, {"id": 2}],
    targets.write_body: ops.Write(0, "", None, None, 0, 0, {}, [{"id": 1}]),
    targets.stored_commit: Commit(1, 2, 0.0, 0, ["head"], [0], [0]),
}


@pytest.mark.parametrize("target", SOUND, ids=lambda target: target.__name__)
def test_any_bytes_are_read_or_refused(fuzzing, target):
    @fuzzing
    @given(st.binary(max_size=40) | altered(SOUND[target]))
    @example(b"\x91\xc7\0\0")  # an empty extension, which no limit on their length refuses
    def check(data):
        target(data)

    check()


def test_frames_arrive_as_they_were_sent(fuzzing):
    @fuzzing
    @given(st.lists(st.tuples(st.text(min_size=1), VALUES, st.binary())), st.integers(1, 50))
    def check(sent, step):
        stream = b"".join(wire.encode_head(name, given, len(p)) + p for name, given, p in sent)
        reader, found = wire.FrameReader(1 << 20), []
        for place in range(0, len(stream), step):
            reader.feed(stream[place : place + step])
            found += iter(reader.take, None)
        assert (found, reader.buffered) == (sent, 0)

    check()


def test_a_changed_byte_in_a_commit_never_gives_wrong_data(fuzzing):
    @fuzzing
    @given(
        st.lists(st.tuples(SCALARS, st.binary()), min_size=1), st.integers(0), st.integers(1, 255)
    )
    def check(entries, place, mask):
        value = bytearray(commit.encode(1, 1 + len(entries), 0.0, Kind.RECORDS, entries))
        value[place % len(value)] ^= mask
        with suppress(Damaged):
            index = commit.decode(value)
            starts = commit.offsets(value, index)
            found = [commit.record(value, index, starts, n)[2:] for n in range(len(entries))]
            changed = [got for got, sent in zip(found, entries, strict=True) if got != sent]
            assert [body for _, body in changed] == [None]

    check()


def test_floats_stored_without_a_schema_come_back_exactly(fuzzing):
    @fuzzing
    @given(st.lists(st.floats() | st.floats(width=32) | st.integers(0, 1)))
    def check(numbers):
        body = ops.Write(0, "", None, None, 0, 0, {}, [ops.compact_floats({"v": numbers})]).pack()
        assert repr(decode(body).items) == repr([{"v": numbers}])

    check()


HEADS = [
    records.Queued("memories", 0, 1, b"session", 1),
    records.Begin("memories", 1, False),
    records.End("memories", 1, refusals=[(1, None, "refused", False)]),
    records.Clear("memories", 1),
    records.Pause("memories", True),
    records.Drop([1]),
    records.Retry(1),
    records.Target("embedded"),
    records.Rejected(1),
    records.Begin("other", 1, False, 1, 7, ("memories",)),
    records.End("other", unsent=True),
]
HEADS = [*map(records.plain, HEADS)]


def test_any_head_is_applied_or_reported_and_repair_can_write_a_checkpoint(fuzzing):
    @fuzzing
    @given(st.lists(altered(*HEADS), max_size=3))
    def check(packed):
        heads = [HEADS[0]]
        for data in packed:
            with suppress(ValueError, TypeError):
                heads.append(msgpack.unpackb(data, use_list=False, strict_map_key=False))
        ledger, lost = Ledger(MemoryJournal(0)), []
        ledger.apply(Commit(1, 1 + len(heads), 0.0, Kind.RECORDS, heads), on_loss=lost.append)
        for gap in lost:
            ledger.state.give_up(*gap)
        assert State.restore(ledger.state.checkpoint()).pending == ledger.state.pending

    check()
