"""Waiting for a condition, which is both quicker and surer than sleeping."""

import time


def wait_until(predicate, timeout=10, *, interval=0.02, what=None):
    """Return the first true result of `predicate()`, or fail the test after `timeout` seconds."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what or 'a condition'}; got {result!r}")
        time.sleep(interval)
    return result
