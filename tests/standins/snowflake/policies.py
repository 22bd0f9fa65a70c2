"""Policies and tags on views. They are recorded and shown by GET_DDL, and have no effect on a query."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from .account import quoted
from .results import Result, status
from .syntax import LITERAL, NAME, PART, parts

if TYPE_CHECKING:
    from .session import Session


def set_clause(session: Session, view: str, column: str | None, clause: str) -> Result:
    session.table(session.qualified(parts(view))).policies[parts(column)[0] if column else ""] = f" WITH {clause}"
    return status()


def unset_clause(session: Session, view: str, column: str) -> Result:
    session.table(session.qualified(parts(view))).policies.pop(parts(column)[0], None)
    return status()


def get_ddl(session: Session, literal: str, alias: str) -> Result:
    name = session.qualified(parts(session.parse(literal).name))
    view = session.table(name)
    columns = ",".join(f"\n\t{quoted((c.name,))}{view.policies.get(c.name, '')}" for c in view.columns)
    comment = view.comment.replace("'", "''")
    query = re.sub(rf"""^(?:{LITERAL}|"[^"]*"|[^'"])*?\sAS\s""", "", view.statement, flags=re.IGNORECASE)
    header = f"{quoted(name[2:])}({columns}\n){view.policies.get('', '')} COMMENT='{comment}'"
    return Result.of(parts(alias)[0], [[f"create or replace view {header}\n as\n{query};"]])


STATEMENTS: dict[str, Callable[..., Result]] = {
    rf"ALTER VIEW ({NAME}) (?:MODIFY COLUMN ({PART}) )?(?:SET|ADD) ((?:MASKING|ROW ACCESS) POLICY .*|TAG .*)": set_clause,
    rf"ALTER VIEW ({NAME}) MODIFY COLUMN ({PART}) UNSET MASKING POLICY": unset_clause,
    rf"SELECT GET_DDL\('VIEW', ({LITERAL})\) AS ({PART})": get_ddl,
}
