"""Values at piste's limit of 512 MiB. They need several GiB of memory, and so are not in the usual suite."""

from harness.matrix import postgres
from harness.postgres_cases import loaded

MIB = 1 << 20


@postgres
def test_a_value_above_the_limit_stops_its_table_alone(pipe):
    loaded(pipe, "CREATE TABLE dbo.t (id int PRIMARY KEY, v text)")
    pipe.source.run(f"INSERT INTO dbo.t VALUES (7, repeat('x', {512 * MIB + 1})); INSERT INTO dbo.other VALUES (1)")
    assert "row id=7 has a value in column v that is larger than 512 MiB" in pipe.home.once("capture", code=65)
    pipe.home.once("apply")
    pipe.assert_equal("dbo.other")
    pipe.source.run("UPDATE dbo.t SET v = 'small'")
    pipe.sync()
    pipe.assert_equal()


@postgres
def test_bytes_are_measured_as_bytes_and_not_as_their_digits(pipe):
    loaded(pipe, "CREATE TABLE dbo.t (id int PRIMARY KEY, v bytea)")
    pipe.source.run(f"INSERT INTO dbo.t VALUES (1, repeat('x', {257 * MIB})::bytea)")
    assert "reload" not in pipe.home.once("capture")
    assert pipe.home.json("trail verify")["changes"] == 1
