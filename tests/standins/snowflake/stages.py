"""The statements that list, remove and read a stage's files."""

from __future__ import annotations

import contextlib
import io
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.parquet as pq

from . import definitions
from .account import Stage, Table
from .errors import Refusal, missing
from .results import Result, status
from .syntax import LITERAL, NAME, PLACE, parts

if TYPE_CHECKING:
    from .session import Session


def find_stage(session: Session, place: str, privilege: str = "READ") -> tuple[Stage, str]:
    found = re.fullmatch(rf"@({NAME})/?(.*)", session.parse(place).name if place[0] == "'" else place)
    name = session.qualified(parts(found[1])) if found else (place,)
    if not found or name not in session.account.stages:
        raise missing("Stage", name)
    session.role.require(privilege, "STAGE", name)
    return session.account.stages[name], found[2]


def set_file_format(session: Session, name: str, options: str) -> Result:
    session._end("COMMIT")
    find_stage(session, f"@{name}")[0].format_type = definitions.format_type(options)
    return status()


def list_or_remove(session: Session, verb: str, place: str, pattern: str | None) -> Result:
    stage, prefix = find_stage(session, place, "WRITE" if verb.upper() == "REMOVE" else "READ")
    take = stage.files.pop if verb.upper() == "REMOVE" else stage.files.__getitem__
    wanted = re.compile(session.parse(pattern).name if pattern else ".*")
    names = [name for name in list(stage.files) if name.startswith(prefix) and wanted.fullmatch(name)]
    return Result.of("name,size", [[name, len(take(name))] for name in names])


def _parquet_files(stage: Stage, prefix: str) -> dict[str, pa.Table]:
    return {
        name: pq.read_table(io.BytesIO(data)) for name, data in list(stage.files.items()) if name.startswith(prefix)
    }


def _run_on_rows(session: Session, before: str, rows: pa.Table, after: str = "") -> Result:
    """Runs a statement whose `$1:C0` and so on are the columns of these rows."""
    session.duck.register("staged", rows)
    scan = session.qualified(("STAGED$",))
    session.temporary[scan] = Table(("temp", "main", "staged"), [])
    try:
        return session._run(f"{re.sub(r'[$]1:', '', before)} FROM STAGED${after}")
    finally:
        del session.temporary[scan]


def read_files(session: Session, before: str, place: str, after: str) -> Result:
    """A folder without files reads as no rows."""
    stage, prefix = find_stage(session, place)
    if stage.format_type != "PARQUET":
        raise Refusal("001044", "SQL compilation error: Invalid argument types for function 'GET'", "42P13")
    files = _parquet_files(stage, prefix).values()
    nothing = pa.table({name: pa.array([], pa.string()) for name in ["C0", *re.findall(r"[$]1:(\w+)", before)]})
    return _run_on_rows(session, before, pa.concat_tables(files) if files else nothing, after)


def copy(session: Session, target: str, columns: str, select: str, place: str, options: str) -> Result:
    stage, prefix = find_stage(session, place)
    given = set(re.findall(r"\w+=[^\s)]*", re.sub(r"\s*=\s*", "=", options.upper()).replace("FILE_FORMAT=(", "")))
    if not {"TYPE=PARQUET", "USE_VECTORIZED_SCANNER=TRUE", "FORCE=TRUE"} <= given:
        raise Refusal("001003", "The Snowflake stand-in copies only Parquet, with the vectorized scanner and FORCE.")
    if not (files := _parquet_files(stage, prefix)):
        return status("Copy executed with 0 files processed.")
    _run_on_rows(session, f"INSERT INTO {target} {columns} {select}", pa.concat_tables(files.values()))
    # A purge that the role may not do fails without a word.
    with contextlib.suppress(Refusal):
        for name in files if "PURGE=TRUE" in given else []:
            find_stage(session, place, "WRITE")[0].files.pop(name, None)
    return Result.of(
        "file,status,rows_parsed,rows_loaded",
        [[name, "LOADED", len(rows), len(rows)] for name, rows in files.items()],
    )


STATEMENTS: dict[str, Callable[..., Result]] = {
    rf"ALTER STAGE ({NAME}) SET (FILE_FORMAT.*)": set_file_format,
    rf"(REMOVE|LIST) {PLACE}(?: PATTERN ?= ?({LITERAL}))?": list_or_remove,
    rf"COPY INTO ({NAME}) (\(.*?\)) FROM \((SELECT .*) FROM {PLACE}\) (.*)": copy,
    rf"(MERGE INTO {NAME} AS T USING \(SELECT [^@]*?|SELECT [^@]*?) FROM {PLACE}(.*)": read_files,
}
