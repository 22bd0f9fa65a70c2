"""The views and tables that tell of change data capture, and the rights that each needs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from ..types import BIGINT, INT, NAME
from . import system_views
from .catalog import Table
from .store import Row
from .system_views import CDC_VIEWS, Rows, instances

if TYPE_CHECKING:
    from .session import Session

JOB_COLUMNS = [("database_id", INT), ("job_type", NAME), ("pollinginterval", BIGINT), ("retention", BIGINT)]


def view(name: str, columns: str) -> Callable[[Rows], Rows]:
    CDC_VIEWS.add(name)
    return system_views.view(name, columns)


def find(session: Session, parts: list[str]) -> Table | None:
    name, server = ".".join(parts[-2:]).lower(), session.server
    if name not in CDC_VIEWS:
        return None
    if name == "dbo.cdc_jobs":
        if server.platform == "azure" or parts[0].lower() != "msdb":
            return None
        session.require(server.database("msdb"), "SELECT", "cdc_jobs")
    elif name.startswith("cdc."):
        if not session.database.cdc or (name == "cdc.cdc_jobs" and server.platform != "azure"):
            return None
        session.require(session.database, "SELECT", "cdc")
    else:
        session.require(session.database, "VIEW DATABASE STATE", error=262)
    return system_views.copy_of(session, name)


@view("cdc.cdc_jobs", "database_id job_type pollinginterval:bigint retention:bigint")
@view("dbo.cdc_jobs", "database_id job_type pollinginterval:bigint retention:bigint")
def jobs(session: Session) -> list[Row]:
    id, cdc = session.database.id, session.database.cdc
    if not (cdc and cdc.has_job):
        return []
    return [(id, "capture", cdc.polling_interval, 0), (id, "cleanup", 0, cdc.retention_minutes)]


@view("cdc.change_tables", "object_id source_object_id capture_instance start_lsn:lsn role_name create_date:datetime")
def _change_tables(session: Session) -> Iterable[Row]:
    cdc = session.database.cdc
    return [
        (i.table.id, i.source.id, i.name, cdc and cdc.min_lsn(i.name), i.gating_role, i.created)
        for i in instances(session)
    ]


@view("cdc.captured_columns", "object_id column_name column_id column_type column_ordinal:int is_computed")
def _captured_columns(session: Session) -> Iterable[Row]:
    for instance in instances(session):
        for ordinal, c in enumerate(instance.captured, 1):
            yield instance.table.id, c.name, c.id, c.type.name, ordinal, bool(c.computed)


@view("sys.dm_cdc_log_scan_sessions", "session_id start_time:datetime end_time:datetime error_count:int")
def _scans(session: Session) -> Iterable[Row]:
    """Session 0 sums up the others."""
    scans = session.database.cdc.scans if session.database.cdc else []
    rows = [(scan.id, scan.time, scan.time, int(bool(scan.error))) for scan in scans]
    return [(0, rows[0][1], rows[-1][2], sum(row[3] for row in rows)), *rows] if rows else []


@view("sys.dm_cdc_errors", "session_id entry_time:datetime error_number:int error_message:text")
def _scan_errors(session: Session) -> Iterable[Row]:
    scans = session.database.cdc.scans if session.database.cdc else []
    return [(scan.id, scan.time, scan.error.number, scan.error.message) for scan in scans if scan.error]


@view("sys.dm_server_services", "servicename status:int")
def _services(session: Session) -> Iterable[Row]:
    return [("SQL Server Agent (MSSQLSERVER)", 4)]
