"""Stands between piste and an S3 server that has no TLS. It counts the requests, and can be down."""

import contextlib
import re
import selectors
import socket
import socketserver
import threading
from collections import Counter

REQUEST = re.compile(rb"(GET|PUT|POST|HEAD|DELETE) (/\S*) HTTP/1\.1\r\n")


class StoreRelay(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.upstream, self.url = port, f"http://127.0.0.1:{self.server_address[1]}"
        # By method, with LIST apart from GET as in the clouds' prices.
        self.requests = Counter[str]()
        # Then it cuts each connection that sends anything.
        self.is_down = False
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def finish_request(self, client: socket.socket, address: object) -> None:  # type: ignore[override]
        with (
            contextlib.suppress(OSError),
            socket.create_connection(("127.0.0.1", self.upstream)) as server,
            selectors.DefaultSelector() as ready,
        ):
            for one, other in ((client, server), (server, client)):
                one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                ready.register(one, selectors.EVENT_READ, other)
            while True:
                for key, _ in ready.select():
                    data = (client if key.data is server else server).recv(1 << 18)
                    if not data or self.is_down:
                        return
                    if key.data is server and (request := REQUEST.match(data)):
                        self.requests["LIST" if b"list-type" in request[2] else request[1].decode()] += 1
                    key.data.sendall(data)

    def stop(self) -> None:
        self.shutdown()
        self.server_close()
