"""piste does a SQL Server source and its application no harm, and misses no rows without a word."""

import pytest

from harness.matrix import on
from harness.mssql_cases import instances, load_count, loaded, other_table_flows, problem, run_for_dba, wait_for_job
from harness.samples import numbers
from harness.system import wait_for

pytestmark = on("mssql-mssql")

LIMIT_SIZE = "EXEC sp_configure 'max text repl size', 65536; RECONFIGURE"
LIFT_LIMIT = "EXEC sp_configure 'max text repl size', -1; RECONFIGURE"
LARGE = "REPLICATE(CAST('x' AS nvarchar(max)), 70000)"
# The change table keeps the long value, which the job then cannot convert.
NARROW = "UPDATE dbo.t SET v = 'too long'; UPDATE dbo.t SET v = 'ok'; ALTER TABLE dbo.t ALTER COLUMN v nvarchar(2)"
PARTITIONED = """CREATE PARTITION FUNCTION tens (int) AS RANGE RIGHT FOR VALUES (10, 20);
    CREATE PARTITION SCHEME by_tens AS PARTITION tens ALL TO ([PRIMARY]);
    CREATE TABLE dbo.parts (id int PRIMARY KEY) ON by_tens (id); INSERT dbo.parts VALUES (1), (11)"""


@pytest.mark.slow
def test_a_narrowed_column_does_not_jam_the_capture_job(pipe):
    loaded(pipe)
    pipe.source.run(f"{NARROW}; INSERT dbo.other VALUES (2)")
    pipe.sync()
    pipe.assert_equal("dbo.t", "dbo.other")
    assert len(instances(pipe.source)) == 1


@pytest.mark.slow
def test_a_job_that_is_stuck_on_another_tools_instance_names_it(pipe):
    loaded(pipe, "EXEC sys.sp_cdc_enable_db; EXEC sys.sp_cdc_enable_table 'dbo', 't', NULL, 'theirs'")
    pipe.start()
    pipe.source.run(NARROW)
    message = problem(pipe, "Have a DBA run")
    assert "@capture_instance = N'theirs'" in message and "log" in message
    run_for_dba(pipe.source, message)
    other_table_flows(pipe)
    pipe.wait_until_equal()


@pytest.mark.slow
def test_release_frees_a_job_that_is_stuck_on_a_change_that_was_undone(pipe):
    loaded(pipe)
    pipe.source.run(f"{NARROW}; ALTER TABLE dbo.t ALTER COLUMN v nvarchar(50)")
    pipe.home.start("capture"), pipe.home.start("apply")
    problem(pipe, "piste release begin")
    pipe.home.piste("release begin id=1 table=dbo.t")
    pipe.home.piste("release end id=1 table=dbo.t")
    other_table_flows(pipe)
    pipe.wait_until_equal()


@pytest.mark.slow
def test_an_added_large_column_waits_rather_than_make_writes_fail(pipe, tds):
    pipe.source.run(LIMIT_SIZE)
    loaded(pipe)
    pipe.source.run("ALTER TABLE dbo.t ADD body nvarchar(max); INSERT dbo.other VALUES (2)")
    log = pipe.home.once("capture", code=78)
    assert "column body of dbo.t waits" in log and "acceptreplsize=1" in log
    pipe.source.run(f"UPDATE dbo.t SET body = {LARGE}")
    pipe.home.once("apply")
    pipe.assert_equal("dbo.other")
    pipe.source.run(LIFT_LIMIT)
    pipe.sync()
    pipe.assert_equal()


def test_a_column_that_is_made_large_is_a_problem_until_the_limit_is_lifted(pipe, tds):
    pipe.source.run(LIMIT_SIZE)
    loaded(pipe)
    pipe.source.run("ALTER TABLE dbo.t ALTER COLUMN v nvarchar(max)")
    for _ in range(2):
        assert "column v of dbo.t has become nvarchar(max)" in pipe.home.once("capture", code=78)
    pipe.source.run(LIFT_LIMIT)
    pipe.sync()
    pipe.assert_equal()


def test_a_large_column_that_another_tool_leaves_out_counts(pipe, tds):
    pipe.source.run(
        f"{LIMIT_SIZE}; CREATE TABLE dbo.t (id int PRIMARY KEY, body nvarchar(max)); EXEC sys.sp_cdc_enable_db; "
        "EXEC sys.sp_cdc_enable_table 'dbo', 't', NULL, @captured_column_list = 'id'"
    )
    pipe.home.piste("prepare database=source", **pipe.source.parameters)
    refusal = pipe.home.piste("prepare process=capture id=1 name=x dmlinclude=dbo.%", code=78, **pipe.source.parameters)
    assert "column body would fail (error 7139)" in refusal


@pytest.mark.slow
def test_a_second_unique_index_needs_no_lock_and_survives_values_that_move(pipe, tds):
    columns = "id int PRIMARY KEY, email int NOT NULL UNIQUE, pad varchar(max)"
    pipe.source.run(f"CREATE TABLE dbo.t ({columns}); INSERT dbo.t SELECT n, n, '' FROM {numbers(600)}")
    pipe.target.run(f"CREATE TABLE dbo.t ({columns})")
    pipe.prepare()
    writer = pipe.source.another()

    def move_a_value(sql):
        """The first range has row 1 with email 1, and a later one row 600 with the same."""
        if "[id] >" in sql and not writer.run("SELECT 1 FROM dbo.t WHERE email = 0"):
            writer.run("UPDATE dbo.t SET email = 0 WHERE id = 1; UPDATE dbo.t SET email = 1 WHERE id = 600")

    tds.before = move_a_value
    pipe.sync()
    assert pipe.source.value("SELECT id FROM dbo.t WHERE email = 1") == 600
    assert not any("TABLOCK" in sql for sql in tds.statements)
    pipe.assert_equal()


@pytest.mark.slow
@pytest.mark.parametrize(
    "switch", ["dbo.parts SWITCH PARTITION 2 TO stage.parts", "stage.full_parts SWITCH TO dbo.parts PARTITION 3"]
)
def test_a_partition_that_is_switched_in_or_out_reloads_its_table(pipe, switch):
    pipe.source.create_schemas("stage")
    stages = """CREATE TABLE stage.parts (id int PRIMARY KEY);
        CREATE TABLE stage.full_parts (id int PRIMARY KEY CHECK (id >= 20)); INSERT stage.full_parts VALUES (21)"""
    loaded(pipe, f"{PARTITIONED}; {stages}")
    pipe.source.run(f"ALTER TABLE {switch}")
    assert "a partition was switched" in pipe.sync()
    pipe.assert_equal("dbo.parts")


def test_a_split_partition_reloads_nothing_and_switches_can_be_forbidden(pipe):
    pipe.source.create_schemas("stage")
    loaded(pipe, f"{PARTITIONED}; CREATE TABLE stage.parts (id int PRIMARY KEY)", partitionswitch=0)
    pipe.source.run("ALTER PARTITION FUNCTION tens () SPLIT RANGE (30)")
    pipe.sync()
    assert load_count(pipe, "dbo.parts") == 1
    with pytest.raises(Exception, match="SWITCH"):
        pipe.source.run("ALTER TABLE dbo.parts SWITCH PARTITION 2 TO stage.parts")


@pytest.mark.slow
def test_text_in_another_code_page_is_refused_until_it_is_accepted(pipe):
    home, source = pipe.home, pipe.source
    loaded(pipe)
    source.run("ALTER TABLE dbo.t ADD name varchar(9) COLLATE Cyrillic_General_CI_AS")
    source.run("CREATE TABLE dbo.new (id int PRIMARY KEY, title varchar(9) COLLATE Cyrillic_General_CI_AS)")
    source.run("INSERT dbo.new VALUES (0, N'Привет')")
    log = home.once("capture", code=78)
    assert "column name of dbo.t has another code page" in log and "column title of dbo.new has another" in log
    assert instances(source, "dbo.new") == []
    pipe.alter("capture", acceptcodepage=1)
    pipe.sync()
    pipe.assert_equal("dbo.t", "dbo.new")

    # A table that is replicated already goes on.
    pipe.alter("capture", acceptcodepage=0)
    source.run("INSERT dbo.new VALUES (1, 'plain')")
    wait_for_job(source, instances(source, "dbo.new")[0], 1)
    home.piste("reload process=capture id=1 table=dbo.new")
    pipe.start()
    pipe.wait_until_equal("dbo.new")
    wait_for(lambda: "another code page" in str(home.status("capture")["notices"]), "a notice")
