"""What several tests of a PostgreSQL source need: a pipeline with a neighbour table, and a weak login."""

from typing import Any

from .pipeline import Pipeline

RELOAD_ALL = "reload process=capture id=1 table=%.%"
SLOT = "FROM pg_replication_slots WHERE database = current_database()"


def loaded(pipe: Pipeline, sql: str, apply: dict[str, Any] | None = None, **capture: Any) -> Pipeline:
    """Runs `sql`, then loads schema dbo and follows its DDL. The table dbo.other is always there."""
    pipe.source.run(f"CREATE SCHEMA IF NOT EXISTS dbo; CREATE TABLE dbo.other (id int PRIMARY KEY); {sql}")
    pipe.prepare({"ddlinclude": "dbo.%"} | capture, **(apply or {}))
    pipe.sync()
    return pipe


def loads(pipe: Pipeline) -> int:
    """How many loads have begun since the first, which took one for each table."""
    return sum(begin["generation"] > 1 for begin in pipe.home.dump("load_begin"))


def publication(pipe: Pipeline) -> str:
    return str(pipe.source.value("SELECT pubname FROM pg_publication WHERE pubname LIKE 'piste%'"))


def version(pipe: Pipeline) -> int:
    return int(pipe.source.value("SHOW server_version_num")) // 10000


def weak_login(pipe: Pipeline, options: str = "") -> dict[str, Any]:
    """The parameters of a new role that is no superuser, and may create in the source and in its schema dbo."""
    database = pipe.source.parameters["dbname"]
    name = f"u_{database.lower()}_{len(options)}"
    pipe.source.run(f"""CREATE ROLE {name} LOGIN PASSWORD 'pw' {options};
        GRANT CREATE ON DATABASE "{database}" TO {name}; GRANT ALL ON SCHEMA dbo TO {name}""")
    return pipe.source.parameters | {"user": name, "password": "pw"}


def other_table_replicates(pipe: Pipeline) -> None:
    """Waits until a new row of dbo.other has arrived through the running pipeline."""
    pipe.source.run("INSERT INTO dbo.other SELECT count(*) FROM dbo.other")
    pipe.wait_until_equal("dbo.other")
