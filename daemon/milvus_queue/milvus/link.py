"""Calls to Milvus, and the one answer to whether it is there.

It is there when it does useful work, and not merely when something answers. A proxy that is
starting, a suspended cluster and a gateway with no route to it are outages. A link that is only
full of the daemon's own rows is none.
"""

import random
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from math import inf

import structlog
from google.protobuf.message import DecodeError
from grpc import StatusCode
from grpc.aio import AioRpcError

from milvus_queue.concurrency.signals import Signal, now
from milvus_queue.core.circuit import Circuit
from milvus_queue.core.ops import DEFAULT_DATABASE, lane_of, split_lane
from milvus_queue.core.settings import Live
from milvus_queue.milvus import faults, methods, proto
from milvus_queue.milvus.channel import Headers, Transport
from milvus_queue.milvus.consistency import TICKS_PER_S
from milvus_queue.milvus.faults import Fault, Outcome
from milvus_queue.milvus.lite.locks import OPEN_TIMEOUT_S, Locks
from milvus_queue.milvus.proto import Message
from milvus_queue.milvus.server import Server

log = structlog.get_logger()

PROBE_TIMEOUT_S = 1.0
FIRST_PROBE_WAIT_S = 8.0  # long enough for the embedded Milvus to start
_RESET_EVERY_S = 20.0
_OUT_OF_SERVICE = (proto.common.Abnormal, proto.common.Stopping)
_BULK_BYTES = 128 << 10  # on a slow link, a probe can be stuck behind a message of this size
# Only something that has understood the call gives these.
_REFUSALS = faults.FORBIDDEN | {StatusCode.UNIMPLEMENTED, StatusCode.RESOURCE_EXHAUSTED}


def decode_reply(method: str, answer: bytes) -> Message:
    """Raises `Fault`."""
    try:
        return proto.reply_type(method).FromString(answer)
    except DecodeError:
        raise faults.undecodable(method) from None


def name_database(request: Message, database: str) -> Headers:
    """Put it in the request, and give its header. Some services refuse the name `default`."""
    database = "" if database == DEFAULT_DATABASE else database
    if hasattr(request, "db_name"):
        request.db_name = database
    return [("dbname", database)] if database else []


async def _nothing() -> None:
    pass


class Link:
    def __init__(
        self, transport: Transport, live: Live, chance: Callable[[], float] = random.random
    ) -> None:
        self.transport, self.chance, self._live = transport, chance, live
        self._wake = Signal()
        self._probe_wanted = False
        self.locks = Locks(self._open)
        self.circuit = Circuit()
        self.server = Server(live.settings.milvus.version)
        # Makes durable what Milvus has acknowledged, for a Milvus that does not do so itself.
        self.sync: Callable[[], Awaitable[None]] = _nothing
        self.changed = Signal()  # after every probe, and every failure of the connection
        self.watchers: list[Callable[[], None]] = []  # told only when `up` or `away` changes
        self.reason = "no answer yet"  # for the latest failure
        self.probes = 0
        self.returns = 0  # times that Milvus has been found, at first or after failed probes
        self.next_probe_at = 0.0
        self.down_at = now()  # when it last stopped being `up`
        self.returned_at = -inf  # when it last came back from being `away`
        self.away = False  # known to be; while it is neither this nor `up`, a probe will decide
        self._greeted = False
        self._unrepeatable = 0  # calls in flight that would be in doubt if they were cut off
        self._told: object = None  # the health that the watchers last heard of
        self._steady_since = inf  # probes have been answered without a break since
        self._reset_at = self._bulk_until = -inf
        self._probe_method = "GetVersion"
        self._last_refusal: object = None  # its code
        self._dead_at = -inf  # when Milvus's process was last seen to be gone

    @property
    def up(self) -> bool:
        return self._greeted and not self.circuit.failures

    @property
    def timeout_s(self) -> float:
        """The deadline of one call that the daemon makes for itself."""
        return self._live.settings.drain.timeout

    async def worth_calling(self) -> bool:
        """Whether Milvus may answer. Just after a start, this waits for the first probe."""
        if not self.probes:
            await self.changed.until(lambda: self.probes, FIRST_PROBE_WAIT_S)
        return self.probes > 0 and not self.away

    def presume_restarted(self) -> None:
        self._dead_at = now()

    def safe_at(self, since: float, deadline_s: float) -> float:
        """When a call that went unanswered before `since` can no longer land."""
        return since if self._dead_at >= since else max(since, self._steady_since) + deadline_s

    async def send(
        self, path: str, request: bytes, timeout_s: float | None, headers: Headers = ()
    ) -> bytes:
        """One attempt, as bytes. Raises `Fault` only when gRPC itself reports a failure."""
        started = now()
        unrepeatable = not methods.is_safe_to_repeat(path.rpartition("/")[2])
        self._unrepeatable += unrepeatable
        self._note_size(request)
        try:
            return self._note_size(await self.transport.call(path, request, timeout_s, headers))
        except AioRpcError as error:
            fault = faults.from_rpc(error, now() - started)
            # A caller's own short deadline says nothing of Milvus, so a probe decides instead.
            if fault.code == StatusCode.UNAVAILABLE and not self.away:
                self._failed(fault)
            if fault.transport:
                self.probe_now()
            raise fault from error
        finally:
            self._unrepeatable -= unrepeatable

    def _note_size(self, message: bytes) -> bytes:
        if len(message) >= _BULK_BYTES:
            self._bulk_until = now() + self.timeout_s
        return message

    async def call(self, method: str, request: Message, timeout_s: float) -> Message:
        """One attempt. Raises `Fault` unless Milvus reports success."""
        return self.accepted(method, await self.exchange(method, request, timeout_s))

    async def exchange(self, method: str, request: Message, timeout_s: float) -> bytes:
        """One attempt. The reply may be a refusal."""
        name, deadline = getattr(request, "collection_name", ""), now() + timeout_s
        async with self.locked(method, [lane_of(request.db_name, name)] if name else [], timeout_s):
            # A change keeps its whole time, since one that is cut off may still land.
            left_s = max(deadline - now(), 0.001) if methods.is_read_only(method) else timeout_s
            return await self._send_request(method, request, left_s)

    def locked(
        self, method: str, lanes: Sequence[str], timeout_s: float | None
    ) -> AbstractAsyncContextManager[None]:
        """A call to these collections that uses `send` must be made inside this."""
        is_needed = lanes and self.server.dialect.needs_locks
        return self.locks.holding(method, lanes, timeout_s) if is_needed else nullcontext()

    async def _open(self, lane: str) -> None:
        method, (database, name) = "DescribeCollection", split_lane(lane)
        request = proto.milvus.DescribeCollectionRequest(db_name=database, collection_name=name)
        self.accepted(method, await self._send_request(method, request, OPEN_TIMEOUT_S))

    async def _send_request(self, method: str, request: Message, timeout_s: float) -> bytes:
        for field in ("expr", "dsl"):
            if text := getattr(request, field, ""):
                setattr(request, field, self.server.dialect.spell(text))
        headers = name_database(request, getattr(request, "db_name", ""))
        return await self.send(
            proto.SERVICE + method, request.SerializeToString(), timeout_s, headers
        )

    def accepted(self, method: str, answer: bytes) -> Message:
        """The reply. Raises `Fault` unless it reports success."""
        reply = decode_reply(method, answer)
        if fault := self.fault_in(reply):
            raise fault
        return reply

    async def clock_s(self) -> float | None:
        """Milvus's own time, since the epoch. None if it will not say. Raises `Fault`."""
        request = proto.milvus.AllocTimestampRequest()
        try:
            reply = await self.call("AllocTimestamp", request, self.timeout_s)
        except Fault as fault:
            if fault.transport:
                raise
            return None
        return float(reply.timestamp / TICKS_PER_S)

    def fault_in(self, reply: Message) -> Fault | None:
        return faults.from_status(proto.status_of(reply), self.server.dialect)

    def probe_now(self, *, even_if_open: bool = False) -> None:
        if even_if_open or self.circuit.state == "closed":
            self._probe_wanted = True
            self._wake.fire()

    async def watch(self) -> None:
        """Probe for ever, one probe at a time."""
        while True:
            self._probe_wanted = False
            self.circuit.probing()
            await self._probe()
            self.probes += 1
            delay_s = self.circuit.probe_delay_s(self.chance())
            self.next_probe_at = now() + delay_s
            self._announce()
            await self._wake.until(lambda: self._probe_wanted, delay_s)

    def _announce(self) -> None:
        self.changed.fire()
        if self._told != (health := (self.up, self.away, self.returns)):
            self._told = health
            for watcher in self.watchers:
                watcher()

    async def _probe(self) -> None:
        was_open = self.circuit.state != "closed"
        started = now()
        try:
            if not self._greeted or self.server.wants_token or not self.server.version:
                await self._greet()
            elif not await self._ask(self._probe_method):
                await self._greet()
                self._probe_method = "GetVersion"  # a call that fails every second would fill a log
        except Fault as fault:
            self._steady_since = inf
            if fault.nobody_listening:
                self._dead_at = started
            # One slow probe can be a busy Milvus; it takes an open circuit to call that an outage.
            self._failed(fault, away=fault.outcome == Outcome.UNREACHABLE or not self._greeted)
            if fault.outcome == Outcome.TIMED_OUT and self._should_reconnect():
                self._reset_at = now()
                await self.transport.reset()
            return
        self._steady_since = min(self._steady_since, now())
        self.circuit.succeeded()
        if self.away:
            self.away, self.returned_at = False, now()
        if was_open:
            log.info("circuit closed: Milvus is back")

    def _should_reconnect(self) -> bool:
        """A dead peer's socket can look open for hours. But a Milvus that has only stalled will
        answer the calls that it has, so those that cannot be repeated are waited for at first.
        """
        waits = self._unrepeatable and now() < self.down_at + self._live.settings.port.wait
        return self.away and not waits and now() >= self._reset_at + _RESET_EVERY_S

    async def _greet(self) -> None:
        refused_before = self.server.wants_token
        version, hello = await self._ask("GetVersion"), await self._ask("Connect")
        if version is hello is None and self._last_refusal == StatusCode.UNIMPLEMENTED:
            why = "something answers there, and is not Milvus; check the address and its route"
            raise Fault(Outcome.UNREACHABLE, why)
        if version:
            self.server.version = version.version
        if hello:
            self.server.info = hello.server_info.SerializeToString()
        if not self._greeted or refused_before != self.server.wants_token:
            self.returns += 1
        self._greeted, self._probe_method = True, self.server.dialect.probe_method

    async def _ask(self, method: str) -> Message | None:
        """The reply, or None for a refusal. Raises `Fault` if Milvus is not there."""
        started = now()
        try:
            answer = await self._past_any_bulk(proto.SERVICE + method)
        except AioRpcError as error:
            fault = faults.from_rpc(error, now() - started)
            if fault.code not in _REFUSALS:
                raise (
                    fault if fault.transport else Fault(Outcome.UNREACHABLE, fault.reason)
                ) from None
            self._last_refusal = fault.code
            self._note_credentials(method, refused=fault.code == StatusCode.UNAUTHENTICATED)
            return None
        self._note_credentials(method, refused=False)
        reply = decode_reply(method, answer)
        if reply.status.code in (1, 2):  # starting or stopping
            raise Fault(Outcome.UNREACHABLE, f"Milvus is not ready: {reply.status.reason}")
        if method == "GetComponentStates" and reply.state.state_code in _OUT_OF_SERVICE:
            raise Fault(Outcome.UNREACHABLE, "Milvus is not ready: it reports itself unhealthy")
        return None if reply.status.code else reply

    async def _past_any_bulk(self, path: str) -> bytes:
        """The usual connection goes first, since only its own probes can show that it is dead."""
        try:
            return await self.transport.call(path, b"", PROBE_TIMEOUT_S, ())
        except AioRpcError as error:
            if error.code() != StatusCode.DEADLINE_EXCEEDED or now() > self._bulk_until:
                raise
        return await self.transport.call_aside(path, PROBE_TIMEOUT_S)

    def _note_credentials(self, method: str, *, refused: bool) -> None:
        """A refusal stands until Connect is answered: writes are judged by it between probes."""
        if refused or method == "Connect":
            self.server.wants_token = refused

    def _failed(self, fault: Fault, *, away: bool = False) -> None:
        was_closed = self.circuit.state == "closed"
        if self.up:
            self.down_at = now()
        self.reason = fault.reason
        self.locks.forget_opened()
        self.circuit.failed(self._live.settings.circuit.failures)
        if away or self.circuit.state == "open":
            self.away, self._greeted = True, False
        if was_closed and self.circuit.state == "open":
            log.warning("circuit open: Milvus is away, and writes are kept", reason=fault.reason)
        self._announce()
