"""A seeded history of writes, and the tables that applying them one by one gives.

The keys in use slide upwards as the history goes on. A write that was lost or reordered early on
therefore stays visible at the end, where a small set of keys would have been overwritten.
"""

import random
from typing import NamedTuple

from tests.support.samples import numbered

PARTITIONS = ("_default", "north", "south")
TENANTS = range(3)
ALIAS = "nickname"
KEYS_IN_USE, STEPS_PER_KEY = 8, 12


class Table(NamedTuple):
    """With `keyed`, the field `x` is the partition key. Otherwise writes name a partition."""

    db: str
    name: str
    keyed: bool = False


PLAIN = Table("default", "notes")
TABLES = (PLAIN, Table("default", "tenants", keyed=True), Table("other", "notes"))


class Call(NamedTuple):
    through_port: bool
    db: str
    method: str
    arguments: dict


class History:
    def __init__(self, seed, with_updates, with_keyed_upserts):
        self._with_keyed_upserts = with_keyed_upserts
        self._dice = random.Random(seed)
        self._weights = {self._upsert: 4, self._insert: 4, self._delete: 2, self._filter_delete: 1}
        if with_updates:
            self._weights[self._update] = 2
        self.steps = 0
        # For each table, {(key, home): row}. A row's home is its partition, or its tenant.
        self.stored = {table: {} for table in TABLES}

    def rows(self, table, home):
        return [row for (_, at), row in sorted(self.stored[table].items()) if at == home]

    def next_call(self):
        """The next write, which is also applied to `stored`."""
        dice = self._dice
        self.steps += 1
        table = dice.choice(TABLES)
        lowest = self.steps // STEPS_PER_KEY
        keys = dice.sample(range(lowest, lowest + KEYS_IN_USE), dice.randint(1, 3))
        partition = "" if table.keyed else dice.choice(["", *PARTITIONS])
        [write] = dice.choices(list(self._weights), self._weights.values())
        method, arguments = write(table, keys, partition)
        name = dice.choice([table.name, ALIAS]) if table == PLAIN else table.name
        arguments["collection_name"] = name
        if partition:
            arguments["partition_name"] = partition
        return Call(method != "update" and dice.random() < 0.5, table.db, method, arguments)

    def _row(self, key, tenant):
        return numbered(key, x=tenant, step=self.steps)

    def _remove(self, table, keys, partition):
        """With no partition, every copy of these keys goes."""
        stored = self.stored[table]
        for key, home in list(stored):
            if key in keys and partition in ("", home):
                del stored[key, home]

    def _store(self, table, rows, partition):
        for row in rows:
            home = row["x"] if table.keyed else partition or "_default"
            self.stored[table][row["id"], home] = row

    def _upsert(self, table, keys, partition):
        if table.keyed and not self._with_keyed_upserts:
            return self._insert(table, keys, partition)
        rows = [self._row(key, self._dice.choice(TENANTS)) for key in keys]
        if table.keyed:
            self._remove(table, keys, "")
        self._store(table, rows, partition)
        return "upsert", {"data": rows}

    def _insert(self, table, keys, partition):
        rows = []
        for key in keys:
            holders = {x for x in TENANTS if (key, x) in self.stored[table]}
            # A tenant that inserts a shared key again gets a second copy, and which of the two
            # Milvus then reads is undefined.
            replaces = len(holders) < 2 and self._with_keyed_upserts
            if choices := [x for x in TENANTS if replaces or x not in holders]:
                rows.append(self._row(key, self._dice.choice(choices)))
        if not rows:
            return self._delete(table, keys, partition)
        self._store(table, rows, partition)
        return "insert", {"data": rows}

    def _update(self, table, keys, partition):
        if table.keyed:
            return self._upsert(table, keys, partition)
        stored, home = self.stored[table], partition or "_default"
        changes = [{"id": key, "changed": self.steps} for key in keys]
        merged = [stored[c["id"], home] | c for c in changes if (c["id"], home) in stored]
        self._store(table, merged, partition)
        return "update", {"data": changes}

    def _delete(self, table, keys, partition):
        self._remove(table, keys, partition)
        return "delete", {"ids": keys}

    def _filter_delete(self, table, keys, partition):
        """As in Milvus, the filter finds keys, and those keys are then deleted."""
        tenant, lowest = self._dice.choice(TENANTS), min(keys)
        found = {
            key
            for (key, home), row in self.stored[table].items()
            if key >= lowest and row["x"] == tenant and partition in ("", home)
        }
        self._remove(table, found, partition)
        return "delete", {"filter": f"x == {tenant} and id >= {lowest}"}
