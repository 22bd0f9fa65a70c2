"""One table's DDL, lock or refusal in a SQL Server source stops no other, and restarts no load."""

import pytest

from harness.matrix import on
from harness.mssql_cases import (
    Pause,
    grant_job_settings,
    instances,
    load_count,
    loaded,
    other_table_flows,
    prepare_without_dba,
    problem,
    run_for_dba,
)
from harness.samples import numbers
from harness.system import wait_for
from standins.mssql.errors import SqlError

pytestmark = on("mssql-mssql")


def is_scan(sql):
    return "[added]" in sql and "FROM [dbo].[t]" in sql


@pytest.mark.slow
def test_changes_flow_while_an_added_column_is_scanned(pipe, tds):
    loaded(pipe)
    pipe.start()
    scan = Pause(tds, is_scan)
    pipe.source.run("ALTER TABLE dbo.t ADD added int NOT NULL DEFAULT 7")
    scan.wait()
    pipe.source.run("INSERT dbo.t (id, v) VALUES (2, 'b')")
    other_table_flows(pipe)
    assert pipe.target.rows("dbo.t") == [(1, "a"), (2, "b")]
    scan.end()
    pipe.wait_until_equal()
    assert load_count(pipe) == 1 and sum(map(is_scan, tds.statements)) == 1


@pytest.mark.slow
def test_a_value_that_is_written_behind_the_scan_is_not_lost(pipe, tds):
    wide_key = f"CREATE TABLE dbo.big (id int PRIMARY KEY); INSERT dbo.big SELECT n FROM {numbers(300)}"
    loaded(pipe, wide_key)
    pipe.start()
    second_range = Pause(tds, lambda sql: "[added]" in sql and "t.[id] >" in sql)
    pipe.source.run("ALTER TABLE dbo.big ADD added nvarchar(max)")
    second_range.wait()
    pipe.source.run("UPDATE dbo.big SET added = 'early' WHERE id = 1")
    other_table_flows(pipe)
    second_range.end()
    pipe.wait_until_equal("dbo.big")


@pytest.mark.slow
def test_tables_that_gain_columns_together_share_their_waits_for_the_job(pipe, tds):
    tables = [f"dbo.t{n}" for n in range(20)]
    loaded(pipe, "; ".join(f"CREATE TABLE {table} (id int PRIMARY KEY)" for table in tables))
    pipe.source.run("; ".join(f"ALTER TABLE {table} ADD added int" for table in tables))
    tds.statements.clear()
    pipe.sync()
    pipe.assert_equal(*tables)
    assert sum("INSERT INTO piste.marks" in sql for sql in tds.statements) < 8
    assert all(len(instances(pipe.source, table)) == 1 for table in tables)


@pytest.mark.slow
@pytest.mark.parametrize(
    "ddl",
    [
        "SELECT id INTO stage.copy FROM dbo.other",
        "CREATE TABLE dbo.new (id int PRIMARY KEY)",
        "ALTER TABLE dbo.t ADD added int",
        "DROP TABLE dbo.t",
        "EXEC sp_rename 'dbo.t', 'renamed'",
    ],
)
def test_an_open_transaction_with_ddl_stops_nothing_and_counts_for_nothing(pipe, ddl):
    pipe.source.create_schemas("stage")
    loaded(pipe)
    migration = pipe.source.another()
    migration.run(f"BEGIN TRANSACTION; {ddl}")
    capture, _ = pipe.start()
    other_table_flows(pipe)
    pipe.source.run("CREATE TABLE dbo.later (id int PRIMARY KEY); INSERT dbo.later VALUES (1)")
    wait_for(lambda: "dbo.later" in pipe.target.tables(), "the new table")
    migration.run("ROLLBACK; INSERT dbo.t VALUES (2, 'b')")
    pipe.wait_until_equal("dbo.t", "dbo.later")
    assert load_count(pipe) == 1 and "error 1222" not in capture.log


def test_a_column_waits_for_a_lock_on_its_table_alone(pipe):
    loaded(pipe)
    pipe.source.run("ALTER TABLE dbo.t ADD added int")
    writer = pipe.source.another()
    writer.run("BEGIN TRANSACTION; UPDATE dbo.t SET v = 'b'")
    pipe.home.start("capture"), pipe.home.start("apply")
    other_table_flows(pipe)
    writer.run("COMMIT")
    pipe.wait_until_equal()


@pytest.mark.slow
def test_the_printed_grants_do_for_new_tables_and_columns_with_a_dbas_help(pipe):
    source = pipe.source
    source.run(
        "CREATE TABLE dbo.t (id int PRIMARY KEY); CREATE TABLE dbo.other (id int PRIMARY KEY); INSERT dbo.other VALUES (1)"
    )
    prepare_without_dba(pipe)
    pipe.start()
    source.run("CREATE TABLE dbo.new (id int PRIMARY KEY); INSERT dbo.new VALUES (1); ALTER TABLE dbo.t ADD added int")
    messages = [problem(pipe, "cannot enable CDC on dbo.new"), problem(pipe, "column added of dbo.t waits")]
    other_table_flows(pipe)
    run_for_dba(source, " ".join(messages))
    source.run("INSERT dbo.t VALUES (1, 2)")
    wait_for(lambda: "dbo.new" in pipe.target.tables(), "the new table")
    pipe.wait_until_equal("dbo.t", "dbo.new")
    wait_for(lambda: pipe.home.json("status")["healthy"], "health")


@pytest.mark.slow
def test_a_table_that_is_refused_waits_for_no_job(pipe, tds):
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY)")
    prepare_without_dba(pipe)
    pipe.sync()
    pipe.source.run("CREATE TABLE dbo.new (id int PRIMARY KEY)")
    tds.statements.clear()
    assert "cannot enable CDC on dbo.new" in pipe.home.once("capture", code=78)
    assert not any("AND mark = @P2" in sql for sql in tds.statements)


def test_an_instance_with_a_gating_role_is_shared(pipe):
    pipe.source.run(
        "CREATE TABLE dbo.t (id int PRIMARY KEY); INSERT dbo.t VALUES (1); EXEC sys.sp_cdc_enable_db; "
        "EXEC sys.sp_cdc_enable_table 'dbo', 't', 'their_readers'"
    )
    prepare_without_dba(pipe)
    pipe.sync()
    pipe.source.run("INSERT dbo.t VALUES (2)")
    pipe.sync()
    pipe.assert_equal()
    assert instances(pipe.source) == ["dbo_t"]


@pytest.mark.slow
def test_a_job_with_a_long_interval_that_piste_may_not_see_counts_as_running(pipe, tds):
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY)")
    tds.server.polling_interval = 24
    pipe.prepare()
    assert "not running" not in pipe.home.once("capture")


@pytest.mark.slow
def test_a_stopped_job_is_noticed_by_the_interval_that_its_scans_have_shown(pipe, tds):
    tds.server.polling_interval = 1
    loaded(pipe)
    pipe.start()
    pipe.source.run("EXEC sys.sp_cdc_stop_job")
    assert "grant SELECT on msdb.dbo.cdc_jobs" in problem(pipe, "is not running")


def test_the_optional_grant_shows_the_retention(pipe, tds):
    loaded(pipe)
    assert pipe.home.status("capture")["seconds_until_purge"] is None
    grant_job_settings(pipe)
    assert pipe.home.status("capture")["seconds_until_purge"] > 2 * 24 * 3600


@pytest.mark.slow
def test_ddl_and_new_tables_with_the_servers_own_five_second_job(pipe, tds):
    tds.server.polling_interval = 5
    loaded(pipe)
    pipe.start()
    pipe.source.run("ALTER TABLE dbo.t ALTER COLUMN v nvarchar(60); ALTER TABLE dbo.t ADD added int")
    pipe.source.run("INSERT dbo.t (id, v) VALUES (2, REPLICATE('x', 60)); CREATE TABLE dbo.new (id int PRIMARY KEY)")
    other_table_flows(pipe)
    wait_for(lambda: "dbo.new" in pipe.target.tables(), "the new table")
    pipe.wait_until_equal("dbo.t", "dbo.new")
    assert load_count(pipe) == 1


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["lsn_time_mapping", "FROM sys.tables", "FROM [dbo].[short]"])
def test_a_transient_error_restarts_no_load(pipe, tds, victim):
    loaded(pipe)
    pipe.start()
    snapshot = Pause(tds, lambda sql: sql.endswith("FROM [dbo].[keyless] AS t"))
    pipe.source.run("CREATE TABLE dbo.keyless (id int); INSERT dbo.keyless VALUES (1)")
    snapshot.wait()
    failures = [SqlError(1205, "Transaction was deadlocked and has been chosen as the deadlock victim.", 13)]

    def fail_once(sql):
        if victim in sql and failures:
            raise failures.pop()

    tds.before = fail_once
    pipe.source.run("CREATE TABLE dbo.short (id int PRIMARY KEY); INSERT dbo.short VALUES (1)")
    wait_for(lambda: "dbo.short" in pipe.target.tables() and not failures, "the other load")
    pipe.wait_until_equal("dbo.short")
    snapshot.end()
    pipe.wait_until_equal("dbo.keyless")
    assert sum(sql.endswith("FROM [dbo].[keyless] AS t") for sql in tds.statements) == 1


@pytest.mark.slow
def test_an_idle_capture_sends_the_same_statements_for_two_thousand_tables_as_for_one(pipe, tds):
    def idle_statements():
        """Those of two rounds of table discovery, and the checks between them."""
        capture = pipe.home.start("capture")
        wait_for(lambda: pipe.home.status("capture")["lag_seconds"] == 0, "the capture to catch up")
        for _ in range(2):
            tds.statements.clear()
            wait_for(lambda: sum("sys.allocation_units" in sql for sql in tds.statements) >= 1, "table discovery", 200)
        capture.stop()
        # The heartbeat, once a minute, may or may not fall among them.
        return {sql for sql in tds.statements if "marks" not in sql} - {"BEGIN TRANSACTION", "COMMIT"}

    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY)")
    pipe.prepare({"loadinclude": ""})
    pipe.home.once("capture")
    with_one = idle_statements()
    pipe.source.run("; ".join(f"CREATE TABLE dbo.t{n} (id int PRIMARY KEY)" for n in range(1999)))
    pipe.home.once("capture")
    assert idle_statements() <= with_one
