"""The operator: sets a pipeline up, runs it, disturbs it, and does what its messages say."""

import contextlib
import re
import shlex
import shutil
from collections.abc import Iterator
from random import Random

from harness.home import Worker
from harness.modes import records
from harness.pipeline import Pipeline

from .application import Application
from .checker import RULES, SUBSET, Copy

COMMAND = re.compile(r"piste (?:reload|resume|recover)(?: \w+=(?:'[^']*'|[^\s,;\"\\]*[^\s,;.\"\\]))+")
# A table that is suspended for what its target table holds, where a reload is one of the ways out.
RELOAD_OR_RESUME = re.compile(
    r"(?:reload it with|reloading it:) (option=\w).*?piste resume id=1 table=(\w+\.\w+)(?:\. A reload needs its new name, (\w+\.\w+))?"
)
# After DDL that no trail has, a target table may have other columns or an older key than the source's.
OUTDATED_SHAPE = re.compile(
    r"(?:Widen the target's column|duplicate key|violates not-null).*?piste resume id=1 table=(\w+\.\w+)(?:\. A reload needs its new name, (\w+\.\w+))?"
)
# Of the two ways out of a column that is too narrow, a table that the source has dropped has only one.
TOO_NARROW_AND_DROPPED = re.compile(
    r"\w+\.(\w+), row [^:]*column (\w+): .*?Widen the target's column.*?(piste resume id=1 table=\S+)"
    r"\. It is no longer replicated"
)
WIDEST_TEXT = {"mssql": "nvarchar(max)", "postgres": "TYPE text", "snowflake": "SET DATA TYPE VARCHAR"}
# piste never drops a table that it has stopped replicating, or that has taken a name meanwhile.
LEFTOVER_IN_THE_WAY = re.compile(
    r"changing \w+\.(\w+): [^;]*?already|(\w+) was created at the source, and its target table has"
)
# How often the operator follows advice before the pipeline counts as stuck.
MAX_ROUNDS = 8
# The exit codes of a worker that needs an operator.
NEEDS_OPERATOR = (65, 78)


class Violation(Exception):
    pass


class Operator:
    def __init__(self, pipe: Pipeline, rng: Random, mode: str, has_subset: bool) -> None:
        self.pipe, self.home = pipe, pipe.home
        self.application = Application(pipe.source, self._released)
        self.log = self.application.statements
        self.schema = rng.choice(["dbo", "dbo", "other"])
        self.copy = Copy(self.schema, mode, has_subset)
        self.application.logs_whole_rows = has_subset
        if mode in ("soft", "history"):
            self.application.keyed_share = 1
        self.process_with_rules = rng.choice(["capture", "apply"])
        self.running: list[Worker] = []
        self.is_excluding = False
        self.has_constraint = False
        # Whether the target may keep a table or column that the source has dropped or renamed.
        self.may_have_leftovers = False
        for _ in range(rng.randint(1, 3)):
            self.application.create_table(rng)
        self._prepare(rng)

    def _prepare(self, rng: Random) -> None:
        can_replay = self.pipe.source.kind == self.pipe.target.kind
        settings = {
            "batchmode": rng.choice([0, 1, 2, 2]),
            "bulkthreshold": rng.choice([0, 1, 10]),
            "ddlprocessing": "native" if rng.random() < 0.5 and can_replay else "dictionary",
            "maxtxbytes": rng.choice([0, 20_000]),
            "writemode": self.copy.mode,
        }
        if self.copy.has_subset:
            settings["subset"] = f'1,rule=(%.%;"{SUBSET}")'
        self.log.append(f"-- piste prepare, to schema {self.schema}, with {settings}")
        self.pipe.target.create_schemas(self.schema)
        self.pipe.prepare({"ddlinclude": "dbo.%"}, **settings)
        if self.schema != "dbo":
            self.pipe.alter("apply", f"map=9,rule=(dbo.%:{self.schema}.%)")
        while rng.random() < 0.4:
            self.change_rule(rng)

    def _piste(self, *words: str, codes: tuple[int, ...] = (0,)) -> str:
        """Returns what it printed."""
        self.log.append(f"-- piste {shlex.join(words)}")
        if words[0] in ("reload", "recover") or words[:2] == ("alter", "process=capture"):
            self._lose_track(destroys_past="option=R" in words and "apply=1" in words)
        return self._wait(self.home.spawn(words[0], "piste", *words), codes)

    def _lose_track(self, destroys_past: bool) -> None:
        for table in self.application.tables.values():
            table.lose_track()
            if destroys_past:
                table.captured_rows = []

    def _wait(self, worker: Worker, codes: tuple[int, ...]) -> str:
        if (code := worker.process.wait(120)) not in codes:
            raise Violation(f"{worker.log_file.stem[4:]} exited with {code}:\n{worker.log[-1500:]}")
        return worker.log

    def _once(self, process: str) -> str:
        """Returns its last line if it needs an operator."""
        self.log.append(f"-- piste-{process} --once")
        worker = self.home.start(process, 1, "--once")
        log = self._wait(worker, (0, *NEEDS_OPERATOR))
        if process == "capture" and not worker.process.returncode:
            for table in self.application.tables.values():
                table.captured_rows, table.unread_rows = table.captured_rows + table.unread_rows, []
        return log.splitlines()[-1] if worker.process.returncode else ""

    @contextlib.contextmanager
    def _released(self, table: str) -> Iterator[None]:
        self.settle()
        self._piste("release", "begin", "id=1", f"table=dbo.{table}")
        yield
        self._piste("release", "end", "id=1", f"table=dbo.{table}")

    def kill_workers(self, _: Random | None = None) -> None:
        for worker in self.running:
            self.log.append(f"-- kill {worker.log_file.stem[4:]}")
            if worker.process.poll() not in (None, *NEEDS_OPERATOR):
                self._wait(worker, NEEDS_OPERATOR)
            worker.kill()
        self.running = []

    def start_workers(self, _: Random) -> None:
        self.kill_workers()
        self.log.append("-- start the workers")
        self.running = [self.home.start("capture"), self.home.start("apply")]

    def run_capture(self, _: Random) -> None:
        self.kill_workers()
        self._once("capture")

    def run_both(self, rng: Random) -> None:
        self.run_capture(rng)
        self._once("apply")

    def reload(self, rng: Random) -> None:
        self.run_capture(rng)
        option = rng.choice([[], [], ["option=T"], ["option=D"], ["option=R"]])
        table = rng.choice(["%", *sorted(self.application.tables)])
        # It refuses a table that is excluded just now, or that the capture has yet to read of.
        codes = (0, 78)
        self._piste("reload", "process=capture", "id=1", f"table=dbo.{table}", *option, codes=codes)

    def change_rule(self, rng: Random) -> None:
        id, name = rng.choice(list(enumerate(RULES, 1)))
        self.copy.rules ^= {name}
        rule = RULES[name]
        if self.process_with_rules == "apply":
            rule = rule.replace(":%.", f":{self.schema}.").replace("%.%.", "dbo.%.", 1)
        setting = f"map={id},rule=({rule})" if name in self.copy.rules else f"map={id}"
        self._piste("alter", f"process={self.process_with_rules}", "id=1", setting)

    def exclude_table(self, rng: Random) -> None:
        """The table comes back at the next check."""
        table = rng.choice(sorted(self.application.tables))
        self._piste("alter", "process=capture", "id=1", f"dmlexclude=dbo.{table}", f"ddlexclude=dbo.{table}")
        self.is_excluding = self.may_have_leftovers = True

    def refuse_rows(self, rng: Random) -> None:
        """Has a PostgreSQL target refuse one table's new rows until the next check."""
        self.kill_workers()
        if self.pipe.target.kind == "postgres" and not self.has_constraint and (tables := self.pipe.target.tables()):
            sql = f"ALTER TABLE {rng.choice(tables)} ADD CONSTRAINT refusal CHECK (false) NOT VALID"
            self.log.append(f"-- in the target: {sql}")
            self.pipe.target.run(sql)
            self.has_constraint = True

    def damage_and_repair(self, rng: Random) -> None:
        self.check(rng)
        self._lose_track(destroys_past=True)
        table = f"{self.schema}.{rng.choice(sorted(self.application.tables))}"
        if any(
            row["id"] > 30 and self.copy.takes(row)
            for row in records(self.pipe.source, f"dbo.{table.partition('.')[2]}")
        ):
            self.log.append(f"-- in the target: delete rows of {table}")
            self.pipe.target.run(f"DELETE FROM {table} WHERE id > 30")
            self._piste("compare", "id=1", codes=(1,))
            self._piste("compare", "id=1", "--repair")

    def lose_state(self, rng: Random) -> None:
        self.settle()
        self._lose_track(destroys_past=False)
        rng.choice([self.application.transaction, self.application.add_column])(rng)
        if rng.random() < 0.5:
            self.run_capture(rng)
        self.log.append("-- lose all of the home but its configuration")
        shutil.rmtree(self.home.path("state"))
        self._follow(self._piste("recover", "id=1", codes=(0, *NEEDS_OPERATOR)))

    def _follow(self, message: str) -> bool:
        """Runs the commands that a message names, and says whether it named any."""
        reload = "piste reload process=capture id=1 apply=1 table"
        message = TOO_NARROW_AND_DROPPED.sub(self._widen, message)
        message = RELOAD_OR_RESUME.sub(lambda found: f"{reload}={found[3] or found[2]} {found[1]}", message)
        if self.may_have_leftovers:
            message = OUTDATED_SHAPE.sub(lambda found: f"{reload}={found[2] or found[1]} option=R", message)
            for table in {renamed or created for renamed, created in LEFTOVER_IN_THE_WAY.findall(message)}:
                self.log.append(f"-- in the target: drop {table}")
                self.pipe.target.run(f"DROP TABLE IF EXISTS {self.schema}.{table}")
                self._lose_track(destroys_past=True)
        commands = list(dict.fromkeys(COMMAND.findall(message)))
        for command in commands:
            self._piste(*shlex.split(command)[1:])
            self.may_have_leftovers |= "recover" in command
        return bool(commands)

    def _widen(self, found: re.Match[str]) -> str:
        """Widens the column that a message names. Returns the command that goes on from there."""
        table, column, resume = found.groups()
        sql = f"ALTER TABLE {self.schema}.{table} ALTER COLUMN {column} {WIDEST_TEXT[self.pipe.target.kind]}"
        self.log.append(f"-- in the target: {sql}")
        self.pipe.target.run(sql)
        return resume

    def _remove_obstacles(self) -> None:
        if self.is_excluding:
            self._piste("alter", "process=capture", "id=1", "dmlexclude=", "ddlexclude=")
        if self.has_constraint:
            self.log.append("-- in the target: drop the constraint")
            for (table,) in self.pipe.target.run(
                "SELECT conrelid::regclass FROM pg_constraint WHERE conname = 'refusal'"
            ):
                self.pipe.target.run(f"ALTER TABLE {table} DROP CONSTRAINT refusal")
        self.is_excluding = self.has_constraint = False

    def settle(self) -> None:
        """Runs the workers, and follows their advice until they have none."""
        self.kill_workers()
        self._remove_obstacles()
        for _ in range(MAX_ROUNDS):
            errors = self._once("capture") + "\n" + self._once("apply")
            problems = [errors]
            for process in self.home.json("status")["processes"]:
                problems += process["problems"]
            if self._follow("\n".join(problems)):
                continue
            if errors.strip():
                raise Violation(f"a worker stops, and names no way out: {errors}")
            for table in self.application.tables.values():
                # After DDL that no trail has, its past is under the old names.
                if table.has_lost_names and self.may_have_leftovers:
                    table.captured_rows = []
                table.is_followed, table.has_lost_names = self.copy.mode != "replica", False
            return
        raise Violation(f"following the advice does not help: {errors}")

    def check(self, _: Random) -> None:
        self.settle()
        is_equal = self._compare_and_drop_extra_columns()
        source, target = self.pipe.source, self.pipe.target
        for name, table in self.application.tables.items():
            if found := self.copy.difference(source, target, name, table):
                raise Violation(f"wrong rows: {found}")
        leftovers = set(target.tables()) - {f"{self.schema}.{table}" for table in self.application.tables}
        if leftovers and not self.may_have_leftovers and self.copy.mode == "replica":
            raise Violation(f"the target has other tables: {sorted(leftovers)}")
        if not is_equal:
            self._piste("compare", "id=1")

    def _compare_and_drop_extra_columns(self) -> bool:
        """Drops the columns that `compare` names as extra, where a rule or missed DDL explains them.
        After missed DDL it also has the tables with a narrower column created anew.

        Returns whether it has called all tables equal.
        """
        report = self._piste("compare", "id=1", codes=(0, 1))
        for table, column in re.findall(r"dbo\.(\w+): the target has the extra column (\w+)", report):
            if self.may_have_leftovers or column.lower() in ("hidden", "origin"):
                self.log.append(f"-- in the target: drop column {column} of {table}")
                self.pipe.target.run(f"ALTER TABLE {self.schema}.{table} DROP COLUMN {column}")
        is_equal = self.home.workers[-1].process.returncode == 0
        for table in set(re.findall(r"(dbo\.\w+): column \w+ is .* in the target, and needs", report)):
            if self.may_have_leftovers:
                self._piste("reload", "process=capture", "id=1", f"table={table}", "option=R")
                self.settle()
        return is_equal
