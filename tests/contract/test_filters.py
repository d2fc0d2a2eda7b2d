"""The evaluator beside each server: whatever it is sure of, the server must agree with."""

import random

import pytest
from pymilvus import CollectionSchema, DataType, FieldSchema

from milvus_queue.milvus.filters.matcher import Filter, matcher
from milvus_queue.milvus.server import Server
from tests.support.samples import every_type, every_type_schema, vector
from tests.support.schemas import schema_of

JSON_VALUES = [1, 1.0, 1.5, 0, "a", "ab", "1", "", True, False, None, 2**62 + 1, '{"x": 1}']
JSON_VALUES += [[1, 2], [1.0], ["a"], [True], [[1]], [], {"x": 1}, {"0": 1}, {}]
TEXTS = ["a", "ab", "a%", "a_b", "aéb", "A", "a\nb", "a\\b", "a*b", "茶"]
NUMBERS = ["0", "1", "2", "-3", "300", "1.0", "1.5", "0.1", "0.3", "1 + 1", "5 / 2", "010"]
STRINGS = ['"a"', "'ab'", '"1"', '""', '"a\\nb"', '"a\\\\b"', '"茶"', '"\\u8336"']
PATTERNS = ['"a%"', '"%b"', '"a_b"', '"%"', '"a"', '"a*b"', '"%_%"', '"a\\\\%"']
PATHS = ["k", 'j["k"]', '$meta["k"]', 'j["k"][0]', 'k["x"]', 'j["k"]["0"]', "nowhere"]
COMPARISONS = ["==", "!=", "<", "<=", ">", ">="]
IDS_AT_ONCE = {"output_fields": ["id"], "consistency_level": "Eventually"}


def collection(nullable):
    fields = [
        FieldSchema("id", DataType.INT64, is_primary=True),
        FieldSchema("vector", DataType.FLOAT_VECTOR, dim=4),
        FieldSchema("n", DataType.INT8, nullable=nullable),
        FieldSchema("f", DataType.FLOAT),
        FieldSchema("d", DataType.DOUBLE),
        FieldSchema("b", DataType.BOOL),
        FieldSchema("s", DataType.VARCHAR, max_length=9, nullable=nullable),
        FieldSchema("j", DataType.JSON),
        FieldSchema("a", DataType.ARRAY, element_type=DataType.INT64, max_capacity=4),
    ]
    rows = [
        {"id": n, "vector": vector(n), "n": n - 5, "f": n / 10, "d": n / 10, "b": n % 2 == 0}
        | {"s": TEXTS[n % len(TEXTS)], "j": extra, "a": list(range(n % 4)), **extra}
        | ({"n": None, "s": None} if nullable and n % 7 == 3 else {})
        for n, extra in enumerate([{"k": value} for value in JSON_VALUES] + [{}])
    ]
    return CollectionSchema(fields, enable_dynamic_field=True), rows


def random_filter(dice, depth=2):
    pick = dice.choice
    if depth and dice.random() < 0.5:
        left, right = random_filter(dice, depth - 1), random_filter(dice, depth - 1)
        return pick([f"({left}) and ({right})", f"({left}) || ({right})", f"not ({left})"])
    column, values = pick(
        [(pick(["id", "n", "f", "d", "a[1]", "n + 1", "n % 3", "n / 2", "d * 2"]), NUMBERS)] * 2
        + [(pick(PATHS), pick([NUMBERS, STRINGS, ["true", "False"]]))] * 2
        + [("s", STRINGS), ("b", ["true", "false"]), ("array_length(a)", NUMBERS)]
    )
    some = f"[{', '.join(dice.sample(values, 2))}]"
    return pick(
        [f"{column} {pick(COMPARISONS)} {pick(values)}"] * 4
        + [f"{pick(values)} {pick(COMPARISONS)} {column}", f"0 < {pick('nfd')} <= 2"]
        + [f"{column} in {some}", f"{column} not in {some}", f"n {pick(COMPARISONS)} id"]
        + [f"{pick(['s', *PATHS])} like {pick(PATTERNS)}", f"exists {pick(PATHS)}"]
        + [f"{pick(['s', 'n', 'k'])} is {pick(['null', 'not null'])}"]
        + [f"json_contains({pick(PATHS)}, {pick(values)})", "array_contains_any(a, [1, 7])"]
        + [f"json_contains_{pick(['all', 'any'])}({pick(PATHS)}, {some})"]
    )


def test_a_sure_answer_is_the_servers_answer(milvus, name):
    declared, rows = collection(milvus.has("nullable"))
    milvus.admin.insert(milvus.create(name, declared), rows)
    assert len(milvus.rows(name)) == len(rows)
    schema, raw, server = schema_of(declared), milvus.raw(), Server()
    server.version = milvus.version
    dice, sure, refused = random.Random(13), 0, []
    for text in {random_filter(dice): None for _ in range(400)}:
        read = Filter(text, schema)
        verdicts = {row["id"]: read.matches(row) for row in rows}
        reply = raw.call("Query", collection_name=name, expr=text, **IDS_AT_ONCE)
        if reply.status.code or reply.status.error_code:
            if read.runs_on(server) and None not in verdicts.values():
                refused.append((text, reply.status.reason))
            continue
        [found] = [set(c.scalars.long_data.data) for c in reply.fields_data if c.field_name == "id"]
        assert [k for k, verdict in verdicts.items() if verdict == (k not in found)] == [], text
        assert read.keys is None or found <= read.keys, text
        sure += sum(verdict is not None for verdict in verdicts.values())
    assert sure > 120 * len(rows)
    if milvus.kind != "standin":  # which knows only the common part of the language
        assert not refused, "\n".join(map(str, refused))


EVERY_TYPE = schema_of(every_type_schema())


@pytest.mark.parametrize(
    ("text", "changes", "verdict"),
    [
        ('doc["path"][0] == 1 and extra == "dynamic"', {}, True),
        ('doc["a"] == 1', {"doc": '{"a": 1}'}, True),
        ('doc["gone"] == 1', {}, False),
        ('doc["gone"] != 1', {}, None),
        ("not (gone == 1)", {}, None),
        ("not (gone == 1) and id == 2", {}, False),
        ("not (gone == 1) or id == 1", {}, True),
        ("usually == 42", {"usually": None}, True),
        ("maybe != 'a'", {}, False),
        ("maybe is null", {}, True),
        ("float32 == 0.1", {"float32": 0.1}, None),
        ("float32 > 0.05", {"float32": 0.1}, True),
        ("text_match(text, 'a')", {}, None),
        ("id in [", {}, None),
        ("text like '" + "%a" * 40 + "%b'", {"text": "a" * 200}, False),
    ],
)
def test_a_verdict_is_given_only_where_servers_agree(text, changes, verdict):
    assert matcher(text, EVERY_TYPE)(every_type(1) | changes) is verdict


@pytest.mark.parametrize("text", ["int8 == 1", "maybe is null", "extra == 1", "usually == 42"])
def test_what_a_partial_row_leaves_out_is_unknown(text):
    assert matcher(text, EVERY_TYPE, partial=True)({"id": 1}) is None
