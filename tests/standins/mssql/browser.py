"""SQL Server Browser, which tells the ports of a host's named instances."""

import socketserver
import struct
import threading
from typing import Any

INSTANCE_REQUEST, RESPONSE = b"\x04", b"\x05"


class Browser(socketserver.UDPServer):
    """Listens on a free loopback port until `stop`. It is silent about an instance that it does not know."""

    def __init__(self, ports: dict[str, int]) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.ports, self.port = ports, self.server_address[1]
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def finish_request(self, request: Any, client_address: Any) -> None:
        question, socket = request
        name = question[1:].rstrip(b"\0").decode().upper()
        if question.startswith(INSTANCE_REQUEST) and name in self.ports:
            answer = (
                f"ServerName;STANDIN;InstanceName;{name};IsClustered;No;Version;16.0.1000.6;tcp;{self.ports[name]};;"
            )
            socket.sendto(RESPONSE + struct.pack("<H", len(answer)) + answer.encode(), client_address)

    def stop(self) -> None:
        self.shutdown()
        self.server_close()
