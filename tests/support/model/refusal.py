"""How Milvus says no: a code in the body of an otherwise successful reply."""

from enum import IntEnum

from pymilvus.grpc_gen import common_pb2 as common


class Code(IntEnum):
    NOT_READY = 1
    UNAVAILABLE = 2
    INTERNAL = 5
    RATE_LIMIT = 8
    QUOTA = 9
    NO_COLLECTION = 100
    NOT_LOADED = 101
    SCHEMA_MISMATCH = 109
    NO_PARTITION = 200
    PARTITION_NOT_LOADED = 201
    NO_INDEX = 700
    NO_DATABASE = 800
    IO_FAILED = 1001
    INVALID = 1100
    NO_ALIAS = 1600
    ALIAS_CONFLICT = 1601
    UNTYPED = 65535


RETRIABLE = {1, 2, 4, 8, 12, 103, 106, 110, 505, 507}

# SDKs still branch on the enum that came before the codes.
LEGACY = {
    Code.NOT_READY: common.NotReadyServe,
    Code.RATE_LIMIT: common.RateLimit,
    Code.QUOTA: common.ForceDeny,
    Code.NO_COLLECTION: common.CollectionNotExists,
    Code.SCHEMA_MISMATCH: common.SchemaMismatch,
    Code.NO_PARTITION: common.MetaFailed,
    Code.NO_INDEX: common.IndexNotExist,
    Code.INVALID: common.IllegalArgument,
}


class Refusal(Exception):
    """`older` is the code that a server without typed errors gives instead."""

    def __init__(self, reason, code=Code.INVALID, *, older=None):
        super().__init__(reason)
        self.code = code
        self.older = older or code


def status(code, reason):
    return common.Status(
        code=code,
        error_code=LEGACY.get(code, common.UnexpectedError),
        reason=reason,
        retriable=code in RETRIABLE,
    )
