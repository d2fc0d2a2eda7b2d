"""A copy of a collection on this host, which answers reads while Milvus is away."""
