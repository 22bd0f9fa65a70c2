"""What only PostgreSQL 18 has."""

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
