"""The binaries, run as a user runs them."""

import json
import os
import signal
import subprocess
from pathlib import Path
from typing import Any

import certifi

from .system import TARGET, wait_for


class Worker:
    def __init__(self, command: list[Any], environment: dict[str, str], log: Path) -> None:
        self.log_file = log
        with log.open("w") as output:
            self.process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )

    @property
    def log(self) -> str:
        return self.log_file.read_text()

    def wait(self, code: int = 0) -> str:
        """Waits for the end, and returns the log."""
        if (actual := self.process.wait(240)) != code:
            raise AssertionError(f"{self.log_file.stem} exited with {actual}, not {code}:\n{self.log}")
        return self.log

    def wait_for_log(self, text: str) -> None:
        wait_for(lambda: self.process.poll() is not None or text in self.log, f"'{text}' in the log")
        if text not in self.log:
            raise AssertionError(f"{self.log_file.stem} ended without '{text}':\n{self.log}")

    def stop(self, how: signal.Signals = signal.SIGTERM) -> str:
        self.process.send_signal(how)
        return self.wait()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


def is_about_network(variable: str) -> bool:
    """Whether it could lead piste to a proxy or to a cloud."""
    return variable.lower().endswith("_proxy") or variable.startswith(("AWS_", "AZURE_", "GOOGLE_"))


class Home:
    def __init__(self, folder: Path, profile: str = "debug") -> None:
        self.folder, self.binaries = folder, TARGET / profile
        self.environment = {name: value for name, value in os.environ.items() if not is_about_network(name)}
        self.environment |= {"PISTE_HOME": str(folder / "home"), "AWS_EC2_METADATA_DISABLED": "true"}
        self.workers: list[Worker] = []
        folder.mkdir(parents=True, exist_ok=True)
        self._trust_one_public_authority()

    def _trust_one_public_authority(self) -> None:
        """Each TLS connection parses the system's authorities, which is slow in a debug build.

        Real servers may need them all.
        """
        if not any(name in os.environ for name in ("PISTE_TEST_MSSQL", "PISTE_TEST_SNOWFLAKE")):
            first, end, _ = Path(certifi.where()).read_text().partition("-----END CERTIFICATE-----\n")
            (file := self.folder / "public-authority.pem").write_text(first + end)
            self.environment["SSL_CERT_FILE"] = str(file)
            self.environment.pop("SSL_CERT_DIR", None)

    def path(self, inner: str) -> Path:
        return self.folder / "home" / inner

    def piste(self, words: str, *more: str, code: int = 0, **parameters: Any) -> str:
        """Returns what it printed: the result if it is to succeed, and else the error."""
        return self.run(
            "piste", *words.split(), *more, *(f"{name}={value}" for name, value in parameters.items()), code=code
        )

    def merge(self, words: str, *more: Any, code: int = 0, stdin: str = "") -> str:
        """A command of merge process 1. Lists and dictionaries are given as JSON."""
        given = (word if isinstance(word, str) else json.dumps(word) for word in more)
        return self.run("piste-merge", "--id", "1", *words.split(), *given, code=code, stdin=stdin)

    def run(self, program: str, *words: str, code: int = 0, stdin: str = "") -> str:
        command = [str(self.binaries / program), *words]
        done = subprocess.run(
            command, env=self.environment, cwd=self.folder, input=stdin, capture_output=True, text=True, timeout=600
        )
        if done.returncode != code:
            raise AssertionError(
                f"{program} {' '.join(words[:4])} exited with {done.returncode}, not {code}:\n{done.stdout}{done.stderr}"
            )
        self.last_stdout, self.last_stderr = done.stdout, done.stderr
        return done.stderr or done.stdout if code else done.stdout

    def json(self, words: str, *more: str, **parameters: Any) -> Any:
        return json.loads(self.piste(words, "--json", *more, **parameters))

    def status(self, process: str, id: int = 1) -> dict[str, Any]:
        status: dict[str, Any] = self.json(f"status process={process} id={id}")["processes"][0]
        return status

    def dump(self, record: str) -> list[dict[str, Any]]:
        return [
            line for line in map(json.loads, self.piste("trail dump id=1").splitlines()) if line["record"] == record
        ]

    def start(self, process: str, id: int = 1, *flags: str) -> Worker:
        return self.spawn(f"{process}-{id}", f"piste-{process}", "--id", str(id), *flags)

    def spawn(self, label: str, program: str, *words: str) -> Worker:
        log = self.folder / f"{len(self.workers):03}-{label}.log"
        self.workers.append(Worker([self.binaries / program, *words], self.environment, log))
        return self.workers[-1]

    def once(self, process: str, id: int = 1, code: int = 0) -> str:
        return self.start(process, id, "--once").wait(code)

    def close(self) -> None:
        for worker in self.workers:
            worker.kill()
        # Those that piste has started in the background.
        if self.path("logs").exists():
            self.piste("stop")
