"""What SQL Server's CDC would refuse is refused beforehand, and what it takes is copied as it is."""

import pytest

from harness.matrix import on
from harness.mssql_cases import instances, load_count, loaded

pytestmark = on("mssql-mssql")

PLAIN = "CREATE TABLE dbo.t (id int PRIMARY KEY)"


@pytest.mark.parametrize(
    ("sql", "properties", "what"),
    [
        (
            "CREATE TABLE dbo.t (id int PRIMARY KEY, s int SPARSE, c xml COLUMN_SET FOR ALL_SPARSE_COLUMNS)",
            {},
            "column set",
        ),
        ("CREATE TABLE dbo.t (id int); CREATE CLUSTERED COLUMNSTORE INDEX c ON dbo.t", {}, "clustered columnstore"),
        (PLAIN, {"temporal_type": 1}, "history of a temporal table"),
        (PLAIN, {"is_memory_optimized": 1}, "memory-optimized"),
        (PLAIN, {"is_external": 1}, "external"),
        (PLAIN, {"is_node": 1}, "graph"),
        (PLAIN, {"ledger_type": 2}, "ledger"),
    ],
)
def test_a_table_that_cdc_refuses_is_refused_before_any_is_enabled(pipe, tds, sql, properties, what):
    source, words = pipe.source, "prepare process=capture id=1 name=test dmlinclude=dbo.%"
    source.run(f"CREATE TABLE dbo.a (id int PRIMARY KEY); {sql}")
    tds.server.database("testDB").find("dbo", "t").properties = properties
    pipe.home.piste("prepare database=source", **source.parameters)
    assert "Cannot be captured" in pipe.home.piste(words, "preview=1", **source.parameters)
    pipe.home.piste(words, **source.parameters)
    assert what in pipe.home.piste("validate", code=78) and what in pipe.home.once("capture", code=78)
    assert instances(source, "dbo.a") == []
    pipe.alter("capture", dmlexclude="dbo.t")
    pipe.home.once("capture")


@pytest.mark.parametrize(
    ("server", "option", "what"),
    [
        ({"edition": "Express Edition (64-bit)"}, "RECOVERY FULL", "Express Edition"),
        ({"edition": "Web Edition (64-bit)"}, "RECOVERY FULL", "Web Edition"),
        ({}, "DELAYED_DURABILITY = FORCED", "DELAYED_DURABILITY = DISABLED"),
        ({"version": "15.0.4430.1"}, "ACCELERATED_DATABASE_RECOVERY = ON", "accelerated database recovery"),
    ],
)
def test_a_database_that_cannot_have_cdc_says_why(pipe, tds, server, option, what):
    vars(tds.server).update(server)
    pipe.source.run(f"{PLAIN}; ALTER DATABASE CURRENT SET {option}")
    for words in ("prepare database=source", "prepare process=capture id=1 name=test dmlinclude=dbo.% preview=1"):
        refusal = pipe.home.piste(words, code=78, **pipe.source.parameters)
        assert what in refusal and "sysadmin" not in refusal


def test_the_script_prepares_its_own_database_from_any_other(pipe, tds):
    pipe.source.run("CREATE LOGIN reader WITH PASSWORD = 'Reader-2-Pw'")
    reader = pipe.source.parameters | {"user": "reader", "password": "Reader-2-Pw"}
    pipe.source.another(dbname="master").run(pipe.home.piste("prepare database=source script=1", **reader))
    assert pipe.source.run("SELECT name FROM sys.databases WHERE is_cdc_enabled = 1") == [("testDB",)]
    assert pipe.home.json("prepare database=source", **reader)["actions"] == []
    assert "db_ddladmin" in pipe.home.last_stderr and "WRITETEXT" in pipe.home.last_stderr


@pytest.mark.slow
def test_identities_of_every_type_need_one_instance_each(pipe):
    tables = {f"dbo.t{n}": kind for n, kind in enumerate(["tinyint", "smallint", "numeric(18,0)", "decimal(5,0)"])}
    loaded(
        pipe, "; ".join(f"CREATE TABLE {name} (id {kind} IDENTITY PRIMARY KEY, v int)" for name, kind in tables.items())
    )
    pipe.source.run("; ".join(f"INSERT {name} VALUES (1), (2); DELETE {name} WHERE v = 1" for name in tables))
    pipe.sync()
    pipe.assert_equal(*tables)
    assert all(len(instances(pipe.source, name)) == 1 and load_count(pipe, name) == 1 for name in tables)


@pytest.mark.slow
def test_a_copy_keeps_computed_columns_and_follows_their_ddl(pipe):
    def whole_rows(database):
        return database.run("SELECT * FROM dbo.lines ORDER BY id")

    source = pipe.source
    loaded(
        pipe,
        "CREATE TABLE dbo.lines (id int PRIMARY KEY, n int, twice AS n * 2 PERSISTED); INSERT dbo.lines VALUES (1, 4)",
    )
    assert whole_rows(pipe.target) == [(1, 4, 8)]
    source.run("ALTER TABLE dbo.lines ADD next AS n + 1")
    source.run("INSERT dbo.lines VALUES (2, 5)")
    pipe.sync()
    assert whole_rows(pipe.target) == [(1, 4, 8, 5), (2, 5, 10, 6)]
    source.run("ALTER TABLE dbo.lines DROP COLUMN twice")
    pipe.sync()
    assert whole_rows(pipe.target) == [(1, 4, 5), (2, 5, 6)]
    assert load_count(pipe, "dbo.lines") == 1
    pipe.home.piste("compare id=1")
