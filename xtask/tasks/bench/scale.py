"""Costs that must not grow with what they do not touch: of DDL, `compare`, `status` and a refused row."""

import contextlib
import re
import statistics
from pathlib import Path

from harness.system import wait_for

from .measure import Cost, goal, timed
from .rig import ORDERS, Rig, rig

TABLES, BACKLOG_DDL, LIVE_DDL = 2000, 200, 20
SEGMENT_ROWS = 500_000
REFUSED_ROWS, ROWS_PER_REFUSED = 1000, 100


def piste(own: Rig, words: str) -> Cost:
    return timed([own.home.binaries / "piste", *words.split()], own.home.environment)


def sync(own: Rig) -> None:
    own.once("capture")
    own.once("apply")


def cpu_seconds(pid: int) -> float:
    """All that the threads of a running process have used so far."""
    return sum(int(file.read_text().split()[0]) for file in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def create_tables(own: Rig) -> None:
    for number in range(TABLES):
        own.source.run(f"CREATE TABLE t{number} (id int PRIMARY KEY, v text); INSERT INTO t{number} VALUES (1, 'a')")
    own.prepare()
    own.home.piste("alter process=capture id=1 ddlinclude=public.%")
    sync(own)


def ddl_in_backlog(own: Rig) -> bool:
    start_cost = own.once("apply").cpu
    for number in range(BACKLOG_DDL):
        own.source.run(f"ALTER TABLE t{number} ADD in_backlog int")
    own.once("capture")
    each = (own.once("apply").cpu - start_cost) / BACKLOG_DDL
    return goal("The apply's CPU ms for each DDL of a backlog", 1000 * each, most=18)


def ddl_while_running(own: Rig) -> bool:
    """Here the trail's end moves between one DDL and the next."""
    capture, apply = own.home.start("capture"), own.home.start("apply")
    with contextlib.closing(own.server.connect("target")) as target:

        def add_column(table: str) -> None:
            own.source.run(f"ALTER TABLE {table} ADD while_running int")
            wait_for(lambda: "while_running" in target.columns(f"public.{table}"), "the new column", 300)

        add_column(f"t{LIVE_DDL}")
        before = cpu_seconds(apply.process.pid)
        for number in range(LIVE_DDL):
            add_column(f"t{number}")
        each = (cpu_seconds(apply.process.pid) - before) / LIVE_DDL
    capture.stop()
    apply.stop()
    return goal("The same for DDL that comes one at a time", 1000 * each, most=18)


def compare(own: Rig) -> bool:
    sync(own)
    cost = piste(own, "compare id=1")
    print(f"  compare takes {1000 * cost.seconds / TABLES:.1f} ms a table", flush=True)
    return goal("Its CPU ms a table", 1000 * cost.cpu / TABLES, most=20)


def status(own: Rig, runs: int) -> bool:
    own.source.run(ORDERS)
    own.prepare()
    sync(own)
    for first in range(0, SEGMENT_ROWS, 1000):
        own.source.run(f"CALL add_orders({first + 1}, 1000)")
    sync(own)
    workers = [own.home.start(process) for process in ("capture", "apply")]
    wait_for(lambda: own.home.json("status")["healthy"], "the workers to run")
    cpu = statistics.median(piste(own, "status").cpu for _ in range(runs))
    for worker in workers:
        worker.stop()
    return goal("The CPU ms of status", 1000 * cpu, most=50)


def refused_rows(own: Rig) -> bool:
    own.source.run("CREATE TABLE t (id int PRIMARY KEY, n int)")
    own.prepare()
    own.home.piste("alter process=apply id=1 onbadvalue=log")
    sync(own)
    changes = [
        ("insert", f"INSERT INTO t SELECT id, id FROM generate_series(1, {REFUSED_ROWS * ROWS_PER_REFUSED}) id", 6),
        ("update", f"UPDATE t SET n = n + 1 WHERE n % {ROWS_PER_REFUSED} <> 0", 7.8),
    ]
    reached = []
    with contextlib.closing(own.server.connect("target")) as target:
        target.run(
            f"ALTER TABLE t ADD CHECK (n % {ROWS_PER_REFUSED} <> 0); ALTER DATABASE target SET log_statement = 'all'"
        )
        for done, (name, sql, most_statements) in enumerate(changes, 1):
            own.source.run(sql)
            own.once("capture")
            log_start = len(own.server.log)
            own.once("apply")
            requests = re.findall(r"LOG:  statement: (.*)", own.server.log[log_start:])
            if target.value("SELECT count(*) FROM piste.exceptions") != done * REFUSED_ROWS:
                raise SystemExit("The exceptions table does not have each refused row once")
            statements = sum(1 + request.count("; ") for request in requests)
            reached.append(goal(f"Statements for a refused {name}", statements / REFUSED_ROWS, most=most_statements))
            reached.append(goal("The round trips that they take", len(requests) / REFUSED_ROWS, most=4))
    return all(reached)


def run(folder: Path, runs: int) -> bool:
    """Only `status` runs more than once."""
    print(f"With {TABLES:,} tables of one row", flush=True)
    with rig(folder / "tables") as own:
        create_tables(own)
        reached = [ddl_in_backlog(own), ddl_while_running(own), compare(own)]
    print(f"With {SEGMENT_ROWS:,} changes in the trail's last file", flush=True)
    with rig(folder / "status") as own:
        reached.append(status(own, runs))
    print(f"With {REFUSED_ROWS:,} refused rows, one in every {ROWS_PER_REFUSED}", flush=True)
    with rig(folder / "refused") as own:
        reached.append(refused_rows(own))
    return all(reached)
