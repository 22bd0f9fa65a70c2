import contextlib
import socket
import socketserver
import ssl
import threading
from collections.abc import Callable, Iterator

from .engine.server import Server
from .engine.session import Session
from .wire.conversation import Conversation

# Commits reach the change tables this much later, at most.
SCAN_SECONDS = 0.1

Hook = Callable[[str], None]


class SqlServer(socketserver.ThreadingTCPServer):
    """Listens on a free loopback port until `stop`."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, user: str, password: str, tls: ssl.SSLContext | None, platform: str = "own") -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.server, self.tls, self.port = Server(user, password, platform), tls, self.server_address[1]
        if tls:
            # TDS 7 wraps the handshake in packets, which TLS 1.3 does not survive.
            tls.maximum_version = ssl.TLSVersion.TLSv1_2
            tls.set_alpn_protocols(["tds/8.0"])
        self.forces_strict_tls = False
        # The host and port to which it hands each login on, as Azure's gateway does.
        self.redirects_to: tuple[str, int] | None = None
        # The access tokens that it accepts, each with its user.
        self.tokens: dict[str, str] = {}
        self.logins: list[str] = []
        # What piste has sent. Tests may hook in before and after each, and cut the connection by raising.
        self.statements: list[str] = []
        self.before: Hook = lambda sql: None
        self.after: Hook = lambda sql: None
        threading.Thread(target=self.serve_forever, args=(SCAN_SECONDS,), daemon=True).start()

    def service_actions(self) -> None:
        self.server.run_capture_jobs()

    def finish_request(self, request: socket.socket, client_address: object) -> None:  # type: ignore[override]
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            Conversation(self, request).serve()

    @contextlib.contextmanager
    def observed(self, session: Session, sql: str) -> Iterator[None]:
        """The time in `before` counts as the statement's own, and that in `after` as the network's."""
        is_piste = session.application.startswith("piste")
        session.is_working = True
        try:
            if is_piste:
                self.statements.append(sql)
                self.before(sql)
            yield
        finally:
            session.is_working = False
        if is_piste:
            self.after(sql)

    def cut_connections(self) -> None:
        with self.server.store.lock:
            self.server.disconnect(None)

    def stop(self) -> None:
        self.shutdown()
        self.server_close()
        self.cut_connections()
