"""The application: random DML and DDL on the source. Each action is valid whatever came before it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from random import Random

from harness.database import Database
from harness.modes import Record, records

from .values import CONVERSIONS, INT, LARGE_TEXT, SHORT_TEXT, TYPES, Type

TABLE_NAMES = ["t1", "t2", "t3", "t4", "t5"]
# The rules are about the last two. Only text is called `secret`, so that its hash is easy to check.
COLUMN_NAMES = ["a", "b", "c", "d", "e", "hidden", "secret"]
IDS = range(1, 60)


@dataclass
class Table:
    """Besides `columns` it has `id`, which is its key if it has one."""

    columns: dict[str, Type]
    is_keyed: bool
    # Whether the capture will get its next changes. A load does not show those that came before it.
    is_followed: bool = False
    # Whether DDL has given up its name, or one of its columns', since the workers were last in step.
    has_lost_names: bool = False
    # The rows that commits have left in it since the capture's last run, and before that.
    unread_rows: list[Record] = field(default_factory=list)
    captured_rows: list[Record] = field(default_factory=list)

    def forget_column(self, column: str, new_name: str | None = None) -> None:
        """Its past values are gone from under this name."""
        self.has_lost_names = True
        for row in self.unread_rows + self.captured_rows:
            if column in row:
                value = row.pop(column)
                row.update({new_name: value} if new_name else {})

    def lose_track(self) -> None:
        """Its changes may never reach the trail, until it is loaded."""
        self.is_followed, self.unread_rows = False, []


class Application:
    def __init__(self, source: Database, released: Callable[[str], AbstractContextManager[None]]) -> None:
        """`released` lifts the capture of a table, for the DDL that SQL Server refuses under CDC."""
        self.source, self.released = source, released
        self.kind = source.kind
        self.is_postgres = source.kind == "postgres"
        self.tables: dict[str, Table] = {}
        self.statements: list[str] = []
        self.keyed_share = 0.75
        # Whether an update on PostgreSQL repeats the large values of a table with a key too.
        self.logs_whole_rows = False

    def note_rows(self) -> None:
        """Remembers the rows that the last commit has left."""
        for name, table in self.tables.items():
            if table.is_followed:
                known = table.captured_rows + table.unread_rows
                table.unread_rows += [row for row in records(self.source, f"dbo.{name}") if row not in known]

    def _run(self, sql: str) -> None:
        self.statements.append(sql.replace("\n", " "))
        self.source.run(sql)

    def _pick(self, rng: Random) -> tuple[str, Table]:
        name = rng.choice(sorted(self.tables))
        return name, self.tables[name]

    def _free_table_name(self, rng: Random) -> str | None:
        free = [name for name in TABLE_NAMES if name not in self.tables]
        return rng.choice(free) if free else None

    def _free_column_name(self, rng: Random, table: Table, type: Type) -> str | None:
        free = [name for name in COLUMN_NAMES if name not in table.columns and (type.is_text or name != "secret")]
        return rng.choice(free) if free else None

    def _value(self, rng: Random, type: Type) -> str:
        return "NULL" if rng.random() < 0.15 else type.literal(self.kind, rng)

    def _free_ids(self, name: str, table: Table) -> list[int]:
        taken = {id for (id,) in self.source.run(f"SELECT id FROM dbo.{name}")} if table.is_keyed else set()
        return [id for id in IDS if id not in taken]

    def _some_rows(self, rng: Random) -> str:
        modulus = rng.choice([1, 2, 3, 7])
        return f"id % {modulus} = {rng.randrange(modulus)}"

    def insert(self, rng: Random, name: str | None = None) -> None:
        name = name or self._pick(rng)[0]
        table = self.tables[name]
        free = self._free_ids(name, table)
        rows = []
        for id in rng.sample(free, min(len(free), rng.choice([1, 3, 15]))):
            values = [str(id), *(self._value(rng, type) for type in table.columns.values())]
            copies = 1 if table.is_keyed else rng.randint(1, 2)
            rows += [f"({', '.join(values)})"] * copies
        if rows:
            self._run(f"INSERT INTO dbo.{name} ({', '.join(['id', *table.columns])}) VALUES {', '.join(rows)}")

    def update(self, rng: Random) -> None:
        name, table = self._pick(rng)
        if table.columns:
            column, type = rng.choice(list(table.columns.items()))
            self._run(f"UPDATE dbo.{name} SET {column} = {self._value(rng, type)} WHERE {self._some_rows(rng)}")

    def change_key_value(self, rng: Random) -> None:
        name, table = self._pick(rng)
        if free := self._free_ids(name, table):
            end = rng.choice(["min", "max"])
            self._run(f"UPDATE dbo.{name} SET id = {rng.choice(free)} WHERE id = (SELECT {end}(id) FROM dbo.{name})")

    def delete(self, rng: Random) -> None:
        self._run(f"DELETE FROM dbo.{self._pick(rng)[0]} WHERE {self._some_rows(rng)}")

    def transaction(self, rng: Random) -> None:
        dml = [self.insert, self.insert, self.update, self.change_key_value, self.delete]
        ddl = [self.add_column, self.drop_column, self.rename_column, self.rename_table, self.truncate]
        is_rolled_back = rng.random() < 0.1
        self._run("BEGIN TRANSACTION")
        for _ in range(rng.randint(2, 6)):
            has_ddl = self.is_postgres and not is_rolled_back and rng.random() < 0.2
            rng.choice(ddl if has_ddl else dml)(rng)
        self._run("ROLLBACK" if is_rolled_back else "COMMIT")

    def _create(self, rng: Random, name: str) -> None:
        table = Table({}, is_keyed=rng.random() < self.keyed_share)
        for type in rng.choices(TYPES, k=rng.randint(1, 4)):
            if column := self._free_column_name(rng, table, type):
                table.columns[column] = type
        key = f"id int NOT NULL{' PRIMARY KEY' if table.is_keyed else ''}"
        columns = [f"{column} {type.name(self.kind)}" for column, type in table.columns.items()]
        sql = f"CREATE TABLE dbo.{name} ({', '.join([key, *columns])})"
        if self.is_postgres and (self.logs_whole_rows or not table.is_keyed):
            sql += f"; ALTER TABLE dbo.{name} REPLICA IDENTITY FULL"
        self._run(sql)
        self.tables[name] = table
        self.insert(rng, name)

    def create_table(self, rng: Random) -> None:
        if name := self._free_table_name(rng):
            self._create(rng, name)

    def drop_table(self, rng: Random) -> None:
        if len(self.tables) > 1:
            name, _ = self._pick(rng)
            self._run(f"DROP TABLE dbo.{name}")
            del self.tables[name]

    def recreate_table(self, rng: Random) -> None:
        name, _ = self._pick(rng)
        self._run(f"DROP TABLE dbo.{name}")
        self._create(rng, name)

    def _rename(self, old: str, new: str) -> None:
        self._run(
            f"ALTER TABLE dbo.{old} RENAME TO {new}" if self.is_postgres else f"EXEC sp_rename 'dbo.{old}', '{new}'"
        )
        self.tables[new] = self.tables.pop(old)
        self.tables[new].has_lost_names = True

    def rename_table(self, rng: Random) -> None:
        if new := self._free_table_name(rng):
            self._rename(self._pick(rng)[0], new)

    def swap_tables(self, rng: Random) -> None:
        if len(self.tables) > 1:
            one, other = rng.sample(sorted(self.tables), 2)
            for old, new in ((one, "spare"), (other, one), ("spare", other)):
                self._rename(old, new)

    def _run_released(self, name: str, sql: str) -> None:
        if self.is_postgres:
            self._run(sql)
            return
        with self.released(name):
            self._run(sql)
        self.tables[name].lose_track()

    def truncate(self, rng: Random) -> None:
        name, _ = self._pick(rng)
        self._run_released(name, f"TRUNCATE TABLE dbo.{name}")

    def add_column(self, rng: Random) -> None:
        name, table = self._pick(rng)
        type = rng.choice([INT, SHORT_TEXT, *TYPES])
        if not (column := self._free_column_name(rng, table, type)):
            return
        default = ""
        if self.is_postgres and type is not LARGE_TEXT and rng.random() < 0.5:
            default = f" DEFAULT {type.literal(self.kind, rng)}"
        if self.is_postgres and type is INT and rng.random() < 0.3:
            default = " DEFAULT (random() * 100)::int"
            table.lose_track()
        self._run(f"ALTER TABLE dbo.{name} ADD {column} {type.name(self.kind)}{default}")
        if default:
            self._run(f"ALTER TABLE dbo.{name} ALTER {column} DROP DEFAULT")
        table.columns[column] = type

    def drop_column(self, rng: Random) -> None:
        name, table = self._pick(rng)
        if table.columns:
            column = rng.choice(list(table.columns))
            self._run(f"ALTER TABLE dbo.{name} DROP COLUMN {column}")
            del table.columns[column]
            table.forget_column(column)

    def rename_column(self, rng: Random) -> None:
        name, table = self._pick(rng)
        if not table.columns:
            return
        old = rng.choice(list(table.columns))
        if new := self._free_column_name(rng, table, table.columns[old]):
            postgres = f"ALTER TABLE dbo.{name} RENAME {old} TO {new}"
            mssql = f"EXEC sp_rename 'dbo.{name}.{old}', '{new}', 'COLUMN'"
            self._run_released(name, postgres if self.is_postgres else mssql)
            table.columns[new] = table.columns.pop(old)
            table.forget_column(old, None if {old, new} & {"hidden", "secret"} else new)
            if {old, new} & {"hidden", "secret"}:
                table.lose_track()

    def retype_column(self, rng: Random) -> None:
        name, table = self._pick(rng)
        if convertible := [column for column, type in table.columns.items() if type in CONVERSIONS]:
            column = rng.choice(convertible)
            type = rng.choice(CONVERSIONS[table.columns[column]])
            self._run(
                f"ALTER TABLE dbo.{name} ALTER COLUMN {column} {'TYPE ' * self.is_postgres}{type.name(self.kind)}"
            )
            table.columns[column] = type
            table.forget_column(column)
            table.lose_track()
