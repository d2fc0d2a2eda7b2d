"""Cutting a fold into batches, each of which is one request to Milvus."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator

from milvus_queue.core.fold import Action
from milvus_queue.core.ops import PARTIAL_ROW_OPS


def shape_of(action: Action, declared: frozenset[str]) -> Hashable:
    """Actions of one shape can share a request. Partial rows must give the same fields."""
    if action.op not in PARTIAL_ROW_OPS:
        return action.op, action.scope
    return (
        action.op,
        action.scope,
        declared.intersection(action.row),
        declared.issuperset(action.row),
    )


def batches(
    actions: Iterable[Action], declared: frozenset[str], most_bytes: Callable[[], int]
) -> Iterator[list[Action]]:
    """A fold has one action for each key, so its actions may be sent in any order."""
    by_shape: defaultdict[Hashable, list[Action]] = defaultdict(list)
    for action in actions:
        by_shape[shape_of(action, declared)].append(action)
    for alike in by_shape.values():
        batch: list[Action] = []
        room = most_bytes()
        for action in alike:
            if batch and action.size > room:
                yield batch
                batch, room = [], most_bytes()
            batch.append(action)
            room -= action.size
        yield batch
