"""Both ends of Milvus's REST API.

rest = Rest(daemon.port_uri, token=None)                # a caller
rest.post("entities/upsert", collectionName="memories", data=[row])       # the reply's JSON
rest.send("GET", "/v1/vector/collections")              # a `Reply`

with RestMock() as mock:                # a server that records, and knows nothing of Milvus
    mock.answer = {"code": 0, "data": {}}
    mock.requests[-1].target, .headers, .json           # all but the daemon's `GET /`
"""

import http.client
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import urlsplit

from tests.support.ports import HOST, free_port


class Reply(NamedTuple):
    status: int
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Rest:
    def __init__(self, uri, token=None, *, context=None, headers=None):
        self._address, self._context = urlsplit(uri).netloc, context
        self._headers = ({"Authorization": f"Bearer {token}"} if token else {}) | (headers or {})

    def send(self, method, target, body=None, headers=None):
        if self._context:
            connection = http.client.HTTPSConnection(self._address, context=self._context)
        else:
            connection = http.client.HTTPConnection(self._address)
        try:
            raw = json.dumps(body).encode() if isinstance(body, dict) else body
            connection.request(method, target, raw, self._headers | (headers or {}))
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())
        finally:
            connection.close()

    def v2(self, route, body, headers=None):
        return self.send("POST", f"/v2/vectordb/{route}", body, headers)

    def post(self, route, **body):
        return self.v2(route, body).json


class Received(NamedTuple):
    method: str
    target: str
    headers: object
    body: bytes

    json = Reply.json


class RestMock(ThreadingHTTPServer):
    def __init__(self, tls=None):
        super().__init__((HOST, free_port()), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.uri = f"{'https' if tls else 'http'}://{HOST}:{self.server_port}"
        self.requests = []
        self.answer = {"code": 0, "data": {}}  # or a function of the request
        self.status = 200
        self.hang_up = False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        mock = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == "/":
            self.send_error(404)
            return
        mock.requests.append(request := Received(self.command, self.path, self.headers, body))
        if mock.hang_up:
            return
        answer = json.dumps(mock.answer(request) if callable(mock.answer) else mock.answer).encode()
        self.send_response(403 if self.command == "CONNECT" else mock.status)
        self.send_header("Content-Length", str(len(answer)))
        self.send_header("X-From", "mock")
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_CONNECT = do_POST

    def log_message(self, *_):
        pass
