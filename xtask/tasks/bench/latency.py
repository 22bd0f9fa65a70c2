"""From commit to visible, at a steady 5,000 changes a second."""

import bisect
import contextlib
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from harness.postgres_programs import programs
from harness.system import wait_for

from .backlog import subscription
from .load import start_over
from .measure import goal
from .rig import Rig, rig

SECONDS, RATE, ROWS = 20, 500, 10
TABLE = "CREATE TABLE beats (id bigint PRIMARY KEY, written timestamptz NOT NULL, note text)"
BEAT = f"INSERT INTO beats SELECT nextval('ids'), clock_timestamp(), md5(n::text) FROM generate_series(1, {ROWS}) n"


def set_up(own: Rig) -> None:
    (own.home.folder / "beat.sql").write_text(BEAT)
    own.source.run("CREATE SEQUENCE ids")


def delays(own: Rig, by_subscription: bool, before: Callable[[], None] = lambda: None) -> list[float]:
    """In milliseconds, from each row's insert to the first read of the target that shows it."""
    own.source.run("DROP TABLE IF EXISTS beats; DROP PUBLICATION IF EXISTS peers")
    own.source.run(f"{TABLE}; CREATE PUBLICATION peers FOR TABLE beats; INSERT INTO beats VALUES (0, now())")
    start_over(own)
    before()
    with contextlib.closing(own.server.connect("target")) as target:
        target.run(TABLE)
        if by_subscription:
            own.source.run("SELECT pg_create_logical_replication_slot('peer', 'pgoutput')")
            target.run("INSERT INTO beats VALUES (0, now())")
            target.run(subscription(own, "create_slot = false"))
        else:
            own.home.piste("run")
        own.source.run("UPDATE beats SET note = 'ready'")
        wait_for(lambda: target.run("SELECT 1 FROM beats WHERE note = 'ready'"), "the pipeline")
        script = ["-n", f"-R{RATE}", f"-T{SECONDS}", "-f", str(own.home.folder / "beat.sql"), "source"]
        reads: list[tuple[int, float]] = []
        with subprocess.Popen(
            [programs() / "pgbench", *script], env=own.server.login(), stdout=subprocess.DEVNULL
        ) as writer:
            while writer.poll() is None or reads[-1][0] < own.source.value("SELECT max(id) FROM beats"):
                reads.append((target.value("SELECT max(id) FROM beats"), time.time()))
                time.sleep(0.002)
        target.run("DROP SUBSCRIPTION peer") if by_subscription else own.home.piste("stop")
    rows = own.source.run("SELECT id, extract(epoch FROM written)::float8 FROM beats WHERE id > 0")
    if len(rows) < 0.95 * SECONDS * RATE * ROWS:
        raise SystemExit(f"pgbench wrote only {len(rows)} rows")
    return [1000 * (reads[bisect.bisect_left(reads, (id, 0))][1] - written) for id, written in rows]


def run(folder: Path, runs: int) -> bool:
    print(f"Commit to visible at {RATE * ROWS:,} changes a second, for {SECONDS} s", flush=True)
    with rig(folder) as own:
        set_up(own)
        percentiles = [[statistics.quantiles(delays(own, peer), n=100) for peer in (False, True)] for _ in range(runs)]
    medians = [[statistics.median(each[side][at] for each in percentiles) for at in (49, 98)] for side in (0, 1)]
    for name, (p50, p99) in zip(("piste", "subscription"), medians, strict=True):
        print(f"  {name:28} p50 {p50:5.1f} ms, p99 {p99:5.1f} ms")
    return goal("p99, against the subscription's", medians[0][1] / medians[1][1], most=4)
