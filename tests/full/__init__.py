"""What only a full Milvus can show. `make test-full` runs these."""
