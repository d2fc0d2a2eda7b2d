"""Reads that see every earlier write: through Milvus, the overlay or the mirror."""
