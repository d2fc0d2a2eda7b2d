"""Milvus's filter expressions: writing them safely, and reading them."""
