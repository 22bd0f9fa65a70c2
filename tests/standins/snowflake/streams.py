"""Append-only streams, and tasks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from .account import Name, Table, Task, quoted
from .errors import Refusal, missing
from .results import Result, status
from .scripting import execute_immediate
from .syntax import LITERAL, NAME, PART, match, parts

if TYPE_CHECKING:
    from .session import Session

PARAMETER = (
    "(?:AUTOCOMMIT = TRUE|TRANSACTION_ABORT_ON_ERROR = TRUE|QUOTED_IDENTIFIERS_IGNORE_CASE = FALSE|TIMEZONE = 'UTC')"
)
FAILURES_UNTIL_SUSPENDED = 10
DEFAULT_TIMEOUT_MS, MAX_TIMEOUT_MS = 3_600_000, 604_800_000


@dataclass
class CreatedTask(Task):
    timeout_ms: int = DEFAULT_TIMEOUT_MS
    grants: set[tuple[str, str]] = field(default_factory=set)


def _new_name(session: Session, name: str, taken: object, replacing: str | None) -> Name:
    session._end("COMMIT")
    full = session.qualified(parts(name))
    if full[:2] not in session.account.schemas:
        raise missing("Schema", full[:2])
    if taken and not replacing:
        raise Refusal("002002", f"SQL compilation error:\nObject '{'.'.join(full)}' already exists.", "42710")
    return full


def _text(session: Session, literal: str | None) -> str:
    return session.parse(literal).name if literal else ""


def create_stream(session: Session, replacing: str | None, name: str, on: str, comment: str | None) -> Result:
    account = session.account
    full = _new_name(session, name, account.tables.get(session.qualified(parts(name))), replacing)
    source, stored_as = session.table(session.qualified(parts(on))), (*account.storage, f"stream_{next(account.ids)}")
    with account.lock:
        # A transaction that is under way would not see the new table, and its rows would not reach it.
        account.lock.wait_for(lambda: session.cancelled or not any(t.writing for t in account.transactions.values()))
        if session.cancelled:
            raise Refusal("000604", "SQL execution canceled", "57014")
        session.duck.execute(
            f"CREATE TABLE {quoted(stored_as)} AS SELECT * FROM {quoted(source.stored_as)} WHERE FALSE"
        )
        account.tables[full] = Table(
            stored_as, source.columns, "STREAM", set(), _text(session, comment), None, source, account.now()
        )
    return status()


def next_run(schedule: str, after: datetime) -> datetime:
    if found := match(r"([1-9]\d*) (SECOND|MINUTE|HOUR)S?", schedule):
        if (interval := timedelta(**{f"{found[2].lower()}s": int(found[1])})) <= timedelta(days=8):
            return after + interval
    elif found := match(r"USING CRON (\d+) ([\d,]+) \* \* \* UTC", schedule):
        times = [
            after.replace(hour=int(hour), minute=int(found[1]), second=0, microsecond=0) for hour in found[2].split(",")
        ]
        return min(time if time > after else time + timedelta(days=1) for time in times)
    raise Refusal("091016", f"Invalid schedule was specified: {schedule}")


def create_task(
    session: Session,
    replacing: str | None,
    name: str,
    warehouse: str,
    schedule: str,
    timeout_ms: str | None,
    comment: str | None,
    condition: str | None,
    body: str,
) -> Result:
    """OR REPLACE makes a new task. OR ALTER keeps the grants and the history of one, which must be suspended."""
    old = session.account.tasks.get(session.qualified(parts(name)))
    full = _new_name(session, name, old, replacing)
    next_run(_text(session, schedule), session.account.now())
    task = CreatedTask(
        parts(warehouse)[0], _text(session, schedule), condition or "TRUE", body, _text(session, comment)
    )
    task.timeout_ms = int(timeout_ms or DEFAULT_TIMEOUT_MS)
    if task.timeout_ms > MAX_TIMEOUT_MS:
        raise Refusal("001008", f"SQL compilation error:\ninvalid value [{timeout_ms}] for USER_TASK_TIMEOUT_MS")
    if isinstance(old, CreatedTask) and replacing and replacing.split()[-1].upper() == "ALTER":
        if old.due:
            raise Refusal("091421", "Unable to update the task, since it is not suspended.", "22000")
        task.grants, task.history = old.grants, old.history
    session.account.tasks[full] = task
    return status()


def _task(session: Session, name: str) -> CreatedTask:
    task = session.account.tasks.get(session.qualified(parts(name)))
    if not isinstance(task, CreatedTask):
        raise missing("Task", parts(name))
    return task


def alter_task(session: Session, name: str, verb: str | None, schedule: str | None) -> Result:
    task = _task(session, name)
    if verb:
        task.due, task.failures = (
            next_run(task.schedule, session.account.now()) if verb.upper() == "RESUME" else None,
            0,
        )
    elif task.due:
        raise Refusal("091421", "Unable to update the task, since it is not suspended.", "22000")
    else:
        next_run(_text(session, schedule), session.account.now())
        task.schedule = _text(session, schedule)
    return status()


def run_task(session: Session, task: Task) -> None:
    """Its condition needs no warehouse."""
    try:
        due = session.run(f"SELECT {task.condition}").rows[0][0]
        outcome = "SUCCEEDED" if due and session.run(task.body) else "SKIPPED"
        task.failures = 0 if due else task.failures
    except Refusal as refusal:
        outcome, task.failures = f"FAILED: {refusal.message}", task.failures + 1
        task.due = task.due if task.failures < FAILURES_UNTIL_SUSPENDED else None
    task.history.append((session.account.now(), outcome))


def execute_task(session: Session, name: str) -> Result:
    run_task(session, _task(session, name))
    return status()


def drop(session: Session, what: str, if_exists: str | None, name: str) -> Result:
    session._end("COMMIT")
    account, full = session.account, session.qualified(parts(name))
    if what.upper() == "TASK" and full in account.tasks:
        del account.tasks[full]
    elif what.upper() == "STREAM" and full in account.tables and account.tables[full].source:
        del account.tables[full]
    elif not if_exists:
        raise missing(what.capitalize(), full)
    return status()


def set_comment(session: Session, name: str, comment: str) -> Result:
    session._end("COMMIT")
    session.table(session.qualified(parts(name))).comment = _text(session, comment)
    return status()


STATEMENTS: dict[str, Callable[..., Result]] = {
    rf"CREATE( OR REPLACE)? STREAM ({NAME})(?: COPY GRANTS)? ON TABLE ({NAME}) APPEND_ONLY ?= ?TRUE"
    rf"(?: COMMENT ?= ?({LITERAL}))?": create_stream,
    rf"CREATE( OR (?:REPLACE|ALTER))? TASK ({NAME}) WAREHOUSE ?= ?({PART}) SCHEDULE ?= ?({LITERAL})"
    rf"(?: USER_TASK_TIMEOUT_MS ?= ?(\d+))?(?: {PARAMETER}(?:, {PARAMETER})*)?(?: COMMENT ?= ?({LITERAL}))?"
    rf"(?: WHEN (SYSTEM\$STREAM_HAS_DATA\({LITERAL}\)))? AS (.*)": create_task,
    rf"ALTER TASK ({NAME}) (?:(RESUME|SUSPEND)|SET SCHEDULE ?= ?({LITERAL}))": alter_task,
    rf"EXECUTE TASK ({NAME})": execute_task,
    rf"DROP (STREAM|TASK)( IF EXISTS)? ({NAME})": drop,
    rf"ALTER (?:TABLE|STREAM|VIEW) ({NAME}) SET COMMENT ?= ?({LITERAL})": set_comment,
    rf"EXECUTE IMMEDIATE ({LITERAL})": execute_immediate,
}
