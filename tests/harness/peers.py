"""Runs the Python packages that only the conformance tests need, in an environment of their own."""

import fcntl
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from .system import ROOT, TARGET, CannotInstall

REQUIREMENTS = ROOT / "tests/conformance/requirements.txt"
FOLDER = TARGET / "conformance-python"
# Or gosnowflake asks cloud metadata services where it runs, and unpacks a native library.
OFFLINE = {
    "SNOWFLAKE_DISABLE_PLATFORM_DETECTION": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "SF_DISABLE_MINICORE": "true",
    "SF_OCSP_RESPONSE_CACHE_SERVER_ENABLED": "false",
}


def python() -> Path:
    """Installs what is missing, and returns the interpreter."""
    interpreter, installed = FOLDER / "bin/python", FOLDER / "installed.txt"
    TARGET.mkdir(parents=True, exist_ok=True)
    with open(FOLDER.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (installed.exists() and installed.read_text() == REQUIREMENTS.read_text()):
            create = [sys.executable, "-m", "venv", "--clear", str(FOLDER)]
            install = [str(interpreter), "-m", "pip", "install", "--quiet", "-r", str(REQUIREMENTS)]
            for command in (create, install):
                done = subprocess.run(command, capture_output=True, text=True)
                if done.returncode:
                    raise CannotInstall("sqlfluff and gosnowflake", f"`{' '.join(command)}` failed:\n{done.stderr}")
            installed.write_text(REQUIREMENTS.read_text())
    return interpreter


def run(script: str, given: Any, home: Path, **variables: str) -> Any:
    """Runs a script of `peer_scripts`, which reads JSON and prints JSON. It sees none of the user's settings."""
    command = [str(python()), "-I", str(Path(__file__).with_name("peer_scripts") / script)]
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), **OFFLINE, **variables}
    done = subprocess.run(command, cwd=home, env=environment, input=json.dumps(given), capture_output=True, text=True)
    if done.returncode:
        raise AssertionError(f"{script} exited with {done.returncode}:\n{done.stderr}")
    return json.loads(done.stdout)
