"""A running `piste dashboard`."""

import http.client
import json
from typing import Any
from urllib.parse import urlsplit

from .home import Home


class Dashboard:
    def __init__(self, home: Home, *flags: str, command: str = "dashboard", port: int = 0) -> None:
        self.worker = home.spawn(command, "piste", command, "--listen", str(port), *flags)
        self.worker.wait_for_log("dashboard is at ")
        self.url = self.worker.log.partition("dashboard is at ")[2].split()[0]
        self.port = int(urlsplit(self.url).port or 0)

    def request(self, path: str, method: str = "GET", **headers: str) -> tuple[int, str]:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        answer = response.status, response.read().decode()
        connection.close()
        return answer

    def json(self, path: str) -> Any:
        status, body = self.request(path)
        if status != 200:
            raise AssertionError(f"{path} gave {status}: {body}")
        return json.loads(body)
