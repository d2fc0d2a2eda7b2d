"""Applying settled writes to a mirror's store. What cannot be worked out is put in doubt."""

from collections.abc import Iterable

from milvus_queue.core.ops import DELETE_OPS, ITEMLESS_OPS, Key, Op, Write
from milvus_queue.reads.evaluator.effects import Effects, Step
from milvus_queue.reads.evaluator.rows import Inexact, Stored
from milvus_queue.reads.mirror.store import Store

MAX_DOUBTS = 20_000  # past this, a whole new copy is as quick


class Applier:
    """For use inside one transaction of the store."""

    def __init__(self, store: Store, effects: Effects) -> None:
        self._store, self._effects, self._header = store, effects, store.header
        self.touched: set[Key] = set()  # by the latest write
        self._changed: dict[Key, Stored | None] = {}  # and not yet in the store

    def apply(self, seq: int, write: Write, *, in_doubt: bool, made_keys: list[Key] | None) -> None:
        """Raises `Inexact` if the rows that may have changed cannot even be named."""
        effects, doubts = self._effects, self._header.doubts
        self.touched = set(made_keys or ())
        conflicts = self._header.conflicts
        only_deletes = len(doubts) == len(conflicts) or self._header.only_deletes_in_doubt
        if made_keys and write.op == Op.INSERT and len(made_keys) == len(write.items):
            key_field = effects.schema.key
            for row, key in zip(write.items, made_keys, strict=True):
                row[key_field] = key
        elif made_keys:
            doubts.update(made_keys)
            in_doubt = True
        if write.op == Op.TRUNCATE and not in_doubt:
            self._truncate(write.partition)
        elif write.op == Op.FILTER_DELETE:
            self._delete(seq, effects.filter_step(write), in_doubt)
        elif write.op in ITEMLESS_OPS or (effects.schema.makes_keys(write.op) and not made_keys):
            raise Inexact(f"write {seq} changed rows that only Milvus can name")
        elif in_doubt:
            keys = [key for key, _ in effects.steps(write)]
            if keys and not effects.key_type.sound(keys):
                raise Inexact(f"the keys of write {seq} are not of the key's type")
            doubts.update(keys)
            self.touched.update(keys)
        else:
            self._change(seq, [*effects.steps(write)])
        unsure = self.touched & doubts
        is_plain_delete = write.op in DELETE_OPS and unsure.isdisjoint(conflicts)
        self._header.only_deletes_in_doubt = only_deletes and (is_plain_delete or not unsure)
        conflicts -= self.touched
        if len(self._header.doubts) > MAX_DOUBTS:
            raise Inexact(
                f"over {MAX_DOUBTS:,} rows may have changed in ways that only Milvus knows"
            )

    def flush(self) -> None:
        self._store.remove(key for key, stored in self._changed.items() if stored is None)
        self._store.put([stored for stored in self._changed.values() if stored])
        self._changed.clear()

    def _change(self, seq: int, steps: list[tuple[Key, Step]]) -> None:
        effects, doubts = self._effects, self._header.doubts
        needed = {k for k, step in steps if not effects.replaces(step) and k not in self._changed}
        rows = self._store.get(needed) if needed else {}
        ahead = self._ahead(seq, rows) if rows else ()
        for key, step in steps:
            self.touched.add(key)
            if replaces := effects.replaces(step):
                doubts.discard(key)
            try:
                after = effects.after(key, self._changed.get(key, rows.get(key)), step)
            except Inexact:
                doubts.add(key)
                continue
            # Milvus took the partial upsert, so if there is no row here, another host wrote one.
            missed = after is None and step.change.op == Op.PARTIAL_UPSERT
            if missed or (key in ahead and not replaces):
                doubts.add(key)
            else:
                self._changed[key] = after

    def _ahead(self, seq: int, keys: Iterable[Key]) -> set[Key]:
        """Rows that were fetched after the write was sent, and so may show it already."""
        return {key for key, until in self._store.ahead_until(keys).items() if until >= seq}

    def _delete(self, seq: int, step: Step, in_doubt: bool) -> None:
        self.flush()
        assert step.filter
        store, deletes = self._store, self._effects.deletes(step)
        candidates = store.scan(step.filter, ordered=False)
        verdicts = {s.key: verdict for _, s in candidates if (verdict := deletes(s)) is not False}
        sure = {key for key, verdict in verdicts.items() if verdict and not in_doubt}
        sure -= self._ahead(seq, sure)
        store.remove(sure)
        self.touched.update(verdicts)
        self._header.doubts.update(verdicts.keys() - sure)

    def _truncate(self, partition: str) -> None:
        self.flush()
        for name in [partition] if partition else self._store.partitions():
            self._store.remove(self._store.keys_in(name, None, None))
