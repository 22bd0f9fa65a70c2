import argparse
import signal
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness.system import TARGET

from . import __doc__ as description
from . import backlog, ddl, growth, latency, load, net_change, scale, standins, store

BENCHMARKS: dict[str, Callable[[Path, int], bool]] = {
    "net-change": net_change.run,
    "capture": backlog.capture,
    "replicate": backlog.replicate,
    "modes": backlog.modes,
    "load": load.run,
    "load-parallel": load.over_several_connections,
    "load-writers": load.written_over_several_connections,
    "capture-tls": partial(backlog.capture, tls=True),
    "replicate-tls": partial(backlog.replicate, tls=True),
    "load-tls": partial(load.run, tls=True),
    "replicate-wide": backlog.wide_rows,
    "load-wide": load.wide_rows,
    "latency": latency.run,
    "store": store.backlog,
    "store-latency": store.delays,
    "store-applies": store.many_applies,
    "ddl": ddl.run,
    "mssql": standins.mssql,
    "mssql-ddl": standins.mssql_ddl,
    "snowflake": standins.snowflake,
    "growth": growth.run,
    "huge": growth.huge_transaction,
    "scale": scale.run,
}


def main() -> None:
    parser = argparse.ArgumentParser("cargo xtask bench", description=description)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"only these of: {', '.join(BENCHMARKS)}")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {unknown.pop()}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    missed = []
    for name in arguments.names or BENCHMARKS:
        with tempfile.TemporaryDirectory(prefix="bench-", dir=TARGET) as folder:
            missed += [] if BENCHMARKS[name](Path(folder), arguments.runs) else [name]
    raise SystemExit(f"A goal was missed in: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
