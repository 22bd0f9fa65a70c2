"""`piste recover` goes on from a PostgreSQL source's slot only where nothing can have been missed."""

import shutil

import pytest

from harness.matrix import postgres
from harness.pipeline import Pipeline
from harness.postgres_cases import loaded, publication

TABLE = """CREATE TYPE dbo.mood AS ENUM ('a', 'b');
    CREATE TABLE dbo.t (id int PRIMARY KEY, m dbo.mood); INSERT INTO dbo.t VALUES (1, 'a')"""


def lose_home(pipe):
    shutil.rmtree(pipe.home.path("state"))


def assert_recovers_only_by_reload(pipe):
    assert "piste recover id=1 reload=1" in pipe.home.piste("recover id=1", code=65)
    pipe.home.piste("recover id=1 reload=1")
    pipe.sync()
    pipe.assert_equal()
    pipe.source.run("INSERT INTO dbo.t VALUES (99, 'b')")
    pipe.sync()
    pipe.assert_equal()
    assert pipe.source.value("SELECT count(*) FROM pg_replication_slots WHERE database = current_database()") == 1


def with_a_change(pipe):
    loaded(pipe, TABLE)
    pipe.source.run("INSERT INTO dbo.t VALUES (2, 'a')")
    pipe.sync()
    return pipe


@postgres
@pytest.mark.parametrize(
    "sql",
    [
        "ALTER TYPE dbo.mood RENAME VALUE 'a' TO 'c'",
        "ALTER TABLE dbo.t ALTER id TYPE bigint USING id + 10",
        "ALTER PUBLICATION {0} SET (publish = 'update'); INSERT INTO dbo.t VALUES (3, 'a'); "
        "ALTER PUBLICATION {0} SET (publish = 'insert, update, delete, truncate')",
        "ALTER PUBLICATION {0} DROP TABLE dbo.t; INSERT INTO dbo.t VALUES (3, 'a'); ALTER PUBLICATION {0} ADD TABLE dbo.t",
    ],
    ids=["label", "rewrite", "options", "member"],
)
def test_ddl_since_the_trail_was_lost_needs_a_reload(pipe, sql):
    with_a_change(pipe)
    lose_home(pipe)
    pipe.source.run(sql.format(publication(pipe)))
    assert_recovers_only_by_reload(pipe)


@pytest.mark.slow
@postgres
def test_ddl_between_the_recovery_and_the_first_start_needs_a_reload(pipe):
    with_a_change(pipe)
    lose_home(pipe)
    pipe.home.piste("recover id=1")
    pipe.source.run("ALTER TYPE dbo.mood RENAME VALUE 'a' TO 'c'")
    assert "piste recover id=1 reload=1" in pipe.home.once("capture", code=65)
    assert_recovers_only_by_reload(pipe)


@pytest.mark.slow
def test_recovery_does_not_pass_a_restore(own_server, home, new_database):
    server = own_server()
    pipe = with_a_change(Pipeline(home, server.create_database("app"), new_database("postgres")))
    snapshot = server.snapshot()
    server.connect("app").run("INSERT INTO dbo.t VALUES (3, 'a')")
    pipe.sync()
    server.restore(snapshot)
    pipe.source = server.connect("app")
    pipe.source.run("SELECT pg_logical_emit_message(false, 'filler', 'x'), pg_switch_wal()")
    pipe.source.run("INSERT INTO dbo.t VALUES (4, 'a')")
    lose_home(pipe)
    assert_recovers_only_by_reload(pipe)
