"""Dead letters: looking at them, queueing them again, and giving them up."""

import asyncio
from contextlib import suppress
from heapq import nsmallest
from itertools import groupby
from typing import Any

from milvus_queue.core import records
from milvus_queue.core.errors import InvalidRequest, InvalidWrite
from milvus_queue.core.ops import Write
from milvus_queue.core.state import DeadLetter
from milvus_queue.milvus.faults import Fault
from milvus_queue.service.export import decode, lines_of
from milvus_queue.service.keeper import Keeper
from milvus_queue.service.parts import Parts
from milvus_queue.service.risks import RiskScan
from roll_journal import Gap, Record

PAGE = 10_000
_RETRY_GROUP = 64


class DeadLetters:
    def __init__(self, parts: Parts, keeper: Keeper) -> None:
        self._parts, self._keeper = parts, keeper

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
        """The write, cut down to its dead rows. Raises `InvalidWrite` if it is damaged."""
        rows, record = self._letter(seq).rows, self._parts.ledger.journal.read(seq)
        write = decode(record)
        return record, write if rows is None else write._replace(
            items=[write.items[r] for r in rows]
        )

    def show(self, seq: int) -> dict[str, Any]:
        shown: dict[str, Any] = self._summary(seq) | {"writes": []}
        with suppress(InvalidWrite):
            shown["writes"] = lines_of(*self._dead_part(seq))
        return shown

    async def drop(self, ids: list[int] | None) -> list[int]:
        chosen = self._chosen(ids)
        for start in range(0, len(chosen), PAGE):
            await self._parts.committer.record(records.drop(chosen[start : start + PAGE]))
        self._parts.ledger.release(chosen)
        return chosen

    async def retry(self, ids: list[int] | None, force: bool) -> dict[str, Any]:
        """Queue the safe ones again, and say why each of the rest is not."""
        parts = self._parts
        lanes = {seq: parts.catalog.real(self._letter(seq).lane) for seq in self._chosen(ids)}
        skipped: dict[int, str] = {}
        retried: list[int] = []
        for lane, group in groupby(sorted(lanes, key=lanes.__getitem__), lanes.__getitem__):
            # With the gate shut, no newer write can slip in between the check and the retry.
            async with parts.gates.take(lane):
                await parts.committer.settle()
                seqs = [seq for seq in group if seq in parts.state.letters]
                if seqs and not force:
                    skipped |= await self._risks(lane, seqs)
                safe = [seq for seq in seqs if seq not in skipped]
                for start in range(0, len(safe), _RETRY_GROUP):
                    retried += await self._requeue(safe[start : start + _RETRY_GROUP], skipped)
        return {"retried": retried, "skipped": skipped}

    async def _requeue(self, seqs: list[int], skipped: dict[int, str]) -> list[int]:
        parts, entries, queued = self._parts, [], []
        for seq in seqs:
            try:
                record, write = self._dead_part(seq)
            except (InvalidWrite, InvalidRequest) as error:
                skipped[seq] = str(error)
                continue
            # It is checked afresh, against whichever collection has the name now.
            body = write._replace(collection_id=0, fingerprint=0).pack()
            head = records.write(parts.catalog.real(record.head[1]), write.op, len(write.items))
            entries += [(records.retry(seq), b""), (head, body)]
            queued.append(seq)
        await parts.committer.submit(entries)
        parts.ledger.release(queued)
        return queued

    async def _risks(self, lane: str, seqs: list[int]) -> dict[int, str]:
        """Read the lane's history since the oldest letter for anything that a retry would undo."""
        parts = self._parts
        with suppress(Fault):
            await self._keeper.look_up(lane)
        if not (collection := parts.catalog.known(lane)):
            return dict.fromkeys(seqs, f"the schema of {lane} is not known; is it in Milvus?")
        scan = RiskScan(collection.schema.key, {seq: parts.state.letters[seq] for seq in seqs})
        last = parts.ledger.last
        for count, record in enumerate(parts.ledger.journal.records(seqs[0])):
            if isinstance(record, Gap):
                scan.endanger_all("history since then was pruned, so newer writes cannot be seen")
            elif record.seq > last:
                break
            elif record.head[0] == records.WRITE and parts.catalog.real(record.head[1]) == lane:
                scan.see(record)
            if not count % 100:
                await asyncio.sleep(0)
        scan.see_no_more()
        return scan.risks
