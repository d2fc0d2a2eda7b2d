"""The queue: how writes get in, who owns each collection, and how writes reach Milvus."""
