"""Reads that see every write acknowledged before them."""
