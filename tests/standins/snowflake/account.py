"""What all sessions share: the catalog, stages, open transactions and their locks."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING
from unittest import mock

import duckdb
from fakesnow import macros
from fakesnow.instance import FakeSnow
from sqlglot import exp

from .columns import MACROS, Column

if TYPE_CHECKING:
    from .session import Session

Name = tuple[str, ...]
# Each is a privilege and the role that has it.
Grants = set[tuple[str, str]]
ADMINISTRATOR, OWNERSHIP = "ACCOUNTADMIN", "OWNERSHIP"


def owner(grants: Grants) -> str:
    return next((role for privilege, role in list(grants) if privilege == OWNERSHIP), ADMINISTRATOR)


def quoted(name: Name) -> str:
    return ".".join('"' + part.replace('"', '""') + '"' for part in name)


@dataclass(eq=False)
class Table:
    # In DuckDB. A temporary table has a name of its own there.
    stored_as: Name
    columns: list[Column]
    kind: str = "TABLE"
    grants: Grants = field(default_factory=set)
    comment: str = ""
    # A view's query, whose names are looked up when it is read.
    query: exp.Expr | None = None
    # A stream is a table that gets a copy of each row inserted into its source.
    source: Table | None = None
    # When a stream's offset last moved.
    read_at: datetime = datetime.max
    error_logging: bool = field(default=False, kw_only=True)
    # The CREATE of a view, as it was written.
    statement: str = field(default="", kw_only=True)
    # A view's policy or tag as GET_DDL shows it, by column. The empty name stands for the view itself.
    policies: dict[str, str] = field(default_factory=dict, kw_only=True)

    @property
    def object_type(self) -> str:
        return self.kind if self.kind in ("VIEW", "STREAM") else "TABLE"


@dataclass
class Task:
    warehouse: str
    schedule: str
    condition: str
    body: str
    comment: str
    # When it runs next. None while it is suspended.
    due: datetime | None = None
    failures: int = 0
    # When it ran, and what came of it.
    history: list[tuple[datetime, str]] = field(default_factory=list)
    grants: Grants = field(default_factory=set, kw_only=True)


@dataclass
class Stage:
    server_side_encryption: bool
    # The type of its own file format, by which queries read its files.
    format_type: str = "CSV"
    files: dict[str, bytes] = field(default_factory=dict)
    grants: Grants = field(default_factory=set)


@dataclass
class FreshDdl:
    """A change to a table that the sessions which were open at the time do not see yet."""

    author: Session
    # From `Account.ids`, as is `Session.id`.
    id: int
    # None if there was no such table.
    earlier: Table | None


@dataclass(eq=False)
class Transaction:
    id: int
    name: str
    session: Session
    locks: set[Table] = field(default_factory=set)
    # DuckDB's own begins with the first write, after the wait for its lock.
    writing: bool = False
    # The streams that its DML has read.
    consumed: set[Table] = field(default_factory=set)


@contextlib.contextmanager
def _without_catalog_views() -> Iterator[None]:
    """fakesnow's are slow to create, and the stand-in answers SHOW and INFORMATION_SCHEMA itself."""
    with (
        mock.patch("fakesnow.info_schema.fs_global_creation_sql", lambda: "SELECT 1"),
        mock.patch("fakesnow.transforms.show.fs_global_creation_sql", lambda: "SELECT 1"),
    ):
        yield


def _without_downloads() -> FakeSnow:
    connect = duckdb.connect

    def offline(database: str, config: dict[str, str]) -> duckdb.DuckDBPyConnection:
        # That optimizer keeps the first row of each window as a sort key, which turns a float -0 into 0.
        config = {**config, "disabled_optimizers": "top_n_window_elimination"}
        return connect(database, config={**config, "autoinstall_known_extensions": False, "threads": 1})

    with mock.patch("duckdb.connect", offline), _without_catalog_views():
        return FakeSnow()


class Account:
    def __init__(self) -> None:
        self.fake = _without_downloads()
        self.lock = threading.Condition()
        self.ids = itertools.count(1_700_000_000_000_000_000)
        self.databases: set[str] = set()
        self.schemas: set[Name] = set()
        self.tables: dict[Name, Table] = {}
        self.stages: dict[Name, Stage] = {}
        self.transactions: dict[int, Transaction] = {}
        self.tasks: dict[Name, Task] = {}
        self.roles = {ADMINISTRATOR, "PUBLIC"}
        # Those on the account, warehouses, databases and schemas, by type and name. Other objects hold their own.
        self.grants: defaultdict[tuple[str, Name], Grants] = defaultdict(set)
        # What new objects get, by their type and their database or schema.
        self.future_grants: defaultdict[tuple[str, Name], Grants] = defaultdict(set)
        # Whether other open sessions describe a table as it was before DDL, until its author next commits a write.
        self.ddl_lags = False
        self.fresh_ddl: dict[Name, FreshDdl] = {}
        # DuckDB writes to one database in a transaction, so all tables are in the first.
        self.storage: Name = ()
        # How far tests have moved the clock.
        self.skew = timedelta()
        # The seconds after which the idle warehouse suspends.
        self.auto_suspend: int | None = 60

    def now(self) -> datetime:
        return datetime.now(UTC).replace(tzinfo=None) + self.skew

    def names(self, kind: str) -> list[Name]:
        """Those of all objects of one type."""
        if kind in ("TABLE", "VIEW", "STREAM"):
            return [name for name, table in list(self.tables.items()) if table.object_type == kind]
        databases: list[Name] = [(name,) for name in self.databases]
        return {"DATABASE": databases, "SCHEMA": [*self.schemas], "STAGE": [*self.stages], "TASK": [*self.tasks]}[kind]

    def grants_on(self, kind: str, name: Name) -> Grants | None:
        """None if there is no such object. Every warehouse exists."""
        if kind in ("ACCOUNT", "WAREHOUSE", "DATABASE", "SCHEMA"):
            exists = kind in ("ACCOUNT", "WAREHOUSE") or name in self.names(kind)
            return self.grants[kind, name] if exists else None
        found = (
            self.stages.get(name)
            if kind == "STAGE"
            else self.tasks.get(name)
            if kind == "TASK"
            else self.tables.get(name)
        )
        return found.grants if found else None

    def streams_on(self, table: Table) -> list[Table]:
        return [stream for stream in list(self.tables.values()) if stream.source is table]

    def is_stale(self, stream: Table) -> bool:
        return stream.source not in list(self.tables.values()) or self.now() - stream.read_at > timedelta(days=14)

    def create_database(self, name: str) -> None:
        duck = self.fake.duck_conn.cursor()
        duck.execute(f"ATTACH IF NOT EXISTS ':memory:' AS {quoted((name,))}; USE {quoted((name, 'main'))}")
        duck.execute(macros.creation_sql(quoted((name,))))
        duck.execute(MACROS)
        self.databases.add(name)
        self.storage = self.storage or (name, "main")
        self.schemas.add((name, "PUBLIC"))
