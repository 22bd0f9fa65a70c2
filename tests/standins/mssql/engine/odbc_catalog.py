"""The catalog procedures behind ODBC's and JDBC's metadata calls. Their Python parameters are their T-SQL ones."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from .catalog import Column, Table
from .expressions import like
from .store import Row
from .system_views import declared

if TYPE_CHECKING:
    from .session import Session

# ODBC's number for each type.
SQL_TYPES = {
    **{"bit": -7, "tinyint": -6, "smallint": 5, "int": 4, "bigint": -5, "real": 7, "float": 6},
    **{"numeric": 2, "decimal": 3, "money": 3, "smallmoney": 3, "uniqueidentifier": -11, "xml": -152},
    **{"char": 1, "varchar": 12, "text": -1, "nchar": -8, "nvarchar": -9, "ntext": -10},
    **{"binary": -2, "varbinary": -3, "image": -4, "timestamp": -2, "sql_variant": -150},
    **{"date": 91, "time": -154, "datetime": 93, "smalldatetime": 93, "datetime2": 93, "datetimeoffset": -155},
}
CLR_TYPE = -151
OF_TABLE = "TABLE_QUALIFIER TABLE_OWNER TABLE_NAME"
COLUMN_DETAILS = (
    "COLUMN_NAME DATA_TYPE:smallint TYPE_NAME PRECISION:int LENGTH:int SCALE:smallint RADIX:smallint NULLABLE:smallint "
    "REMARKS COLUMN_DEF:text SQL_DATA_TYPE:smallint SQL_DATETIME_SUB:smallint CHAR_OCTET_LENGTH:int ORDINAL_POSITION:int "
    "IS_NULLABLE SS_IS_SPARSE:smallint SS_IS_COLUMN_SET:smallint SS_IS_COMPUTED:smallint SS_IS_IDENTITY:smallint "
    "SS_UDT_CATALOG_NAME SS_UDT_SCHEMA_NAME SS_UDT_ASSEMBLY_TYPE_NAME SS_XML_SCHEMACOLLECTION_CATALOG_NAME "
    "SS_XML_SCHEMACOLLECTION_SCHEMA_NAME SS_XML_SCHEMACOLLECTION_NAME SS_DATA_TYPE:tinyint"
)
INDEX_DETAILS = (
    "NON_UNIQUE:smallint INDEX_QUALIFIER INDEX_NAME TYPE:smallint SEQ_IN_INDEX:smallint COLUMN_NAME COLLATION "
    "CARDINALITY:int PAGES:int FILTER_CONDITION"
)


class OdbcCatalog:
    def __init__(self, session: Session) -> None:
        self.session, self.server, self.database = session, session.server, session.database

    def answer(self, columns: str, rows: Iterable[Row]) -> None:
        self.session.output.append(("rows", declared(columns), list(rows)))

    def _matching(self, name: str | None, owner: str | None) -> list[Table]:
        def matches(pattern: str | None, text: str) -> bool:
            return bool(like(pattern or "%", "\\", True).fullmatch(text))

        tables = [t for t in self.database.tables.values() if matches(name, t.name) and matches(owner, t.schema)]
        return sorted(filter(self.session.may_see, tables), key=lambda table: table.label)

    def _place(self, table: Table) -> tuple[str, str, str]:
        return self.database.name, table.schema, table.name

    def sp_tables(self, table_name: str | None, table_owner: str | None, *_: Any) -> None:
        tables = self._matching(table_name, table_owner)
        self.answer(f"{OF_TABLE} TABLE_TYPE REMARKS", [(*self._place(table), "TABLE", None) for table in tables])

    def sp_columns_100(self, table_name: str | None, table_owner: str | None, *_: Any) -> None:
        tables = self._matching(table_name, table_owner)
        rows = [
            (*self._place(t), *_details(column, place)) for t in tables for place, column in enumerate(t.columns, 1)
        ]
        self.answer(f"{OF_TABLE} {COLUMN_DETAILS}", rows)

    def sp_pkeys(self, table_name: str, table_owner: str | None, *_: Any) -> None:
        rows = [
            (*self._place(table), column.name, place, key.name)
            for table in self._matching(table_name, table_owner)
            if (key := table.primary_key)
            for place, column in enumerate(table.pick(key.columns), 1)
        ]
        self.answer(f"{OF_TABLE} COLUMN_NAME KEY_SEQ:smallint PK_NAME", rows)

    def sp_statistics_100(self, table_name: str, table_owner: str | None, *_: Any) -> None:
        rows = [
            (*self._place(table), int(not index.unique), table.name, index.name, 3, place, column.name, "A", 0, 0, None)
            for table in self._matching(table_name, table_owner)
            for index in table.indexes
            for place, column in enumerate(table.pick(index.columns), 1)
        ]
        self.answer(f"{OF_TABLE} {INDEX_DETAILS}", rows)

    def sp_datatype_info_100(self, **_: Any) -> None:
        self.answer("TYPE_NAME DATA_TYPE:smallint", SQL_TYPES.items())


def _details(column: Column, place: int) -> Row:
    """A column's values for COLUMN_DETAILS."""
    kind, number = column.type, SQL_TYPES.get(column.type.name, CLR_TYPE)
    size, length = kind.precision or max(kind.length, 0), max(kind.max_length, 0)
    default = column.default and f"({column.default.text})"
    flags = 0, int(column.column_set), int(bool(column.computed)), int(bool(column.identity))
    return (
        *(column.name, number, kind.name + " identity" * bool(column.identity), size, length, kind.scale, 10),
        *(int(column.nullable), None, default, number, None, length, place, "YES" if column.nullable else "NO"),
        *(*flags, None, None, None, None, None, None, 0),
    )
