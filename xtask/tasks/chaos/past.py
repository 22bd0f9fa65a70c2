"""Checks the targets whose tables keep their past. The table dbo.bank has no key, and so is a change log there."""

from collections import Counter

from harness.database import Database
from harness.modes import CURRENT, current_and_all, records

# What the log of dbo.bank adds up to, since its last truncation.
BANK = """SELECT SUM(CASE _piste_op WHEN 'D' THEN -balance ELSE balance END) FROM dbo.bank
    WHERE _piste_committed_at >= COALESCE((SELECT MAX(_piste_committed_at) FROM dbo.bank WHERE _piste_op = 'T'), '-infinity')"""


def total_query(mode: str) -> str:
    """Gives the sum of all balances, which every transaction keeps at zero."""
    return f"SELECT (SELECT SUM(balance) FROM dbo.account WHERE {CURRENT[mode]}) + ({BANK})"


def has_current_rows(source: Database, target: Database, table: str, mode: str) -> bool:
    """`mode` is changelog only for a table without a key."""
    columns = [name.lower() for name in source.columns(table)]
    current, _ = current_and_all(records(target, table), mode, columns, key=[])
    return Counter(tuple(row[name] for name in columns) for row in current) == Counter(source.rows(table))


def past_faults(history: Database) -> list[str]:
    """Names the instants since the first load for which the tables show a total that the source never had."""
    instants = """SELECT DISTINCT _piste_valid_from AS instant FROM dbo.account
        WHERE _piste_valid_from > (SELECT MAX(_piste_committed_at) FROM dbo.bank WHERE _piste_op = 'L')"""
    accounts = """SELECT SUM(balance) FROM dbo.account
        WHERE _piste_valid_from <= instant AND (_piste_valid_to > instant OR _piste_valid_to IS NULL)"""
    totals = history.run(
        f"SELECT instant, ({accounts}) + ({BANK} AND _piste_committed_at <= instant) FROM ({instants}) I"
    )
    if not totals:
        return ["dbo.account has no past"]
    return [f"the total at {instant} is {total}" for instant, total in totals if total != 0][:3]
