"""Preflight, least privilege, cut-over and recovery."""

import json
import shutil
import struct
import zlib

import pytest

from harness.matrix import every_database, every_source, on, postgres
from harness.pipeline import Pipeline
from harness.system import wait_for


@every_source
def test_a_preview_changes_nothing_and_says_what_will_happen(pipe):
    mssql = pipe.source.kind == "mssql"
    pipe.create(
        "dbo.t", f"id int PRIMARY KEY, twice {'AS id * 2' if mssql else 'int GENERATED ALWAYS AS (id * 2) STORED'}"
    )
    pipe.create("dbo.bad", "v text")
    pipe.source.run(f"INSERT INTO dbo.t (id) SELECT n FROM {pipe.source.numbers(500)}; {'' if mssql else 'ANALYZE'}")
    words = "prepare process=capture id=1 name=test dmlinclude=dbo.% loadinclude=dbo.% preview=1"
    found = pipe.home.json(words, **pipe.source.parameters)
    bad, good = found["tables"]
    assert (good["rows"], good["left_out"], good["refusal"], bad["keyless"]) == (500, ["twice"], None, True)
    assert "dbo.bad" in bad["refusal"] and found["trail_bytes"] >= good["bytes"] > 0
    text = pipe.home.piste(words, **pipe.source.parameters)
    assert all(
        word in text
        for word in (["TRUNCATE", "partition switch", "max text repl size"] if mssql else ["replication slot"])
    )
    assert pipe.home.json("status")["processes"] == []
    assert not pipe.source.run(
        f"SELECT 1 FROM {'sys.schemas WHERE name' if mssql else 'pg_namespace WHERE nspname'} IN ('piste', 'cdc')"
    )


@pytest.mark.parametrize("way_out", ["accept", "fix"])
def test_max_text_repl_size_stops_prepare(source, home, tds, way_out):
    source.run(
        "EXEC sp_configure 'max text repl size', 65536; RECONFIGURE; CREATE TABLE dbo.t (id int PRIMARY KEY, v nvarchar(max))"
    )
    words = "prepare process=capture id=1 name=test dmlinclude=dbo.%"
    assert "acceptreplsize=1" in home.piste(words, code=78, **source.parameters)
    source.run("EXEC sp_configure 'max text repl size', -1; RECONFIGURE" if way_out == "fix" else "SELECT 1")
    home.piste(words, acceptreplsize=int(way_out == "accept"), **source.parameters)


def humble(database, name):
    """The parameters of a new login that has no rights."""
    if database.kind == "mssql":
        database.run(f"CREATE LOGIN {name} WITH PASSWORD = 'Humble-1-Pw'; CREATE USER {name} FOR LOGIN {name}")
    else:
        database.run(f"CREATE ROLE {name} LOGIN PASSWORD 'Humble-1-Pw'")
    return database.parameters | {"user": name, "password": "Humble-1-Pw"}


@pytest.mark.slow
@on("mssql-mssql", "postgres-postgres")
def test_a_dba_runs_the_scripts_and_the_workers_need_no_more(pipe):
    home, source, target, name = pipe.home, pipe.source, pipe.target, f"u_{pipe.source.parameters['dbname'].lower()}"
    pipe.create("dbo.t", "id int PRIMARY KEY")
    pipe.create("dbo.bag", "n int", keyless=True)
    source.run("INSERT INTO dbo.t VALUES (1); INSERT INTO dbo.bag VALUES (1)")
    reader, writer = humble(source, name), humble(target, f"{name}_w")

    def as_dba(database, script):
        for statement in script:
            statement = statement.removeprefix("-- For each target schema: ").replace("<schema>", "dbo")
            database.run(statement) if not statement.startswith("--") else None

    home.piste("prepare database=source", code=78, **reader)
    as_dba(source, home.json("prepare database=source script=1", **reader)["script"])
    masks = "dmlinclude=dbo.% ddlinclude=dbo.% loadinclude=dbo.%"
    script = home.json(f"prepare process=capture id=1 name=test {masks} script=1", **reader)["script"]
    assert "run GRANT SELECT ON" in home.piste("validate", code=78) and "db_owner" not in str(script)
    as_dba(source, script)
    as_dba(target, home.json("prepare process=apply id=1 capturename=test script=1", **writer)["script"])
    home.piste("validate")
    pipe.start()
    source.run("INSERT INTO dbo.t VALUES (2)")
    pipe.wait_until_equal("dbo.t", "dbo.bag")
    pipe.create("dbo.new", "id int PRIMARY KEY")
    source.run("INSERT INTO dbo.new VALUES (1)")
    [problem] = wait_for(lambda: home.status("capture")["problems"], "the request for a DBA")
    home.piste("status --check", code=1)
    source.run(problem.partition("Have a DBA run: ")[2])
    wait_for(lambda: "dbo.new" in target.tables() and home.json("status")["healthy"], "the new table")
    pipe.wait_until_equal("dbo.new")


def test_masked_columns_are_refused_and_row_security_is_pointed_out(tds, source, home):
    source.run("CREATE TABLE dbo.t (id int PRIMARY KEY, ssn char(9) MASKED WITH (FUNCTION = 'default()'))")
    source.run("CREATE SECURITY POLICY tenants ADD FILTER PREDICATE dbo.is_own(id) ON dbo.t")
    home.piste("prepare database=source", **source.parameters)
    reader, preview = humble(source, "reader"), "prepare process=capture id=1 name=test dmlinclude=dbo.% preview=1"
    source.run("GRANT SELECT TO reader")
    assert "column ssn of dbo.t would be read masked" in home.piste(preview, **reader)
    assert "dbo.t has row-level security" in home.last_stderr
    source.run("GRANT UNMASK TO reader")
    assert "masked" not in home.piste(preview, **reader)


def test_snowflakes_script_prints_the_grants_and_runs_nothing(target, home):
    script = home.json("prepare database=target script=1 role=loader", **target.parameters)["script"]
    assert any(line.startswith("GRANT READ, WRITE ON STAGE") and line.endswith('"LOADER";') for line in script)
    assert "PISTE" not in str(target.run("SHOW SCHEMAS"))
    for statement in (line for line in script if line.startswith("CREATE")):
        target.run(statement)
    assert home.json("prepare database=target", **target.parameters)["actions"] == []


@postgres
def test_loadrate_caps_the_rows_of_each_second(pipe):
    pipe.create("dbo.t", "id int PRIMARY KEY")
    pipe.source.run(f"INSERT INTO dbo.t SELECT n FROM {pipe.source.numbers(1000)}")
    pipe.prepare({"loadrate": 2})
    pipe.home.start("capture")
    [load] = wait_for(lambda: [load for load in pipe.home.status("capture")["loads"] if load["rows"]], "the first rows")
    assert load["rows"] < 200


@pytest.mark.slow
@every_database
def test_cut_over_starts_with_no_load_and_a_repair_closes_the_rest(pipe):
    pipe.create("dbo.t", "id int PRIMARY KEY, n int")
    pipe.source.run("INSERT INTO dbo.t VALUES (1, 1), (2, 2), (3, 3)")
    pipe.target.run("CREATE TABLE dbo.t (id int PRIMARY KEY, n int)")
    pipe.target.run("INSERT INTO dbo.t VALUES (1, 1), (2, 0), (9, 9)")
    pipe.prepare({"startlsn": "now", "loadinclude": ""})
    pipe.sync()
    pipe.source.run("INSERT INTO dbo.t VALUES (4, 4)")
    pipe.sync()
    assert pipe.target.rows("dbo.t") == [(1, 1), (2, 0), (4, 4), (9, 9)] and not pipe.home.dump("load_begin")
    assert pipe.home.json("compare id=1 --repair")["tables"][0]["repaired"] == 3
    pipe.assert_equal()


@on("mssql-postgres")
def test_startlsn_goes_on_where_another_tool_stopped(pipe):
    run = pipe.source.run
    run("CREATE TABLE dbo.t (id int PRIMARY KEY)")
    run(
        "EXEC sys.sp_cdc_enable_db; EXEC sys.sp_cdc_enable_table @source_schema = 'dbo', @source_name = 't', @role_name = NULL"
    )
    for id in (1, 2):
        run(f"INSERT dbo.t VALUES ({id})")
    [(first,)] = wait_for(lambda: run("SELECT __$start_lsn FROM cdc.dbo_t_CT WHERE id = 1"), "CDC")
    pipe.prepare({"startlsn": f"0x{first.hex()}", "loadinclude": ""})
    pipe.sync()
    assert pipe.target.rows("dbo.t") == [(2,)]


@pytest.mark.slow
@on("mssql-postgres", "postgres-snowflake")
def test_a_stopped_home_can_be_moved(simple):
    simple.source.run("INSERT INTO dbo.t VALUES (2, 'b')")
    simple.home.once("capture")
    shutil.copytree(simple.home.path(""), elsewhere := simple.home.folder / "else where")
    shutil.rmtree(simple.home.path(""))
    simple.home.environment["PISTE_HOME"] = str(elsewhere)
    simple.source.run("INSERT INTO dbo.t VALUES (3, 'c')")
    simple.sync()
    simple.assert_equal()


@pytest.mark.slow
@every_source
@pytest.mark.parametrize("lost", ["state", "state/capture-1/trail"])
def test_a_lost_home_is_rebuilt_from_the_checkpoints_with_no_reload(source, target, home, new_database, lost):
    pipe, ahead = Pipeline(home, source, target), new_database("snowflake")
    pipe.create("dbo.t", "n int", keyless=True)
    pipe.prepare()
    pipe.add_apply(2, ahead)
    for _ in range(2):
        pipe.sync()
        home.once("apply", 2)
        source.run("INSERT INTO dbo.t VALUES (1)")
    if source.kind == "mssql":
        # Only SQL Server keeps what the lost trail held.
        home.once("capture")
        home.once("apply", 2)
    shutil.rmtree(home.path(lost))
    source.run("INSERT INTO dbo.t VALUES (2)")
    home.piste("recover id=1")
    pipe.sync()
    home.once("apply", 2)
    assert target.rows("dbo.t") == ahead.rows("dbo.t") == [(1,), (1,), (2,)] and not home.dump("load_begin")


@postgres
def test_a_home_that_held_the_only_copy_of_changes_cannot_be_rebuilt(simple):
    simple.source.run("INSERT INTO dbo.t VALUES (2, 'b')")
    simple.home.once("capture")
    shutil.rmtree(simple.home.path("state"))
    assert "no longer has all changes" in simple.home.piste("recover id=1", code=65)


@postgres
@pytest.mark.parametrize("what", ["config", "position", "trail", "checkpoint"])
def test_a_newer_format_is_refused_and_left_untouched(simple, what):
    home = simple.home
    simple.source.run("INSERT INTO dbo.t VALUES (2, 'b')")
    home.once("capture")
    path = home.path(
        {"config": "config/apply-1.toml", "trail": "state/capture-1/trail/end"}.get(what, "state/apply-1/position.json")
    )
    if what == "checkpoint":
        simple.target.run("UPDATE piste.checkpoints SET format_version = 2")
    elif what == "trail":
        magic, version, rest = struct.unpack_from("<8sI40s", path.read_bytes())
        slot = struct.pack("<8sI40s", magic, version + 1, rest)
        path.write_bytes((slot + struct.pack("<I", zlib.crc32(slot))).ljust(512, b"\0") * 2)
    elif what == "config":
        path.write_text(path.read_text().replace("version = 1", "version = 2") + "novelty = 1\n")
    else:
        path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    before = path.read_bytes(), simple.target.rows("piste.checkpoints")
    for process in ["apply", "capture"][: 1 + (what == "trail")]:
        assert "upgrade piste" in home.once(process, code=78)
    assert (path.read_bytes(), simple.target.rows("piste.checkpoints")) == before
