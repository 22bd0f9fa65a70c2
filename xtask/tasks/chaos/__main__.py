import argparse
import contextlib
import re
import shutil
import signal
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from . import __doc__ as description
from . import stores
from .faults import WEIGHTS, Faults
from .world import CAPTURE, Violation, World

FAULTS_BETWEEN_RELOADS = 8


def inject(world: World, count: int, struck: Counter[str]) -> None:
    faults = Faults(world)
    # Every kind comes once before any comes twice.
    plan: list[Callable[[Faults], None]] = [
        *world.rng.sample(list(WEIGHTS), len(WEIGHTS)),
        *world.rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=count),
    ]
    for number, fault in enumerate(plan[:count], 1):
        fault(faults)
        struck[fault.__name__.replace("_", " ")] += 1
        world.revive()
        if number % FAULTS_BETWEEN_RELOADS == 0:
            world.let_all_advance()
            faults.reload()
            print(f"  {number} faults, {world.transactions} transactions, {world.reads} reads of the total", flush=True)


def sabotage(world: World, what: str) -> None:
    """Takes one safeguard away, and injects the fault that it is there for."""
    if what == "fence":
        world.snowflake.edge.rewrite = lambda sql: re.sub(r"EPOCH = \d+ AND COMMIT_NUMBER = \d+", "TRUE", sql)
        Faults(world).overtaken_apply()
    else:
        (world.orders(CAPTURE) / "careless").touch()
        world.let_all_advance()
        Faults(world).power_loss()
    world.let_all_advance()


def main() -> None:
    parser = argparse.ArgumentParser("cargo xtask chaos", description=description)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=100, help="for each source")
    parser.add_argument("--source", choices=["mssql", "postgres"], help="only this one")
    parser.add_argument("--store", action="store_true", help="only the faults of a trail in object storage")
    parser.add_argument("--break", choices=["fence", "sync"], dest="broken", help="show that the checker can fail")
    parser.add_argument("--job-interval", type=int, default=0, metavar="SECONDS", help="of SQL Server's capture job")
    arguments, struck = parser.parse_args(), Counter[str]()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sources = [arguments.source] if arguments.source else ["mssql", "postgres"] * (not arguments.store)
    for source in sources:
        print(
            f"From {source} to Snowflake, SQL Server, PostgreSQL and the merge controller, seed {arguments.seed}",
            flush=True,
        )
        folder = Path(tempfile.mkdtemp(prefix="piste-chaos-"))
        with contextlib.ExitStack() as ends:
            world = World(folder, source, arguments.seed, ends)
            world.tds["source"].server.polling_interval = arguments.job_interval
            try:
                world.begin()
                sabotage(world, arguments.broken) if arguments.broken else inject(world, arguments.faults, struck)
                world.finish()
            except (Violation, TimeoutError) as violation:
                raise SystemExit(f"FAILED: {violation}\n{world.home.piste('status')}The logs are in {folder}") from None
        shutil.rmtree(folder)
        print(
            f"  Every row equals the source, after {world.transactions} transactions and {world.reads} reads of the total."
        )
    if arguments.store or not (arguments.source or arguments.broken):
        print(f"From pgbench through an S3 server to two applies, seed {arguments.seed}", flush=True)
        folder = Path(tempfile.mkdtemp(prefix="piste-chaos-"))
        try:
            stores.run(folder, arguments.seed, arguments.faults, struck)
        except (AssertionError, TimeoutError) as violation:
            raise SystemExit(f"FAILED: {violation}\nThe logs are in {folder}") from None
        shutil.rmtree(folder)
    print("\n".join(f"{count:6} {kind}" for kind, count in struck.most_common()))
    print(f"{struck.total():6} faults, with nothing lost or doubled")


main()
