"""Loads and change tables are read with seeks, in the order of an index."""

import pytest

from harness.matrix import on
from harness.mssql_cases import Pause, loaded
from harness.samples import numbers
from harness.system import wait_for

pytestmark = on("mssql-mssql")

# With a large column, the first range has 256 rows.
BY_MONTH = f"""CREATE PARTITION FUNCTION months (int) AS RANGE RIGHT FOR VALUES (3, 6, 100);
    CREATE PARTITION SCHEME by_month AS PARTITION months ALL TO ([PRIMARY]);
    CREATE TABLE dbo.t (id int, month int, pad varchar(max), PRIMARY KEY (id, month)) ON by_month (month);
    INSERT dbo.t SELECT n, n % 12, '' FROM {numbers(900)}"""


def range_queries(tds):
    return [sql for sql in tds.statements if "FROM [dbo].[t] AS t" in sql]


def interrupt_load(pipe, tds):
    second_range = Pause(tds, lambda sql: "t.[id] >" in sql)
    capture = pipe.home.start("capture")
    second_range.wait()
    wait_for(lambda: pipe.home.dump("load_row"), "rows in the trail")
    capture.kill()
    second_range.end()


@pytest.mark.slow
def test_a_composite_key_with_mixed_directions_is_read_by_seeks(pipe, tds):
    pipe.source.run(
        "CREATE TABLE dbo.t (a int, b int, c int, pad varchar(max), PRIMARY KEY (a, b DESC, c)); "
        f"INSERT dbo.t SELECT n % 2, n % 7, n, '' FROM {numbers(900)}"
    )
    pipe.prepare({"loadrate": 600})
    pipe.sync()
    pipe.assert_equal()
    queries = range_queries(tds)
    assert len(queries) > 2 and all("t.[b] DESC" in sql and " OR " not in sql for sql in queries)


@pytest.mark.slow
def test_a_partitioned_table_is_read_and_resumed_partition_by_partition(pipe, tds):
    pipe.source.run(BY_MONTH)
    pipe.prepare(cleanuptrail=-1)
    interrupt_load(pipe, tds)
    assert "resuming the load of dbo.t" in pipe.sync()
    pipe.assert_equal()
    assert len(pipe.home.dump("load_row")) == 900 and all("$PARTITION" in sql for sql in range_queries(tds))


@pytest.mark.slow
def test_a_load_begins_again_if_its_partitions_are_split(pipe, tds):
    pipe.source.run(BY_MONTH)
    pipe.prepare(cleanuptrail=-1)
    interrupt_load(pipe, tds)
    pipe.source.run("ALTER PARTITION FUNCTION months () SPLIT RANGE (4)")
    assert "its order has changed" in pipe.sync()
    pipe.assert_equal()


@pytest.mark.slow
def test_pages_of_a_large_transaction_seek_within_its_commit(pipe, tds):
    loaded(pipe, "CREATE TABLE dbo.big (id int PRIMARY KEY, pad varchar(max))")
    pipe.source.run(f"INSERT dbo.big SELECT n, '' FROM {numbers(2000)}; UPDATE dbo.big SET id = id + 1")
    tds.statements.clear()
    pipe.sync()
    pipe.assert_equal("dbo.big")
    pages = [sql for sql in tds.statements if "__$update_mask" in sql]
    assert len(pages) > 1 and all("__$start_lsn = @P1 AND t.__$command_id >= @P2" in sql for sql in pages)
    assert next(sql for sql in tds.statements if sql.startswith("SELECT 0 WHERE")).endswith("OPTION (KEEPFIXED PLAN)")


def test_change_tables_are_read_without_row_locks(pipe, tds):
    loaded(pipe)
    levels = set()

    def note_level(sql):
        if "__$update_mask" in sql:
            levels.update(session.options["ISOLATION"] for session in list(tds.server.sessions) if session.is_working)

    tds.before = note_level
    pipe.source.run("INSERT dbo.t VALUES (2, 'b')")
    pipe.sync()
    assert "SNAPSHOT" in levels


@pytest.mark.slow
def test_the_pages_of_many_busy_tables_share_a_round_trip(pipe, tds):
    names = [f"dbo.t{number}" for number in range(12)]
    loaded(pipe, "; ".join(f"CREATE TABLE {name} (id int PRIMARY KEY, pad varchar(max))" for name in names))
    inserts = (f"INSERT {name} SELECT n, '{name}' FROM {numbers(1 + 6 * at)}" for at, name in enumerate(names))
    pipe.source.run(f"BEGIN TRAN; {'; '.join(inserts)}; COMMIT")
    tds.statements.clear()
    pipe.sync()
    pipe.assert_equal(*names)
    pages = [sql.count("sp_executesql") for sql in tds.statements if "__$update_mask" in sql or "@P5 bigint" in sql]
    assert pages[0] == len(names) and 1 < len(pages) < len(names)


def test_numbers_and_times_reach_the_target_as_short_text(pipe, target_tds):
    pipe.source.run("CREATE TABLE dbo.t (id decimal(38, 38) PRIMARY KEY, at datetimeoffset(7))")
    pipe.prepare(bulkthreshold=1)
    pipe.source.run(f"INSERT dbo.t VALUES (-0.{'9' * 38}, '9999-12-31 23:59:59.9999999 +14:00')")
    pipe.sync()
    pipe.assert_equal()
    (create,) = {sql for sql in target_tds.statements if "CREATE TABLE #piste" in sql}
    assert "C0 nvarchar(64)" in create and "C1 nvarchar(64)" in create
