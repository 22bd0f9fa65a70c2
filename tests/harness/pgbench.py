"""pgbench's tables and transaction, with so few accounts that every row can be compared often."""

import contextlib
import subprocess
from collections.abc import Iterator

from .postgres import Postgres
from .postgres_server import PostgresServer

DATABASE = "bank"
TABLES = [f"public.pgbench_{name}" for name in ("accounts", "branches", "history", "tellers")]
ROWS = """
INSERT INTO pgbench_branches VALUES (1, 0);
INSERT INTO pgbench_tellers SELECT generate_series(1, 10), 1, 0;
INSERT INTO pgbench_accounts SELECT generate_series(1, 1000), 1, 0;
ALTER TABLE pgbench_history REPLICA IDENTITY FULL;
"""
# The history has no key, so a transaction that is applied twice shows there.
TRANSACTION = r"""
\set aid random(1, 1000)
\set tid random(1, 10)
\set delta random(-5000, 5000)
BEGIN;
UPDATE pgbench_accounts SET abalance = abalance + :delta WHERE aid = :aid;
UPDATE pgbench_tellers SET tbalance = tbalance + :delta WHERE tid = :tid;
UPDATE pgbench_branches SET bbalance = bbalance + :delta;
INSERT INTO pgbench_history VALUES (:tid, 1, :aid, :delta, CURRENT_TIMESTAMP);
END;
"""


def create(server: PostgresServer) -> Postgres:
    database = server.create_database(DATABASE)
    server.client("pgbench", "--initialize", "--init-steps=tp", DATABASE)
    database.run(ROWS)
    return database


def run(server: PostgresServer, transactions: int) -> None:
    server.client("pgbench", "--no-vacuum", "--file=-", f"--transactions={transactions}", DATABASE, stdin=TRANSACTION)


@contextlib.contextmanager
def running(server: PostgresServer) -> Iterator[None]:
    """Two clients write 200 transactions a second, until the block or the server ends."""
    script = server.folder / "pgbench.sql"
    script.write_text(TRANSACTION)
    options = ["--no-vacuum", f"--file={script}", "--client=2", "--rate=200", "--time=600"]
    with subprocess.Popen([server.programs / "pgbench", *options, DATABASE], env=server.login()) as process:
        try:
            yield
        finally:
            process.kill()
