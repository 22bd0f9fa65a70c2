"""Sets up a table of each write mode, and reads what they have kept."""

import re
from typing import Any

from harness.database import Row
from harness.pipeline import Pipeline

MODES = ("soft", "changelog", "history")
EACH_MODE = "dbo.soft:soft,dbo.log:changelog,dbo.history:history"
ONE_OF_EACH = ("dbo.soft", "dbo.log", "dbo.history")


def one_of_each(
    pipe: Pipeline, columns: str = "id int PRIMARY KEY, v int", rows: str = "(1, 10), (2, 20)", **settings: Any
) -> None:
    for table in ONE_OF_EACH:
        pipe.create(table, columns)
    in_each(pipe, f"INSERT INTO {{}} VALUES {rows}")
    pipe.prepare({"ddlinclude": "dbo.%"}, **{"writemode": EACH_MODE} | settings)
    pipe.sync()


def in_each(pipe: Pipeline, *transactions: str) -> None:
    """Runs each transaction on the three tables together. `{}` stands for the table."""
    for sql in transactions:
        pipe.source.run(f"BEGIN TRANSACTION; {'; '.join(sql.replace('{}', table) for table in ONE_OF_EACH)}; COMMIT")


def soft(pipe: Pipeline, *columns: str, table: str = "dbo.soft") -> list[Row]:
    return pipe.target.rows(table, *columns or ("id", "v"), "_piste_deleted")


def log(pipe: Pipeline, *columns: str, table: str = "dbo.log") -> list[Row]:
    """In the order of the changes."""
    rows = pipe.target.rows(table, "_piste_seq", "_piste_op", *columns or ("id", "v"))
    return [row[1:] for row in sorted(rows, key=lambda row: (row[0], "TDIUL".index(row[1])))]


def versions(pipe: Pipeline, *columns: str, table: str = "dbo.history") -> list[Row]:
    """Each with the times that it is valid between, as their ranks among all of the table's."""
    rows = pipe.target.rows(table, *columns or ("id", "v"), "_piste_valid_from", "_piste_valid_to")
    order = f"SELECT _piste_seq FROM {table} WHERE _piste_valid_to <= _piste_valid_from"
    assert pipe.target.run(order) == []
    times = sorted(
        {time for row in rows for time in row[-2:] if time},
        key=lambda time: re.findall(r"\d+", time)[:6] + [_fraction(time)],
    )
    return [(*row[:-2], times.index(row[-2]), row[-1] and times.index(row[-1])) for row in rows]


def _fraction(time: str) -> str:
    digits = re.search(r"\.(\d+)", time)
    return (digits[1] if digits else "").ljust(9, "0")


def assert_current(pipe: Pipeline) -> None:
    assert "different: 0, not judged: 0, waiting: 0, exempt: 0" in pipe.home.piste("compare id=1")
    assert set(pipe.exceptions("operation")) <= {("SUSPEND",)}
