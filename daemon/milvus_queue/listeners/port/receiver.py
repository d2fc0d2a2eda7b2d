"""Taking messages off the network a few at a time.

gRPC tells a message's size only once all of it is in memory, which is too late for admission.
So the rest of a burst stays with its senders, held there by flow control.
"""

import asyncio
from typing import Any

import grpc

from milvus_queue.core import limits
from milvus_queue.core.errors import InvalidRequest, Overloaded

OPTIONS = (
    ("grpc.max_receive_message_length", limits.CALL_BYTES),
    # What a call may send before it is read. Probing would raise that to many megabytes.
    ("grpc.http2.lookahead_bytes", 128 << 10),
    ("grpc.http2.bdp_probe", 0),
)
AT_ONCE = 8
_PATIENCE_S = 2.0  # then a sender that has stalled gives up its place, but not its call


class Receiver:
    def __init__(self) -> None:
        self._places = asyncio.Semaphore(AT_ONCE)
        self._later = asyncio.get_running_loop().call_later
        self._arriving = 0

    async def receive(self, context: Any) -> bytes:
        if self._arriving >= limits.CONNECTIONS:
            raise Overloaded(
                f"milvus-queue is overloaded: {self._arriving} calls are arriving; try again soon"
            )
        self._arriving += 1
        try:
            message = await self._read(context)
        finally:
            self._arriving -= 1
        if message is grpc.aio.EOF:
            raise InvalidRequest("the call carried no message")
        return bytes(message)

    async def _read(self, context: Any) -> Any:
        await self._places.acquire()
        held = True

        def leave() -> None:
            nonlocal held
            if held:
                held = False
                self._places.release()

        patience = self._later(_PATIENCE_S, leave)
        try:
            return await context.read()
        finally:
            patience.cancel()
            leave()
