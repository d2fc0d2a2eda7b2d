"""The steps of an erasure, in the order that the package's own page gives."""

from collections.abc import Callable
from functools import partial
from typing import Any

from milvus_queue.core import timeouts
from milvus_queue.core.answers import Receipt
from milvus_queue.core.errors import InvalidRequest, Overloaded
from milvus_queue.core.ops import Key
from milvus_queue.history.erase.plan import Plan, Selection, unfinished
from milvus_queue.history.erase.scrub import Scrub
from milvus_queue.history.erase.search import Search
from milvus_queue.history.in_milvus import KEYS_IN_A_FILTER, InMilvus
from milvus_queue.history.reader import DaemonCalls, History
from roll_journal import JournalError, prune

_DELIVERY_S = 120.0
_WRITES_IN_A_CALL = 1000

Delete = Callable[[Callable[[], list[Key]]], Receipt | None]
"""Holds others' writes while it calls for some keys and, if there are any, queues their delete."""


class Erasure:
    """Making one only searches. `carry_out` changes things."""

    def __init__(
        self,
        daemon: DaemonCalls,
        history: History,
        stored: InMilvus,
        selection: Selection,
        tick: Callable[[int], object],
    ) -> None:
        assert history.directory, "an archive is erased only along with its journal"
        self._daemon, self._stored, self._directory = daemon, stored, history.directory
        self._history, self._filter = history, selection.filter
        self._path = selection.plan_path(history.directory)
        self._search = Search(history, stored, selection, Plan.load(self._path), tick)
        self._plan = self._search.plan
        self._deleted_at: dict[Key, int] = {}  # each key's delete
        self._scrub = Scrub(self._plan, stored, history.shelf.directories)
        self._broken = self._scrub.broken_files(self._search.texts.telling())

    @property
    def has_work(self) -> bool:
        plan = self._plan
        return bool(
            plan.keys or plan.records or plan.reasons or self._broken or self._path.exists()
        )

    def report(self) -> dict[str, Any]:
        search, plan = self._search, self._plan
        return {
            "collection": self._stored.lane,
            "keys": len(plan.keys),
            "in_milvus": search.in_milvus,
            "versions": sum(map(len, plan.rows.values())),
            "filters": len({*plan.quotes, *plan.filters}),
            "filters_left": len(plan.left),
            "filter_seqs_left": sorted(plan.left),
            "broken_files": [str(path) for path in self._broken],
            "left": sorted(search.left),
            "unowned": sorted(search.unowned, key=str),
            "left_under": search.left_under,
            "renamed_to": search.renames.renamed_to,
            "undecided": search.undecided,
            "gaps": [list(gap) for gap in search.gaps],
            "other_erasures_unfinished": len(set(unfinished(self._directory)) - {self._path}),
        }

    def carry_out(self, delete: Delete) -> dict[str, Any]:
        daemon, plan = self._daemon, self._plan
        plan.save(self._path)
        self._delete(delete)
        self._search.add_written_since(self._deleted_at)
        plan.save(self._path)
        dead_rows = self._drop_dead_rows()
        live = self._seal()
        self._history.close()  # LMDB opens a file only once in a process
        for path in (*self._broken, *self._scrub.unfinished_files(live)):
            prune.remove(path)
        rewritten = []
        for segment in self._scrub.segments(live):
            self._scrub.rewrite(segment)
            rewritten.append(str(segment.path))
        daemon.ask("rescan")  # the daemon lets go of the old files, which frees their blocks
        self.scrub_mirror()
        if plan.left:  # a next run could not find them again, with the rows' values gone
            Plan(left=plan.left).save(self._path)
        else:
            prune.remove(self._path)
        return self.report() | {"dead_rows": dead_rows, "segments": rewritten}

    def scrub_mirror(self) -> None:
        """It may hold a match that another host has erased, and that no history here has."""
        names, keys = [self._stored.lane, *self._search.renames.earlier_names], [*self._plan.keys]
        self._daemon.ask("scrub", names=names, keys=keys, filter=self._filter, wait_s=_DELIVERY_S)

    def _delete(self, delete: Delete) -> None:
        keys = sorted(self._stored.possible(self._plan.keys))
        self._stored.catch_up()  # so that little is left to wait for while others are held
        for start in range(0, len(keys), KEYS_IN_A_FILTER):
            some = keys[start : start + KEYS_IN_A_FILTER]
            if not (receipt := delete(partial(self._still_chosen, some))):
                continue
            seq = receipt.seq
            self._deleted_at |= {key: seq for key in some if key in self._plan.keys}
            state, reason = self._daemon.ask("wait", lane=receipt.lane, seq=seq, wait_s=_DELIVERY_S)
            if state == "pending":
                raise Overloaded("Milvus has not taken the deletes yet; see `milvus-queue status`")
            if state != "delivered":
                raise InvalidRequest(f"a delete ended as {state}: {reason or 'it was given up'}")

    def _still_chosen(self, keys: list[Key]) -> list[Key]:
        """Someone else may have taken a key since the search."""
        self._stored.catch_up(timeouts.GATE_WAIT_S)
        self._plan.keys -= self._search.taken(keys)
        return [key for key in keys if key in self._plan.keys]

    def _seal(self) -> int:
        """Returns where the live segment starts. Its checkpoint quotes nothing that is erased."""
        end = self._daemon.ask("position")["end"]
        self._daemon.ask("roll")
        live: int = self._daemon.ask("segments")[-1]["first"]
        if live < end - 1:
            raise JournalError("the journal cannot start a new segment; see `milvus-queue status`")
        return live

    def _drop_dead_rows(self) -> int:
        plan, dropped = self._plan, 0
        # A dead delete with only its quotations blanked stays: it may concern others too.
        rows = {seq: sorted(places) for seq, places in plan.rows.items()}
        rows |= {seq: [0] for seq in plan.filters}
        seqs = sorted({*rows, *plan.reasons})
        for start in range(0, len(seqs), _WRITES_IN_A_CALL):
            some = seqs[start : start + _WRITES_IN_A_CALL]
            writes = [(seq, rows.get(seq, []), seq in plan.reasons) for seq in some]
            dropped += self._daemon.ask("dead_erase", writes=writes)
        return dropped
