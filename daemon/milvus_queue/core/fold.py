"""Coalescing: consecutive writes folded into one action per key.

    earlier   later    action
    anything  upsert   that upsert
    anything  delete   the delete
    upsert    update   one upsert, fields merged
    update    update   one update, fields merged
    delete    update   the delete

A crash sends a fold again, so what cannot be folded safely is left for the next run.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from milvus_queue.core.ops import Key, Op, Row

Origin: TypeAlias = tuple[int, int]
"""A write's sequence number, and a row's place in it."""


class Scope(NamedTuple):
    """Where in a collection an action applies. One key in two scopes can be two rows."""

    partition: str = ""
    namespace: str | None = None


@dataclass(slots=True)
class Action:
    op: Op
    key: Key
    row: Row  # empty for a delete
    scope: Scope
    size: int  # roughly, in bytes
    origins: list[Origin]


class Fold:
    def __init__(self) -> None:
        self.actions: dict[Key, Action] = {}  # in first-seen order
        self.size = 0

    def admits(self, op: Op, scope: Scope, keys: Iterable[Key]) -> bool:
        """Whether a write can join. A partial upsert's effect depends on what is there before."""
        for key in keys:
            earlier = self.actions.get(key)
            if earlier and (earlier.scope != scope or Op.PARTIAL_UPSERT in (op, earlier.op)):
                return False
        return True

    def add(
        self,
        op: Op,
        scope: Scope,
        keys: Sequence[Key],
        rows: Iterable[Row],
        origins: Iterable[Origin],
        row_size: int,
    ) -> None:
        """Add one write's rows. An insert under the caller's own key is added as an upsert."""
        actions = self.actions
        for key, row, origin in zip(keys, rows, origins, strict=False):
            action = actions.get(key)
            if action is None:
                actions[key] = Action(op, key, row, scope, row_size, [origin])
                self.size += row_size
                continue
            action.origins.append(origin)
            size = action.size
            if op != Op.UPDATE:
                action.op, action.row, action.size = op, row, row_size
            elif action.op != Op.DELETE:
                grows = not row.keys() <= action.row.keys()
                action.row = action.row | row
                action.size = size + row_size if grows else max(size, row_size)
            self.size += action.size - size
