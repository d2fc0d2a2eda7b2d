"""The real queue on virtual time, between a simulated disk and a strict model of Milvus.

`world` is the harness, which tests of the drain use too. `history` drives it at random from a
seed, and `oracle` judges the result.
"""
