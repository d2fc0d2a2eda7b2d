"""Keeping a flood out of the log."""


def is_due(total: int) -> bool:
    """Of something that can happen in floods, log the first and then every thousandth."""
    return total == 1 or not total % 1000
