"""A Milvus that only acknowledges writes, without reading them. Run as a module, with a port."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
from pymilvus.grpc_gen import common_pb2, milvus_pb2

from tests.support.model import MESSAGES, Model
from tests.support.ports import HOST

ACKNOWLEDGEMENT = milvus_pb2.MutationResult(status=common_pb2.Status()).SerializeToString()


class Sink(grpc.GenericRpcHandler):
    def __init__(self):
        self._model = Model()

    def service(self, details):
        method = details.method.rpartition("/")[2]
        if method in ("Insert", "Upsert", "Delete"):
            return grpc.unary_unary_rpc_method_handler(lambda *_: ACKNOWLEDGEMENT)
        return grpc.unary_unary_rpc_method_handler(lambda request, _: self._answer(method, request))

    def _answer(self, method, payload):
        """It holds no row, so it need not read a query's filter, which the model is slow at."""
        request = MESSAGES[method][0].FromString(payload)
        if method == "Query" and (keyed := re.match(r"\w+ in (?=\[)", request.expr)):
            request.expr = f"{keyed[0]}[]"
        return self._model.call(method, request, {}).SerializeToString()


if __name__ == "__main__":
    options = [("grpc.max_receive_message_length", 64 << 20)]
    server = grpc.server(ThreadPoolExecutor(8), handlers=[Sink()], options=options)
    server.add_insecure_port(f"{HOST}:{sys.argv[1]}")
    server.start()
    server.wait_for_termination()
