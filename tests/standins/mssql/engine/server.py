"""What all sessions of one server share."""

from __future__ import annotations

import time
from datetime import datetime, timedelta, timezone
from functools import partial
from typing import TYPE_CHECKING, Any

from ..convert import store
from ..errors import SqlError
from ..moments import SECOND, Moment
from ..types import DEFAULT_COLLATION, SqlType
from .catalog import Column, Database, Table
from .cdc import DATETIME
from .store import Store, Transaction
from .writes import MOST_REPLICATED_BYTES

if TYPE_CHECKING:
    from .session import Session

MANAGED_PROCEDURES = {"rds": "msdb.dbo.rds_cdc_enable_db", "cloudsql": "msdb.dbo.gcloudsql_cdc_enable_db"}
# Not UTC, so that a client that takes local times for UTC is found out.
ZONE = timezone(timedelta(hours=5, minutes=45))
SUMMER_ZONE = timezone(timedelta(hours=6, minutes=45))


class Server:
    ZONE_NAME = "Nepal Standard Time"

    def __init__(self, admin: str, password: str, platform: str = "own") -> None:
        """`platform` is own, rds, cloudsql or azure."""
        self.store = Store()
        self.admin, self.platform = admin.lower(), platform
        self.managed_procedure = MANAGED_PROCEDURES.get(platform)
        self.passwords = {self.admin: password}
        self.options = {MOST_REPLICATED_BYTES: -1}
        self.databases: dict[str, Database] = {}
        self.sessions: set[Session] = set()
        self.backups: dict[str, tuple[Database, Any]] = {}
        self.edition, self.version = "Developer Edition (64-bit)", "16.0.4200.1"
        # A contained user, or one without VIEW ANY DATABASE, does not see them.
        self.shows_forks = True
        # The pause of a capture job that has just been created.
        self.polling_interval = 0
        self.catalog_version = 0
        self.view_copies: dict[tuple[int, str, str], tuple[int, Table]] = {}
        self._last_modification = 0
        # Tests may set the clock wrong, and have summer time start at a local time.
        self.clock_error = timedelta()
        self.summer_time_from: datetime | None = None
        self.create_database("master")
        self.create_database("msdb")

    def now(self) -> Moment:
        now = datetime.now(ZONE) + self.clock_error
        return Moment.of(now.astimezone(self.zone_at(now.replace(tzinfo=None))))

    def zone_at(self, local_time: datetime) -> timezone:
        is_summer = self.summer_time_from is not None and local_time >= self.summer_time_from
        return SUMMER_ZONE if is_summer else ZONE

    def next_modification(self) -> int:
        self._last_modification = store(
            Moment(max(self.now().ticks, self._last_modification + SECOND // 250)), DATETIME
        )
        return self._last_modification

    def create_database(self, name: str, collation: str | None = None) -> None:
        self.databases[name.lower()] = Database(
            len(self.databases) + next(self.store.ids) % 30_000, name, collation or DEFAULT_COLLATION
        )

    def database(self, name: str) -> Database:
        if name.lower() not in self.databases:
            raise SqlError(911, f"Database '{name}' does not exist.")
        return self.databases[name.lower()]

    def new_table(self, database: Database, schema: str, name: str, columns: list[tuple[str, SqlType]]) -> Table:
        table = Table(
            next(self.store.ids),
            database,
            schema,
            name,
            modified=store(self.now(), DATETIME),
            last_column_id=len(columns),
            partition_ids=[next(self.store.ids)],
        )
        for id, (column, kind) in enumerate(columns, 1):
            table.columns.append(
                Column(id, column, kind if kind.collation else kind.collated(database.collation), f"c{id}")
            )
        self.store.create(table)
        return table

    def move(self, table: Table, schema: str, name: str, transaction: Transaction) -> None:
        def put(schema: str, name: str) -> None:
            table.database.remove(table)
            table.schema, table.name, table.modified = schema, name, self.next_modification()
            table.database.add(table)

        transaction.steps.append((partial(put, table.schema, table.name), None))
        put(schema, name)

    def drop_table(self, table: Table) -> None:
        table.database.remove(table)
        self.store.drop(table)

    def disconnect(self, database: Database | None, but: Session | None = None) -> None:
        """Cuts the connections that use a database, or all."""
        for session in [
            session for session in self.sessions if database in (None, session.database) and session is not but
        ]:
            session.close()
            session.hang_up()

    def fail_over(self, name: str, is_forced: bool) -> None:
        """To a replica that has every commit. Jobs are not part of a database, so it has none."""
        with self.store.lock:
            database = self.database(name)
            if is_forced:
                database.start_fork()
            if cdc := database.cdc:
                cdc.has_job, cdc.running, cdc.scans = False, False, []
            self.catalog_version += 1
            self.disconnect(database)

    def run_capture_jobs(self) -> None:
        with self.store.lock:
            for database in self.databases.values():
                if (cdc := database.cdc) and cdc.running and cdc.instances and time.monotonic() >= cdc.next_scan:
                    cdc.scan(self)
