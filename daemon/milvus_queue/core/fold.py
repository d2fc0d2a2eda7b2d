"""Coalescing: consecutive writes folded into one action for each key, by the reducer's rules.

A crash sends a fold again, so it holds only what is safe to repeat. What cannot join a fold is left
for the next run.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from milvus_queue.core.ops import Op, Row
from milvus_queue.core.reducer import REPLACING_OPS, Change, Scope, combine

Origin: TypeAlias = tuple[int, int]
"""A write's sequence number, and a row's place in that write."""

# What these do depends on the rows that Milvus holds, so each must meet Milvus by itself.
_UNFOLDABLE = (Op.PARTIAL_UPSERT, Op.INSERT)


@dataclass(slots=True)
class Action:
    op: Op
    key: Hashable
    row: Row  # empty for a delete
    scope: Scope
    size: int  # roughly, in bytes
    origins: list[Origin]


class Fold:
    def __init__(self) -> None:
        self.actions: dict[Hashable, Action] = {}  # in first-seen order
        self.size = 0

    def admits(self, op: Op, scope: Scope, keys: Iterable[Hashable]) -> bool:
        """Whether a write to these keys can join."""
        for key in keys:
            earlier = self.actions.get(key)
            if earlier and (
                earlier.scope != scope or op in _UNFOLDABLE or earlier.op in _UNFOLDABLE
            ):
                return False
        return True

    def add(
        self,
        op: Op,
        scope: Scope,
        keys: Sequence[Hashable],
        rows: Iterable[Row],
        origins: Iterable[Origin],
        row_size: int,
    ) -> None:
        """Add the rows of one write that `admits` has allowed."""
        actions = self.actions
        for key, row, origin in zip(keys, rows, origins, strict=False):
            action = actions.get(key)
            if action is None:
                actions[key] = Action(op, key, row, scope, row_size, [origin])
                self.size += row_size
                continue
            action.origins.append(origin)
            size, fields, later = action.size, len(action.row), Change(op, row)
            # Only a key that one insert repeats has no combination, and then its last row counts.
            action.op, action.row, _ = combine(Change(action.op, action.row), later) or later
            if op in REPLACING_OPS:
                action.size = row_size
            elif action.row:
                action.size = size + row_size if len(action.row) > fields else max(size, row_size)
            self.size += action.size - size
