"""`Client` and `AsyncClient`, over one protocol. Loads neither pymilvus, grpc nor lmdb."""
