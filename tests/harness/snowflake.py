import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import snowflake.connector

from .database import Database, Row
from .home import Home

# Or the connector asks cloud metadata services where it runs.
os.environ["SNOWFLAKE_DISABLE_PLATFORM_DETECTION"] = "true"

LIMITED_ROLE = "LOADER"
FORMATS = {
    "TIME": "HH24:MI:SS.FF9",
    "TIMESTAMP_NTZ": "YYYY-MM-DD HH24:MI:SS.FF9",
    "TIMESTAMP_TZ": "YYYY-MM-DD HH24:MI:SS.FF9TZH:TZM",
}


def exact(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def quote(table: str) -> str:
    return ".".join(
        exact(part.upper() if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_$]*", part) else part) for part in table.split(".", 1)
    )


class Snowflake(Database):
    LONG_TEXT = "varchar"

    def __init__(self, **parameters: Any) -> None:
        self.parameters = {"dbtype": "snowflake", **parameters}
        options = {name: parameters.get(name) for name in ("account", "user", "password", "warehouse", "role")}
        if url := urlsplit(parameters.get("url", "")) if "url" in parameters else None:
            options |= {"protocol": url.scheme, "host": url.hostname, "port": url.port or 443}
        if "privatekeyfile" in parameters:
            options["private_key_file"] = Path(parameters["privatekeyfile"])
        self.connection = snowflake.connector.connect(
            **options,
            database=parameters.get("dbname"),
            session_parameters={"CLIENT_TELEMETRY_ENABLED": False, "CLIENT_OUT_OF_BAND_TELEMETRY_ENABLED": False},
            platform_detection_timeout_seconds=0,
        )

    def close(self) -> None:
        self.connection.close()

    def run(self, sql: str) -> list[Row]:
        return [tuple(row) for row in self.connection.cursor().execute(sql) or []]

    def is_standin(self) -> bool:
        return urlsplit(self.parameters.get("url", "")).hostname == "127.0.0.1"

    def run_printed_script(self, home: Home) -> dict[str, str]:
        """Runs what `prepare script=1` prints for the limited role. Returns its optional grants, by what they are for."""
        script = home.json("prepare database=target script=1", **self.parameters | {"role": LIMITED_ROLE})["script"]
        for statement in (line for line in script if not line.startswith("--")):
            self.run(statement)
        return dict(line.removeprefix("-- For ").split(": ", 1) for line in script if line.startswith("--"))

    def add_limited_role(self, home: Home) -> dict[str, Any]:
        """Gives that role the printed grants of an apply, and returns the parameters with it.

        Future grants stand for a DBA who repeats them for each schema and table that a test makes later.
        """
        grants = self.run_printed_script(home)
        if on_warehouse := grants.get("the user's default warehouse"):
            self.run(on_warehouse.replace("<warehouse>", self.value("SELECT CURRENT_WAREHOUSE()")))
        on_schema, on_table = grants["each target schema"], grants["each table that exists already, to follow DDL too"]
        for schema in (exact(row[1]) for row in self.run("SHOW SCHEMAS") if row[1] != "PISTE"):
            self.run(on_schema.replace("<schema>", schema))
            self.run(on_table.replace("TABLE <table>", f"ALL TABLES IN SCHEMA {schema}"))
        database = self.parameters["dbname"]
        self.run(on_schema.replace("SCHEMA <schema>", f"FUTURE SCHEMAS IN DATABASE {database}"))
        self.run(on_table.replace("TABLE <table>", f"FUTURE TABLES IN DATABASE {database}"))
        # For `compare`, where a test's merge controller has the administrator's role and not the apply's.
        self.run(f"GRANT SELECT ON FUTURE VIEWS IN DATABASE {database} TO ROLE {LIMITED_ROLE}")
        return self.parameters | {"role": LIMITED_ROLE}

    def tables(self) -> list[str]:
        rows = self.run(
            "SELECT TABLE_SCHEMA, TABLE_NAME FROM INFORMATION_SCHEMA.TABLES WHERE TABLE_TYPE = 'BASE TABLE'"
        )
        return sorted(f"{schema}.{name}".lower() for schema, name in rows if schema != "PISTE")

    def columns(self, table: str) -> dict[str, str]:
        return {row[0]: row[1] for row in self.run(f"DESCRIBE TABLE {quote(table)}")}

    def select(self, table: str, columns: dict[str, str]) -> list[Row]:
        def item(name: str, kind: str) -> str:
            form = FORMATS.get(kind.partition("(")[0])
            return f"TO_CHAR({exact(name)}, '{form}')" if form else exact(name)

        return self.run(f"SELECT {', '.join(item(*column) for column in columns.items())} FROM {quote(table)}")

    def create_schemas(self, *names: str) -> None:
        for name in names:
            self.run(f"CREATE SCHEMA IF NOT EXISTS {quote(name)}")
