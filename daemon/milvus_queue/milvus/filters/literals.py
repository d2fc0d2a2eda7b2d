"""Values in a filter's text: spelling them so that they stay values, and reading keys back."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from milvus_queue.core import limits
from milvus_queue.core.errors import InvalidWrite
from milvus_queue.core.ops import Key

STRING = r""""(?:[^"\\\n\r]++|\\\r?[\s\S])*+"|'(?:[^'\\\n\r]++|\\\r?[\s\S])*+'"""
UNCLOSED = r"""["'][\s\S]*+"""  # takes all the rest, or each later quote would scan it again
TEMPLATE = r"\{\s*+\w++\s*+\}"
INTEGER = r"-?(?:0|[1-9][0-9]{0,18})"
_TEMPLATE_OR_TEXT = re.compile(f"(?P<template>{TEMPLATE})|{STRING}|{UNCLOSED}")
_KEY = re.compile(f"{STRING}|{INTEGER}")
_KEYS = re.compile(
    rf"\s*+(\w++)\s*+(?:==\s*+({_KEY.pattern})"
    rf"|(?:in|IN)\s*+\[((?:\s*+(?:{_KEY.pattern})\s*+(?:,|(?=\])))*+)\s*+\])\s*+"
)
_KEYS_CHARACTERS = 4 << 20  # no other thread runs during a match
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
UNESCAPED = {"\\": "\\", '"': '"', "'": "'", "n": "\n", "r": "\r", "t": "\t"}
# Only these four: Lite refuses most other escapes, and every server takes raw UTF-8.
_ESCAPED = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})
# Some releases cut a Han character of more than 16 bits short as they parse it.
WIDE_HAN = re.compile(r"[\U00016fe0-\U00016fff\U00020000-\U0003ffff]")
_INT64_MIN = str(-(1 << 63))
_RESPELT = re.compile(
    rf"""\w\[(?:{STRING})\](?:\[(?:{STRING}|[0-9]++)\])*+  # a path into JSON, which has no escapes
    | \]\[(?:{STRING})\] | \b[rR](?:{STRING})              # and neither has a raw string
    | (?P<text>{STRING}) | {UNCLOSED}
    | (?P<least>(?<=[\[,=<>(])\s*+{_INT64_MIN}(?![\w.]))""",
    re.VERBOSE,
)


def literal(value: Any, depth: int = 0) -> str:
    if type(value) is str:
        return f'"{value.translate(_ESCAPED)}"'
    if type(value) is list and depth < limits.JSON_DEPTH:
        return f"[{','.join([literal(item, depth + 1) for item in value])}]"
    if type(value) in (bool, int) or (type(value) is float and math.isfinite(value)):
        return str(value).lower()
    raise InvalidWrite.at(f"a filter cannot hold {value!r:.80}; use text, finite numbers or lists")


def keys_filter(field: str, keys: Iterable[Key]) -> str:
    return f"{field} in [{','.join(map(literal, keys))}]"


def narrowed(text: str, left_out: str) -> str:
    """A filter for the rows that match `text` and not `left_out`, which may be empty."""
    return f"({text}) and not ({left_out})" if left_out else text


def limited_to(text: str, kept: str) -> str:
    """A filter for the rows that `narrowed` leaves out."""
    return f"({text}) and {kept}"


def respell_for_full_milvus(text: str) -> str:
    """The same filter, with the two kinds of literal that full Milvus misreads spelt another way.

    Its parser turns each Han character into a `\\u` escape, which keeps only 16 bits. And it reads
    a number before the sign, so the least Int64 overflows. Lite refuses both of the new spellings.
    """
    if _INT64_MIN not in text and (text.isascii() or not WIDE_HAN.search(text)):
        return text

    def respell(token: re.Match[str]) -> str:
        if token.lastgroup == "text":
            return WIDE_HAN.sub(lambda han: f"\\U{ord(han[0]):08x}", token[0])
        return f"({1 - (1 << 63)}-1)" if token.lastgroup == "least" else token[0]

    return _RESPELT.sub(respell, text)


def parse_keys(text: str, field: str) -> list[Key] | None:
    """The keys of `field in [...]` or `field == x`. None for anything else, or if in any doubt.

    A list that is too long for one write is None too: as a filter it is still one call to Milvus.
    """
    if len(text) > _KEYS_CHARACTERS or text.count(",") >= limits.CALL_ROWS:
        return None
    match = _KEYS.fullmatch(text)
    if not match or match[1] != field:
        return None
    try:
        return [
            _ESCAPE.sub(lambda m: UNESCAPED[m[1]], key[1:-1]) if key[0] in "\"'" else int(key)
            for key in _KEY.findall(match[2] or match[3])
        ]
    except KeyError:
        return None


def fill_templates(text: str, values: Mapping[str, Any]) -> str:
    """Replace each `{name}` with its value as a literal, which every server understands."""

    def fill(token: re.Match[str]) -> str:
        if token.lastgroup != "template":
            return token[0]
        name = token["template"][1:-1].strip()
        if name not in values:
            raise InvalidWrite.at(f"the filter uses {{{name:.80}}}, which has no value")
        return " " + literal(values[name])

    return _TEMPLATE_OR_TEXT.sub(fill, text) if values else text
