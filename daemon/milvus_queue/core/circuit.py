"""The circuit breaker, and the back-off that it shares with the lanes."""

from dataclasses import dataclass
from typing import Literal

CircuitState = Literal["closed", "open", "half-open"]

HEALTHY_PROBE_S = 1.0
# The longest pause between probes bounds how late Milvus's return is noticed.
FIRST_PROBE_S, LONGEST_PROBE_S = 0.005, 1.5


def backoff_s(failures: int, first_s: float, longest_s: float, chance: float) -> float:
    """Doubles with each failure, up to a cap. `chance`, from 0 to 1, takes off up to half."""
    return min(first_s * 2.0 ** min(failures - 1, 32), longest_s) * (1 - chance / 2)


@dataclass(slots=True)
class Circuit:
    state: CircuitState = "closed"
    failures: int = 0  # in a row

    def probing(self) -> None:
        if self.state == "open":
            self.state = "half-open"

    def succeeded(self) -> None:
        """For probes only: a straggler's answer says little about now."""
        self.state, self.failures = "closed", 0

    def failed(self, threshold: int) -> None:
        self.failures += 1
        if self.failures >= threshold or self.state != "closed":
            self.state = "open"

    def probe_delay_s(self, chance: float) -> float:
        if not self.failures:
            return HEALTHY_PROBE_S
        return backoff_s(self.failures, FIRST_PROBE_S, LONGEST_PROBE_S, chance)
