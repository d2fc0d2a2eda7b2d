"""Answering a Query or a Search from rows on this host, exactly or not at all."""
