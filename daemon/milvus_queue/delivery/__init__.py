"""Delivery: which collection sends next, what it sends, and who is to blame for a refusal."""
