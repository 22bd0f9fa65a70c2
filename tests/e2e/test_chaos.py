"""A short part of `cargo xtask chaos`: each kind of fault once."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from harness.system import ROOT

pytestmark = pytest.mark.slow


def chaos(*arguments):
    environment = os.environ | {"PYTHONPATH": f"{ROOT}/tests{os.pathsep}{ROOT}/xtask"}
    return subprocess.run(
        [sys.executable, "-m", "tasks.chaos", *arguments], env=environment, capture_output=True, text=True
    )


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["mssql", "postgres"])
def test_no_fault_loses_or_doubles_a_row(source):
    done = chaos("--source", source, "--faults", "16")
    assert done.returncode == 0 and "16 faults, with nothing lost" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("safeguard", "finding"), [("fence", "snowflake (has shown a total|differs)"), ("sync", "exited with 65")]
)
def test_the_checker_fails_without_a_safeguard(safeguard, finding):
    done = chaos("--source", "postgres", "--break", safeguard)
    assert done.returncode == 1 and re.search(f"FAILED: .*{finding}", done.stderr), done.stdout + done.stderr
    shutil.rmtree(done.stderr.rpartition("The logs are in ")[2].strip())
