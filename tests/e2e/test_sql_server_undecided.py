"""What piste assumes of SQL Server, and Microsoft's documentation does not settle.

The stand-in agrees by construction. These tests are for a real server, where a failure names the assumption.
"""

import pytds
import pytest

from harness.matrix import on
from harness.mssql_cases import wait_for_job
from harness.system import wait_for

LARGE = "REPLICATE(CAST('x' AS nvarchar(max)), 20000)"


def with_cdc(source, **tables):
    source.run("EXEC sys.sp_cdc_enable_db")
    for name, columns in tables.items():
        source.run(f"CREATE TABLE dbo.{name} ({columns}); EXEC sys.sp_cdc_enable_table 'dbo', '{name}', NULL")


def test_command_ids_count_across_tables_and_agree_within_an_update(source):
    with_cdc(source, a="id int PRIMARY KEY, v int", b="id int PRIMARY KEY")
    source.run("BEGIN TRAN; INSERT dbo.a VALUES (1, 1); INSERT dbo.b VALUES (1); UPDATE dbo.a SET v = 2; COMMIT")
    wait_for_job(source, "dbo_a", 3)
    (insert,), (old,), (new,) = source.run("SELECT __$command_id FROM cdc.dbo_a_CT ORDER BY __$operation")
    assert insert < source.value("SELECT __$command_id FROM cdc.dbo_b_CT") < old == new


def test_the_new_row_of_an_update_has_unchanged_large_and_added_values(source):
    source.run(
        f"CREATE TABLE dbo.t (id int PRIMARY KEY, v int, body nvarchar(max)); INSERT dbo.t VALUES (1, 1, {LARGE})"
    )
    source.run("ALTER TABLE dbo.t ADD added int NOT NULL DEFAULT 7")
    source.run("EXEC sys.sp_cdc_enable_db; EXEC sys.sp_cdc_enable_table 'dbo', 't', NULL; UPDATE dbo.t SET v = 2")
    wait_for_job(source, "dbo_t", 2)
    assert source.run("SELECT LEN(body), added FROM cdc.dbo_t_CT WHERE __$operation = 4") == [(20000, 7)]


@on("mssql-mssql")
def test_large_values_pass_the_bulk_protocol(pipe):
    pipe.source.run(f"CREATE TABLE dbo.t (id int PRIMARY KEY, body nvarchar(max)); INSERT dbo.t VALUES (1, {LARGE})")
    pipe.prepare(bulkthreshold=1)
    pipe.sync()
    pipe.source.run(
        "INSERT dbo.t SELECT 2, body + body FROM dbo.t; INSERT dbo.t SELECT 3, body FROM dbo.t WHERE id = 1"
    )
    pipe.sync()
    pipe.assert_equal()


def test_an_idle_job_records_its_scans(source):
    with_cdc(source, t="id int PRIMARY KEY")
    last_scan = "SELECT MAX(end_time) FROM sys.dm_cdc_log_scan_sessions WHERE session_id > 0 AND error_count = 0"
    first = wait_for(lambda: source.value(last_scan), "a scan")
    wait_for(lambda: source.value(last_scan) > first, "a later scan")
    assert source.value("SELECT COUNT(*) FROM cdc.dbo_t_CT") == 0


def test_a_restore_starts_a_fork_that_names_its_origin(source):
    name = source.parameters["dbname"]
    fork = f"SELECT recovery_fork_guid, first_recovery_fork_guid, fork_point_lsn FROM sys.database_recovery_status WHERE database_id = DB_ID('{name}')"
    master = source.another(dbname="master")
    master.run(f"BACKUP DATABASE {name} TO DISK = '{name}.bak' WITH INIT")
    source.run("CREATE TABLE dbo.lost (id int)")
    before = master.value(fork)
    master.run(f"ALTER DATABASE {name} SET SINGLE_USER WITH ROLLBACK IMMEDIATE")
    master.run(f"RESTORE DATABASE {name} FROM DISK = '{name}.bak' WITH REPLACE")
    ((now, origin, point),) = master.run(fork)
    assert now != before and origin == before and point > 0


def test_cdc_refuses_a_table_with_a_column_set_whatever_columns_are_listed(source):
    with_cdc(source)
    source.run("CREATE TABLE dbo.t (id int PRIMARY KEY, s int SPARSE, c xml COLUMN_SET FOR ALL_SPARSE_COLUMNS)")
    with pytest.raises(pytds.DatabaseError, match="column set"):
        source.run("EXEC sys.sp_cdc_enable_table 'dbo', 't', NULL, @captured_column_list = 'id, s'")


def test_a_refused_procedure_leaves_no_transaction_open(source):
    with_cdc(source, t="id int PRIMARY KEY")
    with pytest.raises(pytds.DatabaseError):
        source.run("SET XACT_ABORT OFF; EXEC sys.sp_cdc_enable_table 'dbo', 't', NULL")
    assert source.value("SELECT @@TRANCOUNT") == 0


def test_a_look_up_by_id_passes_another_tables_open_ddl(source):
    source.run("CREATE TABLE dbo.t (id int PRIMARY KEY)")
    id, migration = source.value("SELECT OBJECT_ID('dbo.t')"), source.another()
    migration.run("BEGIN TRANSACTION; CREATE TABLE dbo.new (id int PRIMARY KEY)")
    source.run("SET LOCK_TIMEOUT 0")
    for view in ("tables", "columns", "indexes", "partitions"):
        assert source.run(f"SELECT object_id FROM sys.{view} WHERE object_id IN ({id})") == [(id,)]
    with pytest.raises(pytds.DatabaseError, match="Lock request"):
        source.run("SELECT name FROM sys.tables")
    migration.run("ROLLBACK")
