"""What the merge controller's passes and its tasks do, on tables that another loader fills."""

import re

import pytest
import snowflake.connector

from harness.merging import DEFINITION, tasks
from harness.system import wait_for
from standins.snowflake.errors import Refusal


def test_the_view_is_current_and_the_task_merges_on_schedule(m, clock, edge):
    m.create(merge_schedule_time=10, merge_schedule_type="Minutes", warehouse="merges")
    assert [m.names(kind) for kind in ("TABLES", "STREAMS", "VIEWS", "TASKS")] == [
        ["T", "T_MERGE"],
        ["T_STREAM"],
        ["T_VIEW"],
        ["T_TASK"],
    ]
    assert m.snowflake.run("DESCRIBE TABLE dbo.t_merge")[0][-1] == "it's the key; --"
    m.stage((1, "a", 1, "I"), (2, "b", 1, " "), (1, "c", 2, "U"))
    clock.advance(minutes=9)
    assert (m.rows("t_view"), m.rows("t_merge"), m.look()["merges"][0]["pending_rows"]) == ([(1, "c"), (2, "b")], [], 3)
    clock.advance(minutes=1)
    m.stage((2, None, 3, "D"), (1, "d", 3, "U"), (3, "e", 3, "I"))
    assert (m.rows("t_view"), m.rows("t_merge")) == ([(1, "d"), (3, "e")], [(1, "c"), (2, "b")])
    clock.advance(minutes=10)
    clock.advance(minutes=10)
    task, status = tasks(edge)["T_TASK"], m.look()["merges"][0]
    assert ([outcome for _, outcome in task.history], task.warehouse) == (
        ["SUCCEEDED", "SUCCEEDED", "SKIPPED"],
        "MERGES",
    )
    assert [(s["trigger"], s["inserted"], s["updated"], s["deleted"]) for s in m.stats()] == [
        ("schedule", 1, 1, 1),
        ("schedule", 2, 0, 0),
    ]
    assert status["pending_rows"] == 0 and status["last_merge"] in m.home.piste("status")


def test_only_merges_and_housekeeping_wake_the_warehouse(m, edge):
    m.create(delta_size_merge=True, delta_size=3)
    m.look()
    m.stage((1, "a", 1, "I"), (2, "b", 1, "I"))
    edge.statements.clear()
    assert m.look()["merges"][0]["pending_rows"] == 2
    m.call("deploy")
    assert edge.statements and not [statement.sql for statement in edge.statements if statement.used_warehouse]


def test_a_pass_sends_no_more_statements_for_more_tables(m, edge):
    def statements_of_a_pass():
        m.look()
        edge.statements.clear()
        m.look()
        return [sql for sql, _ in edge.statements if sql.startswith(("SHOW", "DESCRIBE"))]

    m.create()
    of_one_table = statements_of_a_pass()
    m.create("u")
    assert len(of_one_table) == len(statements_of_a_pass()) == 6


@pytest.mark.slow
def test_the_controller_merges_by_delta_size_as_soon_as_that_is_set(m):
    m.create(controller_period_seconds=3600)
    m.stage((1, "a", 1, "I"), (2, "b", 1, "I"))
    m.home.start("merge")
    wait_for(lambda: m.home.status("merge")["merges"], "the first look")
    m.set(controller_period_seconds=1, delta_size_merge="on", delta_size=3)
    m.stage((3, "c", 1, "I"))
    assert [(s["trigger"], s["inserted"]) for s in wait_for(m.stats, "a merge")] == [("delta_size", 3)]
    assert m.home.status("merge")["healthy"]


@pytest.mark.slow
@pytest.mark.parametrize("stream", ["sound", "lost"])
def test_a_table_that_is_altered_under_a_merge_needs_no_operator(m, edge, stream):
    m.create(delta_size_merge="on", delta_size=1)
    m.stage((1, "a", 1, "I"))
    if stream == "lost":
        m.snowflake.run("DROP STREAM dbo.t_stream")
    alterations = ["ALTER TABLE dbo.t DROP COLUMN v"]
    edge.before = lambda sql: alterations and sql.startswith("EXECUTE IMMEDIATE") and m.snowflake.run(alterations.pop())
    look = m.look(code=75)
    assert "DBO.T was altered meanwhile" in str(look["notices"]) and not look["problems"]
    assert not m.look()["notices"]
    assert m.rows("t_merge", "id") == [(1,)]


@pytest.mark.slow
def test_the_controller_keeps_to_each_sources_period_and_to_the_switch(m):
    m.create(controller_period_seconds=3600, delta_size_merge=True, delta_size=1)
    m.home.merge(f"create_db {m.database}_2")
    m.home.merge(f"register-source {m.database}_2 quick")
    m.home.merge(
        f"update_merge {m.database}_2.quick",
        {"controller_period_seconds": 1, "delta_size": 1, "delta_size_merge": False},
    )
    m.home.merge(f"create-table {m.database}_2 quick t", DEFINITION)
    m.home.start("merge")

    def pending():
        return [table["pending_rows"] for table in m.home.status("merge")["merges"]]

    wait_for(lambda: pending() == [0, 0], "the first look")
    m.stage((1, "a", 1, "I"))
    for count in (1, 2):
        m.snowflake.run(f"INSERT INTO {m.database}_2.quick.t SELECT * FROM {m.database}.dbo.t")
        wait_for(lambda count=count: pending() == [0, count], "a look at the quick source")
    assert m.rows("t_merge") == m.snowflake.run(f"SELECT * FROM {m.database}_2.quick.t_merge") == []
    m.home.close()
    m.home.merge(f"delete_db {m.database}_2 --yes")


def test_the_controller_finds_and_follows_tables_and_refuses_keyless_ones(m):
    m.set(
        metadata_timestamp_field="seq",
        metadata_change_field="op",
        insert_flag="c, r",
        update_flag="u",
        delete_flag="d,<empty>",
    )
    for table, key in (("t", "PRIMARY KEY"), ("loose", "")):
        m.snowflake.run(f"CREATE TABLE dbo.{table} (id int {key}, v varchar, seq int, op varchar)")
    m.snowflake.run("CREATE TABLE dbo.unrelated (id int)")
    m.snowflake.run("INSERT INTO dbo.t VALUES (1, 'a', 1, 'r'), (2, 'b', 2, 'c'), (2, NULL, 3, ' '), (1, 'c', 4, 'u')")
    assert [problem.split(" has no key")[0] for problem in m.look(code=78)["problems"]] == [f"{m.database}.DBO.LOOSE"]
    m.snowflake.run("DROP TABLE dbo.loose")
    m.snowflake.run("ALTER TABLE dbo.t ADD COLUMN w int")
    m.snowflake.run("INSERT INTO dbo.t VALUES (3, 'd', 5, 'c', 9)")
    m.look()
    assert (m.rows("t_view", "id", "v", "w"), m.names("VIEWS")) == ([(1, "c", None), (3, "d", 9)], ["T_VIEW"])


@pytest.mark.slow
def test_an_unknown_flag_is_reported_and_kept(m, clock):
    m.create(clean_up_staging=True)
    m.stage((1, "a", 1, "I"), (2, "b", 1, "X"))
    assert "1 rows of DWH.DBO.T have an unknown flag" in m.call("merge", code=65)
    assert "unknown flag" in m.look(code=65)["problems"][0] and m.stats()[0]["rejected"] == 1
    assert m.rows("t") == [(2, "b")]
    m.set(insert_flag="I,X")
    m.call("deploy")
    m.call("merge")
    assert m.rows("t_merge") == [(1, "a"), (2, "b")]


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["stale", "dropped", "merge table dropped"])
def test_a_lost_stream_is_recovered_from_staging(m, clock, loss):
    m.create()
    m.stage((1, "a", 1, "I"), (2, "b", 1, "I"))
    m.call("merge")
    m.call("suspend-merge")
    m.stage((2, None, 2, "D"), (3, "c", 2, "I"))
    clock.advance(days=15) if loss == "stale" else m.snowflake.run(
        "DROP STREAM dbo.t_stream" if loss == "dropped" else "DROP TABLE dbo.t_merge"
    )
    with pytest.raises(snowflake.connector.Error):
        m.rows("t_view")
    assert "is recovered from" in m.home.once("merge")
    m.call("merge")
    assert m.rows("t_view") == m.rows("t_merge") == [(1, "a"), (3, "c")]


@pytest.mark.slow
def test_the_view_is_current_over_a_new_stream_and_reading_it_takes_nothing(m):
    m.create()
    m.stage((1, "before", 1, "I"))
    m.call("drop-streams")
    m.call("deploy")
    m.stage((2, "after", 2, "I"))
    m.snowflake.run("CREATE TABLE dbo.model (id int, v varchar(10))")
    m.snowflake.run("INSERT INTO dbo.model SELECT id, v FROM dbo.t_view")
    m.call("merge")
    assert m.rows("model") == m.rows("t_merge") == [(1, "before"), (2, "after")]
    assert [merge["trigger"] for merge in m.stats()] == ["manual", "deploy"]


def test_a_refused_view_leaves_the_task_to_merge(m, clock, edge):
    def refuse_views(sql):
        if re.match(r"CREATE (OR REPLACE )?VIEW", sql):
            raise Refusal("000002", "Unsupported feature 'CHANGES'.", "0A000")

    edge.before = refuse_views
    with pytest.raises(AssertionError, match="Unsupported feature"):
        m.create(merge_schedule_time=10, merge_schedule_type="Minutes")
    m.stage((1, "a", 1, "I"))
    clock.advance(minutes=10)
    assert m.rows("t_merge") == [(1, "a")]


def test_a_view_that_stays_refused_does_not_restart_the_schedule(m, clock, edge):
    def refuse_views(sql):
        if re.match(r"CREATE (OR REPLACE )?VIEW", sql):
            raise Refusal("003001", "Insufficient privileges to operate on schema 'DBO'", "42501")

    m.create(merge_schedule_time=10, merge_schedule_type="Minutes")
    m.snowflake.run("DROP VIEW dbo.t_view")
    edge.before = refuse_views
    m.stage((1, "a", 1, "I"))
    for _ in range(2):
        m.look(code=78)
        clock.advance(minutes=6)
    assert m.rows("t_merge") == [(1, "a")]


def test_a_scheduled_merge_may_take_a_day(m, edge):
    m.create()
    assert tasks(edge)["T_TASK"].timeout_ms == 24 * 3_600_000
