import re
from typing import Any

import certifi
import pytds

from .database import Database, Row
from .home import Home
from .samples import numbers

AS_TEXT = ("time", "datetime", "smalldatetime", "datetime2", "datetimeoffset")


def quote(table: str) -> str:
    return ".".join(f"[{part.replace(']', ']]')}]" for part in table.split(".", 1))


class Mssql(Database):
    LONG_TEXT = "nvarchar(max)"

    def __init__(self, **parameters: Any) -> None:
        self.parameters = {"dbtype": "mssql", **parameters}
        verified = parameters.get("tls", "verify") == "verify"
        self.connection = pytds.connect(
            parameters["server"],
            parameters["dbname"],
            parameters["user"],
            parameters["password"],
            port=int(parameters.get("port", 1433)),
            autocommit=True,
            cafile=str(parameters.get("tlsca", certifi.where())) if verified else None,
            validate_host=False,
            disable_connect_retry=True,
        )

    def another(self, **changes: Any) -> "Mssql":
        """A second connection."""
        return Mssql(**self.parameters | changes)

    def close(self) -> None:
        self.connection.close()

    def run(self, sql: str, *values: Any) -> list[Row]:
        cursor = self.connection.cursor()
        cursor.execute(sql, values or None)
        while True:
            rows = cursor.fetchall() if cursor.description else []
            if not cursor.nextset():
                return [tuple(row) for row in rows]

    def is_standin(self) -> bool:
        return bool(self.value("SELECT @@VERSION").startswith("Stand-in"))

    def add_limited_login(self, home: Home, role: str, has_dba: bool = False) -> dict[str, Any]:
        """Runs what `prepare script=1` prints for a new login, and returns the parameters with that login.

        With `has_dba`, the stand-in enables and disables CDC on tables as the login asks, like a DBA
        who runs the statements that piste prints.
        """
        user = f"{role}_{self.parameters['dbname']}".lower()
        limited: dict[str, Any] = self.parameters | {"user": user}
        password = self.parameters["password"]
        self.run(f"IF SUSER_ID('{user}') IS NULL CREATE LOGIN [{user}] WITH PASSWORD = '{password}'")
        script = home.piste(f"prepare database={role} script=1", **limited)
        self.run(script)
        for grant in re.findall(r"For each target schema: (.*)", script):
            for (schema,) in self.run(
                "SELECT name FROM sys.schemas WHERE schema_id = 1 OR schema_id BETWEEN 5 AND 16383"
            ):
                self.run(grant.replace("<schema>", quote(schema)))
        if has_dba and role == "source":
            self.run(f"EXEC sp_standin_assign_dba '{user}'")
        return limited

    def create_schemas(self, *names: str) -> None:
        for name in names:
            if not self.run("SELECT 1 FROM sys.schemas WHERE name = %s", name):
                self.run(f"CREATE SCHEMA {quote(name)}")

    def numbers(self, count: int, first: int = 1) -> str:
        return numbers(count, first)

    def tables(self) -> list[str]:
        sql = "SELECT SCHEMA_NAME(schema_id) + '.' + name FROM sys.tables WHERE is_ms_shipped = 0 AND SCHEMA_NAME(schema_id) <> 'piste'"
        return sorted(name for (name,) in self.run(sql))

    def columns(self, table: str) -> dict[str, str]:
        sql = """SELECT name, TYPE_NAME(CASE WHEN user_type_id > 255 THEN system_type_id ELSE user_type_id END) FROM sys.columns
            WHERE object_id = OBJECT_ID(%s) AND is_computed = 0 AND is_column_set = 0 ORDER BY column_id"""
        return dict(self.run(sql, quote(table)))

    def select(self, table: str, columns: dict[str, str]) -> list[Row]:
        def item(name: str, kind: str) -> str:
            name = f"[{name.replace(']', ']]')}]"
            if kind in ("geography", "geometry"):
                return f"CONCAT('SRID=', {name}.STSrid, ';') + {name}.AsTextZM()"
            return (
                f"CONVERT(varchar(40), {name}, 121)"
                if kind in AS_TEXT
                else f"{name}.ToString()"
                if kind == "hierarchyid"
                else name
            )

        return self.run(f"SELECT {', '.join(item(*column) for column in columns.items())} FROM {quote(table)}")
