"""How fast the daemon starts. The journals are written directly, which is much quicker."""

import json
import os
import time
from contextlib import ExitStack
from functools import cache, partial

from milvus_queue.client.payloads import pack_items
from milvus_queue.core import records
from milvus_queue.core.ops import Op, Write
from milvus_queue.store.ledger import Ledger
from roll_journal import Journal
from tests.bench import rows
from tests.bench.report import OURS, Target, Work
from tests.bench.rows import COLLECTION
from tests.support.daemon import Daemon
from tests.support.ports import HOST, free_port

PENDING, HISTORY = 400_000, 10_000_000
WRITERS = 32


def _write(daemon, count, dim, a_commit, delivered):
    """Single-row writes, left as a kill -9 would leave them."""
    payload = pack_items(rows.make(1, dim=dim) if dim else [{"id": "a"}], ["vector"])
    body = Write(Op.UPSERT, "", None, None, 0, 0, {"vector": "float32"}, []).pack(payload)
    ledger = Ledger(Journal(daemon.dir))
    ledger.replay()
    ledger.commit([(records.Target(daemon.milvus), b"")])
    for first in range(0, count, a_commit):
        calls = range(first, first + a_commit)
        ledger.commit(
            [(records.Queued(COLLECTION, 0, 1, b"%12d" % (n % WRITERS), n), body) for n in calls]
        )
        if delivered:
            ledger.commit([(records.End(COLLECTION, ledger.last), b"")])
    ledger.journal.close()


def _start(daemon):
    daemon()  # its journal is written before the clock starts
    started = time.monotonic()
    daemon().start()
    seconds = time.monotonic() - started
    status, memory = daemon().status(), daemon().rss_anon()
    daemon().kill()
    return seconds, status, memory


def _evict(directory):
    """From the page cache, as after a reboot."""
    os.sync()
    for path in (directory / "segments").iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _replay(backlog, empty):
    _evict(backlog().dir)
    cold_s = _start(backlog)[1]["replay"]["seconds"]
    _, status, memory = _start(backlog)
    if status["pending"] != PENDING:
        raise AssertionError(f"{status['pending']} rows are pending")
    grown = memory - _start(empty)[2]
    return {
        "writes/s": PENDING / status["replay"]["seconds"],
        "cold, writes/s": PENDING / cold_s,
        "bytes a row": grown / PENDING,
    }


def _full_replay(backlog):
    report = json.loads(backlog().cli("replay", "--full", "--json").stdout)
    return {"writes/s": report["pending"] / report["replay"]["seconds"]}


def works():
    with ExitStack() as stack:

        def prepared(count=0, dim=0, a_commit=1, delivered=False):
            @cache
            def daemon():
                made = stack.enter_context(Daemon(f"http://{HOST}:{free_port()}"))
                _write(made, count, dim, a_commit, delivered)
                return made

            return daemon

        def start_s(daemon):
            return {"s": _start(daemon)[0]}

        empty, backlog = prepared(), prepared(PENDING, rows.DIM, WRITERS // 2)
        yield Work(
            "replay",
            "Replay of 400,000 pending single-row writes",
            {
                OURS: partial(_replay, backlog, empty),
                f"{OURS} replay --full": partial(_full_replay, backlog),
                "the target": lambda: {"writes/s": 1_000_000, "cold, writes/s": 1_000_000},
            },
            [Target("writes/s", 1), Target("cold, writes/s", 1)],
        )
        history = prepared(HISTORY, 0, 1000, delivered=True)
        yield Work(
            "history",
            "Start after kill -9, with 10,000,000 delivered rows of history",
            {OURS: partial(start_s, history), "an empty start": partial(start_s, empty)},
            [Target("s", 1 / 1.2)],
        )
