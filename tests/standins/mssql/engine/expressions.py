"""Types an expression and turns it into SQLite's. What SQLite would compute differently runs in Python."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from .. import types
from ..convert import common_type, converter, load, store
from ..errors import SqlError, not_modelled
from ..moments import DAY, Moment
from ..syntax.tokens import Node
from ..types import EXACT, INT, MAX, SqlType, sql_type
from . import functions
from .scope import EXPLICIT, Scope, Value

if TYPE_CHECKING:
    from .queries import Query
    from .session import Session

ARITHMETIC = {"+": EXACT.add, "-": EXACT.subtract, "*": EXACT.multiply, "/": EXACT.divide, "%": EXACT.remainder}
BITWISE = {"&": operator.and_, "|": operator.or_, "^": operator.xor}


class ExpressionCompiler:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.functions: list[Callable[..., Any]] = []

    def query(self, node: Node, outer: Scope | None = None) -> Query:
        raise NotImplementedError

    def run(self, sql: str) -> list[Any]:
        return self.session.store.select(sql, self.session.current, self.functions)

    def evaluate(self, value: Value) -> Any:
        return value.constant if value.sql is None else self.run(f"SELECT {value.sql}")[0][0]

    def holds(self, node: Node, scope: Scope) -> bool | None:
        (outcome,) = self.run(f"SELECT {self.condition(node, scope)}")[0]
        return None if outcome is None else bool(outcome)

    def register(self, function: Callable[..., Any]) -> int:
        self.functions.append(function)
        return len(self.functions) - 1

    def sql(self, value: Value) -> str:
        if value.sql is not None:
            return value.sql
        if value.constant is None or isinstance(value.constant, int):
            return "NULL" if value.constant is None else f"({value.constant} + 0)"
        return f"call({self.register(lambda: value.constant)})"

    def ordered(self, value: Value) -> str:
        if not value.type.comparable:
            raise SqlError(306, f"The {value.type.name} data type cannot be compared or sorted.")
        return f"{self.sql(value)} COLLATE {value.type.ordering}"

    def apply(self, result: SqlType, function: Callable[..., Any], *arguments: Value) -> Value:
        """A function of stored values that gives NULL for any NULL."""

        def strict(*values: Any) -> Any:
            return None if None in values else function(*values)

        firmness = max((argument.firmness for argument in arguments), default=0)
        if all(argument.sql is None for argument in arguments):
            return Value(result, None, strict(*(argument.constant for argument in arguments)), firmness)
        return Value(result, f"call({self.register(strict)}, {', '.join(map(self.sql, arguments))})", None, firmness)

    def compute(self, result: SqlType, function: Callable[..., Any], *arguments: Value) -> Value:
        """The same for a function of Python values."""
        kinds = [argument.type for argument in arguments]
        return self.apply(result, lambda *values: store(function(*map(load, values, kinds)), result), *arguments)

    def cast(self, value: Value, target: SqlType, explicit: bool = False) -> Value:
        if value.type == target:
            return value
        return self.apply(target, converter(value.type, target, None, explicit), value)

    def text_type(self, kind: SqlType) -> SqlType:
        return kind.collated(self.session.database.collation)

    def unify(self, values: list[Value]) -> list[Value]:
        target = common_type([value.type for value in values])
        if target.family == "text":
            texts = [value for value in values if value.type.collation]
            firmest = max((value.firmness for value in texts), default=0)
            collations = sorted({str(value.type.collation) for value in texts if value.firmness == firmest})
            if len({name.lower() for name in collations}) > 1 and firmest:
                raise SqlError(
                    468, f'Cannot resolve the collation conflict between "{collations[0]}" and "{collations[1]}".'
                )
            target = target.collated(collations[0]) if collations else target

        def meet(value: Value) -> Value:
            # These are stored alike, and a conversion would keep SQLite from using an index.
            if value.type.family == target.family in ("integer", "exact", "binary") or (
                value.type.family == target.family == "text" and (target.wide or value.type.codec == target.codec)
            ):
                return replace(value, type=target)
            return self.cast(value, replace(target, length=MAX) if target.family in ("text", "binary") else target)

        return [meet(value) for value in values]

    def declared(self, node: Node, default_length: int = 1) -> SqlType:
        alias = self.session.database.aliases.get(node.name)
        return alias or sql_type(node.name, *node.sizes, default_length=default_length)

    def value(self, node: Node, scope: Scope) -> Value:
        handler = getattr(self, f"_value_{node.kind}", None)
        if handler is None:
            raise SqlError(102, f"Incorrect syntax: {node.kind} where a value is expected.", 15)
        return handler(node, scope)

    def _value_null(self, node: Node, scope: Scope) -> Value:
        return Value(types.NULL)

    def _value_at_time_zone(self, node: Node, scope: Scope) -> Value:
        server = self.session.server

        def in_zone(local: Moment, zone: str) -> Moment:
            if zone != server.ZONE_NAME:
                raise not_modelled(f"the time zone {zone}")
            return local._replace(offset=Moment.of(local.clock.replace(tzinfo=server.zone_at(local.clock))).offset)

        arguments = self.value(node.inner, scope), self.value(node.zone, scope)
        return self.compute(types.sql_type("datetimeoffset"), in_zone, *arguments)

    def _value_next_value(self, node: Node, scope: Scope) -> Value:
        sequence = self.session.database.sequence(node.name)
        return Value(types.BIGINT, f"call_each_time({self.register(sequence.next_value)})")

    def _value_partition_number(self, node: Node, scope: Scope) -> Value:
        if (function := self.session.database.partition_functions.get(node.function.lower())) is None:
            raise SqlError(208, f"Invalid object name '{node.function}'.")
        return self.apply(INT, function.number, self.cast(self.value(node.inner, scope), function.type))

    def _value_string(self, node: Node, scope: Scope) -> Value:
        wide = node.text[0] != "'"
        text = node.text[1 + wide : -1].replace("''", "'")
        kind = self.text_type(SqlType("nvarchar" if wide else "varchar"))
        data = types.encode_text(text, kind.codec)
        length = max(len(data) // (1 + wide), 1) if len(data) <= 8000 else MAX
        return Value(replace(kind, length=length), None, types.decode_text(data, kind.codec))

    def _value_binary(self, node: Node, scope: Scope) -> Value:
        data = bytes.fromhex("0" * (len(node.text) % 2) + node.text[2:])
        return Value(SqlType("varbinary", max(len(data), 1) if len(data) <= 8000 else MAX), None, data)

    def _value_number(self, node: Node, scope: Scope) -> Value:
        text = node.text
        if text.isdigit() and int(text) < 2**31:
            return Value(INT, None, int(text))
        if "e" in text.lower():
            return Value(types.FLOAT, None, store(float(text), types.FLOAT))
        whole, _, fraction = text.lstrip("$0").partition(".")
        kind = (
            sql_type("money") if text[0] == "$" else sql_type("numeric", max(len(whole + fraction), 1), len(fraction))
        )
        return Value(kind, None, store(Decimal(text.lstrip("$")), kind))

    def _value_variable(self, node: Node, scope: Scope) -> Value:
        return self.session.variable(node.text)

    def _value_column(self, node: Node, scope: Scope) -> Value:
        if node.name[-1] == "STSrid":
            return self.compute(INT, lambda text: int(text.partition(";")[0]), scope.resolve(node.name[:-1]))
        return scope.resolve(node.name)

    def _value_collate(self, node: Node, scope: Scope) -> Value:
        inner = self.value(node.inner, scope)
        is_default = node.collation.upper() in ("DATABASE_DEFAULT", "CATALOG_DEFAULT")
        name = self.session.database.collation if is_default else node.collation
        if inner.type.family != "text":
            raise SqlError(447, f"Expression type {inner.type.name} is invalid for COLLATE clause.")
        return replace(self.cast(inner, inner.type.collated(name), explicit=True), firmness=EXPLICIT)

    def _value_cast(self, node: Node, scope: Scope) -> Value:
        inner, target = self.value(node.inner, scope), self.declared(node.type, 30)
        target = target.collated(inner.type.collation or self.session.database.collation)
        convert = converter(inner.type, target, node.style)

        def attempt(stored: Any) -> Any:
            try:
                return convert(stored)
            except SqlError:
                return None

        return self.apply(target, attempt if node.lenient else convert, inner)

    def _value_negate(self, node: Node, scope: Scope) -> Value:
        inner = self.value(node.inner, scope)
        kind = sql_type("smallint") if inner.type.name == "tinyint" else inner.type
        return self.compute(kind, lambda n: n.copy_negate() if isinstance(n, Decimal) else -n, inner)

    def _value_arithmetic(self, node: Node, scope: Scope) -> Value:
        left, right, symbol = self.value(node.left, scope), self.value(node.right, scope), node.operator
        result = common_type([left.type, right.type])
        if result.name in ("datetime", "smalldatetime") and symbol in "+-" and right.type.family == "integer":
            return self.compute(result, lambda at, days: Moment(at.ticks + int(f"{symbol}1") * days * DAY), left, right)
        if result.name in ("decimal", "numeric"):
            left, right = (side if side.type.precision else self.cast(side, result) for side in (left, right))
            result = _decimal_result(symbol, left.type, right.type)
        else:
            lengths = left.type.length, right.type.length
            left, right = self.unify([left, right])
            if result.name in types.SIZED and symbol == "+":
                most = 4000 if result.wide else 8000
                length = MAX if MAX in lengths else min(sum(lengths), most)
                joined = replace(left.type, name=re.sub("(var)?(char|binary)", r"var\2", result.name), length=length)
                return self.apply(joined, lambda a, b: a + b if length == MAX else (a + b)[:length], left, right)
        if result.family not in ("integer", "exact", "float", "null") or (
            result.name == "bit" and symbol not in BITWISE
        ):
            raise SqlError(8117, f"Operand data type {result.name} is invalid for operator {symbol}.")

        def calculate(a: Any, b: Any) -> Any:
            if symbol in "/%" and b == 0:
                raise SqlError(8134, "Divide by zero error encountered.")
            return BITWISE[symbol](a, b) if symbol in BITWISE else ARITHMETIC[symbol](Decimal(a), Decimal(b))

        return self.compute(result, calculate, left, right)

    def _value_case(self, node: Node, scope: Scope) -> Value:
        results = self.unify([self.value(result, scope) for result in [*(b[1] for b in node.branches), node.otherwise]])
        tests = [self.condition(test, scope) for test, _ in node.branches]
        branches = " ".join(
            f"WHEN {test} THEN {self.sql(result)}" for test, result in zip(tests, results, strict=False)
        )
        sql = f"(CASE {branches} ELSE {self.sql(results[-1])} END)"
        return Value(results[0].type, sql, None, max(result.firmness for result in results))

    def _single_column(self, node: Node, scope: Scope) -> tuple[Value, str]:
        query = self.query(node, scope)
        if len(query.columns) != 1:
            raise SqlError(116, "Only one expression can be specified in the select list of this subquery.")
        return replace(query.columns[0][1], sql="o0"), query.sql

    def _value_subquery(self, node: Node, scope: Scope) -> Value:
        def only(count: int, value: Any) -> Any:
            if count > 1:
                raise SqlError(512, "Subquery returned more than 1 value.")
            return value

        column, sql = self._single_column(node.query, scope)
        return replace(column, sql=f"(SELECT call({self.register(only)}, count(*), o0) FROM ({sql}))")

    def _value_clr_call(self, node: Node, scope: Scope) -> Value:
        kind, arguments = sql_type(node.type.lower()), [self.value(argument, scope) for argument in node.arguments]
        if node.method == "Parse":
            return self.cast(arguments[0], kind)
        if node.method != "STGeomFromText":
            raise not_modelled(f"method {node.method}")
        return self.apply(kind, lambda text, srid: f"{srid};{text}", *arguments)

    def _value_call(self, node: Node, scope: Scope) -> Value:
        if node.name[-1] in ("ToString", "STAsText", "AsTextZM"):
            return self.cast(scope.resolve(node.name[:-1]), self.text_type(types.TEXT))
        return functions.call(self, node, scope)

    def condition(self, node: Node, scope: Scope) -> str:
        match node.kind:
            case "logic":
                return _balanced([self.condition(term, scope) for term in node.terms], node.word)
            case "not":
                return f"(NOT {self.condition(node.inner, scope)})"
            case "exists" if node.query.operators == ["INTERSECT"] and not any(s.sources for s in node.query.selects):
                # As the server does, this is taken for a comparison that an index can serve.
                sides = ([self.value(item.value, scope) for item in select.items] for select in node.query.selects)
                pairs = (self.unify(list(pair)) for pair in zip(*sides, strict=True))
                return _balanced([f"({self.ordered(left)} IS {self.sql(right)})" for left, right in pairs], "AND")
            case "exists":
                return f"EXISTS ({self.query(node.query, scope).sql})"
            case "is_null":
                return f"({self.sql(self.value(node.inner, scope))} IS NULL)"
            case "compare":
                left, right = self.unify([self.value(node.left, scope), self.value(node.right, scope)])
                return f"({self.ordered(left)} {node.operator} {self.sql(right)})"
            case "in_list":
                left, *items = self.unify([self.value(item, scope) for item in [node.left, *node.items]])
                return f"({self.ordered(left)} IN ({', '.join(map(self.sql, items))}))"
            case "in_query":
                column, sql = self._single_column(node.query, scope)
                left, column = self.unify([self.value(node.left, scope), column])
                return f"({self.ordered(left)} IN (SELECT {column.sql} FROM ({sql})))"
            case "like":
                return self._like(node, scope)
        raise SqlError(4145, "An expression of non-boolean type specified where a condition is expected.", 15)

    def _like(self, node: Node, scope: Scope) -> str:
        text, pattern = (self.value(side, scope) for side in (node.left, node.pattern))
        text = text if text.type.family == "text" else self.cast(text, self.text_type(types.TEXT))
        escape = self.value(node.escape, scope).constant if node.escape else ""
        blind = text.type.ordering == "case_blind"
        return self.sql(self.apply(INT, lambda t, p: int(bool(like(p, escape, blind).fullmatch(t))), text, pattern))


def _balanced(terms: list[str], word: str) -> str:
    """SQLite limits the depth of an expression."""
    half = len(terms) // 2
    return f"({_balanced(terms[:half], word)} {word} {_balanced(terms[half:], word)})" if half else terms[0]


@lru_cache(maxsize=64)
def like(pattern: str, escape: str, case_blind: bool) -> re.Pattern[str]:
    def translate(piece: re.Match[str]) -> str:
        return {"%": ".*", "_": "."}.get(piece[0]) or (piece[0] if piece[0][0] == "[" else re.escape(piece[0][-1]))

    pieces = (f"{re.escape(escape)}.|" if escape else "") + r"\[.+?\]|."
    return re.compile(re.sub(pieces, translate, pattern, flags=re.DOTALL), re.DOTALL | (re.IGNORECASE * case_blind))


def _decimal_result(symbol: str, left: SqlType, right: SqlType) -> SqlType:
    left_whole, right_whole = left.precision - left.scale, right.precision - right.scale
    if symbol in "+-%":
        whole, scale = max(left_whole, right_whole), max(left.scale, right.scale)
        return sql_type("decimal", min(whole + scale + 1, 38), min(scale, 38 - whole))
    if symbol == "*":
        whole, scale = left_whole + right_whole + 1, left.scale + right.scale
    else:
        whole, scale = left_whole + right.scale, max(6, left.scale + right.precision + 1)
    return sql_type("decimal", min(whole + scale, 38), min(scale, max(38 - whole, 6)))
