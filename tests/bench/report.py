"""Rounds in alternating order, and their medians, spreads and ratios."""

import os
from dataclasses import dataclass, field
from statistics import median

OURS = "milvus-queue"


@dataclass
class Target:
    """How many times better than the best of `peers` we mean to be, on one measure."""

    measure: str
    ratio: float
    peers: tuple = ()  # all of them, if empty
    ours: str = OURS


@dataclass
class Work:
    name: str
    title: str
    contenders: dict  # name: a function that runs one round and returns {measure: value}
    targets: list = field(default_factory=list)
    results: dict = field(default_factory=dict)
    slow: bool = False  # so it runs one round only

    def run(self, rounds):
        for number in range(1 if self.slow else rounds):
            for name in list(self.contenders)[:: -1 if number % 2 else 1]:
                os.sync()  # so that nobody pays for the last contender's dirty pages
                for measure, value in self.contenders[name]().items():
                    self.results.setdefault(name, {}).setdefault(measure, []).append(value)

    def ratio(self, target):
        """Above 1 when we are better: rates are better high, and times low."""
        sign = 1 if target.measure.endswith("/s") else -1
        medians = {
            name: median(found[target.measure])
            for name, found in self.results.items()
            if target.measure in found
        }
        peers = target.peers or [name for name in medians if not name.startswith(OURS)]
        best = max(peers, key=lambda name: sign * medians[name])
        return (medians[target.ours] / medians[best]) ** sign, best

    def print(self):
        print(f"\n[{self.name}] {self.title}")
        for name, found in self.results.items():
            cells = [_cell(measure, values) for measure, values in found.items()]
            for start in range(0, len(cells), 3):
                print(f"  {'' if start else name:<35} {'   '.join(cells[start : start + 3])}")
        for target in self.targets:
            ratio, best = self.ratio(target)
            verdict = "met" if ratio >= target.ratio else "MISSED"
            print(
                f"  => {target.ours}, {target.measure}: {ratio:.2f}x {best}; "
                f"target {target.ratio:.2g}x {verdict}",
                flush=True,
            )


def _cell(measure, values):
    middle, least, most = (
        f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
        for value in (median(values), min(values), max(values))
    )
    return f"{middle} {measure}" + (f" ({least}-{most})" if least != most else "")
