"""The Snowflake stand-in's roles: each statement is refused without its privilege, and runs with it."""

import contextlib

import pytest
from snowflake.connector.errors import DatabaseError

from harness.snowflake import Snowflake

MISSING, NO_OBJECT, INSUFFICIENT = 2003, 2043, 3001
TASK = "CREATE TASK dbo.{} WAREHOUSE = LOAD SCHEDULE = '1 HOUR' AS INSERT INTO dbo.t VALUES (7)"
MERGE = "MERGE INTO dbo.t AS t USING (SELECT 1 AS id) AS s ON t.id = s.id WHEN MATCHED THEN DELETE"
# A statement, its error, and the grant that it lacks. They run in this order, and the grants add up.
LADDER = [
    ("DESCRIBE SCHEMA dbo", MISSING, "USAGE ON SCHEMA dbo"),
    ("INSERT INTO dbo.t VALUES (1)", MISSING, "INSERT ON TABLE dbo.t"),
    ("DESCRIBE TABLE dbo.t", INSUFFICIENT, "REFERENCES ON TABLE dbo.t"),
    ("UPDATE dbo.t SET id = 1", INSUFFICIENT, "UPDATE ON TABLE dbo.t"),
    ("SELECT * FROM dbo.v", MISSING, "SELECT ON VIEW dbo.v"),
    ("GRANT SELECT ON VIEW dbo.v TO ROLE analyst", INSUFFICIENT, "OWNERSHIP ON VIEW dbo.v"),
    ("SELECT * FROM dbo.v", INSUFFICIENT, "SELECT ON TABLE dbo.t"),
    (MERGE, INSUFFICIENT, "DELETE ON TABLE dbo.t"),
    ("TRUNCATE TABLE dbo.t", INSUFFICIENT, "TRUNCATE ON TABLE dbo.t"),
    ("CREATE TABLE dbo.own CLONE dbo.t", INSUFFICIENT, "CREATE TABLE ON SCHEMA dbo"),
    ("CREATE TABLE IF NOT EXISTS dbo.hidden (id INT)", 3041, "SELECT ON TABLE dbo.hidden"),
    ("CREATE OR REPLACE TABLE dbo.hidden (id INT)", INSUFFICIENT, "OWNERSHIP ON TABLE dbo.hidden"),
    ("CREATE VIEW dbo.w AS SELECT * FROM dbo.own", INSUFFICIENT, "CREATE VIEW ON SCHEMA dbo"),
    ("CREATE STREAM dbo.s ON TABLE dbo.own APPEND_ONLY = TRUE", INSUFFICIENT, "CREATE STREAM ON SCHEMA dbo"),
    ("CREATE STREAM dbo.first ON TABLE dbo.t APPEND_ONLY = TRUE", INSUFFICIENT, "OWNERSHIP ON TABLE dbo.t"),
    ("SELECT * FROM dbo.others", MISSING, "SELECT ON STREAM dbo.others"),
    ("DROP STREAM dbo.others", INSUFFICIENT, "OWNERSHIP ON STREAM dbo.others"),
    ("ALTER TABLE dbo.u ADD COLUMN v INT", INSUFFICIENT, "OWNERSHIP ON TABLE dbo.u"),
    ("LIST @dbo.files", MISSING, "READ ON STAGE dbo.files"),
    ("REMOVE @dbo.files", INSUFFICIENT, "WRITE ON STAGE dbo.files"),
    ("USE WAREHOUSE other", NO_OBJECT, "USAGE ON WAREHOUSE other"),
    ("CREATE SCHEMA new", INSUFFICIENT, "CREATE SCHEMA ON DATABASE dwh"),
    ("ALTER TASK dbo.others RESUME", MISSING, "OPERATE ON TASK dbo.others"),
    (TASK.format("own"), INSUFFICIENT, "CREATE TASK ON SCHEMA dbo"),
    ("ALTER TASK dbo.own RESUME", 91089, "EXECUTE TASK ON ACCOUNT"),
]


@pytest.fixture
def loader(edge, target):
    for sql in [
        *(f"CREATE TABLE dbo.{name} (id INT)" for name in ("t", "u", "hidden")),
        "CREATE VIEW dbo.v AS SELECT * FROM dbo.t",
        "CREATE STREAM dbo.others ON TABLE dbo.u APPEND_ONLY = TRUE",
        "CREATE STAGE dbo.files",
        TASK.format("others"),
        "GRANT USAGE ON DATABASE dwh TO ROLE loader",
        "GRANT USAGE ON WAREHOUSE load TO ROLE loader",
        "GRANT SELECT ON TABLE dbo.u TO ROLE loader",
    ]:
        target.run(sql)
    with contextlib.closing(Snowflake(**target.parameters | {"role": "loader"})) as loader:
        yield loader


def error_code(database, sql):
    with pytest.raises(DatabaseError) as refused:
        database.run(sql)
    return refused.value.errno


def test_each_statement_needs_its_privilege(target, loader):
    for sql, code, grant in LADDER:
        assert error_code(loader, sql) == code, sql
        target.run(f"GRANT {grant} TO ROLE loader{' COPY CURRENT GRANTS' * ('OWNERSHIP' in grant)}")
        loader.run(sql)


def test_a_role_lists_only_what_it_has_a_privilege_on(target, loader):
    assert error_code(loader, "SHOW TABLES IN SCHEMA dbo") == NO_OBJECT
    target.run("GRANT USAGE ON SCHEMA dbo TO ROLE loader")
    assert [row[1] for row in loader.run("SHOW TABLES IN SCHEMA dbo")] == ["U"]
    assert [row[0] for row in loader.run("SHOW COLUMNS IN SCHEMA dbo")] == ["U"]
    assert loader.tables() == ["dbo.u"] and loader.run("SHOW TASKS IN SCHEMA dbo") == []
    loader.run("DROP TABLE IF EXISTS dbo.t")
    assert "dbo.t" in target.tables()


def test_a_new_table_gets_copied_grants_or_else_future_ones(target, loader):
    target.run("GRANT INSERT ON FUTURE TABLES IN SCHEMA dbo TO ROLE analyst")
    target.run("CREATE OR REPLACE TABLE dbo.u (id INT) COPY GRANTS")
    assert target.run("SHOW GRANTS ON TABLE dbo.u") == [("SELECT", "LOADER")]
    target.run("CREATE OR REPLACE TABLE dbo.u (id INT)")
    assert target.run("SHOW GRANTS ON TABLE dbo.u") == [("INSERT", "ANALYST")]


def test_a_task_runs_with_the_privileges_of_its_owner(snowflake_standin, edge, target, loader):
    for grant in ("USAGE, CREATE TASK ON SCHEMA dbo", "EXECUTE TASK ON ACCOUNT", "INSERT ON TABLE dbo.t"):
        target.run(f"GRANT {grant} TO ROLE loader")
    loader.run(TASK.format("own"))
    loader.run("ALTER TASK dbo.own RESUME")
    snowflake_standin.scheduler.advance(hours=1)
    target.run("REVOKE INSERT ON TABLE dbo.t FROM ROLE loader")
    snowflake_standin.scheduler.advance(hours=1)
    succeeded, failed = (outcome for _, outcome in edge.account.tasks["DWH", "DBO", "OWN"].history)
    assert succeeded == "SUCCEEDED" and "not authorized" in failed and target.rows("dbo.t") == [(7,)]
