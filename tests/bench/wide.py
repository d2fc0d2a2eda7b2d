"""Other shapes of write, and the commands: small, and at ten times the size."""

import asyncio
import json
import subprocess
import sys
import time
from functools import partial

from milvus_queue import AsyncClient
from tests.bench import rows, servers
from tests.bench.report import OURS, Target, Work
from tests.bench.rows import COLLECTION
from tests.support.daemon import PROGRAM

SIZES = (2000, 20_000)
A_CALL = 100
ITERATOR = """
import sys, pymilvus
client = pymilvus.MilvusClient(sys.argv[1])
pages = client.query_iterator(sys.argv[2], batch_size=16_384, output_fields=["id"])
for page in iter(pages.next, []):
    print("\\n".join(row["id"] for row in page))
"""


def _seconds(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def _writes(write, collections=1, **shape):
    """Rows a second, from the first call until a server that only acknowledges has them all."""
    found = {}
    with servers.sink() as milvus, servers.daemon(milvus) as daemon:
        schema = rows.schema(shape.get("dim", rows.DIM), shape.get("sparse", False))
        names = [milvus.create(f"c{n}", schema) for n in range(collections)]
        client = daemon.client()
        for name in names:
            client.upsert(name, rows.make(1, **shape))
        for size in SIZES:
            made = rows.make(size, **shape)
            elapsed = _seconds(partial(write, daemon, names, made)) + _seconds(
                partial(client.flush, 600)
            )
            found[f"of {size:,} rows/s"] = size / elapsed
    return found


def _calls(method, item=lambda row: row, a_call=A_CALL):
    def write(daemon, names, made):
        call = getattr(daemon.client(), method)
        for number, start in enumerate(range(0, len(made), a_call)):
            call(names[number % len(names)], [*map(item, made[start : start + a_call])])

    return write


def _tasks(daemon, names, made):
    async def write():
        async with AsyncClient(daemon.socket) as client:

            async def agent(mine):
                for row in mine:
                    await client.upsert(names[0], row)

            await asyncio.gather(*(agent(made[n::32]) for n in range(32)))

    asyncio.run(write())


def _updates():
    """On Lite, since an update reads first."""
    found = {}
    with servers.lite() as milvus, servers.daemon(milvus) as daemon:
        client = daemon.client()
        for size in (SIZES[0] // 4, SIZES[1] // 4):
            made = rows.make(size)
            client.wait(client.upsert(COLLECTION, made), 600)
            write = _calls("update", lambda row: {"id": row["id"], "text": "changed"})
            elapsed = _seconds(partial(write, daemon, [COLLECTION], made)) + _seconds(
                partial(client.flush, 600)
            )
            found[f"of {size:,} rows/s"] = size / elapsed
    return found


def cli_seconds(daemon, *words):
    """Seconds for the whole process."""
    command = [*PROGRAM, *map(str, words), "--dir", daemon.dir]
    started = time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    if done.returncode not in (0, 1):
        raise AssertionError(done.stderr)
    return time.perf_counter() - started


def _commands(size):
    with servers.lite() as milvus, servers.daemon(milvus, paused=True) as daemon:
        file = daemon.home / "rows.jsonl"
        file.write_text("".join(json.dumps(row) + "\n" for row in rows.make(size, lists=True)))
        milvus.create("copy", rows.schema())
        steps = [
            ("enqueue", COLLECTION, file),
            ("status",),
            ("segments",),
            ("export",),
            ("verify",),
            ("resume",),
            ("drain",),
            ("ids", COLLECTION),
            ("audit", COLLECTION),
            ("pause",),
            ("reinject", COLLECTION, "--into", "copy"),
            ("clear", "copy", "--yes"),
            ("dead", "list"),
            ("prune", "--older-than", "0s", "--archive", daemon.home / "archive"),
        ]
        return {f"s {step[0]}": cli_seconds(daemon, *step) for step in steps}


def _ids(ours):
    count = 100_000
    with servers.lite() as milvus, servers.daemon(milvus) as daemon:
        milvus.create("small", rows.schema(8))
        client = daemon.client()
        client.wait(client.upsert("small", rows.make(count, dim=8)), 600)
        milvus.admin.flush("small")
        if ours:
            return {"ids/s": count / cli_seconds(daemon, "ids", "small")}
        command = [sys.executable, "-c", ITERATOR, milvus.uri, "small"]
        run = partial(subprocess.run, command, stdout=subprocess.DEVNULL, check=True)
        return {"ids/s": count / _seconds(run)}


def works():
    upserts = _calls("upsert")
    shapes = {
        "upserts, 100 a call": partial(_writes, upserts),
        "vectors as lists": partial(_writes, upserts, lists=True),
        "dimension 8": partial(_writes, upserts, dim=8),
        "dimension 4,096": partial(_writes, upserts, dim=4096),
        "sparse, 100 entries": partial(_writes, upserts, sparse=True),
        "deletes": partial(_writes, _calls("delete", lambda row: row["id"])),
        "one row a call": partial(_writes, _calls("upsert", a_call=1)),
        "the same, 100 collections": partial(_writes, _calls("upsert", a_call=1), 100),
        "AsyncClient, 32 tasks": partial(_writes, _tasks),
        "updates, into Lite": _updates,
    }
    yield Work("shapes", "One process, until delivered", shapes, slow=True)
    sized = {f"{size:,} rows": partial(_commands, size) for size in SIZES}
    yield Work("commands", "Commands, as whole processes", sized, slow=True)
    contenders = {OURS: partial(_ids, True), "pymilvus's iterator": partial(_ids, False)}
    yield Work(
        "ids",
        "Printing 100,000 ids from Lite, as whole processes",
        contenders,
        [Target("ids/s", 1)],
    )
