"""Tables that hold only the rows for which a condition is true."""

import re

import pytest

from harness.matrix import cases, every_database, every_target, on, postgres
from harness.remedies import follow

LARGE = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 200) n)"


def subset(condition="region = 7", mask="dbo.%"):
    return f'1,rule=({mask};"{condition}")'


def regions(pipe, columns="id int PRIMARY KEY, region int, v int", **settings):
    """Table dbo.t, with a row in the subset, one outside it, and one for which the condition is NULL."""
    pipe.create("dbo.t", columns, keyless="PRIMARY" not in columns)
    pipe.source.run("INSERT INTO dbo.t (id, region, v) VALUES (1, 7, 10), (2, 8, 20), (3, NULL, 30)")
    pipe.prepare({"ddlinclude": "dbo.%"}, **{"subset": subset()} | settings)
    pipe.sync()


MOVES = (
    "UPDATE dbo.t SET region = 7 WHERE id = 2",
    "UPDATE dbo.t SET v = 11 WHERE id = 1; UPDATE dbo.t SET v = v + 1 WHERE id > 1",
    "UPDATE dbo.t SET region = 9, v = 99 WHERE id = 1",
    "UPDATE dbo.t SET v = 98 WHERE id = 1",
    "INSERT INTO dbo.t (id, region, v) VALUES (4, 7, 40), (5, 8, 50)",
    "DELETE FROM dbo.t WHERE id IN (3, 4)",
    "UPDATE dbo.t SET region = 7 WHERE id = 1",
)


def assert_equal(pipe):
    assert "Equal: 1, different: 0" in pipe.home.piste("compare id=1")


@cases(
    "mode, bulkthreshold, syncs",
    ("postgres-postgres", "changelog", 0, "after each"),
    ("postgres-postgres", "changelog", 1, "once"),
    ("mssql-mssql", "changelog", 1, "after each"),
    ("postgres-snowflake", "changelog", 1, "after each"),
    ("mssql-snowflake", "replica", 0, "once"),
    ("postgres-mssql", "replica", 0, "once"),
    ("mssql-postgres", "soft", 1, "after each"),
    ("postgres-snowflake", "history", 0, "once"),
)
def test_a_row_that_moves_in_is_inserted_and_one_that_moves_out_is_deleted(pipe, mode, bulkthreshold, syncs):
    regions(pipe, writemode=mode, bulkthreshold=bulkthreshold)
    for sql in MOVES:
        pipe.source.run(sql)
        if syncs == "after each":
            pipe.sync()
    pipe.sync()
    if mode == "changelog":
        log = [row[1:] for row in pipe.target.rows("dbo.t", "_piste_seq", "_piste_op", "id", "v")]
        assert [(op, id, v if op != "D" or id == 1 else "any") for op, id, v in log] == [
            *[("L", 1, 10), ("I", 2, 20), ("U", 1, 11), ("U", 2, 21)],
            # The values with which a row has left are not the subset's.
            *[("D", 1, None), ("I", 4, 40), ("D", 4, "any"), ("I", 1, 98)],
        ]
    elif mode == "history":
        assert pipe.target.rows("dbo.t", "id", "v") == [(1, 10), (1, 11), (1, 98), (2, 20), (2, 21), (4, 40)]
    elif mode == "soft":
        assert pipe.target.rows("dbo.t", "id", "v", "_piste_deleted") == [(1, 98, False), (2, 21, False), (4, 40, True)]
    else:
        assert pipe.target.rows("dbo.t") == [(1, 7, 98), (2, 7, 21)]
    assert pipe.exceptions("error") == []
    assert_equal(pipe)


@on("postgres-postgres", "postgres-mssql", "postgres-snowflake")
def test_a_log_knows_its_rows_after_a_new_key_and_a_truncation(pipe):
    regions(pipe, writemode="changelog")
    for sql in (
        "UPDATE dbo.t SET id = 11 WHERE id = 1; UPDATE dbo.t SET id = 1 WHERE id = 2",
        "UPDATE dbo.t SET v = 0",
        "TRUNCATE dbo.t; INSERT INTO dbo.t VALUES (11, 8, 0)",
        "DELETE FROM dbo.t",
    ):
        pipe.source.run(sql)
        pipe.sync()
    log = [row[1:] for row in pipe.target.rows("dbo.t", "_piste_seq", "_piste_op", "id")]
    assert log == [("L", 1), ("U", 11), ("U", 11), ("T", None)]


@every_database
def test_a_table_without_a_key_goes_by_its_old_rows(pipe):
    regions(pipe, "id int, region int, v int")
    pipe.source.run("INSERT INTO dbo.t VALUES (6, 8, 0), (6, 8, 0); UPDATE dbo.t SET region = 7 WHERE id = 6")
    for sql in MOVES:
        pipe.source.run(sql)
    pipe.sync()
    assert pipe.target.rows("dbo.t") == [(1, 7, 98), (2, 7, 21), (6, 7, 1), (6, 7, 1)]
    assert pipe.exceptions("error") == []
    assert_equal(pipe)


@pytest.mark.slow
@every_database
def test_compare_judges_and_repairs_a_subset(pipe):
    regions(pipe, bulkthreshold=1)
    pipe.target.run("DELETE FROM dbo.t")
    pipe.target.run("INSERT INTO dbo.t VALUES (2, 8, 20)")
    pipe.home.piste("compare id=1", code=1)
    assert re.search(r"dbo.t +\S+ +1 +1 +1 +0 +0 +different", pipe.home.last_stdout)
    pipe.home.piste("compare id=1 --repair")
    assert pipe.target.rows("dbo.t") == [(1, 7, 10)]
    # Rows that move while the apply is stopped are no differences.
    pipe.source.run("UPDATE dbo.t SET region = 15 - region")
    pipe.home.piste("compare id=1", code=75)
    assert "different: 0" in pipe.home.last_stdout


@pytest.mark.slow
@postgres
@pytest.mark.parametrize("mode", ["replica", "history"])
def test_a_row_never_moves_in_without_its_large_value(pipe, mode):
    regions(pipe, "id int PRIMARY KEY, region int, v int, large text", writemode=mode)
    value = pipe.source.value(f"SELECT {LARGE}")
    pipe.source.run(f"UPDATE dbo.t SET large = {LARGE}")
    pipe.source.run("UPDATE dbo.t SET v = 0")
    pipe.sync()
    pipe.source.run("UPDATE dbo.t SET region = 7 WHERE id = 2")
    pipe.home.once("capture")
    message = pipe.home.once("apply", code=65)
    assert "id=2, column large" in message and "REPLICA IDENTITY FULL" in message
    pipe.source.run("ALTER TABLE dbo.t REPLICA IDENTITY FULL")
    follow(pipe.home, message, "reload")
    pipe.sync()
    pipe.source.run("UPDATE dbo.t SET region = 7 WHERE id = 3")
    pipe.sync()
    assert {(id, value) for id in (1, 2, 3)} <= set(pipe.target.rows("dbo.t", "id", "large"))
    assert_equal(pipe)


@postgres
def test_a_condition_on_a_large_value_that_an_update_leaves_alone(pipe):
    pipe.create("dbo.t", "id int PRIMARY KEY, v int, large text")
    pipe.source.run(f"INSERT INTO dbo.t VALUES (1, 0, 'a' || {LARGE}), (2, 0, 'b' || {LARGE})")
    pipe.prepare(subset=subset("large LIKE 'a%'"))
    pipe.sync()
    pipe.source.run("UPDATE dbo.t SET v = 1")
    pipe.sync()
    assert pipe.target.rows("dbo.t", "id", "v") == [(1, 1)]
    assert_equal(pipe)


@on("postgres-postgres", "postgres-snowflake")
def test_a_condition_has_the_names_and_formulas_of_the_target(pipe):
    rules = "map=1,rule=(dbo.t.NULL:dbo.t.twice,type=int,value=region*2)", "map=2,rule=(dbo.t.v:dbo.t.amount)"
    pipe.create("dbo.t", "id int PRIMARY KEY, region int, v int")
    pipe.source.run("INSERT INTO dbo.t VALUES (1, 7, 10), (2, 8, 20), (3, 7, 30)")
    pipe.prepare(metacolumns="seq")
    pipe.alter("apply", *rules, f"subset={subset('twice = 14')}", 'subset=2,rule=(dbo.t;"amount < 25")')
    pipe.sync()
    pipe.source.run("UPDATE dbo.t SET region = 15 - region WHERE id < 3")
    pipe.sync()
    assert pipe.target.rows("dbo.t", "id", "twice") == [(2, 14)]
    assert_equal(pipe)


@postgres
def test_a_new_subset_asks_for_a_reload_and_a_wrong_one_is_named(pipe):
    regions(pipe)
    assert "subset=1" in pipe.home.piste("alter process=apply id=1 preview=1")
    pipe.alter("apply", subset=subset("land = 8"))
    assert "the subset on dbo.t cannot be evaluated" in pipe.home.piste("validate") + pipe.home.last_stderr
    assert "subset=1 matches no table" in pipe.alter("apply", subset=subset(mask="dbo.other"))
    warning = pipe.alter("apply", subset=subset("region = 8"))
    assert "dbo.t needs a reload, because its subset has changed" in warning
    follow(pipe.home, warning, "reload")
    pipe.sync()
    assert pipe.target.rows("dbo.t") == [(2, 8, 20)]
    for setting, problem in [
        ("subset=1,rule=(dbo.t;)", "a subset needs a condition"),
        ('subset=1,rule=(dbo.t;"1=1; DROP TABLE t")', "semicolon"),
    ]:
        assert problem in pipe.home.piste("alter process=apply id=1", setting, code=2)
    refusal = pipe.home.piste("alter process=apply id=1", "filter=1,rule=(dbo.t;DELETE;)", code=78)
    assert "subset=1 needs them all" in refusal


@postgres
def test_a_filter_works_beside_meta_columns(simple):
    simple.alter("apply", "filter=1,rule=(dbo.t;INSERT,UPDATE;\"v = 'x'\")", metacolumns="seq")
    simple.source.run("UPDATE dbo.t SET v = 'b'; INSERT INTO dbo.t VALUES (2, 'x')")
    simple.sync()
    assert simple.target.rows("dbo.t", "id", "v") == [(1, "b")]


@pytest.mark.slow
@every_target
def test_a_subset_works_beside_a_column_that_is_set_once(pipe):
    regions(pipe, writemode="soft", metanames="openflow")
    pipe.source.run(MOVES[0])
    pipe.sync()
    assert pipe.target.rows("dbo.t", "id") == [(1,), (2,)]


@pytest.mark.slow
@cases(
    "collation",
    ("postgres-postgres", "other.ci"),
    ("postgres-mssql", "Latin1_General_CI_AS"),
    ("postgres-snowflake", "'en-ci'"),
)
def test_a_condition_compares_text_as_the_column_of_the_target_does(pipe, collation):
    pipe.create("dbo.t", "id int PRIMARY KEY, region varchar(5)")
    pipe.source.run("INSERT INTO dbo.t VALUES (1, 'EU'), (2, 'eu'), (3, 'us')")
    if pipe.target.kind == "postgres":
        pipe.target.create_schemas("other")
        pipe.target.run(
            "CREATE COLLATION other.ci (provider = icu, locale = '@colStrength=secondary', deterministic = false)"
        )
    text = "nvarchar(10)" if pipe.target.kind == "mssql" else "varchar(10)"
    pipe.target.run(f"CREATE TABLE dbo.t (id int PRIMARY KEY, region {text} COLLATE {collation})")
    pipe.prepare(subset=subset("region = 'eu'"))
    pipe.sync()
    assert pipe.target.rows("dbo.t", "id") == [(1,), (2,)]


@postgres
def test_a_rename_out_of_the_mask_lets_no_row_in(pipe):
    regions(pipe, subset=subset(mask="dbo.t"))
    pipe.source.run("ALTER TABLE dbo.t RENAME TO u; INSERT INTO dbo.u VALUES (4, 8, 40), (5, 7, 50)")
    pipe.home.once("capture")
    assert "Add the new name to the subset's mask" in pipe.home.once("apply", code=78)
    pipe.alter("apply", subset=subset(mask="dbo.t,dbo.u"))
    pipe.sync()
    assert pipe.target.rows("dbo.u", "id") == [(1,), (5,)]
