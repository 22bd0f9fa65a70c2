"""The merge controller's settings: their scopes, their checks and their effects."""

import json

import pytest

from harness.merging import DEFINITION, tasks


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
def test_housekeeping_deletes_what_has_expired_and_nothing_unmerged(m, clock):
    m.create(retention_period=2, statistics_retention=5, staging_retention=36500, clean_up_staging=True)
    m.call("truncate-table", "t")
    m.stage((1, "a", 1, "I"), (2, "b", 2, "I"), (2, None, 3, "D"))
    m.call("merge")
    m.call("suspend-merge")
    m.stage((3, "c", 4, "I"))

    def left():
        return len(m.backups()), len(m.stats()), len(m.rows("t"))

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
    assert (m.rows("t_merge"), m.rows(m.backups()[0])) == ([], [(1, "a")])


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
