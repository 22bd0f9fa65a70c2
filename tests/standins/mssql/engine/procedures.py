"""System procedures. Their Python parameters are their T-SQL ones."""

from __future__ import annotations

import inspect
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..errors import NOT_MODELLED, SqlError
from ..syntax.tokens import Tokens
from . import cdc_views
from .catalog import Database, Table
from .cdc import Cdc
from .odbc_catalog import OdbcCatalog
from .writes import MOST_REPLICATED_BYTES

if TYPE_CHECKING:
    from .session import Session


def call(session: Session, name: list[str], arguments: list[tuple[str | None, Any]]) -> None:
    procedures = Procedures(session)
    managed = ".".join(name).lower() == session.server.managed_procedure
    procedure = procedures.enable_managed if managed else getattr(procedures, name[-1].lower(), None)
    if procedure is None or not (managed or name[-1].lower().startswith("sp_")):
        raise SqlError(2812, f"Could not find stored procedure '{'.'.join(name)}'.")
    by_name = {key[1:].lower(): value for key, value in arguments if key}
    try:
        bound = inspect.signature(procedure).bind(*(value for key, value in arguments if not key), **by_name)
    except TypeError as mismatch:
        raise SqlError(201, f"Procedure '{name[-1]}': {mismatch}.") from None
    procedure(*bound.args, **bound.kwargs)


class Procedures(OdbcCatalog):
    def _cdc(self, dba_may_help: bool = False) -> Cdc:
        if self.database.cdc is None:
            raise SqlError(22901, f"The database '{self.database.name}' is not enabled for Change Data Capture.")
        user = self.database.users.get(self.session.login)
        if not (self.session.may(self.database, "CONTROL") or (dba_may_help and user and user.has_dba)):
            raise SqlError(
                22904, "Caller is not authorized to initiate the requested action. DBO privileges are required."
            )
        return self.database.cdc

    def _source(self, schema: str, name: str) -> Table:
        if (table := self.database.find(schema, name)) is None:
            raise SqlError(22931, f"Source table '{schema}.{name}' does not exist in the current database.")
        if self.session.options["ISOLATION"] == "SNAPSHOT":
            raise SqlError(3964, "This DDL statement is not allowed inside a snapshot isolation transaction.")
        self.session.store.acquire(table.id, "exclusive", self.session.current)
        table.modified = self.server.next_modification()
        return table

    def _enable(self, database: Database, allowed: bool) -> None:
        if not allowed:
            raise SqlError(
                22902, "Caller is not authorized to initiate the requested action. Sysadmin privileges are required."
            )
        if self.server.edition.startswith(("Express", "Web")):
            raise SqlError(22988, f"This instance is the {self.server.edition}, which has no change data capture.")
        if database.has_delayed_durability:
            raise SqlError(22891, "Change Data Capture cannot be enabled on a database with delayed durability.")
        database.cdc = database.cdc or Cdc.enable(self.server, database)

    def sp_cdc_enable_db(self) -> None:
        owner = self.server.platform == "azure" and self.session.may(self.database, "CONTROL")
        self._enable(self.database, owner or (self.server.platform == "own" and self.session.is_admin))

    def enable_managed(self, name: str) -> None:
        database = self.server.database(name)
        self._enable(database, self.session.may(database, "CONTROL"))

    def sp_cdc_disable_db(self) -> None:
        self._cdc()
        for table in [table for table in self.database.tables.values() if table.schema == "cdc"]:
            self.server.drop_table(table)
        self.database.cdc = None
        del self.database.schemas["cdc"]

    def sp_cdc_enable_table(
        self,
        source_schema: str,
        source_name: str,
        role_name: str | None,
        capture_instance: str | None = None,
        supports_net_changes: int = 0,
        captured_column_list: str | None = None,
        allow_partition_switch: int = 1,
    ) -> None:
        cdc, table = self._cdc(dba_may_help=True), self._source(source_schema, source_name)
        name = capture_instance or f"{table.schema}_{table.name}"
        if len(cdc.of(table)) == 2:
            raise SqlError(22962, f"Two capture instances already exist for source table '{table.label}'.")
        if name.lower() in cdc.instances or len(name) > 100:
            raise SqlError(22926, f"The capture instance name '{name}' exists already or is too long.")
        listed = Tokens(captured_column_list or "")
        captured = (
            [table.column(name) for name in listed.separated(listed.name)] if captured_column_list else table.columns
        )
        if any(column.column_set for column in table.columns):
            raise SqlError(22854, "Change data capture cannot be enabled on a table with a column set.")
        if any(index.columnstore for index in table.indexes):
            raise SqlError(
                35353, "Change data capture cannot be enabled on a table with a clustered columnstore index."
            )
        if table.properties and table.properties != {"temporal_type": 2}:
            raise SqlError(NOT_MODELLED, f"Change data capture is not supported for tables with {table.properties}.")
        instance = cdc.add_instance(self.server, table, name, sorted(captured, key=lambda column: column.id))
        instance.gating_role, instance.allows_switch = role_name, bool(allow_partition_switch)
        for user in self.database.users.values():
            user.grants |= {("SELECT", table.id)} if user.has_dba else set()

    def sp_standin_assign_dba(self, user: str) -> None:
        """See `User.has_dba`. No real server has this."""
        self.session.require(self.database, "CONTROL")
        self.database.users[user.lower()].has_dba = True
        instances = self.database.cdc.instances.values() if self.database.cdc else []
        self.database.users[user.lower()].grants |= {("SELECT", instance.source.id) for instance in instances}

    def sp_cdc_disable_table(self, source_schema: str, source_name: str, capture_instance: str) -> None:
        instances = self._cdc(dba_may_help=True).of(self._source(source_schema, source_name))
        instances = [instance for instance in instances if capture_instance.lower() in ("all", instance.name.lower())]
        if not instances:
            raise SqlError(
                22960, f"Change data capture instance '{capture_instance}' has not been enabled for the source table."
            )
        for instance in instances:
            instance.drop(self.server)

    def sp_cdc_help_jobs(self) -> None:
        self._cdc()
        self.session.output.append(("rows", cdc_views.JOB_COLUMNS, cdc_views.jobs(self.session)))

    def sp_cdc_help_change_data_capture(self) -> None:
        """The instances that the caller may read."""
        rows = [
            (i.source.schema, i.source.name, i.name, i.table.id, i.source.id, cdc.min_lsn(i.name), None)
            for cdc in filter(None, [self.database.cdc])
            for i in cdc.instances.values()
            if self.session.may(self.database, "SELECT", i.source.schema, i.source.id)
            and (not i.gating_role or self.session.has_role(i.gating_role))
        ]
        self.answer(
            "source_schema source_table capture_instance object_id source_object_id start_lsn:lsn end_lsn:lsn", rows
        )

    def sp_cdc_add_job(self, job_type: str) -> None:
        if job_type == "capture":
            self._cdc().has_job = self._cdc().running = True

    def sp_cdc_change_job(
        self, job_type: str = "capture", pollinginterval: int | None = None, retention: int | None = None
    ) -> None:
        cdc = self._cdc()
        cdc.polling_interval = cdc.polling_interval if pollinginterval is None else pollinginterval
        cdc.retention_minutes = retention or cdc.retention_minutes

    def sp_cdc_stop_job(self, job_type: str = "capture") -> None:
        self._cdc().running &= job_type != "capture"

    def sp_cdc_start_job(self, job_type: str = "capture") -> None:
        if not self._cdc().has_job:
            raise SqlError(22985, f"The change data capture job 'cdc.{self.database.name}_{job_type}' does not exist.")
        self._cdc().running |= job_type == "capture"

    def sp_cdc_scan(self) -> None:
        if self._cdc().running:
            raise SqlError(22903, "Another connection is already running 'sp_replcmds' for Change Data Capture.")
        self._cdc().scan(self.server)

    def sp_cdc_cleanup_change_table(self, capture_instance: str, low_water_mark: bytes, threshold: int = 5000) -> None:
        cdc = self._cdc()
        if (instance := cdc.instances.get(capture_instance.lower())) is None or low_water_mark > (cdc.max_lsn or b""):
            raise SqlError(22964, "The capture instance or the low water mark is not known.")
        cdc.clean_up(self.server, [instance], low_water_mark)

    def sp_rename(self, objname: str, newname: str, objtype: str = "object") -> None:
        parts, of_column = Tokens(objname).dotted(), objtype.lower() == "column"
        table = self.session.table(parts[:-1] if of_column else parts)
        self.session.modify(table, "ALTER", "exclusive")
        if table.find(newname) if of_column else self.database.find(table.schema, newname):
            raise SqlError(15335, f"The new name '{newname}' is already in use.")
        if of_column:
            old = table.column(parts[-1])
            if any(
                old.id == c.id for i in (self.database.cdc.of(table) if self.database.cdc else []) for c in i.captured
            ):
                raise SqlError(4928, f"Cannot alter column '{old.name}' because it is 'REPLICATED'.")
            before = table.columns
            self.session.current.steps.append((lambda: setattr(table, "columns", before), None))
            table.columns = [replace(old, name=newname) if column is old else column for column in table.columns]
        else:
            self.server.move(table, table.schema, newname, self.session.current)
        table.modified = self.server.next_modification()

    def sp_configure(self, configname: str, configvalue: int) -> None:
        if not (self.session.is_admin and MOST_REPLICATED_BYTES.startswith(configname)):
            raise SqlError(15123, f"The configuration option '{configname}' does not exist, or may not be set.")
        self.server.options[MOST_REPLICATED_BYTES] = configvalue
