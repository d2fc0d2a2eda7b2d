"""Everything that exists only for Milvus Lite."""
