"""A strict model of full Milvus: no I/O, no threads, and nothing shared with the product.

    model = Model(clock=lambda: 0.0)              # seconds; the default is time.time
    model.create("memories", schema)              # from a pymilvus schema, indexed and loaded
    model.handle("Upsert", request_bytes, {"dbname": "default"})      # -> response bytes
    model.call("Upsert", request)                 # the same, with parsed messages
    model.rows("memories")                        # plain dicts in key order, duplicates included
    model.rows_by_partition("memories")           # {"_default": [...], ...}
    model.by_key("memories")                      # {key: row}; fails if a key is stored twice
    model.collection("memories").loaded = False   # or model.release_all()

Switches, as attributes: `version`, `sorted_queries`, `stale_reads`, `healthy`. The model behaves
as the release that `version` names (2.6.17 by default), going by the table in `features`.

In a plain row, dynamic keys sit beside the fields, a float vector is a list, any other dense
vector is bytes, a sparse vector is {index: weight}, and a struct array is a list of dicts.

Stricter than 2.6's source: a JSON field must hold valid JSON, and an upsert's arrays must fit.
Not modelled: BM25 scores, hybrid search, search on other than float vectors, users and roles.
"""

from tests.support.model.dispatch import MESSAGES, Model, database_named, refused
from tests.support.model.refusal import Code

__all__ = ["MESSAGES", "Code", "Model", "database_named", "refused"]
