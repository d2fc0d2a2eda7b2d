"""What a failed call is told about whether it took effect. Nothing else says so."""

from xxhash import xxh3_64_intdigest

from milvus_queue.core.errors import OutcomeUnknown, QueueError
from milvus_queue.milvus import methods
from milvus_queue.proxy.call import Call

NOT_CARRIED_OUT = "This call was not carried out, and is not queued."
MAY_HAVE_LANDED = (
    "An attempt at this call got no answer, so it may have taken effect. "
    "Look in Milvus before you repeat it."
)
_REMEMBERED = 4096


class Outcomes:
    """An SDK resends a call whose connection broke, and its caller hears only of the last attempt.
    So the calls that were left in doubt are remembered, and a resend inherits the doubt.
    """

    def __init__(self) -> None:
        self._in_doubt: dict[int, None] = {}  # fingerprints, oldest first

    def note_failure(self, call: Call) -> None:
        if call.may_have_landed:
            self._in_doubt[_fingerprint(call)] = None
            if len(self._in_doubt) > _REMEMBERED:
                del self._in_doubt[next(iter(self._in_doubt))]

    def note_answer(self, call: Call) -> None:
        if self._in_doubt and not methods.is_read_only(call.method):
            self._in_doubt.pop(_fingerprint(call), None)

    def explained(self, call: Call, error: QueueError) -> QueueError:
        """For an error which says that the call's latest attempt did nothing."""
        if call.may_have_landed or (self._in_doubt and _fingerprint(call) in self._in_doubt):
            return OutcomeUnknown(f"{MAY_HAVE_LANDED} {error}")
        return type(error)(f"{error} {NOT_CARRIED_OUT}", **vars(error))


def _fingerprint(call: Call) -> int:
    caller = f"{call.method} {call.header('dbname')} {call.authorization}"
    return xxh3_64_intdigest(call.received, xxh3_64_intdigest(caller.encode(errors="replace")))
