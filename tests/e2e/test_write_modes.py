"""Tables that keep deleted rows, every change, or every version."""

import re

import pytest

from harness.matrix import cases, every_database, every_target, on, postgres
from harness.workload import Changes
from harness.write_modes import (
    EACH_MODE,
    MODES,
    ONE_OF_EACH,
    assert_current,
    in_each,
    log,
    one_of_each,
    soft,
    versions,
)


@cases(
    "bulkthreshold",
    ("postgres-postgres", 0),
    ("mssql-mssql", 1),
    ("postgres-snowflake", 0),
    ("mssql-snowflake", 1),
    ("postgres-mssql", 0),
    ("mssql-postgres", 1),
)
@pytest.mark.parametrize("syncs", ["once", "after each"])
def test_what_each_mode_holds(pipe, bulkthreshold, syncs):
    one_of_each(pipe, bulkthreshold=bulkthreshold)
    for transaction in (
        "UPDATE {} SET v = 11 WHERE id = 1; UPDATE {} SET v = 12 WHERE id = 1",
        "DELETE FROM {} WHERE id = 1; INSERT INTO {} VALUES (3, 30)",
        "UPDATE {} SET id = 4 WHERE id = 2",
        "INSERT INTO {} VALUES (2, 21), (5, 50); DELETE FROM {} WHERE id = 5",
    ):
        in_each(pipe, transaction)
        if syncs == "after each":
            pipe.sync()
    pipe.sync()
    assert soft(pipe) == [(1, 12, True), (2, 21, False), (3, 30, False), (4, 20, False), (5, 50, True)]
    assert versions(pipe) == [
        (1, 10, 0, 1),
        (1, 12, 1, 2),
        (2, 20, 0, 3),
        (2, 21, 4, None),
        (3, 30, 2, None),
        (4, 20, 3, None),
    ]
    # SQL Server records a new key as a delete and an insert.
    moved = [("U", 4, 2)] if pipe.source.kind == "postgres" else [("D", 2, None), ("I", 4, None)]
    plain = [(letter, int(id), None) for letter, id in "L1 L2 U1 U1 D1 I3 I2 I5 D5".split()]
    assert log(pipe, "id", "_piste_old_id") == plain[:6] + moved + plain[6:]
    assert_current(pipe)


@pytest.mark.slow
@every_target
@pytest.mark.parametrize("bulkthreshold", [0, 1])
def test_large_values_that_the_source_leaves_out(pipe, bulkthreshold):
    large = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 200) n)"
    one_of_each(pipe, "id int PRIMARY KEY, v int, large text", f"(1, 10, {large})", bulkthreshold=bulkthreshold)
    value = pipe.source.value(f"SELECT {large}")
    in_each(pipe, "UPDATE {} SET v = 11", "UPDATE {} SET v = 12")
    pipe.sync()
    in_each(pipe, "UPDATE {} SET id = 2", "UPDATE {} SET v = 13")
    pipe.sync()
    assert soft(pipe, "id", "v", "large") == [(1, 12, value, True), (2, 13, value, False)]
    assert [row[:3] for row in versions(pipe, "id", "v", "large")] == [
        (id, v, value) for id, v in [(1, 10), (1, 11), (1, 12), (2, 12), (2, 13)]
    ]
    assert log(pipe, "large", "_piste_unchanged") == [("L", value, None), *[("U", None, '["large"]')] * 4]
    assert_current(pipe)


@every_target
def test_a_truncation_retires_rows(pipe):
    one_of_each(pipe)
    in_each(pipe, "UPDATE {} SET v = 11 WHERE id = 1; TRUNCATE {}; INSERT INTO {} VALUES (1, 12)")
    pipe.sync()
    assert soft(pipe) == [(1, 12, False), (2, 20, True)]
    assert versions(pipe) == [(1, 10, 0, 1), (1, 12, 1, None), (2, 20, 0, 1)]
    assert log(pipe)[2:] == [("U", 1, 11), ("T", None, None), ("I", 1, 12)]
    assert_current(pipe)


@pytest.mark.slow
@every_database
@pytest.mark.parametrize("option", ["", "option=R"])
def test_a_reload_skips_no_change_and_adds_only_what_differs(pipe, option):
    one_of_each(pipe, rows="(1, 10), (2, 20), (3, 30)")
    for table in ("dbo.soft", "dbo.history"):
        pipe.target.run(f"UPDATE {table} SET id = 9 WHERE id = 2")
        pipe.target.run(f"UPDATE {table} SET v = 0 WHERE id = 3")
    in_each(pipe, "UPDATE {} SET v = 11 WHERE id = 1", "UPDATE {} SET v = 12 WHERE id = 1")
    pipe.home.once("capture")
    pipe.home.piste(f"reload process=capture id=1 table=dbo.% {option}")
    pipe.sync()
    assert soft(pipe) == [(1, 12, False), (2, 20, False), (3, 30, False), (9, 20, True)]
    assert versions(pipe) == [
        *[(1, 10, 0, 1), (1, 11, 1, 2), (1, 12, 2, None)],
        *[(2, 20, 3, None), (3, 0, 0, 3), (3, 30, 3, None), (9, 20, 0, 3)],
    ]
    assert [letter for letter, *_ in log(pipe)] == list("LLLUUTLLL")
    assert_current(pipe)


@postgres
def test_only_a_recreation_for_this_apply_destroys_the_past(pipe):
    one_of_each(pipe)
    in_each(pipe, "DELETE FROM {} WHERE id = 1")
    pipe.home.piste("reload process=capture id=1 table=dbo.% apply=1 option=R")
    pipe.sync()
    assert (soft(pipe), versions(pipe), log(pipe)) == ([(2, 20, False)], [(2, 20, 0, None)], [("L", 2, 20)])


@pytest.mark.slow
@on("postgres-postgres", "postgres-mssql", "postgres-snowflake")
def test_a_table_takes_its_changes_during_a_load(pipe):
    for table in ONE_OF_EACH:
        pipe.create(table, "id int PRIMARY KEY, v int")
    in_each(pipe, "INSERT INTO {} SELECT n, 0 FROM generate_series(1, 3000) n")
    pipe.prepare({"loadrate": 3000, "loadparallel": 3}, writemode=EACH_MODE)
    capture = pipe.home.start("capture")
    rounds = 0
    while rounds == 0 or len(pipe.home.dump("load_end")) < 3:
        if pipe.home.status("capture")["sequence"]:
            rounds += 1
            in_each(
                pipe, f"UPDATE {{}} SET v = {rounds} WHERE id IN (1, 3000); DELETE FROM {{}} WHERE id = {rounds + 1}"
            )
    capture.stop()
    pipe.sync()
    letters = "".join(letter for letter, *_ in log(pipe))
    assert re.fullmatch("[UD]+TL+[UD]*", letters)
    assert_current(pipe)


@pytest.mark.slow
@on("postgres-postgres", "postgres-mssql", "postgres-snowflake")
def test_a_dropped_table_makes_way_for_one_that_cannot_go_on_in_it(pipe):
    one_of_each(pipe, rows="(1, 10)")
    pipe.create("dbo.new", "id int PRIMARY KEY, v int")
    pipe.alter("apply", writemode=f"{EACH_MODE},dbo.new:history")
    pipe.source.run("INSERT INTO dbo.new VALUES (2, 20)")
    pipe.sync()
    in_each(pipe, "DROP TABLE {}")
    pipe.source.run("ALTER TABLE dbo.new RENAME TO history")
    pipe.home.once("capture")
    pipe.source.run("CREATE TABLE dbo.soft (id int, v int PRIMARY KEY)")
    pipe.source.run("CREATE TABLE dbo.log (id int PRIMARY KEY, v date)")
    pipe.sync()
    kept = {table.split("__")[0]: table for table in pipe.target.tables() if re.search(r"__dropped_\d+$", table)}
    assert soft(pipe, table=kept["dbo.soft"]) == [(1, 10, True)]
    assert log(pipe, table=kept["dbo.log"]) == [("L", 1, 10), ("T", None, None)]
    assert versions(pipe, table=kept["dbo.history"]) == [(1, 10, 0, 1)]
    assert versions(pipe) == [(2, 20, 0, None)]
    assert_current(pipe)


@pytest.mark.slow
@every_database
def test_dropped_columns_and_tables_keep_their_data(pipe):
    one_of_each(pipe, "id int PRIMARY KEY, v int NOT NULL, w int", "(1, 10, 0)")
    for table in ONE_OF_EACH:
        pipe.source.run(f"ALTER TABLE {table} DROP COLUMN v")
    in_each(pipe, "INSERT INTO {} VALUES (2, 0)")
    pipe.sync()
    for table in ONE_OF_EACH:
        pipe.source.run(f"ALTER TABLE {table} ADD v int")
    pipe.sync()
    assert_current(pipe)
    for table in ONE_OF_EACH:
        (kept,) = [name for name in pipe.target.columns(table) if re.fullmatch(r"v__dropped_\d+", name.lower())]
        assert pipe.target.rows(table, "id", kept, "v") == [(1, 10, None), (2, None, None)]
        pipe.source.run(f"DROP TABLE {table}")
    pipe.sync()
    assert soft(pipe, "id") == [(1, True), (2, True)]
    assert versions(pipe, "id") == [(1, 0, 2), (2, 1, 2)]
    assert log(pipe, "id") == [("L", 1), ("I", 2), ("T", None)]

    for table in ONE_OF_EACH:
        pipe.create(table, "id int PRIMARY KEY, x int")
    in_each(pipe, "INSERT INTO {} VALUES (2, 5)")
    pipe.sync()
    assert soft(pipe, "id", "x") == [(1, None, True), (2, 5, False)]
    assert versions(pipe, "id", "x") == [(1, None, 0, 2), (2, None, 1, 2), (2, 5, 3, None)]
    assert_current(pipe)


@pytest.mark.slow
@every_database
def test_compare_repairs_each_mode(pipe):
    one_of_each(pipe, rows="(1, 10), (2, 20), (3, 30)")
    in_each(pipe, "DELETE FROM {} WHERE id = 3")
    pipe.sync()
    for table in ONE_OF_EACH:
        pipe.target.run(f"UPDATE {table} SET v = 0 WHERE id = 1")
        pipe.target.run(f"UPDATE {table} SET id = 9 WHERE id = 2")
    report = pipe.home.run("piste", "compare", "id=1", code=1) and pipe.home.last_stdout
    for difference in ("id=1 differs in v", "id=2 is missing", "id=9 is extra"):
        assert report.count(difference) == 3
    pipe.home.piste("compare id=1 --repair")
    assert soft(pipe) == [(1, 10, False), (2, 20, False), (3, 30, True), (9, 20, True)]
    assert_current(pipe)


@postgres
def test_a_keyless_table_can_only_be_logged(pipe):
    pipe.create("dbo.t", "n int", keyless=True)
    pipe.source.run("INSERT INTO dbo.t VALUES (1), (1)")
    pipe.prepare(writemode="changelog")
    pipe.sync()
    pipe.source.run("UPDATE dbo.t SET n = 2 WHERE ctid = (SELECT min(ctid) FROM dbo.t)")
    pipe.sync()
    assert log(pipe, "n", table="dbo.t") == [("L", 1), ("L", 1), ("D", 1), ("I", 2)]
    assert_current(pipe)
    assert "dbo.t has no key, which history needs" in pipe.home.piste(
        "alter process=apply id=1 writemode=history", code=78
    )


@pytest.mark.slow
@postgres
def test_what_would_change_the_past_is_refused(pipe):
    one_of_each(pipe)
    in_each(pipe, "UPDATE {} SET v = 0")
    pipe.sync()
    (position,) = {line["position"] for line in pipe.home.dump("change")}
    assert "recorded twice" in pipe.home.piste(f"reset process=apply id=1 lsn={position}", code=78)
    pipe.source.run(
        "UPDATE dbo.history SET v = id; ALTER TABLE dbo.history DROP CONSTRAINT history_pkey, ADD PRIMARY KEY (v)"
    )
    pipe.home.once("capture")
    message = pipe.home.once("apply", code=65)
    assert "its past rows have the old one" in message and "create the table anew" not in message
    pipe.target.run("ALTER TABLE dbo.history RENAME TO kept")
    pipe.home.piste(re.findall(r"piste (reload .*?option=R)", message)[0])
    pipe.sync()
    assert len(pipe.target.rows("dbo.kept")) == 6
    assert_current(pipe)


@pytest.mark.slow
@cases("mode", *[(pair, mode) for pair in ("postgres-postgres", "mssql-mssql", "postgres-snowflake") for mode in MODES])
def test_tuning_changes_no_row(pipe, mode):
    changes = Changes(pipe, 7)
    changes.run(5)
    tables = "dbo.keyed,dbo.account"
    pipe.prepare({"dmlinclude": tables}, writemode=mode)
    pipe.target.create_schemas("other")
    pipe.add_apply(
        2,
        pipe.target,
        "map=1,rule=(dbo.%:other.%)",
        writemode=mode,
        readbytes=1,
        flushbytes=0,
        maxtxbytes=1,
        bulkthreshold=1,
    )
    pipe.home.once("capture")
    changes.run(20)
    changes.run_large()
    pipe.sync()
    pipe.home.once("apply", 2)
    for table in tables.split(","):
        columns = [name for name in pipe.target.columns(table) if name.lower() != "_piste_synced_at"]
        assert pipe.target.rows(table, *columns) == pipe.target.rows(table.replace("dbo", "other"), *columns)
    assert_current(pipe)


@postgres
def test_masking_says_that_past_rows_keep_their_values(simple):
    simple.alter("apply", writemode="history")
    simple.sync()
    assert "past rows keep their old values" in simple.alter("apply", "map=1,rule=(dbo.t.v:dbo.t.v,value=hash)")


@postgres
def test_a_new_apply_does_not_record_changes_again(pipe):
    one_of_each(pipe)
    in_each(pipe, "UPDATE {} SET v = 0")
    pipe.sync()
    before = versions(pipe), log(pipe)
    pipe.home.piste("remove process=apply id=1")
    pipe.add_apply(1, pipe.target, writemode=EACH_MODE)
    assert "recorded twice" in pipe.home.once("apply", code=65)
    assert (versions(pipe), log(pipe)) == before
    for table in ONE_OF_EACH:
        pipe.target.run(f"ALTER TABLE {table} RENAME TO kept_{table.removeprefix('dbo.')}")
    pipe.sync()
    assert (versions(pipe), log(pipe)) == before


@postgres
def test_preview_shows_the_mode_and_promote_refuses_past_rows(pipe):
    one_of_each(pipe)
    preview = pipe.home.piste("alter process=apply id=1 preview=1")
    assert "writemode=history" in preview and "_piste_valid_to" in preview
    assert "an application would find rows in it" in pipe.home.piste("promote id=1", code=78)
    pipe.home.piste("promote id=1 force=1")


@pytest.mark.slow
@on("postgres-snowflake")
@pytest.mark.parametrize(
    ("setting", "statements"),
    [("writemode=replica", 1), *[(f"writemode={mode}", 1) for mode in MODES], ('subset=1,rule=(%.%;"v > 0")', 3)],
)
def test_statements_do_not_grow_with_rows_and_none_is_sent_while_idle(pipe, edge, setting, statements):
    pipe.create("dbo.t", "id int PRIMARY KEY, v int")
    pipe.source.run("INSERT INTO dbo.t SELECT n, 1 FROM generate_series(1, 2000) n")
    pipe.prepare(bulkthreshold=1)
    pipe.alter("apply", setting)
    pipe.sync()
    sent = []
    for rows in (3, 1500, 0):
        pipe.source.run(f"UPDATE dbo.t SET v = v + 1 WHERE id <= {rows}; DELETE FROM dbo.t WHERE id = {rows}")
        edge.statements.clear()
        pipe.sync()
        sent.append([sql for sql, used_warehouse in edge.statements if used_warehouse])
    assert len(sent[0]) == len(sent[1]) and sent[2] == []
    assert sum('"DBO"."T"' in sql or "PISTE_ROW" in sql for sql in sent[1]) == statements


@pytest.mark.slow
@on("postgres-postgres", "postgres-mssql", "postgres-snowflake")
@pytest.mark.parametrize("end", ["DROP TABLE dbo.x", "ALTER TABLE dbo.x RENAME TO last"], ids=["dropped", "renamed"])
def test_a_suspended_table_catches_up_past_a_name_that_another_has_by_now(pipe, end):
    for table in ("dbo.t", "dbo.u"):
        pipe.create(table, "id int PRIMARY KEY, v int")
    pipe.prepare({"ddlinclude": "dbo.%"}, writemode="changelog")
    pipe.sync()
    pipe.target.run("ALTER TABLE dbo.t DROP COLUMN v")
    pipe.source.run("INSERT INTO dbo.t VALUES (1, 10); INSERT INTO dbo.u VALUES (7, 70)")
    pipe.home.once("capture"), pipe.home.once("apply", code=65)
    for sql in ("ALTER TABLE dbo.t RENAME TO x", "UPDATE dbo.x SET v = 11", end, "ALTER TABLE dbo.u RENAME TO x"):
        pipe.source.run(sql)
        pipe.home.once("capture")
    pipe.home.once("apply", code=65)
    pipe.target.run("ALTER TABLE dbo.t ADD v int")
    pipe.home.piste("resume id=1")
    pipe.sync()
    assert log(pipe, table="dbo.x") == [("I", 7, 70)]
    (kept,) = [table for table in pipe.target.tables() if re.fullmatch(r"dbo\.(last|x__dropped_\d+)", table)]
    truncation = [("T", None, None)] if "DROP" in end else []
    assert log(pipe, table=kept) == [("I", 1, 10), ("U", 1, 11), *truncation]
    assert (kept == "dbo.last") == ("RENAME" in end)
    pipe.home.piste("compare id=1")
