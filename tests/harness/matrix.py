"""Marks that run a test on several kinds of database."""

from typing import Any

import pytest

SOURCES, TARGETS = ("mssql", "postgres"), ("snowflake", "mssql", "postgres")


def on(*pairs: str) -> pytest.MarkDecorator:
    """Each pair is written `source-target`."""
    return pytest.mark.parametrize(("source", "target"), [pair.split("-") for pair in pairs], indirect=True, ids=pairs)


def cases(names: str, *rows: tuple[Any, ...]) -> pytest.MarkDecorator:
    """Chosen cases in place of a whole matrix. Each row is a pair, then a value for each of `names`."""
    return pytest.mark.parametrize(
        f"source, target, {names}",
        [(*pair.split("-"), *values) for pair, *values in rows],
        indirect=["source", "target"],
    )


every_pair = on(*(f"{source}-{target}" for source in SOURCES for target in TARGETS))
every_source = on("mssql-postgres", "postgres-postgres")
every_target = on(*(f"postgres-{target}" for target in TARGETS))
# Each kind of source and of target at least once.
every_database = on("mssql-mssql", "mssql-postgres", "postgres-snowflake")
postgres = on("postgres-postgres")
