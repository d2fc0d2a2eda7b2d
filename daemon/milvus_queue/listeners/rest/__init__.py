"""Milvus's REST API on the port. Each request becomes the call of its gRPC twin."""
