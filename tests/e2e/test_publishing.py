"""A running apply takes a reload's last step on a second connection, once, while other tables go on."""

import re
import threading

import pytest

from harness.matrix import on, postgres
from harness.postgres_cases import loaded, other_table_replicates
from harness.system import wait_for
from standins.snowflake.errors import HttpStatus

KEYLESS = "CREATE TABLE dbo.t (id int, v int); ALTER TABLE dbo.t REPLICA IDENTITY FULL; INSERT INTO dbo.t VALUES (1, 1)"
RELOAD = "reload process=capture id=1 table=dbo.t"


def hold_publishing(pipe, request):
    """Makes the step wait. Returns a condition that it does so, and a function that lets it go on."""
    if pipe.target.kind == "postgres":
        (holder := pipe.target.another()).run("BEGIN; LOCK dbo.t IN SHARE MODE")
        waiting = "SELECT count(*) FROM pg_locks WHERE relation = 'dbo.t'::regclass AND NOT granted"
        return lambda: pipe.target.value(waiting), lambda: holder.run("ROLLBACK")
    reached, released = threading.Event(), threading.Event()
    request.addfinalizer(released.set)

    def before(sql):
        if re.search(r"INSERT INTO \S*dbo\W+t\W.*load_", sql, re.IGNORECASE | re.DOTALL):
            reached.set()
            released.wait()

    request.getfixturevalue("edge" if pipe.target.kind == "snowflake" else "target_tds").before = before
    return reached.is_set, released.set


@pytest.mark.slow
@on("postgres-postgres", "postgres-mssql", "postgres-snowflake")
def test_other_tables_and_their_ddl_go_on_meanwhile(pipe, request):
    loaded(pipe, KEYLESS, {"locktimeout": 600})
    pipe.start()
    is_waiting, release = hold_publishing(pipe, request)
    pipe.home.piste(RELOAD)
    wait_for(is_waiting, "the last step")
    pipe.source.run("INSERT INTO dbo.t VALUES (2, 2); ALTER TABLE dbo.other ADD x int")
    wait_for(lambda: len(pipe.target.columns("dbo.other")) == 2, "the other table's column")
    other_table_replicates(pipe)
    assert pipe.target.rows("dbo.t") == [(1, 1)] and pipe.home.status("apply")["state"] == "loading"
    release()
    pipe.wait_until_equal()
    pipe.wait_until_running()


@pytest.mark.slow
@on("postgres-mssql", "postgres-snowflake")
@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_kill_at_its_commit_adds_the_rows_once(pipe, request, moment):
    loaded(pipe, KEYLESS)
    _, apply = pipe.start()
    server = request.getfixturevalue("edge" if pipe.target.kind == "snowflake" else "target_tds")
    is_waiting, release = hold_publishing(pipe, request)
    pipe.home.piste(RELOAD, option="A")
    wait_for(is_waiting, "the last step")

    def kill(sql):
        if sql.endswith("COMMIT") and apply.process.poll() is None:
            apply.kill()
            if moment == "before":
                raise ConnectionAbortedError if pipe.target.kind == "mssql" else HttpStatus(0)

    setattr(server, moment, kill)
    release()
    apply.wait(-9)
    pipe.home.once("apply")
    assert pipe.target.rows("dbo.t") == [(1, 1), (1, 1)]
    pipe.home.piste("remove process=apply id=1")
    left = "SELECT name FROM piste.checkpoints" if pipe.target.kind == "mssql" else "SHOW TABLES IN SCHEMA PISTE"
    assert "PUBLISHER" not in str(pipe.target.run(left)).upper()


@postgres
def test_a_target_that_gives_no_second_connection_is_reloaded_on_the_first(pipe):
    name = f"w_{pipe.target.parameters['dbname'].lower()}"
    loaded(pipe, KEYLESS)
    pipe.target.run(f"""CREATE ROLE {name} LOGIN PASSWORD 'pw' CONNECTION LIMIT 1;
        GRANT ALL ON SCHEMA dbo, piste TO {name}; GRANT ALL ON ALL TABLES IN SCHEMA dbo, piste TO {name}""")
    pipe.alter("apply", user=name, password="pw")
    _, apply = pipe.start()
    pipe.target.run("UPDATE dbo.t SET v = 7")
    pipe.home.piste(RELOAD)
    pipe.wait_until_equal()
    assert "the other tables wait" in apply.log


def held(pipe, request, locktimeout, table=KEYLESS):
    """Running workers whose reload of dbo.t waits at its last step. Returns the apply, and what lets it go on."""
    loaded(pipe, table, {"locktimeout": locktimeout})
    _, apply = pipe.start()
    is_waiting, release = hold_publishing(pipe, request)
    pipe.home.piste(RELOAD)
    wait_for(is_waiting, "the last step")
    return apply, release


@pytest.mark.slow
@postgres
def test_changes_that_wait_for_it_are_lag(pipe, request):
    _, release = held(pipe, request, 600)
    pipe.source.run("INSERT INTO dbo.t VALUES (2, 2)")
    other_table_replicates(pipe)
    status = wait_for(lambda: (status := pipe.home.status("apply"))["handling_lag_seconds"] > 1.5 and status, "lag")
    assert "lock" in status["loads"][0]["waits_for"]
    release()
    wait_for(lambda: pipe.home.status("apply")["handling_lag_seconds"] == 0, "no lag")


@postgres
@pytest.mark.slow
def test_promote_gives_up_on_a_table_that_stays_locked(pipe, request):
    _, release = held(pipe, request, 1)
    assert "lock" in pipe.home.spawn("promote", "piste", "promote", "id=1").wait(75)
    release()
    pipe.home.piste("promote id=1")
    pipe.assert_equal()


@postgres
def test_remove_ends_the_statement_that_a_stopped_apply_has_left(pipe, request):
    apply, _ = held(pipe, request, 600)
    apply.stop()
    pipe.home.spawn("remove", "piste", "remove", "process=apply", "id=1").wait()
    assert pipe.target.value("SELECT count(*) FROM piste.checkpoints") == 0


@postgres
@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE dbo.t ADD x int; INSERT INTO dbo.t VALUES (2, 2, 2)",
        None,
        f"DROP TABLE dbo.t; {KEYLESS}, (3, 3)",
        "ALTER TABLE dbo.t RENAME TO x; ALTER TABLE dbo.u RENAME TO t; ALTER TABLE dbo.x RENAME TO u",
    ],
    ids=["ddl", "second_reload", "drop_and_create", "swap"],
)
@pytest.mark.slow
def test_the_tables_next_definition_holds_no_other_table(pipe, request, change):
    pipe.source.run("CREATE TABLE dbo.u (id int PRIMARY KEY); INSERT INTO dbo.u VALUES (5)")
    _, release = held(pipe, request, 600, f"{KEYLESS}; ALTER TABLE dbo.t ADD PRIMARY KEY (id)")
    if change:
        pipe.source.run(change)
    else:
        pipe.home.piste(RELOAD)
        wait_for(lambda: len(pipe.home.dump("load_end")) == 5, "the second load")
    other_table_replicates(pipe)
    status = pipe.home.status("apply")
    assert all("by itself" in table["reason"] for table in status["suspended"])
    assert not any("the suspended table dbo.t " in table["reason"] for table in status["suspended"])
    assert status["healthy"] == ("RENAME" not in str(change))
    release()
    pipe.wait_until_equal("dbo.t", "dbo.u")
    pipe.wait_until_running()
