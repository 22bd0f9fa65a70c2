"""CREATE ROLE, GRANT, REVOKE and SHOW GRANTS."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from .account import OWNERSHIP, Grants, Name
from .errors import Refusal, insufficient_privileges, missing
from .results import Result, status
from .roles import ACCOUNT
from .syntax import NAME, PART, match, name_length, parts

if TYPE_CHECKING:
    from .session import Session

# Besides ownership.
PRIVILEGES = {
    "ACCOUNT": {"CREATE DATABASE", "CREATE ROLE", "EXECUTE TASK"},
    "WAREHOUSE": {"USAGE", "OPERATE", "MONITOR"},
    "DATABASE": {"USAGE", "CREATE SCHEMA"},
    "SCHEMA": {"USAGE", "CREATE TABLE", "CREATE VIEW", "CREATE STAGE", "CREATE STREAM", "CREATE TASK"},
    "TABLE": {"SELECT", "INSERT", "UPDATE", "DELETE", "TRUNCATE", "REFERENCES"},
    "VIEW": {"SELECT", "REFERENCES"},
    "STAGE": {"READ", "WRITE"},
    "STREAM": {"SELECT"},
    "TASK": {"OPERATE", "MONITOR"},
}
KIND = "|".join(PRIVILEGES)


def create_role(session: Session, if_missing: str | None, name: str) -> Result:
    session.role.require_to_create("ROLE", parts(name))
    (role,) = parts(name)
    if role in session.account.roles and not if_missing:
        raise Refusal("002002", f"SQL compilation error:\nObject '{role}' already exists.", "42710")
    session.account.roles.add(role)
    return status()


def grant(session: Session, listed: str, on: str, role: str, current_grants: str | None) -> Result:
    session._end("COMMIT")
    with session.account.lock:
        kind, objects = _objects(session, on)
        added = _named_grants(session, listed, kind, role)
        for grants in objects:
            if any(privilege == OWNERSHIP for privilege, _ in added):
                _release_ownership(grants, (current_grants or "").upper())
            _require_read_with_write(grants | added)
            grants |= added
    return status()


def revoke(session: Session, listed: str, on: str, role: str) -> Result:
    session._end("COMMIT")
    with session.account.lock:
        kind, objects = _objects(session, on)
        removed = _named_grants(session, listed, kind, role)
        if any(privilege == OWNERSHIP for privilege, _ in removed):
            raise Refusal("003008", "SQL compilation error:\nOwnership can only be granted to another role.", "42601")
        for grants in objects:
            _require_read_with_write(grants - removed)
            grants -= removed
    return status()


def show_grants(session: Session, kind: str, name: str) -> Result:
    """Unlike Snowflake, it leaves the owner out."""
    grants = _grants_on(session, kind.upper(), name)
    return Result.of("privilege,grantee_name", [list(grant) for grant in sorted(grants) if grant[0] != OWNERSHIP])


def use_no_secondary_roles(session: Session) -> Result:
    """No session here has any."""
    return status()


def _grants_on(session: Session, kind: str, name: str) -> Grants:
    full = session.qualified(parts(name), name_length(kind))
    session.role.require_visible(kind, full)
    if (grants := session.account.grants_on(kind, full)) is None:
        raise missing(kind.capitalize(), full)
    return grants


def _objects(session: Session, on: str) -> tuple[str, list[Grants]]:
    """The type of what a statement names after ON, and the grants of each such object."""
    account = session.account
    if one := match(rf"({KIND}) ({NAME})", on):
        kind = one[1].upper()
        grants = _grants_on(session, kind, one[2])
        session.role.require(OWNERSHIP, kind, session.qualified(parts(one[2]), name_length(kind)))
        return kind, [grants]
    if not session.role.is_administrator:
        raise insufficient_privileges("ACCOUNT", ("SANDBOX",))
    if on.upper() == "ACCOUNT":
        return "ACCOUNT", [account.grants[ACCOUNT]]
    if not (many := match(rf"(ALL|FUTURE) ({KIND})S IN (DATABASE|SCHEMA) ({NAME})", on)):
        raise Refusal("001003", f"SQL compilation error:\nsyntax error, or the stand-in does not know: ON {on}")
    which, kind, container = (word.upper() for word in many.groups()[:3])
    _grants_on(session, container, many[4])
    within: Name = session.qualified(parts(many[4]), name_length(container))
    if which == "FUTURE":
        return kind, [account.future_grants[kind, within]]
    found = (account.grants_on(kind, name) for name in account.names(kind) if name[: len(within)] == within)
    return kind, [grants for grants in found if grants is not None]


def _named_grants(session: Session, listed: str, kind: str, role: str) -> Grants:
    (grantee,) = parts(role)
    if grantee not in session.account.roles:
        raise missing("Role", (grantee,))
    privileges = {" ".join(privilege.upper().split()) for privilege in listed.split(",")}
    if privileges <= {"ALL", "ALL PRIVILEGES"}:
        privileges = PRIVILEGES[kind]
    if privileges != {OWNERSHIP} and (unknown := privileges - PRIVILEGES[kind]):
        problem = f"Invalid object type '{kind}' for privilege '{min(unknown)}'."
        raise Refusal("003008", f"SQL compilation error:\n{problem}", "42601")
    return {(privilege, grantee) for privilege in privileges}


def _release_ownership(grants: Grants, current_grants: str) -> None:
    """The other grants must be copied or revoked, if there are any."""
    others = {grant for grant in grants if grant[0] != OWNERSHIP}
    if others and not current_grants:
        raise Refusal("003036", "SQL execution error: Dependent grants exist. Copy or revoke them.", "23001")
    grants.intersection_update(others if current_grants == "COPY" else set())


def _require_read_with_write(grants: Grants) -> None:
    if any(privilege == "WRITE" and ("READ", role) not in grants for privilege, role in grants):
        raise Refusal("003038", "SQL execution error: WRITE on a stage needs READ on it.", "23001")


STATEMENTS: dict[str, Callable[..., Result]] = {
    rf"CREATE ROLE( IF NOT EXISTS)? ({PART})": create_role,
    rf"GRANT ([\w\s,]+?) ON (.+) TO ROLE ({PART})(?: (COPY|REVOKE) CURRENT GRANTS)?": grant,
    rf"REVOKE ([\w\s,]+?) ON (.+) FROM ROLE ({PART})": revoke,
    rf"SHOW GRANTS ON ({KIND}) ({NAME})": show_grants,
    r"USE SECONDARY ROLES NONE": use_no_secondary_roles,
}
