"""`compare`, `validate` and `status` call nothing fine that they have not checked."""

import json
import shutil
import time
from datetime import UTC, datetime, timedelta

import pytest

from harness.matrix import every_target, on, postgres
from harness.merging import Merging
from harness.postgres_cases import SLOT, loaded
from harness.remedies import follow
from harness.system import wait_for

KEYED = "CREATE TABLE dbo.t (id int PRIMARY KEY, v int); INSERT INTO dbo.t VALUES (1, 10), (2, 20)"


def verdicts(pipe, *words, code):
    pipe.home.piste("compare id=1 --json", *words, code=code)
    result = json.loads(pipe.home.last_stdout)
    assert result["equal"] == (code == 0)
    return {table["table"]: table["result"] for table in result["tables"]}


@postgres
def test_a_suspended_table_is_not_equal(pipe):
    loaded(pipe, KEYED)
    pipe.target.run("ALTER TABLE dbo.t ADD CHECK (v < 100)")
    pipe.source.run("INSERT INTO dbo.t VALUES (3, 300)")
    pipe.home.once("capture")
    pipe.home.once("apply", code=65)
    assert verdicts(pipe, code=1) == {"dbo.other": "equal", "dbo.t": "not_judged"}
    pipe.home.piste("compare id=1", code=1)
    last_line = pipe.home.last_stdout.splitlines()[-1]
    assert last_line == "Tables: 2. Equal: 1, different: 0, not judged: 1, waiting: 0, exempt: 0"


@postgres
def test_a_table_that_the_apply_has_not_reached_needs_waiting_for(pipe):
    loaded(pipe, KEYED)
    pipe.source.run("ALTER TABLE dbo.t ADD w int")
    assert verdicts(pipe, code=75) == {"dbo.other": "equal", "dbo.t": "waiting"}
    pipe.home.once("apply")
    verdicts(pipe, code=0)


@postgres
def test_a_selected_table_that_is_not_captured_counts(pipe):
    loaded(pipe, KEYED)
    pipe.source.run("CREATE TABLE dbo.unpublished (v int)")
    assert verdicts(pipe, code=1)["dbo.unpublished"] == "not_judged"
    verdicts(pipe, "table=dbo.t", code=0)


@postgres
def test_filters_and_rules_exempt_tables_by_name(pipe):
    loaded(
        pipe,
        f"{KEYED}; CREATE TABLE dbo.u (id int PRIMARY KEY)",
        {"filter": "1,rule=(dbo.t;DELETE;)", "map": "1,rule=(dbo.u:NULL)"},
    )
    assert verdicts(pipe, code=0) == {"dbo.other": "equal", "dbo.t": "exempt"}
    assert json.loads(pipe.home.last_stdout)["excluded"] == ["dbo.u"]
    assert "Exempt, as a rule excludes them: dbo.u\nTables: 3." in pipe.home.piste("compare id=1")


@postgres
@pytest.mark.parametrize(("policy", "code"), [("stop", 78), ("suspend", 1)])
def test_a_repair_starts_a_failing_apply_once(pipe, policy, code):
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY, amount numeric); INSERT INTO dbo.t VALUES (1, 1.5)")
    pipe.target.run("CREATE TABLE dbo.t (id int PRIMARY KEY, amount float8)")
    pipe.prepare(ontableerror=policy)
    assert "column amount is double precision" in pipe.home.piste("validate", code=78)
    pipe.home.once("capture")
    log = pipe.home.spawn("compare", "piste", "compare", "id=1", "--repair").wait(code)
    assert log.count("applying after") == 1


@pytest.mark.slow
@on("postgres-snowflake")
def test_a_view_that_lacks_a_new_column_needs_waiting_for(pipe):
    pipe.source.run(KEYED)
    pipe.prepare({"ddlinclude": "dbo.%"}, applymode="staging")
    pipe.sync()
    merging = Merging(pipe.home, pipe.target)
    merging.call("merge")
    pipe.source.run("ALTER TABLE dbo.t ADD w int")
    pipe.sync()
    assert verdicts(pipe, code=75) == {"dbo.t": "waiting"}
    pipe.home.once("merge")
    verdicts(pipe, code=0)


@pytest.mark.slow
@postgres
def test_a_table_without_a_first_load_gets_a_warning_unless_that_is_meant(pipe):
    pipe.source.run(KEYED)
    pipe.prepare({"loadinclude": ""})
    warning = "no first load copies the earlier rows of dbo.t"
    assert warning in pipe.home.piste("validate")
    assert warning in pipe.sync() and warning in pipe.home.piste("status")
    pipe.alter("capture", startlsn="now")
    assert warning not in pipe.sync() + pipe.home.piste("validate")
    pipe.alter("capture", startlsn="", loadinclude="dbo.t")
    assert warning not in pipe.sync()
    pipe.assert_equal()


@on("mssql-postgres")
def test_lag_allows_for_the_sources_clock(pipe, tds):
    tds.server.clock_error = timedelta(hours=1)
    pipe.create("dbo.t", "id int PRIMARY KEY")
    pipe.prepare()
    _, apply = pipe.start()
    apply.stop()
    pipe.source.run("INSERT INTO dbo.t VALUES (1)")
    wait_for(lambda: 1 < pipe.home.status("apply")["lag_seconds"] < 600, "the lag to show", 20)


@on("mssql-postgres")
def test_a_backlog_from_before_summer_time_keeps_its_times(simple, tds):
    simple.source.run("INSERT INTO dbo.t VALUES (2, 'b')")
    committed = time.time()
    tds.server.summer_time_from = tds.server.now().clock + timedelta(seconds=1)
    tds.server.clock_error = timedelta(seconds=2)
    simple.home.once("capture")
    captured = datetime.fromisoformat(simple.home.dump("change")[-1]["time"])
    assert abs(captured.replace(tzinfo=UTC).timestamp() - committed) < 60


@postgres
def test_validate_finds_a_lost_slot_and_a_lost_trail(simple):
    shutil.move(end := simple.home.path("state/capture-1/trail/end"), saved := simple.home.folder / "end")
    assert "piste recover id=1" in simple.home.once("apply", code=65)
    assert "piste recover id=1" in simple.home.piste("validate process=apply id=1", code=65)
    shutil.move(saved, end)
    simple.source.run(f"SELECT pg_drop_replication_slot(slot_name) {SLOT}")
    follow(simple.home, simple.home.piste("validate", code=65), "reload")
    simple.sync()
    simple.assert_equal()


def second_source(pipe, new_database):
    other = new_database("postgres")
    other.run("CREATE TABLE dbo.t (id int PRIMARY KEY, v varchar(50)); INSERT INTO dbo.t VALUES (1, 'other')")
    pipe.home.piste("prepare database=source", **other.parameters)
    pipe.home.piste("prepare process=capture id=2 name=other dmlinclude=dbo.% loadinclude=%.%", **other.parameters)
    return other


@postgres
def test_two_applies_that_would_overwrite_each_other_are_refused(simple, new_database):
    second_source(simple, new_database)
    home, prepare = simple.home, "prepare process=apply id=2 capturename=other"
    assert "apply 1 writes dbo.t too" in home.piste(prepare, code=78, **simple.target.parameters)
    simple.target.create_schemas("other")
    home.piste(prepare, "map=1,rule=(%.%:other.%)", **simple.target.parameters)
    home.once("capture", 2), home.once("apply", 2)
    assert simple.target.rows("other.t") == [(1, "other")] and "too" not in home.piste("validate")

    home.piste("alter process=apply id=2 map=1")
    assert "apply 1 writes dbo.t too" in home.last_stderr
    assert "apply 2 writes dbo.t too" in home.piste("validate process=apply id=1")
    simple.sync()
    assert "apply 2 writes dbo.t too" in home.piste("status process=apply id=1")


@pytest.mark.slow
@postgres
def test_no_reload_erases_the_rows_of_another_apply_unasked(pipe, new_database):
    loaded(
        pipe,
        "CREATE TABLE dbo.t (id int PRIMARY KEY, v varchar(50)); INSERT INTO dbo.t VALUES (2, 'a')",
        {"mergetables": "dbo.t"},
    )
    second_source(pipe, new_database)
    home = pipe.home
    home.piste("prepare process=apply id=2 capturename=other mergetables=dbo.t", **pipe.target.parameters)
    home.once("capture", 2), home.once("apply", 2)
    home.piste("reload process=capture id=1 table=dbo.t")
    home.once("capture")
    log = home.once("apply", code=65)
    assert "could erase the rows that apply 2 writes" in log
    home.piste("reload process=capture id=1 table=dbo.t apply=1 option=A")
    pipe.sync()
    assert pipe.target.rows("dbo.t") == [(1, "other"), (2, "a")]


@on("mssql-postgres")
def test_snapshot_isolation_is_announced_and_can_be_left_off(pipe):
    home, source = pipe.home, pipe.source.parameters
    is_allowed = "SELECT snapshot_isolation_state FROM sys.databases WHERE name = DB_NAME()"
    pipe.create("dbo.t", "id int PRIMARY KEY")
    pipe.create("dbo.bag", "n int")
    pipe.source.run("INSERT INTO dbo.t VALUES (1); INSERT INTO dbo.bag VALUES (1)")
    capture = "prepare process=capture id=1 name=test dmlinclude=dbo.% loadinclude=%.% poolingdelay=0.1"
    assert "ALLOW_SNAPSHOT_ISOLATION" in home.piste(capture, preview=1, **source)
    home.piste("prepare database=source snapshotisolation=0", **source)
    home.piste(capture, **source)
    pipe.add_apply(1, pipe.target)
    assert "dbo.bag can be loaded only from a snapshot" in home.once("capture", code=78)
    home.once("apply")
    pipe.assert_equal()
    assert pipe.source.value(is_allowed) == 0
    home.piste("prepare database=source", **source)
    pipe.sync()
    pipe.assert_equal("dbo.bag")
    home.piste("remove process=capture id=1")
    home.piste("remove database=source", **source)
    assert "ALLOW_SNAPSHOT_ISOLATION OFF" in home.last_stderr


@postgres
def test_notes_of_drift_do_not_grow_without_end(simple):
    for number in range(40):
        simple.source.run(f"ALTER TABLE dbo.t ADD c{number} int")
    simple.sync()
    [notice] = simple.home.status("capture")["notices"]
    assert "c9 was added, and more." in notice


@every_target
def test_validate_has_the_target_try_the_sql_of_rules(pipe):
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY, v int); INSERT INTO dbo.t VALUES (1, 10)")
    pipe.prepare()
    rules = ['filter=1,rule=(dbo.t;INSERT;"{} > 50")', "map=1,rule=(dbo.t.NULL:dbo.t.w,type=int,value={} + 1)"]
    wrong, right = ([rule.format(column) for rule in rules] for column in ("nope", "v"))
    pipe.alter("apply", *wrong)
    problems = pipe.home.piste("validate", code=78)
    assert "the filter on dbo.t" in problems and "a rule's value for dbo.t" in problems
    pipe.alter("apply", *right)
    assert "Warning" not in pipe.home.piste("validate process=apply")
    pipe.sync()
    assert pipe.target.rows("dbo.t") == [(1, 10, 11)]
    pipe.alter("apply", wrong[0])
    assert "Warning: the filter on dbo.t" in pipe.home.piste("validate")
