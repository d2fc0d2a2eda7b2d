"""Keeping a long-running daemon's memory flat."""

import gc


def settle_in() -> None:
    """Start-up is over."""
    gc.collect()
    gc.freeze()  # what start-up has left is never garbage, and need not be walked again
    gc.set_threshold(5000, 10, 10)
    gc.enable()
