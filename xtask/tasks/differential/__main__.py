import argparse
import contextlib
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from harness import servers
from harness.database import Database
from harness.home import Home
from harness.matrix import SOURCES, TARGETS
from harness.mssql import Mssql
from harness.pipeline import Pipeline
from harness.postgres_server import PostgresServer
from harness.snowflake import Snowflake
from harness.system import memory_folder
from standins.certificates import Authority

from . import __doc__ as description
from .plans import Step, draw_steps, run_steps, shrink


class Runner:
    """Runs plans one after another, each on new databases."""

    def __init__(self, ends: contextlib.ExitStack) -> None:
        self.authority = Authority(Path(ends.enter_context(tempfile.TemporaryDirectory())))
        PostgresServer.PARENT_FOLDER = memory_folder()
        self.postgres = PostgresServer(self.authority)
        ends.callback(self.postgres.stop)

    def _new_database(self, kind: str, name: str, ends: contextlib.ExitStack) -> Database:
        database: Database
        if kind == "postgres":
            database = self.postgres.create_database(name, tls=False)
            ends.callback(self.postgres.drop_database, name)
        elif kind == "mssql":
            tds = servers.start_mssql(None)
            ends.callback(tds.stop)
            database = Mssql(**servers.mssql_parameters(tds, self.authority))
        else:
            snowflake = servers.start_snowflake(self.authority)
            ends.callback(snowflake.stop)
            database = Snowflake(**servers.snowflake_parameters(snowflake))
        ends.callback(database.close)
        database.create_schemas("dbo")
        return database

    def run(self, pair: tuple[str, str], seed: int, steps: list[Step]) -> str | None:
        with contextlib.ExitStack() as ends:
            source = self._new_database(pair[0], "source", ends)
            target = self._new_database(pair[1], "target", ends)
            home = Home(Path(ends.enter_context(tempfile.TemporaryDirectory(dir=memory_folder()))))
            ends.callback(home.close)
            return run_steps(Pipeline(home, source, target), seed, steps)


def run_share(arguments: argparse.Namespace, runs: list[tuple[tuple[str, str], int]]) -> int:
    """Prints each failure, and returns how many there were."""
    failures = 0
    with contextlib.ExitStack() as ends:
        runner = Runner(ends)
        for pair, seed in runs:
            steps = draw_steps(seed)
            if failure := runner.run(pair, seed, steps):
                failures += 1
                if arguments.shrinks:
                    failure = shrink(steps, failure, partial(runner.run, pair, seed))
                print(f"--source {pair[0]} --target {pair[1]} --seed {seed}: {failure}", flush=True)
    return failures


def main() -> None:
    parser = argparse.ArgumentParser("cargo xtask differential", description=description)
    parser.add_argument("--seed", type=int, default=1, help="the first seed")
    parser.add_argument("--seeds", type=int, default=1, help="how many, for each pair of source and target")
    parser.add_argument("--source", choices=SOURCES, help="only this one")
    parser.add_argument("--target", choices=TARGETS, help="only this one")
    parser.add_argument("--no-shrink", action="store_false", dest="shrinks", help="print a failure with all its steps")
    arguments = parser.parse_args()
    sources = [arguments.source] if arguments.source else SOURCES
    targets = [arguments.target] if arguments.target else TARGETS
    seeds = range(arguments.seed, arguments.seed + arguments.seeds)
    runs = [((source, target), seed) for source in sources for target in targets for seed in seeds]
    # A run spends part of its time waiting.
    jobs = min(len(runs), 2 * (os.cpu_count() or 1))
    if jobs == 0:
        parser.error("--seeds must be at least 1")
    with ProcessPoolExecutor(jobs) as pool:
        failures = sum(pool.map(partial(run_share, arguments), [runs[job::jobs] for job in range(jobs)]))
    print(f"{len(runs)} runs, {failures} failed")
    raise SystemExit(failures > 0)


if __name__ == "__main__":
    main()
