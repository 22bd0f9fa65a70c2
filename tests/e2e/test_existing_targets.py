"""Tables that a PostgreSQL target has already, or that something else writes too."""

import pytest

from harness.matrix import postgres
from harness.pipeline import Pipeline


@postgres
@pytest.mark.parametrize("key", ["PRIMARY KEY DEFERRABLE", ""])
@pytest.mark.parametrize("other_change", ["", "DELETE FROM dbo.t WHERE id = 0"])
def test_a_key_that_the_target_does_not_check_is_not_doubled(pipe, key, other_change):
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY, v text); INSERT INTO dbo.t VALUES (0, 'a')")
    pipe.target.run(f"CREATE TABLE dbo.t (id int {key}, v text)")
    pipe.prepare()
    pipe.sync()
    pipe.target.run("INSERT INTO dbo.t VALUES (7, 'foreign')")
    pipe.source.run(f"INSERT INTO dbo.t SELECT n, 'new' FROM generate_series(1, 700) n; {other_change}")
    pipe.sync()
    pipe.assert_equal()
    assert pipe.exceptions("operation") == [("INSERT",)]


@postgres
def test_a_column_that_would_round_the_elements_of_an_array_is_refused(pipe):
    pipe.source.run(
        "CREATE TABLE dbo.t (id int PRIMARY KEY, v numeric(9,3)[]); INSERT INTO dbo.t VALUES (1, '{1.255}')"
    )
    pipe.target.run("CREATE TABLE dbo.t (id int PRIMARY KEY, v numeric(9,1)[])")
    pipe.prepare()
    assert "column v is numeric(9,1)[], which would change values" in pipe.home.piste("validate", code=78)
    pipe.home.once("capture")
    assert "would change values" in pipe.home.once("apply", code=78)
    assert pipe.target.rows("dbo.t") == []


@pytest.mark.slow
@postgres
def test_a_drop_spares_a_table_that_another_apply_writes(pipe, new_database):
    home = pipe.home
    second = Pipeline(home, new_database("postgres"), pipe.target)
    for id, one in enumerate((pipe, second), start=1):
        one.source.run(f"CREATE TABLE dbo.t (id int PRIMARY KEY); INSERT INTO dbo.t VALUES ({id})")
        home.piste("init --yes", source=one.source.url(), target=one.target.url(), mergetables="dbo.t")
        home.once("capture", id)
        home.once("apply", id)
    second.source.run("DROP TABLE dbo.t")
    home.once("capture", 2)
    assert "apply 1 writes dbo.t too" in home.once("apply", 2, code=65)
    home.piste("alter process=apply id=2 ddldrop=dbo.t:keep")
    home.piste("resume id=2")
    home.once("apply", 2)
    assert pipe.target.rows("dbo.t") == [(1,), (2,)]
