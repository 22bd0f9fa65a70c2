"""What is particular to PostgreSQL as a source."""

import contextlib
import signal
from decimal import Decimal

import pytest

from harness.matrix import every_target, on, postgres
from harness.pipeline import Pipeline
from harness.postgres_cases import SLOT, version
from harness.system import wait_for

# Too random to be compressed, so the server stores it out of line.
LARGE = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 3200) n)"
TYPES = {
    "smallint": "-32768",
    "bigint": "9223372036854775807",
    "numeric(38,10)": "1234567890123456789.0123456789",
    "numeric(12,2)": "NaN",
    "numeric": "0.1250000000000000000000000000000000000000001",
    "numeric(50,2)": "1e47",
    "real": "-Infinity",
    "float8": "0.30000000000000004",
    "boolean": "true",
    "text": "tab\t, line\n, \\N and 😀",
    "char(4)": "a",
    "bytea": "\\x00ff5c",
    "uuid": "00112233-4455-6677-8899-aabbccddeeff",
    "date": "0044-03-15 BC",
    "time": "24:00:00",
    "timetz": "01:02:03+05:45",
    "timestamp": "-infinity",
    "timestamp(3)": "20240-01-01",
    "timestamptz": "2024-03-01 00:30:00.123456+05:45",
    "interval": "1 year 2 days -00:00:01.5",
    "json": '{"a":  1, "a": 2}',
    "jsonb": '{"a": [1.50, null]}',
    "int[]": "[0:1]={1,NULL}",
    "text[]": '{{"a b",NULL},{"",c}}',
    "dbo.mood": "sad",
    "dbo.price": "1.50",
    "inet": "10.0.0.0/8",
    "point": "(1,2)",
    "bit(3)": "101",
}
OWN_TYPES = "CREATE TYPE dbo.mood AS ENUM ('sad', 'ok'); CREATE DOMAIN dbo.price AS numeric(8,2)"


@postgres
@pytest.mark.parametrize(("bulkthreshold", "key"), [(0, "PRIMARY KEY"), (1, "PRIMARY KEY"), (1, "")])
def test_every_type_arrives_alike_by_load_and_by_stream(pipe, bulkthreshold, key):
    pipe.source.run(OWN_TYPES)
    pipe.create("dbo.t", f"id int {key}, " + ", ".join(f"c{n} {kind}" for n, kind in enumerate(TYPES)), not key)
    values = ", ".join(f"'{value}'" for value in TYPES.values())
    pipe.source.run(f"INSERT INTO dbo.t VALUES (1, {values}); INSERT INTO dbo.t VALUES (2)")
    pipe.prepare(bulkthreshold=bulkthreshold)
    as_text = "SELECT t::text FROM dbo.t ORDER BY id"
    for change in (f"INSERT INTO dbo.t VALUES (3, {values})", "UPDATE dbo.t SET id = id + 10", "SELECT"):
        pipe.sync()
        assert pipe.target.run(as_text) == pipe.source.run(as_text)
        pipe.source.run(change)


@on("postgres-snowflake", "postgres-mssql")
def test_types_in_other_databases(pipe):
    columns = "n numeric, d numeric(38,10), z timestamptz, a int[], i interval, j jsonb, b bytea, f boolean"
    pipe.create("dbo.t", f"id int PRIMARY KEY, {columns}")
    values = r"""0.125, 1234567890123456789.0123456789, '2024-03-01 00:30:00.5+05:45', '{1,NULL}', '1 day', '[1]', '\x00ff', true"""
    pipe.source.run(f"INSERT INTO dbo.t VALUES (1, {values})")
    pipe.prepare()
    pipe.sync()
    pipe.source.run(f"INSERT INTO dbo.t VALUES (2, {values})")
    pipe.sync()
    loaded, streamed = pipe.target.rows("dbo.t", "n", "d", "z", "a", "i", "j", "b", "f")
    assert loaded == streamed
    assert loaded[:3] == ("0.125", Decimal("1234567890123456789.0123456789"), "2024-02-29 18:45:00.5+00:00")
    assert (loaded[3].replace(" ", ""), *loaded[4:]) == ("[1,null]", "1 day", "[1]", b"\0\xff", True)


@on("postgres-snowflake", "postgres-mssql")
def test_what_a_target_cannot_hold_is_named_and_never_clamped(pipe):
    cases = [("date", "-infinity"), ("date", "0044-03-15 BC"), ("timestamp", "20240-01-01"), ("numeric(9,2)", "NaN")]
    for n, (kind, value) in enumerate(cases):
        pipe.source.run(
            f"CREATE TABLE dbo.t{n} (id int PRIMARY KEY, v {kind}); INSERT INTO dbo.t{n} VALUES (7, '{value}')"
        )
    pipe.prepare()
    pipe.home.once("capture")
    log = pipe.home.once("apply", code=65)
    for n in range(len(cases)):
        assert f"dbo.t{n}, row id=7, column v" in log
        assert pipe.target.rows(f"dbo.t{n}") == []


@pytest.mark.slow
@every_target
@pytest.mark.parametrize("bulkthreshold", [0, 1])
def test_unchanged_large_values_are_kept(pipe, bulkthreshold):
    pipe.create("dbo.t", "id int PRIMARY KEY, n int, v text")
    pipe.source.run(f"INSERT INTO dbo.t SELECT n, 0, n || {LARGE} FROM generate_series(1, 4) n")
    pipe.prepare(bulkthreshold=bulkthreshold)
    pipe.sync()
    for changes in (
        "UPDATE dbo.t SET n = n + 1",
        "UPDATE dbo.t SET id = -id WHERE id < 3; UPDATE dbo.t SET id = 3 + id WHERE id < 0",
        "UPDATE dbo.t SET v = NULL WHERE id = 3; UPDATE dbo.t SET id = 9 WHERE id = 4; UPDATE dbo.t SET n = 5",
    ):
        pipe.source.run(changes)
        pipe.sync()
        pipe.assert_equal()
    assert any(change["row"]["v"] == {"unchanged": True} for change in pipe.home.dump("change"))


@pytest.mark.slow
@every_target
def test_replica_identities_partitions_generated_columns_and_truncate(pipe):
    pipe.source.run("""
        CREATE TABLE dbo.whole (id int PRIMARY KEY, v int); ALTER TABLE dbo.whole REPLICA IDENTITY FULL;
        CREATE TABLE dbo.indexed (id int NOT NULL, v int); CREATE UNIQUE INDEX i ON dbo.indexed (id);
        ALTER TABLE dbo.indexed REPLICA IDENTITY USING INDEX i;
        CREATE TABLE dbo.twins (id int, v int); ALTER TABLE dbo.twins REPLICA IDENTITY FULL;
        CREATE TABLE dbo.derived (id int PRIMARY KEY, v int, twice int GENERATED ALWAYS AS (2 * v) STORED);
        CREATE TABLE dbo.parted (id int PRIMARY KEY, v int) PARTITION BY RANGE (id);
        CREATE TABLE dbo.low PARTITION OF dbo.parted FOR VALUES FROM (0) TO (10);
        CREATE TABLE dbo.high (gone int, v int, id int PRIMARY KEY); ALTER TABLE dbo.high DROP gone;
        ALTER TABLE dbo.parted ATTACH PARTITION dbo.high FOR VALUES FROM (10) TO (99)""")
    tables = pipe.source.tables()
    pipe.source.run("INSERT INTO dbo.twins VALUES (5, NULL), (5, NULL), (5, NULL)")
    pipe.prepare()
    logs = ""
    for change in (
        "INSERT INTO {} VALUES (1, 1), (2, 2), (11, 3)",
        "UPDATE {0} SET id = 12 WHERE id = 1; DELETE FROM {0} WHERE id = 5 AND ctid = '(0,1)' OR id = 2",
        "INSERT INTO {0} VALUES (3, 0); TRUNCATE {0}; INSERT INTO {0} VALUES (11, 4)",
    ):
        for table in tables:
            pipe.source.run(change.format(table))
        logs += pipe.sync()
        pipe.assert_equal(*(table for table in tables if table != "dbo.derived"))
        assert pipe.target.rows("dbo.derived", "id", "v") == pipe.source.rows("dbo.derived")
    assert pipe.target.tables() == tables
    assert ("twice" in logs) == (version(pipe) < 18) and len(pipe.home.dump("load_begin")) == len(tables)


@postgres
@pytest.mark.parametrize("identity", ["DEFAULT", "NOTHING"])
def test_a_table_without_a_replica_identity_is_refused_and_stays_writable(pipe, identity):
    pipe.source.run(f"CREATE TABLE dbo.t (v int); ALTER TABLE dbo.t REPLICA IDENTITY {identity}")
    pipe.source.run("INSERT INTO dbo.t VALUES (1)")
    pipe.prepare()
    remedy = "ALTER TABLE dbo.t REPLICA IDENTITY FULL;"
    assert remedy in pipe.home.once("capture", code=78)
    pipe.source.run(f"UPDATE dbo.t SET v = 2; {remedy}")
    pipe.sync()
    pipe.assert_equal()


@pytest.mark.slow
@postgres
def test_dropping_a_published_key_does_not_break_the_application(simple):
    simple.alter("capture", ddlinclude="dbo.%")
    capture, _ = simple.start()
    simple.source.run("ALTER TABLE dbo.t DROP CONSTRAINT t_pkey")
    simple.source.run("UPDATE dbo.t SET v = 'b'")
    capture.wait_for_log("REPLICA IDENTITY FULL")
    wait_for(lambda: not simple.home.status("capture")["healthy"], "an unhealthy status")
    simple.source.run("ALTER TABLE dbo.t REPLICA IDENTITY FULL")
    simple.wait_until_equal()


@postgres
def test_the_slot_advances_while_only_other_tables_change(simple):
    simple.start()
    simple.source.run("CREATE TABLE public.other AS SELECT generate_series(1, 1000)")
    written = simple.source.value("SELECT pg_current_wal_lsn()")
    wait_for(lambda: simple.source.value(f"SELECT confirmed_flush_lsn >= '{written}' {SLOT}"), "the slot to move")
    confirmed = simple.source.value(f"SELECT confirmed_flush_lsn - '0/0' {SLOT}")
    assert confirmed <= int(simple.home.status("capture")["position"], 16)


@postgres
@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (f"SELECT pg_drop_replication_slot(slot_name) {SLOT}", "is gone"),
        (f"SELECT pg_replication_slot_advance(slot_name, pg_current_wal_lsn()) {SLOT}", "has been confirmed through"),
    ],
    ids=["dropped", "advanced"],
)
def test_a_slot_that_lost_changes_is_a_gap(simple, harm, cause):
    simple.source.run("UPDATE dbo.t SET v = 'missed'")
    wait_for(lambda: not simple.source.value(f"SELECT active {SLOT}"), "the slot to be free")
    simple.source.run(harm)
    log = simple.home.once("capture", code=65)
    assert cause in log and "piste reload process=capture id=1 table=%.%" in log
    simple.home.piste("reload process=capture id=1 table=%.%")
    simple.sync()
    simple.assert_equal()


@pytest.mark.slow
def test_an_invalidated_slot_is_a_gap(own_server, home, new_database):
    pipe = Pipeline(home, own_server(max_slot_wal_keep_size=0).create_database("app"), new_database("postgres"))
    pipe.source.run("CREATE SCHEMA dbo; CREATE TABLE dbo.t (id int PRIMARY KEY)")
    pipe.prepare()
    pipe.sync()
    for id in range(3):
        pipe.source.run(f"INSERT INTO dbo.t VALUES ({id}); SELECT pg_switch_wal(); CHECKPOINT")
    assert "max_slot_wal_keep_size" in home.once("capture", code=65)


def test_set_up_lists_all_that_is_wrong_at_once(own_server, home):
    admin = own_server(wal_level="replica", max_replication_slots=0).create_database("app")
    admin.run("CREATE ROLE weak LOGIN PASSWORD 'pw'")
    error = home.piste("prepare database=source", code=78, **admin.parameters | {"user": "weak", "password": "pw"})
    for remedy in ("wal_level = logical", 'ALTER ROLE "weak" REPLICATION', "max_replication_slots", "GRANT CREATE ON"):
        assert remedy in error


@pytest.mark.slow
def test_a_huge_transaction_outlasts_the_sender_timeout(own_server, home, new_database):
    server = own_server(wal_sender_timeout="3s")
    pipe = Pipeline(home, server.create_database("app"), new_database("postgres"))
    pipe.source.run("CREATE SCHEMA dbo; CREATE TABLE dbo.t (id int PRIMARY KEY)")
    pipe.prepare()
    pipe.sync()
    capture = home.start("capture")
    pipe.source.run("INSERT INTO dbo.t SELECT generate_series(1, 300000); DELETE FROM dbo.t WHERE id > 5")
    home.start("apply")
    pipe.wait_until_equal()
    assert "trying again" not in capture.stop(signal.SIGINT) and "replication timeout" not in server.log


@postgres
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"password": "wrong"}, "password authentication failed"),
        ({"tlsca": ""}, "tls=trust"),
        ({"dbname": "no"}, "dbname"),
    ],
)
@pytest.mark.tls
def test_a_wrong_login_is_named(source, target, home, change, message):
    assert message in home.piste("prepare database=source", code=78, **source.parameters | change)
    assert "Prepared" in home.piste("prepare database=target", **target.parameters | {"tlsca": "", "tls": "trust"})


@postgres
def test_remove_takes_out_the_slot_the_publication_and_then_the_rest(simple):
    assert simple.home.json("remove process=capture id=1")["result"] == "Completed"
    assert simple.source.run(f"SELECT slot_name {SLOT} UNION ALL SELECT pubname FROM pg_publication") == []
    simple.home.piste("remove database=source", **simple.source.parameters)
    assert simple.source.run("SELECT to_regnamespace('piste'), (SELECT count(*) FROM pg_event_trigger)") == [(None, 0)]


@postgres
@pytest.mark.parametrize("key", ["PRIMARY KEY", ""], ids=["keyed", "keyless"])
def test_a_killed_load_of_changing_rows_ends_with_each_row_once(pipe, key):
    pipe.create("dbo.t", f"id int {key}, n int, v text", not key)
    pipe.source.run("INSERT INTO dbo.t SELECT n, 0, 'v' FROM generate_series(1, 3000) n")
    pipe.source.run(f"UPDATE dbo.t SET v = {LARGE} WHERE id = 2999")
    pipe.prepare({"loadrate": 200})
    capture = pipe.home.start("capture")
    wait_for(lambda: any(load["rows"] for load in pipe.home.status("capture")["loads"]), "rows in the trail")
    # The large value moves from a range that is still to come into one that has been read.
    pipe.source.run("UPDATE dbo.t SET id = 0 WHERE id = 2999; UPDATE dbo.t SET n = 1 WHERE id % 3 = 0")
    capture.kill()
    pipe.home.once("apply")
    pipe.source.run("DELETE FROM dbo.t WHERE id % 7 = 1")
    pipe.alter("capture", loadrate=0)
    pipe.sync()
    pipe.assert_equal()


@postgres
def test_describing_many_tables_does_not_read_the_catalogue_once_for_each(pipe):
    source = pipe.source

    def rows_read():
        # A session reports its counts when it ends.
        others = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
        wait_for(lambda: not source.run(others), "piste's sessions to end")
        return source.value("SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_sys_tables")

    with contextlib.closing(source.another()) as creator:
        creator.run("; ".join(f"CREATE TABLE dbo.t{n} (id int PRIMARY KEY, v text)" for n in range(1000)) + "; ANALYZE")
    # Before 15, the counts arrive a moment after their session has ended.
    wait_for(
        lambda: source.value("SELECT n_tup_ins FROM pg_stat_sys_tables WHERE relname = 'pg_class'") >= 3000, "counts"
    )
    before = rows_read()
    words = "prepare process=capture id=1 name=test dmlinclude=dbo.% preview=1"
    assert "dbo.t999" in pipe.home.piste(words, **source.parameters)
    wait_for(lambda: rows_read() - before > 20 * 1000, "the preview's counts")
    assert rows_read() - before < 300 * 1000
