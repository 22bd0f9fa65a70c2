"""What the event trigger adds to DDL on objects that are not replicated."""

import contextlib
import statistics
from pathlib import Path

from harness.postgres import Postgres

from .measure import goal
from .rig import Rig, rig

PUBLISHED, PARENTS, PARTITIONS, REPEATS = 200, 14, 1000, 100
TEMPORARY = ["CREATE TEMP TABLE x (id int)", "DROP TABLE x"]
CASES = {
    "temporary table": TEMPORARY,
    "unreplicated table": ["CREATE TABLE other.x (id int)", "DROP TABLE other.x"],
    "a column of one": ["ALTER TABLE other.plain ADD c int DEFAULT 1", "ALTER TABLE other.plain DROP c"],
    "an index of one": ["CREATE INDEX i ON other.plain (v)", "DROP INDEX other.i"],
    "a partition": ["CREATE TABLE other.x PARTITION OF other.p0 FOR VALUES IN (-1)", "DROP TABLE other.x"],
}


def cpu_ms(session: Postgres) -> float:
    """All that the session's process has used so far."""
    return int(Path(f"/proc/{session.connection.info.backend_pid}/schedstat").read_text().split()[0]) / 1e6


def repeated(database: Postgres, statements: list[str]) -> float:
    with contextlib.closing(database.another()) as session:
        session.run("SET synchronous_commit = off")
        session.run("DROP TABLE IF EXISTS other.plain; CREATE TABLE other.plain (id int PRIMARY KEY, v text)")
        session.run(";".join(statements))
        start = cpu_ms(session)
        for statement in statements * REPEATS:
            session.run(statement)
        return (cpu_ms(session) - start) / REPEATS


def on_new_connections(database: Postgres) -> float:
    """Counts the login too."""
    costs = []
    for _ in range(REPEATS // 10):
        with contextlib.closing(database.another()) as session:
            for statement in TEMPORARY:
                session.run(statement)
            costs.append(cpu_ms(session))
    return statistics.median(costs)


def add_partitions(database: Postgres, parents: range, count: int) -> None:
    for parent in parents:
        database.run(f"CREATE TABLE other.p{parent} (id int, v int) PARTITION BY LIST (id)")
        create = f"CREATE TABLE other.p{parent}_{{0}} PARTITION OF other.p{parent} FOR VALUES IN ({{0}})"
        database.run(";".join(create.format(number) for number in range(count)))
    database.run("ANALYZE")


def compare(own: Rig, plain: Postgres, runs: int) -> bool:
    reached = []
    for name, statements in [*CASES.items(), ("a new connection", [])]:
        costs = [
            [repeated(side, statements) if statements else on_new_connections(side) for side in (plain, own.source)]
            for _ in range(3 * runs)
        ]
        without, with_piste = (statistics.median(side) for side in zip(*costs, strict=True))
        ratio = statistics.median(with_it / without_it for without_it, with_it in costs)
        reached.append(goal(f"{name}, {with_piste:.2f} ms against {without:.2f}", ratio, most=1.3))
    return all(reached)


def run(folder: Path, runs: int) -> bool:
    with rig(folder) as own, contextlib.closing(own.server.create_database("plain")) as plain:
        for database in (plain, own.source):
            database.run("CREATE SCHEMA other; SET synchronous_commit = off")
            database.run(";".join(f"CREATE TABLE t{number} (id int PRIMARY KEY)" for number in range(PUBLISHED)))
            add_partitions(database, range(1), 2)
        own.prepare()
        own.home.piste("alter process=capture id=1 ddlinclude=public.%")
        own.home.once("capture")
        print(f"The server's CPU time to create and drop, with piste and without; {PUBLISHED} tables are replicated")
        small = compare(own, plain, runs)
        print(f"The same with {PARENTS * PARTITIONS:,} partitions that are not", flush=True)
        for database in (plain, own.source):
            database.run("DROP TABLE other.p0")
            add_partitions(database, range(PARENTS), PARTITIONS)
        return compare(own, plain, runs) and small
