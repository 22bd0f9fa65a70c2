"""One connection: its options, variables and transaction, and the flow of a batch."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .. import types
from ..convert import convert, store
from ..errors import SqlError, not_modelled
from ..syntax.statements import StatementParser, parse
from ..syntax.tokens import Node
from ..types import INT, SqlType
from . import ddl, dml, procedures
from .administration import Administration
from .catalog import Database, Table, User
from .cdc import DATETIME
from .queries import Compiler
from .scope import Scope, Value
from .server import Server
from .store import Blocked, Transaction

Arguments = list[tuple[str | None, Value]]

COUNTED = {"select": dml.select, "insert": dml.insert, "update": dml.update, "delete": dml.delete}
DEFINING = {"create_table": ddl.create_table, "alter_table": ddl.alter_table, "drop_table": ddl.drop_table}
ROLE_RIGHTS = {"db_datareader": ("SELECT",), "db_datawriter": ("INSERT", "UPDATE", "DELETE")}
ROLE_RIGHTS["db_ddladmin"] = ("ALTER", "CREATE TABLE", "CREATE SCHEMA")
OPTIONS: dict[str, Any] = {
    "XACT_ABORT": "OFF",
    "NOCOUNT": "OFF",
    "LOCK_TIMEOUT": -1,
    "ISOLATION": "READ COMMITTED",
    "TEXTSIZE": 0,
    "IMPLICIT_TRANSACTIONS": "OFF",
}
# The stand-in always behaves as if these were on.
ALWAYS_ON = (
    "ANSI_NULLS",
    "ANSI_PADDING",
    "ANSI_WARNINGS",
    "ARITHABORT",
    "CONCAT_NULL_YIELDS_NULL",
    "QUOTED_IDENTIFIER",
)


class BatchEnded(Exception):
    pass


class Session:
    def __init__(self, server: Server, login: str, database: Database, application: str = "") -> None:
        self.is_working = False
        self.application, self.id = application, next(server.store.ids) % 30_000
        self.server, self.store, self.login, self.database = server, server.store, login.lower(), database
        self.is_admin = self.login == server.admin
        self.hang_up: Callable[[], None] = lambda: None
        self.client_is_gone: Callable[[], bool] = lambda: False
        # What the client is to be sent.
        self.output: list[tuple[Any, ...]] = []
        self.options = dict(OPTIONS)
        self.variables: dict[str, Value] = {}
        self.temporary = Database(2, "tempdb")
        self.made_temporary: list[Table] = []
        # `inserted` and `deleted`, while a trigger runs.
        self.pseudo: dict[str, Table] = {}
        self.identity_insert: Table | None = None
        self.last_identity: int | None = None
        self.bulk: Node | None = None
        self.transaction: Transaction | None = None
        self.current = Transaction(0)
        self.savepoints: dict[str, int] = {}
        self.depth = self.row_count = self.aliases = 0
        self.unchecked_reads = False
        server.sessions.add(self)

    def close(self) -> None:
        self.end_transaction(commit=False)
        for table in list(self.temporary.tables.values()):
            self.server.drop_table(table)
        self.server.sessions.discard(self)

    def locate(self, name: list[str]) -> tuple[Database, str]:
        database = self.server.database(name[-3]) if len(name) > 2 else self.database
        return database, (name[-2] if len(name) > 1 else "") or "dbo"

    def find_table(self, name: list[str]) -> Table | None:
        if len(name) == 1 and name[0].lower() in self.pseudo:
            return self.pseudo[name[0].lower()]
        if name[-1].startswith(("#", "@")):
            return self.temporary.find("dbo", name[-1])
        if len(name) > 2 and name[-3].lower() not in self.server.databases:
            return None
        database, schema = self.locate(name)
        return database.find(schema, name[-1])

    def table(self, name: list[str]) -> Table:
        if (table := self.find_table(name)) is None:
            raise SqlError(208, f"Invalid object name '{'.'.join(name)}'.")
        return table

    def create_table(self, name: list[str], columns: list[tuple[str, SqlType]]) -> Table:
        self.server.catalog_version += 1
        return ddl.new_table(self, name, columns)

    def may(self, database: Database, right: str, schema: str = "", table: int = 0) -> bool:
        user = database.users.get(self.login, User())
        if self.is_admin or database is self.temporary or "db_owner" in user.roles:
            return True
        by_role = any(right in ROLE_RIGHTS.get(role, ()) for role in user.roles)
        owns_schema = bool(schema) and ("CONTROL", schema.lower()) in user.grants
        return by_role or owns_schema or any((right, on) in user.grants for on in ("", schema.lower(), table))

    def may_see(self, table: Table) -> bool:
        rights = ("SELECT", "INSERT", "UPDATE", "DELETE", "ALTER", "VIEW DEFINITION")
        return any(self.may(table.database, right, table.schema, table.id) for right in rights)

    def require(
        self, database: Database, right: str, schema: str = "", table: Table | None = None, error: int = 229
    ) -> None:
        if not self.may(database, right, schema, table.id if table else 0):
            where = (
                f"on the object '{table.name}', database '{database.name}', schema '{schema}'"
                if table
                else f"in database '{database.name}'"
            )
            raise SqlError(error, f"The {right} permission was denied {where}.", 14)

    def read(self, table: Table, lock: str) -> None:
        if not self.unchecked_reads:
            self.require(table.database, "SELECT", table.schema, table)
        self.store.acquire(table.id, lock, self.current)
        if (
            self.options["ISOLATION"] == "SNAPSHOT"
            and self.current.snapshot is None
            and table.database is not self.temporary
        ):
            if not table.database.allows_snapshots:
                raise SqlError(3952, f"Snapshot isolation is not allowed in database '{table.database.name}'.")
            self.current.snapshot = self.store.last_commit

    def modify(self, table: Table, right: str, lock: str = "write") -> None:
        self.require(table.database, right, table.schema, table)
        self.store.acquire(table.id, lock, self.current)
        if right == "ALTER":
            self.current.altered[table.id] = table.database

    def has_role(self, role: str) -> bool:
        roles = self.database.users.get(self.login, User()).roles
        return self.is_admin or not roles.isdisjoint(("db_owner", role.lower()))

    def variable(self, name: str) -> Value:
        own = {"@@rowcount": self.row_count, "@@trancount": self.depth, "@@lock_timeout": self.options["LOCK_TIMEOUT"]}
        own["@@spid"] = self.id
        if name.lower() in own:
            return Value(INT, None, own[name.lower()])
        if name.lower() == "@@version":
            return Value(types.TEXT, None, "Stand-in for Microsoft SQL Server 2022")
        if name.lower() not in self.variables:
            raise SqlError(137, f'Must declare the scalar variable "{name}".', 15)
        return self.variables[name.lower()]

    def assign(self, name: str, value: Value) -> None:
        old = self.variable(name)
        self.variables[name.lower()] = replace(
            old, constant=convert(value.constant, value.type, old.type, explicit=True)
        )

    def evaluate(self, node: Node) -> Value:
        compiler = Compiler(self)
        value = compiler.value(node, Scope())
        return Value(value.type, None, compiler.evaluate(value))

    def begin_transaction(self) -> None:
        self.depth += 1
        if self.transaction is None:
            self.transaction = self.store.begin()
            self.output.append(("begin", self.transaction.id))

    def end_transaction(self, commit: bool) -> None:
        if self.transaction:
            self.output.append(("commit" if commit else "rollback", self.transaction.id))
            self._finish(self.transaction, commit)
            self.server.catalog_version += not commit
        self.transaction, self.depth, self.savepoints = None, 0, {}

    def _finish(self, transaction: Transaction, commit: bool) -> None:
        self.store.end(transaction, commit)
        for cdc in {cdc for cdc, _ in transaction.log}:
            entries = [entry for own, some in transaction.log if own is cdc for entry in some]
            if entries:
                cdc.committed(entries, store(self.server.now(), DATETIME))

    def atomically(self, work: Callable[[], Any]) -> Any:
        """Does all of the work or none, in the open transaction or in one of its own."""
        timeout = self.options["LOCK_TIMEOUT"]
        deadline = time.monotonic() + timeout / 1000 if timeout >= 0 else None
        explicit = self.transaction
        transaction = explicit or self.store.begin()
        done = len(transaction.steps)
        try:
            while True:
                self.current, self.aliases = transaction, 0
                try:
                    return work()
                except Blocked as blocked:
                    transaction.undo_to(done)
                    self.store.wait(transaction, blocked.by, deadline, self.client_is_gone)
                    transaction.snapshot = transaction.snapshot if explicit else None
        except BaseException:
            transaction.undo_to(done)
            raise
        finally:
            if not explicit:
                self._finish(transaction, commit=True)

    def guarded(self, work: Callable[[], Any]) -> None:
        """Reports an error to the client, and ends as much as the server would."""
        try:
            work()
        except SqlError as error:
            self.output.append(("error", error))
            compile_error = error.severity == 15 or (error.ends_batch and not error.ends_transaction)
            aborts = self.options["XACT_ABORT"] == "ON" and not compile_error and error.number != 266
            if aborts or error.ends_transaction:
                self.end_transaction(commit=False)
            if aborts or error.ends_batch:
                raise BatchEnded from None

    def request(self, work: Callable[[], Any]) -> list[tuple[Any, ...]]:
        """Serves one message of the client, and returns what it is to be sent."""
        with self.store.lock:
            if self not in self.server.sessions:
                raise ConnectionAbortedError
            self.variables = {}
            try:
                self.guarded(work)
            except BatchEnded:
                pass
            output, self.output = self.output, []
            return output

    def run_batch(self, text: str) -> None:
        self._run_all(parse(text))

    def _run_all(self, statements: list[Node]) -> None:
        for statement in statements:
            self.guarded(lambda statement=statement: self._run(statement))  # type: ignore[misc]

    def _run(self, node: Node) -> None:
        reads_nothing = node.kind == "select" and not any(select.sources for select in node.query.selects)
        if self.options["IMPLICIT_TRANSACTIONS"] == "ON" and node.kind in COUNTED and not (self.depth or reads_nothing):
            self.begin_transaction()
        if node.kind in COUNTED:
            self.row_count = self.atomically(lambda: COUNTED[node.kind](self, node))
            self.output.append(("done", node.kind, None if self.options["NOCOUNT"] == "ON" else self.row_count))
        elif node.kind in DEFINING:
            self._define(lambda: DEFINING[node.kind](self, node))
        elif hasattr(Administration, node.kind):
            self._define(lambda: getattr(Administration(self), node.kind)(node))
        else:
            getattr(self, f"_{node.kind}")(node)

    def fire(self, table: Table, verb: str, old: list[Any], new: list[Any]) -> None:
        for trigger in table.triggers:
            if not trigger.enabled or verb not in trigger.verbs or self.pseudo:
                continue
            for name, rows in (("deleted", old), ("inserted", new)):
                columns = [(column.name, column.type) for column in table.columns]
                self.pseudo[name] = self.server.new_table(self.temporary, "dbo", name, columns)
                self.store.append(self.pseudo[name], rows)
            try:
                for statement in trigger.body:
                    COUNTED[statement.kind](self, statement)
            finally:
                while self.pseudo:
                    self.store.drop(self.pseudo.popitem()[1])

    def _define(self, work: Callable[[], Any]) -> None:
        try:
            self.atomically(work)
        finally:
            self.server.catalog_version += 1

    def execute(self, name: list[str], arguments: Arguments) -> None:
        if name[-1].lower() == "sp_executesql":
            declarations = arguments[1][1].constant if len(arguments) > 1 else None
            self.execute_sql(arguments[0][1].constant, declarations, arguments[2:])
        else:
            self._define(lambda: procedures.call(self, name, [(key, value.constant) for key, value in arguments]))

    def execute_sql(self, text: str, declarations: str | None, arguments: Arguments) -> None:
        """Options, temporary tables and variables end with it, and transactions must balance."""
        saved = self.variables, dict(self.options), self.made_temporary, self.identity_insert, self.database
        self.variables, self.made_temporary, depth = {}, [], self.depth
        try:
            if declarations and declarations.strip():
                self._declare(StatementParser(declarations).declarations())
            if len(arguments) != len(self.variables):
                raise SqlError(8178, "The parameterized query expects parameters that were not supplied.")
            for declared, (name, value) in zip(list(self.variables), arguments, strict=True):
                self.assign(name or declared, value)
            self.run_batch(text)
        finally:
            for table in self.made_temporary:
                if table.id in self.temporary.tables and not self.transaction:
                    self.server.drop_table(table)
                elif table.id in self.temporary.tables:
                    self.atomically(lambda table=table: ddl.drop_table(self, Node(names=[[table.name]])))  # type: ignore[misc]
            self.variables, self.options, self.made_temporary, self.identity_insert, self.database = saved
        if self.depth != depth and self.options["IMPLICIT_TRANSACTIONS"] == "OFF":
            raise SqlError(
                266, "Transaction count after EXECUTE indicates a mismatching number of BEGIN and COMMIT statements."
            )

    def _value(self, node: Node) -> Value:
        value: Value = self.atomically(lambda: self.evaluate(node))
        return value

    def _holds(self, node: Node) -> bool:
        return bool(self.atomically(lambda: Compiler(self).holds(node, Scope())))

    def _execute(self, node: Node) -> None:
        self.execute(node.name, [(name, self._value(value)) for name, value in node.arguments])
        if node.status:
            self.assign(node.status, Value(INT, None, 0))

    def _insert_executed(self, node: Node) -> None:
        self._execute(node.call)
        _, columns, rows = self.output.pop()
        table = self.table(node.table)
        cells: list[list[dml.Cell]] = [
            [(cell, kind) for cell, (_, kind) in zip(row, columns, strict=True)] for row in rows
        ]
        self.atomically(lambda: dml.insert_cells(self, table, table.columns, cells))

    def _truncate(self, node: Node) -> None:
        self.atomically(lambda: dml.truncate(self, node))

    def _insert_bulk(self, node: Node) -> None:
        self.table(node.table)
        self.bulk = node

    def _block(self, node: Node) -> None:
        self._run_all(node.statements)

    def _if(self, node: Node) -> None:
        branch = node.then if self._holds(node.condition) else node.otherwise
        self._run_all([branch] if branch else [])

    def _while(self, node: Node) -> None:
        while self._holds(node.condition):
            self._run_all([node.body])

    def _declare(self, node: Node) -> None:
        compiler = Compiler(self)
        for variable in node.variables:
            self.variables[variable.name.lower()] = Value(compiler.text_type(compiler.declared(variable.type)))
            if variable.value:
                self._assign(variable)

    def _assign(self, node: Node) -> None:
        self.assign(node.name, self._value(node.value))

    def _option(self, node: Node) -> None:
        for name in node.names:
            if name not in OPTIONS and not (name in ALWAYS_ON and node.value == "ON"):
                raise not_modelled(f"SET {name} {node.value}")
            self.options[name] = node.value

    def _identity_insert(self, node: Node) -> None:
        table = self.table(node.table)
        self.require(table.database, "ALTER", table.schema, table, error=1088)
        if not any(column.identity for column in table.columns):
            raise SqlError(8106, f"Table '{table.label}' does not have the identity property.")
        if node.on and self.identity_insert not in (None, table):
            raise SqlError(8107, "IDENTITY_INSERT is already ON for another table.")
        self.identity_insert = table if node.on else None if self.identity_insert is table else self.identity_insert

    def _use(self, node: Node) -> None:
        self.database = self.server.database(node.name)
        self.output.append(("database", self.database.name))

    def _print(self, node: Node) -> None:
        value = self._value(node.value)
        self.output.append(("message", convert(value.constant, value.type, types.TEXT) or ""))

    def _throw(self, node: Node) -> None:
        number, message, _ = (self._value(argument).constant for argument in node.arguments)
        self.output.append(("error", SqlError(number, message)))
        if self.options["XACT_ABORT"] == "ON":
            self.end_transaction(commit=False)
        raise BatchEnded

    def _begin(self, node: Node) -> None:
        self.begin_transaction()

    def _open_transaction(self, verb: str, error: int) -> Transaction:
        if self.transaction is None:
            raise SqlError(error, f"The {verb} TRANSACTION request has no corresponding BEGIN TRANSACTION.")
        return self.transaction

    def _commit(self, node: Node) -> None:
        self._open_transaction("COMMIT", 3902)
        self.depth -= 1
        if self.depth == 0:
            self.end_transaction(commit=True)

    def _save(self, node: Node) -> None:
        self.savepoints[node.name] = len(self._open_transaction("SAVE", 628).steps)

    def _rollback(self, node: Node) -> None:
        transaction = self._open_transaction("ROLLBACK", 3903)
        if node.name in self.savepoints:
            transaction.undo_to(self.savepoints[node.name])
        else:
            self.end_transaction(commit=False)
