"""Each batch arrives once, whatever happens to the connection, the session or the process."""

import shutil
import threading

import pytest

from harness.home import Home
from harness.samples import numbers
from harness.system import wait_for
from standins.snowflake.errors import HttpStatus, Refusal


@pytest.fixture
def pending(pipe, edge):
    """A batch in the trail for a keyed and a keyless table, where a repeat would show."""
    pipe.source.run(
        "CREATE TABLE dbo.t (id int PRIMARY KEY, v int); CREATE TABLE dbo.log (v int); INSERT dbo.t VALUES (0, 0)"
    )
    pipe.prepare(bulkthreshold=10)
    pipe.sync()
    pipe.source.run(f"INSERT dbo.log VALUES (1); INSERT dbo.t SELECT n, n FROM {numbers(100)}; UPDATE dbo.t SET v = 7")
    pipe.home.once("capture")
    edge.statements.clear()
    return pipe


def at(edge, moment, start, *actions):
    """Runs one action at each statement of the batch that starts so."""
    actions = list(actions)

    def hook(sql):
        claiming = start == "COMMIT" and not any(earlier.startswith("MERGE") for earlier, _ in edge.statements)
        if actions and sql.startswith(start) and not claiming:
            actions.pop(0)()

    setattr(edge, moment, hook)
    return actions


def raising(error):
    def action():
        raise error

    return action


def apply_once(pending, unused_actions):
    log = pending.home.once("apply")
    assert not unused_actions
    pending.assert_equal("dbo.t", "dbo.log")
    return log


@pytest.mark.slow
@pytest.mark.parametrize(("start", "status"), [("INSERT", 503), ("INSERT", 0), ("COMMIT", 0), ("MERGE", 429)])
def test_a_lost_reply_is_asked_for_again_under_the_same_request_id(pending, edge, start, status):
    log = apply_once(pending, at(edge, "after", start, raising(HttpStatus(status))))
    assert "sending again" in log and "trying again" not in log
    (retry,) = [query for _, query in edge.requests if query.get("retry") == "true"]
    assert (
        len({query["request_guid"] for _, query in edge.requests if query.get("requestId") == retry["requestId"]}) == 2
    )


@pytest.mark.slow
def test_an_unknown_outcome_of_commit_is_settled_by_the_checkpoint(pending, edge):
    assert "trying again" in apply_once(
        pending, at(edge, "after", "COMMIT", lambda: (edge.end_sessions(), raising(HttpStatus(0))()))
    )


@pytest.mark.slow
def test_an_expired_token_is_renewed_within_the_transaction(pending, edge):
    assert "WARN" not in apply_once(pending, at(edge, "after", "MERGE", edge.expire_tokens))
    assert any(path == "/session/token-request" for path, _ in edge.requests)


@pytest.mark.slow
def test_a_session_that_ends_between_merge_and_commit_is_rebuilt(pending, edge):
    assert "390114" in apply_once(pending, at(edge, "after", "MERGE", edge.end_sessions))


@pytest.mark.slow
def test_a_transaction_that_is_aborted_from_outside_writes_nothing_more(pending, edge):
    def abort():
        pending.target.run(f"SELECT SYSTEM$ABORT_TRANSACTION({pending.target.value('SHOW TRANSACTIONS')})")

    assert " again" in apply_once(pending, at(edge, "before", "MERGE", abort))


@pytest.mark.slow
def test_a_file_that_goes_missing_from_the_stage_is_sent_again(pending, edge):
    files = edge.account.stages["DWH", "PISTE", "FILES"].files
    assert "0 rows arrived instead of 101" in apply_once(pending, at(edge, "before", "MERGE", files.clear))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("moment", "start"), [("after", "PUT"), ("after", "INSERT"), ("before", "COMMIT"), ("after", "COMMIT")]
)
def test_a_killed_apply_is_not_waited_for(pending, edge, moment, start):
    actions = at(edge, moment, start, lambda: (pending.home.workers[-1].kill(), raising(HttpStatus(0))()))
    pending.home.start("apply").wait(-9)
    left_open = bool(edge.account.transactions)
    assert left_open == ((moment, start) in [("after", "INSERT"), ("before", "COMMIT")])
    assert ("aborting transaction" in apply_once(pending, actions)) == left_open
    assert not edge.account.stages["DWH", "PISTE", "FILES"].files


@pytest.mark.slow
def test_sigterm_in_a_transaction_rolls_it_back(pending, edge):
    reached, stopped = threading.Event(), threading.Event()
    actions = at(edge, "before", "MERGE", lambda: (reached.set(), stopped.wait(), raising(HttpStatus(0))()))
    apply = pending.home.start("apply")
    assert reached.wait(60)
    apply.stop()
    stopped.set()
    assert not edge.account.transactions and pending.target.rows("dbo.log") == []
    assert pending.home.status("apply")["state"] == "stopped"
    apply_once(pending, actions)


@pytest.mark.slow
def test_a_failing_existence_check_never_leads_to_ddl(pipe, edge):
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY)")
    pipe.target.run("CREATE TABLE dbo.t AS SELECT 9::NUMBER(10,0) AS id")
    pipe.prepare()
    actions = at(
        edge,
        "before",
        "DESCRIBE TABLE",
        raising(HttpStatus(503)),
        raising(Refusal("000603", "internal error", "XX000")),
    )
    pipe.sync()
    assert not actions and pipe.target.rows("dbo.t") == [(9,)]
    assert not any(sql.startswith("CREATE") and '"DBO"' in sql for sql, _ in edge.statements)


@pytest.mark.slow
@pytest.mark.parametrize("restored", [False, True], ids=["as it is", "restored to before the first's claim"])
def test_a_second_copy_from_another_home_displaces_the_first(pending, edge, restored):
    other = Home(pending.home.folder / "other")
    shutil.copytree(pending.home.path(""), other.path(""))
    pending.target.run("CREATE TABLE piste.saved CLONE piste.apply_1_test")
    taken_over = threading.Event()

    def take_over():
        if restored:
            pending.target.run("CREATE OR REPLACE TABLE piste.apply_1_test CLONE piste.saved")
        other.once("apply")
        taken_over.set()

    at(edge, "after", "PUT", take_over)
    assert "another copy of apply 1 has taken over" in pending.home.start("apply").wait(65)
    assert taken_over.is_set()
    pending.assert_equal("dbo.t", "dbo.log")


@pytest.mark.slow
@pytest.mark.parametrize("start", ["ADD COLUMN", "SET NOT NULL"])
def test_ddl_that_keeps_timing_out_is_no_progress(pipe, edge, start):
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY); INSERT dbo.t VALUES (1)")
    pipe.prepare({"ddlinclude": "dbo.%"})
    pipe.sync()
    pipe.source.run("ALTER TABLE dbo.t ADD v int NOT NULL DEFAULT 7")
    pipe.home.once("capture")
    locked = raising(Refusal("000625", "Statement was aborted while it waited for a lock.", "57014"))
    edge.before = lambda sql: start in sql and locked()
    assert "waited for a lock" in pipe.home.once("apply", code=75)
    edge.before = lambda sql: None
    pipe.sync()
    pipe.assert_equal("dbo.t")


@pytest.mark.slow
def test_a_drop_that_is_cut_off_is_not_taken_for_a_missing_table(pipe, edge):
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY); CREATE TABLE dbo.u (id int PRIMARY KEY)")
    pipe.prepare({"ddlinclude": "dbo.%"})
    pipe.sync()
    pipe.source.run("DROP TABLE dbo.t")
    unused = at(edge, "after", 'DROP TABLE IF EXISTS "DWH"."DBO"', edge.end_sessions)
    assert "trying again" in pipe.sync()
    assert (unused, pipe.exceptions(), pipe.target.tables()) == ([], [], ["dbo.u"])


@pytest.mark.slow
def test_a_restored_target_gets_its_changes_again(pending):
    pending.home.piste("alter process=apply id=1 cleanuptrail=-1")
    tables = ["dbo.t", "dbo.log", "piste.apply_1_test"]
    for table in tables:
        pending.target.run(f"CREATE TABLE {table}_saved CLONE {table}")
    apply_once(pending, [])
    for table in tables:
        pending.target.run(f"CREATE OR REPLACE TABLE {table} CLONE {table}_saved")
    assert "restored to an earlier state" in apply_once(pending, [])


@pytest.mark.slow
def test_a_lost_position_file_changes_nothing(pending):
    apply_once(pending, [])
    pending.home.path("state/apply-1/position.json").unlink()
    apply_once(pending, [])
    assert pending.home.status("apply")["sequence"] == pending.home.status("capture")["sequence"]


@pytest.mark.slow
def test_a_missing_privilege_is_named_and_loses_nothing(pending, edge):
    denied = Refusal("003001", "SQL access control error:\nInsufficient privileges to operate on table 'T'", "42501")
    actions = at(edge, "before", "MERGE", raising(denied), raising(denied))
    assert "writing dbo.t: SQL access control error: Insufficient" in pending.home.once("apply", code=78)
    apply_once(pending, actions)


@pytest.mark.slow
def test_a_quiet_table_is_not_left_behind_by_a_busy_one(pending, edge):
    pending.home.piste("alter process=apply id=1 readbytes=1 flushbytes=500 flushinterval=3600")
    apply = pending.home.start("apply")
    wait_for(lambda: len(pending.target.rows("dbo.t")) > 1, "a flush")
    apply.kill()
    apply_once(pending, [])


@pytest.mark.slow
@pytest.mark.parametrize(("start", "code", "state"), [("MERGE", "091003", "22000"), ("MERGE", "390400", "")])
def test_a_passing_fault_of_the_service_blames_no_row_and_no_table(pending, edge, start, code, state):
    fault = raising(Refusal(code, "The service has failed.", state))
    log = apply_once(pending, at(edge, "before", start, fault, fault))
    assert log.count(f"Snowflake error {code}") == 2 and "suspended" not in log


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["suspend", "ignore"])
@pytest.mark.parametrize(("code", "state"), [("100038", "22018"), ("091003", "22000")])
def test_a_fault_that_no_row_repeats_loses_no_row_under_any_policy(pending, edge, policy, code, state):
    pending.alter("apply", ontableerror=policy)
    log = apply_once(pending, at(edge, "before", "MERGE", raising(Refusal(code, "It has failed once.", state))))
    assert "suspended" not in log and pending.exceptions() == []


@pytest.mark.slow
def test_a_statement_that_keeps_timing_out_stops_with_advice(pending, edge):
    timeout = raising(Refusal("000630", "Statement reached its statement or warehouse timeout.", "57014"))
    unused = at(edge, "before", "MERGE", timeout, timeout, timeout)
    assert "Raise STATEMENT_TIMEOUT_IN_SECONDS" in pending.home.start("apply").wait(78)
    apply_once(pending, unused)


@pytest.mark.slow
def test_a_large_load_waits_for_the_stage_and_shows_its_error(pipe, edge):
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY, v varchar(8000))")
    pipe.source.run(f"INSERT dbo.t SELECT n, REPLICATE('x', 8000) FROM {numbers(600)}")
    pipe.prepare()
    pipe.home.once("capture")
    edge.storage.expired_uploads = 1000
    apply = pipe.home.start("apply")
    apply.wait_for_log("bulkthreshold=0")
    assert "(ExpiredToken)" in apply.log and "Token-0" not in apply.log
    assert not any("xxxx" in sql for sql, _ in edge.statements)
    edge.storage.expired_uploads = 0
    pipe.wait_until_equal()
