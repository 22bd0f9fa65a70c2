"""SQL Server and PostgreSQL as targets: created and existing tables, loop-back, and promotion."""

import psycopg
import pytds
import pytest

from harness.matrix import cases, on, postgres
from harness.mssql_cases import grant_job_settings
from harness.pipeline import Pipeline
from harness.samples import TYPES
from harness.system import wait_for
from standins.mssql.errors import SqlError

both_paths = pytest.mark.parametrize("bulkthreshold", [0, 1], ids=["inline", "bulk"])
alike = on("mssql-mssql", "postgres-postgres")
DECLARED = """SELECT name, TYPE_NAME(system_type_id), max_length, precision, scale, is_nullable, is_identity, collation_name
    FROM sys.columns WHERE object_id = OBJECT_ID('dbo.t') ORDER BY column_id"""


def fill_with_types(source, types, first):
    for row in range(4):
        values = ", ".join(samples[row] if row < len(samples) else "NULL" for samples in types.values())
        source.run(f"INSERT dbo.t VALUES ({first + row}, {values})")


@pytest.mark.slow
@on("mssql-mssql")
@both_paths
def test_a_sql_server_copy_keeps_types_and_values(pipe, bulkthreshold):
    columns = ", ".join(f"c{n} {kind} NULL" for n, kind in enumerate(TYPES))
    pipe.create("dbo.t", f"serial int IDENTITY(5, 2) PRIMARY KEY, n int NOT NULL, {columns}")
    fill_with_types(pipe.source, TYPES, 0)
    pipe.prepare(bulkthreshold=bulkthreshold)
    pipe.sync()
    fill_with_types(pipe.source, TYPES, 10)
    pipe.source.run("UPDATE dbo.t SET n = n + 100")
    pipe.sync()
    pipe.assert_equal()
    assert pipe.target.run(DECLARED) == pipe.source.run(DECLARED)


@on("mssql-postgres")
@both_paths
def test_sql_servers_types_in_postgresql(pipe, bulkthreshold):
    # PostgreSQL has no seventh digit, no offset and no NUL.
    types = {kind: values for kind, values in TYPES.items() if "(7)" not in kind and "offset" not in kind}
    types["nvarchar(40)"] = types["nvarchar(40)"][:2]
    pipe.create("dbo.t", "id int PRIMARY KEY, " + ", ".join(f"c{n} {kind} NULL" for n, kind in enumerate(types)))
    fill_with_types(pipe.source, types, 0)
    pipe.prepare(bulkthreshold=bulkthreshold)
    pipe.sync()
    fill_with_types(pipe.source, types, 10)
    pipe.sync()
    pipe.assert_equal()


@on("mssql-postgres")
def test_a_seventh_digit_is_refused_until_a_rule_cuts_it(pipe):
    pipe.source.run(
        "CREATE TABLE dbo.t (id int PRIMARY KEY, v datetime2); INSERT dbo.t VALUES (1, '2024-01-01 00:00:00.1234567')"
    )
    pipe.prepare()
    pipe.home.once("capture")
    assert "dbo.t, row id=1, column v" in pipe.home.once("apply", code=65)
    pipe.alter("apply", "map=1,rule=(%.%.%,type=datetime2:%.%.%,type=timestamp(6),value=cut)")
    pipe.home.piste("resume id=1")
    pipe.sync()
    assert pipe.target.rows("dbo.t") == [(1, "2024-01-01 00:00:00.123456")]


@pytest.mark.slow
@cases("bulkthreshold", ("mssql-mssql", 0), ("postgres-mssql", 1))
@pytest.mark.tls
def test_values_over_64_kb(pipe, bulkthreshold):
    pipe.create("dbo.t", "id int PRIMARY KEY, n int, v LONG")
    large = "REPLICATE(CAST(N'ж' AS nvarchar(max)), 90000)" if pipe.source.kind == "mssql" else "repeat('ж', 90000)"
    pipe.source.run(f"INSERT INTO dbo.t VALUES (1, 0, {large})")
    pipe.prepare(bulkthreshold=bulkthreshold)
    pipe.sync()
    pipe.source.run(f"INSERT INTO dbo.t VALUES (2, 0, {large}), (3, 0, 'small'); UPDATE dbo.t SET n = 1")
    pipe.sync()
    pipe.assert_equal()


EXISTING = {
    "mssql": [
        """CREATE TABLE dbo.parent (id int IDENTITY PRIMARY KEY, code int UNIQUE, twice AS code * 2, version rowversion);
        CREATE TABLE dbo.child (id int IDENTITY PRIMARY KEY, parent int REFERENCES dbo.parent ON DELETE CASCADE);
        CREATE TABLE dbo.audit (id int IDENTITY PRIMARY KEY, code int)""",
        "CREATE TRIGGER dbo.noted ON dbo.parent AFTER INSERT AS INSERT dbo.audit (code) SELECT code FROM inserted",
    ],
    "postgres": [
        """CREATE TABLE dbo.parent (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, code int UNIQUE,
            twice int GENERATED ALWAYS AS (code * 2) STORED);
        CREATE TABLE dbo.child (id serial PRIMARY KEY, parent int REFERENCES dbo.parent ON DELETE CASCADE);
        CREATE TABLE dbo.audit (id serial PRIMARY KEY, code int);
        CREATE FUNCTION dbo.note() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN INSERT INTO dbo.audit (code) VALUES (new.code); RETURN new; END';
        CREATE TRIGGER noted AFTER INSERT ON dbo.parent FOR EACH ROW EXECUTE FUNCTION dbo.note()"""
    ],
}


@alike
@both_paths
def test_existing_tables_take_net_changes_and_serve_the_application_once_promoted(pipe, bulkthreshold):
    source, target = pipe.source, pipe.target
    for database in (source, target):
        for statement in EXISTING[source.kind]:
            database.run(statement)

    def assert_equal():
        for table, *columns in [("dbo.parent", "id", "code"), ("dbo.child",), ("dbo.audit",)]:
            assert target.rows(table, *columns) == source.rows(table, *columns)

    source.run(
        "INSERT INTO dbo.parent (code) VALUES (1), (2), (3); INSERT INTO dbo.child (parent) VALUES (1), (2), (3)"
    )
    pipe.prepare(bulkthreshold=bulkthreshold)
    pipe.sync()
    assert_equal()
    source.run("""UPDATE dbo.parent SET code = -code; UPDATE dbo.parent SET code = 4 + code; DELETE FROM dbo.parent WHERE id = 2;
        INSERT INTO dbo.parent (code) VALUES (2); INSERT INTO dbo.child (parent) VALUES (4)""")
    pipe.home.once("capture")
    promoted = pipe.home.json("promote id=1")
    assert_equal()
    assert pipe.exceptions() == [] and "indexes" in promoted["never_copied"][0]
    for database in (source, target):
        database.run("INSERT INTO dbo.parent (code) VALUES (9); DELETE FROM dbo.parent WHERE id = 1")
    assert_equal()
    assert target.value("SELECT twice FROM dbo.parent WHERE id = 5") == 18
    with pytest.raises((pytds.Error, psycopg.Error), match=r"(?i)foreign key"):
        target.run("INSERT INTO dbo.child (parent) VALUES (99)")
    assert "was promoted" in pipe.home.once("apply", code=78)


@on("mssql-mssql")
def test_a_deadlock_victim_tries_the_same_batch_again(simple, target_tds):
    def hook(sql):
        if "UPDATE T" in sql:
            target_tds.before = lambda sql: None
            raise SqlError(1205, "Transaction was deadlocked and has been chosen as the deadlock victim.")

    target_tds.before = hook
    simple.source.run("UPDATE dbo.t SET v = 'b'")
    assert "deadlocked" in simple.sync()
    simple.assert_equal()


def link(home, id, source, target, capture=None, **apply):
    home.piste("prepare database=source", **source.parameters)
    home.piste("prepare database=target", **target.parameters)
    home.piste(f"prepare process=capture id={id} name=c{id} dmlinclude=dbo.t", **source.parameters | (capture or {}))
    home.piste(f"prepare process=apply id={id} capturename=c{id}", **target.parameters | apply)


def run_all(home, *ids):
    for id in ids:
        home.once("capture", id)
        home.once("apply", id)


@pytest.mark.slow
@cases("place", ("mssql-mssql", "capture"), ("postgres-postgres", "apply"))
def test_two_databases_that_replicate_to_each_other_settle(source, target, home, place):
    for database in (source, target):
        database.run("CREATE TABLE dbo.t (id int PRIMARY KEY, v int)")
    source.run("INSERT INTO dbo.t VALUES (1, 0)")
    capture, apply = ({}, {}) if place == "capture" else ({"skipapply": "none"}, {"skiploopback": "1,2"})
    link(home, 2, target, source, capture, **apply)
    run_all(home, 2)
    link(home, 1, source, target, capture | {"loadinclude": "dbo.t"}, **apply)
    run_all(home, 1, 2)
    source.run("INSERT INTO dbo.t VALUES (2, 0)")
    target.run("UPDATE dbo.t SET v = 1")
    run_all(home, 1, 2, 1, 2)
    assert source.rows("dbo.t") == target.rows("dbo.t") == [(1, 1), (2, 0)]
    assert source.rows("piste.exceptions") == target.rows("piste.exceptions") == []
    assert len(home.dump("change")) == (1 if place == "capture" else 2)


@pytest.mark.slow
@cases(
    "skipapply, skiploopback, passed",
    ("postgres-postgres", "all", "none", 0),
    ("postgres-postgres", "1", "none", 0),
    ("postgres-postgres", "7", "7", 1),
    ("postgres-postgres", "none", "all", 0),
    ("postgres-mssql", "1", "none", 0),
    ("postgres-mssql", "7", "7", 1),
    ("postgres-mssql", "none", "all", 0),
)
def test_a_chain_passes_changes_on_when_asked_to(source, target, new_database, home, skipapply, skiploopback, passed):
    last = new_database("postgres")
    for database in (source, target):
        database.run("CREATE TABLE dbo.t (id int PRIMARY KEY)")
    link(home, 1, source, target)
    link(home, 2, target, last, {"skipapply": skipapply}, skiploopback=skiploopback)
    run_all(home, 1, 2)
    source.run("INSERT INTO dbo.t VALUES (1)")
    run_all(home, 1, 2)
    assert last.rows("dbo.t") == [(1,)] * passed


@pytest.mark.slow
@postgres
def test_a_stopped_apply_holds_the_trail_and_a_late_one_is_told_how_to_join(pipe, new_database):
    home, second, third = pipe.home, new_database("postgres"), new_database("postgres")
    pipe.create("dbo.t", "id int PRIMARY KEY, v text")
    pipe.prepare({"segmentbytes": 1024})
    pipe.add_apply(2, second)
    for id in range(4):
        pipe.source.run(f"INSERT INTO dbo.t VALUES ({id}, repeat('v', 2000))")
        pipe.sync()
    held = home.status("capture")["trail"]
    assert held["held_by"] == "apply 2 (it is behind)" and held["held_by"] in home.piste("status")
    home.piste("remove process=apply id=2")
    assert home.status("capture")["trail"]["files"] < held["files"]
    pipe.add_apply(3, third)
    assert "piste reload process=capture id=1 table=%.% apply=3" in home.once("apply", 3, code=65)
    home.piste("reload process=capture id=1 table=%.% apply=3")
    pipe.target.run("INSERT INTO dbo.t VALUES (99, 'not reloaded')")
    pipe.sync()
    home.once("apply", 3)
    Pipeline(home, pipe.source, third).assert_equal()
    assert len(pipe.target.rows("dbo.t")) == 5


@on("mssql-postgres")
def test_the_capture_pauses_below_minfreebytes(simple):
    grant_job_settings(simple)
    simple.alter("capture", minfreebytes=2**62)
    simple.source.run("UPDATE dbo.t SET v = 'b'")
    capture = simple.home.start("capture")
    wait_for(lambda: simple.home.status("capture")["state"] == "stalled", "the pause")
    message = simple.home.status("capture")["message"]
    assert "minfreebytes" in message and "purge" in message
    capture.stop()
    assert simple.home.dump("change") == []
    simple.alter("capture", minfreebytes=0)
    simple.sync()
    simple.assert_equal()
