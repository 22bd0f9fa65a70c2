"""A statement's result, in Snowflake's two formats."""

import base64
import gzip
import json
import re
from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import Any

import pyarrow as pa

from .columns import Kind

TEXT, NUMBER = Kind("VARCHAR", 16_777_216), Kind("NUMBER", 38)
WIRE_NAMES = {"NUMBER": "fixed", "FLOAT": "real", "VARCHAR": "text"}
STATEMENT_TYPES = {"select": 0x1000, "insert": 0x3100, "update": 0x3200, "delete": 0x3300, "merge": 0x3400}
MOMENT = re.compile(r"(\d{4}-\d\d-\d\d)? ?(\d\d:\d\d:\d\d)?\.?(\d*)(?:([-+])(\d\d):?(\d\d)?)?")


@dataclass
class Result:
    columns: list[tuple[str, Kind]]
    rows: list[Any]
    statement: str = ""

    @classmethod
    def of(cls, names: str, rows: list[Any], statement: str = "") -> "Result":
        """Columns of text, or of whole numbers where the first row has one."""
        kinds = [NUMBER if rows and isinstance(rows[0][at], int) else TEXT for at in range(names.count(",") + 1)]
        return cls(list(zip(names.split(","), kinds, strict=True)), rows, statement)

    def fits_arrow(self) -> bool:
        """Results with other types go as JSON, which every driver also reads."""
        plain = all(
            kind.name in ("VARCHAR", "FLOAT") or (kind.name == "NUMBER" and kind.scale == 0) for _, kind in self.columns
        )
        return plain and self.statement == "select"

    def shorten_floats(self) -> None:
        """Snowflake's JSON has ten digits of a float."""
        self.rows = [[float(f"{cell:.10g}") if isinstance(cell, float) else cell for cell in row] for row in self.rows]

    def data(self, arrow: bool, rows: list[Any]) -> dict[str, Any]:
        rowtype = [
            {"name": name, "type": WIRE_NAMES.get(kind.name, kind.name.lower()), "nullable": True, "byteLength": None}
            | {"length": kind.size, "precision": kind.size, "scale": 9 if kind.name.startswith("TIME") else kind.scale}
            for name, kind in self.columns
        ]
        data = {"rowtype": rowtype, "total": len(self.rows), "returned": len(self.rows)}
        data |= {
            "statementTypeId": STATEMENT_TYPES.get(self.statement, 0x6000),
            "queryResultFormat": "arrow" if arrow else "json",
        }
        return data | (
            {"rowsetBase64": base64.b64encode(self._arrow(rows)).decode()} if arrow else {"rowset": self._json(rows)}
        )

    def chunk(self, arrow: bool, rows: list[Any]) -> bytes:
        return gzip.compress(self._arrow(rows) if arrow else json.dumps(self._json(rows))[1:-1].encode(), 1)

    def _json(self, rows: list[Any]) -> list[list[str | None]]:
        kinds = [kind for _, kind in self.columns]
        return [
            [None if cell is None else _text(cell, kind) for cell, kind in zip(row, kinds, strict=True)] for row in rows
        ]

    def _arrow(self, rows: list[Any]) -> bytes:
        if not rows:
            return b""
        fields, arrays = [], []
        for place, (name, kind) in enumerate(self.columns):
            cells, arrow_type = [row[place] for row in rows], pa.float64() if kind.name == "FLOAT" else pa.string()
            if kind.name == "NUMBER":
                # Snowflake picks the narrowest type for each chunk.
                cells = [None if cell is None else int(cell) for cell in cells]
                bits = max((cell.bit_length() for cell in cells if cell), default=0)
                arrow_type = next(
                    (t for t in (pa.int8(), pa.int16(), pa.int32(), pa.int64()) if bits < t.bit_width),
                    pa.decimal128(38),
                )
            metadata = {"logicalType": WIRE_NAMES[kind.name].upper(), "precision": "38", "scale": "0"}
            fields.append(pa.field(name, arrow_type, metadata=metadata))
            arrays.append(pa.array(cells, arrow_type))
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, pa.schema(fields)) as writer:
            writer.write_batch(pa.record_batch(arrays, pa.schema(fields)))
        return bytes(sink.getvalue())


def status(text: str = "Statement executed successfully.") -> Result:
    return Result.of("status", [[text]])


def kind_in_duckdb(name: str) -> Kind:
    if found := re.fullmatch(r"DECIMAL\((\d+),(\d+)\)", name):
        return Kind("NUMBER", int(found[1]), int(found[2]))
    others = {
        "DOUBLE": "FLOAT",
        "BLOB": "BINARY",
        "JSON": "VARIANT",
        "TIMESTAMP": "TIMESTAMP_NTZ",
        "TIMESTAMP WITH TIME ZONE": "TIMESTAMP_TZ",
    }
    if name in (*others, "BOOLEAN", "DATE", "TIME", "FLOAT"):
        return Kind(others.get(name, name), 6 if name.startswith("TIME") else 8_388_608 if name == "BLOB" else 0)
    return NUMBER if "INT" in name else TEXT


def _text(cell: Any, kind: Kind) -> str:
    if kind.name == "DATE":
        return str((cell - date(1970, 1, 1)).days)
    if kind.name.startswith("TIME") and (found := MOMENT.fullmatch(str(cell))):
        day, clock, fraction, sign, hours, minutes = found.groups()
        offset = int(f"{sign}1") * (int(hours) * 60 + int(minutes or 0)) if sign and kind.name == "TIMESTAMP_TZ" else 0
        seconds = int(
            datetime.fromisoformat(f"{day or '1970-01-01'} {clock or '00:00'}").replace(tzinfo=UTC).timestamp()
        )
        nanoseconds = (seconds - 60 * offset) * 10**9 + int(fraction.ljust(9, "0"))
        text = f"{'-' * (nanoseconds < 0)}{abs(nanoseconds) // 10**9}.{abs(nanoseconds) % 10**9:09}"
        return f"{text} {offset + 1440}" if kind.name == "TIMESTAMP_TZ" else text
    if kind.name == "BINARY":
        return str(cell.hex().upper())
    return str(int(cell)) if kind.name == "BOOLEAN" else f"{cell:f}" if kind.scale else str(cell)
