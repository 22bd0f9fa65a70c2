"""Rows and transactions. SQLite has one writer, so concurrency comes from row versions kept in it.

A row's `born` and `died` hold a commit number, or minus the id of the open transaction that wrote them.
Statements run one at a time under `Store.lock`, which a statement gives up while it waits for another.
"""

from __future__ import annotations

import itertools
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import SqlError
from .catalog import Column, Table

Row = Sequence[Any]
VISIBLE = "(born BETWEEN 0 AND :seen OR born = :own) AND (died IS NULL OR died > :seen OR (died < 0 AND died <> :own))"
# SQLite rereads its whole schema for each added column, which is slow among a thousand tables.
SPARE_SLOTS = [f"s{number}" for number in range(4)]
CONFLICTING_LOCKS = {"read": ("exclusive",), "write": ("shared", "exclusive"), "shared": ("write", "exclusive")}


@dataclass(eq=False)
class Transaction:
    id: int
    snapshot: int | None = None
    open: bool = True
    waiting_for: Transaction | None = None
    locks: dict[int | str, set[str]] = field(default_factory=dict)
    # The tables that it creates, alters or drops, by id, each with its database.
    altered: dict[int, Any] = field(default_factory=dict)
    # Each step's way back, and what its commit has to do.
    steps: list[tuple[Callable[[], object], Callable[[], object] | None]] = field(default_factory=list)
    # What CDC will read from the log, by database.
    log: list[tuple[Any, Any]] = field(default_factory=list)

    def undo_to(self, count: int) -> None:
        while len(self.steps) > count:
            self.steps.pop()[0]()


class Blocked(Exception):
    """The statement is to be undone, and tried again once the other transaction has ended."""

    def __init__(self, by: Transaction) -> None:
        self.by = by


def _by(key: Callable[[str], Any]) -> Callable[[str, str], int]:
    def compare(one: str, other: str) -> int:
        left, right = key(one), key(other)
        return (left > right) - (left < right)

    return compare


class Store:
    def __init__(self) -> None:
        self.lock = threading.Condition()
        self.sqlite = sqlite3.connect(":memory:", check_same_thread=False, isolation_level=None)
        self.sqlite.create_collation("case_blind", _by(lambda text: text.rstrip(" ").lower()))
        self.sqlite.create_collation(
            "dictionary", _by(lambda text: (text.rstrip(" ").lower(), text.rstrip(" ").swapcase()))
        )
        self.sqlite.create_collation("instant", _by(lambda text: text[:19]))
        self.sqlite.create_function("call", -1, self._call, deterministic=True)
        self.sqlite.create_function("call_each_time", -1, self._call)
        self.sqlite.create_window_function("fold", 2, lambda: Fold(self._call))  # type: ignore[arg-type, return-value]
        self.last_commit = 0
        self.ids = itertools.count(1000)
        self.transactions: dict[int, Transaction] = {}
        self._last_row = 0
        self._spare: dict[int, list[str]] = {}
        self._dead: list[tuple[int, Table, list[int]]] = []
        self._functions: Sequence[Callable[..., Any]] = ()
        self._failure: Exception | None = None

    def _call(self, function: int, *arguments: Any) -> Any:
        try:
            return self._functions[function](*arguments)
        except Exception as failure:
            # SQLite would hide it behind an error of its own.
            self._failure = failure
            raise

    def select(self, sql: str, transaction: Transaction, functions: Sequence[Callable[..., Any]] = ()) -> list[Any]:
        self._functions, self._failure = functions, None
        seen = self.last_commit if transaction.snapshot is None else transaction.snapshot
        try:
            return self.sqlite.execute(sql, {"seen": seen, "own": -transaction.id}).fetchall()
        except sqlite3.OperationalError as error:
            raise self._failure or error from None

    def create(self, table: Table) -> None:
        slots = "".join(f", {column.slot}" for column in table.columns)
        self.sqlite.execute(
            f"CREATE TABLE t{table.id} (id INTEGER PRIMARY KEY, born, died{slots}, {', '.join(SPARE_SLOTS)})"
        )
        self._spare[table.id] = list(SPARE_SLOTS)

    def drop(self, table: Table) -> None:
        self.sqlite.execute(f"DROP TABLE IF EXISTS t{table.id}")
        self._dead = [dead for dead in self._dead if dead[1] is not table]

    def add_slot(self, table: Table) -> str:
        if self._spare.get(table.id):
            return self._spare[table.id].pop()
        slot = f"n{next(self.ids)}"
        self.sqlite.execute(f"ALTER TABLE t{table.id} ADD {slot}")
        return slot

    def index(self, table: Table, columns: list[Column]) -> None:
        keys = ", ".join(f"{column.slot} COLLATE {column.type.ordering}" for column in columns)
        self.sqlite.execute(f"CREATE INDEX i{next(self.ids)} ON t{table.id} ({keys})")

    def append(self, table: Table, rows: list[Row], born: int = 0) -> range:
        """Without `born`, every transaction sees the rows at once."""
        ids = range(self._last_row + 1, self._last_row + 1 + len(rows))
        self._last_row += len(rows)
        slots = [column.slot for column in table.columns]
        sql = f"INSERT INTO t{table.id} (id, born, {', '.join(slots)}) VALUES (?, {born}{', ?' * len(slots)})"
        self._many(sql, ((id, *row) for id, row in zip(ids, rows, strict=True)))
        return ids

    def _many(self, sql: str, rows: Iterable[Row]) -> None:
        self.sqlite.execute("BEGIN")
        self.sqlite.executemany(sql, rows)
        self.sqlite.execute("COMMIT")

    def rewrite(self, table: Table, source: str, target: str, change: Callable[[Any], Any]) -> None:
        """Fills one slot from another in every version of every row."""
        rows = self.sqlite.execute(f"SELECT {source}, id FROM t{table.id}").fetchall()
        self._many(f"UPDATE t{table.id} SET {target} = ? WHERE id = ?", [(change(value), id) for value, id in rows])

    def insert(self, table: Table, rows: list[Row], transaction: Transaction) -> range:
        ids = self.append(table, rows, -transaction.id)
        these = f"WHERE id >= {ids.start} AND id < {ids.stop}"
        transaction.steps.append(
            (
                lambda: self.sqlite.execute(f"DELETE FROM t{table.id} {these}"),
                lambda: self.sqlite.execute(f"UPDATE t{table.id} SET born = ? {these}", [self.last_commit]),
            )
        )
        return ids

    def wait_for_writers(self, table: Table, transaction: Transaction) -> None:
        for (died,) in self.sqlite.execute(f"SELECT DISTINCT died FROM t{table.id} WHERE died < 0").fetchall():
            self.wait_for_writer(died, transaction)

    def delete(self, table: Table, ids: list[int], transaction: Transaction) -> None:
        for id in ids:
            (died,) = self.sqlite.execute(f"SELECT died FROM t{table.id} WHERE id = ?", [id]).fetchone()
            self.wait_for_writer(died, transaction)
            if died is not None:
                raise SqlError(3960, "Snapshot isolation transaction aborted due to update conflict.")

        def mark(died: int | None) -> None:
            self._many(f"UPDATE t{table.id} SET died = ? WHERE id = ?", ((died, id) for id in ids))

        def commit() -> None:
            mark(self.last_commit)
            self._dead.append((self.last_commit, table, ids))

        mark(-transaction.id)
        transaction.steps.append((lambda: mark(None), commit))

    def wait_for_writer(self, stamp: int | None, transaction: Transaction) -> None:
        if stamp is not None and stamp < 0 and -stamp != transaction.id:
            raise Blocked(self.transactions[-stamp])

    def acquire(self, resource: int | str, mode: str, transaction: Transaction) -> None:
        """A read lock ends with its statement, and the others with the transaction."""
        for other in self.transactions.values():
            held = other.locks.get(resource) if other is not transaction else None
            if held and not held.isdisjoint(CONFLICTING_LOCKS.get(mode, held)):
                raise Blocked(other)
        if mode != "read":
            transaction.locks.setdefault(resource, set()).add(mode)

    def wait(
        self, transaction: Transaction, other: Transaction, deadline: float | None, gone: Callable[[], bool]
    ) -> None:
        waiter: Transaction | None = other
        while waiter and (waiter := waiter.waiting_for):
            if waiter is transaction:
                raise SqlError(1205, "Transaction was deadlocked and has been chosen as the deadlock victim.", 13)
        transaction.waiting_for = other
        try:
            has_time = deadline is None or time.monotonic() < deadline
            while not self.lock.wait_for(lambda: not other.open, 0.05 if has_time else 0):
                if gone():
                    raise ConnectionAbortedError
                if deadline is not None and time.monotonic() > deadline:
                    raise SqlError(1222, "Lock request time out period exceeded.")
        finally:
            transaction.waiting_for = None

    def begin(self) -> Transaction:
        transaction = Transaction(next(self.ids))
        self.transactions[transaction.id] = transaction
        return transaction

    def end(self, transaction: Transaction, commit: bool) -> None:
        if not commit:
            transaction.undo_to(0)
        self.last_commit += 1
        for _, finish in transaction.steps:
            if finish:
                finish()
        transaction.open = False
        del self.transactions[transaction.id]
        snapshots = [other.snapshot for other in self.transactions.values() if other.snapshot is not None]
        while self._dead and self._dead[0][0] <= min(snapshots, default=self.last_commit):
            _, table, ids = self._dead.pop(0)
            self._many(f"DELETE FROM t{table.id} WHERE id = ?", ((id,) for id in ids))
        self.lock.notify_all()


class Fold:
    """An aggregate that hands the values that are not NULL to a Python function."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self.call, self.function = call, 0
        self.values: list[Any] = []

    def step(self, function: int, value: Any) -> None:
        self.function = function
        self.values += [] if value is None else [value]

    def finalize(self) -> Any:
        return self.call(self.function, self.values) if self.values else None

    value = finalize
