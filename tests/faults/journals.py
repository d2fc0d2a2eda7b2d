"""Journals made with no daemon, so that a test can choose their segments and their flaws."""

from contextlib import closing

from milvus_queue.core import records
from milvus_queue.core.ops import Op, Write
from milvus_queue.store.ledger import Ledger
from roll_journal import Journal
from tests.support.samples import memory


def upsert(key, body=None, **fields):
    """The entry for a write that was accepted while Milvus was away."""
    write = Write(Op.UPSERT, "", None, None, 0, 0, {}, [memory(key, **fields)])
    return records.Queued("memories", Op.UPSERT, 1), body or write.pack()


def make_journal(daemon, *segments):
    """Each segment is a list of entries, one a commit. It is left as a kill would leave it."""
    with closing(Journal(daemon.dir)) as journal:
        ledger = Ledger(journal)
        ledger.replay()
        ledger.commit([(records.Target(daemon.milvus), b"")])
        for number, entries in enumerate(segments):
            if number:
                ledger.roll()
            for head, body in entries:
                commit = journal.append(
                    [(head if type(head) is tuple else records.plain(head), body)]
                )
                ledger.apply(commit, on_loss=lambda gap: None)
