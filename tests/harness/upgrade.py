"""A PostgreSQL server that pg_upgrade has made from an older one."""

from .postgres_server import SETTINGS, PostgresServer
from .servers import PASSWORD, USER
from .system import free_port


class UpgradedServer(PostgresServer):
    """It has the address of the old server, which must have been shut down."""

    def __init__(self, old: PostgresServer, version: int) -> None:
        self.old, self.version = old, version
        super().__init__(old.authority, version, **old.settings)

    def _create_data(self, *options: str) -> None:
        # Both servers must agree on checksums, which are on by default from 18.
        super()._create_data(*options, *["--no-data-checksums"] * (self.old.version < 18 <= self.version))
        settings = " ".join(f"-c {name}={value}" for name, value in SETTINGS.items())
        old = [f"--old-bindir={self.old.programs}", f"--old-datadir={self.old.data}", f"--old-port={free_port()}"]
        new = [f"--new-bindir={self.programs}", f"--new-datadir={self.data}", f"--new-port={free_port()}"]
        both = [f"--old-options={settings}", f"--new-options={settings}", f"--username={USER}", "--no-sync"]
        self._run("pg_upgrade", *old, *new, *both, PGPASSWORD=PASSWORD)
