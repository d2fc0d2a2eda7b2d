"""Giving up a wait for Milvus: as soon as the probes do, or when the caller's time is up."""

import asyncio
from collections.abc import Awaitable, Callable
from math import inf
from typing import TypeVar

from milvus_queue.concurrency.signals import now
from milvus_queue.milvus.faults import Fault, Outcome
from milvus_queue.milvus.link import Link

T = TypeVar("T")


async def unless_away(link: Link, work: Callable[[], Awaitable[T]]) -> T:
    """Raises `Fault` once Milvus is away, even if a call to it would hang for much longer."""
    limit = asyncio.timeout(None)

    def give_up_if_away() -> None:
        if link.away and limit.when() is None:
            limit.reschedule(now())

    try:
        if not link.away:
            async with limit:
                link.watchers.append(give_up_if_away)
                try:
                    return await work()
                finally:
                    link.watchers.remove(give_up_if_away)
    except TimeoutError:
        if not limit.expired():
            raise
    raise Fault(Outcome.UNREACHABLE, link.reason)


async def answer_within(wait_s: float, asking: Awaitable[T]) -> T:
    """For a question that changes nothing. Raises `Fault` after `wait_s`."""
    try:
        async with asyncio.timeout(None if wait_s == inf else wait_s):
            return await asking
    except TimeoutError:
        why = f"no answer within {wait_s:.3g} s"
        raise Fault(Outcome.UNREACHABLE, why, unapplied=True) from None
