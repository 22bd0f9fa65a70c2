"""A real PostgreSQL server on a free loopback port, with TLS and SCRAM."""

import base64
import contextlib
import hashlib
import hmac
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from standins.certificates import Authority

from .postgres import Postgres
from .postgres_programs import programs
from .servers import PASSWORD, USER
from .system import free_port, server_user, wait_for

SETTINGS = {"wal_level": "logical", "max_replication_slots": 40, "max_wal_senders": 40, "fsync": "off"}


def quick_scram_secret(password: str) -> str:
    """A password as the server stores it, but with 16 rounds of hashing at each login in place of 4,096."""
    rounds, salt = 16, os.urandom(16)
    salted = hashlib.pbkdf2_hmac("sha256", password.encode(), salt, rounds)
    stored_key = hashlib.sha256(hmac.digest(salted, b"Client Key", "sha256")).digest()
    server_key = hmac.digest(salted, b"Server Key", "sha256")
    encoded = [base64.b64encode(part).decode() for part in (salt, stored_key, server_key)]
    return "SCRAM-SHA-256${}:{}${}:{}".format(rounds, *encoded)


class PostgresServer:
    # Where servers keep their files. None stands for the temporary folder.
    PARENT_FOLDER: Path | None = None

    def __init__(
        self,
        authority: Authority,
        version: int | None = None,
        environment: dict[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        """`environment` adds variables to the server's process. `settings` go on its command line."""
        self.programs, self.authority, self.owner = programs(version), authority, server_user()
        self.environment = {name: str(value) for name, value in (environment or {}).items()}
        self.folder = Path(tempfile.mkdtemp(prefix="piste-postgres-", dir=self.PARENT_FOLDER))
        self.port = settings.get("port") or free_port()
        self.data = self.folder / "data"
        (self.folder / "password").write_text(quick_scram_secret(PASSWORD))
        shutil.copy(authority.server_file, self.folder / "server.pem")
        (self.folder / "server.pem").chmod(0o600)
        for path in [self.folder, *self.folder.iterdir()] if self.owner else []:
            os.chown(path, self.owner or 0, -1)
        place = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": ""}
        tls = {"ssl": "on", "ssl_cert_file": "../server.pem", "ssl_key_file": "../server.pem"}
        self.settings: dict[str, Any] = SETTINGS | place | tls | settings
        try:
            self._create_data()
            self.version = int((self.data / "PG_VERSION").read_text())
            self.start()
        except Exception:
            shutil.rmtree(self.folder)
            raise

    def _create_data(self, *options: str) -> None:
        login = ["-U", USER, "--pwfile=password", "--auth=scram-sha-256"]
        self._run("initdb", "-D", "data", "--no-sync", "--encoding=UTF8", "--locale=C", *login, *options)

    def _start(self, program: str, *arguments: str, **variables: str) -> subprocess.Popen[bytes]:
        with open(self.folder / "log", "a") as log:
            return subprocess.Popen(
                [self.programs / program, *arguments],
                cwd=self.folder,
                env=os.environ | self.environment | variables,
                user=self.owner,
                stdout=log,
                stderr=log,
            )

    def _run(self, program: str, *arguments: str, **variables: str) -> None:
        """Runs a program to its end, as the server's user and in its folder."""
        if self._start(program, *arguments, **variables).wait():
            raise OSError(f"{program} failed:\n{self.log}")

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"

    def start(self) -> None:
        earlier = len(self.log)
        self.process = self._start(
            "postgres", "-D", "data", *(f"--{name}={value}" for name, value in self.settings.items())
        )
        wait_for(
            lambda: self.process.poll() is not None or "ready to accept" in self.log[earlier:], "PostgreSQL to start"
        )
        if self.process.poll() is not None:
            raise OSError(f"PostgreSQL did not start:\n{self.log}")

    def shut_down(self, seconds: float = 60) -> None:
        """A fast, clean shutdown. `start` brings the server back, and open connections are lost."""
        self.process.send_signal(signal.SIGINT)
        wait_for(lambda: self.process.poll() is not None, "PostgreSQL to shut down", seconds)

    def crash(self) -> None:
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def stop(self) -> None:
        """Ends the server for good, and removes its files and snapshots."""
        self.crash()
        shutil.rmtree(self.folder)

    def snapshot(self) -> Path:
        """A cold copy of the data folder, replication slots included. It restarts the server."""
        snapshot = Path(tempfile.mkdtemp(prefix="snapshot-", dir=self.folder)) / "data"
        self.shut_down()
        subprocess.run(["cp", "-a", self.data, snapshot], check=True)
        self.start()
        return snapshot

    def restore(self, snapshot: Path) -> None:
        """Puts a snapshot back, on the same timeline. It restarts the server."""
        # All that a clean shutdown would save is about to be removed.
        self.crash()
        shutil.rmtree(self.data)
        subprocess.run(["cp", "-a", snapshot, self.data], check=True)
        self.start()

    def connect(self, name: str = "postgres", tls: bool = True) -> Postgres:
        """`tls` says how piste connects."""
        security = {"tlsca": self.authority.file} if tls else {"tls": "off"}
        return Postgres(server="127.0.0.1", port=self.port, dbname=name, user=USER, password=PASSWORD, **security)

    def login(self) -> dict[str, str]:
        """The environment for PostgreSQL's own clients."""
        return os.environ | {"PGHOST": "127.0.0.1", "PGPORT": str(self.port), "PGUSER": USER, "PGPASSWORD": PASSWORD}

    def client(self, program: str, *arguments: str | Path, stdin: str = "") -> str:
        """Runs a client of the server's own version, and returns what it printed."""
        command = [self.programs / program, *arguments]
        done = subprocess.run(command, env=self.login(), input=stdin.encode(), capture_output=True)
        if done.returncode:
            raise OSError(f"{program} exited with {done.returncode}:\n{done.stderr.decode(errors='replace')}")
        return done.stdout.decode(errors="replace")

    def psql(self, database_name: str, sql: str) -> str:
        """Runs a script one statement at a time, up to its first error. Rows come unaligned, without headings."""
        return self.client("psql", "-XqAt", "-v", "ON_ERROR_STOP=1", "-d", database_name, "-f", "-", stdin=sql)

    def value(self, sql: str) -> Any:
        """One value, over a connection of its own, so that it works across restarts."""
        with contextlib.closing(self.connect()) as admin:
            return admin.value(sql)

    def configure(self, **settings: str) -> None:
        """Changes settings of the running server. Those on its command line cannot change."""
        changes = "".join(f"ALTER SYSTEM SET {name} = '{value}';" for name, value in settings.items())
        self.psql("postgres", f"{changes} SELECT pg_reload_conf()")
        wait_for(
            lambda: all(self.value(f"SHOW {name}") == value for name, value in settings.items()), f"{settings} to hold"
        )

    def create_database(self, name: str, tls: bool = True) -> Postgres:
        with self.connect().connection as admin:
            # Copying the files is quicker than copying them through the log, which 15 and later do.
            strategy = " STRATEGY FILE_COPY" if self.version >= 15 else ""
            admin.execute(f'CREATE DATABASE "{name}"{strategy}'.encode())
        return self.connect(name, tls)

    def drop_database(self, name: str) -> None:
        admin, slots = self.connect(), f"FROM pg_replication_slots WHERE database = '{name}'"
        admin.run(f"SELECT pg_terminate_backend(active_pid, 5000) {slots}")
        admin.run(f'DROP DATABASE "{name}" WITH (FORCE)')
        admin.close()
