"""pgbench, replicated to a second database and to Snowflake while a reader checks the copy's balances."""

from collections.abc import Callable

from harness.home import Home
from harness.postgres_server import PostgresServer
from harness.snowflake import Snowflake
from standins.certificates import Authority

from .show import Show, compare, piste

SUMS = """SELECT (SELECT sum(abalance) FROM pgbench_accounts), (SELECT sum(tbalance) FROM pgbench_tellers),
    (SELECT sum(bbalance) FROM pgbench_branches)"""


def run(home: Home, authority: Authority, snowflake: Snowflake, end: Callable[[Show], None]) -> None:
    server = PostgresServer(authority)
    try:
        source, copy = server.create_database("bank"), server.create_database("copy")
        server.client("pgbench", "--initialize", "--quiet", "bank")
        # It has no key, so only whole old rows can tell which one has changed.
        source.run("ALTER TABLE pgbench_history REPLICA IDENTITY FULL")
        piste(home, "prepare database=source", **source.parameters)
        piste(
            home,
            "prepare process=capture id=1 name=bank",
            **source.parameters,
            dmlinclude="public.%",
            loadinclude="public.%",
        )
        for id, target in enumerate([copy, snowflake], 1):
            piste(home, "prepare database=target", **target.parameters)
            piste(home, f"prepare process=apply id={id} capturename=bank", **target.parameters)
        # A table that is being loaded is not yet in step with the others.
        home.once("capture")
        home.once("apply")
        seen = set()

        def check() -> None:
            seen.add(sums := copy.run(SUMS)[0])
            if len(set(sums)) > 1:
                raise SystemExit(f"The copy has shown part of a transaction: its sums were {sums}")

        show = Show(
            home, lambda: server.client("pgbench", "--no-vacuum", "--client=2", "--transactions=10", "bank"), check
        )
        show.run()
        print(f"\nReads of the copy saw {len(seen)} states. In each, accounts, tellers and branches had the same sum.")
        compare(source, copy, "the copy", source.tables())
        compare(source, snowflake, "Snowflake", source.tables())
        end(show)
    finally:
        home.close()
        server.stop()
