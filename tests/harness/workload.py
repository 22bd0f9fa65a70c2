"""Seeded random transactions and schema changes, in the SQL of either source."""

import random

from .database import Database
from .pipeline import Pipeline

TOTAL = "SELECT (SELECT SUM(balance) FROM dbo.account) + (SELECT SUM(balance) FROM dbo.bank)"
TABLES = {
    "dbo.keyed": "id int PRIMARY KEY, n int, v LONG",
    "dbo.nullable": "a int, b int, n int, UNIQUE (a, b)",
    "dbo.twins": "n int, v varchar(5)",
    "dbo.account": "id int PRIMARY KEY, balance int",
    "dbo.bank": "balance int",
}


class Changes:
    """Every transaction keeps `TOTAL` at zero."""

    def __init__(self, pipe: Pipeline, seed: int) -> None:
        self.source, self.rng = pipe.source, random.Random(seed)
        for table, columns in TABLES.items():
            pipe.create(table, columns, keyless="PRIMARY" not in columns)
        self.source.run("INSERT INTO dbo.account VALUES (1, 0), (2, 0); INSERT INTO dbo.bank VALUES (0)")

    def _one_twin(self, verb: str, condition: str, rest: str = "") -> str:
        if self.source.kind == "mssql":
            return f"{verb.split()[0]} TOP (1) dbo.twins {rest} WHERE {condition}"
        return f"{verb} dbo.twins {rest} WHERE ctid = (SELECT ctid FROM dbo.twins WHERE {condition} LIMIT 1)"

    def transaction(self) -> str:
        rng = self.rng
        id, other, n = rng.randrange(1, 20), rng.randrange(1, 20), rng.randrange(3)
        # Random enough for PostgreSQL to store it out of line, and so to leave it out of updates.
        value = f"'{rng.randbytes(rng.choice([1, 1, 3000])).hex()}'"
        part = rng.choice(["NULL", "1"])
        is_part = "IS NULL" if part == "NULL" else "= 1"
        changes = [
            f"INSERT INTO dbo.keyed SELECT {id}, 0, {value} WHERE NOT EXISTS (SELECT 1 FROM dbo.keyed WHERE id = {id})",
            f"INSERT INTO dbo.keyed SELECT {other}, 0, {value} WHERE NOT EXISTS (SELECT 1 FROM dbo.keyed WHERE id = {other})",
            f"UPDATE dbo.keyed SET n = n + 1 WHERE id BETWEEN {id} AND {other}",
            f"UPDATE dbo.keyed SET v = {rng.choice([value, 'NULL'])} WHERE id = {id}",
            f"UPDATE dbo.keyed SET id = -id WHERE id IN ({id}, {other}); UPDATE dbo.keyed SET id = {id + other} + id WHERE id < 0",
            f"DELETE FROM dbo.keyed WHERE id = {id}",
            f"INSERT INTO dbo.nullable SELECT {n}, {part}, 0 WHERE NOT EXISTS (SELECT 1 FROM dbo.nullable WHERE a = {n} AND b {is_part})",
            f"UPDATE dbo.nullable SET n = {id} WHERE b {is_part}",
            f"DELETE FROM dbo.nullable WHERE a = {n} AND b {is_part}",
            f"INSERT INTO dbo.twins VALUES ({n}, 'p'), ({n}, 'p'), ({part}, 'P')",
            self._one_twin("DELETE FROM", f"n = {n}"),
            self._one_twin("UPDATE", f"n {is_part}", f"SET n = {n}"),
        ]
        return "; ".join(
            [
                f"BEGIN TRANSACTION; UPDATE dbo.account SET balance = balance + {id} WHERE id = {n % 2 + 1}",
                *rng.sample(changes, 4),
                f"UPDATE dbo.bank SET balance = balance - {id}; COMMIT",
            ]
        )

    def run_large(self) -> None:
        """One transaction that spans frames of the trail, which hold 1 MiB. `maxtxbytes` splits no smaller one.

        `TOTAL` is off between its first change and its last, and its large rows are gone again by then.
        """
        mssql = self.source.kind == "mssql"
        value = "REPLICATE(CAST('x' AS nvarchar(max)), 200000)" if mssql else "repeat('x', 200000)"
        rows = ", ".join(f"({id}, 0, {value})" for id in range(1000, 1007))
        self.source.run(f"""BEGIN TRANSACTION; UPDATE dbo.account SET balance = balance + 1 WHERE id = 1;
            INSERT INTO dbo.keyed VALUES {rows};
            DELETE FROM dbo.keyed WHERE id >= 1000; UPDATE dbo.bank SET balance = balance - 1; COMMIT""")

    def run(self, count: int) -> None:
        for _ in range(count):
            self.source.run(self.transaction())


class Migrations:
    """Changes the tables dbo.m…, and their rows."""

    def __init__(self, source: Database, seed: int) -> None:
        self.source, self.rng, self.count = source, random.Random(seed), 0
        # Each table's columns besides its key `id`. All hold numbers.
        self.tables: dict[str, list[str]] = {}
        self._create()
        self._create()

    def _fresh(self, prefix: str) -> str:
        self.count += 1
        return f"{prefix}{self.count}"

    def _create(self) -> None:
        table, column = self._fresh("dbo.m"), self._fresh("c")
        self.source.run(f"CREATE TABLE {table} (id int PRIMARY KEY, {column} int)")
        self.source.run(f"INSERT INTO {table} VALUES (-1, 1), (-2, 2)")
        self.tables[table] = [column]

    def write(self) -> None:
        table, columns = self.rng.choice(list(self.tables.items()))
        id, column = self._fresh(""), self.rng.choice(columns)
        self.source.run(f"INSERT INTO {table} (id, {', '.join(columns)}) VALUES ({id}{f', {id}' * len(columns)})")
        self.source.run(f"UPDATE {table} SET {column} = {id} WHERE id % 3 = {self.rng.randrange(3)}")
        self.source.run(f"DELETE FROM {table} WHERE id = {self.rng.randrange(self.count)}")

    def _rename(self, table: str, name: str) -> None:
        bare, mssql = name.removeprefix("dbo."), self.source.kind == "mssql"
        self.source.run(f"EXEC sp_rename '{table}', '{bare}'" if mssql else f"ALTER TABLE {table} RENAME TO {bare}")

    def migrate(self) -> None:
        run, mssql = self.source.run, self.source.kind == "mssql"
        table, columns = self.rng.choice(list(self.tables.items()))
        column, new = self.rng.choice(columns), self._fresh("c")
        kinds = ["create", "drop", "rename", "add", "add filled", "drop column", "retype", "rebuild"]
        # SQL Server refuses the others while CDC is on.
        match self.rng.choice(kinds if mssql else [*kinds, "rename column", "truncate", "add unlogged"]):
            case "create":
                self._create()
            case "drop" if len(self.tables) > 1:
                run(f"DROP TABLE {table}")
                del self.tables[table]
            case "rename":
                self._rename(table, name := self._fresh("dbo.m"))
                self.tables[name] = self.tables.pop(table)
            case "add filled":
                dropped = f"ALTER TABLE {table} " + (
                    f"DROP CONSTRAINT d{new}" if mssql else f"ALTER {new} DROP DEFAULT"
                )
                run(f"ALTER TABLE {table} ADD {new} int NOT NULL CONSTRAINT d{new} DEFAULT 7")
                run(dropped)
                columns.append(new)
            case "add unlogged":
                run(f"ALTER TABLE {table} ADD {new} int DEFAULT random() * 100")
                columns.append(new)
            case "drop column" if len(columns) > 1:
                run(f"ALTER TABLE {table} DROP COLUMN {column}")
                columns.remove(column)
            case "retype":
                kind = self.rng.choice(["bigint", "decimal(22,2)", "int"])
                run(f"ALTER TABLE {table} ALTER COLUMN {column} {'' if mssql else 'TYPE '}{kind}")
            case "rebuild":
                run(f"CREATE TABLE dbo.copy{new} (id int PRIMARY KEY, {column} bigint, {new} int)")
                run(f"INSERT INTO dbo.copy{new} SELECT id, {column}, 1 FROM {table}; DROP TABLE {table}")
                self._rename(f"dbo.copy{new}", table)
                self.tables[table] = [column, new]
            case "rename column":
                run(f"ALTER TABLE {table} RENAME {column} TO {new}")
                columns[columns.index(column)] = new
            case "truncate":
                run(f"TRUNCATE {table}")
            case _:
                run(f"ALTER TABLE {table} ADD {new} int NULL")
                columns.append(new)
