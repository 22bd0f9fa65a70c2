"""INSERT, UPDATE, DELETE and MERGE, with the locks that they take and the values that they refuse."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from sqlglot import exp

from . import error_logging
from .account import Table, quoted
from .columns import Column
from .errors import Refusal
from .results import Result
from .translate import to_duckdb

if TYPE_CHECKING:
    from .session import Session


def write(session: Session, node: exp.Expr, privileges: set[str]) -> Result:
    """UPDATE, DELETE and MERGE lock their whole table until the transaction ends."""
    table = session.table(name := session.name_of(node.this.find(exp.Table)))
    for privilege in privileges:
        session.require(privilege, name)
    session.role.require_warehouse(session.warehouse)
    sql, alone = to_duckdb(session, node), session.transaction is None and session.parameters["AUTOCOMMIT"]
    session._begin(None)
    assert session.transaction
    session.used_warehouse = True
    session.transaction.consumed |= {read for read in session.tables_read if read.source}
    with session.account.lock:
        if not isinstance(node, exp.Insert):
            session.wait_for_lock(table)
            session.transaction.locks.add(table)
        if not session.transaction.writing:
            session.duck.begin()
            session.transaction.writing = True
    if logs_errors := error_logging.is_on(session, table):
        error_logging.save_rows(session, table)
    if isinstance(node, exp.Merge):
        result = _merge(session, node, sql)
    elif isinstance(node, exp.Insert) and (watching := session.account.streams_on(table)):
        session.duck.register("inserted", inserted := session.duck.sql(f"{sql} RETURNING *").to_arrow_table())
        for stream in watching:
            session.duck.execute(f"INSERT INTO {quoted(stream.stored_as)} SELECT * FROM inserted")
        result = Result.of("number of rows inserted", [[len(inserted)]], "insert")
    else:
        result = Result.of(
            f"number of rows {node.key.removesuffix('e')}ed", session.duck.execute(sql).fetchall(), node.key
        )
    if logs_errors:
        nulls = [f"{quoted((column.name,))} IS NULL" for column in table.columns if not column.nullable]
        error_logging.undo_bad_rows(session, table, " OR ".join(["FALSE", *nulls, *_length_tests(table)]), result)
    if not isinstance(node, exp.Delete):
        _refuse_long_values(session, table)
        refuse_nulls(session, table, [column for column in table.columns if not column.nullable])
    if alone:
        session._end("COMMIT")
    return result


def _merge(session: Session, node: exp.Merge, sql: str) -> Result:
    whens = node.args["whens"].expressions
    if (source := node.args["using"]).find(exp.Qualify) and session.qualified(("STAGED$",)) in session.temporary:
        # DuckDB takes minutes to plan a MERGE over a wide window query, so that runs first.
        session.duck.register("staged", session.duck.sql(to_duckdb(session, source.this)).to_arrow_table())
        source.set("this", session.parse("SELECT * FROM STAGED$"))
        sql = to_duckdb(session, node)
    if any(when.args["matched"] for when in whens):
        row = exp.column("rowid", node.this.alias_or_name, quoted=True)
        joined = (
            exp.select("1").from_(node.this).join(exp.Join(this=node.args["using"].copy(), on=node.args["on"].copy()))
        )
        if session.duck.execute(to_duckdb(session, joined.group_by(row).having("COUNT(*) > 1").limit(1))).fetchall():
            raise Refusal("100090", "Duplicate row detected during DML action", "42P18")
    counts = Counter(action for (action,) in session.duck.execute(f"{sql} RETURNING merge_action").fetchall())
    actions = [action for action in ("INSERT", "UPDATE", "DELETE") if action in _merge_actions(node)]
    names = ",".join(f"number of rows {action.lower().removesuffix('e')}ed" for action in actions)
    return Result.of(names, [[counts[action] for action in actions]], "merge")


def refuse_nulls(session: Session, table: Table, columns: list[Column]) -> None:
    tests = " OR ".join(f"{quoted((column.name,))} IS NULL" for column in columns)
    if tests and session.duck.execute(f"SELECT 1 FROM {quoted(table.stored_as)} WHERE {tests} LIMIT 1").fetchall():
        raise Refusal("100072", "NULL result in a non-nullable column", "22000")


def _refuse_long_values(session: Session, table: Table) -> None:
    tests = _length_tests(table)
    if (
        tests
        and session.duck.execute(
            f"SELECT 1 FROM {quoted(table.stored_as)} WHERE {' OR '.join(tests)} LIMIT 1"
        ).fetchall()
    ):
        raise Refusal("100078", "String is too long and would be truncated", "22000")


def _merge_actions(merge: exp.Expr) -> set[str]:
    actions = (when.args["then"] for when in merge.args["whens"].expressions)
    return {"DELETE" if isinstance(action, exp.Var) else action.key.upper() for action in actions}


def privileges_to_run(write: exp.Expr) -> set[str]:
    """Those on the table that is written. Choosing its rows counts as reading it."""
    if isinstance(write, exp.Merge):
        return {"SELECT", *_merge_actions(write)}
    return {write.key.upper(), "SELECT"} if write.args.get("where") else {write.key.upper()}


def _length_tests(table: Table) -> list[str]:
    """For each column with a length, the condition that its value is longer."""
    measures = {"VARCHAR": "length", "BINARY": "octet_length"}
    columns = (column for column in table.columns if column.kind.name in measures)
    return [f"{measures[c.kind.name]}({quoted((c.name,))}) > {c.kind.size}" for c in columns]
