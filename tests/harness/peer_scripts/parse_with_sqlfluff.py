"""Reads a list of statements. For each it prints what sqlfluff's Snowflake dialect cannot parse, or null."""

import json
import sys

from sqlfluff.core import FluffConfig, Linter


def main() -> None:
    linter = Linter(FluffConfig(overrides={"dialect": "snowflake", "templater": "raw"}))
    violations = (linter.parse_string(f"{sql}\n").violations for sql in json.load(sys.stdin))
    json.dump([found[0].desc() if found else None for found in violations], sys.stdout)


if __name__ == "__main__":
    main()
