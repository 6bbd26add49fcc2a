"""An HTTP proxy in front of a real server, which records requests and lets a test impose rules on them."""

import http.client
import json
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from tests.integration.servers.process import HOST

_HOP_BY_HOP = ("connection", "content-length", "expect", "keep-alive", "transfer-encoding")


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    headers: dict[str, str]
    """With names in lower case."""
    body: bytes

    @property
    def is_from_python(self) -> bool:
        return self.headers.get("user-agent", "").startswith(("PyIceberg", "aws-sdk-cpp"))

    def with_json(self, document: object) -> "Request":
        return replace(self, body=json.dumps(document).encode())


@dataclass(frozen=True)
class Response:
    status: int
    body: bytes
    headers: dict[str, str] = field(default_factory=lambda: {"content-type": "application/json"})

    @classmethod
    def of_json(cls, document: object, status: int = 200) -> "Response":
        return cls(status, json.dumps(document).encode())


Forward = Callable[[Request], Response]
Rule = Callable[[Request, Forward], Response]


@dataclass
class Proxy:
    upstream_port: int
    uri: str = ""
    requests: list[Request] = field(default_factory=list)
    rules: list[Rule] = field(default_factory=list)
    """The first sees a request first. Each answers it, or hands it on."""

    def answer(self, request: Request, first_rule: int = 0) -> Response:
        if first_rule < len(self.rules):
            return self.rules[first_rule](request, lambda passed: self.answer(passed, first_rule + 1))
        headers = {name: value for name, value in request.headers.items() if name not in _HOP_BY_HOP}
        with closing(http.client.HTTPConnection(HOST, self.upstream_port, timeout=120)) as upstream:
            upstream.request(request.method, request.path, request.body, headers)
            reply = upstream.getresponse()
            return Response(reply.status, reply.read(), {k.lower(): v for k, v in reply.getheaders()})


@contextmanager
def proxy_to(port: int) -> Iterator[Proxy]:
    proxy = Proxy(port)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def relay(self) -> None:
            headers = {name.lower(): value for name, value in self.headers.items()}
            request = Request(self.command, self.path, headers, self.read_body())
            proxy.requests.append(request)
            try:
                response = proxy.answer(request)
            except (OSError, http.client.HTTPException):
                # The client sees what it would see of a server that is down.
                self.close_connection = True
                return
            self.send_response_only(response.status)
            for name, value in response.headers.items():
                if name not in _HOP_BY_HOP:
                    self.send_header(name, value)
            is_head = self.command == "HEAD"
            length = response.headers.get("content-length", 0) if is_head else len(response.body)
            self.send_header("content-length", str(length))
            self.end_headers()
            self.wfile.write(b"" if is_head else response.body)

        def read_body(self) -> bytes:
            if self.headers.get("transfer-encoding") != "chunked":
                return self.rfile.read(int(self.headers.get("content-length", 0)))
            body = b""
            while size := int(self.rfile.readline().split(b";")[0], 16):
                body += self.rfile.read(size)
                self.rfile.readline()
            while self.rfile.readline().strip():
                pass
            return body

        def log_message(self, *arguments: Any) -> None:
            """`Proxy.requests` is the log."""

        do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = relay

    with ThreadingHTTPServer((HOST, 0), Handler) as server:
        proxy.uri = f"http://{HOST}:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            server.shutdown()
