"""Schemas, and rows that fit them.

    memories_schema()       memory("a", text="likes tea", mood="calm")    # mood is a dynamic key
    numbered_schema()       numbered(7)                 # integer keys, no dynamic field
    every_type_schema()     every_type(7)               # pass lite=True to both for Lite's subset
    bm25_schema()           {"id": 1, "text": "..."}

Every number is exact in float32, so a `memory` or `numbered` row reads back equal to itself.
"""

import struct
import zlib

import numpy as np
from pymilvus import CollectionSchema, DataType, FieldSchema, Function, FunctionType, MilvusClient

DIM = 4
MAX_ID_BYTES = 64
MAX_TEXT_BYTES = 256

# The fields that an older Milvus cannot have, and the feature that each needs. See `Server.fit`.
NEEDS = {
    "rank": "nullable",
    "maybe": "nullable",
    "usually": "default_values",
    "sparse": "sparse_vectors",
}


def vector(seed, dim=DIM):
    return [zlib.crc32(f"{n}/{seed}".encode()) % 1021 / 256 + 0.25 for n in range(dim)]


def memories_schema(dim=DIM, max_text=MAX_TEXT_BYTES, **options):
    fields = [
        FieldSchema("id", DataType.VARCHAR, is_primary=True, max_length=MAX_ID_BYTES),
        FieldSchema("vector", DataType.FLOAT_VECTOR, dim=dim),
        FieldSchema("text", DataType.VARCHAR, max_length=max_text),
        FieldSchema("meta", DataType.JSON),
        FieldSchema("rank", DataType.INT64, nullable=True),
    ]
    return CollectionSchema(fields, **{"enable_dynamic_field": True} | options)


def memory(key, **fields):
    return {
        "id": key,
        "vector": vector(key),
        "text": f"about {key}",
        "meta": {},
        "rank": None,
    } | fields


def numbered_schema(auto_id=False, **options):
    fields = [
        FieldSchema("id", DataType.INT64, is_primary=True, auto_id=auto_id),
        FieldSchema("vector", DataType.FLOAT_VECTOR, dim=DIM),
        FieldSchema("x", DataType.INT64),
    ]
    return CollectionSchema(fields, **options)


def numbered(key, **fields):
    return {"id": key, "vector": vector(key), "x": 0} | fields


def bm25_schema():
    fields = [
        FieldSchema("id", DataType.INT64, is_primary=True),
        FieldSchema("text", DataType.VARCHAR, max_length=MAX_TEXT_BYTES, enable_analyzer=True),
        FieldSchema("terms", DataType.SPARSE_FLOAT_VECTOR),
    ]
    bm25 = Function("bm25", FunctionType.BM25, ["text"], ["terms"])
    return CollectionSchema(fields, functions=[bm25])


def every_type_schema(lite=False):
    schema = MilvusClient.create_schema(enable_dynamic_field=True)
    schema.add_field("id", DataType.INT64, is_primary=True)
    schema.add_field("flag", DataType.BOOL)
    schema.add_field("int8", DataType.INT8)
    schema.add_field("int16", DataType.INT16)
    schema.add_field("int32", DataType.INT32)
    schema.add_field("float32", DataType.FLOAT)
    schema.add_field("float64", DataType.DOUBLE)
    schema.add_field("text", DataType.VARCHAR, max_length=16)
    schema.add_field("doc", DataType.JSON)
    schema.add_field("numbers", DataType.ARRAY, element_type=DataType.INT64, max_capacity=4)
    schema.add_field(
        "tags", DataType.ARRAY, element_type=DataType.VARCHAR, max_capacity=4, max_length=8
    )
    schema.add_field("maybe", DataType.VARCHAR, max_length=16, nullable=True)
    schema.add_field("usually", DataType.INT64, default_value=42)
    schema.add_field("vector", DataType.FLOAT_VECTOR, dim=DIM)
    schema.add_field("sparse", DataType.SPARSE_FLOAT_VECTOR)
    if lite:
        return schema
    schema.add_field("binary", DataType.BINARY_VECTOR, dim=16)
    schema.add_field("float16", DataType.FLOAT16_VECTOR, dim=DIM)
    schema.add_field("bfloat16", DataType.BFLOAT16_VECTOR, dim=DIM)
    schema.add_field("bytes8", DataType.INT8_VECTOR, dim=DIM)
    chunk = MilvusClient.create_struct_field_schema()
    chunk.add_field("label", DataType.VARCHAR, max_length=8)
    chunk.add_field("embedding", DataType.FLOAT_VECTOR, dim=DIM)
    schema.add_field(
        "chunks", DataType.ARRAY, element_type=DataType.STRUCT, struct_schema=chunk, max_capacity=4
    )
    return schema


def every_type(key, lite=False, **fields):
    row = {
        "id": key,
        "flag": key % 2 == 0,
        "int8": -128,
        "int16": 32_767,
        "int32": key,
        "float32": 0.5,
        "float64": 0.1,
        "text": "thé",
        "doc": {"path": [key, {"deep": None}]},
        "numbers": [1, 2],
        "tags": ["a", "b"],
        "maybe": None if key % 2 else "present",
        "usually": key,
        "vector": vector(key),
        "sparse": {1: 0.5, 70_000: 2.0},
        "extra": "dynamic",
    }
    if not lite:
        row |= {
            "binary": bytes([key % 256, 0xF0]),
            "float16": np.array([0.5, 1, 2, -4], np.float16).tobytes(),
            "bfloat16": struct.pack("<4H", 0x3F00, 0x3F80, 0x4000, 0xC080),
            "bytes8": np.array([-128, 0, 1, 127], np.int8),
            "chunks": [{"label": label, "embedding": vector(label)} for label in ("one", "two")],
        }
    return row | fields
