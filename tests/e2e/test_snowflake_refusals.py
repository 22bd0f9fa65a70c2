"""What Snowflake refuses or changes, and what an account's own settings would change."""

import json

import pytest

from harness.samples import numbers


def leave_to_the_account(edge, parameter):
    """As though piste did not set the parameter, which shows that the test depends on it."""
    edge.before_login = lambda data: data["SESSION_PARAMETERS"].pop(parameter)


@pytest.mark.slow
def test_ddl_is_not_looked_for_in_a_session_that_may_not_see_it_yet(pipe, edge):
    edge.account.ddl_lags = True
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY); INSERT dbo.t VALUES (1)")
    pipe.prepare({"ddlinclude": "dbo.%"})
    log = pipe.sync()
    pipe.source.run("ALTER TABLE dbo.t ADD v int")
    pipe.source.run("INSERT dbo.t VALUES (2, 2); CREATE TABLE dbo.u (id int PRIMARY KEY); INSERT dbo.u VALUES (1)")
    log += pipe.sync()
    assert "trying again" not in log
    pipe.assert_equal("dbo.t", "dbo.u")


@pytest.mark.parametrize("is_pinned", [True, False], ids=["pinned", "left to the account"])
def test_a_table_that_logs_errors_swallows_no_row(simple, edge, is_pinned):
    def forbid_null(sql):
        """Only now, or piste would have seen the constraint and held the row back itself."""
        if sql.startswith('TRUNCATE TABLE "DWH"."DBO"."T"'):
            simple.target.run("ALTER TABLE dbo.t ALTER COLUMN v SET NOT NULL")

    edge.before = forbid_null
    simple.target.run("ALTER TABLE dbo.t SET ERROR_LOGGING = TRUE")
    simple.source.run("INSERT dbo.t VALUES (2, NULL), (3, 'c')")
    simple.home.piste("reload id=1 table=dbo.t option=T")
    simple.home.once("capture")
    if is_pinned:
        assert "dbo.t is suspended" in simple.home.once("apply", code=65)
        assert simple.target.rows("dbo.t") == [(1, "a")]
    else:
        leave_to_the_account(edge, "OPT_OUT_ERROR_LOGGING")
        simple.home.once("apply")
        assert simple.target.rows("dbo.t", "id") == [(1,), (3,)]


@pytest.mark.slow
def test_an_account_that_prefers_json_results_shortens_no_float(pipe, edge):
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY, v float); INSERT dbo.t VALUES (1, 0.12345678901234567e0)")
    pipe.prepare()
    pipe.sync()
    edge.default_parameters["GO_QUERY_RESULT_FORMAT"] = "JSON"
    assert "Equal: 1, different: 0" in pipe.home.piste("compare id=1")
    leave_to_the_account(edge, "GO_QUERY_RESULT_FORMAT")
    pipe.home.piste("compare id=1", code=1)
    assert "different: 1" in pipe.home.last_stdout


@pytest.mark.parametrize("source", ["postgres"], indirect=True)
@pytest.mark.parametrize("bulkthreshold", [0, 1], ids=["inline", "in files"])
def test_the_last_of_a_repeated_json_key_counts(pipe, bulkthreshold):
    repeated, long_number = '{"a": 1, "b": [{"c": 1, "c": 2}], "a": 3}', f"[{'1234567890' * 4}.5]"
    pipe.source.run(f"CREATE TABLE dbo.t (id int PRIMARY KEY, v json); INSERT INTO dbo.t VALUES (1, '{repeated}')")
    pipe.prepare(bulkthreshold=bulkthreshold)
    pipe.sync()
    pipe.source.run(f"INSERT INTO dbo.t VALUES (2, '{repeated}'), (3, '{long_number}')")
    pipe.sync()
    texts = [text for (text,) in pipe.target.run("SELECT TO_JSON(v) FROM dbo.t ORDER BY id")]
    assert [text.count('"a"') + text.count('"c"') for text in texts] == [2, 2, 0]
    assert list(map(json.loads, texts)) == [{"a": 3, "b": [{"c": 2}]}] * 2 + [[1.2345678901234568e39]]
    assert "Equal: 1, different: 0" in pipe.home.piste("compare id=1")


@pytest.mark.slow
def test_a_text_column_without_a_collation_is_lengthened(pipe):
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY, v varchar(5))")
    pipe.target.run("CREATE TABLE dbo.t (id NUMBER(10,0) PRIMARY KEY, v VARCHAR(5))")
    pipe.prepare({"ddlinclude": "dbo.%"})
    pipe.sync()
    pipe.source.run("ALTER TABLE dbo.t ALTER COLUMN v varchar(50)")
    pipe.source.run(f"INSERT dbo.t SELECT n, 'more than five' FROM {numbers(2)}")
    pipe.sync()
    pipe.assert_equal()
    assert pipe.target.columns("dbo.t")["V"] == "VARCHAR(50)"


@pytest.mark.parametrize("source", ["postgres"], indirect=True)
def test_json_that_a_rule_makes_text_keeps_every_digit_and_key(pipe):
    text = f'{{"a": 1, "a": {"1234567890" * 4}.5}}'
    pipe.source.run(f"CREATE TABLE dbo.t (id int PRIMARY KEY, v json); INSERT INTO dbo.t VALUES (1, '{text}')")
    pipe.prepare(map="1,rule=(dbo.t.v:dbo.t.v,type=text)")
    pipe.sync()
    assert pipe.target.rows("dbo.t") == [(1, text)]
