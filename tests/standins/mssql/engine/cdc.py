"""Change data capture: a log that commits append to, and a job that copies it to change tables later."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from .. import types
from ..convert import convert, store
from ..errors import SqlError
from ..types import BIGINT, BIT, INT, LSN, SqlType, sql_type
from .catalog import Column, Database, Table
from .store import Row, Transaction

if TYPE_CHECKING:
    from .server import Server

DELETE, INSERT, BEFORE, AFTER = 1, 2, 3, 4
DATETIME = sql_type("datetime")
IDLE_ENTRY_SECONDS = 300
KEPT_SCANS = 32


def lsn_bytes(number: int) -> bytes:
    return number.to_bytes(10, "big")


@dataclass(eq=False)
class Instance:
    name: str
    source: Table
    table: Table
    # The source's columns, in the order of their bits in the update mask.
    captured: list[Column]
    start: int
    # Until the job's next scan, the start reads as NULL.
    scanned: bool = False
    # Only its members may call the instance's functions.
    gating_role: str | None = None
    allows_switch: bool = True
    created: int = 0

    def drop(self, server: Server) -> None:
        if cdc := self.source.database.cdc:
            del cdc.instances[self.name.lower()]
            server.store.sqlite.execute(
                f"DELETE FROM t{cdc.history.id} WHERE {cdc.history.columns[1].slot} = {self.table.id}"
            )
        server.drop_table(self.table)

    def _copy(self, cell: Any, kind: SqlType, own_kind: SqlType) -> Any:
        """Text passes through a variable in the database's code page."""
        if cell and kind.name in ("char", "varchar", "text") and not cell.isascii():
            codec = replace(kind, collation=self.source.database.collation).codec
            return cell.encode(codec, "replace").decode(codec)
        return cell if kind.family == own_kind.family else convert(cell, kind, own_kind)

    def rows(self, commit: int, command: int, change: Change) -> list[Row]:
        def cells(row: dict[int, Any], omit: Any = lambda column: False) -> list[Any]:
            pairs = zip(self.captured, self.table.columns[5:], strict=False)
            return [None if c.computed or omit(c) else self._copy(row.get(c.id), c.type, own.type) for c, own in pairs]

        def entry(operation: int, bits: list[bool], cells: list[Any]) -> Row:
            mask = sum(bit << place for place, bit in enumerate(bits)).to_bytes((len(bits) + 7) // 8, "big")
            return [lsn_bytes(commit), None, lsn_bytes(change.seqval), operation, mask, *cells, command]

        def legacy(column: Column) -> bool:
            return column.type.name in types.LEGACY

        old, new = change.old, change.new
        if not (old and new):
            return [
                entry(INSERT if new else DELETE, [True] * len(self.captured), cells(new) if new else cells(old, legacy))
            ]
        bits = [before != after for before, after in zip(cells(old), cells(new), strict=True)]
        before = cells(
            old, lambda column: legacy(column) or (column.type.large and old.get(column.id) == new.get(column.id))
        )
        return [entry(BEFORE, bits, before), entry(AFTER, bits, cells(new))] if any(bits) else []


@dataclass
class Change:
    instances: list[Instance]
    seqval: int
    old: dict[int, Any]
    new: dict[int, Any]


@dataclass
class Ddl:
    instances: list[Instance]
    command: str
    retyped: Column | None
    time: int


@dataclass
class Scan:
    """One pass of the capture job."""

    id: int
    time: int
    error: SqlError | None = None


@dataclass(eq=False)
class Cdc:
    database: Database
    mapping: Table
    history: Table
    instances: dict[str, Instance] = field(default_factory=dict)
    log: list[tuple[int, int, list[Change | Ddl]]] = field(default_factory=list)
    last_lsn: int = 0x0000002B_000005F8_0000
    max_lsn: bytes | None = None
    running: bool = True
    polling_interval: int = 0
    retention_minutes: int = 4320
    commit_times: dict[bytes, int] = field(default_factory=dict)
    # The job reads only what every secondary replica has.
    awaits_secondary: bool = False
    has_job: bool = True
    # The last ones since the server started.
    scans: list[Scan] = field(default_factory=list)
    next_scan: float = 0.0
    next_idle_entry: float = 0.0

    @classmethod
    def enable(cls, server: Server, database: Database) -> Cdc:
        database.schemas["cdc"] = (next(server.store.ids), "cdc")
        times = [("tran_begin_time", DATETIME), ("tran_end_time", DATETIME)]
        mapping = [("start_lsn", LSN), *times, ("tran_id", sql_type("varbinary", 10)), ("tran_begin_lsn", LSN)]
        history = [("source_object_id", INT), ("object_id", INT), ("required_column_update", BIT)]
        history += [("ddl_command", types.TEXT), ("ddl_lsn", LSN), ("ddl_time", DATETIME)]
        return cls(
            database,
            _own_table(server, database, "lsn_time_mapping", mapping),
            _own_table(server, database, "ddl_history", history),
            polling_interval=server.polling_interval,
        )

    def of(self, table: Table) -> list[Instance]:
        return [instance for instance in self.instances.values() if instance.source is table]

    def min_lsn(self, name: str) -> bytes | None:
        instance = self.instances.get(name.lower())
        return lsn_bytes(0) if instance is None else lsn_bytes(instance.start) if instance.scanned else None

    def next_lsn(self, step: int = 1) -> int:
        self.last_lsn += step
        return self.last_lsn

    def add_instance(self, server: Server, source: Table, name: str, captured: list[Column]) -> Instance:
        own = [("__$start_lsn", LSN), ("__$end_lsn", LSN), ("__$seqval", LSN), ("__$operation", INT)]
        own += [("__$update_mask", sql_type("varbinary", 128))]
        own += [(c.name, _change_table_type(c)) for c in captured]
        table = _own_table(server, self.database, f"{name}_CT", [*own, ("__$command_id", INT)], order=(0, -1, 2, 3))
        instance = Instance(name, source, table, captured, self.next_lsn(0x8_0000), created=server.next_modification())
        self.instances[name.lower()] = instance
        return instance

    def log_write(
        self,
        transaction: Transaction,
        table: Table,
        rows: tuple[list[Row], list[Row]],
        assigned: set[int] | None,
        most_bytes: int,
    ) -> None:
        if not (instances := self.of(table)):
            return
        old, new = ([{c.id: cell for c, cell in zip(table.columns, row, strict=True)} for row in side] for side in rows)
        captured = {column.id for instance in instances for column in instance.captured}
        for column in [c for c in table.columns if c.id in captured] if most_bytes >= 0 else []:
            written = column.type.large and (assigned is None or column.id in assigned)
            if written and any(len(row[column.id] or "") * (1 + column.type.wide) > most_bytes for row in new):
                raise SqlError(7139, f"Length of LOB data to be replicated exceeds configured maximum {most_bytes}.")
        seqvals = [self.next_lsn() for _ in old or new]
        if assigned and not _is_deferred(table, assigned, old, new):
            changes = [Change(instances, *row) for row in zip(seqvals, old, new, strict=True)]
        else:
            # A pair shares its seqval, so only command ids put all deletes before all inserts.
            changes = [Change(instances, seqval, row, {}) for seqval, row in zip(seqvals, old, strict=False)]
            changes += [Change(instances, seqval, {}, row) for seqval, row in zip(seqvals, new, strict=False)]
        self._append(transaction, list(changes))

    def log_ddl(self, transaction: Transaction, table: Table, command: str, retyped: Column | None, time: int) -> None:
        if instances := self.of(table):
            self._append(transaction, [Ddl(instances, command, retyped, time)])

    def _append(self, transaction: Transaction, entries: list[Change | Ddl]) -> None:
        transaction.log.append((self, entries))
        transaction.steps.append((transaction.log.pop, None))

    def committed(self, entries: list[Change | Ddl], time: int) -> None:
        self.log.append((self.next_lsn(0x8_0003), time, entries))

    def scan(self, server: Server) -> None:
        """One pass of the capture job. It runs under the store's lock, so all change tables move together."""
        self.next_scan = time.monotonic() + self.polling_interval
        scan = Scan(self.scans[-1].id + 1 if self.scans else 1, int(store(server.now(), DATETIME)))
        self.scans = [*self.scans[1 - KEPT_SCANS :], scan]
        if self.awaits_secondary:
            return
        fresh = [instance for instance in self.instances.values() if not instance.scanned]
        if not self.log and (fresh or time.monotonic() > self.next_idle_entry):
            self.committed([], scan.time)
        for done, (commit, at, entries) in enumerate(self.log):
            try:
                self._try_conversions(server, entries)
            except SqlError as error:
                scan.error, self.log = error, self.log[done:]
                return
            pending: dict[Instance, list[Row]] = {}
            for command, entry in enumerate(entries, 1):
                for instance in filter(lambda i: self.instances.get(i.name.lower()) is i, entry.instances):
                    if isinstance(entry, Change):
                        pending.setdefault(instance, []).extend(instance.rows(commit, command, entry))
                    else:
                        server.store.append(instance.table, pending.pop(instance, []))
                        self._follow_ddl(server, instance, entry, commit)
            for instance, rows in pending.items():
                server.store.append(instance.table, rows)
            self.max_lsn = lsn_bytes(commit)
            self.commit_times[self.max_lsn] = at
            server.store.append(
                self.mapping, [[self.max_lsn, at, at, self.max_lsn[4:] if entries else b"\0", self.max_lsn]]
            )
            self.next_idle_entry = time.monotonic() + IDLE_ENTRY_SECONDS
        self.log.clear()
        for instance in fresh:
            instance.scanned = True
            server.catalog_version += 1

    def _try_conversions(self, server: Server, entries: list[Change | Ddl]) -> None:
        """Fails if a change table has a value that a column's new type does not hold. Every later scan then does."""
        for ddl in entries:
            if isinstance(ddl, Change) or not (new := ddl.retyped):
                continue
            for instance in filter(lambda i: self.instances.get(i.name.lower()) is i, ddl.instances):
                for captured, own in zip(instance.captured, instance.table.columns[5:], strict=False):
                    if captured.id == new.id:
                        for (stored,) in server.store.sqlite.execute(f"SELECT {own.slot} FROM t{instance.table.id}"):
                            convert(stored, own.type, new.type)

    def _follow_ddl(self, server: Server, instance: Instance, ddl: Ddl, commit: int) -> None:
        table, new = instance.table, ddl.retyped
        place = next((at for at, column in enumerate(instance.captured) if new and column.id == new.id), None)
        if new and place is not None:
            old = table.columns[5 + place]
            server.store.rewrite(table, old.slot, old.slot, lambda stored: convert(stored, old.type, new.type, True))
            table.columns = [replace(old, type=new.type) if column is old else column for column in table.columns]
            instance.captured[place] = replace(instance.captured[place], type=new.type)
            server.catalog_version += 1
        entry = [instance.source.id, table.id, int(place is not None), ddl.command, lsn_bytes(commit), ddl.time]
        server.store.append(self.history, [entry])

    def clean_up(self, server: Server, instances: list[Instance], low_water_mark: bytes) -> None:
        for instance in instances:
            instance.start = max(instance.start, int.from_bytes(low_water_mark, "big"))
        oldest = min(instance.start for instance in self.instances.values())
        for table, start in [*((instance.table, instance.start) for instance in instances), (self.mapping, oldest)]:
            server.store.sqlite.execute(
                f"DELETE FROM t{table.id} WHERE {table.columns[0].slot} < ?", [lsn_bytes(start)]
            )


def _change_table_type(column: Column) -> SqlType:
    if column.identity and column.type.precision < 19:
        return INT if column.type.family == "integer" else BIGINT
    return sql_type("binary", 8) if column.type.name == "timestamp" else column.type


def _own_table(
    server: Server, database: Database, name: str, columns: list[Any], order: tuple[int, ...] = (0,)
) -> Table:
    table = server.new_table(database, "cdc", name, columns)
    table.shipped = True
    database.add(table)
    server.store.index(table, [table.columns[place] for place in order])
    return table


def _is_deferred(table: Table, assigned: set[int], old: list[dict[int, Any]], new: list[dict[int, Any]]) -> bool:
    """Whether the server logs an update as deletes and inserts."""
    if len(old) > 1 and any(index.unique and not assigned.isdisjoint(index.columns) for index in table.indexes):
        return True

    def key(row: dict[int, Any]) -> list[Any]:
        columns = table.pick(table.primary_key.columns) if table.primary_key else []
        return [row[c.id].lower().rstrip(" ") if c.type.ordering == "case_blind" else row[c.id] for c in columns]

    return any(key(before) != key(after) for before, after in zip(old, new, strict=True))
