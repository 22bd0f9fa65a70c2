"""Initial loads, against COPY TO piped into COPY FROM. The pipe fills a table that has its primary key."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from harness.postgres_programs import programs

from .capped_relay import CappedRelay
from .measure import Cost, goal, interleaved, timed
from .rig import DOCUMENTS, ORDERS, Rig, rig

CAPPED_BYTES_PER_SECOND = 5e6


def start_over(own: Rig, apply: dict[str, Any] | None = None, **capture: Any) -> None:
    for process in own.home.json("status")["processes"]:
        own.home.piste(f"remove process={process['process']} id=1")
    own.on_target_server("DROP DATABASE IF EXISTS target WITH (FORCE)")
    own.prepare(apply, **capture)
    own.source.run("CHECKPOINT")
    own.on_target_server("CHECKPOINT")


@dataclass
class Load:
    own: Rig
    table: str
    definition: str
    rows: int

    def __post_init__(self) -> None:
        print(f"The load of {self.rows:,} {self.table}", flush=True)
        self.own.source.run(f"{self.definition} CALL add_{self.table}(1, {self.rows})")
        self.own.source.run("VACUUM ANALYZE")

    def by_piste(self, exists: bool = False, apply: dict[str, Any] | None = None, **capture: Any) -> Cost:
        """The time until the table has its key and its last row."""
        start_over(self.own, apply, **capture)
        with contextlib.closing(self.own.target_server.connect("target")) as target:
            if exists:
                target.run(self.definition)
            has_key = f"SELECT 1 FROM pg_index WHERE indrelid = to_regclass('{self.table}') AND indisprimary"
            last = f"SELECT 1 FROM {self.table} WHERE id = {self.rows}"
            cost = self.own.replicating(lambda: target.run(has_key) and target.run(last) and target.run(has_key))
        self.own.check_equal()
        return cost

    def by_pipe(self) -> Cost:
        start_over(self.own)
        with contextlib.closing(self.own.target_server.connect("target")) as target:
            target.run(self.definition)
        psql = f"{programs()}/psql -X"
        copy_in = f"{psql} -p {self.own.target_server.port} target -c 'COPY {self.table} FROM STDIN'"
        pipe = f"{psql} source -c 'COPY {self.table} TO STDOUT' | {copy_in}"
        cost = Cost(timed(["sh", "-c", pipe], self.own.server.login()).seconds)
        self.own.check_equal()
        return cost

    def against_pipe(self, runs: int, least_created: float, least_existing: float) -> bool:
        created, existing, pipe = interleaved(
            {
                "piste, creating the table": self.by_piste,
                "piste, into a keyed table": partial(self.by_piste, exists=True),
                "COPY to COPY": self.by_pipe,
            },
            runs,
        ).values()
        return all(
            [
                goal("Rate into a new table, against the pipe's", pipe.seconds / created.seconds, least=least_created),
                goal(
                    "Rate into a keyed table, against the pipe's", pipe.seconds / existing.seconds, least=least_existing
                ),
            ]
        )


def run(folder: Path, runs: int, tls: bool = False) -> bool:
    with rig(folder, tls, two_servers=True) as own:
        return Load(own, "orders", ORDERS, 2_000_000).against_pipe(runs, 1.2, 1)


def wide_rows(folder: Path, runs: int) -> bool:
    with rig(folder, two_servers=True) as own:
        return Load(own, "documents", DOCUMENTS, 40_000).against_pipe(runs, 1.2, 1)


@contextlib.contextmanager
def capped_relay(server_port: int) -> Iterator[int]:
    """Gives the relay's port."""
    with CappedRelay(server_port, CAPPED_BYTES_PER_SECOND) as relay:
        yield relay.port
        relay.shutdown()


def four_against_one(parameter: str, load_over: Callable[[int], Cost], runs: int) -> bool:
    """`load_over` runs a load over so many capped connections, which `parameter` sets."""
    print(f"  Each of these connections carries {CAPPED_BYTES_PER_SECOND / 1e6:.0f} MB a second", flush=True)
    one, four = interleaved({f"{parameter}={count}": partial(load_over, count) for count in (1, 4)}, runs).values()
    return goal("Rate over four connections, against one", one.seconds / four.seconds, least=3)


def over_several_connections(folder: Path, runs: int) -> bool:
    with rig(folder, two_servers=True) as own, capped_relay(own.server.port) as port:
        load = Load(own, "orders", ORDERS, 700_000)
        return four_against_one("loadparallel", lambda count: load.by_piste(port=port, loadparallel=count), runs)


def written_over_several_connections(folder: Path, runs: int) -> bool:
    with rig(folder, two_servers=True) as own, capped_relay(own.target_server.port) as port:
        load = Load(own, "orders", ORDERS, 1_400_000)
        return four_against_one(
            "loadwriters", lambda count: load.by_piste(apply={"port": port, "loadwriters": count}), runs
        )
