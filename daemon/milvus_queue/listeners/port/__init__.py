"""The gRPC port: Milvus's own protocol, so that an existing program changes one URI."""
