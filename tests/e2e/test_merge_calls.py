"""Each call and setting of the merge controller, on tables that another loader fills."""

import json
import re

import pytest
import snowflake.connector

from harness.merging import DEFINITION, Merging
from harness.system import wait_for
from standins.snowflake.errors import Refusal


@pytest.fixture
def m(home, target):
    return Merging(home, target)


@pytest.fixture
def clock(snowflake_standin):
    return snowflake_standin.scheduler


def tasks(edge):
    return {name[2]: task for name, task in edge.account.tasks.items()}


def backups(m, schema="dbo"):
    return [name for name in m.names("TABLES", schema) if re.fullmatch(r"T_BAK_\d{14}", name)]


def test_the_view_is_current_and_the_task_merges_on_schedule(m, clock, edge):
    m.create(merge_schedule_time=10, merge_schedule_type="Minutes", warehouse="merges")
    assert [m.names(kind) for kind in ("TABLES", "STREAMS", "VIEWS", "TASKS")] == [
        ["T", "T_MERGE"],
        ["T_STREAM"],
        ["T_VIEW"],
        ["T_TASK"],
    ]
    assert m.snowflake.run("DESCRIBE TABLE dbo.t_merge")[0][-1] == "it's the key; --"
    m.stage((1, "a", 1, "I"), (2, "b", 1, " "), (1, "c", 2, "U"))
    clock.advance(minutes=9)
    assert (m.rows("t_view"), m.rows("t_merge"), m.look()["merges"][0]["pending_rows"]) == ([(1, "c"), (2, "b")], [], 3)
    clock.advance(minutes=1)
    m.stage((2, None, 3, "D"), (1, "d", 3, "U"), (3, "e", 3, "I"))
    assert (m.rows("t_view"), m.rows("t_merge")) == ([(1, "d"), (3, "e")], [(1, "c"), (2, "b")])
    clock.advance(minutes=10)
    clock.advance(minutes=10)
    task, status = tasks(edge)["T_TASK"], m.look()["merges"][0]
    assert ([outcome for _, outcome in task.history], task.warehouse) == (
        ["SUCCEEDED", "SUCCEEDED", "SKIPPED"],
        "MERGES",
    )
    assert [(s["trigger"], s["inserted"], s["updated"], s["deleted"]) for s in m.stats()] == [
        ("schedule", 1, 1, 1),
        ("schedule", 2, 0, 0),
    ]
    assert status["pending_rows"] == 0 and status["last_merge"] in m.home.piste("status")


def test_only_merges_and_housekeeping_wake_the_warehouse(m, edge):
    m.create(delta_size_merge=True, delta_size=3)
    m.look()
    m.stage((1, "a", 1, "I"), (2, "b", 1, "I"))
    edge.statements.clear()
    assert m.look()["merges"][0]["pending_rows"] == 2
    m.call("deploy")
    assert edge.statements and not [statement.sql for statement in edge.statements if statement.used_warehouse]


def test_a_pass_sends_no_more_statements_for_more_tables(m, edge):
    def statements_of_a_pass():
        m.look()
        edge.statements.clear()
        m.look()
        return [sql for sql, _ in edge.statements if sql.startswith(("SHOW", "DESCRIBE"))]

    m.create()
    of_one_table = statements_of_a_pass()
    m.create("u")
    assert len(of_one_table) == len(statements_of_a_pass()) == 6


@pytest.mark.slow
def test_the_controller_merges_by_delta_size_as_soon_as_that_is_set(m):
    m.create(controller_period_seconds=3600)
    m.stage((1, "a", 1, "I"), (2, "b", 1, "I"))
    m.home.start("merge")
    wait_for(lambda: m.home.status("merge")["merges"], "the first look")
    m.set(controller_period_seconds=1, delta_size_merge="on", delta_size=3)
    m.stage((3, "c", 1, "I"))
    assert [(s["trigger"], s["inserted"]) for s in wait_for(m.stats, "a merge")] == [("delta_size", 3)]
    assert m.home.status("merge")["healthy"]


@pytest.mark.slow
@pytest.mark.parametrize("stream", ["sound", "lost"])
def test_a_table_that_is_altered_under_a_merge_needs_no_operator(m, edge, stream):
    m.create(delta_size_merge="on", delta_size=1)
    m.stage((1, "a", 1, "I"))
    if stream == "lost":
        m.snowflake.run("DROP STREAM dbo.t_stream")
    alterations = ["ALTER TABLE dbo.t DROP COLUMN v"]
    edge.before = lambda sql: alterations and sql.startswith("EXECUTE IMMEDIATE") and m.snowflake.run(alterations.pop())
    look = m.look(code=75)
    assert "DBO.T was altered meanwhile" in str(look["notices"]) and not look["problems"]
    assert not m.look()["notices"]
    assert m.rows("t_merge", "id") == [(1,)]


@pytest.mark.slow
def test_the_controller_keeps_to_each_sources_period_and_to_the_switch(m):
    m.create(controller_period_seconds=3600, delta_size_merge=True, delta_size=1)
    m.home.merge(f"create_db {m.database}_2")
    m.home.merge(f"register-source {m.database}_2 quick")
    m.home.merge(
        f"update_merge {m.database}_2.quick",
        {"controller_period_seconds": 1, "delta_size": 1, "delta_size_merge": False},
    )
    m.home.merge(f"create-table {m.database}_2 quick t", DEFINITION)
    m.home.start("merge")

    def pending():
        return [table["pending_rows"] for table in m.home.status("merge")["merges"]]

    wait_for(lambda: pending() == [0, 0], "the first look")
    m.stage((1, "a", 1, "I"))
    for count in (1, 2):
        m.snowflake.run(f"INSERT INTO {m.database}_2.quick.t SELECT * FROM {m.database}.dbo.t")
        wait_for(lambda count=count: pending() == [0, count], "a look at the quick source")
    assert m.rows("t_merge") == m.snowflake.run(f"SELECT * FROM {m.database}_2.quick.t_merge") == []
    m.home.close()
    m.home.merge(f"delete_db {m.database}_2 --yes")


def test_the_controller_finds_and_follows_tables_and_refuses_keyless_ones(m):
    m.set(
        metadata_timestamp_field="seq",
        metadata_change_field="op",
        insert_flag="c, r",
        update_flag="u",
        delete_flag="d,<empty>",
    )
    for table, key in (("t", "PRIMARY KEY"), ("loose", "")):
        m.snowflake.run(f"CREATE TABLE dbo.{table} (id int {key}, v varchar, seq int, op varchar)")
    m.snowflake.run("CREATE TABLE dbo.unrelated (id int)")
    m.snowflake.run("INSERT INTO dbo.t VALUES (1, 'a', 1, 'r'), (2, 'b', 2, 'c'), (2, NULL, 3, ' '), (1, 'c', 4, 'u')")
    assert [problem.split(" has no key")[0] for problem in m.look(code=78)["problems"]] == [f"{m.database}.DBO.LOOSE"]
    m.snowflake.run("DROP TABLE dbo.loose")
    m.snowflake.run("ALTER TABLE dbo.t ADD COLUMN w int")
    m.snowflake.run("INSERT INTO dbo.t VALUES (3, 'd', 5, 'c', 9)")
    m.look()
    assert (m.rows("t_view", "id", "v", "w"), m.names("VIEWS")) == ([(1, "c", None), (3, "d", 9)], ["T_VIEW"])


@pytest.mark.slow
def test_an_unknown_flag_is_reported_and_kept(m, clock):
    m.create(clean_up_staging=True)
    m.stage((1, "a", 1, "I"), (2, "b", 1, "X"))
    assert "1 rows of DWH.DBO.T have an unknown flag" in m.call("merge", code=65)
    assert "unknown flag" in m.look(code=65)["problems"][0] and m.stats()[0]["rejected"] == 1
    assert m.rows("t") == [(2, "b")]
    m.set(insert_flag="I,X")
    m.call("deploy")
    m.call("merge")
    assert m.rows("t_merge") == [(1, "a"), (2, "b")]


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["stale", "dropped", "merge table dropped"])
def test_a_lost_stream_is_recovered_from_staging(m, clock, loss):
    m.create()
    m.stage((1, "a", 1, "I"), (2, "b", 1, "I"))
    m.call("merge")
    m.call("suspend-merge")
    m.stage((2, None, 2, "D"), (3, "c", 2, "I"))
    clock.advance(days=15) if loss == "stale" else m.snowflake.run(
        "DROP STREAM dbo.t_stream" if loss == "dropped" else "DROP TABLE dbo.t_merge"
    )
    with pytest.raises(snowflake.connector.Error):
        m.rows("t_view")
    assert "is recovered from" in m.home.once("merge")
    m.call("merge")
    assert m.rows("t_view") == m.rows("t_merge") == [(1, "a"), (3, "c")]


@pytest.mark.parametrize(
    ("app", "source", "stale"), [(True, True, "false"), (True, False, "true"), (False, True, "true")]
)
def test_prevent_stream_staleness(m, clock, app, source, stale):
    m.set("APP", preview_stream_staleness=app)
    m.create(prevent_stream_staleness=source)
    m.call("suspend_merge")
    clock.advance(days=10)
    m.home.merge("housekeeping")
    clock.advance(days=10)
    assert m.snowflake.run("SHOW STREAMS IN SCHEMA dbo")[0][-1] == stale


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


def test_schedules_change_only_when_asked(m, edge):
    for table in "tuv":
        m.create(table)
    m.set(merge_schedule_time=12, merge_schedule_step=45)
    m.call("alter-merge-schedule", "u")
    assert [task.schedule for task in tasks(edge).values()] == [
        "60 MINUTES",
        "USING CRON 45 0,12 * * * UTC",
        "60 MINUTES",
    ]
    m.call("alter_merge_schedule")
    assert [task.schedule.split()[2:4] for task in tasks(edge).values()] == [
        ["0", "0,12"],
        ["45", "0,12"],
        ["30", "1,13"],
    ]
    assert all(task.due for task in tasks(edge).values())


@pytest.mark.slow
@pytest.mark.parametrize("words", ["deploy", "deploy {} dbo t"])
def test_deploy_moves_the_objects_and_loses_no_row(m, words):
    m.create()
    m.stage((1, "a", 1, "I"))
    m.call("merge")
    m.snowflake.run("DELETE FROM dbo.t")
    m.stage((2, "b", 1, "I"))
    places = {f"{kind}_schema": "hist" for kind in ("historical_tab", "view", "stream", "task")}
    m.set(historical_tab_suffix="", view_suffix="_v", stream_suffix="_s", task_suffix="_j", **places)
    m.set("app", app_name="Glue's heir")
    m.look()
    assert m.names("VIEWS") == ["T_VIEW"]
    m.home.merge(words.format(m.database))
    kinds = ("TABLES", "STREAMS", "VIEWS", "TASKS")
    assert [m.names(kind, "hist") for kind in kinds] == [["T"], ["T_S"], ["T_V"], ["T_J"]]
    assert [m.names(kind) for kind in kinds] == [["T"], [], [], []]
    m.call("merge")
    assert m.rows("hist.t") == [(1, "a"), (2, "b")] and "Glue's heir" in str(
        m.snowflake.run("SHOW VIEWS IN SCHEMA hist")
    ).replace("\\", "")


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


def test_cluster_delete_waits_for_its_preview_switch(m):
    m.set("APP", preview_cluster_delete=False)
    m.create(
        definition=[{"fieldname": "c", "type": "int", "key": True, "cluster": True}, *DEFINITION], cluster_delete=True
    )
    m.stage((1, 1, "old", 1, "I"), (1, 2, "new", 2, "I"))
    assert m.rows("t_view") == [(1, "old"), (2, "new")]
    m.set("APP", preview_cluster_delete=True)
    m.call("deploy")
    assert m.rows("t_view") == [(2, "new")] and json.loads(m.home.merge("get_settings APP"))["preview_cluster_delete"]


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
    assert m.rows(backups(m)[0], "old") == [(7,)]


@pytest.mark.slow
@pytest.mark.parametrize(("verb", "left"), [("drop-table", []), ("truncate_glue_table", ["T", "T_MERGE"])])
def test_drop_and_truncate_take_a_backup_with_the_unmerged_rows(m, verb, left):
    m.create()
    m.stage((1, "a", 1, "I"))
    said, [backup] = m.call(verb, "t"), backups(m)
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


@pytest.mark.slow
def test_housekeeping_deletes_what_has_expired_and_nothing_unmerged(m, clock):
    m.create(retention_period=2, statistics_retention=5, staging_retention=36500, clean_up_staging=True)
    m.call("truncate-table", "t")
    m.stage((1, "a", 1, "I"), (2, "b", 2, "I"), (2, None, 3, "D"))
    m.call("merge")
    m.call("suspend-merge")
    m.stage((3, "c", 4, "I"))

    def left():
        return len(backups(m)), len(m.stats()), len(m.rows("t"))

    m.look()
    clock.advance(days=3)
    m.home.merge("suspend_housekeeping")
    assert "suspended" in m.home.merge("housekeeping") and m.look() and left() == (1, 2, 4)
    m.home.merge("resume-housekeeping")
    assert m.look() and left() == (0, 2, 4)
    m.set(staging_retention=30, clean_up_staging=False)
    clock.advance(hours=23)
    assert m.home.merge("housekeeping") and left() == (0, 2, 4)
    m.set(clean_up_staging=True)
    clock.advance(days=2)
    assert m.home.merge("housekeeping") and left() == (0, 0, 2) and m.look()["merges"][0]["pending_rows"] == 1
    m.stage((2, "late", 2, "U"))
    assert m.rows("t_view") == [(1, "a"), (3, "c")]


def test_timestamps_of_insert_and_last_update(m, clock):
    m.set("APP", preview_timestamps=True)
    m.create()
    for rows in ([(1, "a", 1, "I"), (2, "b", 1, "I")], [(1, "c", 2, "U"), (2, "b", 1, "I")]):
        m.stage(*rows)
        clock.advance(hours=1)
    [(_, born, changed), (_, same, unchanged)] = m.rows("t_merge", "id", "piste_inserted_at", "piste_updated_at")
    assert born == same == unchanged < changed


@pytest.mark.slow
def test_going_from_soft_to_hard_deletes(m):
    m.create(delete_type="SOFT")
    m.stage((1, "a", 1, "I"), (1, None, 2, "D"))
    m.call("merge")
    m.set(delete_type="hard")
    m.call("deploy")
    assert (m.rows("t_merge"), m.rows(backups(m)[0])) == ([], [(1, "a")])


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


def test_bad_settings_and_definitions_are_refused_whole(m):
    scope = f"{m.database}.dbo"
    m.home.merge(f"register-source {m.database} other")
    m.set(f"{m.database}.other", view_schema="taken")
    m.set(delta_size=7)
    before = m.home.merge("get_settings", scope)
    for bad in (
        {"staging_retention": 29},
        {"merge_schedule_type": "minutes", "merge_schedule_step": 5},
        {"merge_schedule_time": 0},
        {"delete_type": "gentle"},
        {"delta_size": -1},
        {"show_soft_deletes": "maybe"},
        {"delta_sise": 1},
        {"app_name": "x"},
        {"view_schema": "other"},
        {"task_schema": "taken"},
        {"view_suffix": "_merge"},
        {"historical_tab_suffix": ""},
        {"delete_flag": "U"},
    ):
        assert f"setting {list(bad)[-1]} " in m.home.merge(
            "update-settings", scope, {"retention_period": 1} | bad, code=2
        )
    assert "is a source" in m.home.merge(f"register-source {m.database} taken", code=2)
    assert "malformed" in m.home.merge("update-settings", scope, "[" * 100_000, code=2)
    assert m.home.merge("get-settings", scope) == before
    replaced = json.loads(m.home.merge("set_settings", scope, {" Retention_Period ": "3"}))
    assert (replaced["retention_period"], replaced["delta_size"]) == (3, 1_000_000)
    for field, named in (
        ({"fieldname": "x", "type": "int); DROP TABLE y"}, "field 3 (x)"),
        ({"fieldname": "V", "type": "int"}, "V twice"),
        ({"fieldname": "x", "type": "int", "kye": True}, "did you mean key"),
        ({"type": "int"}, "no fieldname"),
        ({"fieldname": "x", "type": "int", "cluster": True}, "must have key"),
    ):
        assert named in m.call("create-table", "t", [*DEFINITION, field], code=2)
    assert "without a key" in m.call("create-table", "t", DEFINITION[1:], code=2) and m.names("TABLES") == []


@pytest.mark.slow
def test_the_view_is_current_over_a_new_stream_and_reading_it_takes_nothing(m):
    m.create()
    m.stage((1, "before", 1, "I"))
    m.call("drop-streams")
    m.call("deploy")
    m.stage((2, "after", 2, "I"))
    m.snowflake.run("CREATE TABLE dbo.model (id int, v varchar(10))")
    m.snowflake.run("INSERT INTO dbo.model SELECT id, v FROM dbo.t_view")
    m.call("merge")
    assert m.rows("model") == m.rows("t_merge") == [(1, "before"), (2, "after")]
    assert [merge["trigger"] for merge in m.stats()] == ["manual", "deploy"]


def test_a_refused_view_leaves_the_task_to_merge(m, clock, edge):
    def refuse_views(sql):
        if re.match(r"CREATE (OR REPLACE )?VIEW", sql):
            raise Refusal("000002", "Unsupported feature 'CHANGES'.", "0A000")

    edge.before = refuse_views
    with pytest.raises(AssertionError, match="Unsupported feature"):
        m.create(merge_schedule_time=10, merge_schedule_type="Minutes")
    m.stage((1, "a", 1, "I"))
    clock.advance(minutes=10)
    assert m.rows("t_merge") == [(1, "a")]


def test_a_view_that_stays_refused_does_not_restart_the_schedule(m, clock, edge):
    def refuse_views(sql):
        if re.match(r"CREATE (OR REPLACE )?VIEW", sql):
            raise Refusal("003001", "Insufficient privileges to operate on schema 'DBO'", "42501")

    m.create(merge_schedule_time=10, merge_schedule_type="Minutes")
    m.snowflake.run("DROP VIEW dbo.t_view")
    edge.before = refuse_views
    m.stage((1, "a", 1, "I"))
    for _ in range(2):
        m.look(code=78)
        clock.advance(minutes=6)
    assert m.rows("t_merge") == [(1, "a")]


def test_a_scheduled_merge_may_take_a_day(m, edge):
    m.create()
    assert tasks(edge)["T_TASK"].timeout_ms == 24 * 3_600_000


def test_a_bare_source_is_a_scope(m):
    m.home.merge("update_settings dbo", {"delta_size": 5})
    assert json.loads(m.home.merge(f"get_settings {m.database}.dbo"))["delta_size"] == 5
    assert json.loads(m.home.merge("set_settings DBO", {"retention_period": 3}))["delta_size"] == 1_000_000
    assert json.loads(m.home.merge('get_settings "DBO"'))["retention_period"] == 3
    assert "no source is named OTHER" in m.home.merge("get_settings other", code=2)
    m.home.merge(f"create_db {m.database}_2")
    m.home.merge(f"register-source {m.database}_2 dbo")
    assert f"{m.database}.DBO or {m.database}_2.DBO" in m.home.merge("update_settings dbo", {"delta_size": 6}, code=2)
    m.home.merge(f"delete_db {m.database}_2 --yes")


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
