"""Copying rows from Milvus into a mirror: all of them, or those that are in doubt.

A copy goes through the keys in order and works in place, so a mirror that is being refreshed can
still answer, and a row that has not changed costs no write. Settled writes are applied between
pages and never during one, so a page is never older than the rows that it replaces.
"""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from milvus_queue.core.ops import Key
from milvus_queue.milvus.away import unless_away
from milvus_queue.milvus.compare import differing
from milvus_queue.milvus.link import Link
from milvus_queue.reads.evaluator.rows import Stored
from milvus_queue.reads.fetcher import Fetcher
from milvus_queue.reads.mirror.follower import Follower
from milvus_queue.reads.mirror.lookout import Sighting
from milvus_queue.reads.mirror.store import Store


class Copier:
    """Raises `Fault` and `Inexact`. Reads wait for its task, so it gives up in an outage."""

    def __init__(
        self, follower: Follower, fetcher: Fetcher, link: Link, require_no_wait: Callable[[], None]
    ) -> None:
        """`require_no_wait` raises while the rows are needed as they are, as evidence."""
        self._follower, self._fetcher, self._link = follower, fetcher, link
        self._require_no_wait = require_no_wait

    async def count(self) -> int:
        self._fetcher.require_quiet()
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
        await self._correct(partial(_drop_other_partitions, partitions))
        for partition in partitions:
            after = None
            while True:
                listing = partial(self._fetcher.keys_after, after, partition)
                keys = await unless_away(self._link, listing)
                await self._correct(partial(_drop_other_keys, partition, after, keys))
                if not keys:
                    break
                for page in self._fetcher.pages(keys):
                    await between_pages()
                    rows = await self._rows(page, [partition])
                    await self._correct(partial(self._put_page, page, rows, follower.tried))
                    await self.resolve_doubts()
                after = keys[-1]
        if not follower.whole:
            follower.lookout.forget(follower.tried)
        await follower.change(partial(_finish, started_at))

    async def _correct(self, work: Callable[[Store], set[Key]]) -> None:
        """`work` gives the keys whose rows it found to differ from Milvus's."""
        follower, keys = self._follower, set[Key]()
        since, until, was_whole = follower.header.applied, follower.tried, follower.whole
        self._require_no_wait()
        follower.lookout.ahead_until = until
        await follower.change(lambda store: keys.update(work(store)))
        if keys and was_whole:
            follower.lookout.note(Sighting(since, until, keys))

    async def resolve_doubts(self) -> None:
        header = self._follower.header
        own = [*header.doubts - header.conflicts]
        await self._fetch_again(own, are_evidence=header.only_deletes_in_doubt)
        await self._fetch_again([*self._follower.header.conflicts], are_evidence=True)

    async def _fetch_again(self, keys: list[Key], *, are_evidence: bool) -> None:
        follower = self._follower
        require_no_wait = self._require_no_wait if are_evidence else lambda: None
        if keys:
            require_no_wait()
            self._fetcher.require_quiet()
            self._fetcher.see_everything()
        for page in self._fetcher.pages(keys):
            rows = await self._rows(page, self._fetcher.partitions)
            require_no_wait()
            await follower.change(partial(_resolve, page, rows, follower.tried))

    async def _rows(self, keys: Sequence[Key], partitions: list[str]) -> dict[Key, Stored]:
        rows = await unless_away(self._link, partial(self._fetcher.rows, keys, partitions))
        self._follower.lookout.ahead_until = self._follower.tried
        return rows

    def _put_page(
        self, keys: Sequence[Key], rows: dict[Key, Stored], tried: int, store: Store
    ) -> set[Key]:
        fetched = {key: stored.row for key, stored in rows.items()}
        compared = fetched if store.header.complete else {}
        held = store.get(rows)
        earlier = {key: stored.row for key, stored in held.items()}
        changed = differing(self._follower.collection.schema, compared, earlier, fetched)
        gone = set(keys).difference(rows)  # deleted since they were listed, or moved
        moved = {key for key, stored in held.items() if stored.partition != rows[key].partition}
        _put(rows, tried, store)
        store.header.outdate(gone | moved)  # a row that seems to have moved may be in both places
        return changed.keys() - store.header.doubts


def _resolve(keys: Sequence[Key], rows: dict[Key, Stored], tried: int, store: Store) -> None:
    _put(rows, tried, store)
    store.remove(set(keys).difference(rows))
    store.header.resolve(keys)


def _put(rows: dict[Key, Stored], tried: int, store: Store) -> None:
    store.put([*rows.values()], ahead_until=tried if tried > store.header.applied else 0)


def _drop_other_keys(partition: str, after: Key | None, keys: list[Key], store: Store) -> set[Key]:
    gone = set(store.keys_in(partition, after, keys[-1] if keys else None)).difference(keys)
    store.remove(gone)
    return gone - store.header.doubts


def _drop_other_partitions(partitions: list[str], store: Store) -> set[Key]:
    others = set(store.partitions()).difference(partitions)
    return set().union(*(_drop_other_keys(partition, None, [], store) for partition in others))


def _finish(started_at: float, store: Store) -> None:
    store.header.complete, store.header.copied_at = True, started_at
