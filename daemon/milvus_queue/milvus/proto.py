"""Milvus's messages, as pymilvus ships them."""

from typing import Any, TypeAlias

from pymilvus.grpc_gen import common_pb2 as common
from pymilvus.grpc_gen import milvus_pb2 as milvus
from pymilvus.grpc_gen import schema_pb2 as schema

__all__ = ["METHODS", "SERVICE", "Message", "common", "milvus", "pairs", "schema"]

Message: TypeAlias = Any

SERVICE = "/milvus.proto.milvus.MilvusService/"
METHODS = milvus.DESCRIPTOR.services_by_name["MilvusService"].methods_by_name


def pairs(**values: object) -> list[Message]:
    return [common.KeyValuePair(key=key, value=str(value)) for key, value in values.items()]


def request_type(method: str) -> Any:
    return _message_type(METHODS[method].input_type)


def reply_type(method: str) -> Any:
    return _message_type(METHODS[method].output_type)


def _message_type(descriptor: Any) -> Any:
    return getattr(common if descriptor.name == "Status" else milvus, descriptor.name)


def status_of(reply: Message) -> Message:
    return reply if isinstance(reply, common.Status) else reply.status
