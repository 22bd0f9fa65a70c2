"""Replicates a database that is being written to, kills the workers on the way, and compares the rows."""

import argparse
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path

from harness import scenarios, servers
from harness.dashboard import Dashboard
from harness.home import Home
from harness.mssql import Mssql
from harness.snowflake import Snowflake
from standins.certificates import Authority

from . import demo_postgres, scripts
from .show import Show, compare, piste


def new_sql_server(authority: Authority) -> Mssql:
    return Mssql(**servers.mssql_parameters(servers.start_mssql(authority), authority))


def shop(home: Home, authority: Authority, snowflake: Snowflake, end: Callable[[Show], None]) -> None:
    source, copy = new_sql_server(authority), new_sql_server(authority)
    print("Loading the sample shop into the SQL Server stand-in", flush=True)
    scenarios.load_shop(source)
    print(scenarios.set_up(home, "multi-target", SRC=source, DR=copy, DWH=snowflake), end="", flush=True)
    show = Show(home, lambda: source.run((scenarios.SHOP / "workload.sql").read_text()))
    show.run()
    compare(source, copy, "the copy", source.tables())
    compare(source, snowflake, "Snowflake", [table for table in source.tables() if table.startswith("report.")])
    end(show)


def dump(home: Home, authority: Authority, target: Snowflake, script: Path, end: Callable[[Show], None]) -> None:
    source = new_sql_server(authority)
    print(f"Loading {script} into the SQL Server stand-in", flush=True)
    scripts.load(source, script)
    if not (tables := source.tables()):
        raise SystemExit(f"{script} creates no table")
    piste(home, "prepare database=source", **source.parameters)
    piste(home, "prepare database=target", **target.parameters)
    piste(home, "prepare process=capture id=1 name=demo", **source.parameters, dmlinclude="%.%", loadinclude="%.%")
    piste(home, "prepare process=apply id=1 capturename=demo", **target.parameters)
    show = Show(home, scripts.workload_for(source))
    show.run()
    compare(source, target, "Snowflake", tables)
    end(show)


def main() -> None:
    parser = argparse.ArgumentParser("cargo xtask demo", description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "source", nargs="?", choices=["postgres"], help="replicate pgbench, on a real PostgreSQL server"
    )
    choice.add_argument(
        "--script", type=Path, metavar="FILE", help="a T-SQL dump to replicate in place of the sample shop"
    )
    parser.add_argument("--keep", action="store_true", help="leave the pipelines and the dashboard running")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="piste-demo-") as folder:
        home, authority = Home(Path(folder)), Authority(Path(folder))
        snowflake = Snowflake(**servers.snowflake_parameters(servers.start_snowflake(authority)))
        try:
            url = Dashboard(home).url
            print(f"The dashboard is at {url}\n", flush=True)

            def end(show: Show) -> None:
                if arguments.keep:
                    show.keep_running(url)
                else:
                    print("\nWith --keep, the pipelines and the dashboard stay running.")

            if arguments.script:
                dump(home, authority, snowflake, arguments.script, end)
            else:
                (demo_postgres.run if arguments.source else shop)(home, authority, snowflake, end)
        except (AssertionError, OSError, UnicodeError) as error:
            raise SystemExit(f"The demonstration failed: {error}") from None
        finally:
            home.close()
            snowflake.close()


if __name__ == "__main__":
    main()
