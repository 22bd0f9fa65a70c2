"""PostgreSQL servers that sync, with the databases `source` and `target`, and a home between them."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.home import Home
from harness.postgres import Postgres
from harness.postgres_server import PostgresServer
from standins.certificates import Authority

from .measure import Cost, timed

ORDERS = Path(__file__).with_name("orders.sql").read_text()
DOCUMENTS = Path(__file__).with_name("documents.sql").read_text()
SETTINGS: dict[str, Any] = {
    "fsync": "on",
    "shared_buffers": "256MB",
    "max_wal_size": "16GB",
    "checkpoint_timeout": "1h",
    "autovacuum": "off",
    # The user has the name of piste's own schema.
    "search_path": "public",
}


@dataclass
class Rig:
    server: PostgresServer
    target_server: PostgresServer
    home: Home
    source: Postgres
    tls: bool

    def parameters(self, name: str) -> dict[str, Any]:
        port = self.target_server.port if name == "target" else self.server.port
        return (
            self.source.parameters | {"dbname": name, "port": port} | ({} if self.tls else {"tls": "off", "tlsca": ""})
        )

    def prepare(self, apply: dict[str, Any] | None = None, **capture: Any) -> None:
        """Everything else is at its default."""
        self.target_server.create_database("target").close()
        for end in ("source", "target"):
            self.home.piste(f"prepare database={end}", **self.parameters(end))
        self.home.piste(
            "prepare process=capture id=1 name=bench dmlinclude=public.% loadinclude=public.%",
            **self.parameters("source") | capture,
        )
        self.home.piste("prepare process=apply id=1 capturename=bench", **self.parameters("target") | (apply or {}))

    def on_target_server(self, *statements: str) -> None:
        with contextlib.closing(self.target_server.connect()) as admin:
            for sql in statements:
                admin.run(sql)

    def once(self, process: str) -> Cost:
        return timed([self.home.binaries / f"piste-{process}", "--id", "1", "--once"], self.home.environment)

    def digests(self, database: Postgres) -> list[Any]:
        return [
            database.run(f"SELECT count(*), sum(hashtextextended(t::text, 0)) FROM {table} t")
            for table in self.source.tables()
        ]

    def check_equal(self) -> None:
        with contextlib.closing(self.target_server.connect("target")) as target:
            if self.digests(target) != self.digests(self.source):
                raise SystemExit("The target differs from the source")

    def replicating(self, arrived: Callable[[], object]) -> Cost:
        """Runs both workers until the rows have arrived."""
        start, workers = time.monotonic(), [self.home.start(process) for process in ("capture", "apply")]

        def watch() -> object:
            if ended := [worker for worker in workers if worker.process.poll() is not None]:
                raise SystemExit(f"A worker has stopped:\n{ended[0].log}")
            return arrived()

        cost = until(watch, start)
        for worker in workers:
            worker.stop()
        return cost


def until(arrived: Callable[[], object], start: float) -> Cost:
    while not arrived():
        if time.monotonic() - start > 1800:
            raise SystemExit("The rows have not arrived")
        time.sleep(0.02)
    return Cost(time.monotonic() - start)


@contextlib.contextmanager
def rig(folder: Path, tls: bool = False, two_servers: bool = False) -> Iterator[Rig]:
    """piste's peers use TLS if the server offers it. With two servers, the source's log has none of the target's writes."""
    with contextlib.ExitStack() as ends:
        home, authority = Home(folder, "release"), Authority(folder)
        settings: dict[str, Any] = SETTINGS | {"ssl": "on" if tls else "off", "wal_retrieve_retry_interval": "100ms"}
        servers = []
        for _ in range(2 if two_servers else 1):
            servers.append(PostgresServer(authority, **settings))
            ends.callback(servers[-1].stop)
        ends.callback(home.close)
        (source := servers[0].create_database("source")).run("SET synchronous_commit = off")
        yield Rig(servers[0], servers[-1], home, source, tls)
