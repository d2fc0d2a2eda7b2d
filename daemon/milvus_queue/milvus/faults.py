"""What a failed call to Milvus means for the write that it carried."""

from enum import Enum

from grpc import StatusCode
from grpc.aio import AioRpcError

from milvus_queue.milvus.proto import Message

NOT_FOUND = frozenset({100, 800})  # no such collection; no such database
NOT_LOADED = frozenset({101, 103, 201})
_ROW_CODES = frozenset({1100, 1101, 1102})
_TIMEOUT_CODES = frozenset({10000, 10001})
_UNTYPED = 65535
# Raised before anything is written: limits, quotas, and the state of the collection.
_REFUSING_CODES = frozenset({1, 4, 8, 9, 106, 108, 109, 110, 200, 1400, 1401})
_LITE_INVALID, _LITE_UNEXPECTED = 6, 1
_LEGACY_NOT_FOUND = 4
_STALLED_S = 1.0


class Outcome(Enum):
    UNREACHABLE = "unreachable"
    TIMED_OUT = "timed out"  # the call may still land
    NOT_NOW = "not now"
    ROW = "row fault"
    AMBIGUOUS = "ambiguous"  # either a row's fault or the server's


class Fault(Exception):
    def __init__(
        self,
        outcome: Outcome,
        reason: str,
        *,
        code: int | StatusCode | None = None,
        unapplied: bool = False,
    ) -> None:
        super().__init__(reason)
        self.outcome, self.code = outcome, code
        self.reason = reason[:1000]
        self.unapplied = unapplied  # none of the write can have landed

    @property
    def transport(self) -> bool:
        """Whether Milvus gave no answer at all."""
        lost = self.outcome in (Outcome.UNREACHABLE, Outcome.TIMED_OUT)
        return lost and not isinstance(self.code, int)

    @property
    def deadline_passed(self) -> bool:
        return self.code == StatusCode.DEADLINE_EXCEEDED

    def harmless(self) -> "Fault":
        """The same failure for a call that wrote nothing: no row's fault, and nothing to land."""
        outcome = Outcome.UNREACHABLE if self.transport else Outcome.NOT_NOW
        return Fault(outcome, self.reason, code=self.code, unapplied=True)

    @property
    def nobody_listening(self) -> bool:
        """The server's process is gone, and with it any call that it had not applied."""
        gone = ("Connection refused", "No such file or directory")
        return self.transport and any(words in self.reason for words in gone)


def from_status(status: Message, *, lite: bool) -> Fault | None:
    if not (status.code or status.error_code):
        return None
    # DescribeCollection reports a missing collection in the old forms, with no code.
    absent = status.error_code == _LEGACY_NOT_FOUND or "can't find collection" in status.reason
    code = status.code or (100 if absent else _UNTYPED)
    if lite:
        # Lite has one code for all that is invalid, a missing database included.
        missing = "database" in status.reason.lower() and "not exist" in status.reason
        code = {_LITE_INVALID: 800 if missing else 1100, _LITE_UNEXPECTED: _UNTYPED}.get(code, code)
    reason = f"{status.reason} (code {status.code or status.error_code})"
    if code in _ROW_CODES:
        return Fault(Outcome.ROW, reason, code=code, unapplied=True)
    if code == _UNTYPED:
        return Fault(Outcome.AMBIGUOUS, reason, code=code)
    if code in _TIMEOUT_CODES:
        return Fault(Outcome.TIMED_OUT, reason, code=code)
    unapplied = code in _REFUSING_CODES | NOT_FOUND | NOT_LOADED
    return Fault(Outcome.NOT_NOW, reason, code=code, unapplied=unapplied)


def from_rpc(error: AioRpcError, elapsed_s: float) -> Fault:
    code, details = error.code(), error.details() or ""
    # gRPC opens with words that say nothing, and would crowd the cause out of a message.
    reason = f"{code.name}: {details.rpartition('; last error: ')[2].removeprefix('UNKNOWN: ')}"
    if code == StatusCode.UNAVAILABLE:
        unsent = "failed to connect" in details.lower() or "resol" in details
        # A call that had stalled before its connection broke is as likely to land late as any.
        late = not unsent and elapsed_s >= _STALLED_S
        outcome = Outcome.TIMED_OUT if late else Outcome.UNREACHABLE
        return Fault(outcome, reason, code=code, unapplied=unsent)
    if code in (StatusCode.DEADLINE_EXCEEDED, StatusCode.CANCELLED):
        return Fault(Outcome.TIMED_OUT, reason, code=code)
    if code == StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
        return Fault(Outcome.ROW, reason, code=code, unapplied=True)
    refused = (StatusCode.UNAUTHENTICATED, StatusCode.PERMISSION_DENIED, StatusCode.UNIMPLEMENTED)
    return Fault(Outcome.NOT_NOW, reason, code=code, unapplied=code in refused)
