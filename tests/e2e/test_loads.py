"""Initial loads, and their hand-over to the change stream."""

import re
import threading

import pytest

from harness.matrix import on
from harness.samples import numbers
from harness.system import wait_for

# A table with a large column is read in ranges of a few hundred rows at first.
PADDED = "REPLICATE(CAST('x' AS varchar(max)), 30)"


def is_range(sql):
    return sql.startswith("SELECT TOP (@P1)") and "WHERE" in sql


def once_before(tds, matches, action):
    def hook(sql):
        if matches(sql):
            tds.before = lambda sql: None
            action()

    tds.before = hook


@pytest.mark.parametrize(
    ("option", "kept", "columns"),
    [("", True, 3), (":A", True, 3), (":C", True, 3), (":T", False, 3), (":d", False, 3), (":R", False, 2)],
)
def test_options_on_a_table_with_rows(pipe, option, kept, columns):
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY, v int); INSERT dbo.t VALUES (1, 1), (2, 2)")
    pipe.target.run("CREATE TABLE dbo.t (id NUMBER(10,0), v NUMBER(10,0), own VARCHAR)")
    pipe.target.run("INSERT INTO dbo.t (id, v) VALUES (1, 0), (9, 9)")
    pipe.prepare({"loadinclude": f"dbo.t{option}"})
    pipe.sync()
    assert pipe.target.run("SELECT id, v FROM dbo.t ORDER BY id") == [(1, 1), (2, 2)] + [(9, 9)] * kept
    assert len(pipe.target.columns("dbo.t")) == columns
    assert [row[1] for row in pipe.target.run("SHOW TABLES IN SCHEMA piste")] == ["APPLY_1_TEST", "EXCEPTIONS"]


@on("postgres-snowflake")
def test_rows_are_replaced_by_truncate_or_by_delete_as_asked(pipe):
    for table in ("dbo.t", "dbo.d"):
        pipe.create(table, "id int PRIMARY KEY")
        pipe.source.run(f"INSERT INTO {table} VALUES (1)")
        pipe.target.run(f"CREATE TABLE {table} (id int PRIMARY KEY)")
        pipe.target.run(f"INSERT INTO {table} VALUES (9)")
    pipe.prepare({"loadinclude": "dbo.t:T,dbo.d:D"}, debuglevel=15)
    emptied = re.findall(r"(truncate|delete)(?: table| from)? \S*dbo\W+(\w)\b", pipe.sync().lower())
    assert set(emptied) == {("truncate", "t"), ("delete", "d")}
    pipe.assert_equal("dbo.t", "dbo.d")


@on("postgres-mssql", "postgres-postgres")
def test_a_table_that_another_refers_to_is_created_anew(pipe):
    pipe.create("dbo.t", "id int PRIMARY KEY")
    pipe.source.run("INSERT INTO dbo.t VALUES (1)")
    pipe.target.run("CREATE TABLE dbo.t (id int PRIMARY KEY, own int); INSERT INTO dbo.t VALUES (9, 9)")
    pipe.target.run("CREATE TABLE dbo.child (id int REFERENCES dbo.t (id)); INSERT INTO dbo.child VALUES (9)")
    pipe.prepare({"loadinclude": "dbo.t:R"})
    pipe.sync()
    assert (pipe.target.rows("dbo.t"), pipe.target.rows("dbo.child")) == ([(1,)], [(9,)])


@pytest.mark.slow
@pytest.mark.parametrize("option", ["", ":C", ":A", ":T"])
def test_a_keyless_table_with_rows_needs_a_choice(pipe, option):
    pipe.source.run("CREATE TABLE dbo.t (v int); INSERT dbo.t VALUES (1)")
    pipe.target.run("CREATE TABLE dbo.t (v NUMBER(10,0))")
    pipe.target.run("INSERT INTO dbo.t VALUES (1)")
    pipe.prepare({"loadinclude": f"dbo.t{option}"})
    pipe.home.once("capture")
    if option in ("", ":C"):
        assert "dbo.t has no key and its target table has rows" in pipe.home.once("apply", code=65)
        pipe.home.piste("reload process=capture id=1 table=dbo.t option=T")
    pipe.sync()
    assert pipe.target.rows("dbo.t") == [(1,)] * (2 if option == ":A" else 1)


def test_masks_select_what_is_captured_and_loaded(pipe):
    for table in ("loaded", "unloaded", "tmp_x"):
        pipe.source.run(f"CREATE TABLE dbo.{table} (id int PRIMARY KEY); INSERT dbo.{table} VALUES (1)")
    pipe.prepare({"dmlinclude": " DBO.% , nope.%", "dmlexclude": "%.tmp%", "loadexclude": "dbo.un%"})
    assert "nope.% matches no table" in pipe.sync()
    pipe.source.run("INSERT dbo.unloaded VALUES (2); INSERT dbo.tmp_x VALUES (2)")
    pipe.sync()
    assert sorted(row[1] for row in pipe.target.run("SHOW TABLES IN SCHEMA dbo")) == ["LOADED", "UNLOADED"]
    assert (pipe.target.rows("dbo.loaded"), pipe.target.rows("dbo.unloaded")) == ([(1,)], [(2,)])
    assert pipe.source.value("SELECT is_tracked_by_cdc FROM sys.tables WHERE name = 'tmp_x'") is False


KEYS = {
    "varchar(9)": "CASE n % 2 WHEN 0 THEN 'b' ELSE 'B' END",
    "nvarchar(9) COLLATE Latin1_General_BIN2": "NCHAR(1000 + n % 700)",
    "uniqueidentifier": "NEWID()",
    "datetime": "DATEADD(millisecond, n * 7, '20240101')",
    "datetimeoffset": "DATEADD(second, n, CAST('2024-01-01 00:00:00.1234567 +05:45' AS datetimeoffset))",
    "decimal(30,10)": "n / 7.0",
    "varbinary(4)": "CAST(n * 7919 % 1000 AS varbinary(4))",
    "bit": "n % 2",
}


@pytest.mark.slow
@pytest.mark.parametrize("key", KEYS)
def test_ranges_follow_the_order_of_the_server_while_rows_change(pipe, tds, key):
    source = pipe.source
    source.run(f"CREATE TABLE dbo.t (k {key} NOT NULL, n int NOT NULL, v varchar(max), PRIMARY KEY (k, n))")
    source.run(f"INSERT dbo.t SELECT {KEYS[key]}, n, {PADDED} FROM {numbers(900)}")
    pipe.prepare()
    changes = """UPDATE dbo.t SET v = 'new' WHERE n % 5 = 0; DELETE dbo.t WHERE n % 7 = 0; UPDATE dbo.t SET n = -n WHERE n % 11 = 0;
        INSERT dbo.t SELECT k, n + 5000, 'added' FROM dbo.t WHERE n % 13 = 0"""
    once_before(tds, is_range, lambda: source.run(changes))
    assert "exceptions table" not in pipe.sync()
    assert source.value("SELECT COUNT(*) FROM dbo.t WHERE v = 'added'") > 0
    pipe.assert_equal()


def test_an_insert_that_the_load_copied_does_not_cancel_against_its_delete(pipe, tds):
    source = pipe.source
    source.run(
        f"CREATE TABLE dbo.t (id int PRIMARY KEY, v varchar(max)); INSERT dbo.t SELECT n * 10, '' FROM {numbers(300)}"
    )
    pipe.prepare()

    def insert_now_and_delete_later():
        source.run("INSERT dbo.t VALUES (7, '')")
        once_before(tds, is_range, lambda: source.run("DELETE dbo.t WHERE id = 7"))

    once_before(tds, lambda sql: sql.startswith("SELECT TOP (@P1)"), insert_now_and_delete_later)
    pipe.home.once("capture")
    assert 7 in [line["row"]["id"] for line in pipe.home.dump("load_row")]
    pipe.home.once("apply")
    pipe.assert_equal()


@pytest.mark.slow
@pytest.mark.parametrize("key", ["PRIMARY KEY", ""], ids=["keyed", "keyless"])
def test_a_row_that_cdc_has_not_shown_yet_arrives_once(pipe, tds, key):
    source = pipe.source
    source.run(f"CREATE TABLE dbo.t (id int {key})")
    pipe.prepare()

    def after(sql):
        if "SUM(p.rows)" in sql:
            source.run("EXEC sys.sp_cdc_stop_job; INSERT dbo.t VALUES (1)")
        elif "FROM [dbo].[t] AS t" in sql:
            source.run("INSERT dbo.t VALUES (2); EXEC sys.sp_cdc_start_job")

    tds.after = after
    pipe.sync()
    pipe.sync()
    assert pipe.target.rows("dbo.t") == [(1,), (2,)]


@pytest.mark.slow
@pytest.mark.parametrize("key", ["PRIMARY KEY", ""], ids=["keyed", "keyless"])
def test_a_load_that_is_killed_ends_with_each_row_once(pipe, tds, key):
    pipe.source.run(
        f"CREATE TABLE dbo.t (id int {key}, v varchar(max)); INSERT dbo.t SELECT n, {PADDED} FROM {numbers(900)}"
    )
    pipe.prepare()
    killed = threading.Event()
    once_before(
        tds,
        lambda sql: (
            is_range(sql)
            if key
            else sql == "COMMIT" and "[t] AS t" in "".join(tds.statements[-9:]) and pipe.home.dump("load_begin")
        ),
        killed.wait,
    )
    capture = pipe.home.start("capture")
    wait_for(lambda: any(load["rows"] for load in pipe.home.status("capture")["loads"]), "rows in the trail")
    wait_for(lambda: pipe.home.status("capture")["state"] == "loading", "the status to show the load")
    capture.kill()
    killed.set()
    pipe.home.once("apply")
    pipe.source.run("DELETE dbo.t WHERE id IN (1, 900)")
    assert ("resuming the load of dbo.t" in pipe.sync()) == bool(key)
    pipe.assert_equal()


@pytest.mark.slow
def test_changes_of_other_tables_flow_while_loads_run_loadparallel_at_a_time(simple, tds):
    for table in "abc":
        simple.source.run(f"CREATE TABLE dbo.{table} (id int PRIMARY KEY); INSERT dbo.{table} VALUES (1)")
    simple.home.piste("alter process=capture id=1 loadparallel=2 ddlinclude=dbo.%")
    reading, go_on = [], threading.Event()
    tds.before = lambda sql: sql.startswith("SELECT TOP (@P1)") and (reading.append(sql), go_on.wait())
    simple.home.start("capture"), simple.home.start("apply")
    wait_for(lambda: len(reading) == 2, "two loads")
    simple.source.run("UPDATE dbo.t SET v = 'flowing'")
    simple.wait_until_equal()
    assert len(reading) == 2
    assert "loading dbo.a (0 of about 1 rows)" in simple.home.piste("status")
    go_on.set()
    simple.wait_until_equal("dbo.a", "dbo.b", "dbo.c")


@pytest.mark.slow
def test_the_lock_on_a_keyless_table_times_out_and_lets_the_application_on(pipe, tds):
    pipe.source.run("CREATE TABLE dbo.t (v int)")
    pipe.prepare()
    blocker = pipe.source.another()
    once_before(tds, lambda sql: "TABLOCK" in sql, lambda: blocker.run("BEGIN TRAN; INSERT dbo.t VALUES (1)"))
    capture = pipe.home.start("capture", 1, "--once")
    capture.wait_for_log("cannot lock dbo.t for an instant")
    pipe.source.run("INSERT dbo.t VALUES (2)")
    blocker.run("COMMIT")
    capture.wait()
    pipe.home.once("apply")
    assert pipe.target.rows("dbo.t") == [(1,), (2,)]


def test_a_load_goes_in_one_file_and_never_scans_the_target(pipe, edge):
    pipe.source.run(
        f"CREATE TABLE dbo.t (id int PRIMARY KEY, v varchar(max)); INSERT dbo.t SELECT n, {PADDED} FROM {numbers(5000)}"
    )
    pipe.prepare(readbytes=1000, flushbytes=0)
    pipe.sync()
    assert len(edge.storage.uploads) == 1
    assert not any(sql.startswith("MERGE") for sql, _ in edge.statements)
    assert not any(stage.files for stage in edge.account.stages.values())
    pipe.assert_equal()


@pytest.mark.slow
@on("postgres-postgres")
def test_a_load_larger_than_a_batch_goes_in_pieces(pipe):
    pipe.create("dbo.t", "id int PRIMARY KEY, v text")
    pipe.source.run("INSERT INTO dbo.t SELECT n, repeat('x', 1000) FROM generate_series(1, 40000) AS n")
    pipe.prepare(flushbytes=0)
    pipe.sync()
    # 40 MB in pieces of 8 MiB. A row's xmin is the transaction that wrote it.
    assert pipe.target.run("SELECT COUNT(DISTINCT xmin::text) FROM dbo.t") in ([(4,)], [(5,)])
    pipe.assert_equal()


def test_a_keyless_table_with_a_text_column_is_refused_by_name(pipe):
    pipe.source.run("CREATE TABLE dbo.t (v ntext)")
    pipe.prepare()
    assert "dbo.t, which has no key and whose column v is ntext" in pipe.home.once("capture", code=78)
