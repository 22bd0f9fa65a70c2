"""Snowflake's protocol: logins, tokens, request ids, polling and result chunks."""

import base64
import hashlib
import re
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPublicKey

from .account import ADMINISTRATOR, Account
from .errors import HttpStatus, Refusal
from .results import Result
from .roles import Role
from .session import Session
from .stages import find_stage
from .storage import Storage
from .syntax import LITERAL, PLACE, parts

Json = dict[str, Any]
Hook = Callable[[str], None]
CHUNK_KEY = "x-amz-server-side-encryption-customer-key"
# By whether the user has enrolled for one.
SECOND_FACTOR = {
    "not enrolled": Refusal("390197", "Multi-factor authentication is required for this account.", "08001"),
    "enrolled": Refusal("394509", "MFA authentication is required, and a program cannot use your methods.", "08004"),
}


class Statement(NamedTuple):
    sql: str
    used_warehouse: bool


@dataclass(eq=False)
class Login:
    session: Session
    from_piste: bool
    # The session parameter by which this kind of client chooses the format of results.
    format_parameter: str
    master: str = field(default_factory=secrets.token_hex)
    token: str = field(default_factory=secrets.token_hex)
    expired: bool = False
    # Each request id is served once. A repeat gets the first reply.
    replies: dict[str, Future[Json]] = field(default_factory=dict)


def success(data: Json | None = None, code: str | None = None) -> Json:
    return {"success": True, "code": code, "message": None, "data": data}


def failure(refusal: Refusal) -> Json:
    return {
        "success": False,
        "code": refusal.code,
        "message": refusal.message,
        "data": {"sqlState": refusal.state, "queryId": ""},
    }


class Edge:
    def __init__(self, url: str, user: str, password: str) -> None:
        self.account, self.storage, self.url = Account(), Storage(url), url
        self.user, self.password = user.upper(), password
        self.access_token, self.oauth_token = secrets.token_hex(), secrets.token_hex()
        # The refusal of a right password, if the account demands a second factor. One of SECOND_FACTOR.
        self.second_factor: Refusal | None = None
        # What an administrator has set for the account.
        self.default_parameters: Json = {}
        self.before_login: Callable[[Json], None] = lambda data: None
        self.public_key: RSAPublicKey | None = None
        self.logins: list[Login] = []
        # How results come back.
        self.arrow, self.polls, self.chunk_rows, self.chunk_headers = True, 0, 10_000, True
        self.master_seconds = 14_400
        # What piste has sent. Tests may hook in before and after each statement, and raise Refusal or HttpStatus.
        self.statements: list[Statement] = []
        self.requests: list[tuple[str, dict[str, str]]] = []
        self.before: Hook = lambda sql: None
        self.after: Hook = lambda sql: None
        self.rewrite: Callable[[str], str] = lambda sql: sql
        self._pending: dict[str, list[Json]] = {}
        self._chunks: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def expire_tokens(self) -> None:
        for login in self.logins:
            login.expired = login.from_piste

    def end_sessions(self) -> None:
        for login in [login for login in self.logins if login.from_piste]:
            self._log_out(login)

    def _log_out(self, login: Login) -> None:
        self.logins = [other for other in self.logins if other is not login]
        login.session.cancel()
        login.session.close()

    def answer(self, path: str, query: dict[str, str], token: str, body: Json) -> Json:
        self.requests.append((path, query))
        if path == "/session/v1/login-request":
            return self._log_in(query, body["data"])
        if not path.startswith(("/session", "/queries", "/telemetry")):
            raise HttpStatus(404)
        renewal = path == "/session/token-request"
        login = next((login for login in self.logins if token == (login.master if renewal else login.token)), None)
        if login is None:
            raise Refusal("390114", "Authentication token has expired. The user must authenticate again.", "08001")
        if renewal:
            login.token, login.expired = secrets.token_hex(), False
            return success({"sessionToken": login.token, "masterToken": login.master})
        if login.expired:
            raise Refusal("390112", "Your session has expired. Please login again.", "08001")
        if path == "/queries/v1/query-request":
            return self._query(login, query["requestId"], body)
        if path in self._pending:
            return self._pending[path].pop()
        if path == "/queries/v1/abort-request":
            login.session.cancel()
        elif query.get("delete") == "true":
            self._log_out(login)
        return success()

    def _log_in(self, query: dict[str, str], data: Json) -> Json:
        self.before_login(data)
        authenticator, secret = data.get("AUTHENTICATOR", "").upper(), data.get("PASSWORD") or data.get("TOKEN")
        if authenticator == "SNOWFLAKE_JWT":
            self._check_jwt(data["TOKEN"], f"{data['ACCOUNT_NAME'].upper()}.{self.user}")
        elif authenticator == "OAUTH":
            if secret != self.oauth_token:
                raise Refusal("390303", "Invalid OAuth access token.", "08001")
        elif data["LOGIN_NAME"].upper() != self.user or secret not in (
            self.access_token,
            None if "TOKEN" in data else self.password,
        ):
            raise Refusal("390100", "Incorrect username or password was specified.", "08001")
        elif self.second_factor and secret == self.password:
            raise self.second_factor
        database, schema, warehouse, role = (
            (*parts(query.get(key, "")), "")[0] for key in ("databaseName", "schemaName", "warehouse", "roleName")
        )
        # The one user has every role, and by default the administrator's.
        if role and role not in self.account.roles:
            raise Refusal(
                "390189", f"Role '{role}' specified in the connect string does not exist or not authorized.", "08001"
            )
        acting, warehouse = Role(self.account, role or ADMINISTRATOR), warehouse or "LOAD"
        known = database if database in self.account.databases and acting.sees("DATABASE", (database,)) else None
        # The sandbox has any warehouse but one called NONE.
        has_warehouse = warehouse != "NONE" and acting.has("USAGE", "WAREHOUSE", (warehouse,))
        with self.account.lock:
            chosen = self.default_parameters | (data.get("SESSION_PARAMETERS") or {})
            session = Session(self.account, known, schema or "PUBLIC", chosen)
        session.role, session.warehouse = acting, warehouse
        client = "GO" if data["CLIENT_APP_ID"] == "Go" else "PYTHON_CONNECTOR"
        from_piste = data["CLIENT_ENVIRONMENT"].get("APPLICATION") == "piste"
        login = Login(session, from_piste, f"{client}_QUERY_RESULT_FORMAT")
        self.logins.append(login)
        info = {
            "databaseName": known,
            "schemaName": session.schema,
            "warehouseName": warehouse if has_warehouse else None,
        }
        validity = {"validityInSeconds": 3600, "masterValidityInSeconds": self.master_seconds}
        parameters = [
            {"name": "AUTOCOMMIT", "value": session.parameters["AUTOCOMMIT"]},
            {"name": "CLIENT_TELEMETRY_ENABLED", "value": False},
        ]
        return success(
            {
                "token": login.token,
                "masterToken": login.master,
                "sessionId": 1,
                "sessionInfo": info,
                "parameters": parameters,
            }
            | validity
        )

    def _check_jwt(self, token: str, subject: str) -> None:
        invalid = Refusal("390144", "JWT token is invalid.", "08001")
        if self.public_key is None:
            raise invalid
        der = self.public_key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
        issuer = f"{subject}.SHA256:{base64.b64encode(hashlib.sha256(der).digest()).decode()}"
        try:
            claims = jwt.decode(token, self.public_key, ["RS256"], issuer=issuer, subject=subject, leeway=2)
        except jwt.InvalidTokenError:
            raise invalid from None
        if claims["exp"] - claims["iat"] > 3600:
            raise invalid

    def _query(self, login: Login, request_id: str, body: Json) -> Json:
        sql, hooked = _bound(body["sqlText"], body.get("bindings")), login.from_piste
        if hooked and request_id not in login.replies:
            self.before(sql)
        with self._lock:
            first = request_id not in login.replies
            reply = login.replies.setdefault(request_id, Future())
            for stale in list(login.replies)[:-256]:
                del login.replies[stale]
        if first:
            # A session's statements overlap only in the hooks. They share its transaction, in any order.
            with login.session.busy:
                try:
                    reply.set_result(success(self._execute(login, self.rewrite(sql))))
                except Refusal as refusal:
                    reply.set_result(failure(refusal))
                except Exception as error:
                    reply.set_result(failure(Refusal("001003", f"The Snowflake stand-in failed: {error!r}")))
                if hooked:
                    self.statements.append(Statement(sql, login.session.used_warehouse))
            if hooked:
                self.after(sql)
        if not self.polls:
            return reply.result()
        path = f"/queries/{secrets.token_hex()}/result"
        running = success({"getResultUrl": path}, "333333")
        self._pending[path] = [reply.result(), *[running | {"code": "333334"}] * (self.polls - 1)]
        return running

    def _execute(self, login: Login, sql: str) -> Json:
        session = login.session
        if put := re.fullmatch(rf"PUT ({LITERAL}) {PLACE} AUTO_COMPRESS ?= ?FALSE.*", sql):
            session.used_warehouse = False
            path = put[1][1:-1].removeprefix("file://")
            # Snowflake's drivers learn from the reply which file to send, and how.
            options = {"autoCompress": False, "overwrite": True, "parallel": 1, "sourceCompression": "auto_detect"}
            instructions = self.storage.instructions(*find_stage(session, put[2], "WRITE"), path.rpartition("/")[2])
            return instructions | options | {"src_locations": [path]}
        result = session.run(sql)
        if (most_rows := int(session.parameters.get("ROWS_PER_RESULTSET", 0))) and result.statement == "select":
            result.rows = result.rows[:most_rows]
        wants_json = str(session.parameters.get(login.format_parameter)).upper() == "JSON"
        if wants_json:
            result.shorten_floats()
        return self._data(result, arrow=self.arrow and not wants_json and result.fits_arrow()) | {
            "queryId": secrets.token_hex(),
            "finalDatabaseName": session.database,
            "parameters": [],
        }

    def _data(self, result: Result, *, arrow: bool) -> Json:
        size = self.chunk_rows
        # Only a query's first rows may be left to a chunk: drivers look for row counts in the reply itself.
        inline = 0 if result.statement == "select" and size == 1 else size
        data, chunks = result.data(arrow, result.rows[:inline]), []
        for start in range(inline, len(result.rows), size):
            path, rows = f"/chunks/{secrets.token_hex()}", result.rows[start : start + size]
            self._chunks[path] = result.chunk(arrow, rows)
            chunks.append({"url": self.url + path, "rowCount": len(rows), "uncompressedSize": 0, "compressedSize": 0})
        return data | (
            {"chunks": chunks, "qrmk": "key"} | ({"chunkHeaders": {CHUNK_KEY: "key"}} if self.chunk_headers else {})
            if chunks
            else {}
        )

    def chunk(self, path: str, key: str | None, token: str) -> bytes:
        if key != "key" or token or path not in self._chunks:
            raise HttpStatus(403)
        return self._chunks.pop(path)


def _bound(sql: str, bindings: Json | None) -> str:
    values = iter((bindings or {}).values())

    def bind(found: re.Match[str]) -> str:
        if found[0] != "?":
            return found[0]
        binding = next(values)
        if binding["value"] is None or binding["type"] in ("FIXED", "REAL", "BOOLEAN"):
            return str(binding["value"] or "NULL")
        return "'" + str(binding["value"]).replace("\\", "\\\\").replace("'", "''") + "'"

    return re.sub(rf"{LITERAL}|\?", bind, sql) if bindings else sql
