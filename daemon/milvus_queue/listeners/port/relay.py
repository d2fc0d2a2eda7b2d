"""Sending a caller's message on to Milvus, as it came."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from milvus_queue.listeners.port.call import HOLD_S, PortCall
from milvus_queue.milvus import proto
from milvus_queue.milvus.faults import Fault
from milvus_queue.queue.queue import Queue


async def send(queue: Queue, call: PortCall, *, holding: bool = False) -> bytes:
    """Raises `MilvusAway`, or a `Fault` whose gRPC status is the caller's to have.

    `holding` is for a call that changes Milvus while others wait for it to end.
    """
    await queue.reads.require_milvus(call.method, None)
    timeout_s = call.remaining_s()
    if holding and timeout_s is None:
        timeout_s = HOLD_S
    link = queue.parts.link
    try:
        for lane in call.lanes() if link.server.lite else ():
            await link.opener.wait_for(lane, timeout_s)
        return await link.send(proto.SERVICE + call.method, call.payload, timeout_s, call.headers)
    except Fault as fault:
        if not fault.transport or fault.deadline_passed:
            raise
        doubt = ", and may have acted on the call" if holding and not fault.unapplied else ""
        raise queue.advice.degraded(call.method, None, f"Milvus gave no answer{doubt}.") from fault


@asynccontextmanager
async def quiet_turn(queue: Queue, call: PortCall, lane: str) -> AsyncIterator[None]:
    """The collection's turn to send, once no earlier call can still land."""
    async with queue.drain.quiet_turn(lane, call.wait_s()) as quiet:
        if not quiet:
            raise queue.advice.degraded(call.method, lane)
        yield


async def to_the_end(work: Coroutine[Any, Any, bytes]) -> bytes:
    """Finish `work` even if the caller goes away, and keep what the caller holds until then."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise
