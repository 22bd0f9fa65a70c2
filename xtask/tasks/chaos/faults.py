"""Each fault returns once it has struck."""

import contextlib
import copy
import shutil
import struct
import threading
import time
from collections.abc import Callable
from pathlib import Path

from harness.home import Worker
from standins.snowflake.errors import HttpStatus

from .world import APPLIES, CAPTURE, MERGE, Process, Violation, World


class Faults:
    def __init__(self, world: World) -> None:
        self.world, self.rng = world, world.rng
        self.trail = world.home.path("state/capture-1/trail")

    def _any(self) -> Process:
        return self.rng.choice([CAPTURE, CAPTURE, MERGE, *APPLIES.values()])

    def kill(self) -> None:
        time.sleep(self.rng.random() / 3)
        self.world.kill(self._any())

    def kill_at_sync(self) -> None:
        process = self.rng.choice([CAPTURE, CAPTURE, *APPLIES.values()])
        (order := self.world.orders(process) / self.rng.choice(["before", "after"])).touch()
        self.world.wait(lambda: not order.exists(), "a sync")
        # It takes the order before it dies, and the next fault must not find it dying.
        self.world.kill(process)

    def _at(self, process: Process, word: str, action: Callable[[], object], moment: str = "") -> None:
        """Acts before or after the next statement that holds the word."""
        hooks, unused, struck = self.world.hooks[process], threading.Lock(), threading.Event()
        moment = moment or self.rng.choice(["before", "after"])

        def hook(sql: str) -> None:
            if word in sql and unused.acquire(blocking=False):
                try:
                    action()
                finally:
                    struck.set()

        setattr(hooks, moment, hook)
        self.world.wait(struck.is_set, f"a statement with '{word}'")
        setattr(hooks, moment, lambda sql: None)

    def _failing(self, process: Process, status: int = 0) -> Callable[[], None]:
        def fail() -> None:
            raise (
                HttpStatus(status)
                if self.world.hooks[process] is self.world.snowflake.edge
                else ConnectionAbortedError()
            )

        return fail

    def _kill_at(self, process: Process, word: str) -> None:
        sharing = [
            other for other, hooks in self.world.hooks.items() if hooks is self.world.hooks[process] and other != MERGE
        ]
        self._at(process, word, lambda: self.world.kill(*sharing))

    def kill_at_commit(self) -> None:
        self._kill_at(self.rng.choice(list(APPLIES.values())), "COMMIT")

    def kill_at_upload(self) -> None:
        self._kill_at(APPLIES["snowflake"], "PUT ")

    def lost_reply_to_commit(self) -> None:
        self._at(process := self.rng.choice(list(APPLIES.values())), "COMMIT", self._failing(process), "after")

    def cut_connection(self) -> None:
        self._at(process := self._any(), "", self._failing(process))

    def stalled_connection(self) -> None:
        """Sometimes for longer than iotimeout. The statement may then still run."""
        seconds = self.rng.choice([1, 1, 6])
        self._at(self._any(), "", lambda: time.sleep(seconds))

    def http_429_or_503(self) -> None:
        self._at(MERGE, "", self._failing(MERGE, self.rng.choice([429, 503])))

    def expired_tokens(self) -> None:
        self.world.snowflake.edge.expire_tokens()

    def database_restart(self) -> None:
        world = self.world
        with world.application:
            match self.rng.choice(["postgres", "mssql", "snowflake"]):
                case "postgres":
                    world.postgres.crash()
                    world.postgres.start()
                case "mssql":
                    self.rng.choice(list(world.tds.values())).cut_connections()
                case _:
                    world.snowflake.edge.end_sessions()
            world.reconnect_application()

    def power_loss(self) -> None:
        self.world.kill()
        for path in [*self.trail.glob("*.trail"), self.trail / "end"]:
            synced, written = (self.world.home.folder / f"synced/{path.stat().st_ino}").read_bytes(), path.read_bytes()
            if path.name == "end":
                path.write_bytes(synced)
            elif int(synced) < len(written):
                # Some of what was not synced arrives, and some blocks are empty.
                kept = self.rng.randrange(int(synced), len(written))
                path.write_bytes(written[:kept].ljust(self.rng.choice([kept, len(written)]), b"\0"))

    def full_disk(self) -> None:
        (order := self.world.orders(process := self.rng.choice([CAPTURE, CAPTURE, *APPLIES.values()])) / "full").touch()
        self.world.wait(lambda: "No space left" in self.world.workers[process].log, "a failed write")
        order.unlink()

    def failed_sync(self) -> None:
        """The capture must write those bytes again, or cut them off, before it goes on."""
        orders = self.world.orders(CAPTURE)
        (orders / "failing").touch()
        self.world.wait(lambda: not (orders / "failing").exists(), "a sync to fail")
        published = self._durable_end()
        self.world.wait(lambda: self._durable_end() > published, "the capture to go on")
        self.world.kill(CAPTURE)
        inode, start, end = map(int, (orders / "unwritten").read_text().split())
        (orders / "unwritten").unlink()
        [segment] = (path for path in self.trail.glob("*.trail") if path.stat().st_ino == inode)
        if start < min(end, segment.stat().st_size):
            raise Violation(f"the capture relies on bytes {start} to {end} of {segment.name}, whose sync has failed")

    def _durable_end(self) -> tuple[Path, int]:
        end = (self.trail / "end").read_bytes()
        segment, offset = max(struct.unpack_from("<QQ", end, slot + 28) for slot in (0, 512))
        return self.trail / f"{segment:010}.trail", offset

    def flipped_byte(self) -> None:
        """A worker must stop and name the file. The operator then restores it."""
        self.world.kill()
        path, end = self._durable_end()
        whole, at = path.read_bytes(), self.rng.randrange(end)
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << self.rng.randrange(8)]) + whole[at + 1 :])
        worker = self.world.start(process := self.rng.choice([CAPTURE, *APPLIES.values()]), "--once")
        if worker.process.wait() != 65 or path.name not in worker.log:
            raise Violation(f"{process} did not stop at byte {at} of {path.name}: {worker.log}")
        path.write_bytes(whole)
        self.world.start(process)

    def _twin(self, process: Process, *flags: str) -> Worker:
        """Starts a copy of an apply from another home."""
        world = self.world
        other, folder = copy.copy(world.home), world.home.folder / "other"
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(world.home.path("config"), folder / "config")
        (folder / "state").mkdir()
        (folder / "state/capture-1").symlink_to(self.trail.parent)
        other.environment = other.environment | {"PISTE_HOME": str(folder)}
        return other.start(*process, *flags)

    def overtaken_apply(self) -> None:
        """A copy commits the batch that the apply is about to. Only the fence keeps it from doing so again."""
        world, process = self.world, APPLIES["snowflake"]
        world.workers.pop(APPLIES["staging"]).kill()
        world.kill(process)
        # A large batch, and no files for the copy to sweep away.
        world.home.piste(f"alter process=apply id={process[1]} flushinterval=5 bulkthreshold=0")
        world.start(process).wait_for_log("applying after")
        self._at(process, "BEGIN", lambda: self._twin(process, "--once").wait(), "before")
        world.start(APPLIES["staging"])

    def second_copy(self) -> None:
        """One of the two must give way."""
        world, process = self.world, self.rng.choice(list(APPLIES.values()))
        twin = self._twin(process)

        def one_gave_way() -> bool:
            own = world.workers.pop(process)
            world.revive()
            world.workers[process] = own
            return any(worker.process.poll() is not None for worker in (twin, own))

        while not one_gave_way():
            time.sleep(0.05)
        for worker in (twin, world.workers[process]):
            if worker.process.poll() not in (None, 75) and "another copy" not in worker.log:
                raise Violation(f"a copy of {process} ended for another reason: {worker.log}")
            worker.kill()
        world.start(process)

    def restored_target(self) -> None:
        """Under its running apply."""
        name = self.rng.choice(["mssql", "postgres"])
        self.world.kill(APPLIES[name])
        self._copy(name, backup=True)
        self.world.let_all_advance()
        self._copy(name, backup=False)

    def _copy(self, name: str, backup: bool) -> None:
        if name == "mssql":
            with contextlib.closing(self.world.connect[name]().another(dbname="master")) as master:  # type: ignore[attr-defined]
                restore = "ALTER DATABASE testDB SET SINGLE_USER WITH ROLLBACK IMMEDIATE; RESTORE DATABASE testDB FROM"
                master.run(f"{'BACKUP DATABASE testDB TO' if backup else restore} DISK = 'chaos.bak'")
            return
        with contextlib.closing(self.world.postgres.connect()) as admin:
            admin.run("ALTER DATABASE postgres_copy ALLOW_CONNECTIONS false")
            admin.run("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = 'postgres_copy'")
            swap = "ALTER DATABASE postgres_copy RENAME TO lost; ALTER DATABASE backup RENAME TO postgres_copy"
            for sql in ["CREATE DATABASE backup TEMPLATE postgres_copy"] if backup else [swap, "DROP DATABASE lost"]:
                admin.run(sql)
            admin.run("ALTER DATABASE postgres_copy ALLOW_CONNECTIONS true")

    def reload(self) -> None:
        """No fault, but what faults are to hit. A table that is being loaded is exempt from the total."""
        self.world.home.piste(
            f"reload process=capture id=1 table={self.rng.choice(['dbo.keyed', 'dbo.twins', 'dbo.nullable'])}"
        )


# How often each comes up.
WEIGHTS = {
    Faults.kill: 5,
    Faults.kill_at_sync: 5,
    Faults.kill_at_commit: 4,
    Faults.kill_at_upload: 2,
    Faults.power_loss: 3,
    Faults.full_disk: 2,
    Faults.failed_sync: 2,
    Faults.flipped_byte: 1,
    Faults.cut_connection: 4,
    Faults.stalled_connection: 1,
    Faults.lost_reply_to_commit: 4,
    Faults.expired_tokens: 2,
    Faults.http_429_or_503: 2,
    Faults.database_restart: 1,
    Faults.second_copy: 1,
    Faults.restored_target: 1,
}
