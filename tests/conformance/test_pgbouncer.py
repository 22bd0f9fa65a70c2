"""PgBouncer with its default settings, in front of a target and of a source."""

import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from harness.matrix import postgres

pytestmark = postgres

TABLES = "dbo.parent", "dbo.child"
SCHEMA = """CREATE TABLE dbo.parent (id int PRIMARY KEY, term interval);
    CREATE TABLE dbo.child (id int PRIMARY KEY, parent int REFERENCES dbo.parent ON UPDATE CASCADE ON DELETE CASCADE)"""
ROWS = """INSERT INTO dbo.parent SELECT n, make_interval(days => -n, secs => n) FROM generate_series({0}, {1}) n;
    INSERT INTO dbo.child SELECT n, n FROM generate_series({0}, {1}) n"""
CHANGES = [
    # In bulk, twice, since the second time may count on what the first has left in the session.
    ROWS.format(101, 300),
    "UPDATE dbo.parent SET id = -id WHERE id % 2 = 0; DELETE FROM dbo.parent WHERE id % 5 = 0",
    # As inline values.
    ROWS.format(301, 302) + "; UPDATE dbo.parent SET id = 1000 WHERE id = 1; DELETE FROM dbo.parent WHERE id = 3",
    "ALTER TABLE dbo.parent ADD note text; UPDATE dbo.parent SET note = 'n' || id",
]
# Every setting, so session_replication_role, search_path, IntervalStyle, row_security and statement_timeout too.
SESSION = """SELECT name, setting FROM pg_settings
    UNION ALL SELECT 'temporary table', relname FROM pg_class WHERE relnamespace = pg_my_temp_schema()"""


def replicate_through(pool, pipe):
    """A load, and then each of the changes. The test itself reads the target directly."""
    pipe.source.run(f"{SCHEMA}; {ROWS.format(1, 100)}")
    pipe.target.run(SCHEMA)
    pipe.target.parameters["port"] = pool.port
    pipe.prepare({"ddlinclude": "dbo.%"})
    pipe.sync()
    pipe.assert_equal(*TABLES)
    workers = pipe.start()
    for change in CHANGES:
        pipe.source.run(change)
        pipe.wait_until_equal(*TABLES)
    for worker in workers:
        assert "trying again" not in worker.stop()
    assert pipe.target.value(
        "SELECT count(*) FROM pg_constraint WHERE conrelid = 'dbo.child'::regclass AND contype = 'f'"
    )


@pytest.mark.parametrize("mode", [pytest.param("session", marks=pytest.mark.short), "transaction"])
def test_a_target_works_through_a_pool(pipe, postgres_server, start_pgbouncer, mode):
    # Round robin gives each transaction another server connection, as a busy pool does.
    pool = start_pgbouncer(postgres_server, pool_mode=mode, server_round_robin=1)
    others = [pool.connect(pipe.target.parameters["dbname"]) for _ in range(3)]
    for statement in ("BEGIN", "COMMIT"):
        for other in others:
            other.execute(statement)
    for other in others:
        other.close()
    replicate_through(pool, pipe)
    assert pipe.home.json("compare id=1")["equal"]


@pytest.mark.parametrize("mode", ["session", pytest.param("transaction", marks=pytest.mark.short)])
def test_another_client_of_the_pool_sees_nothing_of_an_apply(pipe, postgres_server, start_pgbouncer, mode):
    pool, name = start_pgbouncer(postgres_server, pool_mode=mode, default_pool_size=1), pipe.target.parameters["dbname"]

    def look():
        with pool.connect(name) as other:
            return set(other.execute(SESSION))

    def watch():
        seen = set()
        while not done.is_set():
            seen |= look()
        return seen | look()

    usual, done = look(), threading.Event()
    assert ("session_replication_role", "origin") in usual
    with ThreadPoolExecutor(1) as thread:
        seen = thread.submit(watch)
        try:
            replicate_through(pool, pipe)
            # A comparison opens two sessions, and session pooling can give it only one here.
            if mode == "transaction":
                assert pipe.home.json("compare id=1")["equal"]
        finally:
            done.set()
    assert seen.result() - usual == set()
    with pool.connect(name) as other, pytest.raises(psycopg.errors.ForeignKeyViolation):
        other.execute("INSERT INTO dbo.child VALUES (-1, -1)")


@pytest.mark.parametrize("mode", ["session", pytest.param("transaction", marks=pytest.mark.short)])
def test_a_large_load_takes_one_session_of_a_pool(pipe, postgres_server, start_pgbouncer, mode):
    pipe.create("dbo.t", "id int, v text", keyless=True)
    pipe.source.run("INSERT INTO dbo.t SELECT n, repeat(md5(n::text), 256) FROM generate_series(1, 4000) n")
    pipe.target.parameters["port"] = start_pgbouncer(postgres_server, pool_mode=mode, default_pool_size=1).port
    pipe.prepare(loadwriters=4)
    pipe.home.once("capture")
    assert "without a further connection: a connection pooler is in between" in pipe.home.once("apply")
    pipe.assert_equal("dbo.t")


def test_an_apply_refuses_statement_pooling(simple, postgres_server, start_pgbouncer):
    simple.source.run("INSERT INTO dbo.t VALUES (2, 'b')")
    simple.home.once("capture")
    simple.alter("apply", port=start_pgbouncer(postgres_server, pool_mode="statement").port)
    assert "pool" in simple.home.once("apply", code=78)
    assert simple.target.rows("dbo.t") == [(1, "a")]


@pytest.mark.parametrize("mode", ["session", "transaction"])
def test_a_capture_is_refused_where_replication_cannot_pass(pipe, postgres_server, start_pgbouncer, mode):
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY); INSERT INTO dbo.t VALUES (1)")
    pipe.prepare()
    pool = start_pgbouncer(postgres_server, pool_mode=mode)
    pipe.alter("capture", port=pool.port)
    # PgBouncer carries replication from 1.23 on. Debian 12 and Ubuntu 24.04 have older versions.
    if pool.version < (1, 23):
        assert "pool" in pipe.home.once("capture", code=78)
        assert pipe.source.run("SELECT slot_name FROM pg_replication_slots WHERE database = current_database()") == []
        pipe.alter("capture", port=postgres_server.port)
    pipe.sync()
    pipe.assert_equal()
