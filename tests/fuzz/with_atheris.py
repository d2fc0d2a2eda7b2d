"""Coverage-guided fuzzing. Install atheris, then:

python -m tests.fuzz.with_atheris -max_total_time=300
"""

import sys

import atheris

with atheris.instrument_imports(include=["milvus_queue", "roll_journal"]):
    from tests.fuzz import targets


def try_one(data):
    if data:
        targets.ALL[data[0] % len(targets.ALL)](data[1:])


if __name__ == "__main__":
    atheris.Setup(sys.argv, try_one)
    atheris.Fuzz()
