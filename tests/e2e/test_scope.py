"""Rules and masks that change, and reloads of tables that hold rows of their own."""

import hashlib

import pytest

from harness.matrix import every_target, on, postgres
from harness.merging import Merging
from harness.postgres_cases import loaded
from harness.remedies import follow

KEYED = "CREATE TABLE dbo.t (id int PRIMARY KEY, v varchar(9)); INSERT INTO dbo.t VALUES (1, 'a'), (2, 'b')"


def reload_as_told(pipe):
    """The apply must say that a table needs a reload, until that is done."""
    pipe.home.once("capture")
    log = pipe.home.once("apply", code=65)
    [problem] = pipe.home.status("apply")["problems"]
    assert "needs a reload" in problem and problem in log and problem in pipe.home.piste("validate")
    follow(pipe.home, problem, "reload")
    pipe.sync()
    assert not pipe.home.status("apply")["problems"]


@pytest.mark.slow
@postgres
def test_a_table_that_is_renamed_into_the_rules_reach(pipe):
    loaded(
        pipe,
        "CREATE TABLE dbo.tmp_t (id int PRIMARY KEY); INSERT INTO dbo.tmp_t VALUES (1)",
        {"map": "1,rule=(dbo.tmp%:NULL)"},
    )
    pipe.source.run("ALTER TABLE dbo.tmp_t RENAME TO t; INSERT INTO dbo.t VALUES (2)")
    reload_as_told(pipe)
    pipe.assert_equal()


@pytest.mark.slow
@postgres
def test_a_column_that_is_renamed_out_of_a_rules_reach(pipe):
    loaded(pipe, KEYED, {"map": "1,rule=(dbo.t.v:NULL)"})
    pipe.source.run("ALTER TABLE dbo.t RENAME v TO w")
    reload_as_told(pipe)
    pipe.assert_equal()


@pytest.mark.slow
@postgres
@pytest.mark.parametrize(
    ("process", "narrower", "wider"),
    [
        ("apply", "map=1,rule=(dbo.t:NULL)", "map=1"),
        ("apply", "filter=1,rule=(dbo.t;DELETE;)", "filter=1"),
        ("capture", "dmlexclude=dbo.t", "dmlexclude="),
    ],
)
def test_a_table_that_comes_back(pipe, process, narrower, wider):
    loaded(pipe, KEYED)
    pipe.alter(process, narrower)
    pipe.sync()
    pipe.source.run("DELETE FROM dbo.t WHERE id = 1")
    pipe.sync()
    pipe.alter(process, wider)
    reload_as_told(pipe)
    pipe.assert_equal()


@pytest.mark.slow
@postgres
@pytest.mark.parametrize("column", ["id", "v"])
def test_masking_that_is_added_later_says_that_clear_text_is_left(pipe, column):
    loaded(pipe, KEYED)
    assert "dbo.t needs a reload" in pipe.alter("apply", f"map=1,rule=(dbo.t.{column}:dbo.t.%,value=hash)")
    reload_as_told(pipe)
    digests = [(hashlib.sha256(str(value).encode()).hexdigest(),) for (value,) in pipe.source.rows("dbo.t", column)]
    assert pipe.target.rows("dbo.t", column) == sorted(digests)


@pytest.mark.slow
@postgres
def test_a_column_that_is_left_out_later_is_said_to_keep_its_values(pipe):
    loaded(pipe, KEYED)
    notice = "column v is no longer written, and the target keeps its old values"
    assert notice in pipe.alter("apply", "map=1,rule=(dbo.t.v:NULL)")
    assert notice in pipe.sync() and notice in pipe.home.piste("status")
    pipe.home.piste("reload process=capture id=1 table=dbo.t option=R")
    pipe.sync()
    assert list(pipe.target.columns("dbo.t")) == ["id"] and notice not in pipe.home.piste("status")


@pytest.mark.slow
@every_target
def test_a_column_that_a_rule_adds_later_is_added(pipe):
    loaded(pipe, KEYED)
    pipe.alter(
        "apply",
        "map=1,rule=(%.%.NULL:%.%.region,type=int,value=7)",
        "map=2,rule=(%.%.NULL:%.%.one,type=int,value=abs(-1))",
    )
    pipe.source.run("INSERT INTO dbo.t VALUES (3, 'c')")
    pipe.sync()
    assert pipe.target.rows("dbo.t", "id", "region", "one") == [(1, 7, None), (2, 7, None), (3, 7, 1)]


@pytest.mark.slow
@every_target
def test_an_automatic_reload_keeps_the_rows_that_a_filter_has_kept(pipe):
    loaded(pipe, KEYED, {"filter": "1,rule=(dbo.t;DELETE;)"})
    pipe.source.run("INSERT INTO dbo.t VALUES (3, 'c')")
    pipe.source.run("DELETE FROM dbo.t WHERE id <> 2; ALTER TABLE dbo.t ADD n int DEFAULT 5 + (random() * 0)::int")
    pipe.sync()
    assert pipe.target.rows("dbo.t") == [(1, "a", None), (2, "b", 5), (3, "c", None)]
    pipe.home.piste("reload process=capture id=1 table=dbo.t option=T")
    pipe.sync()
    pipe.assert_equal()


@postgres
@pytest.mark.parametrize(("option", "ids"), [("T", [(2,)]), ("A", [(1,), (2,)])])
def test_where_either_option_may_lose_rows_the_operator_chooses(pipe, option, ids):
    loaded(pipe, KEYED, {"filter": '1,rule=(dbo.t;DELETE;"id = 1")'})
    pipe.source.run("DELETE FROM dbo.t WHERE id = 1")
    pipe.home.piste("reload process=capture id=1 table=dbo.t")
    pipe.home.once("capture")
    assert "could erase the rows that filter=1 has kept" in pipe.home.once("apply", code=65)
    assert pipe.target.rows("dbo.t", "id") == [(1,), (2,)]
    pipe.home.piste(f"reload process=capture id=1 table=dbo.t apply=1 option={option}")
    pipe.sync()
    assert pipe.target.rows("dbo.t", "id") == ids


def add_pipeline(pipe, source, target, **capture):
    pipe.home.piste("prepare database=source", **source.parameters)
    pipe.home.piste("prepare database=target", **target.parameters)
    pipe.home.piste("prepare process=capture id=2 name=next dmlinclude=dbo.t", **source.parameters | capture)
    pipe.home.piste("prepare process=apply id=2 capturename=next", **target.parameters)
    warnings = pipe.home.last_stderr
    pipe.home.once("capture", 2), pipe.home.once("apply", 2)
    return warnings


@pytest.mark.slow
@postgres
def test_a_reload_does_not_erase_the_other_sides_writes(pipe):
    home = loaded(pipe, KEYED).home
    assert "not passed on" not in add_pipeline(pipe, pipe.target, pipe.source, startlsn="now")
    pipe.target.run("INSERT INTO dbo.t VALUES (5, 'e')")
    home.piste("reload process=capture id=1 table=dbo.t")
    home.once("capture")
    log = home.once("apply", code=65)
    assert "could erase changes that apply 2 has not taken back" in log
    home.once("capture", 2), home.once("apply", 2)
    follow(home, log, "reload")
    pipe.sync()
    pipe.assert_equal()
    assert len(pipe.source.rows("dbo.t")) == 3


@pytest.mark.slow
@postgres
def test_a_chain_that_passes_nothing_on_says_so(pipe, new_database):
    home, last = loaded(pipe, KEYED).home, new_database("postgres")
    warning = add_pipeline(pipe, pipe.target, last, loadinclude="%.%")
    assert all(
        "apply 1 writes to this apply's source are not passed on" in text
        for text in (warning, home.piste("validate"), home.piste("status"))
    )
    follow(home, warning, "alter")
    pipe.source.run("INSERT INTO dbo.t VALUES (3, 'c')")
    pipe.sync()
    home.once("capture", 2)
    assert "not passed on" not in home.once("apply", 2)
    assert last.rows("dbo.t") == pipe.source.rows("dbo.t")


@pytest.mark.slow
@postgres
def test_an_apply_that_is_prepared_again_does_not_double_keyless_rows(pipe):
    pipe.create("dbo.t", "n int", keyless=True)
    pipe.prepare({"loadinclude": "", "startlsn": "now"})
    pipe.sync()
    pipe.source.run("INSERT INTO dbo.t VALUES (1)")
    pipe.sync()
    pipe.home.piste("remove process=apply id=1")
    pipe.add_apply(1, pipe.target)
    log = pipe.home.once("apply", code=65)
    pipe.assert_equal()
    follow(pipe.home, log, "reload")
    pipe.sync()
    pipe.assert_equal()


@pytest.mark.slow
@postgres
def test_a_second_apply_joins_although_a_table_was_created_after_its_reload(pipe, new_database):
    loaded(pipe, KEYED, segmentbytes=1024)
    for id in range(3, 6):
        pipe.source.run(f"INSERT INTO dbo.t VALUES ({id}, 'v')")
        pipe.sync()
    pipe.add_apply(2, second := new_database("postgres"))
    follow(pipe.home, pipe.home.piste("validate", code=65), "reload")
    pipe.home.once("capture")
    pipe.source.run("CREATE TABLE dbo.later (id int PRIMARY KEY); INSERT INTO dbo.later VALUES (1)")
    pipe.home.once("capture"), pipe.home.once("apply", 2)
    assert (second.rows("dbo.t"), second.rows("dbo.later")) == (pipe.source.rows("dbo.t"), [(1,)])


@pytest.mark.slow
@on("postgres-snowflake")
@pytest.mark.parametrize("is_merged_first", [True, False])
def test_a_reload_leaves_soft_deleted_rows_their_time(pipe, is_merged_first):
    pipe.source.run(KEYED)
    pipe.prepare({"ddlinclude": "dbo.%"}, applymode="staging")
    pipe.sync()
    merging = Merging(pipe.home, pipe.target)
    merging.set(delete_type="soft", show_soft_deletes=True)
    pipe.source.run("DELETE FROM dbo.t WHERE id = 1")
    pipe.sync()
    if is_merged_first:
        merging.call("merge")
    pipe.source.run("ALTER TABLE dbo.t ADD n int DEFAULT 5 + (random() * 0)::int")
    pipe.sync()
    pipe.home.once("merge")
    merging.call("merge")
    deleted, _ = pipe.target.rows("dbo.t_merge", "id", "piste_operation", "piste_committed")
    assert deleted[:2] == (1, "D") and deleted[2] is not None


@every_target
def test_a_required_column_that_a_new_rule_leaves_out_does_not_refuse_new_rows(pipe):
    loaded(pipe, "CREATE TABLE dbo.t (id int PRIMARY KEY, v varchar(5) NOT NULL); INSERT INTO dbo.t VALUES (1, 'a')")
    pipe.alter("apply", "map=1,rule=(dbo.t.v:NULL)")
    pipe.source.run("INSERT INTO dbo.t VALUES (2, 'b')")
    pipe.sync()
    assert pipe.target.rows("dbo.t") == [(1, "a"), (2, None)]


@pytest.mark.slow
@postgres
def test_the_reload_that_a_table_needs_is_named_by_its_new_name(pipe):
    loaded(pipe, KEYED)
    pipe.alter("apply", "map=1,rule=(%.%.v:%.%.v,value=hash)")
    pipe.source.run("ALTER TABLE dbo.t RENAME TO u")
    reload_as_told(pipe)
    assert [len(v) for (v,) in pipe.target.rows("dbo.u", "v")] == [64, 64]


@pytest.mark.slow
@postgres
def test_a_reload_for_one_apply_erases_no_rows_that_another_was_to_keep(simple, new_database):
    simple.add_apply(2, second := new_database("postgres"))
    simple.home.piste("reload process=capture id=1 table=dbo.t apply=2")
    simple.sync(), simple.home.once("apply", 2)
    second.run("INSERT INTO dbo.t VALUES (9, 'own')")
    simple.home.piste("reload process=capture id=1 table=dbo.t apply=2 option=A")
    simple.home.piste("reload process=capture id=1 table=dbo.t apply=1")
    simple.sync(), simple.home.once("apply", 2)
    assert second.rows("dbo.t") == [(1, "a"), (9, "own")]


@pytest.mark.slow
@postgres
def test_a_refused_column_does_not_loop_while_a_reload_lies_ahead(simple):
    simple.target.run("""CREATE FUNCTION refuse() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''no DDL''; END';
        CREATE EVENT TRIGGER refusal ON ddl_command_start WHEN TAG IN ('ALTER TABLE') EXECUTE FUNCTION refuse();
        ALTER EVENT TRIGGER refusal ENABLE ALWAYS""")
    simple.alter("apply", "map=1,rule=(dbo.t.NULL:dbo.t.origin,type=int,value=7)")
    simple.home.piste("reload process=capture id=1 table=dbo.t")
    simple.home.once("capture")
    message = simple.home.once("apply", code=65)
    assert 0 < message.count("dbo.t is suspended: changing dbo.t: no DDL") < 5
    simple.target.run("DROP EVENT TRIGGER refusal")
    simple.home.piste("reload process=capture id=1 table=dbo.t option=R")
    simple.sync()
    assert simple.target.rows("dbo.t") == [(1, "a", 7)]
