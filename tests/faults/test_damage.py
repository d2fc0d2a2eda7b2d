"""Damage as an operator meets it: a refusal with the next step, and a repair that works."""

import json
import os
import signal
from pathlib import Path

import msgpack
import pytest

import roll_journal.commit
from milvus_queue import OutcomeUnknown
from milvus_queue.core import records
from milvus_queue.core.ops import Op, Write
from roll_journal.tail import tail_of
from tests.faults.journals import make_journal, upsert
from tests.journal.helpers import contents, flip, segments
from tests.support.samples import memory
from tests.support.waiting import wait_until


@pytest.fixture
def daemon(daemons, standin):
    standin.create("memories")
    made = daemons(standin, start=False)
    yield made
    assert "Traceback" not in made.log_text()


def refusal(daemon, *args):
    """The exit code of a start that must fail, and the reason that it gave."""
    code = daemon.start(*args, wait=False).wait(60)
    return code, daemon.logs("cannot serve")[-1]["reason"]


def report(daemon, *command, code=0):
    done = daemon.cli(*command, "--json")
    assert (done.returncode, "Traceback" in done.stderr) == (code, False), done.stderr
    return json.loads(done.stdout)


def delivered(daemon, standin):
    daemon.start().wait_drained()
    return "".join(standin.by_key("memories"))


def three_segments(daemon):
    make_journal(daemon, *([upsert(key) for key in keys] for keys in ("ab", "cd", "ef")))
    return segments(daemon.dir)


HARMS = {
    "a missing segment": (lambda paths: paths[1].unlink(), "abef"),
    "the newest missing": (lambda paths: paths[2].unlink(), "abcd"),
    "the newest truncated": (lambda paths: os.truncate(paths[2], 5000), "abcdef"),
    "the tail missing": (lambda paths: tail_of(paths[2]).unlink(), "abcd"),
    "an empty segment": (lambda paths: os.truncate(paths[0], 0), "cdef"),
    "a flipped meta page": (lambda paths: flip(paths[1], 16), "abcdef"),
    "an empty next segment": (
        lambda paths: paths[2].with_name("20300101-0000.000000000011.lmdb").touch(),
        "abcdef",
    ),
    "a next segment of zeros": (
        lambda paths: (
            paths[2].with_name("20300101-0000.000000000011.lmdb").write_bytes(bytes(9000))
        ),
        "abcdef",
    ),
}


ALIKE = ("an empty segment", "a next segment of zeros")  # to others, so left to the long run


@pytest.mark.parametrize(
    "harm", [pytest.param(harm, marks=[pytest.mark.soak] * (harm in ALIKE)) for harm in HARMS]
)
def test_damage_stops_the_start_until_a_repair_saves_the_rest(daemon, standin, harm):
    do_harm, survivors = HARMS[harm]
    do_harm(three_segments(daemon))
    before = contents(daemon.dir / "segments")
    code, reason = refusal(daemon)
    assert (code, "milvus-queue repair" in reason) == (os.EX_DATAERR, True)
    assert (contents(daemon.dir / "segments"), standin.calls) == (before, [])
    assert report(daemon, "verify", code=1)["problems"]

    repaired = report(daemon, "repair", "--yes")
    assert repaired["pending"] == len(survivors)
    assert repaired["lost"] or len(survivors) == 6
    kept = contents(daemon.dir / "segments")
    assert all(kept[Path(path)] in before.values() for path in repaired["originals"])
    assert report(daemon, "replay", "--full")["pending"] == len(survivors)
    assert delivered(daemon, standin) == survivors


def test_a_missing_segment_is_named_by_its_range_and_can_be_put_back(daemon, standin):
    path = three_segments(daemon)[1]
    saved = path.read_bytes()
    path.unlink()
    assert "records 5-7 " in refusal(daemon)[1]
    assert daemon.cli("repair").returncode != 0  # it gives nothing up without consent
    path.write_bytes(saved)
    assert delivered(daemon, standin) == "abcdef"


def test_a_sound_record_with_an_invalid_head_is_set_aside_by_repair(daemon, standin):
    make_journal(daemon, [upsert("a"), ((0, "memories"), b""), upsert("b")])
    code, reason = refusal(daemon)
    assert (code, "records 4-4 " in reason) == (os.EX_DATAERR, True)
    assert report(daemon, "repair", "--yes")["lost"] == [[4, 4]]
    assert report(daemon, "replay", "--full")["pending"] == 2
    assert report(daemon, "verify")["ok"]
    assert delivered(daemon, standin) == "ab"


def test_damaged_and_invalid_bodies_become_dead_letters_between_good_writes(daemon, standin):
    good = Write(Op.UPSERT, "", None, None, 0, 0, {}, [memory("x")])
    wrong = [{"items": []}, {"items": [7]}, {"vectors": 3}, {"partition": [1]}, {"op": 9}]
    invalid = [b"\xc1", msgpack.packb([1, 2]), *(good._replace(**how).pack() for how in wrong)]
    entries = [upsert("x", text="soon to rot"), *(upsert("x", body) for body in invalid)]
    make_journal(daemon, [upsert("a"), *entries, upsert("b")], [])
    flip(segments(daemon.dir)[0], b"soon to rot")
    assert "record 4 " in report(daemon, "verify", code=1)["problems"][0]
    assert delivered(daemon, standin) == "ab"
    assert daemon.status()["dead"] == len(entries)
    assert "fails its checksum" in daemon.cli("dead", "list").stdout


def test_a_lost_checkpoint_and_catalog_cost_nothing(daemon, standin):
    three_segments(daemon)
    for name in ("checkpoint", "catalog"):
        (daemon.dir / name).write_bytes(bytes(300))
    assert delivered(daemon, standin) == "abcdef"


def test_a_later_format_is_refused_untouched_even_by_repair(daemon, monkeypatch):
    monkeypatch.setattr(roll_journal.commit, "FORMAT_VERSION", roll_journal.FORMAT_VERSION + 1)
    three_segments(daemon)
    before = contents(daemon.dir / "segments"), (daemon.dir / "checkpoint").read_bytes()
    code, reason = refusal(daemon)
    assert (code, "run the release that wrote it" in reason) == (os.EX_DATAERR, True)
    assert daemon.cli("repair", "--yes").returncode == os.EX_DATAERR
    assert (contents(daemon.dir / "segments"), (daemon.dir / "checkpoint").read_bytes()) == before


def test_replay_verify_and_a_needless_repair_change_nothing_and_call_nothing(daemon, standin):
    three_segments(daemon)
    before = contents(daemon.dir)
    latest, full = report(daemon, "replay"), report(daemon, "replay", "--full")
    assert (latest["tag"], latest["pending"]) == ("discard", 6)
    assert latest | {"replay": 0} == full | {"replay": 0}
    assert report(daemon, "verify")["ok"]
    assert report(daemon, "repair", "--yes")["lost"] == []
    assert (contents(daemon.dir), standin.calls) == (before, [])


def test_with_the_daemon_down_every_command_sees_the_tail(daemon, tmp_path):
    delivery = records.End("memories", 4), b""
    make_journal(daemon, [upsert("a"), upsert("b", text="in the tail alone"), delivery])
    [segment] = segments(daemon.dir)
    assert b"in the tail alone" not in segment.read_bytes()
    assert report(daemon, "verify")["records"] == report(daemon, "segments")[0]["last"] == 5
    assert "in the tail alone" in daemon.cli("export").stdout
    pruned = report(daemon, "prune", "--keep-size", "0B", "--archive", tmp_path / "archive")
    assert pruned["removed"] == [segment.name]
    assert b"in the tail alone" in (tmp_path / "archive" / segment.name).read_bytes()
    assert not any(b"in the tail alone" in data for data in contents(daemon.dir).values())


def test_verifying_a_directory_with_no_segments_is_not_a_pass(daemon, tmp_path):
    assert daemon.cli("verify", "--from", tmp_path).returncode == os.EX_NOINPUT


def test_a_running_daemon_has_its_directory_to_itself(daemon, daemons, standin):
    client = daemon.start().client()
    code, reason = refusal(daemons(standin, directory=daemon.dir, start=False))
    assert code == os.EX_TEMPFAIL
    assert str(daemon.dir) in reason and f"process {daemon.pid}" in reason
    for command in (["repair", "--yes"], ["replay"]):
        assert "stop it first" in daemon.cli(*command).stderr
    assert client.wait(client.upsert("memories", memory("a")), timeout=30).state == "delivered"
    assert report(daemon, "verify")["ok"]


def test_another_milvus_gets_the_backlog_only_with_retarget(daemon, standin, standins):
    three_segments(daemon)
    other = standins()
    other.create("memories")
    daemon.milvus = other.uri
    code, reason = refusal(daemon)
    assert (code, other.calls) == (os.EX_CONFIG, [])
    assert standin.uri in reason and "--retarget" in reason
    daemon.start("--retarget").wait_drained()
    daemon.kill()
    assert (delivered(daemon, other), standin.calls) == ("abcdef", [])


def test_the_live_segment_removed_under_the_daemon_is_put_back(daemon, standin):
    standin.stop()
    client = daemon.start().client()
    client.upsert("memories", memory("a"))
    segments(daemon.dir)[-1].unlink()
    wait_until(lambda: daemon.logs("the live segment was removed, and has been put back"), 30)
    client.upsert("memories", memory("b"))
    segments(daemon.dir)[-1].unlink()
    try:
        client.upsert("memories", memory("c"))
    except OutcomeUnknown:
        client.upsert("memories", memory("c"))
    daemon.kill()
    standin.start()
    assert delivered(daemon, standin) == "abc"


def test_a_needed_segment_removed_under_the_daemon_holds_its_lane_until_it_is_back(daemon, standin):
    path = three_segments(daemon)[1]
    saved = path.read_bytes()
    standin.stop()
    daemon.start()
    path.unlink()
    wait_until(lambda: "records 5-7 are still needed" in str(daemon.status()["problems"]), 30)
    standin.start()
    wait_until(lambda: "repair" in str(daemon.status()["collections"]), 30)
    assert not set(standin.by_key("memories")) & set("ef")
    path.write_bytes(saved)
    daemon.wait_drained()
    assert "".join(standin.by_key("memories")) == "abcdef"


def test_sigterm_during_replay_ends_it_at_once_and_changes_nothing(daemon, standin):
    three_segments(daemon)
    before = contents(daemon.dir / "segments")
    copy = daemon.dir / "checkpoint"
    copy.unlink()
    os.mkfifo(copy)  # a replay that reads this never ends by itself
    daemon.start(wait=False)
    wait_until(lambda: daemon.logs("replaying the journal"), 60)
    daemon.signal(signal.SIGTERM)
    assert daemon.wait(20) == 0
    assert (contents(daemon.dir / "segments"), standin.calls) == (before, [])
