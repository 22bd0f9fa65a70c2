"""sqlfluff's Snowflake dialect parses what piste sends in real runs."""

import re

import pytest

from harness import sqlfluff
from harness.merging import DEFINITION, Merging
from harness.samples import TYPES
from standins.snowflake.session import Session

from_postgres = pytest.mark.parametrize("source", ["postgres"], indirect=True)
# PostgreSQL stores it apart from its row, and leaves it out of an update that does not change it.
LARGE = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 200) AS n)"


@pytest.fixture
def assert_all_parsed(edge, home, monkeypatch):
    """Parses all that piste has sent. The patterns prove that the run has reached each kind of statement."""
    built_by_scripts, run = [], Session._run

    def record(session, sql):
        if sql.startswith(("CREATE OR REPLACE VIEW", "ALTER STREAM")):
            built_by_scripts.append(sql)
        return run(session, sql)

    monkeypatch.setattr(Session, "_run", record)

    def check(*kinds, printed=()):
        sent = sqlfluff.with_scripts([*(statement.sql for statement in edge.statements), *built_by_scripts, *printed])
        assert [kind for kind in kinds if not any(re.match(kind, sql, re.DOTALL) for sql in sent)] == []
        errors = sqlfluff.errors_beyond_gaps(sqlfluff.one_of_each_shape(sent), home.folder)
        assert not errors, "\n\n".join(errors)

    return check


@pytest.mark.short
def test_the_parser_refuses_wrong_sql_and_each_gap_is_real(tmp_path):
    wrong = [
        "MERGE INTO t USING s ON t.a = s.a WHEN MATCHED UPDATE SET a = 1",
        "ALTER TABLE t ALTER COLUMN a SET TYPE OF VARCHAR(1) COLLATE ''",
        "EXECUTE IMMEDIATE 'BEGIN\\nSELECT ''a'' FROM;\\nEND;'",
    ]
    assert len(sqlfluff.errors_beyond_gaps(sqlfluff.with_scripts(wrong), tmp_path)) == len(wrong)
    examples = [gap.example for gap in sqlfluff.GAPS]
    errors = sqlfluff.parse(examples, tmp_path)
    assert [sql for sql, error in zip(examples, errors, strict=True) if not error] == [], "sqlfluff has learnt these"
    assert sqlfluff.errors_beyond_gaps(examples, tmp_path) == []


@pytest.mark.short
def test_set_up_and_removal(pipe, assert_all_parsed):
    home, parameters = pipe.home, pipe.target.parameters
    script = home.json("prepare database=target script=1 role=loader", **parameters)["script"]
    printed = [re.sub(r"<(\w+)>", r"my_\1", re.sub(r"^--.*?: ", "", line)) for line in script]
    home.piste("prepare database=target", **parameters)
    pipe.target.run("CREATE OR REPLACE STAGE piste.files")
    home.piste("prepare database=target", **parameters)
    home.piste("validate database=target", **parameters)
    home.piste("remove database=target", **parameters)
    kinds = ["CREATE SCHEMA", "CREATE STAGE", "ALTER STAGE", "DESCRIBE STAGE", "DROP STAGE", "GRANT OWNERSHIP"]
    assert_all_parsed(*kinds, printed=printed)


@from_postgres
@pytest.mark.parametrize("bulkthreshold", [0, pytest.param(1, marks=pytest.mark.short)], ids=["inline", "in files"])
def test_every_write(pipe, edge, assert_all_parsed, bulkthreshold):
    source, home = pipe.source, pipe.home
    pipe.create("dbo.t", "id int PRIMARY KEY, body LONG, n int")
    pipe.create("dbo.filtered", "id int PRIMARY KEY, n int")
    pipe.create("dbo.keyless", "at timestamptz, v jsonb", keyless=True)
    source.run(f"INSERT INTO dbo.t SELECT n, {LARGE}, 0 FROM generate_series(1, 3) AS n")
    source.run("INSERT INTO dbo.keyless VALUES ('2024-01-01', '{}'), ('2024-01-01', '{}')")
    pipe.prepare(bulkthreshold=bulkthreshold)
    formula = "map=1,rule=(dbo.filtered.NULL:dbo.filtered.twice,type=int,value=n * 2)"
    pipe.alter("apply", formula, 'filter=1,rule=(dbo.filtered;INSERT;"n = 0")')
    pipe.sync()
    pipe.target.run("DELETE FROM dbo.t WHERE id = 3")
    source.run(
        "UPDATE dbo.t SET n = 1 WHERE id = 1; UPDATE dbo.t SET id = 9 WHERE id = 2; DELETE FROM dbo.t WHERE id = 3"
    )
    source.run("INSERT INTO dbo.filtered VALUES (1, 1), (2, 0)")
    source.run("DELETE FROM dbo.keyless WHERE ctid = (SELECT min(ctid) FROM dbo.keyless)")
    pipe.sync()
    for option in "ATD":
        home.piste(f"reload id=1 table=dbo.t option={option}")
        pipe.sync()
    pipe.assert_equal("dbo.t", "dbo.keyless")
    home.piste("compare id=1 table=dbo.t")
    # As a killed apply leaves it.
    pipe.target.run("BEGIN TRANSACTION NAME PISTE_APPLY_1_TEST_DWH")
    home.piste("remove process=apply id=1")
    path = ["PUT ", ".* FROM '@"] if bulkthreshold else [".* FROM VALUES"]
    writes = ["MERGE INTO", "INSERT INTO", "UPDATE .* FROM", "DELETE FROM .* USING", "TRUNCATE TABLE", "REMOVE "]
    control = ["BEGIN TRANSACTION NAME", "COMMIT", "ROLLBACK", "SHOW TRANSACTIONS", r"SELECT SYSTEM\$ABORT"]
    assert_all_parsed(
        *path, *writes, *control, "SELECT .*PISTE_ROW", "(INSERT|COPY) INTO .*EXCEPTIONS", "SELECT .* JOIN"
    )


@pytest.mark.parametrize("bulkthreshold", [0, 1], ids=["inline", "in files"])
def test_every_type(pipe, assert_all_parsed, bulkthreshold):
    short = {kind: min(values, key=len) for kind, values in TYPES.items() if "REPLICATE" not in min(values, key=len)}
    columns = ", ".join(f"c{place} {kind}" for place, kind in enumerate(short))
    pipe.source.run(
        f"CREATE TABLE dbo.t (id int PRIMARY KEY, {columns}); INSERT dbo.t VALUES (1, {', '.join(short.values())})"
    )
    pipe.prepare(bulkthreshold=bulkthreshold)
    pipe.sync()
    pipe.home.piste("compare id=1")
    assert_all_parsed("CREATE TABLE .*TIMESTAMP_TZ", "(COPY|INSERT|MERGE) .*TO_BINARY", "SELECT .*HEX_ENCODE")


@from_postgres
def test_every_kind_of_ddl(pipe, assert_all_parsed):
    # More tables than piste describes one by one.
    tables = ["t", *(f"other{number}" for number in range(8))]
    for table in tables:
        pipe.create(f"dbo.{table}", "id int PRIMARY KEY, n int, v varchar(5)")
    pipe.source.run("INSERT INTO dbo.t VALUES (1, 1, 'a')")
    pipe.prepare({"ddlinclude": "dbo.%"})
    pipe.sync()
    for statements in (
        "; ".join(f"INSERT INTO dbo.{table} VALUES (2, 2, 'b')" for table in tables),
        "ALTER TABLE dbo.t ADD c int NOT NULL DEFAULT 7; ALTER TABLE dbo.t ALTER v TYPE varchar(20)",
        "ALTER TABLE dbo.t ALTER n TYPE decimal(14,2); ALTER TABLE dbo.t ALTER c DROP NOT NULL",
        "ALTER TABLE dbo.t RENAME v TO w; ALTER TABLE dbo.t DROP c; ALTER TABLE dbo.other0 RENAME TO u",
        "ALTER TABLE dbo.t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (w); DROP TABLE dbo.other1",
    ):
        pipe.source.run(statements)
        pipe.sync()
    pipe.home.piste("reload id=1 table=dbo.t option=R")
    pipe.sync()
    actions = ["ADD COLUMN", "DROP COLUMN", "RENAME COLUMN", "RENAME TO", "SET DATA TYPE", "SET NOT NULL"]
    actions += ["DROP NOT NULL", "DROP PRIMARY KEY", "ADD PRIMARY KEY"]
    others = ["SHOW COLUMNS", "DROP TABLE", "CREATE OR REPLACE TABLE .* COPY GRANTS", "ALTER SESSION"]
    assert_all_parsed(*(f"ALTER TABLE .* {action}" for action in actions), *others)


@from_postgres
@pytest.mark.parametrize("delete_type", ["hard", "soft"])
def test_the_merge_controller_on_an_applys_table(pipe, assert_all_parsed, delete_type):
    pipe.create("dbo.t", "id int PRIMARY KEY, body LONG, n int")
    pipe.source.run("INSERT INTO dbo.t VALUES (1, 'a', 1)")
    pipe.prepare({"ddlinclude": "dbo.%"}, applymode="staging")
    pipe.sync()
    merging = Merging(pipe.home, pipe.target)
    merging.set(delete_type=delete_type)
    merging.call("deploy")
    pipe.source.run("ALTER TABLE dbo.t RENAME n TO m; UPDATE dbo.t SET m = 2")
    pipe.sync()
    merging.look()
    objects = (f"CREATE OR (REPLACE|ALTER) {kind}" for kind in ("STREAM", "VIEW", "TASK"))
    assert_all_parsed(*objects, "DECLARE.*MERGE INTO", "ALTER STREAM", "ALTER TABLE .*PISTE_CHANGING_")


def test_the_merge_controllers_commands(home, target, snowflake_standin, assert_all_parsed):
    merging = Merging(home, target)
    merging.create(clean_up_staging=True, merge_schedule_step=5)
    merging.stage((1, "a", 1, "I"))
    for verb in ("merge", "suspend-merge", "resume-merge", "stats"):
        merging.call(verb)
    merging.set(merge_schedule_time=2)
    merging.call("alter-merge-schedule")
    merging.call("alter-table", "t", [DEFINITION[0], {"fieldname": "w", "type": "date"}])
    target.run("CREATE TABLE public.u (id NUMBER(10,0), v VARCHAR(5))")
    home.merge("copy-external-table DWH public u DWH dbo --key id")
    merging.call("truncate-table", "t")
    snowflake_standin.scheduler.advance(days=100)
    home.merge("housekeeping")
    merging.call("drop-table", "t")
    home.merge("create-db other")
    home.merge("delete-db other --yes")
    tasks = (f"ALTER TASK .* {action}" for action in ("RESUME", "SUSPEND", "SET SCHEDULE"))
    drops = (f"DROP {kind}" for kind in ("TABLE", "STREAM", "VIEW", "TASK", "DATABASE"))
    assert_all_parsed(*tasks, *drops, "CREATE TABLE .* CLONE", "DECLARE.*MERGE INTO", "DELETE FROM", "USE WAREHOUSE")


def test_the_self_test(home, target, assert_all_parsed):
    target.run_printed_script(home)
    for grant in ("CREATE SCHEMA ON DATABASE dwh", "EXECUTE TASK ON ACCOUNT"):
        target.run(f"GRANT {grant} TO ROLE loader")
    for on in ("DATABASE dwh", "WAREHOUSE load"):
        target.run(f"GRANT USAGE ON {on} TO ROLE reader")
    home.piste("selftest database=target role=loader secondrole=reader", **target.parameters)
    assert_all_parsed("CREATE .*SCHEMA", "DROP SCHEMA", "MERGE INTO", "EXECUTE TASK")
