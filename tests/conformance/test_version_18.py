"""What only PostgreSQL 18 has."""

import pytest

from harness.pipeline import Pipeline
from harness.postgres_cases import SLOT, loaded
from harness.system import wait_for

TABLE = "CREATE TABLE dbo.t (id int PRIMARY KEY, v int); INSERT INTO dbo.t VALUES (1, 5)"


def test_a_not_null_that_is_not_valid_allows_the_nulls_that_are_there(own_server, home, new_database):
    pipe = Pipeline(home, own_server(version=18).create_database("app"), new_database("postgres"))
    loaded(pipe, f"{TABLE}, (2, NULL); ALTER TABLE dbo.t ADD CONSTRAINT n NOT NULL v NOT VALID")
    pipe.assert_equal()
    pipe.source.run("UPDATE dbo.t SET v = 0; ALTER TABLE dbo.t VALIDATE CONSTRAINT n")
    pipe.sync()
    assert pipe.target.value("SELECT attnotnull FROM pg_attribute WHERE attrelid = 'dbo.t'::regclass AND attname = 'v'")


def test_a_slot_that_was_idle_too_long_is_blamed_on_that(own_server, home, new_database):
    server = own_server(version=18, idle_replication_slot_timeout="1s")
    pipe = loaded(Pipeline(home, server.create_database("app"), new_database("postgres")), TABLE)
    wait_for(lambda: pipe.source.value(f"CHECKPOINT; SELECT invalidation_reason {SLOT}"), "the slot to be given up")
    assert "idle_replication_slot_timeout" in home.once("capture", code=65)


@pytest.mark.parametrize("later", [False, True])
def test_a_column_that_a_partition_computes_in_its_own_way_is_copied(own_server, home, later):
    server = own_server(version=18)
    pipe = Pipeline(home, server.create_database("app"), server.create_database("copy"))
    pipe.target.create_schemas("dbo")
    own = """CREATE TABLE dbo.own PARTITION OF dbo.t (g GENERATED ALWAYS AS (v * 3) STORED) FOR VALUES IN (2);
        INSERT INTO dbo.t VALUES (2, 5)"""
    usual = """CREATE TABLE dbo.t (id int PRIMARY KEY, v int, g int GENERATED ALWAYS AS (v * 2) STORED) PARTITION BY LIST (id);
        CREATE TABLE dbo.usual (gone int, g int GENERATED ALWAYS AS (v * 2) STORED, v int, id int NOT NULL);
        ALTER TABLE dbo.usual DROP gone; ALTER TABLE dbo.t ATTACH PARTITION dbo.usual FOR VALUES IN (1);
        INSERT INTO dbo.t VALUES (1, 5)"""
    loaded(pipe, usual if later else f"{usual}; {own}")
    is_computed = "SELECT attgenerated = 's' FROM pg_attribute WHERE attrelid = 'dbo.t'::regclass AND attname = 'g'"
    assert pipe.target.value(is_computed) == later
    if later:
        pipe.source.run(own)
        pipe.sync()
    assert pipe.target.run("SELECT * FROM dbo.t ORDER BY id") == [(1, 5, 10), (2, 5, 15)]
