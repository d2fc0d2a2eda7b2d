"""Waiting, background tasks, threads, and bounds on the calls that run or wait at once."""
