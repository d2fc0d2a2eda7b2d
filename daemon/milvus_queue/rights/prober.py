"""Sending probes: when a call needs an answer, and in the background so that calls seldom do."""

import asyncio
import heapq
from collections.abc import Iterable, Iterator

from milvus_queue.concurrency.signals import now
from milvus_queue.concurrency.tasks import Background
from milvus_queue.core.ops import DEFAULT_DATABASE
from milvus_queue.milvus import privileges
from milvus_queue.milvus.catalog import Catalog
from milvus_queue.milvus.faults import Fault
from milvus_queue.milvus.link import Link
from milvus_queue.milvus.privileges import Right
from milvus_queue.rights.identity import NEVER, Identity, Sighting
from milvus_queue.rights.roster import Roster

ROUND_S = 0.5
PROBES_PER_ROUND = 50
_SOON_S = 3.0  # between probes of a right on rows: the answer comes while the last is trusted
_SELDOM_S = 30.0  # between probes of any other right, as for the catalog itself
_ACTIVE_S = 3600.0  # a token that has not been presented for this long is probed seldom
_IN_USE_S = 60.0  # a right that a call relied on this recently goes first


class Prober:
    def __init__(self, link: Link, catalog: Catalog, roster: Roster) -> None:
        self._link, self._catalog, self._roster = link, catalog, roster
        self.probes = Background()

    def ask(self, identity: Identity, right: Right) -> asyncio.Task[Fault | None]:
        """The probe of this right that is in flight, or a new one. It gives None if held."""
        seen = identity.sightings.setdefault(right, Sighting())
        if not seen.probe:
            seen.asked_at = now()
            seen.probe = self.probes.start(self._probe(identity, right, seen))
        return seen.probe

    def ask_unseen(
        self, identity: Identity, databases: Iterable[str], lanes: Iterable[str]
    ) -> list[asyncio.Task[Fault | None]]:
        rights = list(identity.rights_to_probe(databases, lanes, self._catalog.aliases))
        unseen = [r for r in rights if identity.sightings.get(r, Sighting()).seen_at == NEVER]
        return [self.ask(identity, right) for right in unseen]

    def refresh(self) -> None:
        """One round: send the most pressing of the probes that are due."""
        for *_, identity, right in heapq.nsmallest(
            PROBES_PER_ROUND, self._due(), key=lambda due: due[:2]
        ):
            self.ask(identity, right)

    def _due(self) -> Iterator[tuple[bool, float, Identity, Right]]:
        at = now()
        for identity in self._roster.known.values():
            active = at - identity.active_at < _ACTIVE_S
            for right, seen in self._tracked(identity).items():
                soon = active and seen.held and right.method in privileges.ON_ROWS
                due_at = seen.asked_at + (_SOON_S if soon else _SELDOM_S)
                if due_at <= at and not seen.probe:
                    yield at - seen.used_at > _IN_USE_S, due_at, identity, right

    def _tracked(self, identity: Identity) -> dict[Right, Sighting]:
        """Bring the set of sightings in line with the catalog, which bounds it."""
        catalog, old = self._catalog, identity.sightings
        identity.lanes = set(filter(catalog.known, identity.lanes))
        databases, lanes = identity.databases, identity.lanes
        if identity.is_daemon:
            databases = {DEFAULT_DATABASE, *(c.database for c in catalog.collections.values())}
            lanes = {*catalog.collections, *catalog.aliases}
        rights = identity.rights_to_probe(databases, lanes, catalog.aliases)
        tracked = {right: old.get(right) or Sighting() for right in rights}
        for right in old.keys() - tracked.keys():
            if old[right].probe:
                tracked[right] = old[right]  # a call is waiting for it
            elif old[right].held:
                self._roster.unsaved = True
        identity.sightings = tracked
        return tracked

    async def _probe(self, identity: Identity, right: Right, seen: Sighting) -> Fault | None:
        try:
            names = await privileges.probe(self._link, identity.authorization, right)
        except Fault as fault:
            if privileges.is_bad_token(fault):
                self._roster.forget(identity)
            elif privileges.is_denial(fault):
                self._note(seen, False, (), seen.asked_at)
                if wildcard := identity.sightings.get(right.everywhere):
                    self._note(wildcard, False, (), seen.asked_at)
            elif fault.transport:
                seen.asked_at = NEVER  # due as soon as Milvus is back
            return fault
        finally:
            seen.probe = None
        self._note(seen, True, names, seen.asked_at)
        return None

    def _note(self, seen: Sighting, held: bool, names: tuple[str, ...], at: float) -> None:
        if held != seen.held or set(names) != set(seen.names):
            self._roster.unsaved = True
        seen.held, seen.names, seen.seen_at = held, names, at
