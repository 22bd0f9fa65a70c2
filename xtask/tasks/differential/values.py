"""The column types that a seed draws, and their values as SQL."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

TEXTS = ["", "a", "A", "it's", 'say "hi"', "back\\slash", "tab\there", "two\nlines", "żółw 🐢", "NULL", "\\N", " x"]


@dataclass(frozen=True)
class Type:
    # Its name in each kind of source.
    postgres: str
    mssql: str
    # Draws a value, as text.
    draw: Callable[[Random], str]
    is_text: bool = False

    def name(self, kind: str) -> str:
        return self.postgres if kind == "postgres" else self.mssql

    def literal(self, kind: str, rng: Random) -> str:
        text = self.draw(rng).replace("'", "''")
        if self is BYTES:
            return f"'\\x{text}'" if kind == "postgres" else f"0x{text}"
        return f"N'{text}'" if kind == "mssql" and self.is_text else f"'{text}'"


def _date(rng: Random) -> str:
    return f"{rng.choice([1900, 1969, 2024, 9999])}-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}"


def _large_text(rng: Random) -> str:
    """Some are so long that the source leaves them out of an update that does not change them."""
    return rng.randbytes(5000).hex() if rng.random() < 0.4 else rng.choice(TEXTS)


INT = Type("int", "int", lambda rng: str(rng.choice([0, -1, 7, 2**31 - 1, -(2**31)])))
BIGINT = Type("bigint", "bigint", lambda rng: str(rng.randint(-(2**63), 2**63 - 1)))
DECIMAL = Type("numeric(14,3)", "decimal(14,3)", lambda rng: f"{rng.randint(-(10**6), 10**6)}.{rng.randint(0, 999)}")
SHORT_TEXT = Type("varchar(20)", "nvarchar(20)", lambda rng: rng.choice(TEXTS), is_text=True)
LONGER_TEXT = Type("varchar(60)", "nvarchar(60)", lambda rng: rng.choice(TEXTS) * 3, is_text=True)
LARGE_TEXT = Type("text", "nvarchar(max)", _large_text, is_text=True)
BYTES = Type("bytea", "varbinary(20)", lambda rng: rng.randbytes(rng.randint(1, 8)).hex())
TYPES = [
    INT,
    BIGINT,
    DECIMAL,
    SHORT_TEXT,
    LARGE_TEXT,
    BYTES,
    Type("boolean", "bit", lambda rng: rng.choice("01")),
    Type("double precision", "float", lambda rng: repr(rng.uniform(-1e9, 1e9))),
    Type("date", "date", _date),
    Type("timestamp(3)", "datetime2(3)", lambda rng: f"{_date(rng)} 23:59:59.{rng.randint(0, 999):03}"),
    Type("uuid", "uniqueidentifier", lambda rng: str(uuid.UUID(int=rng.getrandbits(128)))),
]
# The types that a column of some type can be altered to, whatever its values.
CONVERSIONS = {INT: [BIGINT, DECIMAL, SHORT_TEXT], SHORT_TEXT: [LONGER_TEXT], DECIMAL: [SHORT_TEXT]}
