"""Merge process 1, with the source DWH.DBO and a table T that a test fills as any loader would."""

import json
import re
from dataclasses import dataclass
from typing import Any

from standins.snowflake.account import Task
from standins.snowflake.edge import Edge

from .database import Database, Row
from .home import Home

DEFINITION = [
    {"fieldname": "id", "type": "int", "key": True, "comment": "it's the key; --"},
    {"fieldname": "v", "type": "varchar(10)"},
]

# Those of dbo.t (id int PRIMARY KEY, n int, v text) under a staging apply.
APPLY_COLUMNS = {
    "ID": "NUMBER(10,0)",
    "N": "NUMBER(10,0)",
    "V": "VARCHAR(20)",
    "PISTE_OPERATION": "VARCHAR(1)",
    "PISTE_ORDER": "NUMBER(19,0)",
    "PISTE_COMMITTED": "TIMESTAMP_NTZ(6)",
    "ID$OLD": "NUMBER(10,0)",
    "V$UNCHANGED": "BOOLEAN",
}
UNCHANGED = "<unchanged>"


def literal(cell: Any) -> str:
    return "NULL" if cell is None else repr(cell)


def tasks(edge: Edge) -> dict[str, Task]:
    """The stand-in's tasks, by their bare names."""
    return {name[2]: task for name, task in edge.account.tasks.items()}


@dataclass
class Merging:
    home: Home
    snowflake: Database

    def __post_init__(self) -> None:
        self.database = self.snowflake.parameters["dbname"]
        self.home.piste("prepare process=merge id=1", **self.snowflake.parameters)
        self.call("register-source")
        self.order = 1_700_000_000_000_000_000

    def call(self, verb: str, *more: Any, **options: Any) -> str:
        return self.home.merge(f"{verb} {self.database} dbo", *more, **options)

    def set(self, scope: str = "", **settings: Any) -> None:
        self.home.merge("update-settings", scope or f"{self.database}.dbo", settings)

    def create(self, table: str = "t", definition: Any = DEFINITION, **settings: Any) -> None:
        self.set(**settings)
        self.call("create-table", table, definition)

    def stage(self, *rows: Row, table: str = "t") -> None:
        """Each row is its values, the second of its timestamp in 2020, and its flag."""
        values = (
            f"({', '.join(map(literal, cells))}, '2020-01-01 00:{second // 60:02}:{second % 60:02}', {literal(flag)})"
            for *cells, second, flag in rows
        )
        width = len(rows[0])
        columns = (f"COLUMN{n}{'::TIMESTAMP_NTZ(9)' * (n == width - 1)}" for n in range(1, width + 1))
        self.snowflake.run(f"INSERT INTO dbo.{table} SELECT {', '.join(columns)} FROM VALUES {', '.join(values)}")

    def create_as_apply(self, table: str = "a", token: str = "1") -> None:
        """A staging table in an apply's layout, for tests that choose each of its rows."""
        columns = (
            f"\"{name}\" {kind} COMMENT '{json.dumps({'piste_column': f'{token}{place}'})}'"
            for place, (name, kind) in enumerate(APPLY_COLUMNS.items())
        )
        self.snowflake.run(f"CREATE TABLE dbo.{table} ({', '.join(columns)}, PISTE_SHAPE_1 BOOLEAN)")

    def append(self, *changes: Row, table: str = "a") -> None:
        """Each change is its operation, old id, id, n and v."""
        values = []
        for operation, old, id, n, v in changes:
            self.order += 1
            cells = (id, n, None if v == UNCHANGED else v, operation, self.order, "2020-01-01", old, v == UNCHANGED)
            values.append(f"({', '.join(map(literal, cells))}, NULL)")
        self.snowflake.run(f"INSERT INTO dbo.{table} VALUES {', '.join(values)}")

    def backups(self, table: str = "t") -> list[str]:
        return [name for name in self.names("TABLES") if re.fullmatch(rf"{table.upper()}_BAK_\d{{14}}", name)]

    def rows(self, name: str, *columns: str) -> list[Row]:
        return self.snowflake.rows(name if "." in name else f"dbo.{name}", *columns or ("id", "v"))

    def names(self, kind: str, schema: str = "dbo") -> list[str]:
        return [row[1] for row in self.snowflake.run(f"SHOW {kind} IN SCHEMA {schema}")]

    def stats(self) -> list[dict[str, Any]]:
        merges: list[dict[str, Any]] = json.loads(self.call("stats", "--json"))["merges"]
        return merges

    def look(self, code: int = 0) -> dict[str, Any]:
        """One round of the controller, and the status that it leaves."""
        self.home.once("merge", code=code)
        return self.home.status("merge")
