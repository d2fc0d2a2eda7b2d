"""Writers that keep going through restarts, and the rows that their receipts promise."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from tests.support.samples import memory
from tests.support.waiting import wait_until

PATIENCE_S = 120


class Load:
    """Each writer has keys of its own, so the outcome does not depend on how they interleave."""

    def __init__(self, daemon, collection, writers=3):
        self._daemon, self._collection = daemon, collection
        self.rows = {}
        self.receipts = []
        self._stop = threading.Event()
        self._allowance = threading.Semaphore(0)
        self._pool = ThreadPoolExecutor(writers)
        self._writers = [self._pool.submit(self._write, seed) for seed in range(writers)]

    def run(self, calls):
        """Return after about `calls` more receipts, with the writers still at work."""
        goal = len(self.receipts) + calls
        while self._allowance.acquire(blocking=False):
            pass
        self._allowance.release(2 * calls + 50)

        def reached():
            for writer in self._writers:
                if writer.done():
                    writer.result()
            return len(self.receipts) >= goal

        wait_until(reached, PATIENCE_S, interval=0.002, what="the writers to make progress")

    def finish(self):
        self.close()
        for writer in self._writers:
            writer.result()

    def close(self):
        self._stop.set()
        self._allowance.release(len(self._writers))
        self._pool.shutdown(wait=False)

    def _write(self, seed):
        chance, client = random.Random(seed), self._daemon.client(timeout=PATIENCE_S)
        for step in count():
            self._allowance.acquire()
            if self._stop.is_set():
                return
            # The hot keys drift, so that the outcome shows writes from every part of the run.
            hot, roll = f"hot-{seed}-{step // 5 + chance.randrange(20)}", chance.random()
            if roll < 0.6:
                # The second key is written once, so no later write can hide its loss.
                rows = [memory(hot, rank=step), memory(f"once-{seed}-{step}")]
                receipt = client.upsert(self._collection, rows)
                self.rows.update({row["id"]: row for row in rows})
            elif roll < 0.85:
                receipt = client.update(self._collection, {"id": hot, "text": f"step {step}"})
                if hot in self.rows:
                    self.rows[hot] = self.rows[hot] | {"text": f"step {step}"}
            else:
                receipt = client.delete(self._collection, ids=[hot])
                self.rows.pop(hot, None)
            self.receipts.append(receipt)
