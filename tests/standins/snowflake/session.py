"""One login's statements and transaction."""

from __future__ import annotations

import contextlib
import io
import re
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import sqlglot
from sqlglot import exp
from sqlglot.errors import SqlglotError
from sqlglot.optimizer.normalize_identifiers import normalize_identifiers

from . import definitions, error_logging, grants, ownership, streams
from .account import Account, Name, Stage, Table, Transaction, owner, quoted
from .columns import Column
from .errors import Refusal, missing
from .results import Result, kind_in_duckdb, status
from .roles import Role
from .syntax import LITERAL, NAME, PART, PLACE, match, parts
from .translate import declared_kinds, to_duckdb

# Statements that sqlglot cannot parse, or that fakesnow would get wrong.
OWN = {
    rf"(?:BEGIN|START)(?: WORK| TRANSACTION)?(?: NAME ({PART}))?": "_begin",
    r"(COMMIT|ROLLBACK)(?: WORK)?": "_end",
    r"SHOW TRANSACTIONS": "_show_transactions",
    r"SELECT SYSTEM\$ABORT_TRANSACTION\((\d+)\)": "_abort",
    rf"SHOW (?:TERSE )?(TABLES|VIEWS|STREAMS|TASKS|SCHEMAS|DATABASES)(?: LIKE ({LITERAL}))?(?: IN (?:(SCHEMA|DATABASE) )?({NAME}))?": "_show",
    rf"SHOW COLUMNS IN SCHEMA ({NAME})": "_show_columns",
    rf"ALTER TABLE ({NAME}) (ADD|DROP) (PRIMARY KEY|UNIQUE) ?(\(.*\))?": "_alter_key",
    rf"DESC(?:RIBE)? (TABLE|VIEW|SCHEMA|STAGE) ({NAME})": "_describe",
    rf"USE (?:(DATABASE|SCHEMA|WAREHOUSE) )?({NAME})": "_use",
    r"ALTER SESSION SET (\w+) ?= ?'?([^']+)'?": "_set",
    rf"ALTER TABLE ({NAME}) SET ERROR_LOGGING ?= ?(TRUE|FALSE)": "_set_error_logging",
    rf"EXECUTE TASK ({NAME}) AWAIT": "_await_task",
    r"SHOW WAREHOUSES": "_show_warehouses",
    rf"ALTER STAGE ({NAME}) SET (FILE_FORMAT.*)": "_set_file_format",
    rf"(REMOVE|LIST) {PLACE}(?: PATTERN ?= ?({LITERAL}))?": "_files",
    rf"COPY INTO ({NAME}) (\(.*?\)) FROM \((SELECT .*) FROM {PLACE}\) (.*)": "_copy",
    rf"(MERGE INTO {NAME} AS T USING \(SELECT [^@]*?|SELECT [^@]*?) FROM {PLACE}(.*)": "_read_files",
}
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

    def stage(self, place: str, privilege: str = "READ") -> tuple[Stage, str]:
        found = re.fullmatch(rf"@({NAME})/?(.*)", self.parse(place).name if place[0] == "'" else place)
        name = self.qualified(parts(found[1])) if found else (place,)
        if not found or name not in self.account.stages:
            raise missing("Stage", name)
        self.role.require(privilege, "STAGE", name)
        return self.account.stages[name], found[2]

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
        for pattern, method in OWN.items():
            if found := match(pattern, sql):
                result: Result = getattr(self, method)(*found.groups())
                return result
        for pattern, handler in (grants.STATEMENTS | streams.STATEMENTS).items():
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
            self._write(exp.delete(node.expressions[0]), {"TRUNCATE"})
            return status()
        if isinstance(node, (exp.Insert, exp.Update, exp.Delete, exp.Merge)):
            return self._write(node, _privileges_to_run(node))
        if not isinstance(node, (exp.Create, exp.Drop, exp.Alter)):
            raise Refusal("001003", f"SQL compilation error:\nsyntax error, or the stand-in does not know: {sql[:60]}")
        self._end("COMMIT")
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

    def _write(self, node: exp.Expr, privileges: set[str]) -> Result:
        """UPDATE, DELETE and MERGE lock their whole table until the transaction ends."""
        table = self.table(name := self.name_of(node.this.find(exp.Table)))
        for privilege in privileges:
            self.require(privilege, name)
        self.role.require_warehouse(self.warehouse)
        sql, alone = to_duckdb(self, node), self.transaction is None and self.parameters["AUTOCOMMIT"]
        self._begin(None)
        assert self.transaction
        self.used_warehouse = True
        self.transaction.consumed |= {read for read in self.tables_read if read.source}
        with self.account.lock:
            if not isinstance(node, exp.Insert):
                self.wait_for_lock(table)
                self.transaction.locks.add(table)
            if not self.transaction.writing:
                self.duck.begin()
                self.transaction.writing = True
        if logs_errors := error_logging.is_on(self, table):
            error_logging.save_rows(self, table)
        if isinstance(node, exp.Merge):
            result = self._merge(node, sql)
        elif isinstance(node, exp.Insert) and (watching := self.account.streams_on(table)):
            self.duck.register("inserted", inserted := self.duck.sql(f"{sql} RETURNING *").to_arrow_table())
            for stream in watching:
                self.duck.execute(f"INSERT INTO {quoted(stream.stored_as)} SELECT * FROM inserted")
            result = Result.of("number of rows inserted", [[len(inserted)]], "insert")
        else:
            result = Result.of(
                f"number of rows {node.key.removesuffix('e')}ed", self.duck.execute(sql).fetchall(), node.key
            )
        if logs_errors:
            nulls = [f"{quoted((column.name,))} IS NULL" for column in table.columns if not column.nullable]
            error_logging.undo_bad_rows(self, table, " OR ".join(["FALSE", *nulls, *_length_tests(table)]), result)
        if not isinstance(node, exp.Delete):
            self._refuse_long_values(table)
            self.refuse_nulls(table, [column for column in table.columns if not column.nullable])
        if alone:
            self._end("COMMIT")
        return result

    def _merge(self, node: exp.Merge, sql: str) -> Result:
        whens = node.args["whens"].expressions
        if (source := node.args["using"]).find(exp.Qualify) and self.qualified(("STAGED$",)) in self.temporary:
            # DuckDB takes minutes to plan a MERGE over a wide window query, so that runs first.
            self.duck.register("staged", self.duck.sql(to_duckdb(self, source.this)).to_arrow_table())
            source.set("this", self.parse("SELECT * FROM STAGED$"))
            sql = to_duckdb(self, node)
        if any(when.args["matched"] for when in whens):
            row = exp.column("rowid", node.this.alias_or_name, quoted=True)
            joined = (
                exp.select("1")
                .from_(node.this)
                .join(exp.Join(this=node.args["using"].copy(), on=node.args["on"].copy()))
            )
            if self.duck.execute(to_duckdb(self, joined.group_by(row).having("COUNT(*) > 1").limit(1))).fetchall():
                raise Refusal("100090", "Duplicate row detected during DML action", "42P18")
        counts = Counter(action for (action,) in self.duck.execute(f"{sql} RETURNING merge_action").fetchall())
        actions = [action for action in ("INSERT", "UPDATE", "DELETE") if action in _merge_actions(node)]
        names = ",".join(f"number of rows {action.lower().removesuffix('e')}ed" for action in actions)
        return Result.of(names, [[counts[action] for action in actions]], "merge")

    def refuse_nulls(self, table: Table, columns: list[Column]) -> None:
        tests = " OR ".join(f"{quoted((column.name,))} IS NULL" for column in columns)
        if tests and self.duck.execute(f"SELECT 1 FROM {quoted(table.stored_as)} WHERE {tests} LIMIT 1").fetchall():
            raise Refusal("100072", "NULL result in a non-nullable column", "22000")

    def _refuse_long_values(self, table: Table) -> None:
        tests = _length_tests(table)
        if (
            tests
            and self.duck.execute(
                f"SELECT 1 FROM {quoted(table.stored_as)} WHERE {' OR '.join(tests)} LIMIT 1"
            ).fetchall()
        ):
            raise Refusal("100078", "String is too long and would be truncated", "22000")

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

    def _show_transactions(self) -> Result:
        return Result.of("id,name,state", [[t.id, t.name, "running"] for t in list(self.account.transactions.values())])

    def _abort(self, id: str) -> Result:
        if (transaction := self.account.transactions.get(int(id))) is None:
            raise Refusal("000610", f"Transaction {id} is not open.", "25000")
        transaction.session.cancel()
        with transaction.session.busy:
            if transaction.session.transaction is transaction:
                transaction.session._end("ROLLBACK")
        return status(f"Aborted transaction id: {id}")

    def cancel(self) -> None:
        with self.account.lock:
            self.cancelled = True
            self.account.lock.notify_all()

    def _show(self, what: str, pattern: str | None, level: str | None, within: str | None) -> Result:
        length = 1 if (level or "").upper() == "DATABASE" or what.upper() == "SCHEMAS" else 2
        name = (
            self.qualified(parts(within), length)
            if within
            else (self.database,)
            if self.database and what.upper() != "DATABASES"
            else ()
        )
        if len(name) == 2 and not self._sees_schema(name):
            raise Refusal(
                "002043", "SQL compilation error:\nObject does not exist, or operation cannot be performed.", "02000"
            )
        with self.account.lock:
            return definitions.show(self, what.upper(), pattern and self.parse(pattern).name, name)

    def _sees_schema(self, name: Name) -> bool:
        return name in self.account.schemas and self.role.sees("SCHEMA", name)

    def _show_columns(self, schema: str) -> Result:
        with self.account.lock:
            return definitions.show_columns(self, self.qualified(parts(schema), 2))

    def _alter_key(self, name: str, verb: str, kind: str, columns: str | None) -> Result:
        self._end("COMMIT")
        table, kind = self.table(self.qualified(parts(name))), kind.split()[0].lower()
        if (verb.upper() == "DROP") != any(column.key == kind for column in table.columns):
            raise Refusal("002002", f"SQL compilation error:\nThe table has no {kind} key to drop, or has one already.")
        named = parts(columns or "") if verb.upper() == "ADD" else ()
        table.columns = [
            replace(c, key=kind if c.name in named else "" if c.key == kind else c.key) for c in table.columns
        ]
        return status()

    def _describe(self, what: str, name: str) -> Result:
        return definitions.describe(
            self, what.upper(), self.qualified(parts(name), 2 if what.upper() == "SCHEMA" else 3)
        )

    def _use(self, what: str | None, name: str) -> Result:
        what, given = (what or "DATABASE").upper(), parts(name)
        target = self.qualified(given, 2) if what == "SCHEMA" else (*given, "PUBLIC")[:2]
        if what == "WAREHOUSE":
            is_usable = self.role.has("USAGE", what, given)
        elif what == "DATABASE":
            is_usable = target in self.account.schemas and self.role.sees(what, target[:1])
        else:
            is_usable = self._sees_schema(target)
        if not is_usable:
            raise Refusal(
                "002043", "SQL compilation error:\nObject does not exist, or operation cannot be performed.", "02000"
            )
        if what == "WAREHOUSE":
            self.warehouse = given[0]
        else:
            self.database, self.schema = target
            self.duck.execute(f"USE {quoted((target[0], 'main'))}")
        return status()

    def _set(self, name: str, value: str) -> Result:
        self.parameters[name.upper()] = {"true": True, "false": False}.get(value.lower(), value)
        return status()

    def _set_error_logging(self, name: str, value: str) -> Result:
        self._end("COMMIT")
        self.table(self.qualified(parts(name))).error_logging = value.upper() == "TRUE"
        return status()

    def _await_task(self, name: str) -> Result:
        """The run has a session of its own, and its failure is the statement's. The manual gives no code for that."""
        full = self.qualified(parts(name))
        if (task := self.account.tasks.get(full)) is None:
            raise missing("Task", full)
        with contextlib.closing(Session(self.account, full[0], full[1], {})) as session:
            streams.run_task(session, task)
        _, outcome = task.history[-1]
        if outcome.startswith("FAILED"):
            raise Refusal("091089", f"The run of task {full[2]} has {outcome}", "23001")
        return Result.of("MESSAGE,STATUS", [[f"Task {full[2]} has ended.", outcome]])

    def _show_warehouses(self) -> Result:
        return Result.of("name,is_current,auto_suspend", [["OTHER", "N", 5], ["LOAD", "Y", self.account.auto_suspend]])

    def _set_file_format(self, name: str, options: str) -> Result:
        self._end("COMMIT")
        self.stage(f"@{name}")[0].format_type = definitions.format_type(options)
        return status()

    def _files(self, verb: str, place: str, pattern: str | None) -> Result:
        stage, prefix = self.stage(place, "WRITE" if verb.upper() == "REMOVE" else "READ")
        take = stage.files.pop if verb.upper() == "REMOVE" else stage.files.__getitem__
        wanted = re.compile(self.parse(pattern).name if pattern else ".*")
        names = [name for name in list(stage.files) if name.startswith(prefix) and wanted.fullmatch(name)]
        return Result.of("name,size", [[name, len(take(name))] for name in names])

    @staticmethod
    def _parquet_files(stage: Stage, prefix: str) -> dict[str, pa.Table]:
        return {
            name: pq.read_table(io.BytesIO(data)) for name, data in list(stage.files.items()) if name.startswith(prefix)
        }

    def _run_on_rows(self, before: str, rows: pa.Table, after: str = "") -> Result:
        """Runs a statement whose `$1:C0` and so on are the columns of these rows."""
        self.duck.register("staged", rows)
        scan = self.qualified(("STAGED$",))
        self.temporary[scan] = Table(("temp", "main", "staged"), [])
        try:
            return self._run(f"{re.sub(r'[$]1:', '', before)} FROM STAGED${after}")
        finally:
            del self.temporary[scan]

    def _read_files(self, before: str, place: str, after: str) -> Result:
        """A folder without files reads as no rows."""
        stage, prefix = self.stage(place)
        if stage.format_type != "PARQUET":
            raise Refusal("001044", "SQL compilation error: Invalid argument types for function 'GET'", "42P13")
        files = self._parquet_files(stage, prefix).values()
        nothing = pa.table({name: pa.array([], pa.string()) for name in ["C0", *re.findall(r"[$]1:(\w+)", before)]})
        return self._run_on_rows(before, pa.concat_tables(files) if files else nothing, after)

    def _copy(self, target: str, columns: str, select: str, place: str, options: str) -> Result:
        stage, prefix = self.stage(place)
        given = set(re.findall(r"\w+=[^\s)]*", re.sub(r"\s*=\s*", "=", options.upper()).replace("FILE_FORMAT=(", "")))
        if not {"TYPE=PARQUET", "USE_VECTORIZED_SCANNER=TRUE", "FORCE=TRUE"} <= given:
            raise Refusal(
                "001003", "The Snowflake stand-in copies only Parquet, with the vectorized scanner and FORCE."
            )
        if not (files := self._parquet_files(stage, prefix)):
            return status("Copy executed with 0 files processed.")
        self._run_on_rows(f"INSERT INTO {target} {columns} {select}", pa.concat_tables(files.values()))
        # A purge that the role may not do fails without a word.
        with contextlib.suppress(Refusal):
            for name in files if "PURGE=TRUE" in given else []:
                self.stage(place, "WRITE")[0].files.pop(name, None)
        return Result.of(
            "file,status,rows_parsed,rows_loaded",
            [[name, "LOADED", len(rows), len(rows)] for name, rows in files.items()],
        )


def _merge_actions(merge: exp.Expr) -> set[str]:
    actions = (when.args["then"] for when in merge.args["whens"].expressions)
    return {"DELETE" if isinstance(action, exp.Var) else action.key.upper() for action in actions}


def _privileges_to_run(write: exp.Expr) -> set[str]:
    """Those on the table that is written. Choosing its rows counts as reading it."""
    if isinstance(write, exp.Merge):
        return {"SELECT", *_merge_actions(write)}
    return {write.key.upper(), "SELECT"} if write.args.get("where") else {write.key.upper()}


def _length_tests(table: Table) -> list[str]:
    """For each column with a length, the condition that its value is longer."""
    measures = {"VARCHAR": "length", "BINARY": "octet_length"}
    columns = (column for column in table.columns if column.kind.name in measures)
    return [f"{measures[c.kind.name]}({quoted((c.name,))}) > {c.kind.size}" for c in columns]


def _needs_only_metadata(query: exp.Expr) -> bool:
    """Snowflake answers a bare COUNT, MIN or MAX of a whole table without a warehouse."""
    bare = all(isinstance(item.unalias(), (exp.Count, exp.Max, exp.Min)) for item in query.expressions)
    return not query.find(exp.Table) or (
        bare and not query.find(exp.Where, exp.Group, exp.Join, exp.Subquery, exp.Union)
    )
