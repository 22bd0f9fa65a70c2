"""A merge table is carried along with its staging table, or piste says that the table needs a reload."""

import re
import shutil

import pytest

from harness.matrix import on
from harness.merging import Merging

ROWS = [(1, "a"), (2, "b")]


def clean_up(m):
    """The harness stages its rows with times that are long past."""
    m.look()
    m.set(clean_up_staging=True)
    assert "merged rows" in m.home.merge("housekeeping")


def create_with_rows(m, table="a", token="1", rows=ROWS):
    m.create_as_apply(table, token)
    m.append(*(("I", None, id, id, v) for id, v in rows), table=table)


def lose_the_state(m):
    shutil.rmtree(m.home.path("state/merge-1"))


@pytest.mark.slow
@pytest.mark.parametrize("state", ["kept", "lost"])
@pytest.mark.parametrize("new_name", ["dbo.b", "arch.a", "zed.a"])
def test_a_renamed_table_takes_its_merge_table_and_its_suspension_along(m, edge, new_name, state):
    schema, table = new_name.split(".")
    m.home.merge("register-source", m.database, schema)
    create_with_rows(m)
    clean_up(m)
    m.call("suspend-merge", "a")
    if state == "lost":
        lose_the_state(m)
    m.snowflake.run(f"ALTER TABLE dbo.a RENAME TO {new_name}")
    status = m.look()
    assert (m.rows(f"{new_name}_view"), status["problems"], status["notices"]) == (ROWS, [], [])
    assert [(name[-1], task.due) for name, task in edge.account.tasks.items()] == [(f"{table.upper()}_TASK", None)]
    assert [name for name in m.names("TABLES") + m.names("VIEWS") if name.startswith("A_")] == []


@pytest.mark.slow
def test_a_table_outside_the_sources_keeps_its_backup_until_it_is_registered(m, snowflake_standin):
    m.snowflake.create_schemas("arch")
    create_with_rows(m)
    create_with_rows(m, "dropped", "2")
    clean_up(m)
    m.snowflake.run("ALTER TABLE dbo.a RENAME TO arch.b")
    m.snowflake.run("DROP TABLE dbo.dropped")
    status = m.look(code=78)
    [problem], [notice] = status["problems"], status["notices"]
    assert "DBO.A has moved to DWH.ARCH.B" in problem
    assert "DBO.DROPPED is gone" in notice and "expires at the age of 30 days" in notice

    lose_the_state(m)
    create_with_rows(m, "other", "3")
    snowflake_standin.scheduler.advance(days=31)
    assert m.look(code=78)["problems"] == [problem]
    assert (len(m.backups("a")), m.backups("dropped")) == (1, [])
    m.home.merge(re.search(r"register-source \w+ \w+", problem)[0])
    assert (m.look()["notices"], m.rows("arch.b_view"), m.backups("a")) == ([], ROWS, [])


@pytest.mark.slow
def test_tables_that_swap_names_while_the_state_is_lost_keep_their_rows(m):
    create_with_rows(m)
    create_with_rows(m, "b", "2", [(3, "c")])
    clean_up(m)
    lose_the_state(m)
    for old, new in ("ax", "ba", "xb"):
        m.snowflake.run(f"ALTER TABLE dbo.{old} RENAME TO dbo.{new}")
    m.look()
    assert (m.rows("a_view"), m.rows("b_view")) == ([(3, "c")], ROWS)


@pytest.mark.slow
def test_a_copy_of_a_staging_table_leaves_the_original_its_merge_table(m):
    create_with_rows(m)
    clean_up(m)
    m.create_as_apply("copy")
    m.look()
    assert (m.rows("a_view"), m.rows("copy_view")) == (ROWS, [])


@pytest.mark.slow
def test_a_merge_table_without_a_staging_table_is_mentioned(m):
    create_with_rows(m)
    m.look()
    lose_the_state(m)
    m.snowflake.run("DROP TABLE dbo.a")
    [notice] = m.look()["notices"]
    assert "DBO.A_MERGE is no longer merged" in notice


@pytest.mark.slow
def test_a_cleanup_that_left_no_note_is_noticed(m):
    create_with_rows(m)
    m.look()
    m.snowflake.run("DELETE FROM dbo.a")
    m.set(clean_up_staging=True)
    m.home.merge("housekeeping")
    m.snowflake.run("DROP TABLE dbo.a_merge")
    assert "DBO.A needs a reload" in m.look(code=65)["problems"][0]


@pytest.mark.slow
def test_a_cleanup_that_removes_nothing_leaves_the_merge_table_recoverable(m):
    m.order *= 5
    create_with_rows(m)
    m.look()
    m.set(clean_up_staging=True)
    m.home.merge("housekeeping")
    m.snowflake.run("DROP TABLE dbo.a_merge")
    assert (m.look()["problems"], m.rows("a_view")) == ([], ROWS)


@pytest.mark.slow
@on("postgres-snowflake")
@pytest.mark.parametrize("loss", ["dropped merge table", "truncate-table"])
def test_missing_rows_are_a_problem_until_the_advised_reload(pipe, snowflake_standin, loss):
    pipe.create("dbo.t", "id int PRIMARY KEY, v varchar(10)")
    pipe.source.run("INSERT INTO dbo.t VALUES (1, 'a'), (2, 'b')")
    pipe.prepare(applymode="staging")
    pipe.sync()
    m = Merging(pipe.home, pipe.target)
    m.look()
    if loss == "truncate-table":
        m.call("truncate-table", "t")
        assert "needs a reload" in m.home.last_stderr
    else:
        snowflake_standin.scheduler.advance(days=31)
        clean_up(m)
        m.snowflake.run("DROP TABLE dbo.t_merge")
    m.look(code=65)
    pipe.source.run("INSERT INTO dbo.t VALUES (3, 'c')")
    pipe.sync()
    lose_the_state(m)
    [problem] = m.look(code=65)["problems"]

    [reload] = re.findall(r"Run piste (reload [^,]+),", problem)
    m.home.piste(reload)
    pipe.sync()
    assert (m.look()["problems"], m.rows("t_view")) == ([], pipe.source.rows("dbo.t"))
    m.call("merge")
    assert m.rows("t_merge") == [*ROWS, (3, "c")]


@pytest.mark.slow
def test_another_writer_is_told_to_send_its_rows_again_and_keeps_its_comment(m):
    m.create()
    m.snowflake.run("ALTER TABLE dbo.t SET COMMENT = 'Ours.'")
    m.stage((1, "a", 1, "I"), (2, "b", 1, "I"))
    m.call("merge")
    clean_up(m)
    m.snowflake.run("DROP TABLE dbo.t_merge")
    [problem] = m.look(code=65)["problems"]

    [command] = re.findall(r"Run piste-merge --id 1 ([^,]+),", problem)
    m.home.merge(command)
    m.stage((1, "a", 2, "I"), (2, "b", 2, "I"))
    assert (m.look()["problems"], m.rows("t_view")) == ([], ROWS)
    assert "Ours." in m.snowflake.run("SHOW TABLES LIKE 't' IN SCHEMA dbo")[0]


@pytest.mark.slow
def test_a_table_that_its_apply_creates_anew_stays_suspended(m):
    create_with_rows(m)
    m.look()
    m.call("suspend-merge", "a")
    m.snowflake.run("DROP TABLE dbo.a")
    create_with_rows(m, token="2")
    m.snowflake.run("ALTER TABLE dbo.a RENAME COLUMN piste_shape_1 TO piste_shape_2")
    assert [table["suspended"] for table in m.look()["merges"]] == [True]
