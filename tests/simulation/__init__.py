"""The real queue on virtual time, between a simulated disk and a strict model of Milvus.

`world` is the harness, which tests of the drain use too. `history` drives it at random from a
seed, and `oracle` judges the result by the journal. `adversary` adds a second client, impatient
callers and a slow link, and `witness` judges that by what callers and Milvus saw.
"""
