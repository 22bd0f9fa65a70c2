"""Ways out that messages name, where no test of the fault itself follows them."""

import re
import shlex
import shutil

import pytest

from harness.matrix import on, postgres
from harness.postgres_cases import loaded, weak_login
from harness.remedies import follow

KEYED = "CREATE TABLE dbo.t (id int PRIMARY KEY, v int NOT NULL); INSERT INTO dbo.t VALUES (1, 10), (2, 20)"


@postgres
def test_a_missing_or_damaged_trail_is_recovered(pipe):
    loaded(pipe, KEYED)
    trail = pipe.home.path("state/capture-1/trail")
    segment = max(trail.glob("*.trail"))
    segment.write_bytes(segment.read_bytes()[:-5] + b"wrong")
    assert "delete the trail's folder and run piste recover" in pipe.home.once("capture", code=65)
    shutil.rmtree(trail)
    pipe.source.run("INSERT INTO dbo.t VALUES (3, 30)")
    follow(pipe.home, pipe.home.once("apply", code=65), "recover")
    pipe.sync()
    pipe.assert_equal()


@pytest.mark.slow
@postgres
def test_recover_names_the_apply_that_has_to_be_reloaded(pipe, new_database):
    loaded(pipe, KEYED)
    pipe.add_apply(2, second := new_database("postgres"))
    pipe.home.piste("reload process=capture id=1 table=%.% apply=2")
    pipe.sync(), pipe.home.once("apply", 2)
    second.run("ALTER TABLE dbo.t ADD CONSTRAINT small CHECK (v < 100)")
    pipe.source.run("INSERT INTO dbo.t VALUES (3, 300)")
    pipe.sync(), pipe.home.once("apply", 2, code=65)
    second.run("ALTER TABLE dbo.t DROP CONSTRAINT small")
    shutil.rmtree(pipe.home.path("state"))
    advice = pipe.home.piste("recover id=1")
    pipe.home.once("capture")
    follow(pipe.home, advice, "reload")
    pipe.sync(), pipe.home.once("apply", 2)
    assert second.rows("dbo.t") == pipe.target.rows("dbo.t") == pipe.source.rows("dbo.t")


@pytest.mark.slow
@on("postgres-snowflake")
def test_a_staging_table_with_a_new_key_is_reloaded(pipe):
    loaded(pipe, KEYED, {"applymode": "staging"}, autoreloadrows=0)
    pipe.source.run("ALTER TABLE dbo.t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id, v)")
    pipe.home.once("capture", code=65)
    pipe.home.piste("reload process=capture id=1 table=dbo.t option=A")
    pipe.home.once("capture")
    log = pipe.home.once("apply", code=65)
    assert "cannot be merged by the new one" in log
    follow(pipe.home, log, "reload")
    pipe.sync()
    assert (
        set(pipe.target.rows("dbo.t", "id", "v")) >= {(1, 10), (2, 20)} and not pipe.home.status("apply")["suspended"]
    )


@on("postgres-mssql")
def test_a_target_with_disabled_constraints_is_removed_once_it_is_promoted(pipe):
    pipe.target.run("CREATE TABLE dbo.t (id int PRIMARY KEY, v int NOT NULL REFERENCES dbo.t (id))")
    loaded(pipe, "CREATE TABLE dbo.t (id int PRIMARY KEY, v int NOT NULL); INSERT INTO dbo.t VALUES (1, 1)")
    assert "Run piste promote first" in pipe.home.piste("remove database=target", code=78, **pipe.target.parameters)
    pipe.home.piste("promote id=1")
    pipe.home.piste("remove process=apply id=1")
    pipe.home.piste("remove database=target", **pipe.target.parameters)
    pipe.assert_equal()
    assert pipe.target.run("SELECT is_disabled FROM sys.foreign_keys") == [(False,)]


@postgres
def test_the_grant_for_a_login_that_may_not_create_the_schema(pipe):
    login = weak_login(pipe, "REPLICATION")
    pipe.source.run(f"""REVOKE CREATE ON DATABASE "{login["dbname"]}" FROM {login["user"]}""")
    refusal = pipe.home.piste("prepare database=source", code=78, **login)
    pipe.source.run(re.search(r"schema: run (GRANT .*?;)", refusal)[1])
    (owner := pipe.source.another(**login)).run(KEYED)
    pipe.source = owner
    pipe.prepare()
    pipe.sync()
    pipe.assert_equal()


@postgres
def test_the_grant_that_a_capture_has_lost(pipe):
    pipe.source = pipe.source.another(**weak_login(pipe, "REPLICATION"))
    loaded(pipe, KEYED)
    pipe.source.run("REVOKE ALL ON piste.trails FROM CURRENT_USER; INSERT INTO dbo.t VALUES (3, 30)")
    assert "`piste validate`" in pipe.home.once("capture", code=78).splitlines()[-1]
    pipe.source.run(re.search(r"GRANT .*? ON piste.trails .*?;", pipe.home.piste("validate", code=78))[0])
    pipe.sync()
    pipe.assert_equal()


@postgres
def test_the_reload_for_a_suspended_table_has_its_new_name_and_mends_its_types(pipe):
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY, secret varchar(9)); INSERT INTO dbo.t VALUES (1, 'a')")
    pipe.prepare({"ddlinclude": "dbo.%"})
    pipe.sync()
    pipe.alter("apply", "map=1,rule=(dbo.%.secret:dbo.%.secret,value=hash)")
    pipe.source.run("INSERT INTO dbo.t VALUES (2, 'b')")
    pipe.source.run("ALTER TABLE dbo.t RENAME TO renamed")
    pipe.home.once("capture")
    follow(pipe.home, pipe.home.once("apply", code=65).splitlines()[-1], "reload")
    pipe.sync()
    assert pipe.target.run("SELECT id, length(secret) FROM dbo.renamed ORDER BY id") == [(1, 64), (2, 64)]


@postgres
def test_a_reload_gets_past_the_column_of_a_rule_that_was_removed(pipe):
    pipe.source.run(KEYED)
    pipe.prepare(map="1,rule=(dbo.%.NULL:dbo.%.origin,type=int,value=7)")
    pipe.sync()
    pipe.alter("apply", "map=1")
    pipe.home.piste("reload process=capture id=1 table=dbo.t option=T")
    pipe.sync()
    assert pipe.target.rows("dbo.t") == [(1, 10, None), (2, 20, None)]


@postgres
def test_a_table_that_fails_at_its_own_drop_is_not_said_to_be_reloadable(pipe):
    loaded(pipe, KEYED)
    pipe.target.run("CREATE VIEW dbo.report AS SELECT * FROM dbo.t")
    pipe.source.run("DROP TABLE dbo.t")
    pipe.home.once("capture")
    error = pipe.home.once("apply", code=65).splitlines()[-1]
    assert error.endswith("so it cannot be reloaded")
    pipe.target.run("DROP VIEW dbo.report")
    follow(pipe.home, error, "resume")
    pipe.sync()
    assert "dbo.t" not in pipe.target.tables()


@on("postgres-postgres", "mssql-mssql", "postgres-snowflake")
def test_a_target_that_has_lost_pistes_tables_is_prepared_again(pipe):
    pipe.source.run(KEYED)
    pipe.prepare()
    pipe.sync()
    pipe.target.run("DELETE FROM dbo.t WHERE id = 1")
    pipe.target.run("DROP TABLE piste.exceptions")
    pipe.source.run("DELETE FROM dbo.t WHERE id = 1")
    pipe.home.once("capture")
    log = pipe.home.once("apply", code=78)
    follow(pipe.home, log, "prepare", *(f"{name}={value}" for name, value in pipe.target.parameters.items()))
    pipe.sync()
    pipe.assert_equal()


@postgres
def test_the_commands_for_missing_and_existing_settings(pipe):
    source = [f"{name}={value}" for name, value in pipe.source.parameters.items()]
    home = pipe.home
    pipe.source.run(KEYED)
    capture = ["name=test", "dmlinclude=dbo.%", "loadinclude=%.%", *source]
    follow(home, home.once("capture", code=78), "prepare", *capture)
    follow(home, home.once("capture", code=78), "prepare", *source)
    follow(home, home.piste("prepare process=capture id=1", *capture, code=78), "alter", "poolingdelay=0.1")
    pipe.add_apply(1, pipe.target)
    file = home.path("config/apply-1.toml")
    file.write_text(re.sub(r"dbname = .*", "", file.read_text()))
    follow(home, home.once("apply", code=78), "alter", f"dbname={pipe.target.parameters['dbname']}")
    pipe.sync()
    pipe.assert_equal()


@postgres
def test_the_commands_after_a_release_and_a_promotion(pipe):
    loaded(pipe, KEYED)
    advice = pipe.home.piste("release begin id=1 table=dbo.t")
    pipe.source.run("UPDATE dbo.t SET v = v + 1")
    pipe.home.run(*shlex.split(advice.partition("run ")[2]))
    pipe.sync()
    pipe.home.piste("promote id=1")
    pipe.source.run("INSERT INTO dbo.t VALUES (3, 30)")
    follow(pipe.home, pipe.home.once("apply", code=78), "resume")
    pipe.sync()
    pipe.assert_equal()


@postgres
def test_a_source_is_removed_once_its_capture_is(pipe):
    loaded(pipe, KEYED)
    pipe.source.run("INSERT INTO dbo.t VALUES (3, 30)")
    refusal = pipe.home.piste("remove database=source", code=78, **pipe.source.parameters)
    pipe.sync()
    pipe.home.piste("remove process=apply id=1")
    follow(pipe.home, refusal, "remove", "id=1")
    pipe.home.piste("remove database=source", **pipe.source.parameters)
    pipe.assert_equal()


@postgres
def test_a_trail_that_was_restored_from_a_copy_is_recovered_by_a_reload(pipe):
    loaded(pipe, KEYED)
    trail = pipe.home.path("state/capture-1/trail")
    copy = shutil.copytree(trail, pipe.home.folder / "copy")
    pipe.source.run("INSERT INTO dbo.t VALUES (3, 30)")
    pipe.sync()
    shutil.rmtree(trail)
    shutil.copytree(copy, trail)
    log = pipe.home.once("apply", code=65)
    assert "Delete the trail's folder" in log
    shutil.rmtree(trail)
    follow(pipe.home, log, "recover")
    pipe.sync()
    pipe.assert_equal()


@postgres
def test_a_missing_event_trigger_is_installed_again(pipe):
    loaded(pipe, KEYED)
    for (name,) in pipe.source.run("SELECT evtname FROM pg_event_trigger"):
        pipe.source.run(f"DROP EVENT TRIGGER {name}")
    warning = pipe.home.piste("validate")
    follow(pipe.home, warning, "prepare", *(f"{name}={value}" for name, value in pipe.source.parameters.items()))
    assert "event trigger" not in pipe.home.piste("validate")
    pipe.source.run("ALTER TABLE dbo.t ADD x int DEFAULT 1")
    pipe.sync()
    pipe.assert_equal()
