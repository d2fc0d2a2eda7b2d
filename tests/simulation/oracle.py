"""What Milvus may hold, found by applying writes one by one. It shares no code with the product.

A key's state is its rows by partition. Where the queue promises nothing, as for a write that was
cleared or is in doubt, both outcomes are followed, so each key has a set of possible states.
"""

from dataclasses import dataclass, field

WRITE, BEGIN, END, CLEAR, PAUSE, DROP, RETRY = range(7)  # from the journal's format
REFUSED, AMBIGUOUS, TOO_LONG = "refused!", "ambiguous!", "long" * 20  # values for `text`
AUTO = "auto"  # the auto-id collection, whose rows are told apart by `x`


@dataclass
class Write:
    collection: str
    op: str
    items: list  # rows, keys, or the value of `x` that a filter matches
    partition: str = ""
    # Filled in from the journal:
    seq: int = 0
    lane: str = ""
    outcome: str = "pending"  # or "settled" or "cleared"
    dead: set = field(default_factory=set)  # places in `items`
    in_doubt: bool = False
    dropped: bool = False
    retry: "Write | None" = None

    @property
    def fate(self):
        if self.retry:
            return self.retry.fate
        if self.dropped:
            return "cleared"
        return "dead" if self.dead else {"settled": "delivered"}.get(self.outcome, self.outcome)

    @property
    def once(self):
        return self.op == "append" or self.collection == AUTO

    def key(self, item):
        """None for a filter."""
        if self.op in ("delete", "filter"):
            return item if self.op == "delete" else None
        return item["x" if self.collection == AUTO else "id"]


def read_journal(heads, calls):
    """The writes in journal order, with what the journal says became of each."""
    writes, letter = {}, None
    for seq, (kind, *rest) in heads:
        if kind == WRITE:
            if letter:
                items = [letter.items[place] for place in sorted(letter.dead)]
                write = letter.retry = Write(letter.collection, letter.op, items, letter.partition)
            else:
                write = calls[rest[3], rest[4]]
                assert not write.seq, f"a resend was journaled again, as {seq}: {write}"
            write.seq, write.lane, writes[seq], letter = seq, rest[0], write, None
        elif kind in (END, CLEAR):
            for write in writes.values():
                if write.lane == rest[0] and write.seq <= rest[1] and write.outcome == "pending":
                    write.outcome = "settled" if kind == END else "cleared"
            for dead, places, _, in_doubt in rest[3] if kind == END else ():
                writes[dead].dead = set(places or range(len(writes[dead].items)))
                writes[dead].in_doubt = in_doubt
        elif kind == RETRY:
            letter = writes[rest[0]]
            assert letter.fate == "dead" and not letter.retry, f"no dead letter: {letter}"
        elif kind == DROP:
            for dropped in rest[0]:
                writes[dropped].dropped = True
    return list(writes.values())


def require_cause_of_death(write):
    if write.in_doubt:
        assert write.once, f"in doubt, yet safe to repeat: {write}"
        return
    texts = [item.get("text") if isinstance(item, dict) else None for item in write.items]
    whole = TOO_LONG in texts or (write.once and REFUSED in texts)
    for place in write.dead:
        incomplete = write.op == "partial" and "vector" not in write.items[place]
        cause = whole or incomplete or texts[place] in (REFUSED, AMBIGUOUS)
        assert cause, f"row {place} is sound, yet dead: {write}"


def require_safe_retry(letter, writes):
    assert letter.op != "filter" and not letter.in_doubt, f"retried without force: {letter}"
    keys = {None, *map(letter.key, letter.retry.items)}
    for write in writes:
        if write.collection == letter.collection != AUTO:
            overtakes = letter.seq < write.seq < letter.retry.seq
            clash = overtakes and keys.intersection(map(write.key, write.items))
            assert not clash, f"the retry of {letter} went on top of {write}"


def freeze(row):
    return tuple(sorted((k, tuple(v) if isinstance(v, list) else v) for k, v in row.items()))


def final_states(writes, collection, key):
    """What Milvus may hold in the end, likeliest first: the unlikely can be very many."""
    for repeats in (False, True):
        yield from _states(writes, collection, key, repeats)


def states_after(seen, writes, collection, key):
    """What a read may find once write `seen` is acknowledged, likeliest first."""
    for last in (seen, *(write.seq for write in writes if write.seq > seen)):
        yield from _states([w for w in writes if w.seq <= last], collection, key, repeats=False)
    yield from _states(writes, collection, key, repeats=True, certain_until=seen)


def _states(writes, collection, key, repeats, certain_until=float("inf")):
    """Each is a sorted tuple of (partition, frozen row)."""
    steps = [
        (write, place, item)
        for write in writes
        if write.collection == collection
        for place, item in enumerate(write.items)
        if write.key(item) in (key, None)
    ]
    states, unsure = {()}, []
    for number, (write, place, item) in enumerate(steps):
        if write.outcome != "settled" or write.in_doubt or write.seq > certain_until:
            states |= _after(states, write, item)
            # A run that is given up, or not finished, may have stopped part-way into a repeat.
            unsure = [*unsure, (write, item)] if repeats and not write.once else []
            for earlier in unsure[:-1]:
                states |= _after(states, *earlier)
            continue
        unsure = []
        if place not in write.dead:
            states = _after(states, write, item)
        elif write.op == "partial" and not _is_bad(write, item):
            home = write.partition or "_default"
            states = {state for state in states if home not in dict(state)}
        elif _is_mended(steps[number + 1 :]):
            states |= _after(states, write, item)
    return states


def _is_bad(write, item):
    too_long = any(row.get("text") == TOO_LONG for row in write.items)
    return too_long or item.get("text") in (REFUSED, AMBIGUOUS)


def _is_mended(later):
    """An update may have replaced the bad value, in a pass that landed and was then repeated."""
    return any(write.op == "update" and "text" in item for write, _, item in later)


def _after(states, write, item):
    return {after for state in states if (after := _apply(state, write, item)) is not None}


def _apply(state, write, item):
    """None if Milvus cannot have taken the row in this state."""
    if write.collection == AUTO:
        return (*state, ("_default", freeze(item)))
    rows = {partition: dict(row) for partition, row in state}
    home = write.partition or "_default"
    if write.op in ("delete", "filter"):
        # Milvus turns a filter into keys, so one match takes the key out of every partition named.
        named = [partition for partition in rows if write.partition in ("", partition)]
        if write.op == "delete" or any(rows[partition]["x"] == item for partition in named):
            rows = {partition: row for partition, row in rows.items() if partition not in named}
    elif write.op in ("upsert", "insert"):
        rows[home] = item
    elif home in rows:
        longer = {"list": [*rows[home]["list"], *item["list"]]} if write.op == "append" else {}
        rows[home] |= item | longer
    elif write.op == "partial":
        if "vector" not in item:
            return None
        rows[home] = item
    return tuple(sorted((partition, freeze(row)) for partition, row in rows.items()))
