"""Snowflake's column types, and how DuckDB holds them.

DuckDB's times end at microseconds and keep no offset, so finer ones are held as text of one fixed form.
"""

from dataclasses import dataclass

from sqlglot import exp

from .errors import Refusal

Type = exp.DataType.Type
NAMES = {Type.BOOLEAN: "BOOLEAN", Type.DATE: "DATE", Type.TIME: "TIME", Type.VARIANT: "VARIANT"}
NAMES |= {
    Type.TIMESTAMPTZ: "TIMESTAMP_TZ",
    Type.TIMESTAMPLTZ: "TIMESTAMP_LTZ",
    Type.OBJECT: "VARIANT",
    Type.ARRAY: "VARIANT",
}
NAMES |= dict.fromkeys([Type.TIMESTAMP, Type.TIMESTAMPNTZ, Type.DATETIME], "TIMESTAMP_NTZ")
NAMES |= dict.fromkeys([Type.DECIMAL, *exp.DataType.INTEGER_TYPES], "NUMBER")
NAMES |= dict.fromkeys(exp.DataType.FLOAT_TYPES, "FLOAT") | dict.fromkeys(exp.DataType.TEXT_TYPES, "VARCHAR")
NAMES |= dict.fromkeys([Type.BINARY, Type.VARBINARY], "BINARY")
DEFAULT_SIZES = {"NUMBER": 38, "VARCHAR": 16_777_216, "BINARY": 8_388_608}
MOST = {"NUMBER": 38, "VARCHAR": 134_217_728, "BINARY": 67_108_864}
STORAGE = {
    "FLOAT": "DOUBLE",
    "BINARY": "BLOB",
    "VARIANT": "JSON",
    "TIMESTAMP_NTZ": "TIMESTAMP",
    "TIMESTAMP_LTZ": "TIMESTAMPTZ",
}

MACROS = r"""
CREATE MACRO sf_fraction(t, digits) AS '.' || rpad(left(regexp_extract(t::VARCHAR, '\.(\d+)', 1), digits), 9, '0');
CREATE MACRO sf_whole(t) AS regexp_extract(t::VARCHAR, '^\d{4}-\d+-\d+([ T]\d+:\d+(:\d+)?)?')::TIMESTAMP;
CREATE MACRO sf_zone(t) AS coalesce(nullif(replace(regexp_extract(t::VARCHAR, ':[\d.]+ ?([-+][\d:]+)$', 1), ':', ''), ''), '+');
CREATE MACRO sf_time(t, digits) AS regexp_extract(t::VARCHAR, '\d+:\d+(:\d+)?')::TIME::VARCHAR || sf_fraction(t, digits);
CREATE MACRO sf_timestamp_ntz(t, digits) AS sf_whole(t)::VARCHAR || sf_fraction(t, digits);
CREATE MACRO sf_offset(t) AS left(rpad(sf_zone(t), 5, '0'), 3) || ':' || right(rpad(sf_zone(t), 5, '0'), 2);
CREATE MACRO sf_timestamp_tz(t, digits) AS sf_timestamp_ntz(t, digits) || sf_offset(t);
CREATE MACRO sf_instant(t) AS epoch((sf_whole(t)::VARCHAR || sf_offset(t))::TIMESTAMPTZ)::HUGEINT * 1000000000
    + sf_fraction(t, 9)[2:]::HUGEINT;
CREATE MACRO sf_format(t, form) AS replace(replace(replace(replace(replace(form, 'YYYY-MM-DD', left(t::VARCHAR, 10)),
    'HH24:MI:SS', regexp_extract(t::VARCHAR, '\d\d:\d\d:\d\d')), '.FF9', sf_fraction(t, 9)), '.FF7', sf_fraction(t, 7)[1:8]),
    'TZH:TZM', sf_offset(t));
CREATE MACRO sf_repeats_keys(t) AS
    len([keys FOR keys IN list_prepend(json_keys(t), json_keys(t, '$..*')) IF list_unique(keys) < len(keys)]) > 0;
CREATE MACRO sf_last_keys(t) AS CASE WHEN sf_repeats_keys(t) THEN t::JSON::VARIANT::JSON::VARCHAR ELSE t END;
CREATE MACRO sf_unique_keys(t) AS CASE WHEN sf_repeats_keys(t)
    THEN error('Error parsing JSON: duplicate object attribute') ELSE t END;
CREATE MACRO sf_varchar(t, most) AS CASE WHEN length(t::VARCHAR) > most
    THEN error('String is too long and would be truncated') ELSE t::VARCHAR END;
"""


@dataclass(frozen=True)
class Kind:
    name: str
    # A length, a precision or the digits of a second.
    size: int = 0
    scale: int = 0

    @classmethod
    def of(cls, declared: exp.DataType) -> "Kind":
        if declared.this not in NAMES:
            raise Refusal("002040", f"SQL compilation error:\nUnsupported data type '{declared.sql()}'.")
        name, sizes = NAMES[declared.this], [int(size.name) for size in declared.expressions]
        default = 1 if declared.this == Type.CHAR else DEFAULT_SIZES.get(name, 9 if name.startswith("TIME") else 0)
        kind = cls(name, *(sizes or [default]))
        if kind.size > MOST.get(name, 9) or kind.scale > min(kind.size, 37):
            raise Refusal("002052", f"SQL compilation error:\nInvalid size in {kind}.")
        return kind

    def __str__(self) -> str:
        if self.name == "NUMBER":
            return f"NUMBER({self.size},{self.scale})"
        return f"{self.name}({self.size})" if self.name in MOST or self.name.startswith("TIME") else self.name

    @property
    def held_as_text(self) -> bool:
        return self.name == "TIMESTAMP_TZ" or (self.name in ("TIME", "TIMESTAMP_NTZ") and self.size > 6)

    @property
    def storage(self) -> str:
        if self.name == "NUMBER":
            return f"DECIMAL({self.size},{self.scale})"
        return "VARCHAR" if self.held_as_text else STORAGE.get(self.name, self.name)

    def cast(self, value: exp.Expr) -> exp.Expr:
        def call(name: str) -> exp.Expr:
            return exp.Anonymous(this=f"sf_{name.lower()}", expressions=[value, exp.Literal.number(self.size)])

        if self.held_as_text or (self.name == "VARCHAR" and self.size < DEFAULT_SIZES["VARCHAR"]):
            return call(self.name)
        return exp.Cast(this=value, to=exp.DataType(this=Type.USERDEFINED, kind=self.storage))


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    nullable: bool = True
    # None if it was declared without one.
    collation: str | None = None
    key: str = ""
    default: str | None = None
    comment: str | None = None
