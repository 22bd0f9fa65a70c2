"""Drains a backlog in PostgreSQL's log. Each run starts from copies of one slot, one home and one target."""

import contextlib
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness.debezium import FOLDER as DEBEZIUM_FOLDER
from harness.debezium import java_command
from harness.postgres_programs import programs
from harness.servers import PASSWORD, USER
from harness.system import wait_for

from .measure import Cost, goal, interleaved, timed
from .rig import DOCUMENTS, ORDERS, Rig, rig, until

# Each workload's transactions, and the changes in one.
SIZES = {"orders": (10_000, 100), "pgbench": (100_000, 4), "documents": (3_000, 10)}


class Backlog:
    def __init__(self, rig: Rig, workload: str, scale: int = 1) -> None:
        self.rig, source = rig, rig.source
        transactions, changes = SIZES[workload]
        transactions *= scale
        if workload == "orders":
            source.run(ORDERS + "CALL add_orders(1, 100000)")
        elif workload == "documents":
            source.run(DOCUMENTS)
        else:
            rig.server.client("pgbench", "--initialize", "--scale=5", "source")
            source.run("ALTER TABLE pgbench_history REPLICA IDENTITY FULL")
        source.run(
            f"CREATE TABLE finish (id int PRIMARY KEY); CREATE PUBLICATION peers FOR TABLE finish, {', '.join(source.tables())}"
        )
        rig.prepare()
        rig.once("capture"), rig.once("apply")
        with contextlib.closing(rig.target_server.connect("target")) as target:
            for database in (source, target):
                database.run("VACUUM ANALYZE")
        self.slot = source.value("SELECT slot_name FROM pg_replication_slots")
        source.run(f"SELECT pg_copy_logical_replication_slot('{self.slot}', 'start')")
        self.rig.on_target_server("ALTER DATABASE target RENAME TO loaded")
        shutil.copytree(rig.home.path(""), rig.home.folder / "loaded")
        if workload == "orders":
            source.run(f"CALL churn({transactions})")
        elif workload == "documents":
            source.run(f"CALL write_documents({transactions})")
        else:
            source.run("ALTER DATABASE source SET synchronous_commit = off")
            rig.server.client("pgbench", "-n", "-Mprepared", f"-t{transactions}", "--random-seed=1", "source")
        source.run("INSERT INTO finish VALUES (1)")
        source.run("CHECKPOINT")
        self.end, self.changes = source.value("SELECT pg_current_wal_lsn()"), transactions * changes
        print(f"The backlog {workload}: {self.changes:,} changes in {transactions:,} transactions", flush=True)

    def rewind(self, target: bool = False) -> None:
        source, home = self.rig.source, self.rig.home
        wait_for(lambda: not source.run("SELECT 1 FROM pg_replication_slots WHERE active"), "the slot to be free")
        source.run(f"SELECT pg_drop_replication_slot('{self.slot}')")
        source.run(f"SELECT pg_copy_logical_replication_slot('start', '{self.slot}')")
        shutil.rmtree(home.path(""))
        shutil.copytree(home.folder / "loaded", home.path(""))
        if target:
            self.rig.on_target_server(
                "DROP DATABASE IF EXISTS target WITH (FORCE)", "CREATE DATABASE target TEMPLATE loaded", "CHECKPOINT"
            )

    def trail_bytes(self, home: Path) -> int:
        return sum(path.stat().st_size for path in home.rglob("*.trail"))

    def piste(self, **parameters: int) -> Cost:
        self.rewind()
        if parameters:
            self.rig.home.piste("alter process=capture id=1", code=0, **parameters)
        cost, home = self.rig.once("capture"), self.rig.home
        counts = [
            table["inserts"] + table["updates"] + table["deletes"]
            for table in home.status("capture")["activity"].values()
        ]
        if sum(counts) != self.changes + 1:
            raise SystemExit(f"piste captured {sum(counts)} changes")
        self.captured_bytes = self.trail_bytes(home.path("")) - self.trail_bytes(home.folder / "loaded")
        return cost

    def recvlogical(self) -> Cost:
        self.rewind()
        (file := self.rig.home.folder / "pgoutput").unlink(missing_ok=True)
        options = ["-o", "proto_version=1", "-o", "publication_names=peers", f"--endpos={self.end}", f"--file={file}"]
        cost = timed(
            [programs() / "pg_recvlogical", "-d", "source", "--slot", self.slot, "--start", "--no-loop", *options],
            self.rig.server.login(),
        )
        self.pgoutput_bytes = file.stat().st_size
        return cost

    def debezium(self) -> Callable[[], Cost]:
        java = java_command(Path(__file__).with_name("Drain.java"))
        settings = [
            "connector.class=io.debezium.connector.postgresql.PostgresConnector",
            "plugin.name=pgoutput",
            "publication.name=peers",
            "publication.autocreate.mode=disabled",
            "schema.include.list=public",
            "database.dbname=source",
            f"database.port={self.rig.server.port}",
            f"database.user={USER}",
            f"database.password={PASSWORD}",
            f"slot.name={self.slot}",
        ]

        def run() -> Cost:
            self.rewind()
            # Debezium writes its log into the working folder.
            return timed([*java, str(self.changes + 1), *settings], folder=DEBEZIUM_FOLDER)

        return run

    def in_mode(self, mode: str) -> Cost:
        """The time to the target under a write mode. The table without a key is a change log then."""
        self.rewind(target=True)
        if mode != "replica":
            self.rig.home.piste(f"alter process=apply id=1 writemode=public.pgbench_history:changelog,public.%:{mode}")
            # This alters the target's tables.
            self.rig.once("apply")
        with contextlib.closing(self.rig.target_server.connect("target")) as target:
            for sql in ("VACUUM FULL ANALYZE", "VACUUM", "CHECKPOINT"):
                target.run(sql)
            cost = self.rig.replicating(lambda: target.run("SELECT 1 FROM finish"))
        self.rig.home.piste("compare id=1")
        return cost

    def to_target(self, by_subscription: bool, before: Callable[[], None] = lambda: None) -> Cost:
        self.rewind(target=True)
        before()
        with contextlib.closing(self.rig.target_server.connect("target")) as target:

            def arrived() -> object:
                return target.run("SELECT 1 FROM finish")

            if by_subscription:
                start = time.monotonic()
                target.run(subscription(self.rig, f"create_slot = false, slot_name = '{self.slot}'"))
                cost = until(arrived, start)
                for sql in UNSUBSCRIBE:
                    target.run(sql)
            else:
                cost = self.rig.replicating(arrived)
        self.rig.check_equal()
        return cost


UNSUBSCRIBE = [
    "ALTER SUBSCRIPTION peer DISABLE",
    "ALTER SUBSCRIPTION peer SET (slot_name = NONE)",
    "DROP SUBSCRIPTION peer",
]


def subscription(rig: Rig, options: str) -> str:
    source = f"host=127.0.0.1 port={rig.server.port} dbname=source user={USER} password={PASSWORD}"
    return f"CREATE SUBSCRIPTION peer CONNECTION '{source}' PUBLICATION peers WITH (copy_data = false, {options})"


def capture(folder: Path, runs: int, tls: bool = False) -> bool:
    with rig(folder, tls, two_servers=True) as own:
        backlog = Backlog(own, "orders")
        piste, peer, debezium = interleaved(
            {"piste-capture": backlog.piste, "pg_recvlogical": backlog.recvlogical, "Debezium": backlog.debezium()},
            runs,
        ).values()
    print(f"  The trail has {backlog.captured_bytes / 1e6:.1f} MB, and pgoutput {backlog.pgoutput_bytes / 1e6:.1f} MB")
    return all(
        [
            goal("Rate, against pg_recvlogical's", peer.seconds / piste.seconds, least=2.5),
            goal("Rate, against Debezium's", debezium.seconds / piste.seconds, least=8),
            goal("Debezium's CPU, against piste's", debezium.cpu / piste.cpu, least=10),
            goal("Memory in MiB", piste.mib, most=100),
            goal("pgoutput's bytes, against the trail's", backlog.pgoutput_bytes / backlog.captured_bytes, least=3),
        ]
    )


def replicate(folder: Path, runs: int, tls: bool = False) -> bool:
    reached = []
    for workload, least in (("orders", 2), ("pgbench", 1.5)):
        with rig(folder / workload, tls, two_servers=True) as own:
            reached.append(against_subscription(Backlog(own, workload), runs, least))
    return all(reached)


def against_subscription(backlog: Backlog, runs: int, least: float) -> bool:
    piste, peer = interleaved(
        {"piste": partial(backlog.to_target, False), "subscription": partial(backlog.to_target, True)}, runs
    ).values()
    return goal("Rate, against the subscription's", peer.seconds / piste.seconds, least=least)


def wide_rows(folder: Path, runs: int) -> bool:
    """Rounds gain nothing with large rows. They must lose nothing either."""
    with rig(folder, two_servers=True) as own:
        backlog = Backlog(own, "documents")
        default, streamed, _ = interleaved(
            {
                "piste-capture": backlog.piste,
                "The same, roundbytes=0": partial(backlog.piste, roundbytes=0),
                "pg_recvlogical": backlog.recvlogical,
            },
            runs,
        ).values()
        return all(
            [
                goal("Time, against that of streaming alone", default.seconds / streamed.seconds, most=1.1),
                goal("Memory in MiB", default.mib, most=100),
                against_subscription(backlog, runs, least=0.8),
            ]
        )


def modes(folder: Path, runs: int) -> bool:
    with rig(folder, two_servers=True) as own:
        backlog = Backlog(own, "pgbench")
        replica, soft, history = interleaved(
            {mode: partial(backlog.in_mode, mode) for mode in ("replica", "soft", "history")}, runs
        ).values()
    return all(
        [
            goal("Time of soft, against replica's", soft.seconds / replica.seconds, most=1.2),
            goal("Time of history, against replica's", history.seconds / replica.seconds, most=2.5),
        ]
    )
