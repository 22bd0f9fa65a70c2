"""Installs programs from conda-forge."""

import fcntl
import shutil
import subprocess
from functools import cache
from pathlib import Path

from .system import CannotInstall


@cache
def from_conda_forge(package: str, program: str, prefix: Path) -> Path:
    """Installs a package in an environment of its own unless it is there, and returns one of its programs."""
    with open(prefix.parent / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # micromamba writes the history last, so an interrupted installation has none or an empty one.
        history = prefix / "conda-meta/history"
        if not ((prefix / "bin" / program).exists() and history.exists() and history.stat().st_size):
            if not shutil.which("micromamba"):
                raise CannotInstall(package, "it comes from conda-forge, which needs micromamba on the PATH")
            shutil.rmtree(prefix, ignore_errors=True)
            places = [f"--root-prefix={prefix.parent / 'mamba'}", f"--prefix={prefix}"]
            command = ["micromamba", "create", "-yq", *places, "--override-channels", "-c", "conda-forge", package]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                raise CannotInstall(package, f"`{' '.join(command)}` failed:\n{done.stdout}{done.stderr}")
    return prefix / "bin" / program
