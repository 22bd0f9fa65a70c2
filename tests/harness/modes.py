"""Reads a table that keeps its past, as the manual describes it. It shares nothing with piste."""

import json
from typing import Any

from .database import Database, Row

# The condition for a current row.
CURRENT = {"soft": "_piste_deleted = 'false'", "history": "_piste_valid_to IS NULL"}
# Among a log's rows with one time and number.
LETTER_ORDER = "TUDIL"

Record = dict[str, Any]


def records(database: Database, table: str) -> list[Record]:
    """All its rows, by the lower-case names of their columns."""
    names = [name.lower() for name in database.columns(table)]
    return [dict(zip(names, row, strict=True)) for row in database.rows(table)]


def current_and_all(
    stored: list[Record], mode: str, columns: list[str], key: list[str]
) -> tuple[list[Record], list[Record]]:
    """The current rows of a table, and every row that it shows to have existed. A log's rows are found by `key`, or
    by all `columns` if that is empty."""
    if mode == "soft":
        return [row for row in stored if not row["_piste_deleted"]], stored
    if mode == "history":
        return [row for row in stored if row["_piste_valid_to"] is None], stored
    if mode == "changelog":
        return _replay(stored, columns, key)
    return stored, stored


def _replay(log: list[Record], columns: list[str], key: list[str]) -> tuple[list[Record], list[Record]]:
    current: list[Record] = []
    written = []
    for change in sorted(log, key=_place):
        letter = change["_piste_op"]
        if letter == "T":
            current = []
            continue
        old = {name: change[name] for name in key or columns}
        old |= {name: change[f"_piste_old_{name}"] for name in key if change.get(f"_piste_old_{name}") is not None}
        earlier = next((row for row in current if all(row[name] == value for name, value in old.items())), None)
        if earlier is not None and (key or letter == "D"):
            current.remove(earlier)
        if letter != "D":
            unchanged = [name.lower() for name in json.loads(change["_piste_unchanged"] or "[]")]
            row = change | {name: earlier[name] for name in unchanged if earlier and name in earlier}
            current.append(row)
            written.append(row)
    return current, written


def _place(change: Record) -> Row:
    # The text of a time leaves out trailing zeros, and ends in its offset, which is the same in all rows.
    time = str(change["_piste_committed_at"]).partition("+")[0]
    return time, change["_piste_seq"] or 0, LETTER_ORDER.index(change["_piste_op"])
