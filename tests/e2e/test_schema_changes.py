"""DDL on replicated tables, new tables, and reloads."""

import random

import pytest

from harness.matrix import cases, every_database, every_source, every_target, on, postgres
from harness.system import wait_for
from harness.workload import Migrations
from standins.snowflake.errors import HttpStatus, Refusal


@pytest.fixture
def followed(pipe):
    """dbo.t and dbo.other, loaded, with their DDL followed."""
    for table in ("dbo.t", "dbo.other"):
        pipe.create(table, "id int PRIMARY KEY, n int, v varchar(5)")
        pipe.source.run(f"INSERT INTO {table} VALUES (1, 1, 'a'), (2, 2, 'b')")
    pipe.prepare({"ddlinclude": "dbo.%"}, cleanuptrail=-1)
    pipe.sync()
    return pipe


def loads(pipe, table="dbo.t"):
    return sum(line["table"] == table for line in pipe.home.dump("load_begin"))


def assert_same_tables(pipe):
    assert pipe.target.tables() == pipe.source.tables()
    pipe.assert_equal(*pipe.source.tables())


def retype(pipe, column, kind):
    pipe.source.run(f"ALTER TABLE dbo.t ALTER COLUMN {column} {'TYPE ' * (pipe.source.kind == 'postgres')}{kind}")


@pytest.mark.slow
@on("mssql-mssql", "mssql-snowflake", "postgres-postgres")
def test_changes_that_need_no_reload(followed):
    run, mssql = followed.source.run, followed.source.kind == "mssql"
    for step in (
        lambda: run("ALTER TABLE dbo.t ADD c int NOT NULL DEFAULT 7"),
        lambda: (retype(followed, "v", "varchar(20)"), run("UPDATE dbo.t SET v = 'much longer'")),
        lambda: (retype(followed, "n", "decimal(14,2)"), run("UPDATE dbo.t SET n = n + 0.25, c = 8 WHERE id = 1")),
        lambda: run("ALTER TABLE dbo.t DROP COLUMN v"),
        lambda: run("EXEC sp_rename 'dbo.t', 'u'" if mssql else "ALTER TABLE dbo.t RENAME TO u"),
        lambda: run("UPDATE dbo.u SET c = 9; DROP TABLE dbo.other"),
    ):
        step()
        followed.sync()
        assert_same_tables(followed)
    # PostgreSQL rewrites the table for the decimal, and does not say whether that has changed its values.
    assert (loads(followed), loads(followed, "dbo.u"), followed.exceptions()) == (1 if mssql else 2, 0, [])


@every_source
def test_several_changes_while_the_capture_is_down(followed):
    for statement in (
        "UPDATE dbo.t SET n = 5 WHERE id = 1",
        "ALTER TABLE dbo.t ADD c int",
        "UPDATE dbo.t SET c = id",
        "ALTER TABLE dbo.t DROP COLUMN n",
        "ALTER TABLE dbo.t ADD n varchar(3)",
        "INSERT INTO dbo.t VALUES (3, 'c', 3, 'new')",
        "CREATE TABLE dbo.fresh (id int PRIMARY KEY); INSERT INTO dbo.fresh VALUES (1)",
    ):
        followed.source.run(statement)
    followed.sync()
    assert_same_tables(followed)


@pytest.mark.slow
@every_target
def test_postgresql_renames_truncates_and_rekeys(followed):
    for statements in (
        "ALTER TABLE dbo.t RENAME n TO x; ALTER TABLE dbo.t RENAME v TO n; ALTER TABLE dbo.t RENAME x TO v",
        "ALTER TABLE dbo.t RENAME TO x; ALTER TABLE dbo.other RENAME TO t; ALTER TABLE dbo.x RENAME TO other",
        "ALTER TABLE dbo.t ALTER n SET NOT NULL; TRUNCATE dbo.other",
        "ALTER TABLE dbo.t ALTER n DROP NOT NULL; INSERT INTO dbo.t VALUES (3, NULL, 'c')",
    ):
        followed.source.run(statements)
        followed.sync()
        assert_same_tables(followed)
    assert loads(followed) == loads(followed, "dbo.other") == 1
    followed.source.run("ALTER TABLE dbo.t DROP CONSTRAINT other_pkey, ADD PRIMARY KEY (v); UPDATE dbo.t SET id = 0")
    followed.sync()
    assert_same_tables(followed)


@every_target
def test_ddl_after_a_failed_rename_spares_the_table_that_has_the_name(followed):
    followed.target.run("CREATE TABLE dbo.t_old (note varchar(20))")
    followed.target.run("INSERT INTO dbo.t_old VALUES ('not replicated')")
    followed.source.run("ALTER TABLE dbo.t RENAME TO t_old")
    followed.source.run("DROP TABLE dbo.t_old")
    followed.sync()
    assert followed.target.tables() == ["dbo.other", "dbo.t_old"]
    assert followed.target.rows("dbo.t_old") == [("not replicated",)]


@postgres
def test_a_table_renamed_while_suspended_spares_a_new_one_that_has_its_interim_name(followed):
    source, home = followed.source, followed.home
    followed.target.run("ALTER TABLE dbo.t ADD CONSTRAINT small CHECK (n < 100)")
    source.run("INSERT INTO dbo.t VALUES (3, 300, 'c')")
    home.once("capture")
    home.once("apply", code=65)
    source.run("ALTER TABLE dbo.t RENAME TO u")
    source.run("ALTER TABLE dbo.u RENAME TO w")
    source.run("CREATE TABLE dbo.u (k int PRIMARY KEY, v int); INSERT INTO dbo.u VALUES (7, 7)")
    home.once("capture")
    home.once("apply", code=65)
    followed.assert_equal("dbo.u")
    followed.target.run("ALTER TABLE dbo.t DROP CONSTRAINT small")
    home.piste("reload process=capture id=1 table=dbo.w")
    followed.sync()
    assert_same_tables(followed)


@pytest.mark.slow
@on("mssql-postgres")
def test_sql_server_rolls_over_to_a_second_instance_and_waits_for_another_tools(followed):
    source = followed.source
    instances = "SELECT capture_instance FROM cdc.change_tables WHERE source_object_id = OBJECT_ID('dbo.t')"
    [first] = source.run(instances)
    theirs = "@source_schema = 'dbo', @source_name = 't', @capture_instance = 'theirs'"
    source.run(f"EXEC sys.sp_cdc_enable_table {theirs}, @role_name = NULL")
    source.run("ALTER TABLE dbo.t ADD c int")
    source.run("UPDATE dbo.t SET c = 1, n = 9")
    capture, _ = followed.home.start("capture"), followed.home.start("apply")
    capture.wait_for_log("theirs")
    assert sorted(source.run(instances)) == sorted([first, ("theirs",)])
    source.run(f"EXEC sys.sp_cdc_disable_table {theirs}")
    followed.wait_until_equal()
    wait_for(lambda: len(now := source.run(instances)) == 1 and now != [first], "the old instance to go")


@pytest.mark.slow
@on("mssql-mssql", "mssql-snowflake")
def test_release_lifts_cdc_for_a_migration(followed):
    followed.start()
    followed.source.run("INSERT dbo.t VALUES (3, 3, 'c')")
    followed.home.piste("release begin id=1 table=dbo.t")
    followed.wait_until_equal()
    followed.source.run("TRUNCATE TABLE dbo.t; EXEC sp_rename 'dbo.t.v', 'w', 'COLUMN'")
    followed.source.run("INSERT dbo.t VALUES (4, 4, 'd'); DELETE dbo.other WHERE id = 1")
    followed.wait_until_equal("dbo.other")
    followed.home.piste("release end id=1 table=dbo.t")
    followed.wait_until_equal()
    assert loads(followed, "dbo.other") == 1


@on("mssql-postgres")
def test_a_switched_partition_reloads_the_table(followed):
    followed.source.run("CREATE SCHEMA archive")
    followed.source.run("CREATE TABLE archive.t (id int PRIMARY KEY, n int, v varchar(5))")
    followed.source.run("ALTER TABLE dbo.t SWITCH TO archive.t")
    followed.sync()
    assert (followed.target.rows("dbo.t"), loads(followed)) == ([], 2)


@on("postgres-mssql", "mssql-postgres")
def test_a_dropped_table_takes_the_foreign_keys_to_it_along(followed):
    followed.target.run("ALTER TABLE dbo.t ADD CONSTRAINT refers FOREIGN KEY (n) REFERENCES dbo.other (id)")
    followed.source.run("DROP TABLE dbo.other")
    followed.sync()
    assert_same_tables(followed)


@pytest.mark.slow
@every_source
def test_a_large_table_waits_to_be_reloaded(followed):
    followed.alter("capture", autoreloadrows=1)
    followed.source.run("ANALYZE" if followed.source.kind == "postgres" else "SELECT 1")
    default = "gen_random_uuid()" if followed.source.kind == "postgres" else "NEWID()"
    followed.source.run(f"ALTER TABLE dbo.t ADD c varchar(36) NOT NULL DEFAULT {default}")
    assert "piste reload process=capture id=1 table=dbo.t" in followed.home.once("capture", code=65)
    assert "needs a reload" in followed.home.status("capture")["problems"][0] and loads(followed) == 1
    followed.home.piste("reload process=capture id=1 table=dbo.t")
    followed.sync()
    assert_same_tables(followed)


@pytest.mark.slow
@every_source
def test_a_table_in_the_ddl_mask_alone_arrives_without_rows(followed):
    followed.alter("capture", dmlinclude="dbo.t,dbo.other", loadinclude="")
    followed.sync()
    followed.source.run("CREATE TABLE dbo.shape (id int PRIMARY KEY); INSERT INTO dbo.shape VALUES (1)")
    followed.sync()
    followed.source.run("ALTER TABLE dbo.shape ADD c int")
    followed.source.run("INSERT INTO dbo.shape VALUES (2, 2)")
    followed.sync()
    assert (list(followed.target.columns("dbo.shape")), followed.target.rows("dbo.shape")) == (["id", "c"], [])
    followed.source.run("DROP TABLE dbo.shape")
    followed.sync()
    assert_same_tables(followed)


@pytest.mark.slow
@every_source
def test_ddl_outside_the_masks_is_reported_as_drift(followed):
    followed.alter("capture", ddlexclude="dbo.t")
    followed.source.run("ALTER TABLE dbo.t DROP COLUMN n")
    followed.source.run("ALTER TABLE dbo.t ADD c int")
    followed.source.run("INSERT INTO dbo.t VALUES (3, 'c', 3)")
    followed.sync()
    assert followed.target.rows("dbo.t") == [(1, 1, "a"), (2, 2, "b"), (3, None, "c")]
    assert "dbo.t has drifted: column n was dropped, column c was added" in followed.home.piste("status")


@cases(
    "mode",
    ("mssql-mssql", "dictionary"),
    ("mssql-mssql", ""),
    ("postgres-postgres", "native"),
    ("postgres-postgres", ""),
)
def test_native_replays_the_users_statement(followed, mode):
    followed.alter("apply", ddlprocessing=mode)
    followed.source.run("ALTER TABLE dbo.t ADD c int NOT NULL DEFAULT 7")
    followed.sync()
    followed.assert_equal()
    defaults = "pg_attrdef" if followed.source.kind == "postgres" else "sys.default_constraints"
    assert followed.target.value(f"SELECT COUNT(*) FROM {defaults}") == (
        mode == "native" or (not mode and followed.target.kind == "mssql")
    )


@postgres
def test_a_statement_that_cannot_be_replayed_alone_falls_back(followed):
    followed.alter("apply", ddlprocessing="native")
    followed.source.run("CREATE TABLE public.unreplicated (id int PRIMARY KEY)")
    followed.source.run("ALTER TABLE dbo.t ADD c int REFERENCES public.unreplicated")
    assert "cannot be replayed alone" in followed.sync()
    followed.assert_equal()


@on("postgres-mssql")
def test_native_is_refused_between_unlike_databases(simple):
    assert "cannot replay" in simple.home.piste("alter process=apply id=1 ddlprocessing=native", code=78)


@postgres
def test_ddl_goes_through_the_rules(followed):
    followed.alter(
        "apply", "map=1,rule=(dbo.new.c%:dbo.x_new.d%)", "map=2,rule=(dbo.new:dbo.x_new)", ddlprocessing="map"
    )
    followed.source.run("CREATE TABLE dbo.new (id int PRIMARY KEY); INSERT INTO dbo.new VALUES (1)")
    followed.sync()
    followed.source.run("ALTER TABLE dbo.new ADD c1 int DEFAULT 4")
    followed.sync()
    assert followed.target.run("SELECT id, d1 FROM dbo.x_new") == [(1, 4)]


@postgres
@pytest.mark.parametrize(("choice", "rows"), [("", None), ("dbo.new:skip", [(1,), (9,)]), ("%.%:recreate", [(1,)])])
def test_ddlcreate(followed, choice, rows):
    followed.alter("apply", ddlcreate=choice)
    followed.target.run("CREATE TABLE dbo.new (id int PRIMARY KEY); INSERT INTO dbo.new VALUES (9)")
    followed.source.run("CREATE TABLE dbo.new (id int PRIMARY KEY); INSERT INTO dbo.new VALUES (1)")
    followed.home.once("capture")
    log = followed.home.once("apply", code=0 if rows else 65)
    assert followed.target.rows("dbo.new") == (rows or [(9,)]) and ("ddlcreate=dbo.new:skip" in log) == (not rows)


@postgres
@pytest.mark.parametrize(("choice", "left", "logged"), [("", [], 1), ("%.%:skip", [], 0), ("%.%:keep", ["dbo.t"], 0)])
def test_ddldrop(followed, choice, left, logged):
    followed.alter("apply", ddldrop=choice)
    followed.target.run("DROP TABLE dbo.other")
    followed.source.run("DROP TABLE dbo.t, dbo.other")
    followed.sync()
    assert (followed.target.tables(), len(followed.exceptions())) == (left, logged)


@pytest.mark.slow
@on("postgres-snowflake")
def test_a_kill_after_each_ddl_statement_ends_right(followed, edge):
    followed.source.run("""ALTER TABLE dbo.t ALTER n TYPE numeric(14,2), ADD c int DEFAULT 7, DROP v;
        UPDATE dbo.t SET n = n + 0.5; ALTER TABLE dbo.t RENAME c TO v; ALTER TABLE dbo.t RENAME TO u""")
    followed.home.once("capture")
    seen, kills = set(), 0

    def kill_once_after(sql):
        if sql.startswith(("ALTER TABLE", 'UPDATE "DWH"."DBO"')) and sql not in seen:
            seen.add(sql)
            apply.process.kill()

    edge.after = kill_once_after
    while (apply := followed.home.start("apply", 1, "--once")).process.wait() < 0:
        kills += 1
    assert kills >= 8 and loads(followed) == 1
    assert_same_tables(followed)


@pytest.mark.slow
@on("postgres-snowflake")
@pytest.mark.parametrize("failure", [HttpStatus(503), Refusal("000603", "Internal error", "XX000")], ids=["503", "SQL"])
def test_a_passing_catalogue_error_leads_to_no_ddl(followed, edge, failure):
    failures = [failure] * 2

    def fail_describe(sql):
        if sql.startswith("DESCRIBE") and failures:
            raise failures.pop()

    edge.before = fail_describe
    edge.statements.clear()
    followed.source.run("ALTER TABLE dbo.t ADD c int")
    followed.sync()
    assert not failures and not [sql for sql, _ in edge.statements if sql.startswith(("CREATE", "DROP"))]
    followed.assert_equal()


@every_source
def test_widening_the_masks_loads_only_the_new_tables(simple):
    simple.source.create_schemas("report")
    simple.target.create_schemas("report")
    simple.source.run("CREATE TABLE report.r (id int PRIMARY KEY); INSERT INTO report.r VALUES (1)")
    simple.alter("capture", dmlinclude="dbo.%,report.%")
    simple.sync()
    assert (loads(simple), simple.target.rows("report.r")) == (1, [(1,)])


@pytest.mark.slow
@on("postgres-snowflake")
def test_readers_see_the_old_rows_during_a_reload_and_grants_survive(followed, edge):
    followed.target.run("GRANT SELECT ON TABLE dbo.t TO ROLE analyst")
    followed.target.run("INSERT INTO dbo.t VALUES (9, 9, 'stray')")
    seen = set()
    edge.after = lambda sql: seen.add(followed.target.value("SELECT COUNT(*) FROM dbo.t"))
    followed.home.piste("reload process=capture id=1 table=dbo.t")
    followed.sync()
    assert seen == {3, 2} and followed.target.run("SHOW GRANTS ON TABLE dbo.t") == [("SELECT", "ANALYST")]


@pytest.mark.slow
@every_database
def test_random_ddl_changes_reloads_and_kills(pipe):
    rng = random.Random(f"{pipe.source.kind} {pipe.target.kind}")
    migrations = Migrations(pipe.source, rng.randrange(1000))
    pipe.prepare({"ddlinclude": "dbo.%", "poolingdelay": 0.02}, bulkthreshold=rng.choice([1, 10]))
    pipe.sync()
    workers = {kind: pipe.home.start(kind) for kind in ("capture", "apply")}
    for _ in range(10):
        before = pipe.home.status("capture")["sequence"]
        for step in rng.choices([migrations.migrate, migrations.write], k=4):
            step()
        if rng.random() < 0.2:
            pipe.home.piste("reload process=capture id=1 table=dbo.%")
        migrations.write()
        wait_for(lambda before=before: pipe.home.status("capture")["sequence"] > before, "the capture to move")
        kind = rng.choice(list(workers))
        assert workers[kind].process.poll() is None
        workers[kind].kill()
        workers[kind] = pipe.home.start(kind)
    for worker in workers.values():
        worker.kill()
    pipe.sync()
    assert_same_tables(pipe)
