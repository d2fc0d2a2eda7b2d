"""gRPC's standard health service. It reports on the daemon, which serves with Milvus away."""

import asyncio
from collections.abc import Callable
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from milvus_queue.milvus import proto

_PATH = "/grpc.health.v1.Health/"
_SERVICES = ("", proto.SERVICE.strip("/"))
_CODEC: dict[str, Any] = {
    "request_deserializer": HealthCheckRequest.FromString,
    "response_serializer": HealthCheckResponse.SerializeToString,
}
_WATCH_S = 0.5


class Health:
    """Looks at each call, where the library's servicer would have to be told of every change."""

    def __init__(self, stalled_parts: Callable[[], list[str]]) -> None:
        self._stalled_parts = stalled_parts
        self.stopping = False
        self.handlers: dict[str, Any] = {
            _PATH + "Check": grpc.unary_unary_rpc_method_handler(self._check, **_CODEC),
            _PATH + "Watch": grpc.unary_stream_rpc_method_handler(self._watch, **_CODEC),
        }

    def _report(self, service: str) -> Any:
        if service not in _SERVICES:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        down = self.stopping or self._stalled_parts()
        return HealthCheckResponse(status="NOT_SERVING" if down else "SERVING")

    async def _check(self, request: Any, context: Any) -> Any:
        if request.service not in _SERVICES:
            await context.abort(grpc.StatusCode.NOT_FOUND, "name no service, to ask of the daemon")
        return self._report(request.service)

    async def _watch(self, request: Any, context: Any) -> None:
        last = None
        while True:
            if (report := self._report(request.service)) != last:
                await context.write(last := report)
            await asyncio.sleep(_WATCH_S)
