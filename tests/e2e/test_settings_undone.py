"""Settings that are set back or changed again before they have had their whole effect."""

import re

import pytest

from harness.matrix import cases, on, postgres

RELOAD = "reload process=capture id=1 table=dbo.t apply=1"


def loaded(pipe, rows=3, **settings):
    pipe.create("dbo.t", "id int PRIMARY KEY, v int")
    pipe.source.run(f"INSERT INTO dbo.t SELECT n, 1 FROM generate_series(1, {rows}) n")
    pipe.prepare({"ddlinclude": "dbo.%"}, **settings)
    pipe.sync()


@postgres
@pytest.mark.parametrize("is_backlog", [False, True], ids=["suspended", "backlog"])
def test_a_history_skips_no_change_while_its_mode_is_wrong(pipe, is_backlog):
    loaded(pipe, writemode="history")
    pipe.alter("apply", writemode="replica")
    for value in (2, 3, 4):
        pipe.source.run(f"UPDATE dbo.t SET v = {value} WHERE id = 1; ALTER TABLE dbo.t ADD c{value} int")
        pipe.home.once("capture")
        pipe.home.piste(RELOAD)
        pipe.home.once("capture")
        if value == 4 or not is_backlog:
            pipe.home.once("apply", code=78)
    pipe.alter("apply", writemode="history")
    pipe.sync()
    assert pipe.target.run("SELECT v FROM dbo.t WHERE id = 1 ORDER BY _piste_valid_from") == [(1,), (2,), (3,), (4,)]


def kill_after_fill(pipe, edge, value=""):
    """The replica is to become a history, and a new column has been filled but lacks its name."""

    def kill(sql):
        if re.match(f'UPDATE .* SET "\\w*UNFILLED\\w*" = {value}', sql, re.IGNORECASE):
            apply.process.kill()

    pipe.alter("apply", writemode="history")
    edge.after = kill
    apply = pipe.home.start("apply", 1, "--once")
    assert apply.process.wait() < 0
    edge.after = lambda sql: None


@pytest.mark.slow
@on("postgres-snowflake")
def test_a_column_that_was_filled_for_one_mode_does_not_serve_another(pipe, edge):
    loaded(pipe, metanames="fivetran")
    kill_after_fill(pipe, edge, "'?true")
    pipe.alter("apply", writemode="soft")
    pipe.sync()
    assert pipe.target.rows("dbo.t", "id", "_fivetran_deleted") == [(id, False) for id in (1, 2, 3)]


@pytest.mark.slow
@on("postgres-snowflake")
def test_a_column_that_was_filled_for_a_mode_goes_when_that_is_set_back(pipe, edge):
    loaded(pipe)
    kill_after_fill(pipe, edge)
    pipe.alter("apply", writemode="replica")
    pipe.source.run("UPDATE dbo.t SET v = 9 WHERE id = 1; INSERT INTO dbo.t VALUES (4, 9)")
    pipe.sync()
    assert pipe.target.run("SELECT * FROM dbo.t WHERE id = 4") == [(4, 9)]
    pipe.alter("apply", writemode="history")
    pipe.sync()
    assert pipe.target.value("SELECT count(DISTINCT _piste_valid_from) FROM dbo.t") == 1


@pytest.mark.slow
@cases("mode", ("postgres-postgres", "replica"), ("postgres-mssql", "soft"))
def test_the_advice_for_a_load_that_was_given_up_keeps_the_rows_that_it_was_to_keep(pipe, mode):
    loaded(pipe, 300, flushbytes=0, writemode=mode)
    columns, values = ("id, v", "1000, 1") if mode == "replica" else ("id, v, _piste_deleted", "1000, 1, 0")
    pipe.target.run(f"INSERT INTO dbo.t ({columns}) VALUES ({values})")
    pipe.capture_start_of_reload(f"{RELOAD} option=A")
    pipe.home.once("apply")
    pipe.alter("apply", "map=1,rule=(%.%.NULL:%.%.tag,type=int,value=7)")
    pipe.home.once("capture")
    pipe.home.piste(re.findall(r"piste (reload(?: \w+=[\w.]*\w)+)", pipe.home.once("apply", code=65))[0])
    pipe.sync()
    current = " AND _piste_deleted = 0" * (mode == "soft")
    assert pipe.target.value(f"SELECT count(*) FROM dbo.t WHERE tag = 7{current}") == 301


@postgres
@pytest.mark.parametrize("refused", ["valid_from:q,valid_to:p", "valid_from:free,valid_to:own"], ids=["swap", "taken"])
@pytest.mark.parametrize(("start", "end"), [("p", "q"), ("x", "y")], ids=["set_back", "other"])
def test_names_that_were_refused_leave_no_trace(pipe, refused, start, end):
    loaded(pipe, writemode="history", metanames="valid_from:p,valid_to:q")
    pipe.target.run("ALTER TABLE dbo.t ADD own int")
    pipe.alter("apply", metanames=refused)
    assert "cannot be renamed" in pipe.home.once("apply", code=78)
    pipe.alter("apply", metanames=f"valid_from:{start},valid_to:{end}")
    pipe.source.run("UPDATE dbo.t SET v = 2 WHERE id = 1")
    pipe.sync()
    current = f"SELECT id, v, own FROM dbo.t WHERE {start} IS NOT NULL AND {end} IS NULL ORDER BY 1"
    assert pipe.target.run(current) == [(1, 2, None), (2, 1, None), (3, 1, None)]
