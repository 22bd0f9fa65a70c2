"""The controller takes no policy off a view unless it is told to."""

import json
import re

import pytest

from harness.merging import DEFINITION, Merging

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("edge")]

MASK = "MODIFY COLUMN v SET MASKING POLICY hide"


@pytest.fixture
def m(home, target):
    m = Merging(home, target)
    m.create_as_apply()
    m.append(("I", None, 1, 1, "a"))
    m.look()
    return m


def has_policy(m, view="a_view"):
    return " POLICY " in m.snowflake.value(f"SELECT GET_DDL('VIEW', 'dbo.{view}') AS ddl")


def test_an_upgrade_leaves_a_masked_view_until_the_advised_command(m, edge):
    earlier = json.dumps({"piste": 1, "app": "piste", "of": f"{m.database}.DBO.A"})
    m.snowflake.run(f"ALTER VIEW dbo.a_view SET COMMENT = '{earlier}'")
    m.snowflake.run(f"ALTER VIEW dbo.a_view {MASK}")
    [problem] = m.look(code=78)["problems"]
    edge.statements.clear()
    assert m.look(code=78)["problems"] == [problem]
    assert [sent.sql for sent in edge.statements if sent.sql.startswith(("CREATE", "ALTER TASK"))] == []
    assert "A_VIEW is outdated" in m.call("deploy", code=78)
    assert has_policy(m)

    m.home.merge(re.search(r"deploy .* --drop-policies", problem)[0])
    assert not has_policy(m)
    m.snowflake.run(f"ALTER VIEW dbo.a_view {MASK}")
    m.call("deploy")
    assert (m.look()["problems"], has_policy(m), m.rows("a_view")) == ([], True, [(1, "a")])


def test_merges_go_on_after_ddl_and_the_view_follows_once_its_policy_is_off(m):
    m.create()
    m.snowflake.run(f"ALTER VIEW dbo.t_view {MASK}")
    m.stage((1, "a", 1, "I"))
    added = [*DEFINITION, {"fieldname": "n", "type": "int"}]
    assert "T_VIEW is outdated" in m.call("alter-table", "t", added, code=78)
    m.call("merge")
    assert (has_policy(m, "t_view"), m.rows("t_merge", "id", "n")) == (True, [(1, None)])
    m.snowflake.run("ALTER VIEW dbo.t_view MODIFY COLUMN v UNSET MASKING POLICY")
    assert (m.look()["problems"], m.rows("t_view", "id", "n")) == ([], [(1, None)])


def test_a_view_keeps_its_policy_when_its_table_is_created_anew_or_renamed(m):
    m.snowflake.run("ALTER VIEW dbo.a_view ADD ROW ACCESS POLICY own_rows ON (id)")
    m.snowflake.run("DROP TABLE dbo.a")
    m.create_as_apply(token="2")
    m.snowflake.run("ALTER TABLE dbo.a RENAME COLUMN PISTE_SHAPE_1 TO PISTE_SHAPE_2")
    assert "A_VIEW is outdated" in m.look(code=78)["problems"][0]
    m.snowflake.run("ALTER TABLE dbo.a RENAME TO dbo.b")
    [problem] = m.look(code=78)["problems"]
    assert "A_VIEW no longer serves" in problem and has_policy(m)
    m.snowflake.run(re.search("DROP VIEW .*;", problem)[0])
    assert m.look()["problems"] == []
