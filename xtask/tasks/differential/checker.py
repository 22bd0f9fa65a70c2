"""Works out what the target must hold from the source's rows and the rules. It shares nothing with piste."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field

from harness.database import Database
from harness.modes import Record, current_and_all, records

from .application import Table

# Each rule's id is its place here, from 1.
RULES = {
    "leave out": "%.%.hidden:NULL",
    "hash": "%.%.secret:%.%.secret,value=hash",
    "constant": "%.%.NULL:%.%.origin,type=int,value=7",
}
# The columns whose past values depend on the rules of their time.
RULED_COLUMNS = {"hidden", "secret"}
SUBSET = "id % 3 <> 0"


@dataclass
class Copy:
    """What the apply is set to make of the source's schema dbo."""

    schema: str
    mode: str
    has_subset: bool
    rules: set[str] = field(default_factory=set)

    def takes(self, row: Record) -> bool:
        return not self.has_subset or bool(row["id"] % 3)

    def difference(self, source: Database, target: Database, name: str, table: Table) -> str | None:
        """Compares the source's table of this name with its copy."""
        columns, rows = self._expected(source, name)
        copy = f"{self.schema}.{name}"
        if copy not in target.tables():
            return f"the target lacks {copy}"
        present = {name.lower() for name in target.columns(copy)}
        # A table that keeps its past also keeps the columns that are gone.
        if not present >= set(columns) or (self.mode == "replica" and present != set(columns)):
            return f"{copy} has the columns {sorted(present)}, not {sorted(columns)}"
        current, ever = current_and_all(records(target, copy), self.mode, columns, ["id"] * table.is_keyed)
        expected, found = (Counter(tuple(row[name] for name in columns) for row in each) for each in (rows, current))
        if expected != found:
            lacking, extra = (str(list(rows.elements())[:2])[:400] for rows in (expected - found, found - expected))
            return f"{copy} {columns} lacks {lacking}, and has the extra rows {extra}"
        return self._lost_row(copy, table, ever)

    def _expected(self, source: Database, name: str) -> tuple[list[str], list[Record]]:
        columns = [
            column for column in source.columns(f"dbo.{name}") if column != "hidden" or "leave out" not in self.rules
        ]
        rows = list(filter(self.takes, records(source, f"dbo.{name}")))
        if "constant" in self.rules:
            columns.append("origin")
        for row in rows:
            row["origin"] = 7
            if "hash" in self.rules and row.get("secret") is not None:
                row["secret"] = hashlib.sha256(row["secret"].encode()).hexdigest()
        return columns, rows

    def _lost_row(self, copy: str, table: Table, ever: list[Record]) -> str | None:
        """Names a row that the source has had, and that the copy should have kept."""
        for row in filter(self.takes, table.captured_rows if self.mode != "replica" else []):
            # A soft table keeps only a key's last values.
            names = ["id"] if self.mode == "soft" else row.keys() - RULED_COLUMNS
            if not any(all(kept[name] == row[name] for name in names) for kept in ever):
                return f"{copy} has lost the row {str(row)[:400]}"
        return None
