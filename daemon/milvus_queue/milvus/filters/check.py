"""Refusing a filter that cannot parse, for when Milvus is not there to say so."""

import re
from collections.abc import Container, Iterator
from itertools import islice

from milvus_queue.core import limits
from milvus_queue.core.errors import InvalidWrite
from milvus_queue.milvus.filters.literals import STRING, TEMPLATE, UNCLOSED

_TOKEN = re.compile(
    rf"""\s*+(?:
      (?P<string>(?:u8|[uULrR])?(?:{STRING}))
    | (?P<number>0[xX][0-9a-fA-F.]++(?:[pP][+-]?[0-9]++)?
        | 0[bB][01]++ | (?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?)
    | (?P<word>\$?[^\W\d]\w*+|\$)
    | (?P<template>{TEMPLATE})
    | (?P<mark>==|!=|<>|<=|>=|=~|!~|&&|\|\||\*\*|<<|>>|[-+*/%<>&|^~!=()\[\],])
    | (?P<stray>{UNCLOSED}|\S))""",
    re.VERBOSE,
)
_CHECKED_TOKENS = 100_000  # the check holds up every other caller, so it reads no further
_SIGNS = {"-", "+", "~", "!"}
_WORD_OPERATORS = {"and", "or", "in", "like", "is"}
_NOT_FIELDS = {"true", "false", "null", "not", "$", "$meta"}
_CLOSERS = {"(": ")", "[": "]"}


def check_filter(text: str, fields: Container[str] | None) -> None:
    """Refuse a filter that cannot parse, or that names what is not in `fields`.

    It errs towards accepting, since Milvus's grammar grows: operands and operators must
    alternate, and brackets must balance.
    """
    brackets: list[tuple[str, bool]] = []  # each one's closer, and whether any name may be in it
    wants_operand = True
    tokens = _tokens(text)
    last, (kind, token) = "", next(tokens)
    for following in islice(tokens, _CHECKED_TOKENS):
        in_call = bool(brackets) and brackets[-1][1]
        word = token.lower() if kind in ("word", "mark") else ""
        if word in _CLOSERS:
            call = word == "(" and not wants_operand
            if call and not last.isidentifier():
                raise _unparsable(text, f"an operator is missing before {token!r}")
            brackets.append((_CLOSERS[word], in_call or not wants_operand))  # or a subscript
            wants_operand = True
            if len(brackets) > limits.JSON_DEPTH:
                raise _unparsable(text, f"it is nested more than {limits.JSON_DEPTH} deep")
        elif word in (")", "]"):
            empty = last in ("[", ",") or (last == "(" and in_call)
            if not brackets or brackets.pop()[0] != word or (wants_operand and not empty):
                raise _unparsable(text, f"{token!r} is out of place")
            wants_operand = False
        elif wants_operand:
            wants_operand = _is_prefix(word, *following)
            if kind in ("mark", "stray", "template") and not wants_operand:
                raise _unparsable(text, f"a value is missing before {token!r:.40}")
            named = kind == "word" and not wants_operand and word not in _NOT_FIELDS
            unknown = fields is not None and token not in fields
            if named and unknown and not in_call and following[1] != "(":
                raise _unparsable(text, f"there is no field {token!r:.40}")
        elif word != "not" or following[1].lower() not in ("in", "like"):
            misplaced = (word == "=" and not in_call) or (word == "," and not brackets)
            if misplaced or not (kind == "mark" or word in _WORD_OPERATORS):
                raise _unparsable(text, f"an operator is missing or wrong at {token!r:.40}")
            wants_operand = True
        last, (kind, token) = token, following
    if kind == "end" and (wants_operand or brackets):
        raise _unparsable(text, "it ends too soon")


def _is_prefix(word: str, next_kind: str, next_token: str) -> bool:
    """A keyword of one release, or in one spelling, is a field's name in another."""
    if word in ("iso", "interval"):
        return next_kind == "string"
    if word in ("not", "exists"):
        if next_kind == "mark":
            return next_token in _SIGNS or next_token in _CLOSERS
        return next_kind != "end" and next_token.lower() not in _WORD_OPERATORS
    return word in _SIGNS


def _tokens(text: str) -> Iterator[tuple[str, str]]:
    for match in _TOKEN.finditer(text.rstrip()):
        kind = match.lastgroup or ""
        yield kind, match[kind]
    yield "end", ""


def _unparsable(text: str, why: str) -> InvalidWrite:
    return InvalidWrite.at(f"cannot parse the filter {text!r:.120}: {why}")
