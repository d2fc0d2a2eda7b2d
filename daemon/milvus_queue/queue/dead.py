"""Dead letters: looking at them, queueing them again, and giving them up."""

import asyncio
from collections import defaultdict
from contextlib import AsyncExitStack, suppress
from heapq import nsmallest
from typing import Any

from milvus_queue.core import records
from milvus_queue.core.errors import InvalidRequest, InvalidWrite
from milvus_queue.core.ops import Write
from milvus_queue.core.state import DeadLetter
from milvus_queue.milvus.faults import Fault
from milvus_queue.queue.keeper import Keeper
from milvus_queue.queue.parts import Parts
from milvus_queue.queue.risks import RiskScan
from milvus_queue.store.export import decode, lines_of
from roll_journal import Damaged, Gap, Record

PAGE = 10_000
_RETRY_GROUP = 64


class DeadLetters:
    def __init__(self, parts: Parts, keeper: Keeper) -> None:
        self._parts, self._keeper = parts, keeper
        self._resolving = asyncio.Lock()  # so that no letter is both dropped and retried

    def page(self, after: int) -> list[dict[str, Any]]:
        ids = nsmallest(PAGE, (seq for seq in self._parts.state.letters if seq > after))
        return [*map(self._summary, ids)]

    def _summary(self, seq: int) -> dict[str, Any]:
        lane, _, size, reason, in_doubt = self._letter(seq)
        return {"id": seq, "collection": lane, "rows": size, "reason": reason, "in_doubt": in_doubt}

    def _letter(self, seq: int) -> DeadLetter:
        if seq not in self._parts.state.letters:
            raise InvalidRequest(f"there is no dead letter {seq}; see `milvus-queue dead list`")
        return self._parts.state.letters[seq]

    def _chosen(self, ids: list[int] | None) -> list[int]:
        for seq in ids or ():
            self._letter(seq)
        return sorted(self._parts.state.letters if ids is None else set(ids))

    def _dead_part(self, seq: int) -> tuple[Record, Write]:
        """The write, cut down to its dead rows. Raises `InvalidWrite` or `Damaged`."""
        rows, record = self._letter(seq).rows, self._parts.ledger.journal.read(seq)
        write = decode(record)
        if rows is not None:
            write = write._replace(items=[write.items[place] for place in rows])
        return record, write

    def show(self, seq: int) -> dict[str, Any]:
        shown: dict[str, Any] = self._summary(seq) | {"writes": []}
        with suppress(InvalidWrite, Damaged):
            shown["writes"] = lines_of(*self._dead_part(seq))
        return shown

    async def drop(self, ids: list[int] | None) -> list[int]:
        async with self._resolving:
            await self._parts.committer.settle()
            chosen = self._chosen(ids)
            for start in range(0, len(chosen), PAGE):
                await self._parts.committer.record(records.drop(chosen[start : start + PAGE]))
            self._parts.ledger.release(chosen)
            return chosen

    async def retry(self, ids: list[int] | None, force: bool) -> dict[str, Any]:
        """Queue the safe ones again, and say why each of the rest is not."""
        parts = self._parts
        skipped: dict[int, str] = {}
        retried: list[int] = []
        async with self._resolving:
            await parts.committer.settle()
            for lane, seqs in (await self._by_collection(self._chosen(ids))).items():
                async with AsyncExitStack() as gates:
                    # With these shut, no newer write can slip in between the check and the retry.
                    for name in sorted(parts.names_of(lane)):
                        await gates.enter_async_context(parts.gates.take(name))
                    await parts.committer.settle()
                    if not force:
                        skipped |= await self._risks(lane, seqs)
                    safe = [seq for seq in seqs if seq not in skipped]
                    for start in range(0, len(safe), _RETRY_GROUP):
                        retried += await self._requeue(safe[start : start + _RETRY_GROUP], skipped)
        return {"retried": retried, "skipped": skipped}

    async def _by_collection(self, seqs: list[int]) -> dict[str, list[int]]:
        letters, groups = self._parts.state.letters, defaultdict(list)
        for lane in sorted({letters[seq].lane for seq in seqs}):
            with suppress(Fault):
                await self._keeper.look_up(lane)
        for seq in seqs:
            groups[self._parts.catalog.real(letters[seq].lane)].append(seq)
        return groups

    async def _requeue(self, seqs: list[int], skipped: dict[int, str]) -> list[int]:
        parts, entries, queued = self._parts, [], []
        for seq in seqs:
            try:
                record, write = self._dead_part(seq)
            except (InvalidWrite, Damaged) as error:
                skipped[seq] = str(error)
                continue
            # It is checked afresh, against whichever collection has the name now.
            body = write._replace(collection_id=0, fingerprint=0).pack()
            # It keeps its lane, which is where its receipt looks for it.
            head = records.write(record.head[1], write.op, len(write.items))
            entries += [(records.retry(seq), b""), (head, body)]
            queued.append(seq)
        await parts.committer.submit(entries)
        parts.ledger.release(queued)
        return queued

    async def _risks(self, lane: str, seqs: list[int]) -> dict[int, str]:
        """Read the lane's history since the oldest letter for anything that a retry would undo."""
        parts = self._parts
        if not (collection := parts.catalog.known(lane)):
            return dict.fromkeys(seqs, f"the schema of {lane} is not known; is it in Milvus?")
        scan = RiskScan(collection.schema.key, {seq: parts.state.letters[seq] for seq in seqs})
        last, names = parts.ledger.last, set(parts.names_of(lane))
        for count, record in enumerate(parts.ledger.journal.records(seqs[0])):
            if isinstance(record, Gap):
                scan.endanger_all("history since then was pruned, so newer writes cannot be seen")
            elif record.seq > last:
                break
            elif record.head[0] == records.WRITE and record.head[1] in names:
                scan.see(record)
            if not count % 100:
                await asyncio.sleep(0)
        scan.see_no_more()
        return scan.risks
