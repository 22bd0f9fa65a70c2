"""SHOW, DESCRIBE, USE and other short statements that sqlglot cannot parse, or that fakesnow would get wrong."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from . import definitions, streams
from .account import Name, quoted
from .errors import Refusal, missing
from .results import Result, status
from .syntax import LITERAL, NAME, PART, parts

if TYPE_CHECKING:
    from .session import Session


def begin(session: Session, name: str | None) -> Result:
    return session._begin(name)


def end(session: Session, verb: str) -> Result:
    return session._end(verb)


def show_transactions(session: Session) -> Result:
    return Result.of("id,name,state", [[t.id, t.name, "running"] for t in list(session.account.transactions.values())])


def abort(session: Session, id: str) -> Result:
    if (transaction := session.account.transactions.get(int(id))) is None:
        raise Refusal("000610", f"Transaction {id} is not open.", "25000")
    transaction.session.cancel()
    with transaction.session.busy:
        if transaction.session.transaction is transaction:
            transaction.session._end("ROLLBACK")
    return status(f"Aborted transaction id: {id}")


def show(session: Session, what: str, pattern: str | None, level: str | None, within: str | None) -> Result:
    length = 1 if (level or "").upper() == "DATABASE" or what.upper() == "SCHEMAS" else 2
    name = (
        session.qualified(parts(within), length)
        if within
        else (session.database,)
        if session.database and what.upper() != "DATABASES"
        else ()
    )
    if len(name) == 2 and not _sees_schema(session, name):
        raise Refusal(
            "002043", "SQL compilation error:\nObject does not exist, or operation cannot be performed.", "02000"
        )
    with session.account.lock:
        return definitions.show(session, what.upper(), pattern and session.parse(pattern).name, name)


def show_columns(session: Session, schema: str) -> Result:
    with session.account.lock:
        return definitions.show_columns(session, session.qualified(parts(schema), 2))


def show_columns_like(session: Session, pattern: str, database: str) -> Result:
    with session.account.lock:
        return definitions.show_column_comments(session, session.parse(pattern).name, parts(database)[0])


def alter_key(session: Session, name: str, verb: str, kind: str, columns: str | None) -> Result:
    session._end("COMMIT")
    table, kind = session.table(session.qualified(parts(name))), kind.split()[0].lower()
    if (verb.upper() == "DROP") != any(column.key == kind for column in table.columns):
        raise Refusal("002002", f"SQL compilation error:\nThe table has no {kind} key to drop, or has one already.")
    named = parts(columns or "") if verb.upper() == "ADD" else ()
    table.columns = [replace(c, key=kind if c.name in named else "" if c.key == kind else c.key) for c in table.columns]
    return status()


def describe(session: Session, what: str, name: str) -> Result:
    return definitions.describe(
        session, what.upper(), session.qualified(parts(name), 2 if what.upper() == "SCHEMA" else 3)
    )


def use(session: Session, what: str | None, name: str) -> Result:
    what, given = (what or "DATABASE").upper(), parts(name)
    target = session.qualified(given, 2) if what == "SCHEMA" else (*given, "PUBLIC")[:2]
    if what == "WAREHOUSE":
        is_usable = session.role.has("USAGE", what, given)
    elif what == "DATABASE":
        is_usable = target in session.account.schemas and session.role.sees(what, target[:1])
    else:
        is_usable = _sees_schema(session, target)
    if not is_usable:
        raise Refusal(
            "002043", "SQL compilation error:\nObject does not exist, or operation cannot be performed.", "02000"
        )
    if what == "WAREHOUSE":
        session.warehouse = given[0]
    else:
        session.database, session.schema = target
        session.duck.execute(f"USE {quoted((target[0], 'main'))}")
    return status()


def set_error_logging(session: Session, name: str, value: str) -> Result:
    session._end("COMMIT")
    session.table(session.qualified(parts(name))).error_logging = value.upper() == "TRUE"
    return status()


def await_task(session: Session, name: str) -> Result:
    """The run has a session of its own, and its failure is the statement's. The manual gives no code for that."""
    full = session.qualified(parts(name))
    if (task := session.account.tasks.get(full)) is None:
        raise missing("Task", full)
    with contextlib.closing(session.open_another(full[0], full[1])) as of_task:
        streams.run_task(of_task, task)
    _, outcome = task.history[-1]
    if outcome.startswith("FAILED"):
        raise Refusal("091000", f"The run of task {full[2]} has {outcome}", "22000")
    return Result.of("MESSAGE,STATUS", [[f"Task {full[2]} has ended.", outcome]])


def show_warehouses(session: Session) -> Result:
    return Result.of("name,is_current,auto_suspend", [["OTHER", "N", 5], ["LOAD", "Y", session.account.auto_suspend]])


def set_parameter(session: Session, name: str, value: str) -> Result:
    session.parameters[name.upper()] = {"true": True, "false": False}.get(value.lower(), value)
    return status()


def _sees_schema(session: Session, name: Name) -> bool:
    return name in session.account.schemas and session.role.sees("SCHEMA", name)


STATEMENTS: dict[str, Callable[..., Result]] = {
    rf"(?:BEGIN|START)(?: WORK| TRANSACTION)?(?: NAME ({PART}))?": begin,
    r"(COMMIT|ROLLBACK)(?: WORK)?": end,
    r"SHOW TRANSACTIONS": show_transactions,
    r"SELECT SYSTEM\$ABORT_TRANSACTION\((\d+)\)": abort,
    rf"SHOW (?:TERSE )?(TABLES|VIEWS|STREAMS|TASKS|SCHEMAS|DATABASES)(?: LIKE ({LITERAL}))?(?: IN (?:(SCHEMA|DATABASE) )?({NAME}))?": show,
    rf"SHOW COLUMNS IN SCHEMA ({NAME})": show_columns,
    rf"SHOW COLUMNS LIKE ({LITERAL}) IN DATABASE ({PART})": show_columns_like,
    rf"ALTER TABLE ({NAME}) (ADD|DROP) (PRIMARY KEY|UNIQUE) ?(\(.*\))?": alter_key,
    rf"DESC(?:RIBE)? (TABLE|VIEW|SCHEMA|STAGE) ({NAME})": describe,
    rf"USE (?:(DATABASE|SCHEMA|WAREHOUSE) )?({NAME})": use,
    r"ALTER SESSION SET (\w+) ?= ?'?([^']+)'?": set_parameter,
    rf"ALTER TABLE ({NAME}) SET ERROR_LOGGING ?= ?(TRUE|FALSE)": set_error_logging,
    rf"EXECUTE TASK ({NAME}) AWAIT": await_task,
    r"SHOW WAREHOUSES": show_warehouses,
}
