"""What one collection's passes remember from each to the next. A restart may forget all of it."""

from dataclasses import dataclass, field
from math import inf

from milvus_queue.core.fold import Origin
from milvus_queue.milvus import faults
from milvus_queue.milvus.faults import Fault, Outcome

BATCH_BYTES = 3 << 20
# Some rate limits never admit a call above a certain size. After the first of these times with
# nothing admitted, batches shrink to the largest that has landed, and after the second, further.
_REFILL_S, _LONGEST_DEBT_S = 3.0, 120.0


@dataclass
class Progress:
    batch_bytes: int = BATCH_BYTES
    recheck: bool = False  # Milvus refused something, so every write is validated again
    apart_until: int = 0  # up to this write, those sent at most once do not share a request
    # The actions of an unfinished run that have landed, each named by its last origin. Without
    # this, a limit that admits less than a run would get the run's first batch for ever.
    landed: set[Origin] = field(default_factory=set)
    ends_at: float = inf  # an unfinished run takes no newer write, or it might never finish
    calls_landed: int = 0
    _run: object = None
    _limited_since: float = inf
    _largest_landed: int = 0

    def begin(self, run: object) -> None:
        """`run` identifies the run's start and its destination."""
        if run != self._run:
            self._run, self.landed, self.ends_at = run, set(), inf

    def forget(self) -> None:
        """The run is settled, or the lane has changed under it."""
        self.begin(None)
        self.recheck = False

    def call_landed(self, size: int) -> None:
        self.calls_landed += 1
        self._largest_landed = max(self._largest_landed, size)
        if self._limited_since == inf:
            self.batch_bytes = min(max(self.batch_bytes, size) * 5 // 4, BATCH_BYTES)
        self._limited_since = inf

    def call_failed(self, fault: Fault, size: int, now: float) -> None:
        """`size` is about that of the call's rows, in bytes."""
        size = min(size, self.batch_bytes)
        if fault.outcome == Outcome.TIMED_OUT:
            self.batch_bytes = size // 2  # it may be more than Milvus can take within a deadline
        elif fault.code == faults.RATE_LIMIT:
            self._limited_since = min(self._limited_since, now)
            if now - self._limited_since >= _LONGEST_DEBT_S:
                self._largest_landed = 0
            if now - self._limited_since >= _REFILL_S and size > self._largest_landed:
                self.batch_bytes = max(size // 4, self._largest_landed)
        self.recheck |= fault.code == faults.NO_PARTITION or fault.outcome == Outcome.AMBIGUOUS
