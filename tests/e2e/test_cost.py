"""What is sent to Snowflake, and when."""

import pytest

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


def test_a_change_arrives_when_flushinterval_has_passed(simple):
    assert "awake for 24 hours a day" in simple.home.piste("alter process=apply id=1 flushinterval=1")
    simple.start()
    simple.source.run("UPDATE dbo.t SET v = 'b'")
    simple.wait_until_equal()
