"""Trouble at the source gives its cause and the way out, and never a jump."""

import re
import shlex

import pytest

from harness import servers
from harness.mssql import Mssql
from harness.system import wait_for


def clean_up(source):
    """Runs CDC's cleanup as far as it can go."""
    for (instance,) in source.run("SELECT capture_instance FROM cdc.change_tables"):
        source.run(
            f"DECLARE @low binary(10) = sys.fn_cdc_get_max_lsn(); EXEC sys.sp_cdc_cleanup_change_table '{instance}', @low"
        )


def commit_and_wait_for_cdc(source, sql):
    before = source.value("SELECT sys.fn_cdc_get_max_lsn()")
    source.run(sql)
    wait_for(lambda: source.value("SELECT sys.fn_cdc_get_max_lsn()") != before, "the capture job")


def follow_advice(pipe, log):
    """Runs the command that the message gives."""
    command = re.search(r"piste (reload .*?table=\S+?( option=R)?)[,.]?(\s|$)", log)[1]
    pipe.home.piste("", *shlex.split(command))
    pipe.sync()
    pipe.assert_equal()


@pytest.mark.slow
def test_a_purged_position_stops_the_capture(simple):
    for id in (2, 3):
        commit_and_wait_for_cdc(simple.source, f"INSERT dbo.t VALUES ({id}, 'lost')")
    clean_up(simple.source)
    for _ in range(2):
        log = simple.home.once("capture", code=65)
        assert re.search(
            r"deleted changes of dbo\.t .* after 0x\w{20} are needed, and the oldest kept is 0x\w{20}", log
        )
    assert simple.home.status("capture")["state"] == "failed"
    follow_advice(simple, log)


@pytest.mark.slow
def test_an_idle_position_moves_on_so_that_cleanup_does_no_harm(simple):
    source = simple.source
    source.run("CREATE SCHEMA other")
    source.run("CREATE TABLE other.busy (id int); EXEC sys.sp_cdc_enable_table 'other', 'busy', NULL")
    capture, _ = simple.start()
    for _ in range(2):
        commit_and_wait_for_cdc(source, "INSERT other.busy VALUES (1)")
    newest = "0x" + source.value("SELECT sys.fn_cdc_get_max_lsn()").hex().upper()
    wait_for(lambda: simple.home.status("capture")["position"] >= newest, "the position to move")
    capture.kill()
    clean_up(source)
    source.run("INSERT dbo.t VALUES (2, 'b')")
    simple.home.once("capture")
    simple.wait_until_equal()


@pytest.mark.slow
def test_a_restored_database_is_noticed_although_positions_repeat(simple, tds):
    master = simple.source.another(dbname="master")
    master.run("BACKUP DATABASE testDB TO DISK = 'b'")
    simple.source.run("INSERT dbo.t VALUES (2, 'undone')")
    simple.sync()
    master.run(
        "ALTER DATABASE testDB SET SINGLE_USER WITH ROLLBACK IMMEDIATE; RESTORE DATABASE testDB FROM DISK = 'b' WITH REPLACE"
    )
    simple.source = master.another(dbname="testDB")
    for id in range(3, 9):
        simple.source.run(f"INSERT dbo.t VALUES ({id}, 'after')")
    log = simple.home.once("capture", code=65)
    assert "the source database was restored" in log
    follow_advice(simple, log)


@pytest.mark.slow
@pytest.mark.parametrize("enabled_again", [False, True])
def test_cdc_turned_off_for_a_table_is_a_gap(simple, enabled_again):
    instance = simple.source.value(
        "SELECT capture_instance FROM cdc.change_tables WHERE source_object_id = OBJECT_ID('dbo.t')"
    )
    capture, apply = simple.start()
    simple.source.run(f"""BEGIN TRAN; EXEC sys.sp_cdc_disable_table 'dbo', 't', 'all'; INSERT dbo.t VALUES (2, 'unseen');
        {f"EXEC sys.sp_cdc_enable_table 'dbo', 't', NULL, '{instance}';" * enabled_again} COMMIT""")
    log = capture.wait(65)
    status = simple.home.status("capture")
    assert not status["healthy"] and "changes of dbo.t were missed: CDC was turned off" in status["message"]
    apply.stop()
    follow_advice(simple, log)


def test_cdc_turned_off_for_the_database(simple):
    simple.source.run("EXEC sys.sp_cdc_disable_db; INSERT dbo.t VALUES (2, 'unseen')")
    log = simple.home.once("capture", code=78)
    assert "CDC is off in database" in log
    simple.home.piste("prepare database=source", **simple.source.parameters)
    simple.home.once("capture", code=65)
    follow_advice(simple, log)


@pytest.mark.slow
def test_a_stopped_capture_job_is_unhealthy_until_it_runs_again(simple):
    simple.start()
    simple.source.run("EXEC sys.sp_cdc_stop_job; INSERT dbo.t VALUES (2, 'waiting')")
    status = wait_for(lambda: (status := simple.home.status("capture"))["state"] == "stalled" and status, "a stall")
    assert not status["healthy"] and "sp_cdc_start_job" in status["message"]
    simple.source.run("EXEC sys.sp_cdc_start_job")
    simple.wait_until_equal()
    wait_for(lambda: simple.home.json("status")["healthy"], "health")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ddl", "cause"), [("DROP TABLE dbo.u", "dropped"), ("EXEC sp_rename 'dbo.u', 'w'", "renamed to dbo.w")]
)
def test_a_table_that_is_gone_outside_the_ddl_masks_stays_in_the_target(simple, ddl, cause):
    simple.source.run("CREATE TABLE dbo.u (id int PRIMARY KEY)")
    follow_advice(simple, simple.sync())
    simple.source.run(f"{ddl}; INSERT dbo.t VALUES (2, 'b')")
    assert f"dbo.u has drifted: it was {cause}" in simple.sync()
    simple.assert_equal()
    assert simple.target.tables() == ["dbo.t", "dbo.u"]


@pytest.mark.slow
@pytest.mark.tls
def test_cut_connections_in_the_middle_of_a_transaction_lose_nothing(simple, tds):
    simple.source.run("CREATE TABLE dbo.u (v varchar(max))")
    simple.alter("capture", ddlinclude="dbo.%")
    simple.sync()
    simple.source.run(
        "DECLARE @n int = 0; BEGIN TRAN; WHILE @n < 400 BEGIN INSERT dbo.u VALUES ('same'); SET @n += 1 END; COMMIT"
    )
    pages = []

    def cut_the_second_page(sql):
        if sql.startswith("SELECT TOP (@P5)") and len(pages.append(sql) or pages) == 2:
            raise ConnectionAbortedError

    tds.after = cut_the_second_page
    assert "trying again" in simple.sync()
    simple.assert_equal("dbo.u")


@pytest.mark.slow
def test_a_thousand_idle_tables_cost_a_handful_of_queries(pipe, tds):
    pipe.source.run("; ".join(f"CREATE TABLE dbo.t{n} (id int PRIMARY KEY)" for n in range(1000)))
    pipe.prepare({"loadinclude": ""})
    pipe.home.once("capture")
    pipe.home.start("capture")
    wait_for(lambda: pipe.home.status("capture")["lag_seconds"] == 0, "the capture to catch up")
    tds.statements.clear()
    pipe.source.run("INSERT dbo.t999 VALUES (1)")
    wait_for(lambda: pipe.home.dump("change"), "the change")
    polls = "\n".join(sql[:60] for sql in tds.statements).split("SELECT TOP (10000)")
    assert max(poll.count("\n") for poll in polls) <= 16


@pytest.mark.parametrize("platform", ["own", "rds", "cloudsql", "azure"])
def test_prepare_works_on_every_platform_and_can_be_repeated(start_tds, authority, home, platform):
    source = Mssql(**servers.mssql_parameters(start_tds(platform), authority))
    assert "enabled CDC on the database" in home.json("prepare database=source", **source.parameters)["actions"]
    assert "refuses TRUNCATE" in home.last_stderr
    assert home.json("prepare database=source", **source.parameters)["actions"] == []
    assert source.value("SELECT is_cdc_enabled FROM sys.databases WHERE name = 'testDB'") is True


@pytest.mark.slow
def test_remove_drops_only_the_instances_that_piste_made(pipe):
    source = pipe.source
    source.run("CREATE TABLE dbo.t (id int PRIMARY KEY); CREATE TABLE dbo.u (id int PRIMARY KEY)")
    pipe.prepare()
    source.run("EXEC sys.sp_cdc_enable_table 'dbo', 'u', NULL, 'theirs'")
    pipe.home.piste("prepare process=capture id=2 dmlinclude=dbo.t", **source.parameters)
    pipe.sync(), pipe.home.once("capture", 2)
    for id, left in [(1, 3), (2, 2)]:
        assert pipe.home.json(f"remove process=capture id={id}")["result"] == "Completed"
        assert source.value("SELECT COUNT(*) FROM cdc.change_tables") == left
    assert sorted(source.run("SELECT capture_instance FROM cdc.change_tables")) == [("piste_marks",), ("theirs",)]
    assert not pipe.home.path("state/capture-1").exists()
