"""Ops, queue state, coalescing, circuit and admission. No I/O; the time is passed in."""
