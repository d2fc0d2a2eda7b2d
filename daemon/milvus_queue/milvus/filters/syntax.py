"""The grammar of Milvus's filters, wide enough for every release and for Lite.

Operators of one family are kept as a flat chain. Milvus evaluates only short chains, such as
`a + 1` and `1 < a < 5`, so the precedence inside a longer one is never needed.
"""

from collections.abc import Container
from functools import cache
from typing import Any, TypeAlias

from lark import Lark, Token, Tree, UnexpectedInput

from milvus_queue.core import limits
from milvus_queue.milvus.filters.literals import INTEGER, STRING, TEMPLATE

Node: TypeAlias = Tree[Any] | Token

MAX_CHARACTERS = 1 << 20
MAX_TOKENS = 4000  # a list of plain integers or strings is one token
MAX_DEPTH = 100  # of operators inside one another

_SPACE = r"[ \t\r\n]"  # no server takes any other
_DECIMAL = r"(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:e[+-]?[0-9]++)?"
_PLAIN_STRING = r""""[^"\\\n\r]*+"|'[^'\\\n\r]*+'"""
_OPERATOR_WORD = r"(?:and|or|in|like|is|not\s++(?:in|like))\b"
# A keyword of one release, or in one spelling, is a field's name in another.
_BEFORE_OPERAND = rf"""(?=\s*+(?:[-+(\[{{$."'\w~]|!(?![=~])))(?!\s*+{_OPERATOR_WORD})"""


def _list_of(item: str) -> str:
    return rf"\[(?:{_SPACE}*+(?:{item}){_SPACE}*+(?:,|(?=\])))++{_SPACE}*+\]"


_GRAMMAR = rf"""
?either: both (OR both)*
?both: relation (AND relation)*
?relation: arithmetic (RELATION arithmetic | NULL_TEST)*
?arithmetic: prefixed (ARITHMETIC prefixed)*
?prefixed: PREFIX prefixed | path
!?path: atom ("[" either "]")*
?atom: NAME | NUMBER | STRING | TEMPLATE | TIME | INTEGERS | STRINGS
    | "(" either ")" -> group
    | "[" (_items ","?)? "]" -> list
    | NAME "(" (_items COMMA?)? ")" -> call
_items: _item | _items "," _item
_item: either | option
option: NAME /=(?![=~])/ either

COMMA: ","
OR: /\|\||or\b/i
AND: /&&|and\b/i
RELATION.2: /[=!][=~]|<=|>=|<(?!<)|>(?!>)|(?:not{_SPACE}++)?(?:in|like)\b/i
NULL_TEST: /is{_SPACE}++(?:not{_SPACE}++)?null\b/i
ARITHMETIC: /\*\*|<<|>>|[-+*\/%^]|&(?!&)|\|(?!\|)/
PREFIX.2: /[-+~!]|(?:not|exists)\b{_BEFORE_OPERAND}/i
TIME.3: /(?i:iso|interval)\s*+(?:{STRING})/
STRING.2: /(?:u8|[uULrR])?(?:{STRING})/
INTEGERS.2: /{_list_of(INTEGER)}/
STRINGS.2: /{_list_of(_PLAIN_STRING)}/
NUMBER: /0x[0-9a-f.]++(?:p[+-]?[0-9]++)?|0b[01]++|{_DECIMAL}/i
NAME: /\$?[^\W\d]\w*+|\$/
TEMPLATE: /{TEMPLATE}/
%ignore /{_SPACE}++/
"""
_NESTING = {"(": 1, "[": 1, ")": -1, "]": -1}


class BadFilter(Exception):
    """Every Milvus refuses the filter. The message says why."""


class FilterTooLarge(Exception):
    """The filter is past a limit of this module, though Milvus may well take it."""


@cache  # built on first use, which spares each start and each command some 25 ms
def _parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr", start="either")


def parse(text: str, templates: Container[str] = ()) -> Node:
    """Raises `BadFilter`, `FilterTooLarge`. The limits bound the time that one filter can take."""
    if len(text) > MAX_CHARACTERS:
        raise FilterTooLarge(f"the filter is longer than {MAX_CHARACTERS:,} characters")
    parser = _parser().parse_interactive(text)
    depth = 0
    try:
        for count, token in enumerate(parser.iter_parse()):
            if count >= MAX_TOKENS:
                raise FilterTooLarge(f"the filter has more than {MAX_TOKENS:,} parts")
            if token.type == "TEMPLATE" and token[1:-1].strip() not in templates:
                raise BadFilter(f"{token.value:.40} has no value")
            depth += _NESTING.get(token.value, 0)
            if depth > limits.JSON_DEPTH:
                raise BadFilter(f"it is nested more than {limits.JSON_DEPTH} deep")
    except UnexpectedInput as error:
        at = error.pos_in_stream or 0
        raise BadFilter(f"{text[at : at + 20]!r} is out of place") from None
    try:
        tree: Node = parser.feed_eof()  # type: ignore[no-untyped-call]
    except UnexpectedInput:
        raise BadFilter("it ends too soon") from None
    _limit_depth(tree)
    return tree


def ungrouped(node: Node) -> Node:
    """What stands inside the parentheses, if there are any."""
    while isinstance(node, Tree) and node.data == "group":
        [node] = node.children
    return node


def _limit_depth(tree: Node) -> None:
    level = [tree]
    for _ in range(MAX_DEPTH):
        nodes = map(ungrouped, level)
        level = [child for node in nodes if isinstance(node, Tree) for child in node.children]
        if not level:
            return
    raise FilterTooLarge(f"the filter's operators are nested more than {MAX_DEPTH} deep")
