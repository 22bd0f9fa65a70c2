"""pgbench through a capture and two applies that share only an S3 server, and the faults of that set-up."""

import contextlib
import random
import subprocess
import uuid
from pathlib import Path
from typing import Any

from .home import Home, Worker
from .hosts import Hosts, lose_disk
from .minio import BUCKET, Minio
from .postgres import Postgres
from .postgres_programs import programs
from .postgres_server import PostgresServer
from .store_relay import StoreRelay
from .system import wait_for

TABLES = [f"public.pgbench_{name}" for name in ("accounts", "branches", "tellers", "history")]
# pgbench adds the same amount to each of these in one transaction.
TOTALS = """SELECT (SELECT sum(abalance) FROM public.pgbench_accounts), (SELECT sum(bbalance) FROM public.pgbench_branches),
    (SELECT coalesce(sum(delta), 0) FROM public.pgbench_history), (SELECT count(*) FROM public.pgbench_history)"""


class StoreChaos:
    """Each fault returns once the rows flow again."""

    def __init__(
        self, folder: Path, server: PostgresServer, minio: Minio, seed: int, ends: contextlib.ExitStack
    ) -> None:
        self.server, self.rng = server, random.Random(seed)
        self.relay = StoreRelay(minio.port)
        ends.callback(self.relay.stop)
        store = {"trailstore": f"s3://{BUCKET}/{uuid.uuid4()}", "trailkey": "a key for this run"}
        self.hosts = Hosts(folder, store, minio.variables(self.relay.url))
        ends.callback(self.hosts.close)
        self.source = server.create_database("app", tls=False)
        server.client("pgbench", "--initialize", "app")
        self.source.run("ALTER TABLE public.pgbench_history REPLICA IDENTITY FULL")
        self.hosts.prepare_capture(self.source, dmlinclude="public.%", ddlinclude="public.%", segmentbytes=20_000)
        self.standby = self.hosts.standby()
        self.targets = {id: server.create_database(f"copy_{id}", tls=False) for id in (1, 2)}
        self.homes = {id: self.hosts.add_apply(id, target) for id, target in self.targets.items()}
        self.hosts.capture.once("capture")
        for id, home in self.homes.items():
            home.once("apply", id)
        self.loaded = self._row_versions()

        self.active: Home = self.hosts.capture
        self.capture: Worker = self.active.start("capture")
        self.applies = {id: home.start("apply", id) for id, home in self.homes.items()}
        command: list[Any] = [programs(server.version) / "pgbench", "-n", "-R100", "-T86400", "app"]
        self.pgbench = subprocess.Popen(command, env=server.login(), stdout=subprocess.DEVNULL)
        ends.callback(self._stop_pgbench)
        self.let_rows_flow()

    def _stop_pgbench(self) -> None:
        self.pgbench.kill()
        self.pgbench.wait()

    def _row_versions(self) -> list[Any]:
        """Of each target, the transaction that wrote a row which pgbench has not changed. A reload would."""
        untouched = "SELECT min(xmin::text::bigint) FROM public.pgbench_accounts"
        return [target.value(untouched) for target in self.targets.values()]

    def _transactions(self, database: Postgres) -> int:
        [(accounts, branches, history, count)] = database.run(TOTALS)
        if not accounts == branches == history:
            raise AssertionError(f"a state that the source never had: {accounts}, {branches} and {history}")
        return int(count)

    def _check_workers(self) -> None:
        for worker in (self.capture, *self.applies.values()):
            if worker.process.poll() is not None:
                raise AssertionError(f"{worker.log_file} has ended:\n{worker.log}")

    def _wait_for_targets(self, transactions: int) -> None:
        def have_them() -> bool:
            self._check_workers()
            return all(self._transactions(target) >= transactions for target in self.targets.values())

        wait_for(have_them, "the targets to go on")

    def let_rows_flow(self) -> None:
        self._wait_for_targets(self._transactions(self.source) + self.rng.randrange(1, 50))

    def lost_disk_of_the_capture(self) -> None:
        lose_disk(self.active)
        self.capture = self.active.start("capture")
        self.let_rows_flow()

    def lost_disk_of_an_apply(self) -> None:
        lose_disk(home := self.homes[id := self.rng.choice(list(self.homes))])
        self.applies[id] = home.start("apply", id)
        self.let_rows_flow()

    def second_capture(self) -> None:
        older, (self.active, self.standby) = self.capture, (self.standby, self.active)
        self.capture = self.active.start("capture")
        if "has taken over the trail" not in (log := older.wait(78)):
            raise AssertionError(f"the older capture ended for another reason:\n{log}")
        self.let_rows_flow()

    def _begin_outage(self) -> None:
        """Returns once the capture's disk has changes that the store lacks."""
        self.relay.is_down = True
        before = self.active.status("capture")["sequence"]

        def goes_on_alone() -> bool:
            status = self.active.status("capture")
            return bool(status["sequence"] > before + 200 and "only to its disk" in "".join(status["problems"]))

        wait_for(goes_on_alone, "the capture to go on without the store")

    def outage_of_the_store(self) -> None:
        self._begin_outage()
        self.relay.is_down = False
        self.let_rows_flow()

    def lost_disk_during_an_outage(self) -> None:
        self._begin_outage()
        lose_disk(self.active)
        self.capture = self.active.start("capture")
        self.relay.is_down = False
        self.let_rows_flow()

    def finish(self) -> int:
        """Checks every row, and that no table was loaded again. Returns the count of transactions."""
        self._stop_pgbench()
        wait_for(
            lambda: not self.source.run("SELECT 1 FROM pg_stat_activity WHERE application_name = 'pgbench'"), "pgbench"
        )
        self._wait_for_targets(transactions := self._transactions(self.source))
        digests = [f"SELECT count(*), sum(hashtextextended(t::text, 0)) FROM {table} t" for table in TABLES]
        for id, target in self.targets.items():
            if [target.run(sql) for sql in digests] != [self.source.run(sql) for sql in digests]:
                raise AssertionError(f"the target of apply {id} differs from the source")
        if self._row_versions() != self.loaded:
            raise AssertionError("a table was loaded again")
        return transactions
