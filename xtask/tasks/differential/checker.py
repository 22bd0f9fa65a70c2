"""Works out what the target must hold from the source's rows and the rules. It shares nothing with piste."""

import hashlib
from collections import Counter

from harness.database import Database

# Each rule's id is its place here, from 1.
RULES = {
    "leave out": "%.%.hidden:NULL",
    "hash": "%.%.secret:%.%.secret,value=hash",
    "constant": "%.%.NULL:%.%.origin,type=int,value=7",
}


def difference(source: Database, target: Database, table: str, schema: str, rules: set[str]) -> str | None:
    """Compares a table of the source's schema dbo with its copy in `schema`."""
    columns = [name for name in source.columns(f"dbo.{table}") if name != "hidden" or "leave out" not in rules]
    rows = [dict(zip(columns, row, strict=True)) for row in source.rows(f"dbo.{table}", *columns)]
    if "constant" in rules:
        columns.append("origin")
    for row in rows:
        row["origin"] = 7
        if "hash" in rules and row.get("secret") is not None:
            row["secret"] = hashlib.sha256(row["secret"].encode()).hexdigest()

    copy = f"{schema}.{table}"
    if copy not in target.tables():
        return f"the target lacks {copy}"
    present = {name.lower() for name in target.columns(copy)}
    if present != set(columns):
        return f"{copy} has the columns {sorted(present)}, not {sorted(columns)}"
    expected = Counter(tuple(row[name] for name in columns) for row in rows)
    found = Counter(target.rows(copy, *columns))
    if expected == found:
        return None
    lacking, extra = (str(list(rows.elements())[:2])[:400] for rows in (expected - found, found - expected))
    return f"{copy} {columns} lacks {lacking}, and has the extra rows {extra}"
