"""One client, from PRELOGIN to its last message."""

from __future__ import annotations

import contextlib
import socket
from typing import TYPE_CHECKING, Any
from unittest.mock import Mock

from ..engine import dml
from ..engine.scope import Value
from ..engine.session import Arguments, Session
from ..errors import SqlError, not_modelled
from ..syntax.tokens import Tokens
from ..types import decode_text
from . import replies
from .login import log_in
from .transport import Transport
from .values import Reader

if TYPE_CHECKING:
    from ..standin import SqlServer

BATCH, RPC, ATTENTION, BULK, TRANSACTION = 0x01, 0x03, 0x06, 0x07, 0x0E
NUMBERED_PROCEDURES = {10: "sp_executesql", 11: "sp_prepare", 12: "sp_execute", 13: "sp_prepexec", 15: "sp_unprepare"}
MOST_PARAMETERS = 2100


class Conversation:
    def __init__(self, standin: SqlServer, connection: socket.socket) -> None:
        self.standin, self.server, self.transport = standin, standin.server, Transport(connection)
        self.prepared: list[tuple[str, str]] = []

    def serve(self) -> None:
        if (session := log_in(self.standin, self.transport)) is None:
            return
        session.hang_up, session.client_is_gone = self.hang_up, self.transport.is_closed
        try:
            while True:
                self.transport.send(self._answer(session, *self.transport.receive()))
        finally:
            with self.server.store.lock:
                session.close()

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
