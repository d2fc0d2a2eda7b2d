"""Calls to Milvus, and what they and the probes show about its health."""

import asyncio
import random
from collections.abc import Callable
from contextlib import suppress

import structlog
from grpc import StatusCode
from grpc.aio import AioRpcError

from milvus_queue.core.circuit import Circuit
from milvus_queue.core.ops import DEFAULT_DATABASE, lane_of, split_lane
from milvus_queue.milvus import faults, proto
from milvus_queue.milvus.channel import Headers, Transport
from milvus_queue.milvus.faults import Fault, Outcome
from milvus_queue.milvus.lite.opening import OPEN_TIMEOUT_S, Opener
from milvus_queue.milvus.proto import Message
from milvus_queue.milvus.server import Server

log = structlog.get_logger()

PROBE_TIMEOUT_S = 1.0
FIRST_PROBE_WAIT_S = 8.0  # long enough for the embedded Milvus to start
_PROBES_PER_RESET = 10
_OUT_OF_SERVICE = (proto.common.Abnormal, proto.common.Stopping)


class Link:
    def __init__(
        self,
        transport: Transport,
        threshold: Callable[[], int],
        on_change: Callable[[], None],
        chance: Callable[[], float] = random.random,
        stated_version: str | None = None,
    ) -> None:
        self.transport, self.chance = transport, chance
        self._threshold, self._on_change = threshold, on_change
        self._now = asyncio.get_running_loop().time
        self._wake = asyncio.Event()
        self.circuit = Circuit()
        self.server = Server(stated_version)
        self.opener = Opener(self._open)
        self.reason = "no answer yet"  # for the latest failure
        self.probes = 0
        self.returns = 0  # times that Milvus has been found, at first or after failed probes
        self.next_probe_at = 0.0
        self.away = False  # known to be; while it is neither this nor `up`, a probe will decide
        self._greeted = False
        self._probed = asyncio.Event()
        self._steady_since = float("inf")  # probes have been answered without a break since
        self._dead_at = float("-inf")  # when Milvus's process was last seen to be gone

    @property
    def up(self) -> bool:
        return self._greeted and not self.circuit.failures

    async def worth_calling(self) -> bool:
        """Whether Milvus may answer. Just after a start, this waits for the first probe."""
        if not self.probes:
            with suppress(TimeoutError):
                async with asyncio.timeout(FIRST_PROBE_WAIT_S):
                    await self._probed.wait()
        return self.probes > 0 and not self.away

    def presume_restarted(self) -> None:
        self._dead_at = self._now()

    def safe_at(self, since: float, deadline_s: float) -> float:
        """When a call that went unanswered before `since` can no longer land."""
        return since if self._dead_at >= since else max(since, self._steady_since) + deadline_s

    async def send(
        self, path: str, request: bytes, timeout_s: float | None, headers: Headers = ()
    ) -> bytes:
        """One attempt, as bytes. Raises `Fault` only when gRPC itself reports a failure."""
        started = self._now()
        try:
            reply = await self.transport.call(path, request, timeout_s, headers)
        except AioRpcError as error:
            fault = faults.from_rpc(error, self._now() - started)
            # A caller's own short deadline says nothing of Milvus, so a probe decides instead.
            if fault.code == StatusCode.UNAVAILABLE and not self.away:
                self._failed(fault)
            if fault.transport:
                self.probe_now()
            raise fault from error
        return reply

    async def call(self, method: str, request: Message, timeout_s: float) -> Message:
        """One attempt. Raises `Fault` unless Milvus reports success."""
        if self.server.lite and (name := getattr(request, "collection_name", "")):
            await self.opener.wait_for(lane_of(request.db_name, name), timeout_s)
        return await self._call(method, request, timeout_s)

    async def _open(self, lane: str) -> None:
        database, name = split_lane(lane)
        request = proto.milvus.DescribeCollectionRequest(db_name=database, collection_name=name)
        await self._call("DescribeCollection", request, OPEN_TIMEOUT_S)

    async def _call(self, method: str, request: Message, timeout_s: float) -> Message:
        database = getattr(request, "db_name", "") or DEFAULT_DATABASE
        path, headers = proto.SERVICE + method, [("dbname", database)]
        answer = await self.send(path, request.SerializeToString(), timeout_s, headers)
        reply = proto.reply_type(method).FromString(answer)
        if fault := faults.from_status(proto.status_of(reply), lite=self.server.lite):
            raise fault
        return reply

    def probe_now(self) -> None:
        if self.circuit.state == "closed":
            self._wake.set()

    def probe_even_if_open(self) -> None:
        self._wake.set()

    async def watch(self) -> None:
        """Probe for ever, one probe at a time."""
        while True:
            self._wake.clear()
            self.circuit.probing()
            await self._probe()
            self.probes += 1
            self._probed.set()
            self._on_change()
            delay_s = self.circuit.probe_delay_s(self.chance())
            self.next_probe_at = self._now() + delay_s
            with suppress(TimeoutError):
                async with asyncio.timeout(delay_s):
                    await self._wake.wait()

    async def _probe(self) -> None:
        was_open = self.circuit.state != "closed"
        started = self._now()
        try:
            if not self._greeted or self.server.wants_token:
                await self._greet()
            else:
                # Not CheckHealth: it polls every node of a cluster, and is slow if any one is.
                await self._ask("GetVersion" if self.server.lite else "GetComponentStates")
        except Fault as fault:
            self._steady_since = float("inf")
            # One slow probe can be a busy Milvus; it takes an open circuit to call that an outage.
            if fault.outcome == Outcome.UNREACHABLE or not self._greeted:
                self.away, self._greeted = True, False
            if fault.nobody_listening:
                self._dead_at = started
            self._failed(fault)
            past = self.circuit.failures - self._threshold()
            if fault.outcome == Outcome.TIMED_OUT and past >= 0 and not past % _PROBES_PER_RESET:
                await self.transport.reset()
            return
        self._steady_since = min(self._steady_since, self._now())
        self.circuit.succeeded()
        self.away = False
        if was_open:
            log.info("circuit closed: Milvus is back")

    async def _greet(self) -> None:
        refused_before = self.server.wants_token
        version, hello = await self._ask("GetVersion"), await self._ask("Connect")
        if version:
            self.server.version = version.version
        if hello:
            self.server.info = hello.server_info.SerializeToString()
        if not self._greeted or refused_before != self.server.wants_token:
            self.returns += 1
        self._greeted = True

    async def _ask(self, method: str) -> Message | None:
        """The reply, or None for a refusal: any answer shows that Milvus is there."""
        started = self._now()
        try:
            answer = await self.transport.call(proto.SERVICE + method, b"", PROBE_TIMEOUT_S, ())
        except AioRpcError as error:
            fault = faults.from_rpc(error, self._now() - started)
            if fault.transport:
                raise fault from error
            self._note_credentials(method, refused=fault.code == StatusCode.UNAUTHENTICATED)
            return None
        self._note_credentials(method, refused=False)
        reply = proto.reply_type(method).FromString(answer)
        if reply.status.code in (1, 2):  # starting or stopping
            raise Fault(Outcome.UNREACHABLE, f"Milvus is not ready: {reply.status.reason}")
        if method == "GetComponentStates" and reply.state.state_code in _OUT_OF_SERVICE:
            raise Fault(Outcome.UNREACHABLE, "Milvus is not ready: it reports itself unhealthy")
        return None if reply.status.code else reply

    def _note_credentials(self, method: str, *, refused: bool) -> None:
        """A refusal stands until Connect is answered: writes are judged by it between probes."""
        if refused or method == "Connect":
            self.server.wants_token = refused

    def _failed(self, fault: Fault) -> None:
        was_closed = self.circuit.state == "closed"
        self.reason = fault.reason
        self.opener.forget()
        self.circuit.failed(self._threshold())
        if was_closed and self.circuit.state == "open":
            self.away, self._greeted = True, False
            log.warning("circuit open: Milvus is away, and writes are kept", reason=fault.reason)
        self._on_change()
