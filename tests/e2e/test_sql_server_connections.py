"""The ways to reach a SQL Server and to log in to it, and its failovers."""

import itertools

import pytest

from harness.matrix import on
from harness.mssql_cases import Pause, instances, load_count, loaded, problem, wait_for_job
from harness.system import wait_for
from standins.mssql.browser import Browser

pytestmark = on("mssql-mssql")

OPEN_TRANSACTIONS = "SELECT COUNT(*) FROM sys.dm_exec_sessions WHERE open_transaction_count > 0"


def log_in(pipe, code=0, without=(), **changes):
    parameters = {name: value for name, value in pipe.source.parameters.items() if name not in without}
    return pipe.home.piste("prepare database=target", code=code, **parameters | changes)


def add_owner(source, user):
    source.run(f"CREATE USER [{user}]; ALTER ROLE db_owner ADD MEMBER [{user}]")


@pytest.mark.slow
def test_a_named_instance_is_found_through_the_browser(pipe, tds, request):
    browser = Browser({"SALES": tds.port})
    request.addfinalizer(browser.stop)
    log_in(pipe, without=["port"], server=r"127.0.0.1\sales", browserport=browser.port)
    assert "SELECT SCHEMA_ID(N'piste')" in tds.statements
    browser.ports.clear()
    failure = log_in(pipe, 75, ["port"], server=r"127.0.0.1\sales", browserport=browser.port)
    assert "SQL Server Browser" in failure and "give the instance's port" in failure
    log_in(pipe, server=r"127.0.0.1\sales")


@pytest.mark.tls
def test_a_windows_login_passes_an_independent_ntlm_server(pipe, tds, tmp_path, monkeypatch):
    (accounts := tmp_path / "accounts").write_text("CORP:rep:Windows-2-Pw\n")
    monkeypatch.setenv("NTLM_USER_FILE", str(accounts))
    add_owner(pipe.source, r"CORP\rep")
    log_in(pipe, user=r"CORP\rep", password="Windows-2-Pw")
    assert tds.logins[-1] == r"CORP\rep"
    assert r"Check user (CORP\rep)" in log_in(pipe, 78, user=r"CORP\rep", password="wrong")


@pytest.mark.slow
@pytest.mark.tls
def test_a_token_is_read_anew_for_each_login(pipe, tds, tmp_path):
    (file := tmp_path / "token").write_text("first.token\n")
    tds.tokens["first.token"] = "replicator"
    add_owner(pipe.source, "replicator")
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY)")
    pipe.prepare()
    pipe.alter("capture", user="replicator", password="", token=f"file:{file}")
    capture, _ = pipe.start()
    file.write_text("second.token\n")
    tds.tokens = {"second.token": "replicator"}
    tds.cut_connections()
    pipe.source.another().run("INSERT dbo.t VALUES (1)")
    wait_for(lambda: pipe.target.rows("dbo.t"), "the row")
    assert ".token" not in capture.stop()
    tds.tokens = {"third.token": "replicator"}
    assert "has not expired" in pipe.home.once("capture", code=78)


@pytest.mark.tls
def test_a_server_that_forces_strict_encryption_names_the_setting(pipe, tds):
    tds.forces_strict_tls = True
    assert "use tls=strict" in log_in(pipe, 75)
    log_in(pipe, tls="strict")
    assert "tlsca" in log_in(pipe, 78, ["tlsca"], tls="strict")


@pytest.mark.tls
def test_tlsname_is_the_name_that_the_certificate_must_have(pipe, tds):
    log_in(pipe, tlsname="listener.s3.test")
    failure = log_in(pipe, 78, tlsname="other.test")
    assert "other.test" in failure and "Config::" not in failure


@pytest.mark.slow
@pytest.mark.parametrize("is_forced", [False, True], ids=["planned", "forced"])
def test_a_failover_needs_new_jobs_and_no_reload(pipe, tds, is_forced):
    loaded(pipe)
    pipe.start()
    for id in (2, 3):
        tds.server.fail_over("testDB", is_forced)
        pipe.source = pipe.source.another()
        pipe.source.run(f"INSERT dbo.t VALUES ({id}, 'b')")
        if id == 2:
            assert "EXEC sys.sp_cdc_add_job 'capture'" in problem(pipe, "capture job")
        pipe.source.run("EXEC sys.sp_cdc_add_job 'capture'")
        pipe.wait_until_equal()
    assert load_count(pipe) == 1


@pytest.mark.slow
def test_a_failover_that_has_lost_captured_commits_is_a_gap(pipe, tds):
    loaded(pipe)
    database = tds.server.database("testDB")
    last_hardened = database.cdc.last_lsn
    pipe.source.run("INSERT dbo.t VALUES (2, 'lost')")
    wait_for_job(pipe.source, instances(pipe.source)[0], 1)
    pipe.sync()
    database.start_fork()
    database.fork_origin = database.fork_origin[0], last_hardened + 1
    assert "piste reload" in pipe.home.once("capture", code=65)


@pytest.mark.slow
def test_a_fork_that_becomes_hidden_or_visible_is_no_restore(pipe, tds):
    tds.server.shows_forks = False
    loaded(pipe)
    for id, is_shown in enumerate([True, False, True], 2):
        tds.server.shows_forks = is_shown
        pipe.source.run(f"INSERT dbo.t VALUES ({id}, 'b')")
        pipe.sync()
    pipe.assert_equal()


@pytest.mark.slow
def test_a_job_that_waits_for_a_secondary_is_not_taken_for_an_idle_database(pipe, tds):
    loaded(pipe)
    pipe.start()
    cdc = tds.server.database("testDB").cdc
    cdc.awaits_secondary = True
    pipe.source.run("INSERT dbo.t VALUES (2, 'b'); CREATE TABLE dbo.new (id int PRIMARY KEY)")
    problem(pipe, "waits for every secondary")
    cdc.awaits_secondary = False
    pipe.wait_until_equal()


@pytest.mark.tls
def test_after_a_redirect_the_certificate_has_the_hosts_name_without_the_instance(pipe, tds, start_tds):
    node = start_tds()
    tds.redirects_to = (r"localhost\node7", node.port)
    log_in(pipe)
    assert node.statements and not tds.statements


@pytest.mark.slow
def test_a_predecessors_open_transaction_is_ended_where_reads_are_versioned(pipe, target_tds):
    loaded(pipe)
    pipe.alter("apply", **pipe.target.parameters)
    commit = Pause(target_tds, lambda sql: sql.endswith("COMMIT") and bool(pipe.target.value(OPEN_TRANSACTIONS)))
    pipe.source.run("INSERT dbo.t VALUES (2, 'b')")
    pipe.home.once("capture")
    first = pipe.home.start("apply")
    commit.wait()
    first.kill()
    target_tds.statements.clear()
    assert "aborting a transaction" in pipe.home.once("apply")
    commit.end()
    pipe.assert_equal()
    before_kill = itertools.takewhile(lambda sql: not sql.startswith("KILL"), target_tds.statements)
    assert sum("READCOMMITTEDLOCK" in sql for sql in before_kill) == 1
