"""Calls in Milvus's own protocol, whichever listener they came by: what each waits for, and why."""
