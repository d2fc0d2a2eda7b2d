"""All that knows Milvus: schemas, row checks, columns, filters, errors and the connection."""
