"""Whether a failed call may have reached Milvus is a fact of the connection, not of its words."""

import asyncio

import pytest

from milvus_queue.milvus import proto
from milvus_queue.milvus.faults import Fault
from tests.support.linked import linked


def failure_of_an_insert(uri, before=lambda: None):
    async def insert():
        async with linked(uri) as link:
            before()
            with pytest.raises(Fault) as failure:
                await link.send(proto.SERVICE + "Insert", b"", 5)
            return failure.value

    return asyncio.run(insert())


@pytest.mark.parametrize(
    "words",
    [
        "upstream could not be resolved",
        "failed to connect to all addresses; last error: Connection refused",
        "DNS resolution failed",
    ],
)
def test_whatever_a_peer_says_the_call_may_have_landed(standin, words):
    fault = failure_of_an_insert(standin.uri, lambda: standin.faults.abort(reason=words))
    assert fault.transport and not (fault.unapplied or fault.nobody_listening)


def test_with_no_connection_it_was_never_sent(standin):
    standin.stop()
    fault = failure_of_an_insert(standin.uri)
    assert fault.unapplied and fault.nobody_listening
