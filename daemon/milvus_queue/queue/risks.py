"""Whether retrying a dead letter could overwrite a newer write or revive a deleted row."""

from collections.abc import Iterable

from milvus_queue.core.errors import InvalidWrite
from milvus_queue.core.ops import Key, Op
from milvus_queue.core.state import DeadLetter
from milvus_queue.store.export import decode
from roll_journal import Record


class RiskScan:
    """Follows one lane's history forwards, noting which letters it has overtaken."""

    def __init__(self, key: str, letters: dict[int, DeadLetter]) -> None:
        self._key, self._letters = key, letters
        self._unseen = set(letters)
        self._safe: set[int] = set()
        self._owners: dict[Key, int] = {}  # the letter whose row is the latest for each key
        self.risks: dict[int, str] = {}

    def see(self, record: Record) -> None:
        letter = self._letters.get(record.seq)
        self._unseen.discard(record.seq)
        try:
            write = decode(record)
        except InvalidWrite as error:
            self.endanger_all(f"write {record.seq} came later, and is damaged")
            if letter:
                self.risks[record.seq] = str(error)
            return
        if write.op == Op.FILTER_DELETE:
            self.endanger_all(
                f"a filter delete ({record.seq}) came later, and it could revive a row"
            )
            if letter:
                self.risks[record.seq] = "it is a filter delete, and could delete newer rows"
            return
        if letter and letter.in_doubt:
            self.risks[record.seq] = "it may have landed already; look in Milvus first"
        elif letter:
            self._safe.add(record.seq)
        dead = set(
            (range(len(write.items)) if letter.rows is None else letter.rows) if letter else ()
        )
        for place, item in enumerate(write.items):
            key = item.get(self._key) if type(item) is dict else item
            if not isinstance(key, int | str):
                continue
            owner = self._owners.pop(key, None)
            if owner and (owner != record.seq or place not in dead):
                self._endanger([owner], f"key {key!r:.60} was written again, by write {record.seq}")
            if place in dead:
                self._owners[key] = record.seq

    def see_no_more(self) -> None:
        self.risks |= dict.fromkeys(self._unseen, "its record is not in the journal")

    def endanger_all(self, why: str) -> None:
        self._endanger(list(self._safe), why)

    def _endanger(self, seqs: Iterable[int], why: str) -> None:
        for seq in seqs:
            self._safe.discard(seq)
            self.risks.setdefault(seq, why)
