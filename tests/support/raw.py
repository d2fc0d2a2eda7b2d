"""Milvus's protocol with no SDK in the way: one attempt, no checks, errors left in the reply.

with Raw(uri, token=None, db=None, root=None) as raw:       # root: a PEM to trust, for TLS
    reply = raw.call("Upsert", upsert_request("memories", schema, rows))
    assert raw.code("Delete", collection_name="memories", expr="") == 1100
    raw.channel, raw.metadata                                # for methods outside the protocol
"""

import base64

import grpc
from pymilvus.client.abstract import CollectionSchema as DescribedSchema
from pymilvus.client.prepare import Prepare
from pymilvus.grpc_gen import milvus_pb2_grpc

from tests.support.model import MESSAGES, Model

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 200),
]


class Raw:
    def __init__(self, uri, *, token=None, db=None, root=None):
        scheme, _, address = uri.partition("://")
        if scheme == "https":
            credentials = grpc.ssl_channel_credentials(root)
            self.channel = grpc.secure_channel(address, credentials, CHANNEL_OPTIONS)
        else:
            self.channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
        self.stub = milvus_pb2_grpc.MilvusServiceStub(self.channel)
        headers = {"authorization": token and authorization(token), "dbname": db}
        self.metadata = [(key, value) for key, value in headers.items() if value]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()

    def request(self, method, **fields):
        return MESSAGES[method][0](**fields)

    def call(self, method, request=None, *, timeout=10, **fields):
        """Send `request`, or else one made of `fields`."""
        if request is None:
            request = self.request(method, **fields)
        return getattr(self.stub, method)(request, timeout=timeout, metadata=self.metadata)

    def code(self, method, request=None, **options):
        reply = self.call(method, request, **options)
        return getattr(reply, "status", reply).code


def authorization(token):
    return base64.b64encode(token.encode()).decode()


def insert_request(name, schema, rows, partition="", **options):
    """The request that pymilvus would send."""
    return Prepare.row_insert_param(name, rows, partition, **_layout(schema), **options)


def upsert_request(name, schema, rows, partition="", **options):
    """The request that pymilvus would send. It takes `partial_update` and `field_ops`."""
    return Prepare.row_upsert_param(name, rows, partition, **_layout(schema), **options)


def _layout(schema):
    # pymilvus encodes rows against a schema in the form that a server describes it.
    model = Model()
    model.create("layout", schema)
    request = MESSAGES["DescribeCollection"][0](collection_name="layout")
    described = DescribedSchema(model.call("DescribeCollection", request)).dict()
    return {
        "fields_info": described["fields"],
        "struct_fields_info": described.get("struct_array_fields"),
        "enable_dynamic": described["enable_dynamic_field"],
    }
