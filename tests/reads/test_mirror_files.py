"""The mirror's files, and searching them, with no daemon."""

import os
import random
import sqlite3
from math import inf

import numpy as np
import pytest

from milvus_queue.milvus.filters.matcher import Filter
from milvus_queue.reads.evaluator.nearest import best, ranking
from milvus_queue.reads.evaluator.rows import Matrix, Stored, squared_lengths
from milvus_queue.reads.evaluator.targets import Target
from milvus_queue.reads.mirror.store import Header, MirrorDamaged, Store
from tests.support.samples import memories_schema, memory
from tests.support.schemas import schema_of

SCHEMA = schema_of(memories_schema(max_text=9000))


def stored(key, **fields):
    row = memory(key, **fields)
    return Stored(key, row | {"vector": np.float32(row["vector"]).tobytes()}, "_default")


def opened(directory):
    store = Store(directory, SCHEMA)
    try:
        store.verify()
    except BaseException:
        store.close()
        raise
    return store


def contents(store):
    return store.get(found.key for _, found in store.scan(Filter("", SCHEMA), ordered=False))


@pytest.fixture
def rows(tmp_path):
    rows = {key: stored(key) for key in (f"key {n}" for n in range(200))}
    store = opened(tmp_path)
    with store.changing():
        store.put([*rows.values()])
    store.close()
    return rows


def test_a_change_that_is_cut_short_leaves_the_rows_as_they_were(tmp_path, rows):
    store = opened(tmp_path)
    with pytest.raises(KeyboardInterrupt), store.changing():
        store.remove(["key 1", "key 2"])
        store.put([stored("key 3", vector=[9, 9, 9, 9]), stored("new")])
        raise KeyboardInterrupt
    store.close()
    assert contents(opened(tmp_path)) == rows
    assert np.float32([9, 9]).tobytes() not in (tmp_path / "vectors").read_bytes()


@pytest.mark.parametrize("file", ["rows.db", "vectors"])
def test_damage_is_found_or_is_harmless(tmp_path, rows, file):
    dice, found = random.Random(1), 0
    sound = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for trial in range(60):
        data = bytearray(sound[tmp_path / file])
        at = dice.randrange(len(data))
        data[at:] = b"" if trial % 6 == 0 else bytes([data[at] ^ 1 << trial % 8]) + data[at + 1 :]
        for path, content in (sound | {tmp_path / file: data}).items():
            path.write_bytes(content)
        try:
            store = opened(tmp_path)
        except (MirrorDamaged, sqlite3.Error):
            found += 1
        else:
            assert contents(store) == rows or store.header == Header()  # an empty file is a new one
            store.close()
    assert found > 20


def test_a_file_that_is_cut_while_it_is_open_is_not_read(tmp_path, rows):
    store = opened(tmp_path)
    os.truncate(tmp_path / "vectors", 0)
    with pytest.raises(MirrorDamaged, match="another program"):
        store.require_untouched()


def test_no_byte_of_a_removed_or_replaced_row_is_left_after_a_scrub(tmp_path):
    store, dice, secret = opened(tmp_path), random.Random(2), [1234.5] * 4
    for turn in range(20):
        with store.changing():
            store.put(
                [stored(f"SECRET {dice.random()}", vector=secret) for _ in range(20)]
                + [stored(f"{turn} {n}", text="SECRET" * dice.randrange(1500)) for n in range(20)]
            )
    keys = [*contents(store)]
    with store.changing():
        store.remove(key for key in keys if "SECRET" in key)
        store.put(kept := [stored(key) for key in keys if "SECRET" not in key])
    store.scrub()
    left = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert b"SECRET" not in left and np.float32(secret).tobytes() not in left
    store.close()
    assert contents(opened(tmp_path)) == {row.key: row for row in kept}


def test_rewriting_rows_does_not_grow_the_files(tmp_path, rows):
    store, sizes = opened(tmp_path), []
    for turn in range(6):
        with store.changing():
            store.put([stored(key, vector=[turn, 1, 2, 3]) for key in rows])
        sizes.append(sum(path.stat().st_size for path in tmp_path.iterdir()))
    assert sizes[-1] <= sizes[1] * 1.1


@pytest.mark.parametrize("metric", ["L2", "IP", "COSINE"])
@pytest.mark.parametrize("offset", [0, 1000])  # far from the origin, float32 cannot rank them
@pytest.mark.parametrize("one_in", [1, 50, 4000])
def test_the_nearest_rows_are_those_of_exact_arithmetic(metric, offset, one_in):
    dice = np.random.default_rng(3)
    vectors = (dice.normal(size=(5001, 32)) + offset).astype(np.float32)
    vector, rows = vectors[-1], vectors[:-1]
    wide, wanted = rows.astype(np.float64), vector.astype(np.float64)
    costs = np.float32(
        {
            "L2": ((wide - wanted) ** 2).sum(axis=1),
            "IP": -wide @ wanted,
            "COSINE": -wide @ wanted / np.linalg.norm(wide, axis=1) / np.linalg.norm(wanted),
        }[metric]
    )
    target = Target("vector", metric, None, -inf, inf, -1, False, None, "")
    matrix = Matrix(rows, squared_lengths(rows))
    ranked = ranking(matrix, None, target, vector)
    slots, found = best(ranked, target, 10, lambda slots: slots[slots % one_in == 0])
    assert sorted(found)[:10] == sorted(costs[::one_in])[:10]
    assert list(found) == list(costs[slots])


def test_an_integer_of_any_length_is_kept(tmp_path):
    store, long = opened(tmp_path), stored("a", meta={"n": [10**30]}, more=-(2**64))
    with store.changing():
        store.put([long])
    assert store.get(["a"]) == {"a": long}


def test_lookups_of_every_length_share_a_few_compiled_statements(tmp_path, rows):
    store, keys, compiled = opened(tmp_path), [*rows], []
    # SQLite asks its authorizer only while it compiles a statement.
    store._db.set_authorizer(lambda action, *_: compiled.append(action) or sqlite3.SQLITE_OK)
    for count in range(len(keys) + 1):
        assert len(store.slots_of(keys[:count])) == count
    assert 0 < compiled.count(sqlite3.SQLITE_SELECT) <= 10
