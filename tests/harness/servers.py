"""Starts stand-ins with empty databases."""

from typing import Any

from standins.certificates import Authority
from standins.mssql.standin import SqlServer
from standins.snowflake.standin import Snowflake

USER, PASSWORD = "piste", "Sandbox-2-Pw"


def start_mssql(authority: Authority | None, platform: str = "own") -> SqlServer:
    server = SqlServer(USER, PASSWORD, authority.context() if authority else None, platform)
    server.server.create_database("testDB")
    return server


def mssql_parameters(server: SqlServer, authority: Authority) -> dict[str, Any]:
    tls = {"tlsca": authority.file} if server.tls else {"tls": "off"}
    return {"server": "127.0.0.1", "port": server.port, "dbname": "testDB", "user": USER, "password": PASSWORD, **tls}


def start_snowflake(authority: Authority) -> Snowflake:
    server = Snowflake(USER, PASSWORD, authority.context())
    server.edge.account.create_database("DWH")
    # None of them has a privilege yet.
    server.edge.account.roles |= {"LOADER", "ANALYST", "READER"}
    return server


def snowflake_parameters(server: Snowflake) -> dict[str, Any]:
    return {
        "account": "sandbox",
        "url": server.url,
        "warehouse": "LOAD",
        "dbname": "DWH",
        "user": USER,
        "password": PASSWORD,
    }
