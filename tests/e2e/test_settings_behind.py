"""New rules and write modes for a table that is behind the trail, or that another pipeline has written."""

import re

import pytest

from harness.matrix import cases, every_target, on, postgres

CONSTANT = "map=1,rule=(%.%.NULL:%.%.tag,type=int,value=7)"


def two_tables(pipe, **settings):
    for table in ("dbo.t", "dbo.other"):
        pipe.create(table, "id int PRIMARY KEY, v varchar(64)")
        pipe.source.run(f"INSERT INTO {table} VALUES (1, 'a'), (2, 'b')")
    pipe.prepare({"ddlinclude": "dbo.%"}, **settings)
    pipe.sync()


def fail_on_a_lock(pipe):
    """The next DDL of dbo.t suspends it."""
    (holder := pipe.target.another()).run("BEGIN; LOCK dbo.t IN ACCESS SHARE MODE")
    pipe.home.once("apply", code=75)
    holder.run("ROLLBACK")


def suspend_before(pipe, ddl):
    """dbo.t stops at a new row, and the apply reads past the DDL that follows."""
    pipe.target.run("ALTER TABLE dbo.t ADD CONSTRAINT small CHECK (id < 3)")
    pipe.source.run("INSERT INTO dbo.t VALUES (3, 'c')")
    pipe.source.run(ddl)
    pipe.home.once("capture")
    pipe.home.once("apply", code=65)
    pipe.target.run("ALTER TABLE dbo.t DROP CONSTRAINT small")


@pytest.mark.slow
@on("postgres-snowflake")
@pytest.mark.parametrize("is_noted", [False, True], ids=["unnoted", "noted"])
@pytest.mark.parametrize(
    ("setting", "column", "value"),
    [("map=1,rule=(%.%.NULL:%.%.tag,type=int,value=7)", "tag", 7), ("writemode=soft", "_piste_deleted", False)],
    ids=["rule", "mode"],
)
def test_a_new_setting_reaches_a_table_whose_rename_a_kill_has_cut(pipe, edge, is_noted, setting, column, value):
    two_tables(pipe)
    pipe.source.run("ALTER TABLE dbo.t RENAME TO u; INSERT INTO dbo.u VALUES (3)")
    pipe.home.once("capture")
    renames = []

    def kill_after_rename(sql):
        if "RENAME TO" in sql:
            renames.append(sql)
        # The first commit after the rename notes it in the checkpoint.
        if renames and (sql == "COMMIT" or not is_noted):
            apply.process.kill()

    edge.after = kill_after_rename
    apply = pipe.home.start("apply", 1, "--once")
    assert apply.process.wait() < 0
    edge.after = lambda sql: None
    pipe.alter("apply", setting)
    pipe.sync()
    assert pipe.target.run(f"SELECT id, {column} FROM dbo.u ORDER BY 1") == [(id, value) for id in (1, 2, 3)]


@postgres
@pytest.mark.parametrize(
    ("before", "after", "column", "value"),
    [
        ({"map": "1,rule=(dbo.u.NULL:dbo.u.tag,type=int,value=7)"}, CONSTANT, "tag", 7),
        ({"writemode": "dbo.u:soft"}, "writemode=soft", "_piste_deleted", False),
    ],
    ids=["rule", "mode"],
)
def test_a_suspended_table_gets_what_only_its_next_name_had(pipe, before, after, column, value):
    two_tables(pipe, **before)
    suspend_before(pipe, "ALTER TABLE dbo.t RENAME TO u")
    pipe.alter("apply", after)
    pipe.home.piste("resume id=1")
    pipe.sync()
    assert pipe.target.run(f"SELECT id, {column} FROM dbo.u ORDER BY 1") == [(id, value) for id in (1, 2, 3)]


@postgres
def test_masking_asks_for_the_reload_of_a_table_that_is_suspended_under_another_name(pipe):
    two_tables(pipe, map="1,rule=(dbo.u.v:dbo.u.v,value=hash)")
    suspend_before(pipe, "ALTER TABLE dbo.t RENAME TO u")
    pipe.alter("apply", "map=1,rule=(%.%.v:%.%.v,value=hash)")
    pipe.home.piste("resume id=1")
    assert "dbo.u needs a reload" in pipe.home.once("apply", code=65)


@postgres
def test_a_suspended_table_does_not_leave_its_mode_by_a_rename(pipe):
    two_tables(pipe, writemode="dbo.t:history")
    suspend_before(pipe, "ALTER TABLE dbo.t RENAME TO u")
    pipe.alter("apply", writemode="replica")
    pipe.home.piste("resume id=1")
    assert "has past rows by its column _piste_valid_to" in pipe.home.once("apply", code=78)


@postgres
def test_a_suspended_table_that_the_source_has_dropped_gets_a_new_column(pipe):
    two_tables(pipe, writemode="soft")
    suspend_before(pipe, "DROP TABLE dbo.t")
    pipe.alter("apply", CONSTANT)
    pipe.home.piste("resume id=1")
    pipe.sync()
    assert pipe.target.rows("dbo.t", "id", "tag", "_piste_deleted") == [(id, 7, True) for id in (1, 2, 3)]


@pytest.mark.slow
@postgres
def test_a_replica_whose_drop_has_been_held_up_can_become_a_log(pipe):
    two_tables(pipe, locktimeout=1)
    pipe.source.run("DROP TABLE dbo.t")
    pipe.home.once("capture")
    fail_on_a_lock(pipe)
    pipe.alter("apply", writemode="changelog")
    pipe.sync()
    assert pipe.target.run("SELECT _piste_op FROM dbo.t ORDER BY _piste_seq") == [("L",), ("L",), ("T",)]


@postgres
def test_a_new_mode_waits_for_a_columns_rename_that_a_kill_has_cut(pipe):
    two_tables(pipe)
    pipe.source.run("ALTER TABLE dbo.t RENAME v TO w")
    # The server carries out a statement that was waiting for a lock when its client was killed.
    pipe.target.run("ALTER TABLE dbo.t RENAME v TO w")
    pipe.alter("apply", writemode="history", metanames="fivetran")
    pipe.sync()
    assert pipe.target.rows("dbo.t", "w", "_fivetran_active") == [("a", True), ("b", True)]


@cases("policy", ("postgres-postgres", "log"), ("postgres-snowflake", "suspend"))
def test_a_new_rule_for_a_table_that_is_gone_from_the_target_holds_no_other(pipe, policy):
    two_tables(pipe, ontableerror=policy)
    pipe.target.run("DROP TABLE dbo.t")
    pipe.alter("apply", CONSTANT)
    pipe.source.run("INSERT INTO dbo.t VALUES (3, 'c'); INSERT INTO dbo.other VALUES (3, 'c')")
    pipe.home.once("capture")
    if policy == "log":
        pipe.home.once("apply")
        assert pipe.exceptions("table_name", "operation") == [("dbo.t", "TABLE")]
    else:
        assert "dbo.t is suspended" in pipe.home.once("apply", code=65)
    assert pipe.target.rows("dbo.other", "id", "tag") == [(1, 7), (2, 7), (3, 7)]


def stop_within(pipe, ddl, obstacle):
    """The target refuses the last step of the DDL on dbo.t."""
    two_tables(pipe)
    pipe.target.run(obstacle)
    pipe.source.run(ddl)
    pipe.home.once("capture")
    pipe.home.once("apply", code=65)


@postgres
def test_a_new_rule_skips_no_step_of_ddl_that_is_half_done(pipe):
    obstacle = "ALTER TABLE dbo.t ADD y int CONSTRAINT empty CHECK (y IS NULL)"
    stop_within(pipe, "ALTER TABLE dbo.t ADD x int DEFAULT 1, ADD y int DEFAULT 2", obstacle)
    pipe.target.run("ALTER TABLE dbo.t DROP CONSTRAINT empty")
    pipe.alter("apply", "map=1,rule=(dbo.t.v:NULL)")
    pipe.home.piste("resume id=1")
    pipe.sync()
    assert pipe.target.rows("dbo.t", "id", "x", "y") == [(1, 1, 2), (2, 1, 2)]


@postgres
def test_a_new_mode_keeps_the_column_whose_drop_has_been_refused(pipe):
    stop_within(pipe, "ALTER TABLE dbo.t ADD x int DEFAULT 1, DROP v", "CREATE VIEW dbo.reader AS SELECT v FROM dbo.t")
    pipe.alter("apply", writemode="soft")
    pipe.home.piste("resume id=1")
    pipe.source.run("ALTER TABLE dbo.t ADD v varchar(64)")
    pipe.sync()
    assert pipe.target.rows("dbo.t", "id", "x", "v") == [(1, 1, None), (2, 1, None)]
    assert pipe.target.run("SELECT v FROM dbo.reader ORDER BY 1") == [("a",), ("b",)]


@postgres
@pytest.mark.parametrize("way_out", ["set_back", "reload"])
def test_ddl_that_has_moved_a_column_ends_under_its_own_mode(pipe, way_out):
    stop_within(pipe, "ALTER TABLE dbo.t DROP v, ADD v int DEFAULT 5", "CREATE VIEW dbo.reader AS SELECT v FROM dbo.t")
    pipe.target.run("DROP VIEW dbo.reader")
    pipe.alter("apply", writemode="dbo.t:soft")
    pipe.home.piste("resume id=1")
    message = pipe.home.once("apply", code=78)
    assert "Set them back until it has ended" in message
    if way_out == "reload":
        pipe.home.piste(re.findall(r"piste (reload .*?option=R)", message)[0])
    else:
        pipe.alter("apply", writemode="replica")
        pipe.sync()
        pipe.alter("apply", writemode="dbo.t:soft")
    pipe.sync()
    assert pipe.target.rows("dbo.t", "id", "v", "_piste_deleted") == [(1, 5, False), (2, 5, False)]
    columns = "SELECT count(*) FROM information_schema.columns WHERE table_schema = 'dbo' AND table_name = 't'"
    assert pipe.target.value(columns) == 4


@pytest.mark.slow
@postgres
def test_a_replica_that_waits_for_its_reload_becomes_a_log_despite_ddl(pipe):
    two_tables(pipe, locktimeout=1)
    pipe.source.run("ALTER TABLE dbo.t ADD w int")
    pipe.home.once("capture")
    pipe.home.piste("reload process=capture id=1 table=dbo.t")
    pipe.home.once("capture")
    fail_on_a_lock(pipe)
    pipe.alter("apply", writemode="changelog")
    pipe.sync()
    pipe.home.piste("compare id=1")
    assert pipe.target.value("SELECT count(*) FROM dbo.t WHERE _piste_op IS NULL") == 0


@postgres
def test_a_suspended_log_catches_up_past_a_name_that_it_has_twice(pipe):
    two_tables(pipe, writemode="changelog")
    suspend_before(
        pipe, "ALTER TABLE dbo.t RENAME TO x; ALTER TABLE dbo.x RENAME TO y; ALTER TABLE dbo.other RENAME TO x"
    )
    pipe.target.run("ALTER TABLE dbo.x ADD CONSTRAINT small CHECK (id < 3)")
    pipe.source.run("INSERT INTO dbo.x VALUES (4, 'd')")
    pipe.source.run("ALTER TABLE dbo.x RENAME TO z; ALTER TABLE dbo.y RENAME TO x")
    pipe.home.once("capture")
    pipe.home.once("apply", code=65)
    pipe.target.run("ALTER TABLE dbo.x DROP CONSTRAINT small")
    pipe.home.piste("resume id=1")
    pipe.sync()
    for table, last in (("dbo.x", 3), ("dbo.z", 4)):
        assert pipe.target.run(f"SELECT id FROM {table} WHERE id > 0 ORDER BY 1") == [(1,), (2,), (last,)]


@every_target
def test_a_replicas_meta_columns_are_filled_when_it_becomes_a_log(pipe):
    two_tables(pipe, metacolumns="seq,committed_at")
    pipe.alter("apply", writemode="changelog")
    pipe.sync()
    assert pipe.target.value("SELECT count(*) FROM dbo.t WHERE _piste_seq > 0 AND _piste_committed_at IS NOT NULL") == 2


@postgres
def test_a_new_apply_refuses_past_rows_under_a_presets_names(pipe):
    pipe.create("dbo.t", "id int PRIMARY KEY, v int")
    pipe.target.run("CREATE TABLE dbo.t (id int, v int, _fivetran_end timestamptz)")
    pipe.prepare()
    refusal = "has past rows by its column _fivetran_end"
    assert refusal in pipe.home.piste("validate process=apply id=1", code=78)
    pipe.home.once("capture")
    assert refusal in pipe.home.once("apply", code=78)


def stop_within_a_reload(pipe, **settings):
    """The apply has met the reloads of two tables. The capture has begun one, and has yet to read most of it."""
    for table in ("dbo.t", "dbo.u"):
        pipe.create(table, "id int PRIMARY KEY, a int, b int")
        pipe.source.run(f"INSERT INTO {table} SELECT n, 1, 2 FROM generate_series(1, 300) n")
    pipe.prepare(flushbytes=0, **settings)
    pipe.sync()
    pipe.capture_start_of_reload("reload process=capture id=1 table=dbo.% apply=1")
    pipe.home.start("apply", 1, "--once").process.wait()


@pytest.mark.slow
@cases("mode", ("postgres-postgres", "replica"), ("postgres-mssql", "soft"), ("postgres-snowflake", "history"))
def test_a_column_that_is_left_out_during_a_reload_shifts_no_other(pipe, mode):
    stop_within_a_reload(pipe, writemode=mode)
    pipe.alter("apply", "map=1,rule=(%.%.a:NULL)", "map=2,rule=(%.%.NULL:%.%.tag,type=int,value=7)")
    pipe.source.run("UPDATE dbo.t SET b = 3 WHERE id = 1")
    pipe.home.once("capture")
    advice = set(re.findall(r"during its load\. Run piste (reload .*?apply=1)", pipe.home.once("apply", code=65)))
    # The load of the other table had not begun.
    assert len(advice) == 1
    pipe.home.piste(*advice)
    pipe.sync()
    current = " AND _piste_valid_to IS NULL" * (mode == "history")
    for table, unchanged in (("dbo.t", 299), ("dbo.u", 300)):
        assert pipe.target.value(f"SELECT count(*) FROM {table} WHERE b = 2 AND tag = 7{current}") == unchanged
