"""DDL locks its table's rows in the catalogue until it is committed.

A scan of a catalog view waits for that. A look-up by id waits only if it asks for that table.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..syntax.tokens import Node
from ..types import BIGINT
from .scope import Scope
from .store import Blocked

if TYPE_CHECKING:
    from .queries import Compiler

LOCKED_VIEWS = {f"sys.{name}" for name in ("tables", "objects", "columns", "indexes", "index_columns", "partitions")}


def wait_for_ddl(compiler: Compiler, first_source: Node, where: Node | None, scope: Scope) -> None:
    """Takes a query's first source. The others are taken to be joined by id."""
    if first_source.kind != "table" or "NOLOCK" in first_source.hints:
        return
    session = compiler.session
    locked = {
        table: transaction
        for transaction in session.store.transactions.values()
        for table, database in transaction.altered.items()
        if transaction is not session.current and database is session.database
    }
    if locked and ".".join(first_source.name[-2:]).lower() in LOCKED_VIEWS:
        ids = _ids_asked_for(compiler, where, scope)
        for table, transaction in locked.items():
            if ids is None or table in ids:
                raise Blocked(transaction)


def _ids_asked_for(compiler: Compiler, where: Node | None, scope: Scope) -> set[int] | None:
    """None for a scan. Ids that come from an outer query have been waited for there."""
    terms = where.terms if where and where.kind == "logic" and where.word == "AND" else [where] if where else []
    for term in terms:
        is_equality = term.kind == "compare" and term.operator == "="
        if (is_equality or term.kind == "in_list") and term.left.kind == "column" and term.left.name[-1] == "object_id":
            nodes = [term.right] if is_equality else term.items
            values = [compiler.cast(compiler.value(node, scope), BIGINT) for node in nodes]
            return {value.constant for value in values if value.sql is None}
    return None
