"""Write to Milvus through a journal on disk, and ride out its outages."""

from milvus_queue.client.aio import AsyncClient
from milvus_queue.client.blocking import Client
from milvus_queue.core.answers import Degraded, Mirrored, Receipt
from milvus_queue.core.errors import (
    DaemonUnavailable,
    Forbidden,
    InvalidRequest,
    InvalidWrite,
    OutcomeUnknown,
    Overloaded,
    QueueError,
    QueueFull,
)

__all__ = [
    "AsyncClient",
    "Client",
    "DaemonUnavailable",
    "Degraded",
    "Forbidden",
    "InvalidRequest",
    "InvalidWrite",
    "Mirrored",
    "OutcomeUnknown",
    "Overloaded",
    "QueueError",
    "QueueFull",
    "Receipt",
]
