"""The machine: where things are built, and packages that may be missing."""

import fcntl
import os
import pwd
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

ROOT = Path(__file__).parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))


class CannotInstall(Exception):
    def __init__(self, what: str, why: str) -> None:
        super().__init__(f"Cannot install {what}: {why}")


def wait_for(condition: Callable[[], T], what: str, seconds: float = 90) -> T:
    """Looks less and less often, since many conditions start a process or read whole tables."""
    deadline = time.monotonic() + seconds
    pause = 0.03
    while not (outcome := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(pause)
        pause = min(pause * 1.3, 0.25)
    return outcome


def memory_folder() -> Path | None:
    """A folder in memory, if the machine has a roomy one. Servers and homes work much faster there."""
    folder = Path("/dev/shm")
    if not os.access(folder, os.W_OK) or os.statvfs(folder).f_flag & os.ST_NOEXEC:
        return None
    return folder if shutil.disk_usage(folder).free > 4 << 30 else None


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return int(free.getsockname()[1])


def server_user() -> int | None:
    """Who runs a server that refuses to run as root. None stands for the current user."""
    return pwd.getpwnam("nobody").pw_uid if os.getuid() == 0 else None


def public_folder(name: str) -> Path:
    """A lasting folder for what `server_user` needs, since that user may not enter the build folder."""
    folder = Path(tempfile.gettempdir()) / f"piste-{name}-{os.getuid()}"
    folder.mkdir(mode=0o755, exist_ok=True)
    return folder


def unpack_debian_packages(*packages: str, folder: Path = TARGET / "packages", with_dependencies: bool = False) -> Path:
    """Unpacks packages of the system's own distribution. It needs no root."""
    folder /= packages[0]
    for inner in ("lists/partial", "cache/archives/partial"):
        (folder / inner).mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            if not shutil.which("apt-get"):
                raise CannotInstall(packages[0], "it comes from Debian or Ubuntu, and this machine has no apt-get")
            apt = [
                "apt-get",
                "-qq",
                f"-oDir::State::lists={folder}/lists",
                f"-oDir::Cache={folder}/cache",
                "-oDebug::NoLocking=1",
            ]
            fetch = ["install", "--download-only", "--no-install-recommends"] if with_dependencies else ["download"]
            for command in (["update"], [*fetch, *packages]):
                done = subprocess.run(
                    [*apt, "-oAPT::Sandbox::User=root", *command], cwd=folder, capture_output=True, text=True
                )
                if done.returncode:
                    raise CannotInstall(packages[0], f"`apt-get {' '.join(command)}` failed:\n{done.stderr}")
            for package in folder.rglob("*.deb"):
                subprocess.run(["dpkg-deb", "--extract", package, folder / "root"], check=True)
            (folder / "done").touch()
    return folder / "root"
