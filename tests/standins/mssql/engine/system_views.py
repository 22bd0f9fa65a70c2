"""The catalog views, with the real server's column types. Each is copied into SQLite when it is read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from .. import types
from ..types import sql_type
from .catalog import Column, Table
from .cdc import Instance
from .metadata import type_names, user_type_id
from .store import Row

if TYPE_CHECKING:
    from .session import Session

Rows = Callable[["Session"], Iterable[Row]]
VIEWS: dict[str, tuple[list[tuple[str, types.SqlType]], Rows]] = {}
# Those of `cdc_views`, which checks the rights for them.
CDC_VIEWS: set[str] = set()
ALWAYS_FRESH = (
    "sys.partitions",
    "sys.dm_cdc_log_scan_sessions",
    "sys.dm_cdc_errors",
    "sys.database_recovery_status",
    "sys.identity_columns",
    "sys.allocation_units",
    "sys.dm_exec_sessions",
    "sys.dm_exec_requests",
    "sys.sequences",
)


def declared(columns: str) -> list[tuple[str, types.SqlType]]:
    """Columns are written `name:type`. Without a type, one that starts `is_` or `has_` is a bit."""

    def declare(column: str) -> tuple[str, types.SqlType]:
        name, _, kind = column.partition(":")
        kind = kind or ("bit" if name.startswith(("is_", "has_")) else "int" if name.endswith("_id") else "sysname")
        return name, {"lsn": types.LSN, "decimal_lsn": sql_type("numeric", 25), "text": types.TEXT}.get(
            kind
        ) or sql_type(kind)

    return list(map(declare, columns.split()))


def view(name: str, columns: str) -> Callable[[Rows], Rows]:
    def register(rows: Rows) -> Rows:
        VIEWS[name] = (declared(columns), rows)
        return rows

    return register


def find(session: Session, parts: list[str]) -> Table | None:
    name = "dbo.sysdatabases" if parts[-1].lower() == "sysdatabases" else ".".join(parts[-2:]).lower()
    return copy_of(session, name) if name in VIEWS and name not in CDC_VIEWS else None


def copy_of(session: Session, name: str) -> Table:
    server, (columns, rows) = session.server, VIEWS[name]
    key = (session.database.id, session.login, name)
    version, table = server.view_copies.get(key) or (None, server.new_table(session.database, "sys", name, columns))
    if version != server.catalog_version or name in ALWAYS_FRESH:
        server.store.sqlite.execute(f"DELETE FROM t{table.id}")
        server.store.append(table, list(rows(session)))
        server.view_copies[key] = (server.catalog_version, table)
    return table


def _tables(session: Session) -> list[Table]:
    """A login sees only the tables on which it has some right."""
    return [table for table in session.database.tables.values() if session.may_see(table)]


def _columns(session: Session) -> Iterator[tuple[Table, Column]]:
    return ((table, column) for table in _tables(session) for column in table.columns)


def instances(session: Session) -> list[Instance]:
    return list(session.database.cdc.instances.values()) if session.database.cdc else []


@view(
    "sys.databases",
    "name database_id is_cdc_enabled snapshot_isolation_state:tinyint collation_name delayed_durability:int "
    "is_accelerated_database_recovery_on",
)
def _databases(session: Session) -> Iterable[Row]:
    for d in session.server.databases.values():
        yield (
            d.name,
            d.id,
            bool(d.cdc),
            d.allows_snapshots,
            d.collation,
            2 * d.has_delayed_durability,
            d.has_accelerated_recovery,
        )


@view("dbo.sysdatabases", "name dbid:smallint")
def _old_databases(session: Session) -> Iterable[Row]:
    return [row[:2] for row in _databases(session)]


@view(
    "sys.database_recovery_status",
    "database_id recovery_fork_guid:uniqueidentifier first_recovery_fork_guid:uniqueidentifier fork_point_lsn:decimal_lsn",
)
def _recovery(session: Session) -> Iterable[Row]:
    for database in session.server.databases.values() if session.server.shows_forks else []:
        first_fork, point = database.fork_origin or (database.fork, None)
        # A position's three parts, in decimal.
        number = point and types.store_decimal(
            Decimal(f"{point >> 48}{point >> 16 & 0xFFFFFFFF:010}{point & 0xFFFF:05}")
        )
        yield database.id, types.store_guid(database.fork), types.store_guid(first_fork), number


@view("sys.configurations", "name value_in_use:int")
def _configurations(session: Session) -> Iterable[Row]:
    return session.server.options.items()


@view("sys.schemas", "schema_id name")
def _schemas(session: Session) -> Iterable[Row]:
    return session.database.schemas.values()


@view("sys.types", "user_type_id name")
def _types(session: Session) -> Iterable[Row]:
    return type_names(session).items()


TABLE_COLUMNS = (
    "name object_id schema_id type is_ms_shipped modify_date:datetime is_tracked_by_cdc temporal_type:tinyint "
    "is_memory_optimized is_external is_node ledger_type:tinyint"
)
TABLE_PROPERTIES = ("temporal_type", "is_memory_optimized", "is_external", "is_node", "ledger_type")


@view("sys.objects", TABLE_COLUMNS)
@view("sys.tables", TABLE_COLUMNS)
def _table_rows(session: Session) -> Iterable[Row]:
    tracked, schemas = {instance.source.id for instance in instances(session)}, session.database.schemas
    return [
        (
            t.name,
            t.id,
            schemas[t.schema.lower()][0],
            "U",
            t.shipped,
            t.modified,
            t.id in tracked,
            *(t.properties.get(name, 0) for name in TABLE_PROPERTIES),
        )
        for t in _tables(session)
    ]


@view(
    "sys.columns",
    "object_id name column_id system_type_id:tinyint user_type_id max_length:smallint precision:tinyint scale:tinyint "
    "collation_name is_nullable is_identity is_computed is_column_set is_masked generated_always_type:tinyint "
    "encryption_type:int",
)
def _column_rows(session: Session) -> Iterable[Row]:
    for table, c in _columns(session):
        sizes = types.TYPES[c.type.name][1], user_type_id(c.type), c.type.max_length, c.type.precision, c.type.scale
        yield (
            table.id,
            c.name,
            c.id,
            *sizes,
            c.type.collation,
            c.nullable,
            bool(c.identity),
            bool(c.computed),
            c.column_set,
            c.masked,
            0,
            None,
        )


def _definition(session: Session, table: Table, text: str) -> str | None:
    may_see = any(session.may(table.database, right, table.schema, table.id) for right in ("VIEW DEFINITION", "ALTER"))
    return f"({text})" if may_see else None


@view("sys.computed_columns", "object_id name column_id definition:text is_persisted")
def _computed_columns(session: Session) -> Iterable[Row]:
    for table, c in _columns(session):
        if c.computed:
            yield table.id, c.name, c.id, _definition(session, table, c.computed.source), c.computed.is_persisted


@view("sys.security_policies", "object_id is_enabled")
def _policies(session: Session) -> Iterable[Row]:
    return [(-table.id, True) for table in _tables(session) if table.filtered]


@view("sys.security_predicates", "object_id target_object_id predicate_type:int")
def _predicates(session: Session) -> Iterable[Row]:
    return [(-table.id, table.id, 0) for table in _tables(session) if table.filtered]


@view("sys.identity_columns", "object_id name column_id seed_value:bigint increment_value:bigint last_value:bigint")
def _identities(session: Session) -> Iterable[Row]:
    return [(table.id, c.name, c.id, *c.identity, table.last_identity) for table, c in _columns(session) if c.identity]


@view("sys.sequences", "name schema_id current_value:bigint increment:bigint")
def _sequences(session: Session) -> Iterable[Row]:
    database = session.database
    return [
        (s.name, database.schemas[s.schema.lower()][0], s.current, s.increment) for s in database.sequences.values()
    ]


@view("sys.default_constraints", "name parent_object_id parent_column_id definition:text")
def _defaults(session: Session) -> Iterable[Row]:
    return [
        (c.default.name, table.id, c.id, _definition(session, table, c.default.text))
        for table, c in _columns(session)
        if c.default
    ]


@view(
    "sys.indexes",
    "object_id name index_id is_unique is_primary_key is_unique_constraint has_filter is_disabled type:tinyint data_space_id",
)
def _indexes(session: Session) -> Iterable[Row]:
    for table in _tables(session):
        for i in table.indexes:
            yield (
                table.id,
                i.name,
                i.id,
                i.unique,
                i.primary,
                i.constraint and not i.primary,
                bool(i.where),
                False,
                5 if i.columnstore else 1 if i.primary else 2,
                table.partitioning[0].id if table.partitioning else 1,
            )


@view(
    "sys.index_columns", "object_id index_id column_id key_ordinal:tinyint is_descending_key partition_ordinal:tinyint"
)
def _index_columns(session: Session) -> Iterable[Row]:
    for table in _tables(session):
        partitioned_by = table.partitioning and table.partitioning[1]
        for i in table.indexes:
            yield from (
                (table.id, i.id, id, n, id in i.descending, id == partitioned_by) for n, id in enumerate(i.columns, 1)
            )


@view("sys.partition_schemes", "name data_space_id function_id")
def _partition_schemes(session: Session) -> Iterable[Row]:
    return [(name, scheme.id, scheme.function.id) for name, scheme in session.database.partition_schemes.items()]


@view("sys.partition_functions", "name function_id fanout:int modify_date:datetime")
def _partition_functions(session: Session) -> Iterable[Row]:
    return [(f.name, f.id, len(f.bounds) + 1, f.modified) for f in session.database.partition_functions.values()]


@view("sys.foreign_keys", "name object_id parent_object_id referenced_object_id is_disabled is_not_trusted")
def _foreign_keys(session: Session) -> Iterable[Row]:
    return [
        (k.name, k.id, t.id, k.parent, not k.enabled, not k.trusted) for t in _tables(session) for k in t.foreign_keys
    ]


@view("sys.check_constraints", "name object_id parent_object_id is_disabled is_not_trusted")
def _checks(session: Session) -> Iterable[Row]:
    return [(c.name, c.id, t.id, not c.enabled, not c.trusted) for t in _tables(session) for c in t.checks]


@view("sys.foreign_key_columns", "parent_object_id parent_column_id referenced_object_id referenced_column_id")
def _foreign_key_columns(session: Session) -> Iterable[Row]:
    keys = [(table, key) for table in _tables(session) for key in table.foreign_keys]
    return [
        (t.id, own, k.parent, other) for t, k in keys for own, other in zip(k.columns, k.parent_columns, strict=True)
    ]


@view("sys.triggers", "name parent_id is_disabled")
def _triggers(session: Session) -> Iterable[Row]:
    return [(trigger.name, table.id, not trigger.enabled) for table in _tables(session) for trigger in table.triggers]


def _count(session: Session, table: Table) -> Any:
    return session.store.sqlite.execute(f"SELECT count(*) FROM t{table.id}").fetchone()[0]


@view("sys.partitions", "object_id index_id rows:bigint partition_id:bigint")
def _partitions(session: Session) -> Iterable[Row]:
    """A table's rows are all counted in its first partition."""
    for table in _tables(session):
        for place, id in enumerate([] if table.shipped else table.partition_ids):
            yield table.id, int(bool(table.primary_key)), 0 if place else _count(session, table), id


@view("sys.allocation_units", "container_id:bigint type:tinyint used_pages:bigint")
def _allocations(session: Session) -> Iterable[Row]:
    def pages(table: Table) -> Any:
        return -(-_count(session, table) * sum(abs(column.type.max_length) for column in table.columns) // 8060)

    tables = [table for table in _tables(session) if not table.shipped]
    return [(id, 1, 0 if place else pages(table)) for table in tables for place, id in enumerate(table.partition_ids)]


@view("sys.dm_exec_requests", "session_id:smallint")
def _requests(session: Session) -> Iterable[Row]:
    return [(s.id,) for s in session.server.sessions if s is session or (session.is_admin and s.is_working)]


@view("sys.dm_exec_sessions", "session_id:smallint program_name database_id open_transaction_count:int")
def _sessions(session: Session) -> Iterable[Row]:
    return [
        (s.id, s.application, s.database.id, s.depth)
        for s in session.server.sessions
        if session.is_admin or s is session
    ]


@view("information_schema.tables", "TABLE_CATALOG TABLE_SCHEMA TABLE_NAME TABLE_TYPE")
def _standard_tables(session: Session) -> Iterable[Row]:
    return [(session.database.name, table.schema, table.name, "BASE TABLE") for table in _tables(session)]


@view(
    "information_schema.columns",
    "TABLE_SCHEMA TABLE_NAME COLUMN_NAME ORDINAL_POSITION:int IS_NULLABLE:sysname DATA_TYPE "
    "CHARACTER_MAXIMUM_LENGTH:int NUMERIC_PRECISION:tinyint NUMERIC_SCALE:int COLLATION_NAME",
)
def _standard_columns(session: Session) -> Iterable[Row]:
    for table, c in _columns(session):
        length = c.type.length if c.type.name in types.SIZED else None
        digits = (c.type.precision, c.type.scale) if c.type.family in ("integer", "exact") else (None, None)
        place = table.columns.index(c) + 1
        yield (
            table.schema,
            table.name,
            c.name,
            place,
            "YES" if c.nullable else "NO",
            c.type.name,
            length,
            *digits,
            c.type.collation,
        )
