"""Snowflake Scripting, as far as a merge needs it: variables, SELECT INTO, IF and EXECUTE IMMEDIATE."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sqlglot import exp

from .columns import Kind
from .errors import Refusal
from .results import Result, status
from .syntax import LITERAL, match

if TYPE_CHECKING:
    from .session import Session

QUOTED = rf'{LITERAL}|"(?:[^"]|"")*+"'
TYPE = r"\w+(?:\([\d,]+\))?"
# What has no semicolon after it: the start of an IF, and its ELSE.
STEP = rf"""\s*(IF\s*\([^;]*?\)\s*THEN\b|ELSE\b|(?:{QUOTED}|[^;'"])++;)"""


def execute_immediate(session: Session, literal: str) -> Result:
    """A statement, or a block with variables."""
    script = session.parse(literal).name.strip()
    block = match(r"(?:DECLARE (.*?;) ?)?BEGIN (.*;) ?END;?", script)
    if not block:
        return session._run(script)
    outer = session.transaction
    try:
        Block(session).run(block[1] or "", block[2])
        if session.transaction and not outer and session.parameters["AUTOCOMMIT"]:
            raise Refusal("090232", "Stored procedure execution error: Scoped transaction is incomplete.", "25000")
    finally:
        if not outer and session.parameters["AUTOCOMMIT"]:
            session._end("ROLLBACK")
    return status()


def run_statement(session: Session, sql: str) -> Result:
    """Runs one SQL statement of a block, with its variables bound. Tests wrap this to see or delay one."""
    if session.transaction and re.match(r"(INSERT|MERGE|UPDATE|DELETE)\b", sql):
        _lock_streams(session, sql)
    return session._run(sql)


def _lock_streams(session: Session, sql: str) -> None:
    """DML that reads a stream keeps other transactions from doing so."""
    account = session.account
    for name, table in list(account.tables.items()):
        if table.source and ".".join(exp.to_identifier(part, quoted=True).sql() for part in name) in sql:
            with account.lock:
                session.wait_for_lock(table)
                assert session.transaction
                session.transaction.locks.add(table)


def _steps(text: str) -> list[str]:
    return [step.removesuffix(";").strip() for step in re.findall(STEP, text, re.DOTALL)]


def _constant(value: Any, kind: Kind) -> str:
    if value is None:
        return f"NULL::{kind}"
    text = exp.Literal.string(str(value)).sql("snowflake")
    return text if kind.name == "VARCHAR" else f"{text}::{kind}"


@dataclass
class Variable:
    kind: Kind
    value: Any = None


class Block:
    def __init__(self, session: Session) -> None:
        self.session, self.last = session, status()
        self.variables: dict[str, Variable] = {}

    def run(self, declarations: str, body: str) -> None:
        for declaration in _steps(declarations):
            found = match(rf"(\w+) ({TYPE})(?: DEFAULT (.*))?", declaration)
            if not found:
                raise Refusal("001003", f"SQL compilation error:\nsyntax error in the declaration {declaration}")
            self._declare(*found.groups())
        # For each IF that is open, whether its present branch is the one to take.
        branches: list[bool] = []
        for step in _steps(body):
            if found := match(r"IF ?\((.*)\) ?THEN", step):
                branches.append(all(branches) and bool(self._evaluate(found[1])))
            elif step == "ELSE":
                branches[-1] = not branches[-1]
            elif match("END IF", step):
                branches.pop()
            elif all(branches):
                self._step(step)

    def _step(self, step: str) -> None:
        if found := match(rf"LET (\w+) ({TYPE}) := (.*)", step):
            self._declare(*found.groups())
        elif found := match(r"(\w+) := (.*)", step):
            self._variable(found[1]).value = self._evaluate(found[2])
        elif found := match(rf"(SELECT (?:{QUOTED}|[^'\"])*?) INTO (:\w+(?:, :\w+)*)(.*)", step):
            self.last = run_statement(self.session, self._bind(found[1] + found[3]))
            if len(self.last.rows) != 1:
                raise Refusal("092236", "A SELECT INTO statement expects exactly 1 returned row.", "P0000")
            for name, value in zip(re.findall(r"\w+", found[2]), self.last.rows[0], strict=True):
                self._variable(name).value = value
        else:
            self.last = run_statement(self.session, self._bind(step))

    def _declare(self, name: str, declared: str, value: str | None) -> None:
        kind = Kind.of(exp.DataType.build(declared, dialect="snowflake"))
        # The stand-in computes with times to the microsecond only.
        kind = Kind(kind.name, 6) if declared.upper() == "TIMESTAMP_NTZ" else kind
        self.variables[name.upper()] = Variable(kind, self._evaluate(value) if value else None)

    def _variable(self, name: str) -> Variable:
        if name.upper() not in self.variables:
            raise Refusal("000904", f"SQL compilation error:\ninvalid identifier '{name}'")
        return self.variables[name.upper()]

    def _evaluate(self, expression: str) -> Any:
        """Outside SQL statements, a variable has no colon."""
        if query := match(r"\((SELECT .*)\)", expression):
            return run_statement(self.session, self._bind(query[1])).rows[0][0]
        named = re.sub(r"\w+", lambda word: ":" * (word[0].upper() in self.variables) + word[0], expression)
        return self.session._run(self._bind(f"SELECT {named}")).rows[0][0]

    def _bind(self, sql: str) -> str:
        def substitute(found: re.Match[str]) -> str:
            if found[1]:
                variable = self._variable(found[1])
                return _constant(variable.value, variable.kind)
            return self._last_result() if found[2] else found[0]

        pattern = rf"{QUOTED}|(?<![:\w]):(\w+)|(TABLE\(RESULT_SCAN\(LAST_QUERY_ID\(\)\)\))"
        return re.sub(pattern, substitute, sql, flags=re.DOTALL)

    def _last_result(self) -> str:
        names = [exp.to_identifier(name, quoted=True).sql() for name, _ in self.last.columns]
        selects = []
        for row in self.last.rows or [[""] * len(names)]:
            cells = (f"{exp.convert(cell).sql('snowflake')} AS {name}" for cell, name in zip(row, names, strict=True))
            selects.append(f"SELECT {', '.join(cells)}")
        return f"({' UNION ALL '.join(selects)}{'' if self.last.rows else ' WHERE FALSE'})"
