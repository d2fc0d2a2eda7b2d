"""One class for each family of field types."""
