"""Finds PostgreSQL's programs, and installs them if the machine lacks them."""

import os
import shutil
from functools import cache
from pathlib import Path

from .conda import from_conda_forge
from .system import CannotInstall, public_folder, unpack_debian_packages

OLDEST, NEWEST = 14, 18
FIRST_WITH_FAILOVER_SLOTS = 17
VERSION_VARIABLE = "PISTE_TEST_POSTGRES_VERSION"


def programs(version: int | None = None) -> Path:
    """The folder with the programs of a major version: the given one, else the environment's, else any."""
    if wanted := version or os.environ.get(VERSION_VARIABLE):
        # The one before the oldest is for the test that it is refused.
        if str(wanted) not in map(str, range(OLDEST - 1, NEWEST + 1)):
            raise CannotInstall(f"PostgreSQL {wanted}", f"the version must be a number from {OLDEST - 1} to {NEWEST}")
        return _from_conda_forge(f"postgresql={wanted}", str(wanted))
    return _any_version()


@cache
def _any_version() -> Path:
    if own := sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")):
        return own[-1].parent
    if shutil.which("micromamba"):
        return _from_conda_forge("postgresql", "env")
    root = unpack_debian_packages("postgresql", folder=public_folder("postgresql"), with_dependencies=True)
    os.environ["LD_LIBRARY_PATH"] = ":".join(map(str, root.glob("usr/lib/*-linux-gnu")))
    return next(root.glob("usr/lib/postgresql/*/bin"))


def _from_conda_forge(package: str, name: str) -> Path:
    return from_conda_forge(package, "initdb", public_folder("postgresql") / name).parent
