"""Unchanged SDKs and frameworks under faults, directly and through the port. See `harness`."""
