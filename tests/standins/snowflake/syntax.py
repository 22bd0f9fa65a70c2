"""Patterns for the statements that the stand-in reads itself."""

import re

from .account import Name

PART = r'(?:"(?:[^"]|"")+"|[\w$]+)'
NAME = rf"{PART}(?:\.{PART})*"
LITERAL = r"'(?:[^'\\]|''|\\.)*+'"
PLACE = r"('@(?:[^']|'')+'|@\S+)"


def parts(name: str) -> Name:
    return tuple(part[1:-1].replace('""', '"') if part[0] == '"' else part.upper() for part in re.findall(PART, name))


def name_length(kind: str) -> int:
    """How many parts the full name of such an object has."""
    return {"DATABASE": 1, "WAREHOUSE": 1, "SCHEMA": 2}.get(kind, 3)


def match(pattern: str, sql: str) -> re.Match[str] | None:
    """A space in the pattern stands for any white space."""
    return re.fullmatch(pattern.replace(" ", r"\s+").replace(r"\s+?", r"\s*"), sql, re.IGNORECASE | re.DOTALL)
