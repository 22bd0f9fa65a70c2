"""How many rows a statement would read in Snowflake, if each row were a micro-partition.

Snowflake skips a partition whose lowest and highest values cannot meet a condition. It can tell that of a bare
column compared with a constant, and not of a condition with a subquery. What it skips while joining is not counted.
"""

from collections import Counter
from collections.abc import Iterator

from sqlglot import exp

from .session import Session

COMPARISONS = (exp.EQ, exp.LT, exp.LTE, exp.GT, exp.GTE, exp.Between, exp.Is)


def rows_read(session: Session, sql: str) -> Counter[str]:
    """By the table's name, summed over its scans. A stream and CHANGES count as the rows that they give."""
    return _rows_read(session, session.parse(sql))


def _rows_read(session: Session, statement: exp.Expr) -> Counter[str]:
    counts = Counter[str]()
    own = {cte.alias for cte in statement.find_all(exp.CTE)}
    for node in statement.find_all(exp.Table):
        if node.name in own or isinstance(node.parent, (exp.Insert, exp.Schema)) or _counts_all_rows(node):
            continue
        if query := session.table(session.name_of(node)).query:
            counts += _rows_read(session, query)
            continue
        scanned = node.copy()
        scanned.set("joins", None)
        scan = exp.select("COUNT(*)").from_(scanned)
        for condition in _conditions(node):
            if _prunes(condition, node):
                scan = scan.where(condition.copy())
        counts[node.name] += int(session.query(scan).rows[0][0])
    return counts


def _counts_all_rows(table: exp.Table) -> bool:
    """Snowflake answers that from metadata."""
    select = table.parent_select
    return select is not None and select.sql() == f"SELECT COUNT(*) FROM {table.sql()}"


def _conditions(table: exp.Table) -> Iterator[exp.Expr]:
    """Those that every row of the scan must meet."""
    owner = table.find_ancestor(exp.Select, exp.Merge)
    if isinstance(owner, exp.Merge):
        pending = [owner.args["on"]]
    else:
        pending = [owner.args["where"].this] if owner and owner.args.get("where") else []
    while pending:
        condition = pending.pop().unnest()
        if isinstance(condition, exp.And):
            pending += [condition.left, condition.right]
        else:
            yield condition


def _prunes(condition: exp.Expr, table: exp.Table) -> bool:
    condition = condition.unnest()
    if isinstance(condition, (exp.Or, exp.And)):
        return _prunes(condition.left, table) and _prunes(condition.right, table)
    if not isinstance(condition, COMPARISONS) or condition.find(exp.Select):
        return False
    columns = list(condition.find_all(exp.Column))
    if not columns:
        return True
    return columns == [condition.this] and columns[0].table in ("", table.alias_or_name)
