"""The distribution's PgBouncer in front of a PostgreSQL server, on a free loopback port."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import psycopg

from .postgres_server import PostgresServer
from .servers import PASSWORD, USER
from .system import free_port, public_folder, unpack_debian_packages, wait_for


def program() -> Path:
    root = unpack_debian_packages("pgbouncer", folder=public_folder("pgbouncer"), with_dependencies=True)
    return root / "usr/sbin/pgbouncer"


class PgBouncer:
    def __init__(self, server: PostgresServer, **settings: Any) -> None:
        """Beyond its address, login and TLS, it has the default of each setting that is not given."""
        command = program()
        self.folder, self.port = Path(tempfile.mkdtemp(prefix="piste-pgbouncer-")), free_port()
        place = {"listen_addr": "127.0.0.1", "listen_port": self.port, "unix_socket_dir": ""}
        login = {"auth_type": "scram-sha-256", "auth_file": "users"}
        certificate = server.folder / "server.pem"
        tls = {"client_tls_sslmode": "require", "client_tls_cert_file": certificate, "client_tls_key_file": certificate}
        lines = ["[databases]", f"* = host=127.0.0.1 port={server.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in (place | login | tls | settings).items()]
        (self.folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
        (self.folder / "users").write_text(f'"{USER}" "{PASSWORD}"\n')
        if server.owner:
            os.chown(self.folder, server.owner, -1)
        libraries = ":".join(map(str, command.parents[1].glob("lib/*-linux-gnu")))
        with open(self.folder / "log", "w") as log:
            self.process = subprocess.Popen(
                [command, "pgbouncer.ini"],
                cwd=self.folder,
                env=os.environ | {"LD_LIBRARY_PATH": libraries},
                user=server.owner,
                stdout=log,
                stderr=log,
            )
        wait_for(lambda: self.process.poll() is not None or "process up" in self.log, "PgBouncer to start")
        if not (started := re.search(r"process up: PgBouncer (\d+)\.(\d+)", self.log)):
            raise OSError(f"PgBouncer did not start:\n{self.log}")
        self.version = tuple(map(int, started.groups()))

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def connect(self, name: str) -> psycopg.Connection[Any]:
        """Another client of the pool that piste uses for this database."""
        login: dict[str, Any] = {"dbname": name, "user": USER, "password": PASSWORD, "application_name": "neighbour"}
        return psycopg.connect(host="127.0.0.1", port=self.port, autocommit=True, prepare_threshold=None, **login)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.folder)
