"""Checks the privileges of DDL on any type of object, and gives each new object its owner."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from .account import OWNERSHIP, Grants, Name, owner
from .errors import Refusal
from .results import Result, status
from .roles import Role, containers
from .syntax import LITERAL, NAME, PART, match, name_length, parts

if TYPE_CHECKING:
    from .session import Session

KIND = "DATABASE|SCHEMA|TABLE|VIEW|STAGE|STREAM|TASK"
CREATE = rf"CREATE(?: OR (REPLACE|ALTER))?(?: (TEMP|TEMPORARY|TRANSIENT))? ({KIND})(?: IF NOT EXISTS)? ({NAME})(.*)"
CHANGE = rf"(ALTER|DROP|EXECUTE) ({KIND})( IF EXISTS)? ({NAME})(.*)"


def run_as_permitted(session: Session, sql: str, run: Callable[[str], Result]) -> Result:
    """Runs any statement. Queries and DML check their own privileges."""
    if found := match(CREATE, sql):
        if_it_exists, lifetime, kind, name, rest = found.groups()
        kind = kind.upper()
        full = session.qualified(parts(name), name_length(kind))
        if (lifetime or "").upper().startswith("TEMP"):
            session.role.require_visible("SCHEMA", full[:2])
            return run(sql)
        with session.account.lock:
            _check_create(session, kind, full, rest)
            old = session.account.grants_on(kind, full)
            if old is not None and if_it_exists:
                session.role.require(OWNERSHIP, kind, full)
            result = run(sql)
            if old is None or (if_it_exists or "").upper() == "REPLACE":
                copies_grants = re.search(r"\bCOPY\s+GRANTS\b", re.sub(LITERAL, "", rest), re.IGNORECASE)
                _grant_on_new_object(session, kind, full, old if copies_grants else None)
            return result
    if found := match(CHANGE, sql):
        verb, kind, if_exists, name, rest = found.groups()
        kind = kind.upper()
        full = session.qualified(parts(name), name_length(kind))
        if full not in session.temporary and session.account.grants_on(kind, full) is not None:
            if if_exists and not session.role.sees(kind, full):
                session.role.require_visible(*(containers(full) or [(kind, full)])[-1])
                return status()
            _check_change(session, verb.upper(), kind, full, rest.strip())
    return run(sql)


def _check_create(session: Session, kind: str, name: Name, rest: str) -> None:
    account, role = session.account, session.role
    role.require_to_create(kind, name)
    if account.grants_on(kind, name) is not None and not role.sees(kind, name):
        problem = f"{kind.capitalize()} '{name[-1]}' already exists, but current role has no privileges on it."
        raise Refusal("003041", f"SQL compilation error:\n{problem}", "42710")
    if kind == "STREAM" and (on := match(rf".*? ON TABLE ({NAME}).*", rest)):
        source = session.qualified(parts(on[1]))
        # The first stream turns change tracking on.
        is_tracked = bool(account.streams_on(session.table(source)))
        role.require("SELECT" if is_tracked else OWNERSHIP, "TABLE", source)
    if kind == "TASK" and (warehouse := match(rf".*? WAREHOUSE ?= ?({PART}).*", rest)):
        role.require("USAGE", "WAREHOUSE", parts(warehouse[1]))


def _check_change(session: Session, verb: str, kind: str, name: Name, action: str) -> None:
    account, role = session.account, session.role
    operates = kind == "TASK" and (verb == "EXECUTE" or action.upper() in ("RESUME", "SUSPEND"))
    role.require("OPERATE" if operates else OWNERSHIP, kind, name)
    if operates and action.upper() != "SUSPEND":
        task = account.tasks[name]
        Role(account, owner(task.grants)).require_to_run_tasks(task.warehouse)
    if renamed := match(rf"RENAME TO ({NAME})", action):
        role.require_to_create(kind, session.qualified(parts(renamed[1]), name_length(kind)))


def _grant_on_new_object(session: Session, kind: str, name: Name, replaced: Grants | None) -> None:
    """It gets the grants that are copied from the object that it replaces, or else the future grants."""
    account = session.account
    if replaced is not None:
        given = {grant for grant in replaced if grant[0] != OWNERSHIP}
    else:
        # Those of the schema hide those of the database.
        future = (account.future_grants.get((kind, within)) for _, within in reversed(containers(name)))
        given = set(next(filter(None, future), ()))
    if not any(privilege == OWNERSHIP for privilege, _ in given):
        given.add((OWNERSHIP, session.role.name))
    grants = account.grants_on(kind, name)
    assert grants is not None
    grants.clear()
    grants |= given
