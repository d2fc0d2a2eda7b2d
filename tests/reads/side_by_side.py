"""Two collections on one server that take the same random writes: one through the queue.

Whatever the queue answers for one must be what the server answers for the other.
"""

import random
from itertools import zip_longest

import grpc
import pytest
from pymilvus import CollectionSchema, DataType, FieldSchema

from milvus_queue import Degraded

DIM = 6
KEYS = range(-5, 75)
PARTITIONS = ["_default", "cold"]
USERS = ["ann", "bob", "o'neil", 'say "hi"', "茶"]
OUTPUTS = [["*"], ["*"], ["text"], ["vector", "meta"], ["mood", "n"], []]


class Pair:
    def __init__(self, milvus, name, seed, *, metric, text_keys, partitions):
        self.milvus, self.name, self.direct = milvus, name, f"{name}_direct"
        self.dice, self.metric = random.Random(seed), metric
        self.partitions = PARTITIONS if partitions else PARTITIONS[:1]
        self.keys = [f"k'{n}é" for n in KEYS] if text_keys else list(KEYS)
        key = (
            {"dtype": DataType.VARCHAR, "max_length": 20}
            if text_keys
            else {"dtype": DataType.INT64}
        )
        fields = [
            FieldSchema("id", is_primary=True, **key),
            FieldSchema("vector", DataType.FLOAT_VECTOR, dim=DIM),
            FieldSchema("text", DataType.VARCHAR, max_length=40),
            FieldSchema("n", DataType.INT32),
            FieldSchema("score", DataType.FLOAT),
            FieldSchema("meta", DataType.JSON),
            FieldSchema("tags", DataType.ARRAY, element_type=DataType.INT64, max_capacity=4),
        ]
        if milvus.has("nullable"):
            fields.append(FieldSchema("maybe", DataType.VARCHAR, max_length=9, nullable=True))
            fields.append(FieldSchema("usually", DataType.INT64, default_value=42))
        admin = milvus.admin
        for either in (name, self.direct):
            admin.create_collection(
                either, schema=CollectionSchema(fields, enable_dynamic_field=True)
            )
            index = admin.prepare_index_params("vector", index_type="FLAT", metric_type=metric)
            admin.create_index(either, index, sync=False)
            for partition in self.partitions[1:]:
                admin.create_partition(either, partition)
            admin.load_collection(either)

    # Writes

    def vector(self):
        return [self.dice.uniform(-1, 1) for _ in range(DIM)]

    def row(self, key):
        dice = self.dice
        row = {"id": key, "vector": self.vector(), "text": dice.choice(USERS) + dice.choice("abc")}
        row |= {"n": dice.randrange(10), "score": dice.random(), "tags": dice.sample(range(5), 2)}
        row["meta"] = {"user": dice.choice(USERS)} | dice.choice([{}, {"turn": dice.randrange(5)}])
        row |= dice.choice([{}, {"mood": dice.choice(["calm", "glad"])}, {"deep": {"a": [1]}}])
        if self.milvus.has("nullable"):
            row |= dice.choice([{}, {"maybe": None}, {"maybe": "yes", "usually": 7}])
        return row

    def some_keys(self, most):
        """Keys of one partition. A key keeps to its partition, so it has one row on any server."""
        place = self.dice.randrange(len(self.partitions))
        keys = self.keys[place :: len(self.partitions)]
        return self.dice.sample(keys, self.dice.randint(1, most)), self.partitions[place]

    def put_directly(self, collection, rows, partition):
        admin = self.milvus.admin  # Lite's upsert keeps old dynamic keys, and its insert replaces
        (admin.insert if self.milvus.kind == "lite" else admin.upsert)(
            collection, rows, partition_name=partition
        )

    def write_as_another_host(self):
        keys, partition = self.some_keys(20)
        rows, gone = [*map(self.row, keys)], self.dice.sample(self.keys, 3)
        for either in (self.name, self.direct):
            self.put_directly(either, rows, partition)
            self.milvus.admin.delete(either, filter=self.key_filter(gone))

    def write(self, queue, port):
        dice, admin = self.dice, self.milvus.admin
        (keys, partition), writer, kind = (
            self.some_keys(6),
            dice.choice([queue, port]),
            dice.random(),
        )
        if kind < 0.6:
            rows = [*map(self.row, keys)]
            dice.choice([writer.upsert, writer.insert])(self.name, rows, partition_name=partition)
            self.put_directly(self.direct, rows, partition)
        elif kind < 0.8 and self.milvus.has("partial_update"):
            names = dice.choice([["n"], ["vector"], ["mood", "text"]])
            rows = [self.row(key) | {"mood": "new"} for key in keys]
            changes = {row["id"]: {name: row[name] for name in ["id", *names]} for row in rows}
            queue.update(self.name, [*changes.values()], partition_name=partition)
            found = admin.query(self.direct, self.key_filter(keys), consistency_level="Strong")
            if rows := [changes[row["id"]] for row in found]:
                admin.upsert(self.direct, rows, partition_name=partition, partial_update=True)
        else:
            by_filter = (
                f"n == {dice.randrange(10)} and meta['user'] == {quoted(dice.choice(USERS))}"
            )
            text = dice.choice([self.key_filter(keys), by_filter, "mood == 'glad' and n > 7"])
            writer.delete(self.name, filter=text)
            admin.delete(self.direct, filter=text, consistency_level="Strong")

    # Reads

    def key_filter(self, keys):
        return f"id in [{', '.join(quoted(k) if type(k) is str else str(k) for k in keys)}]"

    def filter(self, depth=1):
        dice, pick = self.dice, self.dice.choice
        if depth and dice.random() < 0.4:
            left, right = self.filter(depth - 1), self.filter(depth - 1)
            return pick([f"({left}) and ({right})", f"({left}) or ({right})", f"not ({left})"])
        nullable = ["maybe == 'yes'", "maybe is null", "usually == 42"] * self.milvus.has(
            "nullable"
        )
        return pick(
            [
                f"n {pick(['<', '>=', '==', '!='])} {dice.randrange(10)}",
                "score > 0.5",
                "mood == 'calm'",
            ]
            + [f"meta['user'] == {quoted(pick(USERS))}", "meta['turn'] >= 2", "meta['turn'] != 1"]
            + ["text like 'ann%'", "array_contains(tags, 2)", "n in [1, 2, 3]", *nullable]
            + [self.key_filter(dice.sample(self.keys, 12))] * 2
        )

    def random_read(self):
        dice, pick = self.dice, self.dice.choice
        options = {"output_fields": pick(OUTPUTS)}
        if len(self.partitions) > 1 and dice.random() < 0.3:
            options["partition_names"] = [pick(self.partitions)]
        kind = dice.random()
        if kind < 0.15:
            everything = [""] * ("partition_names" not in options)  # Lite would ignore them
            return "query", options | {
                "filter": pick([self.filter(), *everything]),
                "output_fields": ["count(*)"],
            }
        if kind < 0.35:
            return "query", options | {"filter": self.filter()}
        if kind < 0.5:
            window = {"limit": dice.randint(1, 20), "offset": pick([0, 0, 3])}
            return "query", options | window | {"filter": pick([self.filter(), ""])}
        near, far = {"L2": (0.8, 3.0), "IP": (1.2, 0.1), "COSINE": (0.8, 0.1)}[self.metric]
        ranges = [{}, {}, {}, {"radius": far}, {"radius": far, "range_filter": near}]
        params = pick(ranges) if self.milvus.kind != "standin" else {}
        return "search", options | {
            "data": [self.vector() for _ in range(pick([1, 1, 3]))],
            "filter": pick([self.filter(), ""]),
            # Lite takes the nearest rows before it applies the near end of a range.
            "limit": 100 if "range_filter" in params else dice.randint(1, 12),
            "offset": 0 if params else pick([0, 0, 2]),
            "search_params": {"metric_type": self.metric, "params": params},
        }

    def compare(self, queue, port, reads):
        """Returns how many of the reads were answered."""
        answered = 0
        self.milvus.rows(self.direct)  # after which any level of consistency sees it all
        for _ in range(reads):
            (method, options), reader = self.random_read(), self.dice.choice([queue, port])
            try:
                got = getattr(reader, method)(
                    self.name, **options, consistency_level="Session", timeout=20
                )
            except grpc.RpcError as error:
                assert "degraded" in error.details()
                continue
            if not isinstance(got, Degraded):
                got, expected = plain(method, got, options), self.expected(method, options)
                assert got == expected, f"{first_difference(got, expected)} in {method} {options}"
                answered += 1
        return answered

    def expected(self, method, options):
        read = getattr(self.milvus.admin, method)
        unlimited = {k: v for k, v in options.items() if k not in ("limit", "offset")}
        if method == "query" and "limit" in options:  # Lite gives any rows; Milvus the lowest keys
            rows = read(self.direct, **unlimited, limit=1000, consistency_level="Eventually")
            return plain(method, rows, unlimited)[options["offset"] :][: options["limit"]]
        found = plain(method, read(self.direct, **options, consistency_level="Eventually"), options)
        if method == "query":
            return found
        return [[(k, pytest.approx(d, abs=1e-5), e) for k, d, e in hits] for hits in found]


def first_difference(got, expected):
    if type(got) is type(expected) is list:
        return first_difference(*next((a, b) for a, b in zip_longest(got, expected) if a != b))
    return f"{got} for {expected}"


def quoted(text):
    return '"' + text.replace('"', '\\"') + '"'


def plain(method, result, options):
    if method == "search":
        return [
            [(hit["id"], hit["distance"], listed(hit["entity"])) for hit in hits] for hits in result
        ]
    rows = [*map(listed, result)]
    return rows if "limit" in options else sorted(rows, key=lambda row: row.get("id", 0))


def listed(row):
    return {name: list(v) if name in ("vector", "tags") else v for name, v in dict(row).items()}
