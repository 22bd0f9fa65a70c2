"""No lock, wait or unreadable value of one PostgreSQL table stops the others, and each says what it is."""

import contextlib

import pytest

from harness.matrix import every_source, postgres
from harness.pipeline import Pipeline
from harness.postgres_cases import RELOAD_ALL, SLOT, loaded, loads, other_table_replicates, weak_login
from harness.system import wait_for

TABLE = "CREATE TABLE dbo.t (id int PRIMARY KEY, v text); INSERT INTO dbo.t VALUES (1, 'a')"


@contextlib.contextmanager
def held(database, sql):
    """An open transaction that has run `sql`. Gives its process id."""
    with contextlib.closing(database.another()) as session:
        yield session.value(f"BEGIN; {sql}; SELECT pg_backend_pid()")


def test_a_paused_capture_lets_the_server_shut_down(own_server, home, new_database):
    server = own_server()
    pipe = loaded(Pipeline(home, server.create_database("app"), new_database("postgres")), TABLE)
    pipe.alter("capture", minfreebytes=2**60)
    home.start("capture").wait_for_log("paused")
    pipe.source.run("INSERT INTO dbo.t VALUES (2, 'b')")
    server.shut_down(seconds=20)


@postgres
@pytest.mark.short
@pytest.mark.parametrize("schema", ["public", "dbo"], ids=["unreplicated", "replicated"])
def test_a_locked_partition_stops_neither_the_stream_nor_the_survey(pipe, schema):
    loaded(
        pipe,
        f"CREATE TABLE {schema}.p (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE {schema}.p1 PARTITION OF {schema}.p DEFAULT",
    )
    with held(pipe.source, f"LOCK {schema}.p1"):
        pipe.source.run("INSERT INTO dbo.other VALUES (1); CREATE TABLE dbo.new (id int PRIMARY KEY)")
        pipe.sync()
        pipe.assert_equal("dbo.other", "dbo.new")


@pytest.mark.slow
@postgres
@pytest.mark.parametrize("started", [False, True], ids=["first start", "running"])
def test_a_table_that_a_lock_keeps_unpublished_is_a_problem_and_the_others_go_on(pipe, started):
    if started:
        loaded(pipe, "").source.run(TABLE)
    else:
        pipe.source.run(f"{TABLE}; CREATE TABLE dbo.other (id int PRIMARY KEY)")
        pipe.prepare()
    with held(pipe.source, "LOCK dbo.t IN SHARE MODE"):
        pipe.start()
        [problem] = wait_for(lambda: pipe.home.status("capture")["problems"], "the problem")
        assert "dbo.t" in problem and "lock" in problem
        pipe.home.piste("status --check", code=1)
        other_table_replicates(pipe)
    wait_for(lambda: "dbo.t" in pipe.target.tables() and pipe.home.json("status")["healthy"], "the table")
    pipe.wait_until_equal()


@pytest.mark.slow
@postgres
def test_a_reload_that_one_table_has_to_wait_for_loads_the_others_once(pipe):
    loaded(pipe, TABLE)
    pipe.target.run("DELETE FROM dbo.t")
    pipe.home.piste(RELOAD_ALL)
    with held(pipe.source, "LOCK dbo.t"):
        assert "dbo.t" in pipe.home.once("capture", code=75)
    pipe.sync()
    pipe.assert_equal()
    assert loads(pipe) == 2


@pytest.mark.slow
def test_a_load_that_waits_for_a_transaction_says_so_and_counts_as_lag(own_server, home, new_database):
    server = own_server()
    pipe = Pipeline(home, server.create_database("app"), new_database("postgres"))
    loaded(pipe, "CREATE TABLE dbo.t (v int); ALTER TABLE dbo.t REPLICA IDENTITY FULL", iotimeout=2)
    capture, _ = pipe.start()
    with held(server.connect(), "SELECT txid_current()") as process:
        home.piste("reload process=capture id=1 table=dbo.t")
        capture.wait_for_log(f"waits for the open transaction of process {process}")
        wait_for(lambda: home.status("apply")["lag_seconds"] > 3, "lag")
        assert f"process {process}" in home.piste("status --check --max-lag 2s", code=1)
        other_table_replicates(pipe)
    pipe.source.run("INSERT INTO dbo.t VALUES (1)")
    pipe.wait_until_equal()
    assert "trying again" not in capture.log


@pytest.mark.slow
@postgres
def test_a_load_that_waits_for_a_writer_says_so(pipe):
    loaded(pipe, TABLE)
    capture, _ = pipe.start()
    with held(pipe.source, "UPDATE dbo.t SET v = 'b'") as process:
        pipe.home.piste("reload process=capture id=1 table=dbo.t")
        capture.wait_for_log(f"process {process}")
    capture.wait_for_log("loaded dbo.t")


@every_source
def test_a_load_ends_with_no_polling_delay(pipe):
    pipe.create("dbo.t", "id int PRIMARY KEY")
    pipe.source.run("INSERT INTO dbo.t VALUES (1)")
    pipe.prepare({"poolingdelay": 0})
    pipe.start()
    pipe.wait_until_equal()


@pytest.mark.slow
@pytest.mark.uses_postgres
@pytest.mark.parametrize(
    ("encoding", "byte"), [pytest.param("SQL_ASCII", "e9", marks=pytest.mark.short), ("WIN1252", "81")]
)
def test_bytes_that_do_not_convert_stop_their_table_alone(own_server, home, new_database, encoding, byte):
    server = own_server()
    server.psql(
        "postgres",
        f"CREATE DATABASE app ENCODING '{encoding}' TEMPLATE template0; ALTER DATABASE app SET client_encoding = 'UTF8'",
    )
    pipe = loaded(Pipeline(home, server.connect("app"), new_database("postgres")), TABLE)
    bad = f"convert_from('\\x636166{byte}', '{encoding}')"
    pipe.source.run("INSERT INTO dbo.other VALUES (1)")
    pipe.source.run(f"INSERT INTO dbo.t VALUES (2, {bad})")
    pipe.source.run("INSERT INTO dbo.other VALUES (2)")
    log = home.once("capture", code=65)
    assert "loading dbo.t" in log and "piste reload process=capture id=1 table=dbo.t" in log
    home.once("apply")
    pipe.assert_equal("dbo.other")
    assert pipe.target.rows("dbo.t") == [(1, "a")]
    pipe.source.run("UPDATE dbo.t SET v = 'café' WHERE id = 2")
    home.piste("reload process=capture id=1 table=dbo.t")
    pipe.sync()
    pipe.assert_equal()
    # A row that is gone again by the time it is read needs no operator.
    pipe.source.run(f"INSERT INTO dbo.t VALUES (3, {bad}), (4, 'é'); DELETE FROM dbo.t WHERE id = 3")
    pipe.sync()
    pipe.assert_equal()
    assert sum(begin["table"] == "dbo.other" for begin in home.dump("load_begin")) == 1


@postgres
def test_a_load_that_is_refused_stops_its_table_alone(pipe):
    pipe.source.run(
        f"{TABLE}; CREATE TABLE dbo.other (id int PRIMARY KEY); ALTER TABLE dbo.t ENABLE ROW LEVEL SECURITY"
    )
    login = weak_login(pipe, "REPLICATION")
    script = pipe.home.json(
        "prepare process=capture id=1 name=test dmlinclude=dbo.% loadinclude=dbo.% script=1", **login
    )["script"]
    for statement in script:
        pipe.source.run(statement)
    pipe.add_apply(1, pipe.target)
    pipe.home.start("capture"), pipe.home.start("apply")
    [problem] = wait_for(lambda: pipe.home.status("capture")["problems"], "the problem")
    assert "loading dbo.t" in problem and "row-level security" in problem
    other_table_replicates(pipe)
    pipe.source.run(f"ALTER ROLE {login['user']} BYPASSRLS")
    pipe.home.piste("reload process=capture id=1 table=dbo.t")
    pipe.wait_until_equal()


@pytest.mark.slow
def test_a_reload_gets_past_a_log_that_cannot_be_read(own_server, home, new_database):
    server = own_server()
    pipe = loaded(Pipeline(home, server.create_database("app"), new_database("postgres")), TABLE)
    missing = pipe.source.value(
        "INSERT INTO dbo.t VALUES (2, 'b'); SELECT pg_walfile_name(pg_current_wal_insert_lsn())"
    )
    pipe.source.run("SELECT pg_switch_wal(); CHECKPOINT")
    (server.data / "pg_wal" / missing).unlink()
    log = home.once("capture", code=75)
    assert RELOAD_ALL in log and log.count("trying again") == 3
    home.piste(RELOAD_ALL)
    pipe.sync()
    pipe.assert_equal()
    assert pipe.source.value(f"SELECT count(*) {SLOT}") == 1
