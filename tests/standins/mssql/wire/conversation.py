"""One client, from PRELOGIN to its last message."""

from __future__ import annotations

import contextlib
import socket
import struct
from typing import TYPE_CHECKING, Any
from unittest.mock import Mock

from ..engine import dml
from ..engine.scope import Value
from ..engine.session import Arguments, Session
from ..errors import SqlError, not_modelled
from ..syntax.tokens import Tokens
from ..types import decode_text
from . import replies
from .transport import Transport
from .values import Reader

if TYPE_CHECKING:
    from ..standin import SqlServer

BATCH, RPC, ATTENTION, BULK, TRANSACTION = 0x01, 0x03, 0x06, 0x07, 0x0E
ENCRYPT_LOGIN, ENCRYPT, NO_ENCRYPTION, ENCRYPTION_REQUIRED = range(4)
NUMBERED_PROCEDURES = {10: "sp_executesql", 11: "sp_prepare", 12: "sp_execute", 13: "sp_prepexec", 15: "sp_unprepare"}
MOST_PARAMETERS = 2100


class Conversation:
    def __init__(self, standin: SqlServer, connection: socket.socket) -> None:
        self.standin, self.server, self.transport = standin, standin.server, Transport(connection)
        self.prepared: list[tuple[str, str]] = []
        self.application = ""

    def serve(self) -> None:
        if (session := self._log_in()) is None:
            return
        try:
            while True:
                self.transport.send(self._answer(session, *self.transport.receive()))
        finally:
            with self.server.store.lock:
                session.close()

    def _negotiate(self) -> int:
        _, hello = self.transport.receive()
        options = {kind: at for kind, at, _ in struct.iter_unpack(">BHH", hello[: hello.index(b"\xff") // 5 * 5])}
        wanted = hello[options[1]] & 0x03
        agreed = NO_ENCRYPTION if self.standin.tls is None else ENCRYPT if wanted == ENCRYPTION_REQUIRED else wanted
        fields = [(0, replies.VERSION + bytes(2)), (1, bytes([agreed])), (2, b"\0"), (3, b""), (4, b"\0")]
        table, data = b"", b""
        for kind, value in fields:
            table += struct.pack(">BHH", kind, 5 * len(fields) + 1 + len(data), len(value))
            data += value
        self.transport.send(table + b"\xff" + data)
        if self.standin.tls and agreed != NO_ENCRYPTION:
            self.transport.start_tls(self.standin.tls)
        return agreed

    def _log_in(self) -> Session | None:
        encryption = self._negotiate()
        _, login = self.transport.receive()
        if encryption == ENCRYPT_LOGIN:
            self.transport.tls = None

        def field(at: int) -> bytes:
            start, length = struct.unpack_from("<HH", login, at)
            return login[start : start + 2 * length]

        user, self.application, name = (field(at).decode("utf-16-le") for at in (40, 48, 68))
        password = bytes(((byte ^ 0xA5) >> 4 | (byte ^ 0xA5) << 4) & 0xFF for byte in field(44)).decode("utf-16-le")
        self.standin.logins.append(user)
        database = self.server.databases.get(name.lower() or "master")
        errors = [SqlError(18456, f"Login failed for user '{user}'.", 14)]
        if self.server.passwords.get(user.lower()) == password:
            if database and (user.lower() in (self.server.admin, *database.users) or database.name == "master"):
                size = min(max(struct.unpack_from("<I", login, 8)[0] or 4096, 512), 32767)
                with self.server.store.lock:
                    session = Session(self.server, user, database, self.application)
                session.hang_up, session.client_is_gone = self.hang_up, self.transport.is_closed
                self.transport.send(replies.welcome(database.name, size))
                self.transport.packet_size = size
                return session
            errors.insert(
                0, SqlError(4060, f'Cannot open database "{name}" requested by the login. The login failed.', 11)
            )
        self.transport.send(b"".join(map(replies.notice, errors)) + replies.done(replies.DONE, replies.FAILED))
        return None

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self.transport.socket.shutdown(socket.SHUT_RDWR)

    def _answer(self, session: Session, kind: int, message: bytes) -> bytes:
        reader = Reader(message)
        if kind == ATTENTION:
            return replies.done(replies.DONE, replies.ATTENTION)
        if kind == BULK:
            return replies.render(session.request(lambda: _bulk_load(session, reader)), False)
        reader.take(reader.number(4) - 4)
        if kind == RPC:
            return self._call(session, reader)
        text = _transaction_sql(reader) if kind == TRANSACTION else decode_text(reader.rest(), "utf-16-le")
        return replies.render(self._run(session, text, lambda: session.run_batch(text)), False)

    def _run(self, session: Session, text: str, work: Any) -> list[tuple[Any, ...]]:
        try:
            with self.standin.observed(session, text):
                return session.request(work)
        except SqlError as scripted:
            return session.request(Mock(side_effect=scripted))

    def _call(self, session: Session, reader: Reader) -> bytes:
        if reader.data[reader.at : reader.at + 2] == b"\xff\xff":
            name = NUMBERED_PROCEDURES.get(reader.number(4) >> 16, "sp_cursor")
        else:
            name = reader.text(2)
        reader.take(2)
        arguments: Arguments = []
        while reader.at < len(reader.data):
            parameter, _, (kind, read) = reader.text(1), reader.take(1), reader.column()
            arguments.append((parameter or None, Value(kind, None, read())))
        values, returned = [value.constant for _, value in arguments], b""
        if name in ("sp_prepare", "sp_prepexec"):
            self.prepared.append((values[2], values[1]))
            returned = replies.handle(len(self.prepared))
        call: tuple[Any, ...] | None = None
        if name == "sp_executesql":
            call = values[0], values[1] if len(values) > 1 else None, arguments[2:]
        elif name in ("sp_prepexec", "sp_execute"):
            call = (*self.prepared[-1], arguments[3:]) if returned else (*self.prepared[values[0] - 1], arguments[1:])

        def work() -> None:
            if len(arguments) > MOST_PARAMETERS:
                raise SqlError(
                    8003, "The incoming request has too many parameters. The server supports a maximum of 2100."
                )
            if call:
                session.execute_sql(*call)
            elif name not in ("sp_prepare", "sp_unprepare"):
                session.execute(Tokens(name).dotted(), arguments)

        return replies.render(self._run(session, call[0] if call else f"EXEC {name}", work), True, returned)


def _transaction_sql(reader: Reader) -> str:
    request = reader.number(2)
    if request == 5:
        level = {2: "READ COMMITTED", 5: "SNAPSHOT"}.get(reader.number(1))
        return (f"SET TRANSACTION ISOLATION LEVEL {level}; " if level else "") + "BEGIN TRANSACTION"
    reader.text(1)
    begin_again = "; BEGIN TRANSACTION" * (reader.number(1) & 1)
    return f"IF @@TRANCOUNT > 0 {'COMMIT' if request == 7 else 'ROLLBACK'}{begin_again}"


def _bulk_load(session: Session, reader: Reader) -> None:
    statement, session.bulk = session.bulk, None
    if statement is None or reader.number(1) != 0x81:
        raise not_modelled("bulk data without INSERT BULK")
    columns = [(reader.take(6), reader.column(), reader.text(1))[1] for _ in range(reader.number(2))]
    rows: list[list[dml.Cell]] = []
    while reader.number(1) == 0xD1:
        rows.append([(read(), kind) for kind, read in columns])
    table = session.table(statement.table)

    def load() -> int:
        session.modify(table, "INSERT")
        return dml.insert_cells(session, table, [table.column(column.name) for column in statement.columns], rows)

    session.output.append(("done", "insert", session.atomically(load)))
