"""Packets, and TLS, whose handshake travels inside them."""

import socket
import ssl
import struct

PRELOGIN, REPLY = 0x12, 0x04
HEADER = struct.Struct(">BBHHBB")
TLS_HANDSHAKE = b"\x16"
LAST, RESET = 0x01, 0x08


class Transport:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.packet_size = 4096
        self.tls: ssl.SSLObject | None = None
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()

    def _some(self, most: int) -> bytes:
        while self.tls:
            try:
                return self.tls.read(most)
            except ssl.SSLWantReadError:
                if not (data := self.socket.recv(1 << 16)):
                    return data
                self._incoming.write(data)
        return self.socket.recv(most)

    def _exactly(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            if not (more := self._some(count - len(data))):
                raise ConnectionAbortedError
            data += more
        return data

    def receive(self) -> tuple[int, bytes]:
        pieces, status = [], 0
        while not status & LAST:
            kind, status, length, *_ = HEADER.unpack(self._exactly(HEADER.size))
            pieces.append(self._exactly(length - HEADER.size))
        return kind, b"".join(pieces)

    def send(self, message: bytes, kind: int = REPLY) -> None:
        room = self.packet_size - HEADER.size
        for number, start in enumerate(range(0, len(message), room), 1):
            body = message[start : start + room]
            packet = (
                HEADER.pack(kind, start + room >= len(message), len(body) + HEADER.size, 51, number % 256, 0) + body
            )
            if self.tls:
                self.tls.write(packet)
            self.socket.sendall(self._outgoing.read() if self.tls else packet)

    def starts_with_tls(self) -> bool:
        """As a client of TDS 8 does."""
        return self.socket.recv(1, socket.MSG_PEEK) == TLS_HANDSHAKE

    def start_tls(self, context: ssl.SSLContext, in_packets: bool = True) -> None:
        tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        while True:
            self._incoming.write(self.receive()[1] if in_packets else self._exactly(1) + self._waiting())
            try:
                tls.do_handshake()
                break
            except ssl.SSLWantReadError:
                continue
            finally:
                if in_packets:
                    self.send(self._outgoing.read(), PRELOGIN)
                else:
                    self.socket.sendall(self._outgoing.read())
        self.tls = tls

    def _waiting(self) -> bytes:
        try:
            return self.socket.recv(1 << 16, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return b""

    def is_closed(self) -> bool:
        try:
            return not self.socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
