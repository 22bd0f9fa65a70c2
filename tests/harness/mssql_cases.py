"""Steps that the tests of SQL Server as a source share."""

import re
import threading
from collections.abc import Callable
from typing import Any

from standins.mssql.standin import SqlServer

from .database import Database
from .mssql import Mssql
from .pipeline import Pipeline
from .system import wait_for


def loaded(pipe: Pipeline, sql: str = "", **capture: Any) -> None:
    """dbo.t (id, v) and dbo.other (id), with a row each, and what `sql` makes. All are loaded, and their DDL followed."""
    pipe.source.run(
        "CREATE TABLE dbo.t (id int PRIMARY KEY, v nvarchar(50)); INSERT dbo.t VALUES (1, 'a'); "
        f"CREATE TABLE dbo.other (id int PRIMARY KEY); INSERT dbo.other VALUES (1); {sql}"
    )
    pipe.prepare({"ddlinclude": "dbo.%", **capture}, cleanuptrail=-1)
    pipe.sync()


def prepare_without_dba(pipe: Pipeline, **capture: Any) -> None:
    """Capture 1 and apply 1, with the printed grants and no other rights. It works on a real server too."""
    home, source, target = pipe.home, pipe.source, pipe.target
    if not isinstance(source, Mssql):
        raise AssertionError("the source is not SQL Server")
    masks: dict[str, Any] = {"dmlinclude": "dbo.%", "ddlinclude": "dbo.%", "loadinclude": "%.%", "poolingdelay": 0.1}
    settings = source.add_limited_login(home, "source") | masks | capture
    source.run(home.piste("prepare process=capture id=1 name=test script=1", **settings))
    home.piste("prepare process=apply id=1 capturename=test", **pipe.prepare_database("target", target))


def grant_job_settings(pipe: Pipeline) -> None:
    """Gives a prepared pipeline's capture the optional grant that the script names, and runs it once."""
    user: dict[str, Any] = {"user": f"source_{pipe.source.parameters['dbname']}".lower()}
    script = pipe.home.piste("prepare database=source script=1", **pipe.source.parameters | user)
    pipe.source.run(f"{script.partition('interval and retention: ')[2]} USE {pipe.source.parameters['dbname']}")
    pipe.home.once("capture")


def run_for_dba(source: Database, message: str) -> None:
    """Runs the statements that a message asks a DBA for."""
    if not (statements := re.findall(r"Have a DBA run: ((?:(?:EXEC|GRANT) [^;]*; ?)+)", message)):
        raise AssertionError(f"nothing for a DBA in: {message}")
    for sql in dict.fromkeys(statements):
        source.run(sql)


def other_table_flows(pipe: Pipeline) -> None:
    pipe.source.run("INSERT dbo.other SELECT MAX(id) + 1 FROM dbo.other")
    pipe.wait_until_equal("dbo.other")


def problem(pipe: Pipeline, text: str) -> str:
    """Waits until the capture's status has a problem or a message with this text, and returns it."""

    def find() -> str:
        status = pipe.home.status("capture")
        return next((line for line in [*status["problems"], status["message"] or ""] if text in line), "")

    return wait_for(find, f"a problem with '{text}'")


def load_count(pipe: Pipeline, table: str = "dbo.t") -> int:
    return sum(line["table"] == table for line in pipe.home.dump("load_begin"))


def instances(source: Database, table: str = "dbo.t") -> list[str]:
    sql = f"SELECT capture_instance FROM cdc.change_tables WHERE source_object_id = OBJECT_ID('{table}')"
    return [name for (name,) in source.run(sql)]


def wait_for_job(source: Database, instance: str, rows: int) -> None:
    wait_for(lambda: source.value(f"SELECT COUNT(*) FROM cdc.{instance}_CT") >= rows, "the capture job")


class Pause:
    """Holds up the first of piste's statements that matches, until `end`."""

    def __init__(self, tds: SqlServer, matches: Callable[[str], bool]) -> None:
        self.matches, self.begun, self.ended = matches, threading.Event(), threading.Event()
        tds.before = self._before

    def _before(self, sql: str) -> None:
        if not self.begun.is_set() and self.matches(sql):
            self.begun.set()
            self.ended.wait(200)

    def wait(self) -> None:
        wait_for(self.begun.is_set, "the statement")

    def end(self) -> None:
        self.ended.set()
