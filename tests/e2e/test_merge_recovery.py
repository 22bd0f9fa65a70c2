"""The merge settings are configuration, and no merged row goes without a backup."""

import json
import shutil

import pytest

from harness.merging import DEFINITION
from standins.snowflake.errors import Refusal

SOURCES = "config/merge-1.sources.toml"
CLUSTERED = [{"fieldname": "c", "type": "int", "key": True, "cluster": True}, *DEFINITION]


def keep_only_the_configuration(m):
    for path in m.home.path("").iterdir():
        if path.name != "config":
            shutil.rmtree(path)


def edit(m, old, new):
    """Replaces the last occurrence in the file of sources."""
    before, found, after = m.home.path(SOURCES).read_text().rpartition(old)
    assert found
    m.home.path(SOURCES).write_text(before + new + after)


def merge_a_soft_delete(m, **settings):
    m.create(delete_type="soft", **settings)
    m.stage((1, "kept", 1, "I"), (2, "deleted", 1, "I"), (2, None, 2, "D"))
    m.call("merge")


@pytest.mark.slow
@pytest.mark.parametrize("is_registered_again", [False, True])
def test_the_settings_survive_the_loss_of_the_state(m, edge, is_registered_again):
    merge_a_soft_delete(m, merge_schedule_time=5, merge_schedule_type="minutes")
    m.set("APP", app_name="ours")
    m.set("DEFAULT", delta_size=7)
    m.stage((3, "unmerged", 3, "I"))
    scopes = ("APP", "DEFAULT", f"{m.database}.dbo")
    settings = [m.home.merge("get-settings", scope) for scope in scopes]
    keep_only_the_configuration(m)
    if is_registered_again:
        m.call("register-source")
    m.look()
    assert [m.home.merge("get-settings", scope) for scope in scopes] == settings
    assert (m.rows("t_merge"), m.backups()) == ([(1, "kept"), (2, "deleted"), (3, "unmerged")], [])
    assert [(task.schedule, bool(task.due)) for task in edge.account.tasks.values()] == [("5 MINUTES", True)]


@pytest.mark.slow
def test_cluster_keys_and_suspensions_survive_too(m):
    m.set("APP", preview_cluster_delete=True)
    m.create("t", CLUSTERED)
    m.create("u")
    m.call("suspend-merge", "u")
    m.home.merge("suspend-housekeeping")
    keep_only_the_configuration(m)
    assert [table["suspended"] for table in m.look()["merges"]] == [False, True]
    m.stage((1, 1, "old", 1, "I"), (1, 2, "new", 2, "I"))
    assert m.rows("t_view") == [(2, "new")] and "suspended" in m.home.merge("housekeeping")


@pytest.mark.slow
def test_soft_deleted_rows_are_backed_up_when_the_settings_are_lost_as_well(m):
    merge_a_soft_delete(m, historical_tab_suffix="_hist", task_suffix="_job")
    m.snowflake.run("DELETE FROM dbo.t WHERE id = 1")
    keep_only_the_configuration(m)
    m.home.path(SOURCES).unlink(missing_ok=True)
    m.call("register-source")
    assert "1 soft-deleted rows" in m.home.once("merge")
    m.look()
    [backup] = m.backups()
    assert (m.rows(backup), m.rows("t_merge")) == ([(1, "kept"), (2, "deleted")], [(1, "kept")])
    # The old task would take the stream's rows away.
    assert m.names("TASKS") == ["T_TASK"]


@pytest.mark.slow
def test_a_source_that_is_removed_and_registered_again_backs_up_its_soft_deleted_rows(m):
    merge_a_soft_delete(m)
    m.call("remove-source")
    m.call("register-source")
    m.look()
    assert [m.rows(backup) for backup in m.backups()] == [[(1, "kept"), (2, "deleted")]]


@pytest.mark.slow
def test_a_flag_that_comes_to_mean_delete_makes_a_backup(m):
    m.create()
    m.stage((1, "a", 1, "I"), (2, "b", 1, "U"))
    m.call("merge")
    m.set(update_flag="", delete_flag="D,U")
    m.call("deploy")
    m.call("deploy")
    assert (m.rows("t_merge"), [m.rows(backup) for backup in m.backups()]) == ([(1, "a")], [[(1, "a"), (2, "b")]])


@pytest.mark.slow
def test_a_cluster_key_that_comes_into_effect_makes_a_backup(m):
    m.create("t", CLUSTERED)
    m.stage((1, 1, "old", 1, "I"), (1, 2, "new", 2, "I"))
    m.call("merge")
    m.set("APP", preview_cluster_delete=True)
    m.call("deploy")
    assert [m.rows(backup) for backup in m.backups()] == [[(1, "old"), (2, "new")]]


@pytest.mark.slow
def test_a_type_that_cannot_hold_the_merged_values_makes_a_backup(m):
    m.create_as_apply()
    m.append(("I", None, 1, 1, "text"))
    m.look()
    m.snowflake.run("ALTER TABLE dbo.a ALTER COLUMN v SET DATA TYPE varchar(30)")
    m.look()
    assert m.backups("a") == []
    m.snowflake.run("DELETE FROM dbo.a")
    m.snowflake.run("ALTER TABLE dbo.a DROP COLUMN v")
    m.snowflake.run("""ALTER TABLE dbo.a ADD COLUMN v date COMMENT '{"piste_column": "12"}'""")
    m.look()
    assert (m.rows("a_merge"), [m.rows(backup) for backup in m.backups("a")]) == ([(1, None)], [[(1, "text")]])


@pytest.mark.slow
def test_a_table_that_was_replaced_while_the_state_was_lost_gets_a_merge_table_of_its_own(m):
    m.create_as_apply()
    m.append(("I", None, 1, 1, "old"))
    m.look()
    keep_only_the_configuration(m)
    m.snowflake.run("DROP TABLE dbo.a")
    m.create_as_apply(token="2")
    m.append(("I", None, 2, 2, "new"))
    m.look()
    assert (m.rows("a_view"), [m.rows(backup) for backup in m.backups("a")]) == ([(2, "new")], [[(1, "old")]])


def test_a_process_that_has_lost_its_state_is_removed_whole(m):
    m.create()
    keep_only_the_configuration(m)
    m.home.piste("remove process=merge id=1")
    assert (m.names("TASKS"), m.names("TABLES"), list(m.home.path("config").iterdir())) == ([], ["T", "T_MERGE"], [])


def test_the_file_can_be_edited_and_the_controller_leaves_it_alone(m, edge):
    m.snowflake.run("CREATE TABLE dbo.t (id int PRIMARY KEY, glchangetime int, gldelflag varchar)")
    text = f"""# Ours.
        default = {{ merge_schedule_time = 2 }}
        [[source]]
        database = "{m.database}"
        schema = "DBO"
        settings = {{ delete_type = "Soft" }}
        tables.T.suspended = false
    """
    m.home.path(SOURCES).write_text(text)
    m.look()
    assert m.home.path(SOURCES).read_text() == text
    assert json.loads(m.home.merge("get-settings dbo"))["delete_type"] == "soft"
    edit(m, "suspended = false", "suspended = true")
    m.look()
    assert [(task.schedule, task.due) for task in edge.account.tasks.values()] == [("120 MINUTES", None)]
    edit(m, "suspended = true", 'cluster = ["GLDELFLAG"]')
    assert "cannot cluster by GLDELFLAG" in m.look(code=78)["problems"][0]


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("delta_size =", "delta_sise =", "did you mean delta_size"),
        ("staging_retention = 30", "staging_retention = 1", "DBO: setting staging_retention"),
        ('schema = "DBO', 'shema = "DBO', "shema"),
        ("[[source]]", "[[source", "line"),
        ("version = 1", "version = 2", "upgrade piste"),
    ],
)
def test_a_mistake_in_the_file_is_named(m, old, new, named):
    edit(m, old, new)
    message = m.home.merge("get-settings APP", code=78)
    assert named in message and "merge-1.sources.toml" in message


def test_a_source_that_is_taken_out_of_the_file_is_not_forgotten(m):
    m.create()
    m.home.path(SOURCES).write_text("")
    m.set("APP", app_name="ours")
    assert f"{m.database}.DBO is missing from" in m.look()["notices"][0]
    m.call("remove-source")
    assert m.names("TASKS") == [] and "is missing" not in str(m.look()["notices"])


def test_settings_for_a_table_that_the_source_lacks_are_reported(m):
    m.create()
    m.home.path(SOURCES).write_text(m.home.path(SOURCES).read_text() + "\n[source.tables.t]\nsuspended = true\n")
    [notice] = m.look()["notices"]
    assert "tables.t in" in notice and notice.endswith("as Snowflake shows it: T")
    edit(m, "tables.t]", "tables.T]")
    status = m.look()
    assert (status["notices"], status["merges"][0]["suspended"]) == ([], True)


def test_one_pass_fails_as_transient_if_it_could_not_deploy(m, edge):
    def refuse_streams(sql):
        if sql.startswith("CREATE OR REPLACE STREAM"):
            raise Refusal("000603", "internal error", "XX000")

    m.create_as_apply()
    edge.before = refuse_streams
    assert "cannot create" in m.home.once("merge", code=75)
    edge.before = lambda sql: None
    assert len(m.look()["merges"]) == 1
