"""The nearest rows to a vector, by looking at every one.

One float32 product over the whole matrix gives each row a floor under its cost. The filter is then
tested in the order of those floors, and only rows that pass get their exact cost. That stops when
enough rows cost less than every floor that is left.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from milvus_queue.reads.evaluator.questions import Target
from milvus_queue.reads.evaluator.rows import Matrix

Keep = Callable[[Any], Any]
"""Gives those of the slots whose rows may be hits."""

_GROWTH = 12
_EXACT_VALUES = 1 << 20  # worked on at a time, in float64
_ROUNDING = 2.0**-23


def nearest(matrix: Matrix, target: Target, vector: Any, count: int, keep: Keep) -> tuple[Any, Any]:
    """The slots and costs of the `count` best rows, and of any that tie with the last of them."""
    floors = _floors(matrix, target.metric, vector)
    untested = np.flatnonzero(floors < target.cost_bound)  # which leaves out NaN
    slots, costs = untested[:0], np.empty(0, np.float32)
    batch = 2 * count + 32
    while len(untested):
        if batch * 4 < len(untested):
            order = np.argpartition(floors[untested], batch)
            tested, untested = untested[order[:batch]], untested[order[batch:]]
        else:
            tested, untested = untested, untested[:0]
        kept = keep(tested)
        exact = _costs(matrix, kept, target.metric, vector)
        within = (target.least_cost <= exact) & (exact < target.cost_bound)
        slots, costs = np.append(slots, kept[within]), np.append(costs, exact[within])
        if len(slots) >= count:
            best = costs <= (last := np.partition(costs, count - 1)[count - 1])
            slots, costs = slots[best], costs[best]
            untested = untested[floors[untested] <= last]
        batch *= _GROWTH
    return slots, costs


def _floors(matrix: Matrix, metric: str, vector: Any) -> Any:
    """A sum of n products is off by at most n roundings of the two vectors' lengths."""
    slack = (len(vector) + 8) * _ROUNDING
    with np.errstate(all="ignore"):
        products, square = matrix.vectors @ vector, vector @ vector
        if metric == "L2":
            floors = (matrix.squares + square) * (1 - 2 * slack) - 2 * products
        else:
            lengths = np.sqrt(matrix.squares) * np.sqrt(square)
            floors = -products - slack * lengths
            if metric == "COSINE":
                floors = floors / lengths - slack
    floors[~np.isfinite(floors)] = -np.inf  # float32 overflowed, so only the exact cost can tell
    floors[np.isnan(matrix.squares)] = np.nan
    return floors


def _costs(matrix: Matrix, slots: Any, metric: str, vector: Any) -> Any:
    """Worked out in float64 and rounded once, to the float32 that a reply carries."""
    vector, costs = vector.astype(np.float64), np.empty(len(slots), np.float32)
    step = max(_EXACT_VALUES // len(vector), 1)
    for start in range(0, len(slots), step):
        rows = matrix.vectors[slots[start : start + step]].astype(np.float64)
        if metric == "L2":
            exact = np.square(rows - vector).sum(axis=1)
        else:
            exact = -(rows * vector).sum(axis=1)
        if metric == "COSINE":
            lengths = np.linalg.norm(rows, axis=1) * np.linalg.norm(vector)
            exact /= np.where(lengths, lengths, 1)
        with np.errstate(over="ignore"):
            costs[start : start + step] = exact
    return costs
