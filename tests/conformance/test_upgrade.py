"""A source that pg_upgrade takes to 18, at the same address."""

import pytest

from harness import pgbench
from harness.pgbench import DATABASE, TABLES
from harness.pipeline import Pipeline
from harness.remedies import follow
from harness.system import wait_for

RELOAD = "reload process=capture id=1 table=%.%"


@pytest.fixture
def upgraded(own_server, start_upgraded, new_database, home):
    """Gives a pipeline that had caught up before the upgrade, and the new server."""

    def upgrade(version, more_tables="", running=False, before=lambda: None):
        """With `running`, the server shuts down under the capture. Otherwise the capture has ended by `--once`."""
        # pg_upgrade refuses a slot with an unread transaction, and an automatic ANALYZE would be one.
        old = own_server(version, autovacuum="off")
        pipe = Pipeline(home, pgbench.create(old), new_database("postgres"))
        old.psql(DATABASE, more_tables)
        pipe.prepare({"dmlinclude": "public.%", "ddlinclude": "public.%"})
        pipe.sync()
        pgbench.run(old, 50)
        pipe.sync()
        if running:
            capture = home.start("capture")
            pgbench.run(old, 50)
            confirmed = "SELECT confirmed_flush_lsn >= pg_current_wal_lsn() FROM pg_replication_slots"
            wait_for(lambda: old.value(confirmed), "the capture to catch up")
        before()
        old.shut_down()
        if running:
            capture.stop()
        new = start_upgraded(old, 18)
        pipe.source = new.connect(DATABASE)
        return pipe, new

    return upgrade


@pytest.mark.parametrize("running", [pytest.param(False, marks=pytest.mark.short), True], ids=["after_once", "running"])
def test_a_capture_goes_on_after_an_upgrade_from_17(upgraded, running):
    pipe, server = upgraded(17, running=running)
    for change in ("SELECT", "ALTER TABLE pgbench_tellers ADD note text"):
        pipe.source.run(change)
        pgbench.run(server, 50)
        pipe.sync()
        pipe.assert_equal(*TABLES)
    assert len(pipe.home.dump("load_begin")) == len(TABLES)


def test_an_upgrade_from_14_loses_the_slot_and_is_a_gap(upgraded, home):
    pipe, server = upgraded(14)
    pgbench.run(server, 50)
    assert f"piste {RELOAD}" in home.once("capture", code=65)
    home.piste(RELOAD)
    pipe.sync()
    pgbench.run(server, 50)
    pipe.sync()
    pipe.assert_equal(*TABLES)


@pytest.mark.parametrize("version", [14, 17])
def test_a_generated_column_in_a_replica_identity_does_not_stop_updates(upgraded, home, version):
    """From 18 on the server refuses such an UPDATE, unless the publication includes generated columns."""
    table = """CREATE TABLE t (a int, b int GENERATED ALWAYS AS (a * 2) STORED); ALTER TABLE t REPLICA IDENTITY FULL;
        INSERT INTO t VALUES (1), (2)"""
    pipe, _ = upgraded(version, table, running=True)
    capture = home.start("capture", 1, "--once")
    code = capture.process.wait(240)
    assert code in (0, 65), capture.log
    pipe.source.run("UPDATE t SET a = 3 WHERE a = 1; DELETE FROM t WHERE a = 2")
    if code:
        home.piste(RELOAD)
    pipe.sync()
    assert pipe.target.run("SELECT a, b FROM t") == [(3, 6)]


def test_the_warning_before_an_upgrade_names_a_command_that_keeps_updates_working(upgraded, home):
    table = """CREATE TABLE t (a int, b int GENERATED ALWAYS AS (a * 2) STORED); ALTER TABLE t REPLICA IDENTITY FULL;
        INSERT INTO t VALUES (1)"""
    warnings = []
    pipe, _ = upgraded(17, table, before=lambda: warnings.append(home.piste("validate")))
    assert "after an upgrade to PostgreSQL 18" in warnings[0]
    follow(home, warnings[0], "prepare", *(f"{name}={value}" for name, value in pipe.source.parameters.items()))
    pipe.source.run("UPDATE t SET a = 3")
    pipe.sync()
    assert pipe.target.run("SELECT a, b FROM t") == [(3, 6)]
