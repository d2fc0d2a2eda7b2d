"""Asking Milvus for a view that includes what the drain has delivered."""

from typing import NamedTuple

from milvus_queue.milvus.proto import Message, common

_BOUNDED_LAG_S = 5.0  # Milvus's default for how stale a Bounded read may be
_RECENT_S = 60.0
_TICKS_PER_S = 1000 << 18
_SPECIAL_TIMESTAMPS = 2  # up to here, a guarantee stands for a level and not for a time


class Delivered(NamedTuple):
    """A lane's latest delivery."""

    timestamp: int  # Milvus's own; 0 if it is not known, as after a restart
    at: float


def skips_wait(request: Message) -> bool:
    return not request.use_default_consistency and request.consistency_level == common.Eventually


def include(request: Message, default_level: int, delivered: Delivered, now: float) -> bool:
    """Raise a read's guarantee to cover `delivered`, and never lower it. True if it changed."""
    asked = request.guarantee_timestamp
    level = default_level if request.use_default_consistency else request.consistency_level
    parameters = getattr(request, "query_params", None) or getattr(request, "search_params", ())
    pinned = asked > _SPECIAL_TIMESTAMPS and any(pair.key == "iterator" for pair in parameters)
    strong = level == common.Strong and (request.use_default_consistency or not asked)
    age_s = now - delivered.at
    if pinned or strong or (level == common.Bounded and age_s > _RECENT_S):
        return False
    request.use_default_consistency = False
    if not delivered.timestamp:
        request.consistency_level, request.guarantee_timestamp = common.Strong, 0
        return True
    # A Bounded read must also see what other hosts wrote since. The local clock only measures
    # elapsed time here: a timestamp ahead of Milvus's own would block the read.
    since_s = max(age_s - _BOUNDED_LAG_S, 0) if level == common.Bounded else 0
    request.consistency_level = common.Session
    request.guarantee_timestamp = max(asked, delivered.timestamp + int(since_s * _TICKS_PER_S))
    return True
