"""A relay to a local port that caps the bandwidth of each connection, as a long network path does."""

import contextlib
import socket
import socketserver
import threading
import time

CHUNK_BYTES = 64 << 10


class CappedRelay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, port: int, bytes_per_second: float) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.upstream, self.port = port, self.server_address[1]
        self.bytes_per_second = bytes_per_second
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, client: socket.socket, address: object) -> None:  # type: ignore[override]
        with socket.create_connection(("127.0.0.1", self.upstream)) as server:
            requests = threading.Thread(target=self._pass_on, args=(client, server), daemon=True)
            requests.start()
            self._pass_on(server, client)
            requests.join()

    def _pass_on(self, sender: socket.socket, receiver: socket.socket) -> None:
        """A connection that has been idle has saved nothing up."""
        with contextlib.suppress(OSError):
            receiver.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := sender.recv(CHUNK_BYTES):
                time.sleep(len(data) / self.bytes_per_second)
                receiver.sendall(data)
        with contextlib.suppress(OSError):
            receiver.shutdown(socket.SHUT_RDWR)
