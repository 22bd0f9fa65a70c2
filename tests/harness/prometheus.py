"""Prometheus's own tool, which checks metrics and evaluates alert rules."""

from pathlib import Path

from .system import public_folder, unpack_debian_packages


def promtool() -> Path:
    return unpack_debian_packages("prometheus", folder=public_folder("prometheus")) / "usr/bin/promtool"
