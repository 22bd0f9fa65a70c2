"""What other projects' tests record from real SQL Servers, asked of the source with SQL and rows of our own.

Estuary's snapshots show events with their update masks, but no before images of updates.
Debezium's integration tests show events with both images, but no masks.
"""

import uuid

import pytest

from harness.system import wait_for

DELETE, INSERT, BEFORE, AFTER = 1, 2, 3, 4


def enable(source, instance="first", columns=None):
    if not source.value("SELECT is_cdc_enabled FROM sys.databases WHERE name = DB_NAME()"):
        source.run("EXEC sys.sp_cdc_enable_db")
    listed = f", @captured_column_list = '{columns}'" if columns else ""
    source.run(
        "EXEC sys.sp_cdc_enable_table @source_schema = 'dbo', @source_name = 't', @role_name = NULL,"
        f" @capture_instance = '{instance}'{listed}"
    )


def create(source, columns, rows=None, instance="first"):
    """Table dbo.t with one capture instance, which has not seen the `rows`."""
    source.run(f"CREATE TABLE dbo.t ({columns})")
    if rows:
        source.run(f"INSERT INTO dbo.t VALUES {rows}")
    enable(source, instance)


def changes(source, count, columns, instance="first"):
    """Waits for `count` rows of the change table. Each is the operation, then the `columns`, where MASK is its mask."""
    sql = f"""SELECT [__$operation], {columns.replace("MASK", "[__$update_mask]")} FROM cdc.{instance}_CT
        ORDER BY [__$start_lsn], [__$command_id], [__$seqval], [__$operation]"""
    wait_for(lambda: len(source.run(sql)) >= count, "the capture job")
    return source.run(sql)


def captured(source, instance="first"):
    return {name: kind for name, kind in source.columns(f"cdc.{instance}_CT").items() if not name.startswith("__$")}


def load(pipe):
    pipe.prepare()
    pipe.sync()


def assert_replicated(pipe):
    pipe.sync()
    pipe.assert_equal()


@pytest.mark.slow
def test_a_key_update_is_a_delete_and_an_insert_at_one_position(source, pipe):
    """Debezium's updatePrimaryKey records the pair, Estuary's PrimaryKeyUpdate its masks and its text column."""
    create(source, "id int PRIMARY KEY, n int, note text", "(21, 8, 'gravel')")
    load(pipe)
    source.run("UPDATE dbo.t SET id = 34 WHERE id = 21")
    assert changes(source, 2, "MASK, id, n, note") == [
        (DELETE, b"\x07", 21, 8, None),
        (INSERT, b"\x07", 34, 8, "gravel"),
    ]
    deleted, inserted = changes(source, 2, "[__$start_lsn], [__$seqval]")
    assert deleted[1:] == inserted[1:]
    assert_replicated(pipe)


@pytest.mark.slow
def test_an_update_of_a_table_without_a_key_has_both_images(source, pipe):
    """Debezium's keylessTable records this."""
    create(source, "n int, v varchar(9)", "(21, 'sand')")
    load(pipe)
    source.run("UPDATE dbo.t SET n = 34")
    assert changes(source, 2, "n, v") == [(BEFORE, 21, "sand"), (AFTER, 34, "sand")]
    assert_replicated(pipe)


def test_a_delete_has_every_value_but_those_of_type_text(source, pipe):
    """Estuary's DeletedTextColumn and BitNotNullDeletion record this, NOT NULL columns included."""
    columns = "id int PRIMARY KEY, note text NOT NULL, v varchar(9), lit bit NOT NULL DEFAULT 1, wet bit"
    create(source, columns, "(21, 'gravel', 'sand', 0, NULL), (34, 'loam', 'clay', 1, 1)")
    load(pipe)
    source.run("DELETE FROM dbo.t")
    assert sorted(changes(source, 2, "MASK, id, note, v, lit, wet")) == [
        (DELETE, b"\x1f", 21, None, "sand", False, None),
        (DELETE, b"\x1f", 34, None, "clay", True, True),
    ]
    assert_replicated(pipe)


@pytest.mark.slow
def test_a_computed_column_has_a_mask_bit_that_no_update_sets(source, pipe):
    """Estuary's ComputedColumn records this."""
    create(source, "id int PRIMARY KEY, width int, depth int, area AS width * depth")
    load(pipe)
    source.run("INSERT INTO dbo.t (id, width, depth) VALUES (21, 3, NULL), (34, 5, 8)")
    source.run("UPDATE dbo.t SET depth = 13 WHERE id = 21")
    source.run("DELETE FROM dbo.t WHERE id = 34")
    masks = [row for row in changes(source, 5, "MASK") if row[0] != BEFORE]
    assert masks == [(INSERT, b"\x0f"), (INSERT, b"\x0f"), (AFTER, b"\x04"), (DELETE, b"\x0f")]
    assert_replicated(pipe)


def test_a_table_whose_key_is_computed_is_captured(source, pipe):
    """Estuary's ComputedPrimaryKey records this."""
    create(source, "n int NOT NULL, v varchar(9), id AS n PRIMARY KEY")
    load(pipe)
    source.run("INSERT INTO dbo.t (n, v) VALUES (21, 'sand')")
    source.run("INSERT INTO dbo.t (n, v) VALUES (34, 'clay')")
    source.run("DELETE FROM dbo.t WHERE id = 21")
    assert changes(source, 3, "MASK, n, v") == [
        (INSERT, b"\x07", 21, "sand"),
        (INSERT, b"\x07", 34, "clay"),
        (DELETE, b"\x07", 21, "sand"),
    ]
    assert_replicated(pipe)


@pytest.mark.slow
def test_an_update_sets_the_mask_bit_of_a_rowversion(source, pipe):
    """Estuary's RowversionTypes records this."""
    create(source, "id int PRIMARY KEY, stamp rowversion, n int, v varchar(9)")
    load(pipe)
    source.run("INSERT INTO dbo.t (id, n, v) VALUES (21, 8, 'sand')")
    source.run("UPDATE dbo.t SET v = 'clay'")
    inserted, _, updated = changes(source, 3, "MASK")
    assert (inserted, updated) == ((INSERT, b"\x0f"), (AFTER, b"\x0a"))
    assert_replicated(pipe)


def test_an_instance_holds_only_its_listed_columns(source):
    """Debezium's whenCaptureInstanceExcludesColumns tests record this."""
    source.run("CREATE TABLE dbo.t (id int PRIMARY KEY, v varchar(9), n int)")
    enable(source, columns="id, v")
    source.run("INSERT INTO dbo.t VALUES (21, 'sand', 8)")
    assert changes(source, 1, "id, v") == [(INSERT, 21, "sand")]
    assert list(captured(source)) == ["id", "v"]


def test_an_added_column_is_only_in_a_later_instance(source):
    """Estuary's AlterationAddColumn records the masks, Debezium's addColumnToTable the columns."""
    create(source, "id int PRIMARY KEY, v varchar(9)")
    source.run("ALTER TABLE dbo.t ADD n int NOT NULL DEFAULT 5")
    source.run("INSERT INTO dbo.t VALUES (21, 'sand', 8)")
    assert changes(source, 1, "MASK, id, v") == [(INSERT, b"\x03", 21, "sand")]
    enable(source, "second")
    source.run("INSERT INTO dbo.t VALUES (34, 'clay', 13)")
    assert changes(source, 1, "MASK, id, v, n", "second") == [(INSERT, b"\x07", 34, "clay", 13)]
    assert list(captured(source)) == ["id", "v"]


def test_capture_goes_on_after_a_column_is_dropped(source):
    """Debezium's removeColumnFromTable tests record this, with and without a second instance."""
    create(source, "gone varchar(9), id int PRIMARY KEY, v varchar(9)")
    source.run("ALTER TABLE dbo.t DROP COLUMN gone")
    source.run("INSERT INTO dbo.t VALUES (21, 'sand')")
    assert changes(source, 1, "id") == [(INSERT, 21)]
    enable(source, "second")
    assert list(captured(source, "second")) == ["id", "v"]


def test_a_captured_column_of_digits_may_become_an_integer(source):
    """Debezium's changeColumn records this, and that a number may end in a blank."""
    create(source, "id int PRIMARY KEY, v varchar(9)")
    source.run("INSERT INTO dbo.t VALUES (21, '55')")
    assert changes(source, 1, "v") == [(INSERT, "55")]
    source.run("ALTER TABLE dbo.t ALTER COLUMN v int")
    enable(source, "second")
    source.run("INSERT INTO dbo.t VALUES (34, '89 ')")
    assert changes(source, 1, "v", "second") == [(INSERT, 89)]


def test_a_column_is_renamed_between_two_instances_of_one_name(source):
    """Debezium's whenCaptureInstanceExcludesColumnsAndColumnsRenamed records this."""
    create(source, "id int PRIMARY KEY, v varchar(9)")
    source.run("EXEC sys.sp_cdc_disable_table @source_schema = 'dbo', @source_name = 't', @capture_instance = 'all'")
    source.run("EXEC sp_rename 't.v', 'soil', 'COLUMN'")
    enable(source)
    source.run("INSERT INTO dbo.t VALUES (21, 'sand')")
    assert changes(source, 1, "id, soil") == [(INSERT, 21, "sand")]


def test_a_renamed_table_keeps_its_instance(source):
    """Debezium's shouldStreamToOldTableAfterRename records this."""
    create(source, "id int PRIMARY KEY")
    source.run("INSERT INTO dbo.t VALUES (21)")
    source.run("EXEC sp_rename 't', 'u'")
    source.run("INSERT INTO dbo.u VALUES (34)")
    assert changes(source, 2, "id") == [(INSERT, 21), (INSERT, 34)]


@pytest.mark.slow
def test_a_captured_table_may_be_dropped_and_created_again(source, pipe):
    """Estuary's DroppedAndRecreatedTable records this."""
    create(source, "id int PRIMARY KEY, note text", "(21, 'gravel')")
    load(pipe)
    source.run("DROP TABLE dbo.t")
    create(source, "id int PRIMARY KEY, note text", "(34, 'loam')", "second")
    source.run("INSERT INTO dbo.t VALUES (55, 'peat')")
    assert changes(source, 1, "MASK, id, note", "second") == [(INSERT, b"\x03", 55, "peat")]
    assert_replicated(pipe)


def test_keys_sort_and_round_as_their_types_do(source):
    """Estuary's ScanKeyTypes record which bytes of a uniqueidentifier count first, and the ticks of a datetime."""
    keys = [uuid.UUID(bytes=b"\x77" * at + b"\x22" + b"\x77" * (15 - at)) for at in range(16)]
    source.run("CREATE TABLE dbo.t (id uniqueidentifier PRIMARY KEY, place int)")
    source.run("INSERT INTO dbo.t VALUES " + ", ".join(f"('{key}', {at})" for at, key in enumerate(keys)))
    places = [at for (at,) in source.run("SELECT place FROM dbo.t ORDER BY id")]
    assert places == [*range(10, 16), 8, 9, *range(7, -1, -1)]
    source.run("CREATE TABLE dbo.u (id datetime PRIMARY KEY)")
    source.run("INSERT INTO dbo.u VALUES ('2014-03-09T05:06:07.421'), ('2014-03-09T05:06:07.423')")
    assert source.rows("dbo.u") == [("2014-03-09 05:06:07.42",), ("2014-03-09 05:06:07.423",)]
