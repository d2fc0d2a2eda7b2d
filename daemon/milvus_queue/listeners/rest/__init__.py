"""Milvus's REST API on the port. Each request becomes the equivalent gRPC call."""
