"""What the server knows of its databases. Plain data, so that a backup is a deep copy."""

from __future__ import annotations

import bisect
import uuid
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..errors import SqlError
from ..syntax.tokens import Node
from ..types import DEFAULT_COLLATION, SqlType

if TYPE_CHECKING:
    from .cdc import Cdc


@dataclass(frozen=True)
class Column:
    id: int
    name: str
    type: SqlType
    # Its name in SQLite.
    slot: str
    nullable: bool = True
    identity: tuple[int, int] | None = None
    computed: Node | None = None
    default: Node | None = None
    column_set: bool = False
    # Only the catalogue shows these: no value is masked, and no row is hidden.
    masked: bool = False


@dataclass(frozen=True)
class Index:
    id: int
    name: str
    columns: list[int]
    unique: bool = False
    primary: bool = False
    constraint: bool = False
    where: Node | None = None
    descending: tuple[int, ...] = ()
    columnstore: bool = False


@dataclass(frozen=True)
class ForeignKey:
    id: int
    name: str
    columns: list[int]
    parent: int
    parent_columns: list[int]
    rules: dict[str, str]
    enabled: bool = True
    trusted: bool = True


@dataclass(frozen=True)
class Check:
    id: int
    name: str
    condition: Node
    enabled: bool = True
    trusted: bool = True


@dataclass(frozen=True)
class Trigger:
    name: str
    verbs: list[str]
    body: list[Node]
    enabled: bool = True


@dataclass(eq=False)
class PartitionFunction:
    id: int
    name: str
    type: SqlType
    # Whether a bound is in the partition to its right.
    is_right: bool
    bounds: list[Any]
    modified: int

    def number(self, stored: Any) -> int:
        return 1 + (bisect.bisect_right if self.is_right else bisect.bisect_left)(self.bounds, stored)


@dataclass(frozen=True)
class PartitionScheme:
    id: int
    function: PartitionFunction


@dataclass(eq=False)
class Table:
    """Its lists are replaced, never changed, so that a shallow copy can undo DDL."""

    id: int
    database: Database = field(repr=False)
    schema: str
    name: str
    columns: list[Column] = field(default_factory=list)
    indexes: list[Index] = field(default_factory=list)
    foreign_keys: list[ForeignKey] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    triggers: list[Trigger] = field(default_factory=list)
    last_column_id: int = 0
    last_identity: int | None = None
    modified: int = 0
    shipped: bool = False
    filtered: bool = False
    # A scheme, with the id of the column that it goes by.
    partitioning: tuple[PartitionScheme, int] | None = None
    partition_ids: list[int] = field(default_factory=list)
    # Columns of sys.tables that tests set, for kinds of tables that only the catalogue and CDC tell apart.
    properties: dict[str, int] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.schema}.{self.name}"

    @property
    def primary_key(self) -> Index | None:
        return next((index for index in self.indexes if index.primary), None)

    def find(self, name: str) -> Column | None:
        return next((column for column in self.columns if column.name.lower() == name.lower()), None)

    def column(self, name: str) -> Column:
        if (column := self.find(name)) is None:
            raise SqlError(207, f"Invalid column name '{name}'.")
        return column

    def places(self, ids: list[int]) -> list[int]:
        own = [column.id for column in self.columns]
        return [own.index(column) for column in ids]

    def pick(self, ids: list[int]) -> list[Column]:
        return [self.columns[place] for place in self.places(ids)]


@dataclass
class User:
    roles: set[str] = field(default_factory=set)
    # Each right with what it is on: "" for the database, a schema's name or a table's id.
    grants: set[tuple[str, str | int]] = field(default_factory=set)
    # A DBA is at hand, who enables and disables CDC on tables as the user asks, and lets it read them.
    has_dba: bool = False


@dataclass
class Sequence:
    schema: str
    name: str
    # The last value issued, or the first to be.
    current: int
    increment: int
    is_used: bool = False

    def next_value(self) -> int:
        if self.is_used:
            self.current += self.increment
        self.is_used = True
        return self.current


@dataclass(eq=False)
class Database:
    id: int
    name: str
    collation: str = DEFAULT_COLLATION
    schemas: dict[str, tuple[int, str]] = field(default_factory=lambda: {"dbo": (1, "dbo"), "sys": (4, "sys")})
    tables: dict[int, Table] = field(default_factory=dict)
    names: dict[tuple[str, str], Table] = field(default_factory=dict)
    aliases: dict[str, SqlType] = field(default_factory=dict)
    users: dict[str, User] = field(default_factory=dict)
    sequences: dict[tuple[str, str], Sequence] = field(default_factory=dict)
    allows_snapshots: bool = False
    fork: uuid.UUID = field(default_factory=uuid.uuid4)
    # The fork that it has left, and the first position that the two do not share.
    fork_origin: tuple[uuid.UUID, int] | None = None
    partition_functions: dict[str, PartitionFunction] = field(default_factory=dict)
    partition_schemes: dict[str, PartitionScheme] = field(default_factory=dict)
    has_delayed_durability: bool = False
    has_accelerated_recovery: bool = False
    rowversion: int = 2000
    cdc: Cdc | None = None

    def find(self, schema: str, name: str) -> Table | None:
        return self.names.get(((schema or "dbo").lower(), name.lower()))

    def sequence(self, name: list[str]) -> Sequence:
        schema, own = ["dbo", *name][-2:]
        if (found := self.sequences.get((schema.lower(), own.lower()))) is None:
            raise SqlError(208, f"Invalid object name '{'.'.join(name)}'.")
        return found

    def start_fork(self) -> None:
        self.fork_origin = self.fork, (self.cdc.last_lsn if self.cdc else 0) + 1
        self.fork = uuid.uuid4()

    def add(self, table: Table) -> None:
        self.tables[table.id] = self.names[table.schema.lower(), table.name.lower()] = table

    def remove(self, table: Table) -> None:
        del self.tables[table.id], self.names[table.schema.lower(), table.name.lower()]

    def references_to(self, table: Table) -> list[tuple[Table, ForeignKey]]:
        return [(child, key) for child in self.tables.values() for key in child.foreign_keys if key.parent == table.id]
