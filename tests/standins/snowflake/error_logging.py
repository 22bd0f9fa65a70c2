"""A table with ERROR_LOGGING sets its bad rows aside, and the statement succeeds without them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .account import Table, quoted
from .results import Result

if TYPE_CHECKING:
    from .session import Session


def is_on(session: Session, table: Table) -> bool:
    return table.error_logging and not session.parameters.get("OPT_OUT_ERROR_LOGGING")


def save_rows(session: Session, table: Table) -> None:
    """Runs before the write."""
    rows = session.duck.sql(f'SELECT rowid AS "ROW$ID", * FROM {quoted(table.stored_as)}').to_arrow_table()
    session.duck.register("saved_rows", rows)


def undo_bad_rows(session: Session, table: Table, is_bad: str, result: Result) -> None:
    """Takes back what the write did to the rows that meet the condition, and takes them off its counts."""
    duck, stored = session.duck, quoted(table.stored_as)
    bad_rows = f"SELECT rowid FROM {stored} WHERE {is_bad}"
    earlier = duck.sql(f'SELECT * EXCLUDE ("ROW$ID") FROM saved_rows WHERE "ROW$ID" IN ({bad_rows})').to_arrow_table()
    duck.register("earlier_rows", earlier)
    ((removed,),) = duck.execute(f"DELETE FROM {stored} WHERE {is_bad}").fetchall()
    duck.execute(f"INSERT INTO {stored} SELECT * FROM earlier_rows")
    undone = {"number of rows inserted": removed - len(earlier), "number of rows updated": len(earlier)}
    counts = zip(result.columns, result.rows[0], strict=True)
    result.rows = [[count - undone.get(name, 0) for (name, _), count in counts]]
