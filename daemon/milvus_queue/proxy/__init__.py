"""Calls in Milvus's own protocol, by gRPC or REST: what each waits for, and who answers it."""
