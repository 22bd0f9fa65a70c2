"""Loads that are large enough for binary COPY, several connections, and a key that is built afterwards."""

import contextlib
import re
import threading

import pytest

from harness.matrix import on, postgres
from harness.pipeline import Pipeline
from harness.postgres_cases import loaded, loads
from harness.system import wait_for

ROWS = 60_000
WIDE = f"""CREATE TABLE dbo.t (a text, b int, v text, PRIMARY KEY (a, b));
    INSERT INTO dbo.t SELECT chr(65 + n % 50), n, repeat(md5(n::text), 16) FROM generate_series(1, {ROWS}) n"""
KEY = "SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = 'dbo.t'::regclass AND contype = 'p'"
DIGEST = "SELECT count(*), sum(hashtextextended(t::text, 0)) FROM dbo.t t"
# Values whose binary form has a case of its own.
SPECIAL = {
    "numeric": ["0", "-0.000100", "1e40", "123456789.123456789e-30", "NaN"],
    "numeric(38,10)": ["0", "-0.0000000001", "9999999999999999999999999999.9999999999", "10000", "0.0001"],
    "numeric(4,0)": ["-9999", "0", "1000"],
    "float4": ["NaN", "-Infinity", "-0", "1e-45", "0.1"],
    "float8": ["NaN", "Infinity", "-0", "5e-324"],
    "date": ["0001-01-01", "9999-12-31", "1999-12-31", "2000-01-01"],
    "time": ["00:00", "23:59:59.999999"],
    "timestamp": ["0001-01-01", "1999-12-31 23:59:59.999999", "9999-12-31 23:59:59.999999"],
    "timestamptz": ["1969-12-31 23:59:59.000001+05:45", "2000-01-01Z"],
    "bytea": ["", "\\x00ff5c"],
    "uuid": ["00112233-4455-6677-8899-aabbccddeeff"],
    "char(3)": ["", "a", "äöü"],
    "jsonb": ['{"a": [1, 2.50]}', "null"],
    "int2": ["-32768", "32767"],
    "int4[]": ["{1,NULL}", "{}"],
    "interval": ["1 year -2 days 00:00:00.000001"],
    "bool": ["t", "f"],
}


@pytest.mark.slow
@postgres
def test_special_values_arrive_through_binary_copy(pipe):
    for number, (kind, values) in enumerate(SPECIAL.items()):
        array = ", ".join(f"'{value}'" for value in values)
        pipe.source.run(f"""CREATE TABLE dbo.t{number} (id int PRIMARY KEY, v {kind});
            INSERT INTO dbo.t{number} SELECT n, (ARRAY[{array}])[n % {len(values) + 1}]::{kind} FROM generate_series(1, 3000) n""")
    pipe.prepare({"debuglevel": 15}, debuglevel=15)
    log = pipe.sync()
    assert "TO STDOUT (FORMAT binary)" in log and "FROM STDIN (FORMAT binary)" in log
    for number, kind in enumerate(SPECIAL):
        texts = f"SELECT id, v::text FROM dbo.t{number} ORDER BY id"
        assert pipe.target.run(texts) == pipe.source.run(texts), kind


@pytest.mark.slow
@postgres
@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("date", "infinity"),
        ("date", "0044-03-15 BC"),
        ("date", "5874897-12-31"),
        ("timestamp", "-infinity"),
        ("timestamptz", "294276-12-31 23:59:59Z"),
        ("time", "24:00"),
        ("numeric(9,2)", "NaN"),
    ],
)
def test_a_load_treats_an_odd_value_as_the_stream_does(pipe, kind, value):
    rows = f"SELECT n, CASE n WHEN 7 THEN '{value}'::{kind} END FROM generate_series(1, 3000) n"
    create = "CREATE TABLE dbo.{} (id int PRIMARY KEY, v " + kind + ")"
    pipe.source.run(f"{create.format('loaded')}; {create.format('streamed')}; INSERT INTO dbo.loaded {rows}")
    pipe.prepare(onbadvalue="log")
    pipe.sync()
    pipe.source.run(f"INSERT INTO dbo.streamed {rows}")
    pipe.sync()
    [in_load, in_stream] = [
        pipe.target.run(f"SELECT id, v::text FROM dbo.{t} ORDER BY id") for t in ("loaded", "streamed")
    ]
    assert len(in_load) >= 2999 and in_load == in_stream


def connections_that_read(log):
    return set(re.findall(r"\[(\d+)\].*statement: COPY \(SELECT.*FORMAT binary", log))


@pytest.mark.slow
@pytest.mark.parametrize("connections", [1, 3])
def test_a_postgres_table_is_read_over_as_many_connections_as_allowed(own_server, home, new_database, connections):
    server = own_server()
    server.configure(log_statement="all", log_line_prefix="[%p] ")
    pipe = loaded(
        Pipeline(home, server.create_database("app"), new_database("postgres")), WIDE, loadparallel=connections
    )
    assert pipe.target.run(DIGEST) == pipe.source.run(DIGEST)
    # The small table has had a connection too.
    assert len(connections_that_read(server.log)) == connections + 1


@pytest.mark.slow
@postgres
@pytest.mark.parametrize(("kind", "largest"), [("int", 2**31 - 1), ("bigint", 2**63 - 1)])
def test_ranges_of_an_integer_key_cover_gaps_and_end_at_its_largest_value(pipe, kind, largest):
    pipe.source.run(f"""CREATE TABLE dbo.t (id {kind} PRIMARY KEY, v text);
        INSERT INTO dbo.t SELECT id, repeat(md5(id::text), 64) FROM (
            SELECT generate_series(-15000, 5000) UNION ALL SELECT generate_series(10000, 500000000, 100000)
            UNION ALL SELECT {largest} - generate_series(0, 20000)) keys (id)""")
    pipe.prepare({"debuglevel": 15})
    assert "OFFSET 0" in pipe.sync()
    assert pipe.target.run(DIGEST) == pipe.source.run(DIGEST)


@contextlib.contextmanager
def changing(source):
    """Moves, changes and deletes rows all over the table."""
    done = threading.Event()

    def change():
        with contextlib.closing(source.another()) as session:
            step = 0
            while not done.wait(0.01):
                step += 1
                row = f"(a, b) = (chr(65 + {step * 7919 % ROWS} % 50), {step * 7919 % ROWS})"
                session.run(
                    [
                        f"UPDATE dbo.t SET v = 'changed' WHERE {row}",
                        f"UPDATE dbo.t SET a = chr(65 + {step} % 47), b = -b WHERE {row}",
                        f"DELETE FROM dbo.t WHERE {row}",
                        f"INSERT INTO dbo.t VALUES (chr(65 + {step} % 50), {ROWS + step}, 'new')",
                    ][step % 4]
                )

    thread = threading.Thread(target=change)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.mark.slow
@pytest.mark.short
@postgres
def test_a_load_over_several_connections_goes_on_after_kills_while_rows_change(pipe):
    pipe.source.run(WIDE)
    pipe.prepare(flushbytes=4 << 20)
    trail = pipe.home.path("")
    with changing(pipe.source):
        for step in range(1, 3):
            workers = [pipe.home.start(process) for process in ("capture", "apply")]
            wait_for(lambda: sum(f.stat().st_size for f in trail.rglob("*.trail")) > step * 400_000, "loaded rows")  # noqa: B023
            for worker in workers:
                worker.kill()
        pipe.sync()
    pipe.sync()
    assert pipe.target.run(DIGEST) == pipe.source.run(DIGEST)
    assert loads(pipe) == 0
    assert pipe.target.run(KEY) == [("PRIMARY KEY (a, b)",)]


@pytest.mark.slow
@postgres
@pytest.mark.parametrize("is_created", [True, False], ids=["created", "existing"])
def test_the_key_is_built_afterwards_only_in_a_table_that_piste_creates(pipe, is_created):
    pipe.source.run(WIDE)
    if not is_created:
        pipe.target.run(WIDE.split(";")[0])
    pipe.prepare(flushbytes=4 << 20, debuglevel=15)
    assert ("ADD PRIMARY KEY" in pipe.sync()) == is_created
    assert pipe.target.run(KEY) == [("PRIMARY KEY (a, b)",)]
    assert pipe.target.run(DIGEST) == pipe.source.run(DIGEST)


def start_load_without_key(pipe):
    pipe.source.run(WIDE)
    pipe.prepare({"loadrate": 10_000, "ddlexclude": "dbo.t"}, flushbytes=1 << 20, locktimeout=1)
    workers = pipe.home.start("capture"), pipe.home.start("apply")
    indexes = "SELECT (SELECT count(*) FROM pg_index WHERE indrelid = to_regclass('dbo.t')) WHERE to_regclass('dbo.t') IS NOT NULL"
    wait_for(lambda: pipe.target.run(indexes) == [(0,)], "the key to be dropped")
    return workers


def wait_for_key(pipe):
    wait_for(lambda: pipe.target.run(KEY) == [("PRIMARY KEY (a, b)",)], "the key")
    assert pipe.target.value("SELECT count(*) FROM dbo.t") < ROWS


@pytest.mark.slow
@postgres
@pytest.mark.parametrize("has_reader", [False, True], ids=["free", "read"])
def test_a_table_that_is_excluded_during_its_load_gets_its_key_back(pipe, has_reader):
    capture, apply = start_load_without_key(pipe)
    capture.stop()
    with contextlib.closing(pipe.target.another()) as reader:
        if has_reader:
            reader.run("BEGIN; SELECT count(*) FROM dbo.t")
        pipe.alter("capture", dmlexclude="dbo.t")
        pipe.home.once("capture")
        if has_reader:
            apply.wait_for_log("lock timeout")
    wait_for_key(pipe)


@pytest.mark.slow
@postgres
def test_a_table_that_is_dropped_during_its_load_and_kept_is_no_longer_loading(pipe):
    start_load_without_key(pipe)
    pipe.source.run("DROP TABLE dbo.t")
    wait_for_key(pipe)
    assert pipe.home.status("apply")["loads"] == []


@pytest.mark.slow
@on("mssql-postgres")
def test_a_sql_server_table_is_read_over_several_connections(pipe, tds):
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY, v varchar(max))")
    pipe.source.run(f"INSERT dbo.t SELECT n, CONCAT(n, REPLICATE('x', 3900)) FROM {pipe.source.numbers(6000)}")
    threads = set()
    tds.before = lambda sql: threads.add(threading.get_ident()) if "TOP (@P1)" in sql and "[dbo].[t]" in sql else None
    pipe.prepare({"loadparallel": 3})
    pipe.sync()
    pipe.assert_equal()
    assert len(threads) == 3


@pytest.mark.slow
@postgres
def test_status_tells_how_long_a_load_will_take(pipe):
    pipe.source.run(
        "CREATE TABLE dbo.t AS SELECT generate_series(1, 100000) id; ALTER TABLE dbo.t ADD PRIMARY KEY (id); ANALYZE dbo.t"
    )
    pipe.prepare({"loadrate": 500})
    pipe.home.start("capture")
    # Rows count once the trail has them, which may be after the first estimate.
    [load] = wait_for(
        lambda: [load for load in pipe.home.status("capture")["loads"] if load["seconds_left"] and load["rows"]],
        "rows and an estimate",
    )
    assert load["estimated_rows"] == 100_000 and 0 < load["rows"] < 100_000
    assert re.search(r"loading dbo.t \(\d+ of about 100000 rows, about .+ left\)", pipe.home.piste("status"))
