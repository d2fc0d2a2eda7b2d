"""An operator's jobs: loading a file, and questions to a long history."""

import json
import subprocess
import sys
import time
from functools import partial

import pyarrow
import pyarrow.parquet

from tests.bench import rows, servers
from tests.bench.report import OURS, Target, Work
from tests.bench.rows import COLLECTION
from tests.support.daemon import PROGRAM

FILE_ROWS, HISTORY_ROWS, A_CALL = 20_000, 1_000_000, 1000
HISTORY_DIM = 64
SCRIPT = """
import itertools, json, sys, pymilvus
uri, name, path = sys.argv[1:]
client = pymilvus.MilvusClient(uri)
if path.endswith(".parquet"):
    import pyarrow.parquet
    batches = (b.to_pylist() for b in pyarrow.parquet.ParquetFile(path).iter_batches(1000))
else:
    lines = map(json.loads, open(path))
    batches = iter(lambda: list(itertools.islice(lines, 1000)), [])
for batch in batches:
    client.insert(name, batch)
"""
# Prints the seconds and the peak heap of the command that follows. Mapped segments are left out.
MEASURE = """
import re, subprocess, sys, time
started, peak = time.perf_counter(), 0
with subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL) as command:
    while command.poll() is None:
        found = re.search(r"RssAnon:\\s*(\\d+)", open(f"/proc/{command.pid}/status").read())
        peak = max(peak, int(found[1]) if found else 0)
        time.sleep(0.02)
print(time.perf_counter() - started, peak / 1e3)
sys.exit(command.returncode)
"""


def _write_file(directory, suffix):
    made, path = rows.make(FILE_ROWS, lists=True), directory / f"rows{suffix}"
    if suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in made))
    else:
        table = pyarrow.Table.from_pylist([row | {"meta": json.dumps(row["meta"])} for row in made])
        pyarrow.parquet.write_table(table, path)
    return path


def _load(suffix, ours):
    with servers.lite() as milvus, servers.daemon(milvus) as daemon:
        path = _write_file(daemon.home, suffix)
        command = [sys.executable, "-c", SCRIPT, milvus.uri, COLLECTION, path]
        if ours:
            command = [*PROGRAM, "enqueue", COLLECTION, path, "--dir", daemon.dir]
        started = time.perf_counter()
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        daemon.client().flush(600)
        elapsed = time.perf_counter() - started
        [found] = milvus.admin.query(COLLECTION, "id != ''", output_fields=["count(*)"])
        assert found["count(*)"] == FILE_ROWS
    return {"rows/s": FILE_ROWS / elapsed}


def _history():
    """Each user's rows come in one call. Milvus only acknowledges, so this times the history."""
    with servers.sink() as milvus, servers.daemon(milvus) as daemon:
        milvus.create("long", rows.schema(HISTORY_DIM))
        client, results = daemon.client(timeout=600), {}
        for user in range(HISTORY_ROWS // A_CALL):
            client.upsert("long", rows.make(A_CALL, user, dim=HISTORY_DIM))
        client.flush()
        for words in (
            ("trace", "long", "500-500"),
            ("erase", "long", "--filter", 'meta["user"] == "user-500"', "--yes"),
        ):
            command = [sys.executable, "-c", MEASURE, *PROGRAM, *words, "--dir", daemon.dir]
            seconds, peak = map(float, subprocess.check_output(command).split())
            results |= {f"s {words[0]}": seconds, f"MB {words[0]}": peak}
    return results


def works():
    for suffix in (".jsonl", ".parquet"):
        yield Work(
            f"load{suffix}",
            f"Loading {FILE_ROWS:,} rows from {suffix} into Lite, as whole processes",
            {
                OURS: partial(_load, suffix, True),
                "a pymilvus script": partial(_load, suffix, False),
            },
            [Target("rows/s", 1)],
            slow=True,
        )
    yield Work(
        "trace-erase",
        f"trace and erase on a history of {HISTORY_ROWS:,} rows",
        {OURS: _history, "the target": lambda: {"s trace": 5}},
        [Target("s trace", 1)],
        slow=True,
    )
