"""Parses Snowflake's SQL with sqlfluff, whose grammar shares nothing with piste or with the stand-in."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from . import peers

LITERAL = r"'(?:[^'\\]|''|\\.)*+'"
QUOTED = r'"(?:[^"]|"")*+"'


@dataclass(frozen=True)
class Gap:
    """Syntax that Snowflake has and sqlfluff lacks. It is replaced, so that the rest is still parsed."""

    # A page below docs.snowflake.com/en/, or other evidence.
    source: str
    example: str
    pattern: str
    replacement: str

    def bridge(self, sql: str) -> str:
        return re.sub(self.pattern, self.replacement, sql)


GAPS = [
    Gap(
        "not in the manual's syntax; its SnowConvert pages on SSIS use it, as does Snowflake's Terraform provider",
        "CREATE STAGE s FILE_FORMAT = (TYPE = PARQUET NULL_IF = ())",
        r"NULL_IF = \(\)",
        "NULL_IF = ('')",
    ),
    Gap(
        "not in the manual's syntax; dbt sends it since dbt-labs/dbt-adapters#1487, as Snowflake refuses the change without",
        "ALTER TABLE t ALTER COLUMN a SET DATA TYPE VARCHAR(9) COLLATE ''",
        r"(SET DATA TYPE VARCHAR\(\d+\)) COLLATE ''$",
        r"\1",
    ),
    Gap(
        "not in the manual's syntax; Snowflake's Terraform provider sends both, in this order (TableColumnAddAction)",
        "ALTER TABLE t ADD COLUMN a VARCHAR(9) COLLATE '' COMMENT 'new'",
        r"(ADD COLUMN .* VARCHAR\(\d+\)) COLLATE '' COMMENT ",
        r"\1 COMMENT ",
    ),
    Gap("sql-reference/sql/execute-task", "EXECUTE TASK t AWAIT", r"^(EXECUTE TASK .*) AWAIT$", r"\1"),
    Gap(
        "sql-reference/snowflake-scripting/declare",
        "DECLARE\nn INTEGER;\nBEGIN\nSELECT 1;\nEND;",
        r"(?m)^([a-z_0-9]+ [A-Z_]+(?:\([\d,]+\))?);$",
        r"\1 DEFAULT NULL;",
    ),
]


def with_scripts(statements: Iterable[str]) -> list[str]:
    """The statements, and the text of each script that one of them runs. To sqlfluff that is only a string."""
    found = []
    for sql in statements:
        found.append(sql)
        if script := re.search(rf"EXECUTE IMMEDIATE ({LITERAL})$", sql, re.DOTALL):
            found.append(re.sub(r"''|\\.", lambda escape: _unescaped(escape[0]), script[1][1:-1]))
    return found


def _unescaped(escape: str) -> str:
    return {r"\n": "\n", r"\r": "\r", r"\t": "\t"}.get(escape, escape[1])


def one_of_each_shape(statements: Iterable[str]) -> list[str]:
    """Leaves out those that differ only in their names, strings, numbers or the length of a list."""

    def shape(sql: str) -> str:
        plain = re.sub(r"\d+", "0", re.sub(rf"{LITERAL}|{QUOTED}", lambda found: found[0][0], sql, flags=re.DOTALL))
        return re.sub(r"(, [^,]+)\1+", r"\1", re.sub(r"PISTE_(SHAPE|CHANGING)_\w+", "MARKER", plain))

    return list({shape(sql): sql for sql in statements}.values())


def parse(statements: list[str], folder: Path) -> list[str | None]:
    """What is wrong with each statement, if anything."""
    errors: list[str | None] = peers.run("parse_with_sqlfluff.py", statements, folder)
    return errors


def errors_beyond_gaps(statements: list[str], folder: Path) -> list[str]:
    bridged = statements
    for gap in GAPS:
        bridged = list(map(gap.bridge, bridged))
    return [f"{error}\n  in {sql}" for sql, error in zip(bridged, parse(bridged, folder), strict=True) if error]
