"""The tokens of a reply."""

import struct
from collections.abc import Iterator
from typing import Any

from ..errors import SqlError
from ..types import SqlType
from .values import collation, describe, text16

DONE, DONE_PROCEDURE, DONE_IN_PROCEDURE = 0xFD, 0xFE, 0xFF
MORE, FAILED, COUNTED, ATTENTION = 0x01, 0x02, 0x10, 0x20
COMMANDS = {"select": 0xC1, "insert": 0xC3, "delete": 0xC4, "update": 0xC5}
VERSION = bytes([16, 0, 3, 232])


def token(code: int, body: bytes) -> bytes:
    return struct.pack("<BH", code, len(body)) + body


def done(code: int, status: int, command: int = 0, count: int = 0) -> bytes:
    return struct.pack("<BHHQ", code, status, command, count)


def notice(error: SqlError) -> bytes:
    body = (
        struct.pack("<IBB", error.number, 1, error.severity)
        + text16(error.message[:2000], "<H")
        + text16("standin", "<B")
    )
    return token(0xAA if error.severity > 10 else 0xAB, body + b"\0" + struct.pack("<I", 1))


def changed(what: int, new: str) -> bytes:
    return token(0xE3, bytes([what]) + text16(new, "<B") + text16(new, "<B"))


def welcome(database: str, packet_size: int, is_federated: bool, more: bytes = b"") -> bytes:
    acknowledgement = b"\x01\x74\x00\x00\x04" + text16("Microsoft SQL Server", "<B") + VERSION
    collated = token(0xE3, b"\x07\x05" + collation(SqlType("varchar")) + b"\0")
    features = b"\xae\x02" + bytes(4) + b"\xff" if is_federated else b""
    return (
        changed(1, database)
        + collated
        + token(0xAD, acknowledgement)
        + features
        + changed(4, str(packet_size))
        + more
        + done(DONE, 0)
    )


def redirect(host: str, port: int) -> bytes:
    """Follows a login's acknowledgement, and sends the client elsewhere."""
    address = struct.pack("<BH", 0, port) + text16(host, "<H")
    return token(0xE3, struct.pack("<BH", 20, len(address)) + address + bytes(2))


def handle(number: int) -> bytes:
    """The output parameter of sp_prepare."""
    return b"\xac" + struct.pack("<HBBIH", 0, 0, 1, 0, 0) + b"\x26\x04\x04" + struct.pack("<i", number)


def _result(columns: list[tuple[str, SqlType]], rows: list[Any]) -> Iterator[bytes]:
    described = [describe(kind) for _, kind in columns]
    yield struct.pack("<BH", 0x81, len(columns))
    for (name, _), (info, _) in zip(columns, described, strict=True):
        yield struct.pack("<IH", 0, 0x09) + info + text16(name, "<B")
    encoders = [encoder for _, encoder in described]
    for row in rows:
        yield b"\xd1" + b"".join([encode(cell) for encode, cell in zip(encoders, row, strict=True)])


def render(output: list[tuple[Any, ...]], in_procedure: bool, returned: bytes = b"") -> bytes:
    """A whole reply, from what a session has put out."""
    code, pieces, counts = DONE_IN_PROCEDURE if in_procedure else DONE, [], None
    for number, (kind, *details) in enumerate(output):
        if counts is not None:
            pieces.append(done(code, counts[0] | MORE, *counts[1:]))
        counts = None
        if kind == "rows":
            try:
                pieces += list(_result(*details))
            except SqlError as error:
                pieces.append(notice(error))
            counts = None if output[number + 1 : number + 2] and output[number + 1][0] == "done" else (0, 0xC1, 0)
        elif kind == "done":
            counts = (0 if details[1] is None else COUNTED, COMMANDS[details[0]], details[1] or 0)
        elif kind in ("error", "message"):
            pieces.append(notice(details[0] if kind == "error" else SqlError(0, details[0], 0)))
            counts = (FAILED, 0, 0) if kind == "error" else None
        elif kind == "database":
            pieces.append(changed(1, details[0]))
        else:
            descriptor = b"\x08" + struct.pack("<Q", details[0])
            body = {
                "begin": b"\x08" + descriptor + b"\0",
                "commit": b"\x09\0" + descriptor,
                "rollback": b"\x0a\0" + descriptor,
            }
            pieces.append(token(0xE3, body[kind]))
    if not in_procedure:
        return b"".join([*pieces, done(DONE, *(counts or (0,)))])
    pieces += [done(code, counts[0] | MORE, *counts[1:])] if counts else []
    return b"".join(
        [*pieces, b"\x79" + bytes(4), returned, done(DONE_PROCEDURE, counts[0] & FAILED if counts else 0, 0xE0)]
    )
