"""Changes rows, and enforces constraints once per statement, as the server does."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..convert import convert, load, store
from ..errors import SqlError
from .catalog import Check, Column, ForeignKey, Index, Table
from .queries import Compiler
from .scope import row_scope
from .store import Row

if TYPE_CHECKING:
    from .session import Session

MOST_REPLICATED_BYTES = "max text repl size (B)"


def write(
    session: Session, table: Table, old: dict[int, Row], new: list[list[Any]], assigned: set[int] | None = None
) -> None:
    """Replaces the `old` rows, by their ids, with the `new` ones. An update names the columns it has `assigned`."""
    verb = "UPDATE" if assigned else "DELETE" if old else "INSERT"
    transaction, database = session.current, table.database
    for row in new:
        _complete(session, table, row, verb)
    if old:
        session.store.delete(table, list(old), transaction)
    ids = session.store.insert(table, list(new), transaction) if new else range(0)
    for index in table.indexes:
        if new and index.unique and not (assigned and assigned.isdisjoint(index.columns) and not index.where):
            check_unique(session, table, index, ids)
    if database.cdc:
        limit = session.server.options[MOST_REPLICATED_BYTES]
        database.cdc.log_write(transaction, table, (list(old.values()), list(new)), assigned, limit)
    for child, key in database.references_to(table) if old else []:
        if key.enabled and not (assigned and assigned.isdisjoint(key.parent_columns)):
            _follow(session, (table, child, key), list(old.values()), new, verb)
    for key in table.foreign_keys:
        if new and key.enabled and not (assigned and assigned.isdisjoint(key.columns)):
            check_parents(session, table, key, ids, verb)
    session.fire(table, verb, list(old.values()), new)


def _complete(session: Session, table: Table, row: list[Any], verb: str) -> None:
    for place, column in enumerate(table.columns):
        if column.type.name == "timestamp":
            table.database.rowversion += 1
            row[place] = table.database.rowversion.to_bytes(8, "big")
        elif column.computed:
            compiler = Compiler(session)
            value = compiler.value(column.computed, row_scope(table, row))
            row[place] = convert(compiler.evaluate(value), value.type, column.type)
        elif row[place] is None and not column.nullable:
            raise SqlError(
                515, f"Cannot insert the value NULL into column '{column.name}', table '{table.label}'. {verb} fails."
            )
    for check in table.checks:
        if check.enabled:
            enforce(session, table, check, row, verb)


def enforce(session: Session, table: Table, check: Check, row: Row, verb: str) -> None:
    if Compiler(session).holds(check.condition, row_scope(table, row)) is False:
        raise SqlError(547, f'The {verb} statement conflicted with the CHECK constraint "{check.name}".')


def next_identity(table: Table, column: Column) -> Any:
    seed, step = column.identity or (1, 1)
    table.last_identity = seed if table.last_identity is None else table.last_identity + step
    return store(table.last_identity, column.type)


def _equal(left: list[Column], right: list[Column], operator: str = "=") -> str:
    pairs = zip(left, right, strict=True)
    return " AND ".join(f"a.{a.slot} COLLATE {b.type.ordering} {operator} b.{b.slot}" for a, b in pairs)


def _alive(alias: str) -> str:
    """Also a row that another transaction has written or deleted, and may yet commit or not."""
    return f"({alias}.died IS NULL OR ({alias}.died < 0 AND {alias}.died <> :own))"


def _among(ids: range | None) -> str:
    return _alive("a") if ids is None else f"a.id >= {ids.start} AND a.id < {ids.stop} AND a.died IS NULL"


def _settled(session: Session, *stamps: int | None) -> None:
    for stamp in stamps:
        session.store.wait_for_writer(stamp, session.current)


def check_unique(session: Session, table: Table, index: Index, ids: range | None) -> None:
    key, width = table.pick(index.columns), len(table.columns)
    slots = ", ".join(f"{side}.{column.slot}" for side in "ab" for column in table.columns)
    sql = f"""SELECT b.born, b.died, {slots} FROM t{table.id} AS a CROSS JOIN t{table.id} AS b
        WHERE {_among(ids)} AND {_equal(key, key, "IS")} AND a.id <> b.id AND {_alive("b")} {"" if index.where else "LIMIT 1"}"""
    for born, died, *cells in session.store.select(sql, session.current):
        rows = cells[:width], cells[width:]
        if index.where and not all(Compiler(session).holds(index.where, row_scope(table, row)) for row in rows):
            continue
        _settled(session, born, died)
        values = [(rows[0][place], table.columns[place].type) for place in table.places(index.columns)]
        shown = ", ".join("<NULL>" if cell is None else str(load(cell, kind)) for cell, kind in values)
        what = (
            f"Violation of constraint '{index.name}'"
            if index.constraint
            else f"Violation of unique index '{index.name}'"
        )
        message = (
            f"{what}. Cannot insert duplicate key in object '{table.label}'. The duplicate key value is ({shown})."
        )
        raise SqlError(2627 if index.constraint else 2601, message, 14)


def check_parents(session: Session, table: Table, key: ForeignKey, ids: range | None, verb: str) -> None:
    parent, columns = table.database.tables[key.parent], table.pick(key.columns)
    sql = f"""SELECT b.born, b.died FROM t{table.id} AS a
        LEFT JOIN t{parent.id} AS b ON {_equal(columns, parent.pick(key.parent_columns))} AND {_alive("b")}
        WHERE {_among(ids)} AND {" AND ".join(f"a.{column.slot} IS NOT NULL" for column in columns)}"""
    for born, died in session.store.select(sql, session.current):
        _settled(session, born, died)
        if born is None:
            raise SqlError(547, f'The {verb} statement conflicted with the FOREIGN KEY constraint "{key.name}".')


def _rows_with(session: Session, table: Table, ids: list[int], key: list[Any]) -> dict[int, Row]:
    tests = " AND ".join(f"{c.slot} COLLATE {c.type.ordering} = call(0, {i})" for i, c in enumerate(table.pick(ids)))
    slots = ", ".join(column.slot for column in table.columns)
    sql = f"SELECT id, born, died, {slots} FROM t{table.id} AS a WHERE {tests} AND {_alive('a')}"
    found = session.store.select(sql, session.current, [key.__getitem__])
    _settled(session, *(stamp for row in found for stamp in row[1:3]))
    return {row[0]: row[3:] for row in found}


def _follow(
    session: Session, link: tuple[Table, Table, ForeignKey], old: list[Row], new: list[list[Any]], verb: str
) -> None:
    """Refuses, cascades or nulls the rows that refer to keys that are gone."""
    parent, child, key = link
    rule, places = key.rules.get(verb, "NO ACTION"), parent.places(key.parent_columns)
    orphans: dict[int, Row] = {}
    updated = []
    for number, row in enumerate(old):
        gone = [row[place] for place in places]
        if rule == "NO ACTION" and _rows_with(session, parent, key.parent_columns, gone):
            continue
        for id, orphan in _rows_with(session, child, key.columns, gone).items():
            orphans[id] = orphan
            updated.append(list(orphan))
            for own, place in zip(child.places(key.columns), places, strict=True):
                updated[-1][own] = new[number][place] if new and rule == "CASCADE" else None
    if orphans and rule == "NO ACTION":
        raise SqlError(547, f'The {verb} statement conflicted with the REFERENCE constraint "{key.name}".')
    if orphans:
        session.store.acquire(child.id, "write", session.current)
        deletes = rule == "CASCADE" and verb == "DELETE"
        write(session, child, orphans, [] if deletes else updated, None if deletes else set(key.columns))
