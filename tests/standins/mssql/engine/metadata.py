"""Functions that tell of the server and its objects."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .. import types
from ..convert import load
from ..errors import SqlError, not_modelled
from ..syntax.tokens import Tokens
from ..types import INT, LSN, NAME, SqlType, sql_type
from .cdc import DATETIME, Cdc, lsn_bytes
from .scope import Value

if TYPE_CHECKING:
    from .expressions import ExpressionCompiler
    from .session import Session


def call(compiler: ExpressionCompiler, name: str, arguments: list[Value]) -> Value | None:
    session = compiler.session
    database = session.database
    if name in ("serverproperty", "databasepropertyex"):
        return compiler.cast(_property(compiler, arguments[-1].constant.lower()), sql_type("sql_variant"))
    if name == "collationproperty" and arguments[1].constant == "CodePage":
        collation = compiler.cast(arguments[0], compiler.text_type(NAME))
        return compiler.cast(compiler.compute(INT, _code_page, collation), sql_type("sql_variant"))
    if name == "has_perms_by_name" and arguments[2].constant == "VIEW SERVER STATE":
        return Value(INT, None, int(session.is_admin))
    databases = session.server.databases
    functions: dict[str, tuple[SqlType, Callable[..., Any]]] = {
        "db_id": (sql_type("smallint"), lambda name=database.name: getattr(databases.get(name.lower()), "id", None)),
        "db_name": (NAME, lambda: database.name),
        "current_timezone_id": (NAME, lambda: session.server.ZONE_NAME),
        "app_name": (NAME, lambda: session.application),
        "is_srvrolemember": (INT, lambda role: int(session.is_admin)),
        "is_member": (INT, lambda role: int(session.has_role(role))),
        "suser_sname": (NAME, lambda: session.login),
        "suser_id": (INT, lambda name: 1 if name.lower() in session.server.passwords else None),
        "user_id": (
            INT,
            lambda name: 5 + list(database.users).index(name.lower()) if name.lower() in database.users else None,
        ),
        "schema_id": (INT, lambda name="dbo": database.schemas.get(name.lower(), (None,))[0]),
        "schema_name": (NAME, lambda id=1: dict(database.schemas.values()).get(id)),
        "object_id": (INT, lambda name, kind="U": _object_id(session, name)),
        "object_name": (NAME, lambda id, _=None: getattr(database.tables.get(id), "name", None)),
        "has_perms_by_name": (INT, lambda name, kind, right: _has_right(session, name, kind, right)),
        "col_name": (
            NAME,
            lambda id, column: next((c.name for c in database.tables[id].columns if c.id == column), None),
        ),
        "object_schema_name": (NAME, lambda id, _=None: getattr(database.tables.get(id), "schema", None)),
        "type_name": (NAME, lambda id: type_names(session).get(id)),
        "scope_identity": (sql_type("numeric", 38), lambda: session.last_identity),
        "sys.fn_cdc_get_max_lsn": (LSN, lambda: _cdc(session).max_lsn),
        "sys.fn_cdc_get_min_lsn": (LSN, lambda instance: _min_lsn(session, instance)),
        "sys.fn_cdc_map_lsn_to_time": (DATETIME, lambda lsn: load(_cdc(session).commit_times.get(lsn), DATETIME)),
        "sys.fn_cdc_increment_lsn": (LSN, lambda lsn: lsn_bytes(int.from_bytes(lsn, "big") + 1)),
    }
    if name not in functions:
        return None
    return compiler.compute(compiler.text_type(functions[name][0]), functions[name][1], *arguments)


def _property(compiler: ExpressionCompiler, name: str) -> Value:
    server = compiler.session.server
    if name == "engineedition":
        return Value(INT, None, 5 if server.platform == "azure" else 4 if server.edition.startswith("Express") else 3)
    texts = {
        "edition": server.edition,
        "productversion": server.version,
        "collation": compiler.session.database.collation,
    }
    texts["serviceobjective"] = "GP_Gen5_2" if server.platform == "azure" else ""
    if name not in texts:
        raise not_modelled(f"the property {name}")
    return Value(compiler.text_type(NAME), None, texts[name] or None)


def _code_page(collation: str) -> int:
    codec = SqlType("varchar", collation=collation).codec
    return 65001 if codec == "utf-8" else int(codec.removeprefix("cp"))


def _min_lsn(session: Session, name: str) -> bytes | None:
    instance = _cdc(session).instances.get(name.lower())
    is_shut_out = instance and instance.gating_role and not session.has_role(instance.gating_role)
    return lsn_bytes(0) if is_shut_out else _cdc(session).min_lsn(name)


def _cdc(session: Session) -> Cdc:
    if session.database.cdc is None:
        raise SqlError(208, "Invalid object name 'cdc.lsn_time_mapping'.")
    return session.database.cdc


def _has_right(session: Session, name: str, kind: str, right: str) -> bool:
    parts = Tokens(name).dotted()
    if kind == "OBJECT":
        return bool(
            (table := session.find_table(parts)) and session.may(session.database, right, table.schema, table.id)
        )
    return session.may(session.database, right, parts[0] if kind == "SCHEMA" else "")


def _object_id(session: Session, name: str) -> int | None:
    parts = Tokens(name).dotted()
    if ".".join(parts).lower() == session.server.managed_procedure:
        return 1
    table = session.find_table(parts)
    return table.id if table else None


def user_type_id(kind: SqlType) -> int:
    return kind.alias_id or types.USER_TYPE_IDS.get(kind.name) or types.TYPES[kind.name][1]


def type_names(session: Session) -> dict[int, str]:
    names = {user_type_id(SqlType(name)): name for name in types.TYPES if name != "null"}
    return names | {256: "sysname"} | {user_type_id(kind): name for name, kind in session.database.aliases.items()}
