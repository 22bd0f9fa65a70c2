"""What a role can do with the grants that `prepare script=1` prints, and what it is told without them."""

import re

import pytest

from harness.merging import Merging
from harness.samples import numbers
from harness.snowflake import Snowflake

TABLE_GRANT = "each table that exists already"
FORMAT_ADVICE = r"Have the stage's owner run (ALTER STAGE .*;)"


@pytest.fixture
def grants(home, edge, target):
    """The printed script has run, with its grant on schema DBO. These are its other grants."""
    grants = target.run_printed_script(home)
    target.run(grants["each target schema"].replace("<schema>", "dbo"))
    return grants


@pytest.fixture
def limited(target):
    return target.parameters | {"role": "LOADER"}


def prepare(pipe, limited, **apply):
    masks = dict.fromkeys(("dmlinclude", "ddlinclude"), "dbo.%") | {"loadinclude": "%.%:T"}
    pipe.home.piste("prepare process=capture id=1 name=test", **pipe.prepare_database("source", pipe.source) | masks)
    pipe.home.piste("prepare process=apply id=1 capturename=test", **limited | apply)


@pytest.fixture
def adopted(pipe, grants, limited):
    """Tables T and U belong to the administrator, and the apply's role has the printed grant on them."""
    for table in ("dbo.t", "dbo.u"):
        pipe.source.run(f"CREATE TABLE {table} (id int PRIMARY KEY, v varchar(9)); INSERT {table} VALUES (1, 'a')")
        pipe.target.run(f"CREATE TABLE {table} (id NUMBER(10,0) PRIMARY KEY, v VARCHAR(9))")
        pipe.target.run(f"INSERT INTO {table} VALUES (99, 'old')")
        pipe.target.run(grants[TABLE_GRANT].replace("<table>", table))
    prepare(pipe, limited)
    pipe.sync()
    return pipe


def printed(pattern, text):
    return re.search(pattern, text)[1].replace("<role>", "LOADER")


@pytest.mark.slow
def test_the_suites_applies_have_the_limited_role(simple, edge):
    simple.start()
    assert {login.session.role.name for login in edge.logins if login.from_piste} == {"LOADER"}


@pytest.mark.slow
def test_the_grant_on_a_table_that_exists_is_enough_to_load_and_write_it(adopted):
    adopted.assert_equal("dbo.t", "dbo.u")
    adopted.alter("apply", bulkthreshold=10)
    adopted.source.run(f"INSERT dbo.t SELECT n, 'b' FROM {numbers(50, 2)}; UPDATE dbo.u SET v = 'c'")
    adopted.source.run("DELETE dbo.t WHERE id = 1")
    assert "WARN" not in adopted.sync()
    adopted.assert_equal("dbo.t", "dbo.u")
    assert "Equal: 2, different: 0" in adopted.home.piste("compare id=1")


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["suspend", "ignore"])
def test_a_missing_privilege_suspends_its_table_alone(adopted, policy):
    adopted.alter("apply", ontableerror=policy)
    adopted.target.run("REVOKE INSERT, UPDATE ON TABLE dbo.t FROM ROLE loader")
    adopted.source.run("UPDATE dbo.t SET v = 'b'; UPDATE dbo.u SET v = 'b'")
    adopted.home.once("capture")
    log = adopted.home.once("apply", code=78)
    assert "dbo.t is suspended" in log and "Insufficient privileges to operate on table 'T'" in log
    assert (adopted.target.rows("dbo.t"), adopted.target.rows("dbo.u")) == ([(1, "a")], [(1, "b")])
    adopted.target.run(printed(r"dbo.t is suspended.*(GRANT SELECT.*?;)", log))
    adopted.home.piste(printed(r"run piste (resume id=1 table=[\w.]*\w)", log))
    adopted.sync()
    adopted.assert_equal("dbo.t", "dbo.u")


@pytest.mark.slow
def test_a_table_that_the_role_cannot_see_is_suspended_and_left_as_it_is(pipe, grants, limited):
    for table in ("dbo.t", "dbo.u"):
        pipe.source.run(f"CREATE TABLE {table} (id int PRIMARY KEY); INSERT {table} VALUES (1)")
    pipe.target.run("CREATE TABLE dbo.t AS SELECT 99::NUMBER(10,0) AS id")
    prepare(pipe, limited)
    pipe.home.once("capture")
    log = pipe.home.once("apply", code=78)
    assert "dbo.t is suspended" in log and "already exists, but current role has no privileges" in log
    assert (pipe.target.rows("dbo.t"), pipe.target.rows("dbo.u")) == ([(99,)], [(1,)])
    pipe.target.run(grants[TABLE_GRANT].replace("<table>", "dbo.t"))
    pipe.home.piste("resume id=1 table=dbo.t")
    pipe.sync()
    pipe.assert_equal("dbo.t", "dbo.u")


@pytest.mark.slow
def test_ddl_on_anothers_table_suspends_it_and_names_the_grant(adopted):
    adopted.source.run("ALTER TABLE dbo.t ADD w int; UPDATE dbo.u SET v = 'b'")
    adopted.home.once("capture")
    log = adopted.home.once("apply", code=78)
    adopted.assert_equal("dbo.u")
    adopted.target.run(printed(r"dbo.t is suspended.*(GRANT OWNERSHIP .*?;)", log))
    adopted.home.piste("resume id=1 table=dbo.t")
    adopted.sync()
    adopted.assert_equal("dbo.t")


@pytest.mark.parametrize("revoked", ["SELECT", "ALL"])
def test_validate_names_the_grant_on_the_table_of_exceptions(home, target, grants, limited, revoked):
    assert "target: Valid" in home.piste("validate database=target", **limited)
    target.run(f"REVOKE {revoked} ON TABLE piste.exceptions FROM ROLE loader")
    target.run(printed(r"(GRANT .*?;)", home.piste("validate database=target", code=78, **limited)))
    assert "target: Valid" in home.piste("validate database=target", **limited)


@pytest.mark.slow
def test_an_apply_that_has_run_is_only_warned_of_the_table_of_exceptions(simple, edge):
    simple.target.run("REVOKE SELECT ON TABLE piste.exceptions FROM ROLE loader")
    assert "apply 1: Valid" in simple.home.piste("validate process=apply id=1")
    assert "will stop at its first exception" in simple.home.last_stderr
    assert 'GRANT SELECT, INSERT ON TABLE "DWH"."PISTE"."EXCEPTIONS"' in simple.home.last_stderr


@pytest.mark.parametrize("what", ["DATABASE DWH", "WAREHOUSE LOAD"])
def test_a_login_without_usage_is_told_what_it_lacks(home, target, grants, limited, what):
    target.run(f"REVOKE USAGE ON {what} FROM ROLE loader")
    error = home.piste("validate database=target", code=78, **limited)
    assert f"{what.split()[1]} does not exist in Snowflake, or this role lacks USAGE" in error


def test_the_script_names_the_warehouse_even_if_the_settings_do_not(home, edge, target, limited):
    target.parameters.pop("warehouse")
    grants = target.run_printed_script(home)
    target.run(grants["the user's default warehouse"].replace("<warehouse>", "LOAD"))
    assert "target: Valid" in home.piste("validate database=target", **limited)


def test_prepare_gives_an_older_stage_its_format_or_says_who_can(home, edge, target, grants, limited):
    def make_stage_old():
        target.run("CREATE OR REPLACE STAGE piste.files")
        target.run("GRANT READ, WRITE ON STAGE piste.files TO ROLE loader")

    def stage_format():
        return edge.account.stages["DWH", "PISTE", "FILES"].format_type

    make_stage_old()
    assert "set the file format of stage" in home.piste("prepare database=target", **target.parameters)
    assert stage_format() == "PARQUET"
    make_stage_old()
    assert home.json("prepare database=target", **limited)["actions"] == []
    assert stage_format() == "CSV" and "Insufficient privileges" in home.last_stderr
    target.run(printed(FORMAT_ADVICE, home.last_stderr))
    assert stage_format() == "PARQUET"
    home.piste("prepare database=target", **limited)
    assert home.last_stderr == ""


@pytest.mark.slow
def test_the_printed_grants_are_enough_for_a_merge_controller(pipe, snowflake_standin, edge, grants, limited):
    source, target = pipe.source, pipe.target
    source.run("CREATE TABLE dbo.t (id int PRIMARY KEY, v varchar(9), w int); INSERT dbo.t VALUES (1, 'a', 1)")
    prepare(pipe, limited, applymode="staging")
    pipe.sync()
    target.run(grants["each schema of a merge controller"].replace("<schema>", "dbo"))
    target.run(grants["a merge controller"])
    merging = Merging(pipe.home, Snowflake(**limited))
    merging.call("deploy")

    source.run("INSERT dbo.t VALUES (2, 'b', 2)")
    pipe.sync()
    assert merging.rows("t_view") == [(1, "a"), (2, "b")]
    snowflake_standin.scheduler.advance(hours=1)
    assert merging.rows("t_merge") == [(1, "a"), (2, "b")]

    source.run("ALTER TABLE dbo.t DROP COLUMN w; ALTER TABLE dbo.t ALTER COLUMN v varchar(20)")
    source.run("UPDATE dbo.t SET v = 'longer than nine' WHERE id = 1")
    pipe.sync()
    assert merging.look()["problems"] == []
    merging.call("merge")
    assert merging.rows("t_merge") == [(1, "longer than nine"), (2, "b")]
    assert any("_BAK_" in name for name in merging.names("TABLES")) and merging.stats()
    for command in ("suspend-merge", "resume-merge", "drop-table t"):
        merging.call(*command.split())
    pipe.home.merge("housekeeping")
    assert merging.names("TASKS") == merging.names("STREAMS") == merging.names("VIEWS") == []
    merging.snowflake.close()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("privilege", "on"),
    [*((f"CREATE {kind}", "SCHEMA dbo") for kind in ("STREAM", "VIEW", "TASK")), ("EXECUTE TASK", "ACCOUNT")],
)
def test_a_merge_controller_names_the_privilege_that_it_lacks(home, target, grants, limited, privilege, on):
    target.run(grants["each schema of a merge controller"].replace("<schema>", "dbo"))
    target.run(grants["a merge controller"])
    target.run(f"REVOKE {privilege} ON {on} FROM ROLE loader")
    merging = Merging(home, Snowflake(**limited))
    with pytest.raises(AssertionError, match=f"exited with (65|78)(.|\n)*{privilege}"):
        merging.create()
    merging.snowflake.close()
