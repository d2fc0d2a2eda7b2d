"""What a test can do with any Milvus, be it the stand-in, Lite or a real one.

server.uri, server.kind                  # "standin", "lite" or "real"
server.create(name, schema=None, partitions=(), db="default")    # indexed and loaded
server.rows(name)                        # every row, by a Strong query, in key order
server.count(name)                       # a Strong count(*), which counts every copy of a key
server.has(feature), server.needs(*features)       # see `features`
server.fit(schema), server.fit(row)      # a sample, less the fields that this server cannot have
server.client(**options)                 # a new MilvusClient, closed at teardown
server.raw(**options)                    # a new `Raw`, closed at teardown
"""

from contextlib import ExitStack, suppress
from functools import cached_property
from unittest import SkipTest

from pymilvus import CollectionSchema, DataType, MilvusClient, MilvusException

from tests.support import features, samples
from tests.support.raw import Raw
from tests.support.waiting import wait_until

INDEXES = {
    DataType.FLOAT_VECTOR: ("FLAT", "L2"),
    DataType.FLOAT16_VECTOR: ("FLAT", "L2"),
    DataType.BFLOAT16_VECTOR: ("FLAT", "L2"),
    DataType.INT8_VECTOR: ("HNSW", "L2"),
    DataType.BINARY_VECTOR: ("BIN_FLAT", "HAMMING"),
    DataType.SPARSE_FLOAT_VECTOR: ("SPARSE_INVERTED_INDEX", "IP"),
}

# Without these, a client inherits the reconnect back-off of any earlier one in the process.
PROMPT_RECONNECT = {"grpc.use_local_subchannel_pool": 1, "grpc.max_reconnect_backoff_ms": 200}


def connect(uri, **options):
    """A MilvusClient with a connection of its own. The caller closes it."""
    return MilvusClient(uri, **{"dedicated": True, "grpc_options": PROMPT_RECONNECT} | options)


class Server:
    kind = "real"

    def __init__(self, uri, token=None):
        self.uri = uri
        self.token = token
        self._cleanup = ExitStack()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._cleanup.close()

    @cached_property
    def version(self):
        with self.raw() as raw:
            return raw.call("GetVersion", timeout=60).version

    def has(self, feature):
        return features.has(self.version, feature)

    def needs(self, *wanted):
        if lacking := [feature for feature in wanted if not self.has(feature)]:
            # Not `pytest.skip`: the demo uses this module, and runs without pytest.
            raise SkipTest(f"{self.version} lacks {', '.join(lacking)}")

    def fit(self, sample):
        """A row keeps its `rank` where the schema loses it: there it is a dynamic key."""
        lacking = {name for name, need in samples.NEEDS.items() if not self.has(need)}
        if isinstance(sample, dict):
            return {key: sample[key] for key in sample if key == "rank" or key not in lacking}
        if not lacking:
            return sample
        fields = [field for field in sample.fields if field.name not in lacking]
        return CollectionSchema(fields, enable_dynamic_field=sample.enable_dynamic_field)

    def client(self, **options):
        client = connect(self.uri, **{"token": self.token or ""} | options)
        self._cleanup.callback(client.close)
        return client

    def raw(self, **options):
        return self._cleanup.enter_context(Raw(self.uri, **{"token": self.token} | options))

    @cached_property
    def admin(self):
        """The client behind `create` and `rows`. Tests may borrow it."""
        return self.client()

    def create(self, name, schema=None, *, partitions=(), db="default", **options):
        admin = self.admin if db == "default" else self.client(db_name=db)
        schema = schema or self.fit(samples.memories_schema())
        indexes = admin.prepare_index_params()
        for field in schema.fields:
            if field.dtype in INDEXES:
                index_type, metric = INDEXES[field.dtype]
                metric = "BM25" if field.is_function_output else metric
                indexes.add_index(field.name, index_type=index_type, metric_type=metric)
        for struct in schema.struct_fields:
            for member in struct.fields:
                if member.dtype in INDEXES:
                    path = f"{struct.name}[{member.name}]"
                    indexes.add_index(path, index_type="HNSW", metric_type="MAX_SIM_COSINE")
        admin.create_collection(name, schema=schema, **options)
        # Waiting for an index costs half a second of sleep, and an empty one has nothing to build.
        admin.create_index(name, indexes, sync=False)
        for partition in partitions:
            admin.create_partition(name, partition)
        admin.load_collection(name)
        return name

    def rows(self, name, **options):
        fields = self.admin.describe_collection(name)["fields"]
        key = next(field["name"] for field in fields if field.get("is_primary"))
        options = {"limit": 16_384, "output_fields": ["*"], "consistency_level": "Strong"} | options
        return sorted(map(dict, self.admin.query(name, **options)), key=lambda row: row[key])

    def count(self, name, **options):
        options = {"output_fields": ["count(*)"], "consistency_level": "Strong"} | options
        return self.admin.query(name, **options)[0]["count(*)"]

    def wait_readable(self, name):
        """A restarted Milvus takes writes before it has loaded its collections again."""

        def is_readable():
            with suppress(MilvusException):
                return self.count(name) >= 0
            return False

        wait_until(is_readable, 120, interval=0.5)

    def drop_all(self, prefix):
        """Remove every database and collection whose name starts with `prefix`."""
        raw = self.raw()
        for db in raw.call("ListDatabases").db_names:
            whole = db.startswith(prefix)
            if not whole and db != "default":
                continue
            for name in raw.call("ShowCollections", db_name=db).collection_names:
                if whole or name.startswith(prefix):
                    target = {"db_name": db, "collection_name": name}
                    for alias in raw.call("DescribeCollection", **target).aliases:
                        raw.call("DropAlias", db_name=db, alias=alias)
                    raw.call("DropCollection", timeout=60, **target)
            if whole:
                raw.call("DropDatabase", db_name=db)
