"""Runs the tests that need outside programs, such as PgBouncer, Debezium and MinIO. It installs those first."""

import argparse
import os
import subprocess
import sys
import time

import pytest

from harness import minio, peers, pgbouncer, prometheus
from harness.postgres_programs import FIRST_WITH_FAILOVER_SLOTS, NEWEST, OLDEST, VERSION_VARIABLE, programs
from harness.system import ROOT, CannotInstall

# Each part's title, the mark of its tests, and the version of the servers whose test names none.
PARTS = [
    (f"End-to-end tests on PostgreSQL {OLDEST}", "uses_postgres", OLDEST),
    (f"End-to-end tests on PostgreSQL {NEWEST}", "uses_postgres", NEWEST),
    ("Failover, PgBouncer, pg_upgrade, mixed versions, Debezium and Snowflake's peers", "conformance", NEWEST),
]


def install() -> None:
    """Ends the task with all that is missing, so that no test is left out unnoticed."""
    missing = []
    for version in (OLDEST, FIRST_WITH_FAILOVER_SLOTS, NEWEST):
        try:
            print(f"PostgreSQL {version}: {programs(version)}", flush=True)
        except CannotInstall as error:
            missing.append(str(error))
    others = {
        "PgBouncer": pgbouncer.program,
        "MinIO": minio.program,
        "sqlfluff and gosnowflake": peers.python,
        "Prometheus": prometheus.promtool,
    }
    for name, program in others.items():
        try:
            print(f"{name}: {program()}", flush=True)
        except CannotInstall as error:
            missing.append(str(error))
    if missing:
        raise SystemExit("\n".join([*missing, "No test has run."]))


def run_pytest(marks: str, version: int, arguments: list[str]) -> int:
    options = ["-q", "-n", "3", "--dist", "worksteal", "-o", "norecursedirs=", "-m", marks]
    environment = os.environ | {VERSION_VARIABLE: str(version)}
    return subprocess.run([sys.executable, "-m", "pytest", *options, *arguments], cwd=ROOT, env=environment).returncode


def main() -> None:
    parser = argparse.ArgumentParser(
        "cargo xtask conformance", description=__doc__, epilog="Other arguments go to pytest.", allow_abbrev=False
    )
    parser.add_argument("--short", action="store_true", help="run only the tests with the mark `short`")
    parser.add_argument("-m", metavar="MARKS", help="run only the tests with these marks, as in pytest")
    options, arguments = parser.parse_known_args()
    install()
    narrowed = " and short" * options.short + (f" and ({options.m})" if options.m else "")
    codes, summary = [], []
    for title, mark, version in PARTS:
        print(f"\n{title}", flush=True)
        began = time.monotonic()
        codes.append(code := run_pytest(mark + narrowed, version, arguments))
        outcome = {0: "passed", pytest.ExitCode.NO_TESTS_COLLECTED: "no test was selected"}.get(code, "FAILED")
        summary.append(f"{title}: {outcome} ({time.monotonic() - began:.0f} s)")
    print("", *summary, sep="\n")
    # The caller's own selection may leave a part empty, but not all of them.
    allowed = {0, pytest.ExitCode.NO_TESTS_COLLECTED} if arguments or options.m else {0}
    if 0 not in codes or not allowed.issuperset(codes):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
