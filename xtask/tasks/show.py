"""What every demonstration does once its pipelines are prepared."""

import contextlib
import shlex
import threading
import time
from collections.abc import Callable
from typing import Any

from harness.database import Database, difference
from harness.home import Home
from harness.system import wait_for


def piste(home: Home, words: str, **parameters: Any) -> None:
    print(f"\n$ piste {words} {shlex.join(f'{name}={value}' for name, value in parameters.items())}")
    print(home.piste(words, **parameters), end="", flush=True)


class Show:
    def __init__(self, home: Home, workload: Callable[[], object], check: Callable[[], None] = lambda: None) -> None:
        self.home, self.workload, self.check = home, workload, check
        self.processes = [(status["process"], status["id"]) for status in home.json("status")["processes"]]
        self.steps = 0
        self._done = threading.Event()

    def _work(self) -> None:
        while not self._done.wait(0.02):
            self.workload()
            self.steps += 1

    def _report(self) -> None:
        print(f"\nAfter {self.steps} steps of the workload:\n{self.home.piste('status')}", end="", flush=True)

    def _watch(self, condition: Callable[[], object], what: str) -> None:
        """Waits, and prints the status every second."""
        due = 0.0

        def look() -> object:
            nonlocal due
            if ended := [worker for worker in self.workers.values() if worker.process.poll() is not None]:
                raise SystemExit(f"A worker has stopped:\n{ended[0].log}")
            self.check()
            if time.monotonic() > due:
                self._report()
                due = time.monotonic() + 1
            return condition()

        wait_for(look, what, 3600)

    def _sequences(self) -> list[int]:
        return [status["sequence"] or 0 for status in self.home.json("status")["processes"]]

    def _let_changes_flow(self) -> None:
        steps, newest = self.steps, max(self._sequences())
        self._watch(lambda: self.steps > steps + 30 and min(self._sequences()) > newest, "changes to arrive")

    def keep_running(self, url: str) -> None:
        """Runs the workers and the workload until a signal comes."""
        for process in self.processes:
            self.home.start(*process)
        print(f"\nThe pipelines and the workload keep running. The dashboard is at {url}", flush=True)
        print(f"For piste's commands: export PISTE_HOME={self.home.path('')}\nCtrl-C ends it all.", flush=True)
        self._done.clear()
        with contextlib.suppress(KeyboardInterrupt):
            self._work()

    def run(self) -> None:
        worker = threading.Thread(target=self._work, daemon=True)
        worker.start()
        self.workers = {process: self.home.start(*process) for process in self.processes}
        self._watch(lambda: all(s["state"] == "running" for s in self.home.json("status")["processes"]), "the loads")
        for process in self.processes:
            self._let_changes_flow()
            print(f"\n*** Killing {process[0]} {process[1]} with SIGKILL, and starting it again", flush=True)
            self.workers[process].kill()
            self.workers[process] = self.home.start(*process)
        self._let_changes_flow()
        self._done.set()
        worker.join()
        print("\n*** Stopping the workload, and running each worker with --once", flush=True)
        for process in self.processes:
            self.workers[process].stop()
            self.home.once(*process)
        self._report()


def compare(source: Database, target: Database, name: str, tables: list[str]) -> None:
    print(f"\n{'TABLE':40} {'SOURCE':>10} {name.upper():>12}")
    differences: list[str] = []
    for table in tables:
        differences += filter(None, [found := difference(source, target, table)])
        print(
            f"{table:40} {len(source.rows(table)):10} {len(target.rows(table)):12}  {'DIFFERENT' if found else 'equal'}"
        )
    if differences:
        raise SystemExit("\n".join(differences))
    print(f"\nThe source and {name} hold the same rows, compared value by value.")
