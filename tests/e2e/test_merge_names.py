"""An apply leaves the merge controller's objects alone when a source table has the name of one."""

import pytest

from harness.matrix import on
from harness.merging import Merging

pytestmark = [pytest.mark.slow, on("postgres-snowflake")]


def merged_table(pipe):
    pipe.create("dbo.t", "id int PRIMARY KEY, v varchar(10)")
    pipe.source.run("INSERT INTO dbo.t VALUES (1, 'own')")
    pipe.prepare({"ddlinclude": "dbo.%"}, applymode="staging")
    pipe.sync()
    m = Merging(pipe.home, pipe.target)
    m.look()
    return m


def collide(pipe, name):
    """dbo.t is merged, and then the source gets a table of this name."""
    m = merged_table(pipe)
    pipe.source.run(f"CREATE TABLE {name} (id int PRIMARY KEY, v varchar(10)); INSERT INTO {name} VALUES (7, 'other')")
    assert_refused(pipe)
    return m


def assert_refused(pipe):
    pipe.home.once("capture")
    assert "belongs to the merge controller" in pipe.home.once("apply", code=65)


@pytest.mark.parametrize("name", ["dbo.t_merge", "dbo.t_view"])
def test_a_reload_replaces_no_object_of_the_controller_and_a_rule_helps(pipe, name):
    m = collide(pipe, name)
    pipe.home.piste(f"reload process=capture id=1 table={name} option=R")
    assert_refused(pipe)
    assert m.rows("t_view") == [(1, "own")]

    pipe.alter("apply", f"map=1,rule=({name}:dbo.other)")
    pipe.home.piste(f"reload process=capture id=1 table={name}")
    pipe.sync()
    m.look()
    assert (m.rows("t_view"), m.rows("other_view")) == ([(1, "own")], [(7, "other")])


def test_another_suffix_frees_the_name(pipe):
    m = collide(pipe, "dbo.t_merge")
    m.set(historical_tab_suffix="_rows")
    m.call("deploy")
    pipe.home.piste("resume id=1")
    pipe.sync()
    m.look()
    assert (m.rows("t_view"), m.rows("t_merge_view")) == ([(1, "own")], [(7, "other")])


@pytest.mark.parametrize(("name", "setting"), [("t_merge", "historical_tab_suffix"), ("t_stream", "stream_suffix")])
def test_another_suffix_lets_a_table_take_the_name_of_its_own_object(pipe, name, setting):
    m = merged_table(pipe)
    pipe.source.run(f"ALTER TABLE dbo.t RENAME TO {name}; ALTER TABLE dbo.{name} ADD n int")
    pipe.source.run(f"INSERT INTO dbo.{name} VALUES (2, 'new', 5)")
    assert_refused(pipe)
    m.set(**{setting: "_other"})
    m.call("deploy")
    pipe.home.piste("resume id=1")
    pipe.sync()
    m.look()
    assert m.rows(f"{name}_view", "id", "v", "n") == [(1, "own", None), (2, "new", 5)]


def test_ddl_on_the_source_table_does_not_reach_the_merge_table(pipe):
    m = collide(pipe, "dbo.t_merge")
    pipe.source.run("ALTER TABLE dbo.t_merge DROP v; DROP TABLE dbo.t_merge")
    pipe.home.once("capture")
    pipe.home.piste("resume id=1")
    pipe.home.start("apply", 1, "--once").process.wait(60)
    assert m.rows("t_merge") == [(1, "own")]


def test_an_apply_goes_on_writing_a_former_merge_table(simple):
    simple.target.run("""ALTER TABLE dbo.t SET COMMENT = '{"piste":1,"of":"OLD"}'""")
    simple.source.run("UPDATE dbo.t SET v = 'b'")
    simple.sync()
    simple.assert_equal()
