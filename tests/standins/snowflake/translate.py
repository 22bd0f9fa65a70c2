"""Corrects a statement before fakesnow turns it into DuckDB's SQL."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sqlglot import exp
from sqlglot.errors import SqlglotError
from sqlglot.optimizer.annotate_types import annotate_types
from sqlglot.optimizer.qualify import qualify

from .account import Name, Table, owner, quoted
from .columns import NAMES, Kind
from .errors import Refusal
from .syntax import parts

if TYPE_CHECKING:
    from .session import Session

COMPARISONS = (exp.EQ, exp.NEQ, exp.NullSafeEQ, exp.NullSafeNEQ, exp.LT, exp.LTE, exp.GT, exp.GTE, exp.Between)
# Functions that pass a time on as it is.
TRANSPARENT = (
    exp.Max,
    exp.Min,
    exp.Count,
    exp.Coalesce,
    exp.If,
    exp.Case,
    exp.Cast,
    exp.ToChar,
    exp.TimeToStr,
    exp.Connector,
    exp.FirstValue,
    exp.LastValue,
)


def call(name: str, *arguments: exp.Expr) -> exp.Expr:
    return exp.Anonymous(this=name, expressions=list(arguments))


def to_duckdb(session: Session, statement: exp.Expr) -> str:
    statement, now = statement.copy(), session.account.now()
    tables = session.tables_read = _bind_tables(session, statement)
    held = {c.name: c.kind for table in tables for c in table.columns if c.kind.held_as_text}
    for column in [column for column in statement.find_all(exp.Column) if column.name in held]:
        _use_as_time(column, held[column.name])
    for node in reversed(list(statement.walk())):
        if isinstance(node, exp.Values):
            _hide_literals(node)
        elif isinstance(node, exp.Literal) and "\0" in node.name:
            node.replace(exp.Var(this=_literal(node.name)))
        elif isinstance(node, exp.Cast) and not isinstance(node, exp.TryCast) and not _is_semi_structured(node):
            node.replace(Kind.of(node.to).cast(node.this))
        elif isinstance(node, exp.ToChar) and node.args.get("format"):
            node.replace(call("sf_format", node.this, node.args["format"]))
        elif isinstance(node, exp.ParseJSON) and not node.args.get("safe"):
            allows_repeats = node.expression and node.expression.name == "d"
            node.set("this", call("sf_last_keys" if allows_repeats else "sf_unique_keys", node.this))
            node.set("expression", None)
        elif isinstance(node, exp.Collate):
            ignores_case = "ci" in node.expression.name.split("-")
            node.set("expression", exp.var("NOCASE" if ignores_case else "C"))
        elif isinstance(node, exp.CurrentTimestamp):
            node.replace(exp.Var(this=f"TIMESTAMP '{now}'"))
        elif isinstance(node, exp.Anonymous) and node.name.upper() == "SYSTEM$STREAM_HAS_DATA":
            node.replace(exp.convert(session.has_data(node.expressions[0].name)))
        elif isinstance(node, exp.CurrentTransaction):
            node.replace(exp.Literal.string(session.transaction.id) if session.transaction else exp.null())
        elif isinstance(node, exp.CurrentWarehouse):
            node.replace(exp.Literal.string("LOAD"))
        elif isinstance(node, exp.Merge):
            for assignment in (each for update in node.find_all(exp.Update) for each in update.expressions):
                assignment.this.set("table", None)
    return str(session.cursor._transform(statement, None).sql(dialect="duckdb"))


def _is_semi_structured(cast: exp.Cast) -> bool:
    return NAMES.get(cast.to.this) == "VARIANT" or isinstance(cast.this, (exp.JSONExtract, exp.Bracket))


def _bind_tables(session: Session, statement: exp.Expr) -> list[Table]:
    """Names are compared exactly, which DuckDB would not do."""
    tables, own = [], {cte.alias for cte in statement.find_all(exp.CTE)}
    written = None if isinstance(statement, exp.Query) else statement.this.find(exp.Table)
    for node in list(statement.find_all(exp.Table)):
        if not isinstance(node.this, exp.Identifier) or (not node.db and node.name in own):
            continue
        tables.append(table := session.table(session.name_of(node)))
        if node is not written:
            _require_select(session, session.name_of(node), table)
        if changes := node.args.get("changes"):
            table = _stream_behind(session, table, changes.pop())
        if table.source and session.account.is_stale(table):
            raise Refusal("091901", f"Stream {node.name} is stale, or its table was replaced. Recreate it.", "22000")
        if table.query:
            query = table.query.copy()
            with session.acting_as(owner(table.grants)):
                tables += _bind_tables(session, query)
            names = [exp.to_identifier(column.name, quoted=True) for column in table.columns]
            node.replace(
                exp.Subquery(
                    this=query,
                    alias=exp.TableAlias(this=exp.to_identifier(node.alias_or_name, quoted=True), columns=names),
                )
            )
            continue
        if (
            table.stored_as[-1] != node.name
            and not node.alias
            and not isinstance(node.parent, (exp.Schema, exp.Insert))
        ):
            node.set("alias", exp.TableAlias(this=node.this.copy()))
        for part, name in zip(("catalog", "db", "this"), table.stored_as, strict=True):
            node.set(part, exp.to_identifier(name, quoted=True))
    return tables


def _require_select(session: Session, name: Name, table: Table) -> None:
    """A stream is read with the right to read its table too."""
    session.require("SELECT", name)
    for source_name, source in list(session.account.tables.items()) if table.source else []:
        if source is table.source:
            session.require("SELECT", source_name)


def _stream_behind(session: Session, table: Table, changes: exp.Expr) -> Table:
    """CHANGES from a stream's offset gives the stream's rows, and does not consume them."""
    at = changes.args["at_before"]
    stream = session.table(session.qualified(parts(at.expression.name)))
    if (changes.args["information"].name, at.args["kind"]) != ("APPEND_ONLY", "STREAM") or stream.source is not table:
        raise Refusal("000002", f"Unsupported feature '{changes.sql('snowflake')}'.", "0A000")
    return stream


def _use_as_time(column: exp.Column, kind: Kind) -> None:
    parent = column.parent
    assigned = isinstance(parent, exp.EQ) and isinstance(parent.parent, exp.Update) and parent.arg_key == "expressions"
    if isinstance(parent, COMPARISONS) and not assigned:
        for side in list(parent.iter_expressions()):
            copy = side.copy()
            side.replace(
                call("sf_time", copy, exp.Literal.number(9)) if kind.name == "TIME" else call("sf_instant", copy)
            )
    elif isinstance(parent, exp.Func) and not isinstance(parent, TRANSPARENT):
        column.replace(exp.cast(column.copy(), f"{'TIME' if kind.name == 'TIME' else 'TIMESTAMP'}(6)"))


def _literal(text: str) -> str:
    return "(" + " || chr(0) || ".join("'" + part.replace("'", "''") + "'" for part in text.split("\0")) + ")"


def _hide_literals(values: exp.Values) -> None:
    """fakesnow walks the tree ninety times, so the plain rows after the first become one node."""
    first, *rest = values.expressions
    if rest and all(isinstance(cell, (exp.Literal, exp.Null, exp.Var)) for row in rest for cell in row.expressions):
        rows = (", ".join(_literal(c.name) if c.is_string else c.name for c in row.expressions) for row in rest)
        values.set("expressions", [first, exp.Tuple(expressions=[exp.Var(this="), (".join(rows))])])


def declared_kinds(session: Session, query: exp.Expr) -> list[Kind | None]:
    """The types of a query's columns, as far as its tables and casts tell them."""
    schema: dict[str, dict[str, dict[str, dict[str, str]]]] = {}
    own = {cte.alias for cte in query.find_all(exp.CTE)}
    for node in query.find_all(exp.Table):
        if isinstance(node.this, exp.Identifier) and node.name not in own:
            name = session.name_of(node)
            database, namespace, table = (quoted((part,)) for part in name)
            columns = {quoted((column.name,)): str(column.kind) for column in session.table(name).columns}
            schema.setdefault(database, {}).setdefault(namespace, {})[table] = columns
    try:
        typed = qualify(
            query.copy(), "snowflake", quoted((session.schema,)), quoted((session.database or "",)), dict(schema)
        )
        selects = annotate_types(typed, dict(schema), dialect="snowflake").selects  # type: ignore[attr-defined]
    except SqlglotError:
        return []
    return [Kind.of(item.type) if item.type and item.type.this in NAMES else None for item in selects]
