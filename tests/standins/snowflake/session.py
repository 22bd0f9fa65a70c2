"""One login's statements and transaction."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import duckdb
import pyarrow as pa
import sqlglot
from sqlglot import exp
from sqlglot.errors import SqlglotError
from sqlglot.optimizer.normalize_identifiers import normalize_identifiers

from . import commands, definitions, grants, ownership, policies, stages, streams, writes
from .account import Account, Name, Table, Transaction, owner, quoted
from .columns import Column
from .errors import Refusal, missing
from .results import Result, kind_in_duckdb, status
from .roles import Role
from .syntax import match, parts
from .translate import declared_kinds, to_duckdb

# Those that the stand-in reads by pattern, and not with sqlglot.
OWN_STATEMENTS = commands.STATEMENTS | stages.STATEMENTS | grants.STATEMENTS | streams.STATEMENTS | policies.STATEMENTS
FAILURES: dict[type[Exception], tuple[str, str]] = {
    duckdb.ConstraintException: ("100072", "22000"),
    duckdb.ConversionException: ("100038", "22018"),
    duckdb.InvalidInputException: ("100078", "22000"),
    duckdb.OutOfRangeException: ("100046", "22003"),
    duckdb.BinderException: ("000904", "42000"),
    duckdb.TransactionException: ("000625", "57014"),
}


class Session:
    def __init__(self, account: Account, database: str | None, schema: str, parameters: dict[str, Any]) -> None:
        self.account, self.database, self.schema = account, database, schema
        self.parameters: dict[str, Any] = {"AUTOCOMMIT": True, "LOCK_TIMEOUT": 43_200} | parameters
        self.cursor = account.fake.connect().cursor()
        self.duck: duckdb.DuckDBPyConnection = self.cursor._duck_conn
        # Given a database, fakesnow would search the whole catalog for it twice.
        if database:
            self.duck.execute(f"USE {quoted((database, 'main'))}")
        self.temporary: dict[Name, Table] = {}
        self.transaction: Transaction | None = None
        # Those of the last statement that was translated.
        self.tables_read: list[Table] = []
        self.id, self.role, self.warehouse = next(account.ids), Role(account), ""
        self.busy = threading.RLock()
        self.cancelled = self.used_warehouse = False

    def open_another(self, database: str, schema: str) -> Session:
        return Session(self.account, database, schema, {})

    def close(self) -> None:
        self.cancelled = True
        with self.busy:
            self._end("ROLLBACK")
            for table in self.temporary.values():
                self.duck.execute(f"DROP TABLE IF EXISTS {quoted(table.stored_as)}")
            self.temporary.clear()
            self._publish_ddl()

    @contextlib.contextmanager
    def acting_as(self, role: str) -> Iterator[None]:
        """Views and tasks run with the privileges of their owner."""
        own, self.role = self.role, Role(self.account, role)
        try:
            yield
        finally:
            self.role = own

    def require(self, privilege: str, table: Name) -> None:
        if table not in self.temporary and table[1] != "INFORMATION_SCHEMA":
            self.role.require(privilege, "TABLE", table)

    def _publish_ddl(self) -> None:
        with self.account.lock:
            fresh = self.account.fresh_ddl
            self.account.fresh_ddl = {name: ddl for name, ddl in fresh.items() if ddl.author is not self}

    def qualified(self, name: Name, length: int = 3) -> Name:
        if len(name) < length and self.database is None:
            raise Refusal("090105", "This session does not have a current database.", "22000")
        return (self.database or "", self.schema)[: length - len(name)] + name

    def name_of(self, node: Any, length: int = 3) -> Name:
        return self.qualified(tuple(part.name for part in node.parts), length)

    def table(self, name: Name) -> Table:
        if name[1] == "INFORMATION_SCHEMA":
            return definitions.information_schema(self, name)
        if (table := self.temporary.get(name) or self.account.tables.get(name)) is None:
            raise missing("Table", name) if name[:2] in self.account.schemas else missing("Schema", name[:2])
        if name not in self.temporary:
            self.role.require_visible("TABLE", name)
        return table

    def count(self, table: Table) -> int:
        return int(self.duck.execute(f"SELECT COUNT(*) FROM {quoted(table.stored_as)}").fetchall()[0][0])

    def has_data(self, name: str) -> bool:
        """Saying no keeps a stream fresh."""
        stream = self.table(self.qualified(parts(name)))
        if self.account.is_stale(stream) or self.count(stream):
            return True
        stream.read_at = self.account.now()
        return False

    def lend(self, name: str, columns: list[Column], rows: list[Any]) -> Table:
        arrays = [
            pa.array([row[at] for row in rows], pa.int64() if c.kind.name == "NUMBER" else pa.string())
            for at, c in enumerate(columns)
        ]
        self.duck.register(f"lent_{name}", pa.table(arrays, [column.name for column in columns]))
        return Table(("temp", "main", f"lent_{name}"), columns)

    @staticmethod
    def parse(sql: str) -> exp.Expr:
        try:
            statements = [statement for statement in sqlglot.parse(sql, read="snowflake") if statement]
        except SqlglotError as error:
            raise Refusal("001003", f"SQL compilation error:\n{error}") from None
        if len(statements) != 1:
            raise Refusal(
                "000008",
                f"Actual statement count {len(statements)} did not match the desired statement count 1.",
                "0A000",
            )
        return normalize_identifiers(statements[0], dialect="snowflake")

    def run(self, sql: str) -> Result:
        with self.busy:
            self.cancelled = self.used_warehouse = False
            try:
                with self._as_task_owner(sql):
                    return self._run(sql.strip().removesuffix(";"))
            except (duckdb.Error, Refusal) as error:
                # DuckDB cannot undo one statement alone, so this is TRANSACTION_ABORT_ON_ERROR for all.
                if (
                    isinstance(error, duckdb.Error)
                    or error.state[:2] != "42"
                    or self.parameters.get("TRANSACTION_ABORT_ON_ERROR")
                ):
                    self._end("ROLLBACK")
                if isinstance(error, Refusal):
                    raise
                code, state = FAILURES.get(type(error), ("001003", "42000"))
                if "duplicate object attribute" in str(error):
                    code, state = "100069", "22P02"
                raise Refusal(code, str(error).partition("\n\nLINE")[0], state) from None

    def _as_task_owner(self, sql: str) -> contextlib.AbstractContextManager[None]:
        """A task's run is known by its text, which is the very object that the task holds."""
        task = next((task for task in list(self.account.tasks.values()) if task.body is sql), None)
        if task is None:
            return contextlib.nullcontext()
        Role(self.account, owner(task.grants)).require_to_run_tasks(task.warehouse)
        self.warehouse = self.warehouse or task.warehouse
        return self.acting_as(owner(task.grants))

    def _run(self, sql: str) -> Result:
        return ownership.run_as_permitted(self, sql, self._dispatch)

    def _dispatch(self, sql: str) -> Result:
        for pattern, handler in OWN_STATEMENTS.items():
            if found := match(pattern, sql):
                return handler(self, *found.groups())
        node = self.parse(sql)
        if isinstance(node, exp.Query):
            result = self.query(node)
            self.used_warehouse |= not _needs_only_metadata(node) or any(table.source for table in self.tables_read)
            if self.used_warehouse:
                self.role.require_warehouse(self.warehouse)
            return result
        if isinstance(node, exp.TruncateTable):
            writes.write(self, exp.delete(node.expressions[0]), {"TRUNCATE"})
            return status()
        if isinstance(node, (exp.Insert, exp.Update, exp.Delete, exp.Merge)):
            return writes.write(self, node, writes.privileges_to_run(node))
        if not isinstance(node, (exp.Create, exp.Drop, exp.Alter)):
            raise Refusal("001003", f"SQL compilation error:\nsyntax error, or the stand-in does not know: {sql[:60]}")
        self._end("COMMIT")
        node.meta["statement"] = sql
        self.used_warehouse |= node.find(exp.Select) is not None and node.args.get("kind") != "VIEW"
        with self.account.lock:
            definitions.note_fresh_ddl(self, node)
            result = getattr(definitions, node.key)(self, node)
        return result

    def query(self, node: exp.Expr, describe_only: bool = False) -> Result:
        sql = to_duckdb(self, node)
        answer = self.duck.execute(f"SELECT * FROM ({sql}) LIMIT 0" if describe_only else sql)
        columns, rows = [(name, kind_in_duckdb(str(kind))) for name, kind, *_ in answer.description], answer.fetchall()
        if describe_only or any(kind.name == "VARCHAR" for _, kind in columns):
            for place, declared in enumerate(declared_kinds(self, node)[: len(columns)]):
                if declared and (declared.held_as_text or declared.name == columns[place][1].name == "VARCHAR"):
                    columns[place] = (columns[place][0], declared)
        return Result(columns, rows, "select")

    def wait_for_lock(self, table: Table) -> None:
        def free() -> bool:
            return self.cancelled or not any(
                table in t.locks for t in self.account.transactions.values() if t.session is not self
            )

        with self.account.lock:
            if not self.account.lock.wait_for(free, int(self.parameters["LOCK_TIMEOUT"])) or self.cancelled:
                raise Refusal(
                    "000625", "Statement was aborted while it waited for another transaction's lock.", "57014"
                )

    def _begin(self, name: str | None) -> Result:
        with self.account.lock:
            if self.transaction is None:
                self.transaction = Transaction(next(self.account.ids), parts(name)[0] if name else "", self)
                self.account.transactions[self.transaction.id] = self.transaction
        return status()

    def _end(self, verb: str) -> Result:
        transaction, self.transaction = self.transaction, None
        if transaction:
            try:
                for stream in transaction.consumed if verb.upper() == "COMMIT" else []:
                    self.duck.execute(f"DELETE FROM {quoted(stream.stored_as)}")
                    stream.read_at = self.account.now()
                if transaction.writing:
                    self.duck.execute(verb)
                    self._publish_ddl()
            finally:
                with self.account.lock:
                    del self.account.transactions[transaction.id]
                    self.account.lock.notify_all()
        return status()

    def cancel(self) -> None:
        with self.account.lock:
            self.cancelled = True
            self.account.lock.notify_all()


def _needs_only_metadata(query: exp.Expr) -> bool:
    """Snowflake answers a bare COUNT, MIN or MAX of a whole table without a warehouse."""
    bare = all(isinstance(item.unalias(), (exp.Count, exp.Max, exp.Min)) for item in query.expressions)
    return not query.find(exp.Table) or (
        bare and not query.find(exp.Where, exp.Group, exp.Join, exp.Subquery, exp.Union)
    )
