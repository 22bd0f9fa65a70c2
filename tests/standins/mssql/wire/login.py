"""PRELOGIN and LOGIN7: encryption, and a password, an NTLM exchange or an access token."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING

import spnego

from ..engine.session import Session
from ..errors import SqlError
from . import replies
from .transport import Transport

if TYPE_CHECKING:
    from ..standin import SqlServer

ENCRYPT_LOGIN, ENCRYPT, NO_ENCRYPTION, ENCRYPTION_REQUIRED = range(4)
# Options of PRELOGIN, and features of LOGIN7.
ENCRYPTION, FEDERATED_REQUIRED, FEDERATED, END = 1, 6, 2, 0xFF
# Where LOGIN7 has each field's offset and length.
USER, PASSWORD, APPLICATION, EXTENSION, DATABASE, SSPI = 40, 44, 48, 56, 68, 78
SSPI_TOKEN = 0xED


def log_in(standin: SqlServer, transport: Transport) -> Session | None:
    encryption = _negotiate(standin, transport)
    _, login = transport.receive()
    if encryption == ENCRYPT_LOGIN:
        transport.tls = None
    application, name = (_field(login, at).decode("utf-16-le") for at in (APPLICATION, DATABASE))
    user, is_proven = _authenticate(standin, transport, login)
    standin.logins.append(user)
    server = standin.server
    database = server.databases.get(name.lower() or "master")
    if is_proven and standin.redirects_to:
        transport.send(replies.welcome(name, 4096, False, replies.redirect(*standin.redirects_to)))
        return None
    errors = [SqlError(18456, f"Login failed for user '{user}'.", 14)]
    if is_proven and database and (user.lower() in (server.admin, *database.users) or database.name == "master"):
        size = min(max(struct.unpack_from("<I", login, 8)[0] or 4096, 512), 32767)
        with server.store.lock:
            session = Session(server, user, database, application)
        transport.send(replies.welcome(database.name, size, FEDERATED in _features(login)))
        transport.packet_size = size
        return session
    if is_proven:
        errors.insert(0, SqlError(4060, f'Cannot open database "{name}" requested by the login. The login failed.', 11))
    transport.send(b"".join(map(replies.notice, errors)) + replies.done(replies.DONE, replies.FAILED))
    return None


def _negotiate(standin: SqlServer, transport: Transport) -> int:
    is_strict = transport.starts_with_tls()
    if is_strict and standin.tls:
        transport.start_tls(standin.tls, in_packets=False)
    elif is_strict or standin.forces_strict_tls:
        raise ConnectionAbortedError
    _, hello = transport.receive()
    end = next(at for at in range(0, len(hello), 5) if hello[at] == END)
    options = {kind: at for kind, at, _ in struct.iter_unpack(">BHH", hello[:end])}
    wanted = hello[options[ENCRYPTION]] & 0x03
    agreed = NO_ENCRYPTION if is_strict or not standin.tls else ENCRYPT if wanted == ENCRYPTION_REQUIRED else wanted
    fields = [(0, replies.VERSION + bytes(2)), (ENCRYPTION, bytes([agreed])), (2, b"\0"), (3, b""), (4, b"\0")]
    fields += [(FEDERATED_REQUIRED, bytes([bool(standin.tokens)]))] * (FEDERATED_REQUIRED in options)
    table, data = b"", b""
    for kind, value in fields:
        table += struct.pack(">BHH", kind, 5 * len(fields) + 1 + len(data), len(value))
        data += value
    transport.send(table + bytes([END]) + data)
    if standin.tls and agreed != NO_ENCRYPTION:
        transport.start_tls(standin.tls)
    return agreed


def _field(login: bytes, at: int, unit: int = 2) -> bytes:
    start, length = struct.unpack_from("<HH", login, at)
    return login[start : start + unit * length]


def _features(login: bytes) -> dict[int, bytes]:
    features: dict[int, bytes] = {}
    if login[27] & 0x10:
        at = int.from_bytes(_field(login, EXTENSION, 1)[:4], "little")
        while login[at] != END:
            kind, length = struct.unpack_from("<BI", login, at)
            features[kind], at = login[at + 5 : at + 5 + length], at + 5 + length
    return features


def _authenticate(standin: SqlServer, transport: Transport, login: bytes) -> tuple[str, bool]:
    """Who the client says that it is, and whether it has proved that."""
    if feature := _features(login).get(FEDERATED):
        (length,) = struct.unpack_from("<I", feature, 1)
        user = standin.tokens.get(feature[5 : 5 + length].decode("utf-16-le"))
        return user or "<token-identified principal>", user is not None
    if negotiation := _field(login, SSPI, 1):
        # pyspnego reads the accounts from the file that NTLM_USER_FILE names.
        context = spnego.server(protocol="ntlm", options=spnego.NegotiateOptions.use_ntlm)
        transport.send(replies.token(SSPI_TOKEN, context.step(negotiation) or b""))
        try:
            context.step(transport.receive()[1])
        except spnego.exceptions.SpnegoError:
            return "NT AUTHORITY\\ANONYMOUS LOGON", False
        return context.client_principal or "", True
    user = _field(login, USER).decode("utf-16-le")
    password = bytes(((byte ^ 0xA5) >> 4 | (byte ^ 0xA5) << 4) & 0xFF for byte in _field(login, PASSWORD))
    return user, standin.server.passwords.get(user.lower()) == password.decode("utf-16-le")
