"""The journal as the queue sees it: the ledger, group commit, segments and repair."""
