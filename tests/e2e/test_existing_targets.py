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


def narrowed_later(pipe, source_type, target_type, **apply):
    pipe.create("dbo.t", f"id int PRIMARY KEY, v {source_type}")
    pipe.prepare(**apply)
    pipe.sync()
    pipe.target.run(f"ALTER TABLE dbo.t ALTER v TYPE {target_type}")


@postgres
def test_a_running_apply_warns_of_a_column_that_has_come_to_round(pipe):
    narrowed_later(pipe, "interval", "interval(0)")
    pipe.source.run("INSERT INTO dbo.t VALUES (1, '2 s')")
    assert "column v is interval(0), which would change values that need interval" in pipe.sync()
    pipe.assert_equal()


@pytest.mark.slow
@postgres
@pytest.mark.parametrize(
    ("source_type", "target_type", "fits", "unfit"),
    [
        ("varchar(9)[]", "varchar(2)[]", "{ab}", "{abc}"),
        ("varchar(9)[]", "varchar(2)[]", "{ab}", '{"ab "}'),
        ("char(9)[]", "char(2)[]", "{ab}", "{abc}"),
        ("text[]", "char(2)[]", "{ab}", "{abc}"),
        ("varbit(9)", "varbit(2)", "10", "101"),
        ("varbit(9)[]", "bit(2)[]", "{10}", "{1}"),
    ],
)
def test_a_few_values_are_not_cut_to_a_length_that_only_the_server_checks(pipe, source_type, target_type, fits, unfit):
    narrowed_later(pipe, source_type, target_type, onbadvalue="log")
    pipe.source.run(f"INSERT INTO dbo.t VALUES (1, '{fits}'), (2, '{unfit}'), (3, '{fits}')")
    pipe.sync()
    pipe.source.run(f"UPDATE dbo.t SET v = '{unfit}' WHERE id = 3")
    pipe.sync()
    assert pipe.target.run("SELECT id, v::text FROM dbo.t ORDER BY id") == [(1, fits), (3, fits)]
    assert pipe.exceptions("row_key") == [("id=2",), ("id=3",)]


@pytest.mark.slow
@postgres
def test_a_key_that_is_too_long_does_no_harm_outside_the_subset(pipe):
    pipe.source.run(
        "CREATE TABLE dbo.t (id varbit(9) PRIMARY KEY, v int); INSERT INTO dbo.t VALUES ('10', 1), ('111', -1)"
    )
    pipe.target.run("CREATE TABLE dbo.t (id varbit(2) PRIMARY KEY, v int)")
    pipe.prepare(subset='1,rule=(dbo.t;"v > 0")')
    pipe.sync()
    pipe.source.run("UPDATE dbo.t SET v = v * 2")
    pipe.sync()
    assert pipe.target.run("SELECT id::text, v FROM dbo.t") == [("10", 2)]


@pytest.mark.slow
@postgres
def test_a_published_table_that_is_without_its_key_names_the_remedy(pipe):
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY, v int NOT NULL); INSERT INTO dbo.t VALUES (1, 2)")
    pipe.target.run("CREATE PUBLICATION everything FOR ALL TABLES")
    pipe.prepare({"ddlinclude": "dbo.%"})
    pipe.sync()
    pipe.source.run("ALTER TABLE dbo.t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (v, id)")
    pipe.home.once("capture")
    assert "REPLICA IDENTITY FULL" in pipe.home.once("apply", code=65)
    pipe.target.run("ALTER TABLE dbo.t REPLICA IDENTITY FULL")
    pipe.home.piste("resume id=1")
    pipe.sync()
    pipe.assert_equal()
    key = "SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = 'dbo.t'::regclass AND contype = 'p'"
    assert pipe.target.value(key) == "PRIMARY KEY (v, id)"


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
