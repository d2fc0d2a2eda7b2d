"""The values of a filter's literals."""

import re
from typing import Any

import msgspec
from lark import Token

from milvus_queue.milvus.filters.literals import UNESCAPED, WIDE_HAN
from milvus_queue.milvus.filters.outcomes import UNKNOWN

_PLAIN_STRING = re.compile(r""""([^"]*+)"|'([^']*+)'""")
_ESCAPE = re.compile(r"\\(u(?![dD])[0-9a-fA-F]{4}|U000[1-9][0-9a-fA-F]{4}|.)", re.DOTALL)
_DECIMAL = re.compile(r"0|[1-9][0-9]{0,18}")  # a leading zero means octal, except to Lite
TRUTHS = {"true": True, "True": True, "TRUE": True, "false": False, "False": False, "FALSE": False}
_FRACTION = re.compile(r"[0-9]*+(?=[.eE])\.?[0-9]*+(?:[eE][+-]?[0-9]++)?")


def constant(token: Token) -> Any:
    """UNKNOWN for a literal that servers read differently, and for any other token."""
    text = token.value
    if token.type == "NUMBER":
        if _DECIMAL.fullmatch(text):
            return in_range(int(text))
        return in_range(float(text)) if _FRACTION.fullmatch(text) else UNKNOWN
    if token.type == "INTEGERS":
        numbers = msgspec.json.decode("".join(text.split()).replace(",]", "]"))
        return UNKNOWN if in_range(max(map(abs, numbers))) is UNKNOWN else numbers
    if token.type == "NAME":
        return TRUTHS.get(text, UNKNOWN)
    if WIDE_HAN.search(text):
        return UNKNOWN
    if token.type == "STRINGS":
        return [double or single for double, single in _PLAIN_STRING.findall(text)]
    return _string(text) if token.type == "STRING" and text[0] in "\"'" else UNKNOWN


def in_range(number: float) -> Any:
    """UNKNOWN for a number that overflows in Milvus."""
    return number if abs(number) < (1 << 63 if type(number) is int else 1e308) else UNKNOWN


def _string(text: str) -> Any:
    try:
        return _ESCAPE.sub(lambda m: UNESCAPED.get(m[1]) or chr(int(m[1][1:], 16)), text[1:-1])
    except ValueError:
        return UNKNOWN
