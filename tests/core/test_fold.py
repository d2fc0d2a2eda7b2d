import random
from itertools import repeat

import pytest

from milvus_queue.core.fold import Fold
from milvus_queue.core.ops import Op
from milvus_queue.core.reducer import Scope

ANYWHERE = Scope()


def add(fold, op, rows, scope=ANYWHERE, seq=1, size=10):
    keys = [row["id"] for row in rows]
    origins = [(seq, place) for place in range(len(rows))]
    fold.add(op, scope, keys, repeat({}) if op == Op.DELETE else rows, origins, size)


def apply(table, op, scope, key, row):
    """One row, as Milvus takes it. A delete that names no partition covers them all."""
    place = key, scope.partition
    if op == Op.DELETE:
        for found in [p for p in table if p[0] == key and scope.partition in ("", p[1])]:
            del table[found]
    elif op == Op.UPSERT:
        table[place] = row
    elif place in table or (op == Op.PARTIAL_UPSERT and "whole" in row):
        table[place] = table.get(place, {}) | row


def random_write(rng, partitions):
    op = rng.choice([Op.UPSERT, Op.UPSERT, Op.UPDATE, Op.UPDATE, Op.DELETE, Op.PARTIAL_UPSERT])
    keys = (rng.sample if op == Op.PARTIAL_UPSERT else rng.choices)(range(4), k=rng.randint(1, 3))
    fields = ["whole", "x", "y", "z"]
    rows = [{"id": key} | {name: rng.random() for name in rng.sample(fields, 2)} for key in keys]
    return op, Scope(rng.choice([*partitions, ""] if op == Op.DELETE else partitions)), rows


def test_coalescing_equals_one_by_one_application_even_when_runs_are_repeated():
    saved = 0
    for seed in range(2000):
        rng = random.Random(seed)
        partitions = rng.choice([[""], ["p", "q"]])
        expected, folds = {}, [Fold()]
        for seq in range(rng.randint(1, 25)):
            op, scope, rows = random_write(rng, partitions)
            for row in rows:
                apply(expected, op, scope, row["id"], dict(row))
            if rng.random() < 0.05 or not folds[-1].admits(op, scope, [r["id"] for r in rows]):
                folds.append(Fold())
            add(folds[-1], op, rows, scope, seq)
        found = {}
        for fold in folds:
            actions = list(fold.actions.values())
            cut_short = rng.sample(actions, rng.randint(0, len(actions)))
            for action in cut_short + rng.sample(actions, len(actions)):
                apply(found, action.op, action.scope, action.key, action.row)
            saved += sum(len(action.origins) - 1 for action in actions)
        assert found == expected, f"seed {seed}"
    assert saved > 5000


@pytest.mark.parametrize(
    ("earlier", "later", "op", "row"),
    [
        *(
            (op, Op.UPSERT, Op.UPSERT, {"id": 1, "y": 2})
            for op in (Op.UPSERT, Op.UPDATE, Op.DELETE)
        ),
        *((op, Op.DELETE, Op.DELETE, {}) for op in (Op.UPSERT, Op.UPDATE, Op.DELETE)),
        (Op.UPSERT, Op.UPDATE, Op.UPSERT, {"id": 1, "x": 1, "y": 2}),
        (Op.UPDATE, Op.UPDATE, Op.UPDATE, {"id": 1, "x": 1, "y": 2}),
        (Op.DELETE, Op.UPDATE, Op.DELETE, {}),
    ],
)
def test_two_writes_to_a_key_become_one_action(earlier, later, op, row):
    fold = Fold()
    add(fold, earlier, [{"id": 1, "x": 1}], seq=1)
    add(fold, later, [{"id": 1, "y": 2}], seq=2)
    [action] = fold.actions.values()
    assert (action.op, action.row, action.origins) == (op, row, [(1, 0), (2, 0)])


def test_a_rewritten_key_keeps_its_first_place_and_adds_no_size():
    fold = Fold()
    for key in (1, 2, 1, 3, 1):
        add(fold, Op.UPSERT, [{"id": key}])
    assert (list(fold.actions), fold.size) == ([1, 2, 3], 30)


@pytest.mark.parametrize(
    ("earlier", "later", "scope"),
    [
        (Op.UPSERT, Op.UPSERT, Scope("other")),
        (Op.UPSERT, Op.DELETE, Scope("", "other")),
        (Op.UPSERT, Op.PARTIAL_UPSERT, ANYWHERE),
        (Op.PARTIAL_UPSERT, Op.UPDATE, ANYWHERE),
    ],
)
def test_a_repeated_key_that_cannot_be_folded_ends_the_run(earlier, later, scope):
    fold = Fold()
    add(fold, earlier, [{"id": 1}])
    assert not fold.admits(later, scope, [2, 1])
    assert fold.admits(later, scope, [2])
