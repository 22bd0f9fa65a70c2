"""Runs `piste selftest`, and checks that it leaves nothing."""

import json
from typing import Any

import pytest

from harness.database import Database
from harness.home import Home

SLOTS = "SELECT slot_name FROM pg_replication_slots WHERE database = current_database()"


def sources(*kinds: str) -> pytest.MarkDecorator:
    return pytest.mark.parametrize("source", kinds, indirect=True)


def targets(*kinds: str) -> pytest.MarkDecorator:
    return pytest.mark.parametrize("target", kinds, indirect=True)


def contents(database: Database, role: str) -> list[Any]:
    """All that the self-test could leave in a prepared database."""
    if database.kind == "snowflake":
        queries = ["SHOW SCHEMAS", "SHOW TABLES IN SCHEMA PISTE"]
        names = [sorted(row[1] for row in database.run(query)) for query in queries]
        return names + [database.run(query) for query in ("LIST @PISTE.FILES", "SELECT * FROM PISTE.EXCEPTIONS")]
    if database.kind == "mssql":
        queries = ["SELECT name FROM sys.schemas", "SELECT name FROM sys.tables"]
        own_tables = ["piste.instances", "piste.marks"]
    else:
        queries = [
            "SELECT nspname FROM pg_namespace WHERE nspname !~ '^pg_'",
            "SELECT tablename FROM pg_tables WHERE schemaname !~ '^pg_'",
            SLOTS,
            "SELECT pubname FROM pg_publication",
        ]
        own_tables = [
            f"piste.{name}" for (name,) in database.run("SELECT tablename FROM pg_tables WHERE schemaname = 'piste'")
        ]
    own_tables = own_tables if role == "source" else ["piste.checkpoints", "piste.exceptions"]
    return [sorted(database.run(query)) for query in queries + [f"SELECT * FROM {name}" for name in own_tables]]


class Prepared:
    """A database that is prepared for its role."""

    def __init__(self, home: Home, database: Database, role: str) -> None:
        self.home, self.database, self.role = home, database, role
        home.piste(f"prepare database={role}", **database.parameters)
        self.before = contents(database, role)

    def selftest(self, *flags: str, code: int = 0, **changes: Any) -> str:
        """Returns what it printed on stdout."""
        self.home.piste(f"selftest database={self.role}", *flags, code=code, **self.database.parameters | changes)
        assert self.database.parameters["password"] not in self.home.last_stdout + self.home.last_stderr
        self.assert_nothing_is_left()
        return self.home.last_stdout

    def checks(self, code: int, **changes: Any) -> dict[str, tuple[str, str]]:
        """Each check's result and detail, by its name."""
        report = json.loads(self.selftest("--json", code=code, **changes))
        assert report["passed"] == (code == 0)
        assert (report["database"], report["dbtype"]) == (self.role, self.database.kind)
        assert report["server_version"]
        return {check["name"]: (check["result"], check["detail"]) for check in report["checks"]}

    def failures(self, **changes: Any) -> dict[str, str]:
        return {name: detail for name, (result, detail) in self.checks(code=1, **changes).items() if result == "fail"}

    def assert_nothing_is_left(self) -> None:
        assert contents(self.database, self.role) == self.before
        assert list((self.home.folder / "tmp").iterdir()) == []
        assert not self.home.path("").exists()
