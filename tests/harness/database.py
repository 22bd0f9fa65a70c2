"""What tests ask of any database, and the comparison of two."""

import json
import re
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from typing import Any
from urllib.parse import quote, urlencode

Row = tuple[Any, ...]


class Database(ABC):
    # How piste connects to it.
    parameters: dict[str, Any]
    # The type for text of any length.
    LONG_TEXT: str

    @property
    def kind(self) -> str:
        return str(self.parameters["dbtype"])

    @abstractmethod
    def create_schemas(self, *names: str) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def tables(self) -> list[str]:
        """Those of the application, as `schema.table`."""

    @abstractmethod
    def run(self, sql: str) -> list[Row]:
        """The rows of the last statement, if it has any."""

    @abstractmethod
    def columns(self, table: str) -> dict[str, str]:
        """Each stored column's type, for a table that is named as in the source: `schema.table`."""

    @abstractmethod
    def select(self, table: str, columns: dict[str, str]) -> list[Row]:
        """Times come as text with all their digits."""

    def rows(self, table: str, *names: str) -> list[Row]:
        """Every row, in forms that are equal across databases, sorted. With `names`, only those columns."""
        columns = self.columns(table)
        own = {name.upper(): name for name in columns}
        columns = {own[name.upper()]: columns[own[name.upper()]] for name in names} or columns
        kinds = [kind.lower() for kind in columns.values()]
        rows = [tuple(map(_comparable, row, kinds)) for row in self.select(table, columns)]
        return sorted(rows, key=lambda row: [(cell is not None, 0 if cell is None else cell) for cell in row])

    def url(self, **changes: Any) -> str:
        """Its parameters as a URL. A change to None leaves one out."""
        rest = {name: value for name, value in (self.parameters | changes).items() if value is not None}
        scheme = rest.pop("dbtype").replace("mssql", "sqlserver")
        login = ":".join(quote(rest.pop(name), safe="") for name in ("user", "password") if name in rest)
        host = rest.pop("account") if scheme == "snowflake" else f"{rest.pop('server')}:{rest.pop('port')}"
        return f"{scheme}://{login}@{host}/{quote(rest.pop('dbname'))}?{urlencode(rest, quote_via=quote)}"

    def value(self, sql: str) -> Any:
        return self.run(sql)[0][0]


def _comparable(cell: Any, kind: str) -> Any:
    if cell is None:
        return None
    if "time" in kind and isinstance(cell, str):
        return re.sub(r"(:\d\d)(?:(\.\d*[1-9])0*|\.0+)? ?([-+]\d\d:\d\d)?$", r"\1\2\3", cell)
    if kind in ("json", "jsonb", "variant", "vector"):
        return json.dumps(json.loads(cell), sort_keys=True)
    return (
        str(cell) if isinstance(cell, uuid.UUID) else bytes(cell) if isinstance(cell, bytearray | memoryview) else cell
    )


def difference(source: Database, target: Database, table: str) -> str | None:
    names = [[name.upper() for name in database.columns(table)] for database in (source, target)]
    if sorted(names[0]) != sorted(names[1]):
        return f"{table}: the source has columns {names[0]}, the target {names[1]}"
    expected, found = Counter(source.rows(table)), Counter(target.rows(table, *names[0]))
    if expected == found:
        return None
    lacking, extra = (str(list(rows.elements())[:5])[:2000] for rows in (expected - found, found - expected))
    return f"{table}: {expected.total()} rows in the source, {found.total()} in the target; it lacks {lacking}; extra {extra}"
