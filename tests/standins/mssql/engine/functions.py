"""Built-in functions."""

from __future__ import annotations

import hashlib
import random
import uuid
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from functools import reduce
from typing import TYPE_CHECKING, Any

from .. import types
from ..convert import load, store
from ..errors import SqlError, not_modelled
from ..moments import DAY, MINUTE, SECOND, Moment
from ..syntax.tokens import Node
from ..types import BIGINT, EXACT, FLOAT, INT, MAX, NAME, TEXT, SqlType, sql_type
from . import metadata
from .scope import Scope, Value

if TYPE_CHECKING:
    from .expressions import ExpressionCompiler

UNITS = {"millisecond": SECOND // 1000, "second": SECOND, "minute": MINUTE, "hour": 60 * MINUTE, "day": DAY}
CLOCKS = {"getdate": "datetime", "getutcdate": "datetime", "sysdatetime": "datetime2", "sysutcdatetime": "datetime2"}
CLOCKS["sysdatetimeoffset"] = "datetimeoffset"

# Functions that give the type of their first argument, which is text.
TEXT_TO_TEXT: dict[str, Callable[..., Any]] = {
    "upper": lambda text: "".join(c.upper() if len(c.upper()) == 1 else c for c in text),
    "lower": str.lower,
    "ltrim": lambda text: text.lstrip(" "),
    "rtrim": lambda text: text.rstrip(" "),
    "trim": lambda text: text.strip(" "),
    "reverse": lambda text: text[::-1],
    "left": lambda text, count: text[:count],
    "right": lambda text, count: text[max(len(text) - count, 0) :],
    "substring": lambda text, start, count: text[max(start - 1, 0) : max(start - 1 + count, 0)],
    "replace": lambda text, old, new: text.replace(old, new),
    "replicate": lambda text, count: text * count,
}
FIXED_TYPE: dict[str, tuple[SqlType, Callable[..., Any]]] = {
    "len": (INT, lambda text: len(types.encode_text(str(text).rstrip(" "), "utf-16-le")) // 2),
    "charindex": (INT, lambda needle, text: text.lower().find(needle.lower()) + 1),
    "char": (sql_type("varchar", 1), lambda code: bytes([code]).decode("cp1252", "replace")),
    "nchar": (sql_type("nvarchar", 1), lambda code: chr(code).translate(types.HIDE_SURROGATES)),
    "year": (INT, lambda moment: moment.clock.year),
    "quotename": (sql_type("nvarchar", 258), lambda name: f"[{name.replace(']', ']]')}]"),
}


def call(compiler: ExpressionCompiler, node: Node, scope: Scope) -> Value:
    name = ".".join(node.name[-2:]).lower()
    if name in ("count", "count_big", "min", "max", "sum", "avg", "row_number"):
        return _aggregate(compiler, name, node, scope)
    if name in ("datediff", "dateadd", "datepart"):
        arguments = [compiler.value(argument, scope) for argument in node.arguments[1:]]
        return _calendar(compiler, name, node.arguments[0].name[0].lower(), arguments)
    if name in ("iif", "nullif"):
        first, second, *rest = node.arguments
        branch = (first, second) if rest else (Node("compare", operator="=", left=first, right=second), Node("null"))
        return compiler.value(Node("case", branches=[branch], otherwise=rest[0] if rest else first), scope)
    arguments = [compiler.value(argument, scope) for argument in node.arguments]
    if found := metadata.call(compiler, name, arguments):
        return found
    return _scalar(compiler, name, arguments)


def _scalar(compiler: ExpressionCompiler, name: str, arguments: list[Value]) -> Value:
    if name in CLOCKS:
        now, kind = compiler.session.server.now(), sql_type(CLOCKS[name])
        return Value(kind, None, store(Moment(now.utc) if "utc" in name else now, kind))
    if name in FIXED_TYPE:
        return compiler.compute(compiler.text_type(FIXED_TYPE[name][0]), FIXED_TYPE[name][1], *arguments)
    if name in TEXT_TO_TEXT:
        text = arguments[0]
        if text.type.family not in ("text", "binary"):
            text = compiler.cast(text, compiler.text_type(sql_type("varchar", 60)))
        base = "varbinary" if text.type.family == "binary" else "nvarchar" if text.type.wide else "varchar"
        most = MAX if text.type.length == MAX else 4000 if text.type.wide else 8000
        result = compiler.compute(replace(text.type, name=base, length=MAX), TEXT_TO_TEXT[name], text, *arguments[1:])
        return compiler.cast(result, replace(result.type, length=most), explicit=True)
    match name, arguments:
        case "newid" | "newsequentialid", []:
            function = compiler.register(lambda: types.store_guid(uuid.uuid4()))
            return Value(sql_type("uniqueidentifier"), f"call_each_time({function})")
        case "todatetimeoffset", [moment, minutes]:
            return compiler.compute(
                sql_type("datetimeoffset"), lambda at, offset: at._replace(offset=offset), moment, minutes
            )
        case "rand", []:
            return Value(FLOAT, None, random.random())
        case "coalesce" | "isnull", [first, _, *_]:
            same = name == "isnull" and first.type != types.NULL
            values = [compiler.cast(v, first.type, True) for v in arguments] if same else compiler.unify(arguments)
            return replace(values[0], sql=f"coalesce({', '.join(map(compiler.sql, values))})")
        case "concat", [_, _, *_]:
            kind = compiler.text_type(TEXT if any(v.type.wide for v in arguments) else sql_type("varchar", MAX))
            return Value(
                kind, f"({' || '.join(f'coalesce({compiler.sql(compiler.cast(v, kind))}, char())' for v in arguments)})"
            )
        case "datalength" | "hashbytes", [*algorithm, value]:
            data = compiler.cast(value, sql_type("varbinary", MAX), explicit=True)
            if not algorithm:
                return compiler.compute(BIGINT if value.type.large else INT, len, data)
            digest = algorithm[0].constant.lower().replace("2_", "")
            return compiler.compute(sql_type("varbinary", 8000), lambda data: hashlib.new(digest, data).digest(), data)
        case "abs", [value]:
            return compiler.compute(value.type, lambda n: n.copy_abs() if isinstance(n, Decimal) else abs(n), value)
        case "round", [value, digits]:
            return compiler.compute(
                value.type, lambda n, d: EXACT.quantize(Decimal(n), Decimal(10) ** -d), value, digits
            )
        case "sql_variant_property", [value, Value(constant="BaseType")]:
            base_name = compiler.compute(compiler.text_type(NAME), lambda held: held[0].name, value)
            return compiler.cast(base_name, sql_type("sql_variant"))
    raise not_modelled(f"function {name} with {len(arguments)} arguments")


def _calendar(compiler: ExpressionCompiler, name: str, unit: str, arguments: list[Value]) -> Value:
    def moment(value: Value) -> Value:
        return value if value.type.family == "moment" else compiler.cast(value, sql_type("datetime"))

    last = moment(arguments[-1])
    if name == "datepart":
        return compiler.compute(INT, lambda at: at.offset if unit == "tzoffset" else getattr(at.clock, unit), last)
    if unit not in UNITS:
        raise not_modelled(f"the unit {unit}")
    if name == "datediff":
        return compiler.compute(
            INT, lambda a, b: b.utc // UNITS[unit] - a.utc // UNITS[unit], moment(arguments[0]), last
        )
    return compiler.compute(
        last.type, lambda n, at: at._replace(ticks=at.ticks + int(n) * UNITS[unit]), arguments[0], last
    )


def _aggregate(compiler: ExpressionCompiler, name: str, node: Node, scope: Scope) -> Value:
    window = ""
    if node.over:
        partition = ", ".join(compiler.ordered(compiler.value(term, scope)) for term in node.over.partition)
        order = ", ".join(f"{compiler.ordered(compiler.value(term, scope))} {way}" for term, way in node.over.order)
        window = f" OVER ({partition and 'PARTITION BY ' + partition} {order and 'ORDER BY ' + order})"
    if name == "row_number":
        if not (node.over and node.over.order):
            raise SqlError(4112, "The function 'ROW_NUMBER' must have an OVER clause with ORDER BY.", 15)
        return Value(BIGINT, f"row_number(){window}")
    scope.aggregated |= not node.over
    scope.in_aggregate = True
    value = compiler.value(node.arguments[0], scope) if node.arguments else Value(INT, None, 1)
    scope.in_aggregate = False
    if name.startswith("count"):
        counted = f"DISTINCT {compiler.ordered(value)}" if node.distinct else compiler.sql(value)
        return Value(INT if name == "count" else BIGINT, f"count({counted}){window}")
    kind = value.type
    if (
        kind.name == "bit"
        or node.distinct
        or (name in ("sum", "avg") and kind.family not in ("integer", "exact", "float"))
    ):
        raise SqlError(8117, f"Operand data type {kind.name} is invalid for {name} operator.")
    if name in ("min", "max"):
        return replace(value, sql=f"{name}({compiler.ordered(value)}){window}")
    wider = {"tinyint": "int", "smallint": "int", "smallmoney": "money", "real": "float"}
    scale = max(kind.scale, 6) if name == "avg" else kind.scale
    result = (
        sql_type("decimal", 38, scale)
        if kind.name in ("decimal", "numeric")
        else sql_type(wider.get(kind.name, kind.name))
    )

    def fold(values: list[Any]) -> Any:
        total = reduce(EXACT.add, (Decimal(load(stored, kind)) for stored in values))
        return store(total if name == "sum" else EXACT.divide(total, len(values)), result)

    return Value(result, f"fold({compiler.register(fold)}, {compiler.sql(value)}){window}")
