"""What a release has stored opens in every later one. Never change a folder of fixtures: add one.

v1 holds a home whose applies are behind, their targets as SQL, and the dump of each trail. A later
folder holds what has changed its format. Each merge-vN holds a merge process with labels of version N, and the
statements that built its objects: with merged rows that staging has lost, and with unmerged ones.
"""

import json
import shutil
import tomllib

import pytest
import snowflake.connector

from harness.system import ROOT


@pytest.fixture
def stored(request, home):
    folder = ROOT / "tests/fixtures" / getattr(request, "param", "v1")
    shutil.copytree(folder / "home", home.path(""))
    return folder


@pytest.mark.parametrize(("stored", "id"), [("v1", 1), ("v1", 2), ("v2", 1)], indirect=["stored"])
def test_a_trail_reads_as_it_did(stored, home, id):
    home.piste(f"trail verify id={id}")
    dumps = home.piste(f"trail dump id={id}"), (stored / f"trail-{id}.jsonl").read_text()
    for now, then in zip(*(map(json.loads, dump.splitlines()) for dump in dumps), strict=True):
        assert {name: now[name] for name in then} == then


@pytest.mark.parametrize(
    ("id", "kind", "table"), [(1, "snowflake", "dbo.erp"), (2, "mssql", "dbo.erp"), (3, "postgres", "dbo.shop")]
)
def test_an_apply_goes_on_from_its_checkpoint(stored, home, new_database, id, kind, table):
    target = new_database(kind)
    for statement in (stored / f"{kind}.sql").read_text().splitlines():
        target.run(statement)
    home.piste(f"alter process=apply id={id}", **({"url": ""} if kind == "snowflake" else {}) | target.parameters)
    assert "applying after sequence number 6" in home.once("apply", id)
    assert target.rows(table) == [(3, "loaded", 7), (4, "moved", 7), (5, "new", 8)]
    assert target.rows("piste.exceptions") == []


def test_configuration_and_state_are_read(stored, home, target):
    assert [process["sequence"] for process in home.json("status process=apply")["processes"]] == [6, 6, 6]
    assert "dbo.%" in home.piste("show process=capture id=2") and "ops@example.com" in home.piste("show channel id=1")
    home.piste("alter process=merge id=1", **{"url": ""} | target.parameters)
    assert json.loads(home.merge("get-settings DWH.OTHER"))["delete_type"] == "soft"


@pytest.mark.slow
@pytest.mark.parametrize("stored", ["merge-v1", "merge-v2", "merge-v3"], indirect=True)
def test_merge_objects_go_on_with_nothing_lost(stored, home, target, snowflake_standin):
    def rows(suffix):
        return [
            target.rows(f"dbo.{t}{suffix}", "id", "v", flag)
            for t, flag in (("a", "piste_operation"), ("t", "gldelflag"))
        ]

    def tasks():
        return {name[2]: task for name, task in snowflake_standin.edge.account.tasks.items()}

    for statement in json.loads((stored / "snowflake.json").read_text()):
        target.run(statement)
    granted = {"TABLE dbo.a_view": "SELECT", "TABLE dbo.t_merge": "SELECT", "TASK dbo.a_task": "MONITOR"}
    for name, privilege in granted.items():
        target.run(f"GRANT {privilege} ON {name} TO ROLE reader")
    home.piste("alter process=merge id=1", **target.parameters)
    home.once("merge")

    merged = [(1, "merged", "I"), (2, "deleted", "D")]
    current = [*merged, (3, "unmerged", "I")]
    assert (rows("_merge"), rows("_view")) == ([merged] * 2, [current] * 2)
    assert [target.run(f"SHOW GRANTS ON {name}") for name in granted] == [[(p, "READER")] for p in granted.values()]
    assert [(name, bool(task.due), task.schedule, task.timeout_ms) for name, task in sorted(tasks().items())] == [
        (f"{table}_TASK", table != "U", "10 MINUTES", 86_400_000) for table in "ATU"
    ]
    assert not [table for table in target.tables() if "_bak_" in table]
    assert target.rows("dbo.A_VIEW$PENDING", "id") == [(3,)]
    snowflake_standin.scheduler.advance(minutes=10)
    assert (rows("_merge"), target.rows("dbo.A_VIEW$PENDING")) == ([current] * 2, [])

    [source] = tomllib.loads(home.path("config/merge-1.sources.toml").read_text())["source"]
    assert (source["settings"]["delete_type"], source["tables"]) == (
        "soft",
        {"U": {"suspended": True, "cluster": ["ID"]}},
    )
    assert not home.path("state/merge-1/sources.json").exists()
    assert "deployed again" not in home.once("merge")

    # The table has no view marker, so its view names the shape marker.
    target.run("ALTER TABLE dbo.a RENAME COLUMN PISTE_SHAPE_1 TO PISTE_CHANGING_2")
    with pytest.raises(snowflake.connector.ProgrammingError, match="PISTE_SHAPE_1"):
        target.rows("dbo.a_view")
