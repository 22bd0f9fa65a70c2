"""Each call of the merge controller, on tables that another loader fills."""

import json

import pytest

from harness.merging import DEFINITION, Merging, tasks


@pytest.mark.slow
def test_suspend_and_resume_a_source_or_some_tables(m, clock, edge):
    for table in "tuv":
        m.create(table)
    m.call("suspend-merge")
    m.create("w")
    m.call("resume_merge", "u", "V")
    m.call("deploy")
    assert [name for name, task in tasks(edge).items() if task.due] == ["U_TASK", "V_TASK"]
    assert [table["suspended"] for table in m.look()["merges"]] == [True, False, False, True]
    assert "did you mean" in m.call("resume-merge", "tt", code=78)
    m.snowflake.run("ALTER TASK dbo.u_task SUSPEND")
    assert "U_TASK is suspended" in m.look(code=65)["problems"][0]
    m.call("resume-merge")
    m.call("suspend_merge", "t")
    assert [table["suspended"] for table in m.look()["merges"]] == [True, False, False, False]
    m.call("suspend_merge", "u", "w")
    assert [name for name, task in tasks(edge).items() if task.due] == ["V_TASK"]


@pytest.mark.slow
def test_deploy_keeps_to_the_table_source_or_database_that_it_is_given(m):
    m.home.merge(f"create_db {m.database}_2")
    m.create()
    sources = [f"{m.database} dbo", f"{m.database} other", f"{m.database}_2 other"]
    for source in sources[1:]:
        m.home.merge(f"register-source {source}")
    for source in sources:
        m.home.merge(f"create-table {source} u", DEFINITION)
        m.home.merge(f"drop-views {source}")
    for scope, views in (
        (f"{sources[0]} t", [1, 0, 0]),
        (sources[0], [2, 0, 0]),
        (m.database, [2, 1, 0]),
        ("", [2, 1, 1]),
    ):
        m.home.merge(f"deploy_merge {scope}")
        assert [len(m.names("VIEWS", source.replace(" ", "."))) for source in sources] == views
    m.home.merge(f"delete_db {m.database}_2 --yes")


@pytest.mark.slow
def test_alter_table(m):
    m.create(definition=[*DEFINITION, {"fieldname": "old", "type": "int"}])
    m.stage((1, "10", 7, 1, "I"))
    wider = [DEFINITION[0], {"fieldname": "v", "type": "number(5,1)"}, {"fieldname": "new", "type": "date"}]
    assert "values in field V" in m.call(
        "alter-table", "t", [DEFINITION[0], {"fieldname": "v", "type": "date"}], code=2
    )
    assert "cannot change" in m.call("alter-table", "t", [{**field, "key": True} for field in DEFINITION], code=2)
    wider[1]["type"] = "int"
    m.call("alter_glue_table", "t", "-", stdin="\ufeff" + json.dumps(wider, indent=1).replace("\n", "\r\n"))
    assert m.rows("t_view", "id", "v", "new") == [(1, 10, None)] and "OLD" not in m.snowflake.columns("dbo.t_merge")
    assert m.rows(m.backups()[0], "old") == [(7,)]


@pytest.mark.slow
@pytest.mark.parametrize(("verb", "left"), [("drop-table", []), ("truncate_glue_table", ["T", "T_MERGE"])])
def test_drop_and_truncate_take_a_backup_with_the_unmerged_rows(m, verb, left):
    m.create()
    m.stage((1, "a", 1, "I"))
    said, [backup] = m.call(verb, "t"), m.backups()
    m.look()
    assert backup in said and m.rows(backup) == [(1, "a")]
    assert [(name, m.rows(name)) for name in m.names("TABLES") if name != backup] == [(name, []) for name in left]
    assert len(m.names("TASKS")) == len(m.names("VIEWS")) == len(m.names("STREAMS")) == len(left) // 2


def test_nothing_unmanaged_is_dropped_or_replaced(m):
    for table in ("mine", "t_merge"):
        m.snowflake.run(f"CREATE TABLE dbo.{table} (id int)")
    m.snowflake.run("CREATE VIEW dbo.report AS SELECT 1 AS id")
    assert "does not manage" in m.call("create-table", "t", DEFINITION, code=78)
    for words in (["drop-table", "mine"], ["truncate-table", "mine"], ["drop-object", "view", "report"]):
        m.call(*words, code=78)
    m.call("drop-views")
    assert (m.names("TABLES"), m.names("VIEWS")) == (["MINE", "T_MERGE"], ["REPORT"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "left"),
    [
        ("drop-object view t_view", (2, 1, 2)),
        ("drop_glue_object task", (2, 2, 0)),
        ("drop-object", (0, 0, 0)),
        ("drop-tasks", (2, 2, 0)),
        ("drop_glue_views", (2, 0, 2)),
        ("drop-streams", (0, 2, 2)),
    ],
)
def test_dropped_objects_stay_dropped_until_a_deploy(m, words, left):
    m.create()
    m.create("u")
    m.stage((1, "a", 1, "I"))
    m.call(*words.split())
    m.look()
    assert tuple(len(m.names(kind)) for kind in ("STREAMS", "VIEWS", "TASKS")) == left
    m.call("deploy")
    assert m.rows("t_view") == [(1, "a")] and len(m.names("TASKS")) == 2


@pytest.mark.slow
def test_databases_sources_and_external_tables(m):
    m.snowflake.run("CREATE TABLE public.t (id int, v varchar)")
    m.snowflake.run("INSERT INTO public.t VALUES (1, 'a')")
    other = f"{m.database}_2"
    m.set("default", view_suffix="_now")
    m.home.merge(f"create_db {other}")
    m.home.merge(f"register_source {other} s")
    assert "--key" in m.home.merge(f"copy-external-table {m.database} public t {other} s", code=78)
    m.home.merge(f"copy_external_table {m.database} public t {other} s --key id")
    assert m.snowflake.run(f"SELECT id, v FROM {other}.s.t_now") == m.rows("public.t") == [(1, "a")]
    m.home.merge(f"merge {other} s")
    m.home.merge(f"remove_source {other} s")
    assert (m.names("TABLES", f"{other}.s"), m.names("TASKS", f"{other}.s")) == (["T", "T_MERGE"], [])
    assert "Nothing was left to do" in m.home.merge(f"remove_source {other} s")
    assert "--yes" in m.home.merge(f"delete-db {other}", code=2) and other in str(m.snowflake.run("SHOW DATABASES"))
    m.home.merge(f"delete_db {other} --yes")
    assert other not in str(m.snowflake.run("SHOW DATABASES"))


def test_removing_the_process_leaves_no_task_and_a_new_home_adopts_the_tables(m):
    m.create()
    m.stage((1, "a", 1, "I"))
    m.call("merge")
    m.snowflake.run("DELETE FROM dbo.t")
    m.home.piste("remove process=merge id=1")
    assert m.names("TASKS") == []
    Merging(m.home, m.snowflake).look()
    assert m.rows("t_view") == [(1, "a")]


def test_a_dry_run_prints_sql_that_works_and_changes_nothing(m):
    m.home.folder.joinpath("t.json").write_text(json.dumps(DEFINITION))
    statements = json.loads(m.call("create-table", "t", "t.json", "--dry-run", "--json"))["sql"]
    m.home.merge("--dry-run update-settings DEFAULT", {"delta_size": 1})
    assert (
        m.names("TABLES") == []
        and m.look()["merges"] == []
        and '"delta_size": 1000000' in m.home.merge("get-settings DEFAULT")
    )
    for sql in statements:
        m.snowflake.run(sql)
    m.stage((1, "a", 1, "I"))
    assert m.rows("t_view") == [(1, "a")]


@pytest.mark.slow
def test_tables_can_be_given_as_an_array(m, edge):
    def running():
        return [name for name, task in tasks(edge).items() if task.due]

    for table in "tuv":
        m.create(table)
    m.call("suspend_merge", ["t", "U"])
    assert running() == ["V_TASK"]
    assert "is empty" in m.call("suspend_merge", [], code=2)
    assert "no array of names" in m.call("suspend_merge", '["v"', code=2)
    m.call("resume_merge", "['U']")
    assert running() == ["U_TASK", "V_TASK"]
    for verb in ("alter_merge_schedule", "merge"):
        assert json.loads(m.call(verb, ["t", "v"], "--json"))["objects"] == [f"{m.database}.DBO.{t}" for t in "TV"]
    assert [merge["table"] for merge in json.loads(m.call("stats", ["v"], "--json"))["merges"]] == ["DWH.DBO.V"]


def test_a_call_is_taken_in_any_letter_case_and_with_its_schema(m, edge):
    m.call("CORE.Create_Glue_Table", "t", DEFINITION)
    for suspend, resume in (("SUSPEND_MERGE", "core.resume_merge"), ("--json glue.core.suspend_merge", "RESUME_MERGE")):
        m.call(suspend)
        assert not tasks(edge)["T_TASK"].due
        m.call(resume)
        assert tasks(edge)["T_TASK"].due
    # A folder that is named like a command stays a folder.
    assert "/MERGE" in m.home.merge("--home MERGE GET_SETTINGS APP", code=78)
    assert "other.resume_merge" in m.call("other.resume_merge", code=2)
