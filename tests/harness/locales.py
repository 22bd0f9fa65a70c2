"""Locales that the machine may lack, for a server's LOCPATH."""

import fcntl
import gzip
import os
import subprocess
from pathlib import Path

from .system import CannotInstall, public_folder, unpack_debian_packages


def compiled_locales(*names: str) -> Path:
    """A folder that any user can read, with locales named like `ja_JP.UTF-8`."""
    folder = public_folder("locales")
    sources = unpack_debian_packages("locales", folder=folder) / "usr/share/i18n"
    compiled = folder / "compiled"
    compiled.mkdir(exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for name in names:
            if not (compiled / name).exists():
                # Only a complete locale gets its name.
                _compile(name, sources, folder / "partial")
                (folder / "partial").rename(compiled / name)
    return compiled


def _compile(name: str, sources: Path, output: Path) -> None:
    language, encoding = name.split(".")
    charmap = sources / "charmaps" / encoding
    charmap.write_bytes(gzip.decompress(charmap.with_name(f"{encoding}.gz").read_bytes()))
    command = ["localedef", f"--inputfile={language}", f"--charmap={charmap}", str(output)]
    done = subprocess.run(command, env=os.environ | {"I18NPATH": str(sources)}, capture_output=True, text=True)
    if done.returncode:
        raise CannotInstall(f"the locale {name}", done.stderr)
