from typing import Any

import psycopg
from psycopg.types.string import TextLoader

from .database import Database, Row


def quote(table: str) -> str:
    return ".".join('"' + part.replace('"', '""') + '"' for part in table.split(".", 1))


class Postgres(Database):
    LONG_TEXT = "text"

    def __init__(self, **parameters: Any) -> None:
        self.parameters = {"dbtype": "postgres", **parameters}
        login = {name: parameters[name] for name in ("port", "dbname", "user", "password")}
        # Only piste's use of TLS is under test. "allow" takes it up only where the server insists.
        login |= {"sslmode": "allow", "gssencmode": "disable"}
        self.connection = psycopg.connect(
            host=parameters["server"], options="-c TimeZone=UTC", autocommit=True, **login
        )
        for kind in ("json", "jsonb"):
            self.connection.adapters.register_loader(kind, TextLoader)

    def another(self, **changes: Any) -> "Postgres":
        """A second connection."""
        return Postgres(**self.parameters | changes)

    def close(self) -> None:
        self.connection.close()

    def run(self, sql: str) -> list[Row]:
        cursor = self.connection.execute(sql.encode(), prepare=False)
        while cursor.nextset():
            pass
        return cursor.fetchall() if cursor.description else []

    def create_schemas(self, *names: str) -> None:
        for name in names:
            self.run(f"CREATE SCHEMA IF NOT EXISTS {quote(name)}")

    def tables(self) -> list[str]:
        sql = """SELECT nspname || '.' || relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
            WHERE relkind IN ('r', 'p') AND NOT relispartition AND nspname !~ '^(pg_|piste$|information_schema$)'"""
        return sorted(name for (name,) in self.run(sql))

    def columns(self, table: str) -> dict[str, str]:
        sql = """SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute
            WHERE attrelid = to_regclass(%s) AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attnum"""
        return dict(self.connection.execute(sql, [quote(table)], prepare=False).fetchall())

    def select(self, table: str, columns: dict[str, str]) -> list[Row]:
        def item(name: str, kind: str) -> str:
            name = '"' + name.replace('"', '""') + '"'
            return (
                f"{name}::text || ':00'"
                if kind.endswith("with time zone")
                else f"{name}::text"
                if kind.startswith("time")
                else f"{name}::float8"
                if kind == "real"
                else name
            )

        return self.run(f"SELECT {', '.join(item(*column) for column in columns.items())} FROM {quote(table)}")

    def numbers(self, count: int, first: int = 1) -> str:
        return f"generate_series({first}, {first + count - 1}) AS numbers (n)"
