"""trace, erase, audit, reinject and export: working with the history, from outside the daemon."""
