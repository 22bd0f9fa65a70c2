"""What a release has stored opens in every later one. Never change a folder of fixtures: add one.

v1 holds a home whose applies are behind, their targets as SQL, and the dump of each trail. A later
folder holds what has changed its format.
"""

import json
import shutil

import pytest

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
