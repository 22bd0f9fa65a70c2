"""CREATE, ALTER, DROP, DESCRIBE and SHOW."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sqlglot import exp

from .account import FreshDdl, Name, Stage, Table, quoted
from .columns import Column, Kind
from .errors import Refusal, missing
from .results import Result, status
from .translate import to_duckdb
from .writes import refuse_nulls

if TYPE_CHECKING:
    from .session import Session

RESERVED_COLUMNS = ("CURRENT_DATE", "CURRENT_TIME", "CURRENT_TIMESTAMP", "CURRENT_USER", "LOCALTIME", "LOCALTIMESTAMP")


def create(session: Session, node: exp.Create) -> Result:
    account, what = session.account, node.kind
    target = node.this.this if isinstance(node.this, exp.Schema) else node.this
    name = session.name_of(target, {"DATABASE": 1, "SCHEMA": 2}.get(what or "", 3))
    if name[:-1] and not (name[:2] in account.schemas if len(name) == 3 else name[0] in account.databases):
        raise missing("Schema" if len(name) == 3 else "Database", name[:-1])
    tables = session.temporary if node.find(exp.TemporaryProperty) else account.tables
    known: Any = {"DATABASE": {(d,) for d in account.databases}, "SCHEMA": account.schemas, "STAGE": account.stages}
    if name in known.get(what, tables) and not node.args.get("replace"):
        if node.args.get("exists"):
            return status(f"{name[-1]} already exists, statement succeeded.")
        raise Refusal("002002", f"SQL compilation error:\nObject '{'.'.join(name)}' already exists.", "42710")
    if what == "DATABASE":
        account.create_database(name[0])
    elif what == "SCHEMA":
        drop_schema(session, name)
        account.schemas.add(name)
    elif what == "STAGE":
        text = node.sql("snowflake").upper()
        account.stages[name] = Stage("SNOWFLAKE_SSE" in text, format_type(text))
    elif what in ("TABLE", "VIEW"):
        _create_table(session, node, name, tables)
    else:
        raise Refusal("001003", f"The Snowflake stand-in cannot create a {what}.")
    return status(f"{what.capitalize()} {name[-1]} successfully created.")


def format_type(options: str) -> str:
    found = re.search(r"FILE_FORMAT\s*=\s*\(\s*TYPE\s*=\s*'?(\w+)", options.upper())
    return found[1] if found else "CSV"


def _create_table(session: Session, node: exp.Create, name: Name, tables: dict[Name, Table]) -> None:
    kind = "TEMPORARY" if tables is session.temporary else "TRANSIENT" if node.find(exp.TransientProperty) else "TABLE"
    kind = "VIEW" if node.kind == "VIEW" else kind
    # DuckDB ignores letter case, and has one namespace for all sessions.
    stored_as = (
        (*session.account.storage, f"{name[2]}_{next(session.account.ids)}")
        if name not in tables
        else tables[name].stored_as
    )
    if old := tables.get(name):
        session.wait_for_lock(old)
    clone = node.args.get("clone")
    query = exp.select("*").from_(clone.this) if clone else node.expression
    if kind == "VIEW":
        columns = [Column(*column) for column in session.query(query, describe_only=True).columns]
        given = node.this.expressions if isinstance(node.this, exp.Schema) else []
        columns = [replace(column, name=own.name) for column, own in zip(columns, given, strict=False)] or columns
    elif query:
        columns = [Column(*column) for column in session.query(query, describe_only=True).columns]
        columns = session.table(session.name_of(clone.this)).columns if clone else columns
        session.duck.execute(f"CREATE OR REPLACE TABLE {quoted(stored_as)} AS {to_duckdb(session, query)}")
    else:
        columns = _columns(node.this.expressions)
        session.duck.execute(
            f"CREATE OR REPLACE TABLE {quoted(stored_as)} ({', '.join(_stored(session, c) for c in columns)})"
        )
    comment = node.find(exp.SchemaCommentProperty)
    comment_text = session.table(session.name_of(clone.this)).comment if clone else comment.this.name if comment else ""
    tables[name] = Table(stored_as, columns, kind, set(), comment_text, query.copy() if kind == "VIEW" else None)
    tables[name].statement = node.meta["statement"]


def _columns(elements: list[exp.Expr]) -> list[Column]:
    """Keys are recorded and, as in Snowflake, not enforced."""
    keys: dict[str, str] = {}
    for element in (element for element in elements if not isinstance(element, exp.ColumnDef)):
        key = element.find(exp.PrimaryKey, exp.UniqueColumnConstraint)
        keys |= {
            name.name: "primary" if isinstance(key, exp.PrimaryKey) else "unique"
            for name in (key.find_all(exp.Identifier) if key else [])
        }
    columns = []
    for element in (element for element in elements if isinstance(element, exp.ColumnDef)):
        if element.name in RESERVED_COLUMNS:
            raise Refusal("002318", f"invalid column definition name '{element.name}' (ANSI reserved)", "42601")
        key_kind = "primary" if element.find(exp.PrimaryKeyColumnConstraint) else keys.get(element.name, "")
        not_null, default = element.find(exp.NotNullColumnConstraint), element.find(exp.DefaultColumnConstraint)
        nullable = key_kind != "primary" and (not not_null or bool(not_null.args.get("allow_null")))
        collation = element.find(exp.CollateColumnConstraint)
        kind, comment = Kind.of(element.args["kind"]), element.find(exp.CommentColumnConstraint)
        columns.append(
            Column(
                element.name,
                kind,
                nullable,
                collation.this.name if collation else None,
                key_kind,
                default.this.sql("snowflake") if default else None,
                comment.this.name if comment else None,
            )
        )
    return columns


def _stored(session: Session, column: Column) -> str:
    default = ""
    if column.default:
        default = " DEFAULT " + to_duckdb(
            session, session.parse(f"SELECT ({column.default})::{column.kind}")
        ).removeprefix("SELECT ")
    collation = " COLLATE NOCASE" if "ci" in (column.collation or "").split("-") else ""
    return f"{quoted((column.name,))} {column.kind.storage}{collation}{default}{'' if column.nullable else ' NOT NULL'}"


def drop_schema(session: Session, name: Name) -> None:
    account = session.account
    account.schemas.discard(name)
    for objects in (account.tables, account.stages, account.tasks):
        for inner in [inner for inner in objects if inner[:2] == name]:
            del objects[inner]


def drop(session: Session, node: exp.Drop) -> Result:
    account, what = session.account, node.kind or ""
    name = session.name_of(node.find(exp.Table), {"DATABASE": 1, "SCHEMA": 2}.get(what, 3))
    tables = session.temporary if name in session.temporary else account.tables
    if what == "DATABASE" and name[0] in account.databases:
        for schema in [schema for schema in account.schemas if schema[0] == name[0]]:
            drop_schema(session, schema)
        account.databases.remove(name[0])
    elif what == "SCHEMA" and name in account.schemas:
        drop_schema(session, name)
    elif what == "STAGE" and name in account.stages:
        del account.stages[name]
    elif what in ("TABLE", "VIEW") and name in tables and tables[name].kind != "STREAM":
        session.wait_for_lock(tables[name])
        session.duck.execute(f"DROP TABLE IF EXISTS {quoted(tables.pop(name).stored_as)}")
    elif not node.args.get("exists"):
        raise missing(what.capitalize(), name)
    return status(f"{name[-1]} successfully dropped.")


def alter(session: Session, node: exp.Alter) -> Result:
    name = session.name_of(node.this)
    table = session.table(name)
    session.wait_for_lock(table)
    for action in node.args["actions"]:
        if isinstance(action, exp.AlterRename):
            new = session.name_of(action.this)
            if new in session.account.tables:
                raise Refusal("002002", f"SQL compilation error:\nObject '{'.'.join(new)}' already exists.", "42710")
            session.account.tables[new] = session.account.tables.pop(name)
        else:
            _alter_columns(session, table, action)
            for stream in session.account.streams_on(table):
                stream.columns = table.columns
    return status()


def _alter_columns(session: Session, table: Table, action: exp.Expr) -> None:
    def run(clause: str) -> None:
        for altered in [table, *session.account.streams_on(table)]:
            session.duck.execute(f"ALTER TABLE {quoted(altered.stored_as)} {clause}")

    def forbid_null(column: Column) -> None:
        """Each write checks it from here on. DuckDB's SET NOT NULL fails while any older transaction is open."""
        refuse_nulls(session, table, [column])

    if isinstance(action, (exp.ColumnDef, exp.Schema)):
        for column in _columns(list(action.find_all(exp.ColumnDef))):
            if action.args.get("exists") and any(other.name == column.name for other in table.columns):
                continue
            run(f"ADD COLUMN {_stored(session, replace(column, nullable=True))}")
            table.columns = [*table.columns, column]
            if not column.nullable:
                forbid_null(column)
        return
    named = action.find(exp.Identifier)
    old = next((column for column in table.columns if named and column.name == named.name), None)
    if old is None:
        if action.args.get("exists"):
            return
        raise Refusal("000904", f"SQL compilation error:\ninvalid identifier '{named}'")
    new: list[Column] = []
    if isinstance(action, exp.Drop):
        run(f"DROP COLUMN {quoted((old.name,))}")
    elif isinstance(action, exp.RenameColumn):
        new = [replace(old, name=action.args["to"].name)]
        run(f"RENAME {quoted((old.name,))} TO {quoted((new[0].name,))}")
    elif declared := action.args.get("dtype"):
        kind = Kind.of(declared)
        longer = kind.name == old.kind.name == "VARCHAR" and kind.size >= old.kind.size
        if not (
            longer or kind == old.kind or (kind.name == old.kind.name == "NUMBER" and kind.scale == old.kind.scale)
        ):
            raise Refusal(
                "002108",
                f"SQL compilation error: cannot change column {old.name} from type {old.kind} to {kind}",
                "22000",
            )
        _require_same_collation(old, kind, action.args.get("collate"))
        new = [replace(old, kind=kind)]
        run(f"ALTER {quoted((old.name,))} TYPE {kind.storage}")
    elif comment := action.args.get("comment"):
        new = [replace(old, comment=comment.name)]
    elif (nullable := action.args.get("allow_null")) is not None:
        new = [replace(old, nullable=nullable)]
        run(f"ALTER {quoted((old.name,))} DROP NOT NULL") if nullable else forbid_null(old)
    else:
        raise Refusal("000002", f"Unsupported feature 'ALTER TABLE {action.sql('snowflake')}'.", "0A000")
    table.columns = [column for other in table.columns for column in (new if other is old else [other])]


def _require_same_collation(old: Column, kind: Kind, clause: exp.Expr | None) -> None:
    """The documentation does not say whether the empty collation counts as none. Here it does not."""
    collation = clause.name if clause else None
    if collation != old.collation:
        was, wanted = (
            f"{of}" if name is None else f"{of} COLLATE '{name}'"
            for of, name in [(old.kind, old.collation), (kind, collation)]
        )
        problem = f'cannot change column {old.name} from type "{was}" to "{wanted}" because they have incompatible collations.'
        raise Refusal("040053", f"SQL compilation error: {problem}", "22000")


def describe(session: Session, what: str, name: Name) -> Result:
    if what in ("SCHEMA", "STAGE"):
        if name not in (session.account.schemas if what == "SCHEMA" else session.account.stages):
            raise missing(what.capitalize(), name)
        session.role.require_visible(what, name)
        if what == "SCHEMA":
            return Result.of("name", [])
        properties = [["STAGE_FILE_FORMAT", "TYPE", session.account.stages[name].format_type]]
        return Result.of("parent_property,property,property_value", properties)

    def row(c: Column) -> list[Any]:
        flags = ["Y" if flag else "N" for flag in (c.nullable, c.key == "primary", c.key == "unique")]
        return [
            c.name,
            str(c.kind) + (f" COLLATE '{c.collation}'" if c.collation else ""),
            "COLUMN",
            flags[0],
            c.default,
            *flags[1:],
            c.comment,
        ]

    columns = _as_last_seen(session, name).columns
    # The documentation does not say that the right to write is enough.
    if not session.role.has("REFERENCES", "TABLE", name):
        session.require("SELECT", name)
    return Result.of("name,type,kind,null?,default,primary key,unique key,comment", list(map(row, columns)))


def _as_last_seen(session: Session, name: Name) -> Table:
    fresh = session.account.fresh_ddl.get(name)
    if fresh is None or fresh.author is session or session.id > fresh.id:
        return session.table(name)
    if fresh.earlier is None:
        raise missing("Table", name)
    return fresh.earlier


def note_fresh_ddl(session: Session, node: exp.Expr) -> None:
    """Runs before the DDL, if the account lets it lag."""
    account, named = session.account, node.find(exp.Table)
    if account.ddl_lags and node.args.get("kind") == "TABLE" and named:
        name = session.name_of(named)
        earlier = replace(account.tables[name]) if name in account.tables else None
        account.fresh_ddl.setdefault(name, FreshDdl(session, next(account.ids), earlier))


def _visible_tables(session: Session) -> dict[Name, Table]:
    """With views, and without streams."""
    tables = list(session.account.tables.items())
    return {name: table for name, table in tables if not table.source and session.role.sees("TABLE", name)}


def show_columns(session: Session, schema: Name) -> Result:
    if schema not in session.account.schemas:
        raise missing("Schema", schema)
    session.role.require_visible("SCHEMA", schema)

    def described(column: Column) -> str:
        kind = column.kind
        name = {"NUMBER": "FIXED", "FLOAT": "REAL", "VARCHAR": "TEXT"}.get(kind.name, kind.name)
        sizes = {
            "FIXED": {"precision": kind.size, "scale": kind.scale},
            "TEXT": {"length": kind.size},
            "BINARY": {"length": kind.size},
        }
        size = sizes.get(name, {"precision": 0, "scale": kind.size} if name.startswith("TIME") else {})
        return json.dumps(
            {"type": name, "nullable": column.nullable, **size}
            | ({"collation": column.collation} if column.collation else {})
        )

    tables = [(name[2], table) for name, table in _visible_tables(session).items() if name[:2] == schema]
    rows = [[name, column.name, described(column)] for name, table in tables for column in table.columns]
    if len(rows) > 10_000:
        raise Refusal("090153", "The result set size exceeded the max number of rows(10000) for SHOW.", "22000")
    return Result.of("table_name,column_name,data_type", rows)


def _like(pattern: str) -> re.Pattern[str]:
    return re.compile(re.escape(pattern).replace("%", ".*").replace("_", "."), re.IGNORECASE)


def show_column_comments(session: Session, pattern: str, database: str) -> Result:
    like = _like(pattern)
    rows = [
        [name[2], name[1], column.name, column.comment or ""]
        for name, table in _visible_tables(session).items()
        for column in table.columns
        if name[0] == database and like.fullmatch(column.name)
    ]
    return Result.of("table_name,schema_name,column_name,comment", rows)


def show(session: Session, what: str, pattern: str | None, within: Name) -> Result:
    account = session.account
    tables = account.tables | session.temporary
    listed: dict[str, list[Name]] = {
        "SCHEMAS": [*account.schemas],
        "DATABASES": [(d,) for d in account.databases],
        "TASKS": [*account.tasks],
    }
    for name, table in tables.items():
        listed.setdefault(f"{table.kind}S" if table.kind in ("VIEW", "STREAM") else "TABLES", []).append(name)

    def details(name: Name) -> dict[str, Any]:
        if what == "TASKS":
            task = account.tasks[name]
            state = "started" if task.due else "suspended"
            return {"comment": task.comment, "warehouse": task.warehouse, "schedule": task.schedule, "state": state}
        if what in ("SCHEMAS", "DATABASES"):
            return {}
        found = {"kind": tables[name].kind, "comment": tables[name].comment}
        if what == "STREAMS":
            return found | {"stale": str(account.is_stale(tables[name])).lower()}
        return found | ({"rows": session.count(tables[name])} if what == "TABLES" else {})

    like = _like(pattern or "%")
    names = sorted(name for name in listed.get(what, []) if like.fullmatch(name[-1]) and name[: len(within)] == within)
    names = [name for name in names if name in session.temporary or session.role.sees(what.removesuffix("S"), name)]
    rows = [
        {"created_on": None, "name": n[-1], "database_name": n[0], "schema_name": (*n, None)[1], **details(n)}
        for n in names
    ]
    return Result.of(",".join(rows[0]) if rows else "created_on,name", [list(row.values()) for row in rows])


def information_schema(session: Session, name: Name) -> Table:
    """A fresh copy of one of its views, with the declared types and not DuckDB's."""
    tables = {inner: table for inner, table in _visible_tables(session).items() if inner[0] == name[0]}
    if name[2] == "TABLES":
        rows: list[list[object]] = [
            [*inner, "VIEW" if table.kind == "VIEW" else "BASE TABLE"] for inner, table in tables.items()
        ]
        result = Result.of("TABLE_CATALOG,TABLE_SCHEMA,TABLE_NAME,TABLE_TYPE", rows)
    elif name[2] == "COLUMNS":
        rows = [
            [
                *inner,
                c.name,
                place,
                c.kind.name.replace("VARCHAR", "TEXT"),
                "YES" if c.nullable else "NO",
                *[c.kind.size] * 3,
                c.kind.scale,
            ]
            for inner, table in tables.items()
            for place, c in enumerate(table.columns, 1)
        ]
        sizes = "CHARACTER_MAXIMUM_LENGTH,DATETIME_PRECISION,NUMERIC_PRECISION,NUMERIC_SCALE"
        result = Result.of(
            f"TABLE_CATALOG,TABLE_SCHEMA,TABLE_NAME,COLUMN_NAME,ORDINAL_POSITION,DATA_TYPE,IS_NULLABLE,{sizes}", rows
        )
    else:
        raise missing("Object", name)
    return session.lend(name[2], [Column(*column) for column in result.columns], result.rows)
