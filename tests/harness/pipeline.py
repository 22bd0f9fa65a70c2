from dataclasses import dataclass
from typing import Any

from .database import Database, Row, difference
from .home import Home, Worker
from .mssql import Mssql
from .snowflake import Snowflake
from .system import wait_for


@dataclass
class Pipeline:
    """Capture 1 and apply 1."""

    home: Home
    source: Database
    target: Database

    def prepare(self, capture: dict[str, Any] | None = None, **apply: Any) -> None:
        home = self.home
        source, target = self.prepare_database("source", self.source), self.prepare_database("target", self.target)
        masks: dict[str, Any] = {"dmlinclude": "dbo.%", "loadinclude": "%.%", "poolingdelay": 0.1}
        home.piste("prepare process=capture id=1 name=test", **source | masks | (capture or {}))
        home.piste("prepare process=apply id=1 capturename=test", **target | apply)

    def prepare_database(self, role: str, database: Database) -> dict[str, Any]:
        """Returns the parameters to connect with. On a stand-in they give only the printed grants."""
        if isinstance(database, Mssql) and database.is_standin():
            return database.add_limited_login(self.home, role, has_dba=True)
        if isinstance(database, Snowflake) and database.is_standin():
            return database.add_limited_role(self.home)
        self.home.piste(f"prepare database={role}", **database.parameters)
        return database.parameters

    def create(self, table: str, columns: str, keyless: bool = False) -> None:
        """In `columns`, LONG stands for the source's type of large text."""
        self.source.run(f"CREATE TABLE {table} ({columns.replace('LONG', self.source.LONG_TEXT)})")
        if keyless and self.source.kind == "postgres":
            self.source.run(f"ALTER TABLE {table} REPLICA IDENTITY FULL")

    def add_apply(self, id: int, target: Database, *rules: str, **parameters: Any) -> None:
        if isinstance(target, Snowflake):
            login = self.prepare_database("target", target)
        else:
            self.home.piste("prepare database=target", **(login := target.parameters))
        self.home.piste(f"prepare process=apply id={id} capturename=test", *rules, **login | parameters)

    def alter(self, process: str, *rules: str, **parameters: Any) -> str:
        """Returns its warnings."""
        self.home.piste(f"alter process={process} id=1", *rules, **parameters)
        return self.home.last_stderr

    def exceptions(self, *columns: str) -> list[Row]:
        return self.target.rows("piste.exceptions", *columns)

    def sync(self) -> str:
        """Runs each worker once, and returns their logs."""
        return self.home.once("capture") + self.home.once("apply")

    def capture_start_of_reload(self, command: str) -> None:
        """Runs the reload command, and stops the capture once the trail has the load's first rows."""
        self.alter("capture", loadrate=10, loadparallel=1)
        rows_before = len(self.home.dump("load_row"))
        self.home.piste(command)
        capture = self.home.start("capture")
        wait_for(lambda: len(self.home.dump("load_row")) > rows_before, "the first rows of the reload")
        capture.stop()
        self.alter("capture", loadrate="")

    def start(self) -> tuple[Worker, Worker]:
        workers = self.home.start("capture"), self.home.start("apply")
        self.wait_until_running()
        return workers

    def wait_until_running(self) -> None:
        def running() -> bool:
            capture, *applies = processes = self.home.json("status")["processes"]
            loaded = all(process["state"] == "running" for process in processes)
            return loaded and all(apply["sequence"] == capture["sequence"] for apply in applies)

        wait_for(running, "all processes to run")

    def differences(self, *tables: str) -> list[str]:
        return [found for table in tables or ["dbo.t"] if (found := difference(self.source, self.target, table))]

    def assert_equal(self, *tables: str) -> None:
        if differences := self.differences(*tables):
            raise AssertionError("\n".join(differences))

    def wait_until_equal(self, *tables: str) -> None:
        try:
            wait_for(lambda: not self.differences(*tables), "equal rows")
        except TimeoutError:
            self.assert_equal(*tables)
