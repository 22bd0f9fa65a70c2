"""A physical standby of a PostgreSQL server."""

from .postgres_programs import FIRST_WITH_FAILOVER_SLOTS
from .postgres_server import PostgresServer
from .servers import PASSWORD, USER
from .system import wait_for

SLOT = "physical"


class Standby(PostgresServer):
    """It streams through the slot `SLOT`, and copies the primary's failover slots if its version can."""

    def __init__(self, primary: PostgresServer) -> None:
        self.primary = primary
        super().__init__(primary.authority, primary.version)

    def _create_data(self, *options: str) -> None:
        source = f"host=127.0.0.1 port={self.primary.port} user={USER} password={PASSWORD} dbname=postgres"
        backup = ["--pgdata=data", "--checkpoint=fast", "--no-sync", "--create-slot", f"--slot={SLOT}"]
        self._run("pg_basebackup", f"--dbname={source}", *backup, *options)
        # These are not on the command line, so that `configure` can change them.
        settings = {"primary_conninfo": source, "primary_slot_name": SLOT, "hot_standby_feedback": "on"}
        if self.primary.version >= FIRST_WITH_FAILOVER_SLOTS:
            settings["sync_replication_slots"] = "on"
        with open(self.data / "postgresql.auto.conf", "a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in settings.items())
        (self.data / "standby.signal").touch()

    def wait_until_caught_up(self) -> None:
        written = self.primary.value("SELECT pg_current_wal_flush_lsn()")
        wait_for(lambda: self.value(f"SELECT pg_last_wal_replay_lsn() >= '{written}'"), "the standby to catch up")

    def wait_for_synced_slot(self) -> None:
        """Waits for a logical slot that will survive a promotion. Its consumer has to be running."""

        def synced() -> bool:
            # The copy stays temporary until the primary's slot has moved past a record of running transactions.
            self.primary.value("SELECT pg_log_standby_snapshot()")
            # A reload wakes the process that copies slots, which otherwise waits for up to 30 seconds.
            self.value("SELECT pg_reload_conf()")
            usable = "synced AND NOT temporary AND invalidation_reason IS NULL"
            return bool(self.value(f"SELECT count(*) FROM pg_replication_slots WHERE {usable}"))

        wait_for(synced, "a synced slot on the standby")

    def promote(self) -> None:
        if not self.value("SELECT pg_promote()"):
            raise OSError(f"The standby was not promoted:\n{self.log}")
