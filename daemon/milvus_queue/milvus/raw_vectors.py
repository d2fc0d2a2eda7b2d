"""The layout of a vector's raw bytes. Reading history needs this, and no more of Milvus."""

from typing import Any

import numpy as np

PAIR = np.dtype([("index", "<u4"), ("value", "<f4")])
DTYPES = {"float32": "<f4", "float16": "<f2", "bfloat16": "<u2", "int8": "i1", "binary": "u1"}


def to_numbers(element: str, raw: bytes) -> list[Any] | dict[int, float]:
    """A stored vector as plain numbers, which its field's `check` turns back into `raw`."""
    if element == "sparse":
        return dict(np.frombuffer(raw, PAIR).tolist())
    numbers: list[Any] = view(element, raw).tolist()
    return numbers


def view(element: str, raw: bytes) -> Any:
    numbers = np.frombuffer(raw, DTYPES[element])
    return (numbers.astype("<u4") << 16).view("<f4") if element == "bfloat16" else numbers
