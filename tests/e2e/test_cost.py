"""What is sent to Snowflake, and when."""

import time

import pytest

from harness.remedies import follow
from harness.samples import numbers
from harness.system import wait_for


def sent(edge, *starts):
    return [sql for sql, _ in edge.statements if sql.startswith(starts)]


def wait_for_polls(tds, count):
    tds.statements.clear()
    wait_for(lambda: sum(sql.startswith("SELECT TOP (10000)") for sql in tds.statements) >= count, f"{count} polls")


@pytest.fixture
def fifty(pipe, tds, edge):
    for n in range(50):
        pipe.source.run(f"CREATE TABLE dbo.t{n} (id int PRIMARY KEY, v int); INSERT dbo.t{n} VALUES (1, 0), (2, 0)")
    pipe.prepare({"poolingdelay": 0.01}, pollingdelay=0.01)
    pipe.sync()
    edge.statements.clear()
    return pipe


@pytest.mark.slow
def test_idle_needs_no_warehouse(fifty, tds, edge):
    fifty.sync()
    _, apply = fifty.start()
    wait_for_polls(tds, 100)
    apply.stop()
    assert [sql for sql, used_warehouse in edge.statements if used_warehouse] == []


@pytest.mark.slow
def test_one_change_costs_one_statement_on_its_table(fifty, edge):
    fifty.start()
    for value in (1, 2):
        edge.statements.clear()
        fifty.source.run(f"UPDATE dbo.t7 SET v = {value} WHERE id = 2")
        fifty.wait_until_equal("dbo.t7")
        wait_for(lambda: edge.statements[-1].sql == "COMMIT", "the commit to be logged")
    assert [sql.split()[0] for sql, _ in edge.statements] == ["BEGIN", "UPDATE", "MERGE", "UPDATE", "COMMIT"]
    assert """T."ID" BETWEEN '2'::NUMBER(10,0) AND '2'::NUMBER(10,0)""" in sent(edge, "MERGE")[0]


@pytest.mark.parametrize(("threshold", "rows", "files"), [(10, 9, 0), (10, 10, 1), (0, 3000, 0), (10, 3000, 1)])
def test_bulkthreshold_decides_between_values_and_files(simple, edge, threshold, rows, files):
    simple.home.piste(f"alter process=apply id=1 bulkthreshold={threshold}")
    simple.source.run(f"INSERT dbo.t SELECT n, 'v' FROM {numbers(rows, 2)}")
    simple.sync()
    assert (len(sent(edge, "COPY")), sent(edge, "MERGE")) == (files, [])
    simple.assert_equal()


@pytest.mark.parametrize(
    ("tuning", "merges"), [("", 1), ("readbytes=1", 1), ("flushbytes=0", 1), ("readbytes=1 flushbytes=0", 5)]
)
def test_a_backlog_is_netted_up_to_flushbytes(simple, edge, tuning, merges):
    simple.home.piste(f"alter process=apply id=1 {tuning}")
    for value in range(5):
        simple.source.run(f"UPDATE dbo.t SET v = '{value}'")
    simple.sync()
    assert len(sent(edge, "MERGE")) == merges
    simple.assert_equal()


@pytest.mark.slow
def test_flushinterval_holds_changes_back_until_flushbytes(simple, tds, edge):
    assert (
        simple.home.json("alter process=apply id=1 flushinterval=3600 flushbytes=5000")["warehouse_hours_per_day"]
        == 0.4
    )
    simple.start()
    simple.source.run("UPDATE dbo.t SET v = 'held'")
    wait_for(lambda: simple.home.status("apply")["lag_seconds"] > 1.5, "lag")
    assert simple.target.rows("dbo.t") == [(1, "a")]
    simple.source.run(f"INSERT dbo.t SELECT n, 'v' FROM {numbers(500, 2)}")
    simple.wait_until_equal()


@pytest.mark.slow
def test_a_change_arrives_when_flushinterval_has_passed(simple):
    assert "awake for 24 hours a day" in simple.home.piste("alter process=apply id=1 flushinterval=1")
    simple.start()
    simple.source.run("UPDATE dbo.t SET v = 'b'")
    simple.wait_until_equal()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tuning", "rows", "files"), [("", 1000, 0), ("chunkbytes=5000", 1000, 1), ("chunkrows=999", 1000, 1)]
)
def test_a_change_is_one_merge_over_values_if_they_fit_and_else_over_files(simple, edge, tuning, rows, files):
    simple.home.piste(f"alter process=apply id=1 {tuning}")
    simple.source.run(f"UPDATE dbo.t SET v = 'b'; INSERT dbo.t SELECT n, 'v' FROM {numbers(rows - 1, 2)}")
    edge.statements.clear()
    simple.sync()
    simple.assert_equal()
    (merge,) = sent(edge, "MERGE", "COPY", "INSERT", "TRUNCATE", "CREATE")
    assert len(sent(edge, "PUT")) == files == merge.count("FROM '@")


@pytest.mark.slow
def test_a_missing_file_is_noticed_also_where_a_merge_may_change_nothing(pipe, edge):
    """In a table that piste has not loaded, a row that comes and goes is deleted if it is there."""
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY)")
    pipe.prepare({"loadinclude": ""}, bulkthreshold=1)
    pipe.sync()
    pipe.target.run("INSERT INTO dbo.t VALUES (1)")
    pipe.source.run("INSERT dbo.t VALUES (1); DELETE dbo.t")
    losses = [edge.account.stages["DWH", "PISTE", "FILES"].files.clear]
    edge.before = lambda sql: sql.startswith("MERGE") and losses and losses.pop()()
    assert "0 rows arrived instead of 1" in pipe.sync()
    pipe.assert_equal()


@pytest.mark.slow
def test_the_stage_of_an_earlier_release_is_read_by_copy_until_it_is_prepared_again(simple, edge):
    edge.account.stages["DWH", "PISTE", "FILES"].format_type = "CSV"
    simple.alter("apply", bulkthreshold=1)
    for value, verbs in [("b", ["TRUNCATE", "COPY", "MERGE"]), ("c", ["MERGE"])]:
        edge.statements.clear()
        simple.source.run(f"UPDATE dbo.t SET v = '{value}'")
        log = simple.sync()
        simple.assert_equal()
        assert [sql.split()[0] for sql in sent(edge, "TRUNCATE", "COPY", "MERGE")] == verbs
        if value == "b":
            follow(simple.home, log, "prepare", *(f"{name}={text}" for name, text in simple.target.parameters.items()))


@pytest.mark.slow
@pytest.mark.parametrize("auto_suspend", [300, 5, None])
def test_report_shows_the_statements_and_the_time_awake(simple, edge, auto_suspend):
    edge.account.auto_suspend = auto_suspend
    simple.source.run("UPDATE dbo.t SET v = 'b'")
    edge.statements.clear()
    began = time.monotonic()
    simple.sync()
    took = time.monotonic() - began
    used = simple.home.json("report process=apply id=1")["processes"][0]["warehouse"]
    statements = [statement for statement in edge.statements if statement.sql != "ROLLBACK"]
    writes = [sql for sql, used_warehouse in statements if used_warehouse and not sql.startswith("SELECT")]
    assert (used["statements"], used["warehouse_statements"], used["wakes"]) == (len(statements), len(writes), 1)
    least = max(60, auto_suspend or 0)
    assert least <= used["awake_seconds"] <= least + took and used["auto_suspend_seconds"] == auto_suspend
    assert f"has sent {len(statements)} statements" in simple.home.piste("report")
    simple.sync()
    assert "none has woken the warehouse" in simple.home.piste("report")
