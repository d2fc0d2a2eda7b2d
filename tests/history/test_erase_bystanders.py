"""erase takes no one else's row, and exits 0 only if nothing is left: on Lite too."""

from concurrent.futures import ThreadPoolExecutor, wait
from signal import SIGCONT, SIGSTOP

import pytest
from pymilvus import DataType, MilvusException

from milvus_queue.history.erase import erasure, search
from milvus_queue.history.erase.plan import unfinished
from milvus_queue.reads.mirror.manager import directory_of
from tests.history.test_erase import Person, assert_whole, bob, contents, erase
from tests.support.lite import Lite
from tests.support.samples import memory, numbered, numbered_schema
from tests.support.site import Site
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def private_lite(tmp_path_factory):
    """An erasure on Lite looks at the other collections, so it must not meet other modules'."""
    with Lite(tmp_path_factory.mktemp("lite")) as server:
        yield server


# Lite differs in having no collection ids, so only the tests of renames need it each time.
on_lite_too = pytest.mark.parametrize("site", ["standin", "private_lite"], indirect=True)


@pytest.fixture(params=["standin", pytest.param("private_lite", marks=pytest.mark.soak)])
def site(request, daemons, name):
    milvus = request.getfixturevalue(request.param)
    request.addfinalizer(lambda: milvus.drop_all(name))
    return Site(daemons(milvus, port=True), milvus)


@pytest.fixture
def ada(name):
    return Person(name)


@pytest.fixture(params=["_choose_keys", "_shared", "_delete"])
def meanwhile(request, monkeypatch):
    """Do something once, in the middle of an erasure: before each of its looks at Milvus."""
    owner = erasure.Erasure if request.param == "_delete" else search.Search
    real, actions = getattr(owner, request.param), []

    def step(*arguments):
        while actions:
            actions.pop(0)()
        return real(*arguments)

    monkeypatch.setattr(owner, request.param, step)
    return actions.append


def rows_in_history(site, name):
    return [line["row"] for line in site.export("--collection", name) if "row" in line]


@pytest.mark.parametrize("directly", [False, True])
def test_someone_who_takes_a_key_during_the_search_keeps_it(site, name, ada, meanwhile, directly):
    site.deliver(site.milvus.create(name), [ada.row("1"), ada.row("2")])
    his = bob("1", text=name)
    meanwhile(lambda: (site.milvus.admin.upsert if directly else site.deliver)(name, his))
    assert erase(site, name, "--filter", ada.filter)["in_milvus"] == 1
    assert site.milvus.rows(name) == [his] and ada.traces(site.daemon.dir) == []
    if not directly:
        assert_whole(site, name, [his])


def test_someone_elses_dead_letter_under_her_key_is_kept(daemons, standin, name, ada):
    site = Site(daemons(standin), standin)
    site.deliver(standin.create(name), ada.row("1"))
    with standin.faults.refuse_key("1", collection=name):
        site.deliver(name, ada.row("1", rank=2))
        site.deliver(name, his := bob("1", text=name))
    assert erase(site, name, "--filter", ada.filter)["dead_rows"] == 1
    assert standin.rows(name) == [] and ada.traces(site.daemon.dir) == []
    site.run("dead", "retry", "--all", "--force")
    site.queue.flush()
    assert standin.rows(name) == [his]


def test_updates_of_a_row_that_another_host_has_erased_are_named(site, name, ada):
    site.milvus.admin.upsert(site.milvus.create(name), [ada.row("hers"), bob("his")])
    site.deliver(name, bob("gone"))
    site.queue.update(name, {"id": "hers", "text": ada.secret})
    site.queue.update(name, [{"id": key, "rank": 1} for key in ("his", "gone")])
    site.queue.wait(site.queue.delete(name, ids=["gone"]))
    site.milvus.admin.delete(name, ids=["hers"])
    assert erase(site, name, "--filter", ada.filter, code=1)["unowned"] == ["hers"]
    erase(site, name, "--ids", "hers")
    erase(site, name, "--filter", ada.filter)
    assert ada.traces(site.daemon.dir) == [] and site.milvus.rows(name) == [bob("his", rank=1)]


def test_a_second_run_with_the_archive_finds_what_the_first_could_not_reach(
    site, name, ada, tmp_path
):
    archive, guests = tmp_path / "archive", [memory(key, text=ada.secret) for key in "12"]
    site.deliver(site.milvus.create(name), [*guests, bob("3")])
    site.run("prune", "--older-than", "0", "--archive", archive)
    site.queue.update(name, {"id": "1", "user": ada.user})
    site.deliver(name, ada.row("2"))
    erase(site, name, "--filter", ada.filter)
    assert ada.traces(archive)
    assert erase(site, name, "--filter", ada.filter, "--archive", archive)["versions"] == 2
    assert erase(site, name, "--filter", ada.filter, "--archive", archive)["keys"] == 0
    assert ada.traces(site.daemon.dir, archive) == []
    assert_whole(site, name, [bob("3")], "--from", archive)


def test_a_row_that_is_handed_over_during_the_search_is_left_whole(site, name, ada, meanwhile):
    site.deliver(site.milvus.create(name), ada.row("1"))
    meanwhile(lambda: site.queue.wait(site.queue.update(name, {"id": "1", "user": "bob"})))
    assert erase(site, name, "--filter", ada.filter, code=1)["left"] == ["1"]
    assert_whole(site, name, [ada.row("1", user="bob")])


def test_of_the_writes_during_the_search_only_hers_are_erased(site, name, ada, meanwhile):
    site.deliver(site.milvus.create(name), ada.row("1"))
    meanwhile(lambda: site.queue.update(name, {"id": "1", "meta": {"note": ada.secret}}))
    meanwhile(lambda: site.queue.upsert(name, bob("1", text=name)))
    meanwhile(lambda: site.queue.wait(site.queue.delete(name, ids=["1"])))
    erase(site, name, "--filter", ada.filter)
    assert ada.traces(site.daemon.dir) == []
    assert bob("1", text=name) in rows_in_history(site, name)


def test_a_write_that_follows_its_keys_delete_is_kept(site, name, ada, monkeypatch):
    site.deliver(site.milvus.create(name), [ada.row("1"), ada.row("2")])
    monkeypatch.setattr(erasure, "KEYS_IN_A_FILTER", 1)
    real = erasure.partial

    def between_deletes(function, keys):
        if keys == ["2"]:
            site.queue.upsert(name, bob("1", text=name))
        return real(function, keys)

    monkeypatch.setattr(erasure, "partial", between_deletes)
    erase(site, name, "--ids", "1", "2")
    assert ada.traces(site.daemon.dir) == []
    assert_whole(site, name, [bob("1", text=name)])


def test_a_write_between_the_last_look_and_the_delete_waits_for_it(site, name, ada, monkeypatch):
    site.deliver(site.milvus.create(name), ada.row("1"))
    real, writes = search.Search.taken, []

    def look_then_write(*arguments):
        taken = real(*arguments)
        writes.append(threads.submit(site.deliver, name, bob("1", text=name)))
        assert not wait(writes, timeout=0.3).done
        return taken

    monkeypatch.setattr(search.Search, "taken", look_then_write)
    with ThreadPoolExecutor() as threads:
        erase(site, name, "--filter", ada.filter)
    writes[0].result()
    assert_whole(site, name, [bob("1", text=name)])


def rename(site, name, *, directly=True):
    renamed = f"{name}_renamed"
    if directly:
        site.daemon.signal(SIGSTOP)  # Lite's rename goes wrong if the daemon calls meanwhile
        try:
            site.milvus.admin.describe_collection(name)  # behind any call that was on its way
            site.milvus.admin.rename_collection(name, renamed)
        finally:
            site.daemon.signal(SIGCONT)
    else:
        site.daemon.milvus_client().rename_collection(name, renamed)
    site.milvus.admin.load_collection(renamed)
    return renamed


@pytest.mark.parametrize("directly", [False, True])
@pytest.mark.parametrize("updated", [False, True])
@on_lite_too
def test_a_renamed_collection_keeps_its_history_when_the_key_is_erased_under_its_old_name(
    site, name, ada, directly, updated
):
    eve = Person(f"eve-{name}")
    site.deliver(site.milvus.create(name), eve.row("1", rank=0))
    site.deliver(name, eve.row("1"))
    renamed = rename(site, name, directly=directly)
    if updated:
        site.queue.wait(site.queue.update(renamed, {"id": "1", "rank": 7}))
    site.deliver(site.milvus.create(name), ada.row("1"))
    assert erase(site, name, "--ids", "1")["versions"] == 1
    assert ada.traces(site.daemon.dir) == []
    assert site.run("export").stdout.count(eve.secret) == 2
    assert site.milvus.rows(renamed) == [eve.row("1", rank=7 if updated else None)]


@pytest.mark.parametrize("by", ["--ids", "--filter"])
@pytest.mark.parametrize("name_is_reused", [False, True])
@on_lite_too
def test_what_was_written_before_a_direct_rename_is_erased(site, name, ada, by, name_is_reused):
    site.deliver(site.milvus.create(name), [ada.row("1"), ada.row("2")])
    site.queue.delete(name, filter=f'{ada.filter} and id == "2"')
    site.deliver(name, bob("3", text=name))
    renamed = rename(site, name)
    if name_is_reused:
        site.deliver(site.milvus.create(name), bob("1", text=name))
    erase(site, renamed, by, *(["1", "2"] if by == "--ids" else [ada.filter]))
    assert ada.traces(site.daemon.dir) == []
    assert site.milvus.rows(renamed) == [bob("3", text=name)]
    assert site.run("export").stdout.count(f'"text":"{name}"') == 1 + name_is_reused


@pytest.mark.parametrize("name_is_reused", [False, True])
@on_lite_too
def test_what_no_row_ties_to_the_renamed_collection_is_named(site, name, ada, name_is_reused):
    site.milvus.create(name)
    if name_is_reused:
        site.deliver(name, bob("2", text=name))
    site.deliver(name, ada.row("1"))
    site.queue.wait(site.queue.delete(name, ids=["1"]))
    renamed = rename(site, name)
    if name_is_reused:
        site.milvus.create(name)
    if site.milvus.kind == "lite":
        said = site.run("erase", renamed, "--filter", ada.filter, "--yes", code=1).stdout
        assert f"Left 1 write under the name {name}," in said
        erase(site, name if name_is_reused else site.milvus.create(name), "--filter", ada.filter)
    erase(site, renamed, "--filter", ada.filter)
    assert ada.traces(site.daemon.dir) == []


@on_lite_too
def test_a_copy_an_alias_and_a_neighbour_are_not_taken_for_renames(site, name, ada):
    copy, other = (site.milvus.create(f"{name}_{word}") for word in ("copy", "other"))
    site.milvus.admin.create_alias(site.milvus.create(name), f"{name}_alias")
    site.deliver(other, bob("1", text=name))
    site.deliver(name, [bob("2", text=name), ada.row("1")])
    site.milvus.admin.upsert(copy, [bob("2", text=name), ada.row("1")])
    assert erase(site, copy, "--ids", "1", "2")["versions"] == 0
    site.milvus.admin.upsert(copy, ada.row("1"))
    site.milvus.admin.release_collection(other)
    assert erase(site, name, "--ids", "1")["versions"] == 1
    # The copy still has her row, and so may the copy's mirror.
    assert ada.traces(site.daemon.dir / "segments", directory_of(site.daemon.dir, name)) == []
    assert rows_in_history(site, other) == [bob("1", text=name)]


def test_a_neighbour_that_may_be_the_renamed_one_must_be_loaded(private_lite, daemons, name, ada):
    site = Site(daemons(private_lite), private_lite)
    site.deliver(site.milvus.create(name), ada.row("1"))
    site.milvus.admin.release_collection(renamed := rename(site, name))
    said = site.run("erase", site.milvus.create(name), "--ids", "1", "--yes", code=65).stderr
    assert f"load {renamed}" in said
    site.milvus.admin.load_collection(renamed)
    assert erase(site, name, "--ids", "1")["renamed_to"] == [renamed]
    assert ada.secret in site.run("export").stdout


@on_lite_too
def test_a_neighbour_may_have_other_types_in_fields_of_the_same_name(site, name):
    for collection, kind, value in ((f"{name}_other", "VARCHAR", "x"), (name, "FLOAT", 2.0)):
        (schema := numbered_schema()).add_field("score", DataType[kind], max_length=8)
        site.deliver(site.milvus.create(collection, schema), numbered(1, score=value))
    assert erase(site, name, "--filter", "score > 1")["versions"] == 1
    assert rows_in_history(site, f"{name}_other") == [numbered(1, score="x")]


def holds(site, text):
    files = (path for path in site.daemon.dir.rglob("*") if path.is_file())
    return any(text.encode() in contents(path) for path in files if path.suffix != ".log")


@pytest.mark.parametrize("filter", ['user == "{}', 'user == {}"', "user == 'it's {}'"])
def test_a_refused_filter_with_a_bad_quote_is_blanked(site, name, ada, filter):
    site.deliver(site.milvus.create(name), [ada.row("1"), bob("2")])
    with pytest.raises(MilvusException):
        site.daemon.milvus_client().delete(name, filter=filter.format(ada.user))
    assert holds(site, filter.format(ada.user))
    assert erase(site, name, "--ids", "1")["filters"] == 1
    assert ada.traces(site.daemon.dir) == []
    assert_whole(site, name, [bob("2")])


@pytest.mark.parametrize(
    ("selection", "filter", "value"),
    [
        (["--ids", "1"], 'text >= "diagnosis-x" and text < "e"', "diagnosis-x"),
        (["--filter", "user_id == 4711"], "user_id == 4711", "== 4711"),
        (["--filter", "user_id == 4711"], "user_id >= 4711 and rank == 3", ">= 4711"),
        (["--ids", "1"], "user_id in [4711, 5000]", "[4711"),
        (["--ids", "1"], 'meta["phone"] > 4915112345678', "4915112345678"),
        (["--ids", "1"], 'meta["ada@example.com"] == 2', "ada@example.com"),
    ],
)
def test_a_filter_that_took_no_one_else_goes_with_its_value(site, name, selection, filter, value):
    meta = {"phone": 4915112345678, "ada@example.com": 1}
    his = bob("2", user_id=1, rank=4711)
    hers = memory("1", text="diagnosis-x", user_id=4711, meta=meta)
    site.deliver(site.milvus.create(name), [hers, his])
    site.queue.wait(site.queue.delete(name, filter=filter))
    assert holds(site, value)
    assert erase(site, name, *selection)["filters"] == 1
    assert not holds(site, value)
    assert_whole(site, name, [his])


def test_a_filter_that_took_others_too_is_named_until_they_are_erased(site, name):
    rows = [bob(str(number), user_id=number) for number in (1, 4711, 4712)]
    site.deliver(site.milvus.create(name), rows)
    site.queue.wait(receipt := site.queue.delete(name, filter="user_id in [4711, 4712]"))
    for _ in range(2):
        assert erase(site, name, "--ids", "4711", code=1)["filter_seqs_left"] == [receipt.seq]
    site.run("audit", name)
    erase(site, name, "--ids", "4712")
    erase(site, name, "--ids", "4711")
    assert not holds(site, "4711, 4712") and not unfinished(site.daemon.dir)
    assert_whole(site, name, rows[:1])


def test_names_and_common_values_in_filters_are_not_personal(site, name, ada):
    hers = ada.row("1", rank=1, year=2024, kind="important", meta={"user_id": 7, "canada": "x"})
    others = [bob("2", rank=2, year=2020, meta={"user_id": 8}), bob("3", kind="important")]
    site.deliver(site.milvus.create(name), [hers, *others])
    for filter in ('meta["user_id"] == 8', "rank > 1", "year < 2024", 'kind >= "important"'):
        site.queue.wait(site.queue.delete(name, filter=filter))
    assert erase(site, name, "--filter", f"{ada.filter} and rank == 1")["filters"] == 0


def test_a_small_number_is_personal_only_where_a_field_must_equal_it(shared, name):
    rows = [bob(str(number), tags=[number]) for number in (6, 7, 8)]
    shared.deliver(shared.milvus.create(name), rows)
    for filter in ("tags[0] == 6", "tags[0] > 7", "tags[0] == 7"):
        shared.queue.wait(shared.queue.delete(name, filter=filter))
    assert erase(shared, name, "--filter", "tags[0] == 7")["filters"] == 1
    left = [line["filter"] for line in shared.export("--collection", name) if "filter" in line]
    assert left[:2] == ["tags[0] == 6", "tags[0] > 7"] and "7" not in left[2]


def test_a_filter_that_is_written_during_the_search_is_blanked(site, name, ada, meanwhile):
    site.deliver(site.milvus.create(name), [ada.row("1"), bob("2")])
    meanwhile(lambda: site.queue.delete(name, filter=f"{ada.filter} and rank == 9"))
    erase(site, name, "--filter", ada.filter)
    assert ada.traces(site.daemon.dir) == []


def test_a_dead_filter_that_is_blanked_whole_is_dropped(own, name, ada):
    own.deliver(own.milvus.create(name), [ada.row("1"), bob("2")])
    with own.milvus.faults.fail(1100, method="Delete"):
        own.queue.wait(own.queue.delete(name, filter=f'user >= "{ada.user}"'))
    assert erase(own, name, "--filter", ada.filter)["dead_rows"] == 1
    assert ada.traces(own.daemon.dir) == [] and own.json("dead", "list") == []
    assert_whole(own, name, [bob("2")])


def test_a_row_that_only_the_mirror_still_has_is_erased(site, name, ada):
    site.milvus.admin.upsert(site.milvus.create(name), [ada.row("1"), bob("2")])
    site.queue.get(name, "2")
    wait_until(lambda: ada.traces(site.daemon.dir))
    site.milvus.admin.delete(name, ids=["1"])  # as another host's erase would
    site.run("erase", name, "--filter", ada.filter, "--yes")
    assert ada.traces(site.daemon.dir) == []
    assert site.daemon.status()["mirrors"][name]["rows"] == 1


@on_lite_too
def test_the_mirror_of_an_earlier_name_is_erased(site, name, ada):
    site.queue.upsert(site.milvus.create(name), [ada.row("1"), bob("2")])
    wait_until(lambda: "rows.db" in ada.traces(site.daemon.dir))
    site.run("erase", rename(site, name), "--filter", ada.filter, "--yes")
    assert ada.traces(site.daemon.dir) == []
