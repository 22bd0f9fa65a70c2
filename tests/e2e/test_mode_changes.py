"""Tables that exist already and get another write mode, or other meta columns."""

import re

import pytest

from harness.matrix import every_target, on, postgres
from harness.scenarios import set_up
from harness.write_modes import (
    EACH_MODE,
    assert_current,
    in_each,
    log,
    one_of_each,
    soft,
    versions,
)


@every_target
def test_a_replica_moves_to_each_mode_in_place(pipe):
    one_of_each(pipe, "id int PRIMARY KEY, v int NOT NULL", writemode="replica")
    pipe.alter("apply", writemode=EACH_MODE)
    in_each(pipe, "UPDATE {} SET v = 11 WHERE id = 1", "DELETE FROM {} WHERE id = 2")
    pipe.sync()
    assert soft(pipe) == [(1, 11, False), (2, 20, True)]
    assert versions(pipe) == [(1, 10, 0, 1), (1, 11, 1, None), (2, 20, 0, 2)]
    assert log(pipe, "id") == [("L", 1), ("L", 2), ("U", 1), ("D", 2)]
    assert_current(pipe)


@pytest.mark.slow
@postgres
@pytest.mark.parametrize("way_out", ["back", "anew"])
@pytest.mark.parametrize("mode", ["replica", "history"])
def test_a_move_that_would_take_past_rows_for_current_ones_is_refused(simple, mode, way_out):
    pipe = simple
    pipe.alter("apply", writemode="soft", metanames="deleted:gone")
    pipe.source.run("DELETE FROM dbo.t; INSERT INTO dbo.t VALUES (2, 'b')")
    pipe.sync()
    pipe.alter("apply", writemode=mode, metanames="")
    message = pipe.home.once("apply", code=78)
    assert "has past rows by its column gone" in message
    pipe.home.piste("reload process=capture id=1 table=dbo.t option=T")
    pipe.home.once("capture")
    pipe.home.once("apply", code=78)
    kept = "dbo.t"
    if way_out == "back":
        pipe.alter("apply", writemode="soft", metanames="deleted:gone")
    else:
        pipe.target.run("ALTER TABLE dbo.t RENAME TO kept")
        kept = "dbo.kept"
        pipe.home.piste(re.findall(r"piste (reload .*?option=R)", message)[0])
    pipe.sync()
    assert pipe.target.rows(kept, "id", "gone") == [(1, True), (2, False)]
    assert_current(pipe)


@every_target
def test_meta_columns_and_their_names(simple):
    pipe = simple
    pipe.alter("apply", metacolumns="synced_at, Commit Time,position,seq,inserted_at")
    pipe.source.run("INSERT INTO dbo.t VALUES (2, 'b')")
    pipe.sync()
    names = ("id", "_piste_inserted_at", "_piste_synced_at", "_piste_committed_at", "_piste_position", "_piste_seq")
    old, inserted = pipe.target.rows("dbo.t", *names)
    assert old == (1, *[None] * 5) and all(inserted)
    pipe.alter("apply", metanames="seq:number")
    pipe.source.run("UPDATE dbo.t SET v = 'c' WHERE id = 2")
    pipe.sync()
    _, updated = pipe.target.rows("dbo.t", *names[:-1], "number")
    assert [new != was for new, was in zip(updated, inserted, strict=True)] == [False, False, True, True, True, True]
    assert len(pipe.target.columns("dbo.t")) == 7
    assert_current(pipe)


@on("mssql-snowflake")
def test_a_table_that_fivetran_has_filled_goes_on(pipe):
    pipe.create("dbo.t", "id int PRIMARY KEY, v int")
    pipe.source.run("INSERT INTO dbo.t VALUES (1, 10), (3, 30)")
    pipe.target.create_schemas("shop_dbo")
    pipe.target.run("""CREATE TABLE shop_dbo.t (id NUMBER(38,0), v NUMBER(38,0),
        _fivetran_deleted BOOLEAN, _fivetran_synced TIMESTAMP_TZ(9))""")
    filled = "(1, 10, false), (2, 20, true), (4, 40, false)"
    pipe.target.run(f"INSERT INTO shop_dbo.t (id, v, _fivetran_deleted) VALUES {filled}")
    set_up(pipe.home, "from-fivetran", SRC=pipe.source, DWH=pipe.target)
    pipe.sync()
    rows = pipe.target.rows("shop_dbo.t", "id", "_fivetran_deleted", "_fivetran_synced")
    assert [(id, deleted, bool(synced)) for id, deleted, synced in rows] == [
        *[(1, False, False), (2, True, False)],
        *[(3, False, True), (4, True, True)],
    ]
    assert_current(pipe)


@postgres
def test_a_table_that_exists_is_valid_without_meta_columns(pipe):
    pipe.create("dbo.t", "id int PRIMARY KEY")
    pipe.target.run("CREATE TABLE dbo.t (id int PRIMARY KEY)")
    pipe.source.run("INSERT INTO dbo.t VALUES (1)")
    pipe.prepare(writemode="history")
    pipe.home.piste("validate")
    pipe.sync()
    assert versions(pipe, "id", table="dbo.t") == [(1, 0, None)]


@pytest.mark.slow
@every_target
def test_the_active_flag_is_right_in_rows_that_were_written_without_it(pipe):
    one_of_each(pipe)

    def active():
        return pipe.target.rows("dbo.history", "id", "v", "_fivetran_active")

    in_each(pipe, "UPDATE {} SET v = 11 WHERE id = 1")
    pipe.sync()
    pipe.alter("apply", metanames="fivetran")
    pipe.sync()
    assert active() == [(1, 10, False), (1, 11, True), (2, 20, True)]
    pipe.alter("apply", metanames="")
    in_each(pipe, "UPDATE {} SET v = 21 WHERE id = 2")
    pipe.sync()
    pipe.alter("apply", metanames="fivetran")
    pipe.sync()
    assert active() == [(1, 10, False), (1, 11, True), (2, 20, False), (2, 21, True)]
