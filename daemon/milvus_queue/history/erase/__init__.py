"""Forgetting some rows: in Milvus, and in everything that the daemon keeps.

Only their keys stay, with the names of their partitions and namespaces.

    step                                      after a kill here, the next run
    1. find the rows                          starts afresh
    2. save the plan, which holds no content  finds the rows again
    3. delete the keys that no one has taken  takes the keys from the plan
    4. drop dead letters, seal the segment    likewise
    5. remove leftover files                  likewise
    6. rewrite segments, one at a time        takes what is left to edit from the plan
    7. scrub the mirror                       likewise
    8. remove the plan, but for the filters that are left

Deletes come before the history is edited, so no row is ever in Milvus with its history gone.
"""
