"""One table's trouble in the target stays with that table, and each way out works."""

import time

import pytest

from harness.matrix import cases, on, postgres
from harness.postgres_cases import loaded, other_table_replicates
from harness.remedies import follow
from harness.system import wait_for

KEYED = "CREATE TABLE dbo.t (id int PRIMARY KEY, v int); INSERT INTO dbo.t VALUES (1, 10), (2, 20)"


def fails(pipe, code=65):
    """Runs each worker once, and returns the log of the apply, which has to fail."""
    pipe.home.once("capture")
    return pipe.home.once("apply", code=code)


@postgres
def test_a_refused_drop_suspends_its_table_once(pipe):
    loaded(pipe, KEYED)
    pipe.target.run("CREATE VIEW dbo.report AS SELECT * FROM dbo.t")
    pipe.source.run("DROP TABLE dbo.t; INSERT INTO dbo.other VALUES (1)")
    log = fails(pipe)
    assert log.count("dropping it") == 1 and pipe.exceptions("operation") == [("SUSPEND",)]
    pipe.assert_equal("dbo.other")
    assert "dropping it" not in fails(pipe)
    pipe.target.run("DROP VIEW dbo.report")
    follow(pipe.home, log, "resume")
    pipe.sync()
    assert pipe.target.tables() == ["dbo.other"]


@postgres
@pytest.mark.parametrize("statement", ["INSERT INTO dbo.t VALUES (3, 30)", "DROP TABLE dbo.t"])
def test_a_missing_privilege_suspends_its_table_until_the_next_start(pipe, statement):
    loaded(pipe, KEYED)
    name = f"w_{pipe.target.parameters['dbname'].lower()}"
    pipe.target.run(f"""CREATE ROLE {name} LOGIN PASSWORD 'pw'; GRANT ALL ON SCHEMA dbo, piste TO {name};
        GRANT ALL ON ALL TABLES IN SCHEMA piste TO {name}; ALTER TABLE dbo.other OWNER TO {name}""")
    pipe.alter("apply", user=name, password="pw", ontableerror="log")
    pipe.source.run(f"{statement}; INSERT INTO dbo.other VALUES (1)")
    assert "dbo.t is suspended" in fails(pipe, 78)
    pipe.assert_equal("dbo.other")
    pipe.target.run(f"ALTER TABLE dbo.t OWNER TO {name}")
    pipe.sync()
    assert pipe.target.tables() == pipe.source.tables()
    pipe.assert_equal(*pipe.source.tables())


@postgres
def test_an_unfit_table_does_not_keep_the_others_from_their_first_load(pipe):
    pipe.source.run(f"{KEYED}; CREATE TABLE dbo.other (id int PRIMARY KEY); INSERT INTO dbo.other VALUES (1)")
    pipe.target.run("CREATE TABLE dbo.t (id int PRIMARY KEY)")
    pipe.prepare()
    assert "lacks column v" in fails(pipe, 78)
    pipe.assert_equal("dbo.other")
    pipe.target.run("ALTER TABLE dbo.t ADD v int")
    pipe.sync()
    pipe.assert_equal()


@pytest.mark.slow
@on("postgres-snowflake")
def test_a_keyless_table_does_not_stop_a_staging_apply(pipe):
    loaded(pipe, KEYED, {"applymode": "staging"})
    pipe.create("dbo.pairs", "a int, b int", keyless=True)
    pipe.source.run("INSERT INTO dbo.pairs VALUES (1, 2); INSERT INTO dbo.other VALUES (1)")
    assert "dbo.pairs has no key to merge by" in fails(pipe, 78)
    assert pipe.target.rows("dbo.other", "id") == [(1,)]
    pipe.alter("apply", "map=1,rule=(dbo.pairs.%:dbo.pairs.%,key=1)")
    pipe.sync()
    assert pipe.target.rows("dbo.pairs", "a", "b") == [(1, 2)]


@pytest.mark.slow
@on("postgres-snowflake")
def test_two_tables_of_one_name_do_not_stop_the_others(pipe):
    loaded(pipe, KEYED)
    pipe.source.run("""CREATE TABLE dbo."T" (id int PRIMARY KEY); INSERT INTO dbo."T" VALUES (7);
        INSERT INTO dbo.t VALUES (3, 30)""")
    assert "would have the same name" in fails(pipe, 78)
    pipe.assert_equal()


@pytest.mark.slow
@cases(
    "lock", ("postgres-postgres", "BEGIN; LOCK dbo.t"), ("postgres-mssql", "BEGIN TRAN; ALTER TABLE dbo.t ADD x int")
)
def test_a_locked_table_waits_alone_and_goes_on_by_itself(pipe, lock):
    loaded(pipe, KEYED, {"locktimeout": 1, "ontableerror": "ignore"})
    pipe.start()
    (blocker := pipe.target.another()).run(lock)
    pipe.source.run("INSERT INTO dbo.t VALUES (3, 30)")
    other_table_replicates(pipe)
    assert "once the lock is gone" in pipe.home.status("apply")["suspended"][0]["reason"]
    blocker.run("ROLLBACK")
    pipe.wait_until_equal()
    wait_for(lambda: pipe.home.status("apply")["healthy"], "a healthy apply")


@postgres
def test_a_reload_waits_for_no_reader_and_shows_none_an_empty_table(pipe):
    loaded(pipe, KEYED, {"locktimeout": 1})
    holder, early = pipe.target.another(), pipe.target.another()
    holder.run("BEGIN; SELECT FROM dbo.t")
    early.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    pipe.source.run("DELETE FROM dbo.t WHERE id = 1")
    pipe.home.piste("reload process=capture id=1 table=dbo.t")
    pipe.sync()
    pipe.assert_equal()
    assert early.rows("dbo.t") == [(1, 10), (2, 20)]


ALWAYS = "; CREATE TRIGGER x BEFORE INSERT ON dbo.t EXECUTE FUNCTION x(); ALTER TABLE dbo.t ENABLE ALWAYS TRIGGER x"


@pytest.mark.slow
@postgres
def test_a_statement_may_work_for_longer_than_iotimeout(pipe):
    loaded(pipe, KEYED, {"iotimeout": 1})
    body = "BEGIN PERFORM pg_sleep(2.5); RETURN NULL; END"
    pipe.target.run(f"CREATE FUNCTION x() RETURNS trigger LANGUAGE plpgsql AS '{body}'{ALWAYS}")
    pipe.source.run("INSERT INTO dbo.t VALUES (3, 30)")
    assert "trying again" not in pipe.sync()
    pipe.assert_equal()


@pytest.mark.slow
@on("postgres-mssql")
@pytest.mark.parametrize(("hook", "is_lost"), [("before", False), ("after", True)])
def test_sql_server_is_asked_whether_a_silent_statement_is_working(pipe, target_tds, hook, is_lost):
    """That takes VIEW SERVER STATE, which the printed grants lack."""
    loaded(pipe, KEYED, {"iotimeout": 1, "user": pipe.target.parameters["user"]})
    pauses = [3.5]
    setattr(target_tds, hook, lambda sql: "INSERT INTO [dbo].[t]" in sql and pauses and time.sleep(pauses.pop()))
    pipe.source.run("INSERT INTO dbo.t VALUES (3, 30)")
    assert ("silent for iotimeout" in pipe.sync()) == is_lost and not pauses
    pipe.assert_equal()


@postgres
def test_a_failure_that_no_row_explains_is_tried_again(pipe):
    loaded(pipe, KEYED, {"ontableerror": "ignore", "onbadvalue": "ignore"})
    body = "BEGIN IF nextval(''tries'') = 1 THEN RAISE check_violation; END IF; RETURN NULL; END"
    pipe.target.run(f"CREATE SEQUENCE tries; CREATE FUNCTION x() RETURNS trigger LANGUAGE plpgsql AS '{body}'{ALWAYS}")
    pipe.source.run("INSERT INTO dbo.t VALUES (3, 30), (4, 40)")
    pipe.sync()
    pipe.assert_equal()


@postgres
def test_a_stop_names_its_transaction_and_skipping_that_loses_no_other(pipe):
    loaded(pipe, KEYED, {"onbadvalue": "stop"})
    pipe.target.run("ALTER TABLE dbo.t ADD CHECK (v < 100)")
    for values in ("3, 30", "4, 400", "5, 50"):
        pipe.source.run(f"INSERT INTO dbo.t VALUES ({values})")
    follow(pipe.home, fails(pipe), "reset")
    pipe.sync()
    assert pipe.target.rows("dbo.t", "id") == [(1,), (2,), (3,), (5,)]


@postgres
def test_a_missing_row_is_noticed_beside_a_delete_that_need_find_none(pipe):
    loaded(pipe, KEYED)
    pipe.target.run("DELETE FROM dbo.t WHERE id = 2")
    pipe.source.run("UPDATE dbo.t SET v = 21 WHERE id = 2")
    pipe.sync()
    pipe.target.run("DELETE FROM dbo.t WHERE id = 1; INSERT INTO dbo.t VALUES (3, 0)")
    pipe.source.run("INSERT INTO dbo.t VALUES (3, 30); DELETE FROM dbo.t WHERE id IN (1, 3)")
    pipe.sync()
    assert pipe.exceptions("operation", "row_key") == [("DELETE", "id=1"), ("UPDATE", "id=2")]


@on("mssql-postgres")
@pytest.mark.parametrize("rule", ["dbo.t.%,type=datetime2:dbo.t.%", "dbo.t.stamp:dbo.t.stamp,type=timestamp"])
def test_value_cut_gets_a_running_apply_past_a_seventh_digit(pipe, rule):
    pipe.create("dbo.t", "id int PRIMARY KEY, stamp datetime2")
    pipe.source.run("INSERT INTO dbo.t VALUES (1, '2024-01-01 00:00:00.1234567')")
    pipe.prepare()
    pipe.home.start("capture")
    apply = pipe.home.start("apply")
    apply.wait_for_log("cuttimes=1")
    pipe.alter("apply", f"map=1,rule=({rule},value=cut)")
    follow(pipe.home, apply.log, "resume")
    wait_for(lambda: pipe.target.rows("dbo.t") == [(1, "2024-01-01 00:00:00.123456")], "the row", 20)
    wait_for(lambda: pipe.home.status("apply")["healthy"], "a healthy apply")


@postgres
def test_a_table_that_is_gone_from_the_target_is_made_anew_as_the_message_says(pipe):
    loaded(pipe, KEYED)
    pipe.target.run("DROP TABLE dbo.t")
    pipe.source.run("INSERT INTO dbo.t VALUES (3, 30)")
    follow(pipe.home, fails(pipe), "reload")
    pipe.sync()
    pipe.assert_equal()


@pytest.mark.slow
@postgres
def test_a_column_that_cannot_be_dropped_is_not_left_behind_by_a_reload(pipe):
    loaded(pipe, KEYED)
    pipe.target.run("CREATE VIEW dbo.report AS SELECT v FROM dbo.t")
    pipe.source.run("ALTER TABLE dbo.t DROP v")
    pipe.home.once("capture")
    pipe.home.piste("reload process=capture id=1 table=dbo.t")
    log = fails(pipe)
    pipe.target.run("DROP VIEW dbo.report")
    follow(pipe.home, log, "reload")
    pipe.sync()
    pipe.assert_equal()


@pytest.mark.slow
@postgres
def test_a_suspended_table_skips_every_transaction_that_the_others_have(pipe):
    loaded(pipe, KEYED)
    pipe.target.run(
        "ALTER TABLE dbo.t ADD CONSTRAINT small CHECK (v < 100); ALTER TABLE dbo.other ADD CHECK (id < 100)"
    )
    pipe.source.run("INSERT INTO dbo.t VALUES (3, 300)")
    fails(pipe)
    pipe.alter("apply", onbadvalue="stop")
    for id in (101, 102):
        pipe.source.run(f"INSERT INTO dbo.t VALUES ({id}, 0); INSERT INTO dbo.other VALUES ({id})")
        follow(pipe.home, fails(pipe), "reset")
    fails(pipe)
    pipe.target.run("ALTER TABLE dbo.t DROP CONSTRAINT small")
    pipe.home.piste("resume id=1")
    pipe.sync()
    assert pipe.target.rows("dbo.t", "id") == [(1,), (2,), (3,)]


@postgres
def test_each_of_many_refused_rows_costs_about_one_try(pipe):
    loaded(pipe, KEYED, {"onbadvalue": "log", "debuglevel": 15})
    pipe.target.run("ALTER TABLE dbo.t ADD CHECK (v < 100)")
    pipe.source.run("INSERT INTO dbo.t SELECT n, n FROM generate_series(3, 199) n")
    assert 100 <= pipe.sync().count("ROLLBACK") < 130
    assert (len(pipe.target.rows("dbo.t")), len(pipe.exceptions())) == (99, 100)


@postgres
def test_a_view_in_place_of_a_table_does_not_stop_the_others(pipe):
    pipe.source.run(f"CREATE TABLE dbo.a (id int PRIMARY KEY); {KEYED}")
    pipe.target.run("CREATE VIEW dbo.a AS SELECT 1 AS id")
    pipe.prepare()
    assert "is not a table" in pipe.home.piste("validate", code=78)
    assert "is not a table" in fails(pipe, 78)
    pipe.assert_equal()
    pipe.target.run("DROP VIEW dbo.a")
    pipe.sync()
    pipe.assert_equal("dbo.a")
