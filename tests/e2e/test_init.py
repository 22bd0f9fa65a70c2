"""`piste init`: from two URLs to a verified replica."""

import json

import pytest

from harness.matrix import on, postgres
from harness.pipeline import Pipeline
from harness.servers import PASSWORD
from harness.system import wait_for
from harness.terminal import Answer, run_in_terminal


def init(pipe, *words, code=0, **parameters):
    ends = {"source": pipe.source.url(), "target": pipe.target.url()}
    return pipe.home.piste("init", *words, code=code, **ends | parameters)


def fill(pipe, table="dbo.t", rows="(1, 'a'), (2, 'b')"):
    pipe.source.create_schemas(table.partition(".")[0])
    pipe.create(table, "id int PRIMARY KEY, v varchar(20)")
    pipe.source.run(f"INSERT INTO {table} VALUES {rows}")


def assert_nothing_changed(pipe):
    assert not pipe.home.path("config").exists()
    for database in (pipe.source, pipe.target):
        assert not database.run("SELECT 1 FROM pg_namespace WHERE nspname = 'piste'")


@pytest.mark.slow
@on("mssql-snowflake", "postgres-mssql", "postgres-postgres")
def test_three_commands_give_a_verified_replica_that_follows_ddl(pipe):
    fill(pipe, "sales.t")
    shown = init(pipe, "--yes", tables="sales.%")
    assert "sales.t" in shown and "What the application will notice" in shown and PASSWORD not in shown
    pipe.home.piste("run")
    assert "Equal: 1, different: 0" in pipe.home.piste("compare id=1")
    pipe.source.run("ALTER TABLE sales.t ADD w int NULL")
    pipe.source.run("INSERT INTO sales.t VALUES (3, 'c', 7)")
    wait_for(lambda: len(pipe.target.columns("sales.t")) == 3, "the new column")
    pipe.wait_until_equal("sales.t")


@pytest.mark.slow
@postgres
def test_the_first_comparison_waits_for_the_load(pipe):
    pipe.source.run(
        "CREATE TABLE dbo.t AS SELECT generate_series(1, 3000) AS id; ALTER TABLE dbo.t ADD PRIMARY KEY (id)"
    )
    init(pipe, "--yes", loadrate=1000)
    pipe.home.piste("run")
    assert pipe.home.json("compare id=1")["tables"][0]["rows"] == 3000


@postgres
def test_every_problem_is_listed_and_nothing_is_changed(pipe):
    fill(pipe, "dbo.actor")
    pipe.source.run("CREATE TABLE dbo.keyless (v int)")
    pipe.target.run("CREATE TABLE dbo.actor (id int PRIMARY KEY)")
    problems = init(pipe, "--yes", tables="dbo.actor,dbo.keyless,dbo.actr", code=78)
    assert "dbo.actr matches no table that this login can see: did you mean dbo.actor?" in problems
    assert "REPLICA IDENTITY FULL" in problems and "target: " in problems and "3 things are wrong" in problems
    assert_nothing_changed(pipe)


@postgres
def test_a_table_with_the_past_rows_of_another_mode_is_a_problem(pipe):
    fill(pipe)
    pipe.target.run("CREATE TABLE dbo.t (id int PRIMARY KEY, v varchar(20), _piste_deleted boolean)")
    assert "has past rows by its column _piste_deleted" in init(pipe, "--yes", code=78)
    assert_nothing_changed(pipe)
    init(pipe, preview=1, writemode="soft")
    init(pipe, preview=1, loadinclude="%.%:R")
    assert ":R" not in init(pipe, preview=1, writemode="history", loadinclude="%.%:R", code=78)


@postgres
def test_both_ends_are_reported_when_neither_can_be_reached(pipe):
    ends = {"source": pipe.source.url(dbname="nope"), "target": pipe.target.url(password="hush")}
    problems = init(pipe, code=78, **ends)
    assert "source: " in problems and "nope" in problems and "target: " in problems and "hush" not in problems


@postgres
def test_without_agreement_nothing_is_changed(pipe):
    fill(pipe)
    assert "Add --yes" in init(pipe, code=2)
    plan = json.loads(init(pipe, "--json", preview=1, identifiers="lower"))
    assert not plan["stored"] and plan["target_tables"][0]["columns"][1]["type"] == "character varying(20)"
    words = ["init", f"source={pipe.source.url()}", f"target={pipe.target.url()}"]
    run_in_terminal(pipe.home, words, [Answer("[y/N] ", "")], code=2)
    assert_nothing_changed(pipe)


@pytest.mark.slow
@on("postgres-snowflake", "mssql-postgres")
def test_a_terminal_asks_for_the_secrets_and_shows_none(pipe):
    fill(pipe)
    ends = {"source": pipe.source.url(password=None), "target": pipe.target.url(password=None)}
    assert "source.password=env:NAME" in init(pipe, "--yes", code=2, **ends)
    answers = [Answer("at the source, 127.0.0.1: ", PASSWORD, is_secret=True)]
    if pipe.target.kind == "snowflake":
        answers += [Answer("token or password): ", ""), Answer("Access token or password: ", PASSWORD, is_secret=True)]
    else:
        answers += [Answer("at the target, 127.0.0.1: ", PASSWORD, is_secret=True)]
    words = ["init", *(f"{name}={url}" for name, url in ends.items())]
    assert PASSWORD not in run_in_terminal(pipe.home, words, [*answers, Answer("[y/N] ", "Yes")])
    pipe.sync()
    pipe.assert_equal()


@on("postgres-snowflake")
def test_each_parameter_goes_to_the_process_that_takes_it(pipe):
    fill(pipe)
    pipe.source.run("CREATE TABLE dbo.keyless (v int)")
    home = pipe.home
    home.environment["PW"] = PASSWORD
    bare = {"source": pipe.source.url(password=None), "target": pipe.target.url(password=None)}
    assert "source.password or target.password" in init(pipe, password="env:PW", code=2, **bare)
    assert "did you mean flushinterval?" in init(pipe, flushintervall=5, code=2)
    words = ["--yes", "target.password=env:PW", "password=env:PW", "exclude=dbo.keyless"]
    init(pipe, *words, flushinterval="5m", loadparallel=2, restartattempts=9, name="shop", **bare)
    capture, apply = (home.path(f"config/{name}-1.toml").read_text() for name in ("capture", "apply"))
    for line in ["loadparallel = 2", 'ddlexclude = "dbo.keyless"', 'loadinclude = "%.%"', 'name = "shop"']:
        assert line in capture and line not in apply.splitlines()
    for line in ["restartattempts = 9", 'password = "env:PW"', "autostart = 1"]:
        assert line in capture and line in apply
    assert "flushinterval = 300" in apply


@pytest.mark.slow
@postgres
def test_run_again_it_adds_a_target_or_a_second_database(pipe, new_database):
    home = pipe.home
    fill(pipe)
    init(pipe, "--yes", segmentbytes=1024)
    home.piste("run")
    home.piste("compare id=1")
    assert "set up already" in init(pipe, "--yes")
    assert "from the same source" in init(pipe, "--yes", tables="dbo.t", code=78)

    copy = Pipeline(home, pipe.source, new_database("postgres"))
    assert "Use capture 1" in init(copy, "--yes")
    second = Pipeline(home, new_database("postgres"), pipe.target)
    fill(second, rows="(1, 'other')")
    assert "schemaprefix=crm_" in init(second, "--yes", name="crm")
    assert "set up already" in init(second, "--yes")
    home.piste("run")
    for apply in (1, 2, 3):
        assert home.json(f"compare id={apply}")["equal"]
    pipe.assert_equal()
    copy.assert_equal()
    assert pipe.target.rows("crm_dbo.t") == [(1, "other")]
    assert len(home.json("status")["processes"]) == 5


@pytest.mark.slow
def test_a_dba_runs_the_script_for_logins_that_may_do_nothing(own_server, home):
    server = own_server()
    pipe = Pipeline(home, server.create_database("shop"), server.create_database("copy"))
    fill(pipe, "sales.t")
    server.psql("postgres", f"CREATE ROLE rep LOGIN PASSWORD '{PASSWORD}'")
    ends = {"source": pipe.source.url(user="rep"), "target": pipe.target.url(user="rep")}
    problems = init(pipe, "--yes", code=78, **ends)
    assert "GRANT CREATE ON DATABASE" in problems and "only its owner may publish sales.t" in problems
    assert_nothing_changed(pipe)
    for_source, _, for_target = init(pipe, generatesql=1, **ends).partition("-- In the target database:")
    server.psql("shop", for_source)
    server.psql("copy", for_target)
    home.piste("run")
    assert home.json("compare id=1")["equal"]
    pipe.assert_equal("sales.t")


def test_a_sql_server_login_that_may_not_enable_cdc_is_told_first(pipe):
    fill(pipe)
    pipe.source.run(f"CREATE LOGIN rep WITH PASSWORD = '{PASSWORD}'; CREATE USER rep FOR LOGIN rep")
    pipe.source.run("ALTER ROLE db_owner ADD MEMBER rep")
    assert "This needs sysadmin" in init(pipe, "--yes", source=pipe.source.url(user="rep"), code=78)
    assert "PISTE" not in [row[1] for row in pipe.target.run("SHOW SCHEMAS")]


@pytest.mark.slow
@postgres
def test_the_way_back_loads_nothing_and_a_chain_passes_changes_on(pipe, new_database):
    home = pipe.home
    fill(pipe)
    init(pipe, "--yes")
    pipe.sync()
    pipe.source.run("UPDATE dbo.t SET v = 'new' WHERE id = 1; DELETE FROM dbo.t WHERE id = 2")
    assert "the way back for apply 1" in init(Pipeline(home, pipe.target, pipe.source), "--yes")
    onward = Pipeline(home, pipe.target, new_database("postgres"))
    init(onward, "--yes")
    for id in (2, 3, 1):
        home.once("capture", id)
        home.once("apply", id)
    pipe.target.run("INSERT INTO dbo.t VALUES (3, 'back')")
    for id in (2, 3):
        home.once("capture", id)
        home.once("apply", id)
    for database in (pipe.source, pipe.target, onward.target):
        assert database.rows("dbo.t") == [(1, "new"), (3, "back")]


@postgres
def test_a_second_database_gets_a_prefix_before_its_tables_meet_the_first(pipe, new_database):
    fill(pipe)
    init(pipe, "--yes")
    second = Pipeline(pipe.home, new_database("postgres"), pipe.target)
    fill(second, "dbo.other")
    assert "schemaprefix" not in init(Pipeline(pipe.home, second.source, new_database("postgres")), preview=1)
    assert "writes the schema dbo in this target already" in init(second, preview=1)


@postgres
def test_a_load_that_could_double_rows_is_a_problem_of_the_plan(pipe):
    for database in (pipe.source, pipe.target):
        database.run(
            "CREATE TABLE dbo.k (v int); ALTER TABLE dbo.k REPLICA IDENTITY FULL; INSERT INTO dbo.k VALUES (1)"
        )
    assert "dbo.k has rows and no key" in init(pipe, "--yes", code=78)
    assert "DROPS them" in init(pipe, preview=1, loadinclude="%.%:R")
