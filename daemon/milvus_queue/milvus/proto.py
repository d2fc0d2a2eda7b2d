"""Milvus's messages, as pymilvus ships them."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeAlias

from google.protobuf.message_factory import GetMessageClass
from google.protobuf.unknown_fields import UnknownFieldSet

# Importing pymilvus would load pandas and the whole SDK, which slows every start. Only its
# generated modules are needed, so this module acts as a package that has their folder as its own.
_sdk = find_spec("pymilvus")
assert _sdk and _sdk.submodule_search_locations, "pymilvus is not installed"
__path__ = [f"{folder}/grpc_gen" for folder in _sdk.submodule_search_locations]
common: Any = import_module(".common_pb2", __name__)
milvus: Any = import_module(".milvus_pb2", __name__)
schema: Any = import_module(".schema_pb2", __name__)

Message: TypeAlias = Any

SERVICE = "/milvus.proto.milvus.MilvusService/"
METHODS = milvus.DESCRIPTOR.services_by_name["MilvusService"].methods_by_name


def pairs(**values: object) -> list[Message]:
    return [common.KeyValuePair(key=key, value=str(value)) for key, value in values.items()]


@cache
def request_type(method: str) -> Any:
    return GetMessageClass(METHODS[method].input_type)


@cache
def reply_type(method: str) -> Any:
    """A REST route may stand for a method that this pymilvus lacks. Its reply is only a status."""
    return GetMessageClass(METHODS[method].output_type) if method in METHODS else common.Status


def copy_of(message: Message) -> Message:
    """`copy.copy` would serialise it."""
    copied = type(message)()
    copied.CopyFrom(message)
    return copied


def has_option(method: str, field: str) -> bool:
    """Requests gain fields from one pymilvus to the next."""
    return field in METHODS[method].input_type.fields_by_name


def method_of(request: Message) -> str:
    """For a read, whose request is named for its method."""
    return str(request.DESCRIPTOR.name).removesuffix("Request")


def namespace_of(request: Message) -> str | None:
    given = "namespace" in request.DESCRIPTOR.fields_by_name and request.HasField("namespace")
    return str(request.namespace) if given else None


def status_of(reply: Message) -> Message:
    """A few replies have none under that name, and count as successes."""
    if isinstance(reply, common.Status):
        return reply
    return reply.status if hasattr(reply, "status") else common.Status()


def keys_in(ids: Message) -> list[Any]:
    """Of an IDs message, which holds either integers or strings."""
    return [*ids.int_id.data, *ids.str_id.data]


def unknown_option(request: Message, understood: frozenset[str]) -> str | None:
    """In words, something that the request sets beyond the fields that are `understood`."""
    extra = {field.name for field, _ in request.ListFields()} - understood
    newer = "options newer than the daemon" if len(UnknownFieldSet(request)) else None
    return min(extra, default=newer)
