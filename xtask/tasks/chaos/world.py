"""One source with an apply for every kind of target, its workers, its workload and its checker."""

import contextlib
import copy
import random
import subprocess
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from harness import servers
from harness.database import Database, difference
from harness.home import Home, Worker
from harness.mssql import Mssql
from harness.pipeline import Pipeline
from harness.postgres_server import PostgresServer
from harness.snowflake import Snowflake
from harness.system import wait_for
from harness.workload import TABLES, TOTAL, Changes, Migrations
from standins.certificates import Authority

from .past import has_current_rows, past_faults, total_query
from .relay import Relay

Process = tuple[str, int]
CAPTURE, MERGE = ("capture", 1), ("merge", 1)
APPLIES = {"snowflake": ("apply", 1), "mssql": ("apply", 2), "postgres": ("apply", 3), "staging": ("apply", 4)}
# These write to PostgreSQL, in the mode of their name.
MODES = ("soft", "history")
APPLIES |= {mode: ("apply", id) for id, mode in enumerate(MODES, 5)}


class Violation(Exception):
    """piste has broken a promise."""


class World:
    def __init__(self, folder: Path, source: str, seed: int, ends: contextlib.ExitStack) -> None:
        self.home, self.rng, authority = Home(folder), random.Random(seed), Authority(folder)
        self.postgres, self.snowflake = PostgresServer(authority), servers.start_snowflake(authority)
        self.snowflake.edge.account.create_database("STAGING")
        self.tds = {end: servers.start_mssql(None) for end in ("source", "mssql")}
        for stop in (
            self.postgres.stop,
            self.snowflake.stop,
            *(server.stop for server in self.tds.values()),
            self.home.close,
        ):
            ends.callback(stop)
        for name in ("source", "postgres_copy", *MODES):
            self.postgres.create_database(name).close()
        cloud = servers.snowflake_parameters(self.snowflake)
        self.connect: dict[str, Callable[[], Database]] = {
            "source": lambda: (
                self.postgres.connect("source")
                if source == "postgres"
                else Mssql(**servers.mssql_parameters(self.tds["source"], authority))
            ),
            "snowflake": lambda: Snowflake(**cloud),
            "mssql": lambda: Mssql(**servers.mssql_parameters(self.tds["mssql"], authority)),
            "postgres": lambda: self.postgres.connect("postgres_copy"),
            "staging": lambda: Snowflake(**cloud | {"dbname": "STAGING"}),
        }
        self.connect |= {mode: partial(self.postgres.connect, mode) for mode in MODES}
        # What each worker's statements pass through.
        self.hooks: dict[Process, Any] = {
            CAPTURE: Relay(self.postgres.port) if source == "postgres" else self.tds["source"]
        }
        self.hooks |= {
            APPLIES["snowflake"]: self.snowflake.edge,
            APPLIES["mssql"]: self.tds["mssql"],
        }
        self.hooks |= {APPLIES[name]: Relay(self.postgres.port) for name in ("postgres", *MODES)}
        self.hooks |= {APPLIES["staging"]: self.snowflake.edge, MERGE: self.snowflake.edge}
        self.workers: dict[Process, Worker] = {}
        self.transactions = self.reads = 0
        # Held by the workload for each step, and by a fault that the application would not survive.
        self.application = threading.RLock()
        self._done, self._failure = threading.Event(), list[BaseException]()
        ends.callback(self._done.set)
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-o", folder / "disk.so", Path(__file__).with_name("disk.c")], check=True
        )
        (folder / "synced").mkdir()
        self._prepare(seed)

    def _through_hooks(self, process: Process, database: Database) -> dict[str, Any]:
        relayed = {"port": self.hooks[process].port, "tls": "off", "tlsca": ""} if database.kind == "postgres" else {}
        return database.parameters | relayed | ({} if database.kind == "snowflake" else {"iotimeout": 5})

    def _prepare(self, seed: int) -> None:
        home, rng, source = self.home, self.rng, self.connect["source"]()
        source.create_schemas("dbo")
        self.changes, self.migrations = Changes(Pipeline(home, source, source), seed), Migrations(source, seed)
        self.changes.run(20)
        home.piste("prepare database=source", **source.parameters)
        masks = (
            "dmlinclude=dbo.% ddlinclude=dbo.% loadinclude=dbo.% poolingdelay=0.1 segmentbytes=100000 minfreebytes=0"
        )
        if source.kind == "postgres":
            # So that the backlog after each fault is read in rounds.
            masks += " roundbytes=4096"
        home.piste(f"prepare process=capture id=1 name=chaos {masks}", **self._through_hooks(CAPTURE, source))
        keyless = ["twins", "bank", *["nullable"] * (source.kind == "postgres")]
        self.keyless = [f"dbo.{table}" for table in keyless]
        for name, process in APPLIES.items():
            (target := self.connect[name]()).create_schemas("dbo")
            home.piste("prepare database=target", **target.parameters)
            tuning = {"bulkthreshold": rng.choice([1, 10]), "maxtxbytes": rng.choice([0, 4000]), "cleanuptrail": -1}
            if name == "staging":
                # Left unset, it chooses by bytes. Both Snowflake applies write several tables at a time.
                del tuning["bulkthreshold"]
            rules = []
            if name == "staging":
                rules = [
                    "applymode=staging",
                    *(f"map={id},rule=({table}:NULL)" for id, table in enumerate(self.keyless, 1)),
                ]
            elif name in MODES:
                rules = [f"writemode={''.join(f'{table}:changelog,' for table in self.keyless)}dbo.%:{name}"]
            home.piste(
                f"prepare process=apply id={process[1]} capturename=chaos",
                *rules,
                **self._through_hooks(process, target) | tuning,
            )
        home.piste("prepare process=merge id=1", **self.connect["staging"]().parameters)
        home.merge("register-source STAGING DBO")
        home.merge(
            "update-settings STAGING.DBO", {"controller_period_seconds": 3, "delta_size_merge": True, "delta_size": 50}
        )
        for process in self.hooks:
            self.start(process, "--once").wait()

    def orders(self, process: Process) -> Path:
        """The folder in which faults of a worker's disk are ordered."""
        (folder := self.home.folder / f"orders-{process[0]}-{process[1]}").mkdir(exist_ok=True)
        return folder

    def start(self, process: Process, *flags: str) -> Worker:
        home, folder = copy.copy(self.home), self.home.folder
        home.environment = home.environment | {
            "LD_PRELOAD": f"{folder}/disk.so",
            "CHAOS_ORDERS": str(self.orders(process)),
            "CHAOS_SYNCED": f"{folder}/synced",
        }
        self.workers[process] = home.start(*process, *flags)
        return self.workers[process]

    def kill(self, *processes: Process) -> None:
        for process in processes or list(self.workers):
            self.workers[process].kill()

    def revive(self) -> None:
        """Does what a supervisor does. No worker may have stopped for an operator."""
        if self._failure:
            raise self._failure[0]
        for process, worker in list(self.workers.items()):
            if (code := worker.process.poll()) in (0, -9, 75):
                self.start(process)
            elif code is not None:
                raise Violation(f"{process[0]} {process[1]} exited with {code}: {worker.log[-1500:]}")

    def wait(self, condition: Callable[[], object], what: str) -> None:
        def met() -> object:
            self.revive()
            return condition()

        wait_for(met, what, 240)

    def let_all_advance(self) -> None:
        """Waits until every apply has what the trail holds now."""

        def sequences() -> list[int]:
            return [status["sequence"] or 0 for status in self.home.json("status")["processes"][:-1]]

        newest = sequences()[0]
        self.wait(lambda: min(sequences()) > newest or time.sleep(0.2), "all workers to advance")  # type: ignore[func-returns-value]

    def _repeat(self, step: Callable[[], None], pause: float) -> threading.Thread:
        def work() -> None:
            try:
                while not self._done.wait(pause):
                    step()
            except BaseException as failure:
                self._failure.append(failure)

        (thread := threading.Thread(target=work, daemon=True)).start()
        return thread

    def reconnect_application(self) -> None:
        self.changes.source = self.migrations.source = self.connect["source"]()

    def _write(self) -> None:
        with self.application:
            self.changes.run(1)
            self.transactions += 1
            if self.transactions % 5 == 0:
                self.migrations.write()
            if self.transactions % 100 == 20:
                self.changes.run_large()
            if self.transactions % 60 == 0:
                self.migrations.migrate()
                # The SQL Server stand-in takes quadratic time to delete from a table without a key.
                self.changes.source.run(f"DELETE FROM dbo.twins WHERE COALESCE(n, 0) = {self.transactions // 60 % 3}")

    def _checker(self, name: str) -> Callable[[], None]:
        connections: list[Database] = []

        def check() -> None:
            try:
                connections[:] = connections or [self.connect[name]()]
                total = connections[0].value(total_query(name) if name in MODES else TOTAL)
            except Exception:
                # Faults hit the checker's connection too.
                return connections.clear()
            self.reads += 1
            if total != 0:
                raise Violation(f"{name} has shown a total of {total}, which the source never had")

        return check

    def begin(self) -> None:
        self._threads = [
            self._repeat(self._write, 0.1),
            *(self._repeat(self._checker(name), 0.2) for name in APPLIES if name != "staging"),
        ]
        self.revive()

    def finish(self) -> None:
        """Stops the workload, lets every worker finish, and compares every row."""
        self._done.set()
        for thread in self._threads:
            thread.join()
        self.revive()
        self.kill()
        for process in self.hooks:
            if (worker := self.start(process, "--once")).process.wait():
                raise Violation(f"{process[0]} {process[1]} cannot finish: {worker.log[-1500:]}")
        self.home.merge("merge STAGING DBO")
        if loading := [status for status in self.home.json("status")["processes"] if status["loads"]]:
            raise Violation(f"a load has not ended: {loading}")
        source, tables = self.connect["source"](), [*TABLES, *self.migrations.tables]
        for name in APPLIES:
            target = self.connect[name]()
            if name in MODES:
                wrong = [
                    table
                    for table in tables
                    if not has_current_rows(source, target, table, "changelog" if table in self.keyless else name)
                ]
                wrong += past_faults(target) if name == "history" else []
            elif name != "staging":
                wrong = [found for table in tables if (found := difference(source, target, table))]
            else:
                merged = [
                    (table, table + suffix)
                    for table in tables
                    if table not in self.keyless
                    for suffix in ("_view", "_merge")
                ]
                wrong = [own for table, own in merged if target.rows(own, *source.columns(table)) != source.rows(table)]
            if name != "staging":
                wrong += [f"{len(rows)} conflicts, as {rows[0]}" for rows in [target.rows("piste.exceptions")] if rows]
            if wrong:
                raise Violation(f"{name} differs from the source: {wrong}")
