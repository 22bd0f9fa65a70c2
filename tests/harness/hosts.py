"""Homes that share nothing but a trail's store, as those on different hosts do."""

import shutil
from pathlib import Path
from typing import Any

from .database import Database
from .home import Home
from .pipeline import Pipeline


class Hosts:
    """The capture is in `capture`. `store` has the parameters that every process gets."""

    def __init__(
        self, folder: Path, store: dict[str, Any], variables: dict[str, str] | None = None, profile: str = "debug"
    ) -> None:
        self.folder, self.store, self.variables, self.profile = folder, store, variables or {}, profile
        self.homes: list[Home] = []
        self.capture = self.new_home()

    def new_home(self) -> Home:
        self.homes.append(home := Home(self.folder / f"host-{len(self.homes)}", self.profile))
        home.environment |= self.variables
        return home

    def prepare_capture(self, source: Database, **parameters: Any) -> None:
        login = Pipeline(self.capture, source, source).prepare_database("source", source)
        masks: dict[str, Any] = {
            "dmlinclude": "dbo.%",
            "ddlinclude": "dbo.%",
            "loadinclude": "%.%",
            "poolingdelay": 0.1,
        }
        self.capture.piste("prepare process=capture id=1 name=test", **login | masks | self.store | parameters)

    def add_apply(self, id: int, target: Database, **parameters: Any) -> Home:
        """In a home of its own."""
        home = self.new_home()
        login = Pipeline(home, target, target).prepare_database("target", target)
        home.piste(f"prepare process=apply id={id} capturename=test", **login | self.store | parameters)
        return home

    def standby(self, home: Home | None = None) -> Home:
        """A home that has the capture's configuration, and has not run it."""
        home = home or self.new_home()
        home.path("config").mkdir(parents=True, exist_ok=True)
        shutil.copy(self.capture.path("config/capture-1.toml"), home.path("config"))
        return home

    def close(self) -> None:
        for home in self.homes:
            home.close()


def lose_disk(home: Home) -> None:
    """Kills its workers, and leaves only its configuration."""
    for worker in home.workers:
        worker.kill()
    shutil.rmtree(home.path("state"))
