"""The benchmark's rows: 768 floats, 300 bytes of text and a small JSON field."""

import random

import numpy as np

DIM = 768
COLLECTION = "bench"
HOT_KEYS = 100
_TEXT = "The user prefers green tea in the morning, and asked to be reminded of it. " * 4


def schema(dim=DIM, sparse=False, integer_keys=False):
    from pymilvus import CollectionSchema, DataType, FieldSchema

    vector = (
        {"dtype": DataType.SPARSE_FLOAT_VECTOR}
        if sparse
        else {"dtype": DataType.FLOAT_VECTOR, "dim": dim}
    )
    return CollectionSchema(
        [
            FieldSchema("id", DataType.INT64, is_primary=True)
            if integer_keys
            else FieldSchema("id", DataType.VARCHAR, is_primary=True, max_length=64),
            FieldSchema("vector", **vector),
            FieldSchema("text", DataType.VARCHAR, max_length=1024),
            FieldSchema("meta", DataType.JSON),
        ]
    )


def make(count, writer=0, *, dim=DIM, hot=0.0, lists=False, sparse=False):
    """A share `hot` of the rows rewrite a few keys. Vectors are NumPy arrays unless `lists`."""
    chance = random.Random(writer)
    vectors = np.random.default_rng(writer).random((min(count, 256), dim), np.float32)
    if sparse:
        vectors = [{chance.randrange(30_000): chance.random() for _ in range(100)} for _ in vectors]
    elif lists:
        vectors = vectors.tolist()
    return [
        {
            "id": f"hot-{chance.randrange(HOT_KEYS)}" if chance.random() < hot else f"{writer}-{n}",
            "vector": vectors[n % len(vectors)],
            "text": f"{n} {_TEXT}"[:300],
            "meta": {"user": f"user-{writer}", "turn": n, "tags": ["tea", "morning"]},
        }
        for n in range(count)
    ]
