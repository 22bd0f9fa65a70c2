"""`piste compare`."""

import contextlib
import json
import signal
import threading
import uuid

import pytest

from harness.matrix import every_database, on, postgres
from harness.merging import Merging
from harness.samples import TYPES
from harness.system import wait_for
from harness.workload import TABLES, Changes

OTHER_SESSIONS = """SELECT count(*) FROM pg_stat_activity
    WHERE datname = current_database() AND application_name LIKE 'piste%'"""


def compare(pipe, *words, code=0):
    pipe.home.piste("compare id=1 --json", *words, code=code)
    return {table["table"]: table for table in json.loads(pipe.home.last_stdout)["tables"]}


def found(tables):
    return sorted(
        (name, d["kind"], *d["key"].values(), *d["columns"])
        for name, table in tables.items()
        for d in table["differences"]
    )


@contextlib.contextmanager
def writing(step):
    done = threading.Event()

    def work():
        while not done.wait(0.1):
            step()

    (thread := threading.Thread(target=work)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def plant(pipe, rows):
    """dbo.t with so many rows and the keyless dbo.bag, replicated, and then one difference of each kind in the target."""
    pipe.create("dbo.t", "id int PRIMARY KEY, v varchar(9), amount decimal(30,9), n int")
    pipe.create("dbo.bag", "n int, v varchar(9)", keyless=True)
    pipe.source.run(
        f"INSERT INTO dbo.t SELECT n, CASE WHEN n <> 3 THEN 'a' END, 100000000000000.5, 0 FROM {pipe.source.numbers(rows)}"
    )
    pipe.source.run("INSERT INTO dbo.bag VALUES (-1, 'a'), (-1, 'a'), (-2, NULL), (-2, NULL)")
    pipe.prepare()
    pipe.sync()
    for sql in (
        "UPDATE dbo.t SET v = 'a ' WHERE id = 1",
        "UPDATE dbo.t SET amount = 100000000000000.500000001 WHERE id = 2",
        "UPDATE dbo.t SET v = '' WHERE id = 3",
        "UPDATE dbo.t SET id = 0 WHERE id = 4",
        "DELETE FROM dbo.bag WHERE n = -2",
        "INSERT INTO dbo.bag VALUES (-1, 'a'), (-2, NULL)",
    ):
        pipe.target.run(sql)
    return [
        ("dbo.bag", "extra", "-1", "a"),
        ("dbo.bag", "missing", "-2", None),
        ("dbo.t", "different", "1", "v"),
        ("dbo.t", "different", "2", "amount"),
        ("dbo.t", "different", "3", "v"),
        ("dbo.t", "extra", "0"),
        ("dbo.t", "missing", "4"),
    ]


@pytest.mark.slow
@every_database
def test_each_kind_of_difference_is_found_and_repaired_while_a_workload_runs(pipe):
    changes = Changes(pipe, seed=9)
    planted = plant(pipe, 20)
    pipe.start()
    with writing(lambda: changes.run(1)):
        assert found(compare(pipe, code=1)) == planted
        assert [table["repaired"] for table in compare(pipe, "--repair", "table=dbo.t,dbo.bag").values()] == [2, 5]
    pipe.wait_until_equal("dbo.t", "dbo.bag", *TABLES)


@postgres
@pytest.mark.slow
def test_among_a_million_rows(pipe):
    planted, ids = plant(pipe, 1_000_000), iter(range(10, 10**9, 7))
    pipe.start()
    with writing(
        lambda: pipe.source.run(
            f"UPDATE dbo.t SET n = n + 1 WHERE id IN (5, {next(ids)}); INSERT INTO dbo.bag VALUES (1, 'b')"
        )
    ):
        tables = compare(pipe, code=1)
    assert found(tables) == planted and tables["dbo.t"]["rows"] == 1_000_000


@pytest.mark.slow
@on("mssql-snowflake", "mssql-mssql", "mssql-postgres")
def test_no_type_gives_a_false_alarm(pipe):
    types = {
        kind: values
        for kind, values in TYPES.items()
        if pipe.target.kind != "postgres" or not ("(7)" in kind or "offset" in kind or "nvarchar(40)" in kind)
    }
    pipe.create("dbo.t", "id int PRIMARY KEY, " + ", ".join(f"c{n} {kind} NULL" for n, kind in enumerate(types)))
    for row in range(4):
        pipe.source.run(
            f"INSERT dbo.t VALUES ({row}, {', '.join([*samples, *['NULL'] * 4][row] for samples in types.values())})"
        )
    pipe.prepare()
    pipe.sync()
    assert compare(pipe)["dbo.t"]["rows"] == 4


@on("postgres-snowflake", "postgres-mssql", "postgres-postgres")
def test_nor_do_postgresqls_own_types(pipe):
    pipe.create(
        "dbo.t",
        "id uuid PRIMARY KEY, j json, b jsonb, n numeric, a int[], i interval, z timestamptz, r real, c char(4), y bytea",
    )
    pipe.source.run(
        """INSERT INTO dbo.t VALUES (gen_random_uuid(), '{"b": 1.0,  "a": [2]}', '{"k": "é"}', 1.50, '{1,NULL}', '1 day', now(), 0.1, 'a', 'b')"""
    )
    pipe.prepare()
    pipe.sync()
    assert compare(pipe)["dbo.t"]["rows"] == 1


@pytest.mark.slow
@postgres
def test_rules_are_followed_and_what_cannot_be_judged_is_named(pipe):
    for table in ("t", "filtered", "left_out", "gone"):
        pipe.create(f"dbo.{table}", "id int PRIMARY KEY, secret text, v text, n int, w int")
        pipe.source.run(f"INSERT INTO dbo.{table} VALUES (1, 's', 'a', 1, 1)")
    pipe.prepare({"map": "1,rule=(dbo.t.secret:%.%.%,value=hash)"})
    rules = [
        "map=1,rule=(dbo.t.v:%.%.loud,value=upper(v))",
        "map=2,rule=(dbo.t:dbo.u)",
        "map=3,rule=(dbo.left_out:NULL)",
    ]
    pipe.alter("apply", *rules, "filter=1,rule=(dbo.filtered;DELETE;)")
    pipe.sync()
    tables = compare(pipe)
    assert (list(tables), tables["dbo.t"]["columns_not_judged"]) == (["dbo.filtered", "dbo.gone", "dbo.t"], ["loud"])
    assert "dbo.filtered: not judged, as a filter" in pipe.home.piste("compare id=1")
    pipe.target.run(
        "DROP TABLE dbo.gone; ALTER TABLE dbo.u DROP w, ADD x int, ALTER n TYPE smallint; UPDATE dbo.u SET secret = 's'"
    )
    tables = compare(pipe, code=1)
    assert found(tables) == [("dbo.t", "different", "1", "secret")] and tables["dbo.gone"]["structure"] == [
        "the target lacks the table"
    ]
    assert tables["dbo.t"]["structure"] == [
        "column n is smallint in the target, and needs integer",
        "the target lacks column w integer",
        "the target has the extra column x",
    ]


@pytest.mark.slow
@on("postgres-snowflake")
def test_a_merge_view_is_compared_and_repaired(pipe):
    pipe.create("dbo.t", "id int PRIMARY KEY, v text")
    pipe.source.run("INSERT INTO dbo.t VALUES (1, 'a'), (2, 'b'), (3, 'c')")
    pipe.prepare(applymode="staging")
    pipe.sync()
    assert "no merge process" in compare(pipe, code=1)["dbo.t"]["not_judged"]
    m = Merging(pipe.home, pipe.target)
    m.set(delete_type="soft", show_soft_deletes=True)
    m.call("merge")
    pipe.source.run("DELETE FROM dbo.t WHERE id = 3")
    pipe.sync()
    pipe.target.run("UPDATE dbo.t_merge SET v = 'x' WHERE id = 1")
    assert found(compare(pipe, code=1)) == [("dbo.t", "different", "1", "v")]
    compare(pipe, "--repair")
    assert m.rows("t_view")[0] == (1, "a")


@pytest.mark.slow
@on("postgres-snowflake")
def test_a_key_that_the_target_holds_twice_is_repaired(simple):
    simple.target.run("INSERT INTO dbo.t VALUES (1, 'twin')")
    assert compare(simple, "--repair")["dbo.t"]["repaired"] == 1
    simple.assert_equal()


@pytest.mark.slow
@postgres
def test_changes_that_a_stopped_apply_lacks_are_no_difference_and_no_proof(simple):
    simple.source.run("UPDATE dbo.t SET v = 'b'")
    assert compare(simple, code=75)["dbo.t"]["behind"] == 1 and simple.target.rows("dbo.t") == [(1, "a")]
    simple.alter("apply", flushinterval=3600)
    simple.home.start("apply")
    wait_for(lambda: simple.home.status("apply")["pid"], "the apply")
    compare(simple)


@pytest.mark.slow
@every_database
def test_incremental_checks_only_what_has_changed(pipe):
    pipe.create("dbo.t", "id int PRIMARY KEY, n int")
    pipe.source.run(f"INSERT INTO dbo.t SELECT n, 0 FROM {pipe.source.numbers(50)}")
    pipe.prepare({"segmentbytes": 1024}, cleanuptrail=-1)
    pipe.sync()
    assert "earlier comparison" in pipe.home.piste("compare id=1 --incremental", code=78)
    compare(pipe)
    pipe.source.run("UPDATE dbo.t SET n = 1 WHERE id < 4; DELETE FROM dbo.t WHERE id = 4")
    pipe.sync()
    for sql in ("UPDATE dbo.t SET n = 9 WHERE id IN (3, 30)", "INSERT INTO dbo.t VALUES (4, 0)"):
        pipe.target.run(sql)
    tables = compare(pipe, "--incremental", code=1)
    assert (found(tables), tables["dbo.t"]["rows"]) == ([("dbo.t", "different", "3", "n"), ("dbo.t", "extra", "4")], 3)
    pipe.alter("apply", cleanuptrail=0)
    for _ in range(3):
        pipe.source.run("UPDATE dbo.t SET n = n + 1")
        pipe.sync()
    assert "cleanuptrail" in pipe.home.piste("compare id=1 --incremental", code=78)


@pytest.mark.slow
@postgres
def test_a_stopped_comparison_resumes_at_its_table(simple):
    simple.create("dbo.u", "id int PRIMARY KEY")
    simple.home.piste("reload process=capture id=1 table=dbo.u")
    simple.sync()
    simple.target.run("DELETE FROM dbo.t")
    (blocker := simple.target.another()).run("BEGIN; LOCK dbo.u")
    running = simple.home.spawn("compare", "piste", "compare", "id=1")
    running.wait_for_log("comparing dbo.u (2 of 2)")
    running.process.send_signal(signal.SIGINT)
    assert "--resume" in running.wait(75)
    blocker.run("COMMIT")
    assert (
        found(compare(simple, "--resume", code=1)) == [("dbo.t", "missing", "1")]
        and "comparing dbo.t" not in simple.home.last_stderr
    )


@postgres
def test_small_tables_are_compared_without_a_login_for_each(pipe):
    for number in range(6):
        pipe.create(f"dbo.t{number}", "id int PRIMARY KEY")
    pipe.prepare()
    pipe.sync()

    def logins():
        wait_for(lambda: pipe.target.value(OTHER_SESSIONS) == 0, "piste's sessions to end")
        return pipe.target.value("SELECT sessions FROM pg_stat_database WHERE datname = current_database()")

    before = logins()
    assert len(compare(pipe)) == 6
    assert logins() - before in range(2, 6)


@pytest.mark.parametrize("words", ["id=2", "id=1 table=dbo.none"])
@postgres
def test_nothing_to_compare_is_an_error(simple, words):
    assert "no " in simple.home.piste(f"compare {words}", code=78)


@pytest.mark.slow
@postgres
def test_a_repair_that_the_target_refuses_ends(simple):
    simple.alter("apply", ontableerror="log")
    simple.target.run("""DELETE FROM dbo.t;
        CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE undefined_column; END';
        CREATE TRIGGER fails BEFORE INSERT ON dbo.t FOR EACH ROW WHEN (new.id = 1) EXECUTE FUNCTION fail();
        ALTER TABLE dbo.t ENABLE ALWAYS TRIGGER fails""")
    _, apply = simple.start()
    comparison = simple.home.spawn("compare", "piste", "compare", "id=1", "--repair")
    apply.wait_for_log("dbo.t was not repaired")
    comparison.wait(1)
    simple.source.run("INSERT INTO dbo.t VALUES (2, 'b')")
    wait_for(lambda: simple.target.rows("dbo.t") == [(2, "b")], "the next row")


@pytest.mark.slow
@postgres
def test_a_repair_does_not_bring_back_a_keyless_row_that_was_deleted_since(pipe):
    pipe.create("dbo.t", "n int", keyless=True)
    pipe.source.run("INSERT INTO dbo.t VALUES (1), (2)")
    pipe.prepare()
    pipe.sync()
    pipe.target.run("DELETE FROM dbo.t")
    # The request that a comparison would leave now. The source then changes before the apply reads it.
    as_of = pipe.home.status("apply")["sequence"]
    repair = {"table": 1, "version": 1, "as_of": as_of, "write": [["1"], ["2"]], "delete": []}
    request = {"version": 1, "id": str(uuid.uuid4()), "made": {"secs_since_epoch": 1, "nanos_since_epoch": 0}}
    pipe.source.run("DELETE FROM dbo.t WHERE n = 1")
    pipe.sync()
    file = pipe.home.path(f"state/apply-1/requests/{request['id']}.json")
    file.write_text(json.dumps(request | {"action": {"repair": repair}}))
    pipe.sync()
    pipe.assert_equal()
