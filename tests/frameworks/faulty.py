"""A Milvus Lite that can be made to fail, in the same way whoever its client is.

Clients connect to a TCP proxy, and the proxy to Lite. Lite has no quotas, and a proxy cannot tell
one call from the next, so for those faults a gRPC relay stands between the two.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import grpc
from pymilvus.grpc_gen import common_pb2 as common
from pymilvus.grpc_gen import milvus_pb2 as milvus

from tests.support.faults import WRITES
from tests.support.lite import Lite
from tests.support.ports import HOST
from tests.support.proxy import Proxy

# Each fault, and the most seconds for which it lasts.
FAULTS = {"kill": 5, "stall": 15, "reset": 15, "quota": 5, "rate_limit": 5}
RELAYED = {"reset", "quota", "rate_limit"}

QUOTA = common.Status(code=9, error_code=common.ForceDeny, reason="memory quota exceeded")
RATE = common.Status(code=8, error_code=common.RateLimit, reason="rate limit exceeded")


class FaultyMilvus(grpc.GenericRpcHandler):
    def __init__(self, directory, fault):
        self._fault = fault
        self._refusal = None
        self._already_reset = None  # during that fault, the methods that have had their reset
        self.hits = 0  # how often the fault has struck
        with ExitStack() as stack:
            self.lite = stack.enter_context(Lite(directory))
            target = self._start_relay(stack) if fault in RELAYED else self.lite.uri
            self._proxy = stack.enter_context(Proxy(target))
            self._cleanup = stack.pop_all()
        self.uri = self._proxy.uri

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def failing(self):
        """A context in which the fault is at work."""
        return getattr(self, f"_{self._fault}")()

    def load_all(self):
        for collection in self.lite.admin.list_collections():
            self.lite.admin.load_collection(collection)

    def release_all(self):
        for collection in self.lite.admin.list_collections():
            self.lite.admin.release_collection(collection)

    @contextmanager
    def _kill(self):
        self._proxy.down()
        self.lite.kill()
        self.hits += 1
        yield
        self.lite.start()
        self.load_all()  # as full Milvus does by itself after a restart
        self._proxy.heal()

    @contextmanager
    def _stall(self):
        self.lite.freeze()
        self.hits += 1
        yield
        self.lite.thaw()

    @contextmanager
    def _reset(self):
        """The first call of each method is carried out, and then loses its connection.

        An SDK's handshake is spared. If that failed, a direct run would end before the later calls
        that a run through the port has to meet.
        """
        self._already_reset = {"Connect", "GetVersion"}
        yield
        self._already_reset = None

    def _quota(self):
        return self._refusing_writes(QUOTA)

    def _rate_limit(self):
        return self._refusing_writes(RATE)

    @contextmanager
    def _refusing_writes(self, status):
        self._refusal = milvus.MutationResult(status=status).SerializeToString()
        yield
        self._refusal = None

    def _start_relay(self, stack):
        self._channel = self.lite.raw().channel
        relay = grpc.server(ThreadPoolExecutor(32), [self])
        port = relay.add_insecure_port(f"{HOST}:0")
        relay.start()
        stack.callback(relay.stop, 0)
        return f"http://{HOST}:{port}"

    def service(self, details):
        method = details.method.rpartition("/")[2]

        def relay(request, context):
            if (refusal := self._refusal) and method in WRITES:
                self.hits += 1
                return refusal
            headers = [pair for pair in details.invocation_metadata if pair[0] != "user-agent"]
            try:
                reply = self._channel.unary_unary(details.method)(request, metadata=headers)
            except grpc.RpcError as error:
                context.abort(error.code(), error.details())
            if (done := self._already_reset) is not None and method not in done:
                done.add(method)
                self.hits += 1
                self._proxy.cut()
            return reply

        return grpc.unary_unary_rpc_method_handler(relay)
