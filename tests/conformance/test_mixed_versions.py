"""A source and a target on the oldest and the newest supported versions."""

from decimal import Decimal

import pytest

from harness.pipeline import Pipeline


@pytest.fixture
def between(own_server, home):
    def pipeline(*versions):
        source, target = (own_server(version).create_database("app") for version in versions)
        for database in (source, target):
            database.create_schemas("dbo")
        return Pipeline(home, source, target)

    return pipeline


def test_a_negative_scale_reaches_a_version_that_has_none(between):
    pipe = between(18, 14)
    pipe.source.run("""
        CREATE TABLE dbo.rounded (id int PRIMARY KEY, v numeric(5,-2));
        INSERT INTO dbo.rounded VALUES (1, 9999900), (2, -149), (3, NULL);
        CREATE TABLE dbo.t (id int PRIMARY KEY); INSERT INTO dbo.t VALUES (1)""")
    pipe.prepare()
    pipe.sync()
    pipe.source.run("INSERT INTO dbo.rounded VALUES (4, -9999900); UPDATE dbo.rounded SET v = 1250 WHERE id = 3")
    pipe.source.run("INSERT INTO dbo.t VALUES (2)")
    pipe.sync()
    assert pipe.target.rows("dbo.rounded") == list(enumerate(map(Decimal, (9999900, -100, 1300, -9999900)), 1))
    pipe.assert_equal("dbo.rounded", "dbo.t")
    assert pipe.home.json("compare id=1")["equal"]


@pytest.mark.short
@pytest.mark.parametrize("versions", [(14, 18), (18, 14)], ids=["14-18", "18-14"])
def test_a_stored_generated_column_is_generated_in_the_target(between, versions):
    pipe = between(*versions)
    pipe.create("dbo.t", "id int PRIMARY KEY, twice int GENERATED ALWAYS AS (2 * v) STORED, v int")
    pipe.source.run("INSERT INTO dbo.t (id, v) VALUES (1, 1), (2, NULL)")
    pipe.prepare()
    pipe.sync()
    generated = (
        "SELECT attname, attgenerated FROM pg_attribute WHERE attrelid = 'dbo.t'::regclass AND attgenerated <> ''"
    )
    assert pipe.target.run(generated) == [("twice", "s")]
    rows = "SELECT id, twice, v FROM dbo.t ORDER BY id"
    assert pipe.target.run(rows) == [(1, 2, 1), (2, None, None)]
    # As inline values, and then in bulk.
    for change in ("UPDATE dbo.t SET v = 7", "INSERT INTO dbo.t (id, v) SELECT n, -n FROM generate_series(3, 99) n"):
        pipe.source.run(change)
        pipe.sync()
        assert pipe.target.run(rows) == pipe.source.run(rows)
    assert pipe.home.json("compare id=1")["equal"]


def test_a_source_before_14_is_refused_by_name(own_server, home):
    source = own_server(version=13).create_database("app")
    home.piste("prepare process=capture id=1 name=test dmlinclude=public.%", **source.parameters)
    assert "older than PostgreSQL 14" in home.once("capture", code=78)
