"""Copying rows from Milvus into a mirror: all of them, or those that are in doubt.

A copy goes through the keys in order and works in place, so a mirror that is being refreshed can
still answer, and a row that has not changed costs no write. Settled writes are applied between
pages and never during one, so a page is never older than the rows that it replaces.
"""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from milvus_queue.core.ops import Key
from milvus_queue.milvus.away import unless_away
from milvus_queue.milvus.link import Link
from milvus_queue.reads.evaluator.rows import Stored
from milvus_queue.reads.fetcher import Fetcher
from milvus_queue.reads.mirror.follower import Follower
from milvus_queue.reads.mirror.store import Store


class Copier:
    """Raises `Fault` and `Inexact`. Reads wait for its task, so it gives up in an outage."""

    def __init__(self, follower: Follower, fetcher: Fetcher, link: Link) -> None:
        self._follower, self._fetcher, self._link = follower, fetcher, link

    async def count(self) -> int:
        return await unless_away(self._link, self._fetcher.count)

    async def copy_all(
        self, started_at: float, between_pages: Callable[[], Awaitable[None]]
    ) -> None:
        follower, partitions = self._follower, self._fetcher.partitions
        self._fetcher.require_quiet()
        self._fetcher.see_everything()
        if follower.missed:
            await follower.change(lambda store: None)  # which records that it is incomplete
            follower.missed = None
        await follower.change(partial(_drop_other_partitions, partitions))
        for partition in partitions:
            after = None
            while True:
                listing = partial(self._fetcher.keys_after, after, partition)
                keys = await unless_away(self._link, listing)
                await follower.change(partial(_drop_other_keys, partition, after, keys))
                if not keys:
                    break
                for page in self._fetcher.pages(keys):
                    await between_pages()
                    await self._copy(page, [partition], everywhere=False)
                    await self.resolve_doubts()
                after = keys[-1]
        await follower.change(partial(_finish, started_at))

    async def resolve_doubts(self) -> None:
        if doubts := [*self._follower.header.doubts]:
            self._fetcher.require_quiet()
            self._fetcher.see_everything()
        for page in self._fetcher.pages(doubts):
            await self._copy(page, self._fetcher.partitions, everywhere=True)

    async def _copy(self, keys: Sequence[Key], partitions: list[str], *, everywhere: bool) -> None:
        rows = await unless_away(self._link, partial(self._fetcher.rows, keys, partitions))
        missing = set(keys).difference(rows)
        await self._follower.change(
            partial(_put, [*rows.values()], missing, self._follower.tried, everywhere)
        )


def _put(rows: list[Stored], missing: set[Key], tried: int, everywhere: bool, store: Store) -> None:
    store.put(rows, ahead_until=tried if tried > store.header.applied else 0)
    doubts = store.header.doubts
    if everywhere:
        store.remove(missing)
        doubts -= missing.union(stored.key for stored in rows)
    else:
        doubts |= missing  # deleted since the keys were listed, or moved to another partition
        store.header.only_deletes_in_doubt &= not missing


def _drop_other_keys(partition: str, after: Key | None, keys: list[Key], store: Store) -> None:
    held = store.keys_in(partition, after, keys[-1] if keys else None)
    store.remove(set(held).difference(keys))


def _drop_other_partitions(partitions: list[str], store: Store) -> None:
    for partition in set(store.partitions()).difference(partitions):
        store.remove(store.keys_in(partition, None, None))


def _finish(started_at: float, store: Store) -> None:
    store.header.complete, store.header.copied_at = True, started_at
