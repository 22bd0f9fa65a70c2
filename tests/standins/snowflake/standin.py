import contextlib
import gzip
import json
import select
import socket
import ssl
import threading
from collections.abc import Callable
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from .edge import CHUNK_KEY, Edge, failure
from .errors import HttpStatus, Refusal
from .scheduler import Scheduler


class Request(NamedTuple):
    """As a client sent it."""

    method: str
    target: str
    headers: Message
    body: bytes


class Snowflake(ThreadingHTTPServer):
    """Listens on a free loopback port until `stop`. It is also an HTTPS proxy whose tunnels end in itself."""

    request_queue_size = 128

    def __init__(self, user: str, password: str, tls: ssl.SSLContext) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.tls, self.url = tls, f"http://127.0.0.1:{self.server_address[1]}"
        self.edge = Edge(self.url, user, password)
        self.tunnels: set[str] = set()
        # The tunnels that end at another loopback port, by their `host:port`.
        self.routes: dict[str, int] = {}
        # Tests may record each request here, and raise HttpStatus.
        self.on_request: Callable[[Request], None] = lambda request: None
        self.scheduler = Scheduler(self.edge.account)
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def finish_request(self, request: Any, client_address: Any) -> None:
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            super().finish_request(request, client_address)

    def stop(self) -> None:
        self.scheduler.stop()
        self.shutdown()
        self.server_close()
        self.edge.end_sessions()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Snowflake

    def log_message(self, format: str, *args: Any) -> None:
        """`Edge.requests` is the log."""

    def do_CONNECT(self) -> None:
        self.server.tunnels.add(self.path)
        self.send_response(200)
        self.end_headers()
        if self.path in self.server.routes:
            self._relay(self.server.routes[self.path])
            return
        self.request = self.server.tls.wrap_socket(self.connection, server_side=True)
        self.setup()
        self.close_connection = False

    def _relay(self, port: int) -> None:
        """Passes bytes both ways, until either end closes."""
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", port)) as server:
            other_end = {server: self.connection, self.connection: server}
            while True:
                for end in select.select(list(other_end), [], [])[0]:
                    if not (data := end.recv(1 << 16)):
                        return
                    other_end[end].sendall(data)

    def _read(self, length: int) -> bytes:
        if len(data := self.rfile.read(length)) < length:
            raise ConnectionAbortedError
        return data

    def _read_body(self) -> bytes:
        if self.headers["Transfer-Encoding"] != "chunked":
            return self._read(int(self.headers["Content-Length"] or 0))
        chunks: list[bytes] = []
        while not chunks or chunks[-1]:
            length = int(self.rfile.readline() or b"0", 16)
            chunks.append(self._read(length + len("\r\n"))[:length])
        return b"".join(chunks)

    def do_POST(self) -> None:
        body, status, reply, location = self._read_body(), 200, b"", None
        try:
            self.server.on_request(Request(self.command, self.path, self.headers, body))
            reply = self._reply(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        except Refusal as refusal:
            reply = json.dumps(failure(refusal)).encode()
        except HttpStatus as scripted:
            status, reply, location = scripted.status, scripted.body, scripted.location
        if not status:
            raise ConnectionAbortedError
        self.send_response(status)
        self.send_header("Content-Length", str(len(reply)))
        if location:
            self.send_header("Location", location)
        if self.path.startswith("/chunks/") and "Python" in self.headers.get("User-Agent", "").title():
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_PUT = do_POST

    def _reply(self, body: bytes) -> bytes:
        edge, url = self.server.edge, urlsplit(self.path)
        token = self.headers.get("Authorization", "").removeprefix("Snowflake Token=").strip('"')
        if self.command == "PUT":
            edge.storage.upload(self.path, self.headers, body)
            return b""
        if url.path.startswith("/chunks/"):
            return edge.chunk(url.path, self.headers[CHUNK_KEY], token)
        return json.dumps(edge.answer(url.path, dict(parse_qsl(url.query)), token, json.loads(body or b"{}"))).encode()
