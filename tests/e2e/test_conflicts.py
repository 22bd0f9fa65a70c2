"""Conflicts, bad values and table errors under each policy, and moving an apply."""

import pytest

from harness.matrix import cases, every_target, on, postgres
from harness.system import wait_for

# What is done to the target, then to the source, and the target's rows if the change is skipped.
CONFLICTS = {
    "oninsertconflict": (
        "INSERT INTO dbo.t VALUES (2, 'theirs')",
        "INSERT INTO dbo.t VALUES (2, 'b')",
        [(1, "a"), (2, "theirs")],
    ),
    "onupdatemissing": ("DELETE FROM dbo.t", "UPDATE dbo.t SET v = 'b'", []),
    "ondeletemissing": ("DELETE FROM dbo.t", "DELETE FROM dbo.t", []),
}


def two_tables(pipe, target_columns, **apply):
    """dbo.t exists in the target with these columns; dbo.other is ordinary."""
    for table in ("dbo.t", "dbo.other"):
        pipe.create(table, "id int PRIMARY KEY, v varchar(9)")
    pipe.target.run(f"CREATE TABLE dbo.t ({target_columns})")
    pipe.prepare(**apply)
    pipe.sync()


@pytest.mark.slow
@every_target
def test_by_default_conflicts_converge_on_the_source_and_are_logged(pipe):
    pipe.create("dbo.t", "id int PRIMARY KEY, v int")
    pipe.source.run("INSERT INTO dbo.t SELECT n, 0 FROM generate_series(1, 40) n")
    pipe.prepare()
    pipe.sync()
    pipe.target.run("DELETE FROM dbo.t WHERE id IN (1, 2)")
    pipe.target.run("INSERT INTO dbo.t VALUES (41, -1)")
    pipe.source.run("DELETE FROM dbo.t WHERE id = 1; UPDATE dbo.t SET v = 1; INSERT INTO dbo.t VALUES (41, 1), (42, 1)")
    pipe.sync()
    pipe.assert_equal()
    assert pipe.exceptions("table_name", "row_key", "operation") == [
        ("dbo.t", "id=1", "DELETE"),
        ("dbo.t", "id=2", "UPDATE"),
        ("dbo.t", "id=41", "INSERT"),
    ]
    assert set(pipe.exceptions("position")) == {(pipe.home.dump("change")[-1]["position"],)}
    assert all(all(row) for row in pipe.exceptions("error", "error_time"))


@pytest.mark.slow
@postgres
@pytest.mark.parametrize(
    ("event", "policy"),
    [
        ("oninsertconflict", "ignore"),
        ("oninsertconflict", "stop"),
        ("onupdatemissing", "log"),
        ("onupdatemissing", "stop"),
        ("ondeletemissing", "ignore"),
        ("ondeletemissing", "suspend"),
    ],
)
def test_conflict_policies(simple, event, policy):
    theirs, ours, skipped = CONFLICTS[event]
    simple.alter("apply", **{event: policy})
    simple.target.run(theirs)
    simple.source.run(ours)
    simple.home.once("capture")
    simple.home.once("apply", code=0 if policy in ("ignore", "log") else 65)
    assert simple.target.rows("dbo.t") == skipped
    assert len(simple.exceptions()) == (policy in ("log", "suspend"))
    assert len(simple.home.status("apply")["suspended"]) == (policy == "suspend")


@pytest.mark.slow
@every_target
def test_a_duplicate_is_added_beside_the_row(pipe):
    two_tables(pipe, "id int, v varchar(20)", oninsertconflict="duplicate")
    pipe.target.run("INSERT INTO dbo.t VALUES (1, 'theirs')")
    pipe.source.run("INSERT INTO dbo.t VALUES (1, 'ours')")
    pipe.sync()
    assert pipe.target.rows("dbo.t") == [(1, "ours"), (1, "theirs")]


@pytest.mark.slow
@every_target
def test_a_suspended_table_loses_nothing_while_the_others_go_on(pipe):
    two_tables(pipe, "id int PRIMARY KEY, v varchar(3)")
    pipe.alter("capture", segmentbytes=1024)
    pipe.start()
    for id, value in enumerate(["ok", "too long", "ok", "ok"]):
        pipe.source.run(f"INSERT INTO dbo.t VALUES ({id}, '{value}'); INSERT INTO dbo.other VALUES ({id}, '{value}')")
        pipe.wait_until_equal("dbo.other")
    status = pipe.home.status("apply")
    assert not status["healthy"] and pipe.target.rows("dbo.t") == [(0, "ok")]
    assert "dbo.t, row id=1, column v" in status["suspended"][0]["reason"]
    assert "piste resume id=1 table=dbo.t" in pipe.home.piste("status")
    pipe.target.run(f"ALTER TABLE dbo.t ALTER COLUMN v {'' if pipe.target.kind == 'mssql' else 'TYPE'} varchar(9)")
    pipe.home.piste("resume id=1 table=dbo.t")
    pipe.source.run("UPDATE dbo.t SET v = 'later' WHERE id = 2")
    pipe.wait_until_equal()
    wait_for(lambda: pipe.home.status("apply")["healthy"], "a healthy apply")
    assert pipe.exceptions("operation") == [("SUSPEND",)]


@pytest.mark.slow
@postgres
def test_one_refused_row_among_100000_costs_tens_of_statements(pipe):
    two_tables(pipe, "id int PRIMARY KEY CHECK (id <> 77777), v varchar(9)", onbadvalue="log", debuglevel=14)
    pipe.source.run("INSERT INTO dbo.t SELECT n, 'v' FROM generate_series(1, 100000) n")
    assert pipe.sync().count("COPY") < 40
    assert (pipe.target.value("SELECT count(*) FROM dbo.t"), pipe.exceptions("row_key")) == (99999, [("id=77777",)])
    pipe.source.run("UPDATE dbo.t SET v = 'w' WHERE id < 100")
    assert pipe.sync().count("COPY") == 1


@pytest.mark.slow
@postgres
def test_a_refused_row_that_the_server_names_costs_two_failed_trials(pipe):
    two_tables(pipe, "v varchar(9) CHECK (v NOT LIKE 'no%'), id int PRIMARY KEY", onbadvalue="log", debuglevel=14)
    pipe.source.run(
        "INSERT INTO dbo.t SELECT n, CASE n % 50 WHEN 0 THEN 'no' ELSE 'v' END FROM generate_series(1, 500) n"
    )
    assert pipe.sync().count("ROLLBACK TO") in range(10, 21)
    pipe.source.run("UPDATE dbo.t SET v = CASE id % 50 WHEN 7 THEN 'no' ELSE 'w' END WHERE id % 50 <> 0")
    log = pipe.sync()
    assert log.count("ROLLBACK TO") in range(10, 21)
    # A failed trial leaves the work table there and empty.
    assert log.count("TRUNCATE") < 6
    # The server's list of this row's values seems to have the key of another.
    pipe.source.run("UPDATE dbo.t SET v = CASE id WHEN 9 THEN 'no, 3' ELSE 'x' END WHERE id < 20")
    pipe.sync()
    refused = [*range(50, 501, 50), *range(7, 501, 50), 9]
    assert sorted(pipe.exceptions("row_key")) == sorted((f"id={id}",) for id in refused)


@pytest.mark.slow
@cases("batchmode", ("postgres-postgres", 0), ("postgres-postgres", 1), ("postgres-mssql", 1))
def test_a_refused_update_of_a_row_that_its_batch_has_inserted_is_logged(pipe, batchmode):
    two_tables(pipe, "id int PRIMARY KEY, v varchar(9) CHECK (v <> 'no')", onbadvalue="log", batchmode=batchmode)
    pipe.source.run("""INSERT INTO dbo.t VALUES (1, 'a'), (2, 'a'), (3, 'a');
        UPDATE dbo.t SET v = CASE id WHEN 2 THEN 'no' ELSE 'b' END""")
    pipe.sync()
    assert pipe.target.rows("dbo.t") == [(1, "b"), (2, "a"), (3, "b")]
    assert pipe.exceptions("operation", "row_key") == [("UPDATE", "id=2")]


@pytest.mark.slow
@postgres
def test_a_refused_change_of_a_key_with_an_unchanged_large_value_is_logged(pipe):
    pipe.source.run("""CREATE TABLE dbo.t (id int PRIMARY KEY, n int, large text);
        ALTER TABLE dbo.t ALTER large SET STORAGE EXTERNAL; INSERT INTO dbo.t VALUES (0, 0, repeat('x', 9000))""")
    pipe.prepare(onbadvalue="log")
    pipe.sync()
    pipe.target.run("ALTER TABLE dbo.t ADD CHECK (n >= 0)")
    pipe.source.run("INSERT INTO dbo.t SELECT generate_series(1, 21); UPDATE dbo.t SET id = 100, n = -1 WHERE id = 0")
    pipe.sync()
    assert pipe.target.rows("dbo.t", "id") == [(id,) for id in range(1, 22)]
    assert pipe.exceptions("row_key") == [("id=100",)]


def capture_refused_update_in_later_part(pipe, policy):
    """A transaction above `maxtxbytes` inserts three rows at its start, and updates them at its end."""
    pipe.create("dbo.wide", "id int PRIMARY KEY, v varchar(1000)")
    columns = "id int PRIMARY KEY, v varchar(9) CHECK (v <> 'no')"
    two_tables(pipe, columns, onbadvalue=policy, maxtxbytes=65536, readbytes=65536)
    pipe.source.run("""INSERT INTO dbo.t VALUES (1, 'a'), (2, 'a'), (3, 'a');
        INSERT INTO dbo.wide SELECT n, repeat('x', 1000) FROM generate_series(1, 10000) n;
        UPDATE dbo.t SET v = CASE id WHEN 2 THEN 'no' ELSE 'b' END""")
    pipe.home.once("capture")


@pytest.mark.slow
@postgres
@pytest.mark.parametrize("policy", ["log", "suspend"])
def test_a_refused_update_of_a_row_from_an_earlier_part_of_its_transaction_is_named(pipe, policy):
    capture_refused_update_in_later_part(pipe, policy)
    assert "dbo.t, row id=2" in pipe.home.once("apply", code=0 if policy == "log" else 65)
    assert pipe.target.rows("dbo.t") == ([(1, "b"), (2, "a"), (3, "b")] if policy == "log" else [])
    assert pipe.target.value("SELECT count(*) FROM dbo.wide") == 10000


@pytest.mark.slow
@on("postgres-mssql")
def test_sql_server_gets_past_such_an_update_once_transactions_are_not_split(pipe):
    capture_refused_update_in_later_part(pipe, "log")
    assert "dbo.t is suspended" in pipe.home.once("apply", code=65)
    pipe.alter("apply", maxtxbytes=0)
    pipe.home.piste("resume id=1 table=dbo.t")
    assert "dbo.t, row id=2" in pipe.home.once("apply")
    assert pipe.target.rows("dbo.t") == [(1, "b"), (3, "b")]


@pytest.mark.slow
@postgres
def test_refusals_in_many_steps_start_their_batch_over_only_twice(pipe):
    two_tables(pipe, "id int PRIMARY KEY, v varchar(9) CHECK (v <> 'no')", onbadvalue="log", batchmode=1, debuglevel=14)
    values = {id: "no" if id % 5 == 0 else "b" for id in range(100)}
    change = "INSERT INTO dbo.t VALUES ({0}, 'a'); UPDATE dbo.t SET v = '{1}' WHERE id = {0}"
    pipe.source.run(";".join(change.format(*row) for row in values.items()))
    # The claim begins a transaction too, and so does each of the two searches.
    assert pipe.sync().count("BEGIN ISOLATION") < 10
    assert pipe.target.rows("dbo.t") == [(id, value.replace("no", "a")) for id, value in values.items()]
    assert sorted(pipe.exceptions("row_key")) == sorted((f"id={id}",) for id in range(0, 100, 5))


@pytest.mark.slow
@postgres
def test_a_reload_with_a_refused_row_names_the_way_out(pipe):
    two_tables(pipe, "id int PRIMARY KEY, v varchar(9) CHECK (v <> 'no')", onbadvalue="log")
    pipe.source.run("INSERT INTO dbo.t VALUES (1, 'a'), (2, 'no')")
    assert "once their cause is fixed, run piste reload" in pipe.sync()
    pipe.home.piste("reload process=capture id=1 table=dbo.t")
    pipe.home.once("capture")
    assert "fix the row at the source, and reload the table again" in pipe.home.once("apply", code=65)
    pipe.source.run("UPDATE dbo.t SET v = 'b' WHERE id = 2")
    pipe.home.piste("reload process=capture id=1 table=dbo.t")
    pipe.sync()
    pipe.assert_equal("dbo.t")


@cases(
    "policy",
    ("postgres-mssql", "log"),
    ("postgres-mssql", "suspend"),
    ("postgres-postgres", "ignore"),
    ("postgres-postgres", "log"),
    ("postgres-postgres", "stop"),
)
def test_rows_that_the_server_refuses(pipe, policy):
    two_tables(pipe, "id int PRIMARY KEY CHECK (id % 10 <> 7), v varchar(9)", onbadvalue=policy)
    pipe.source.run(
        "INSERT INTO dbo.t SELECT n, 'v' FROM generate_series(1, 20) n; INSERT INTO dbo.other VALUES (1, 'v')"
    )
    pipe.home.once("capture")
    skips = policy in ("ignore", "log")
    log = pipe.home.once("apply", code=0 if skips else 65)
    assert len(pipe.target.rows("dbo.t")) == 18 * skips
    assert len(pipe.target.rows("dbo.other")) == (policy != "stop")
    assert ("dbo.t, row id=7" in log) == (policy != "ignore")


@pytest.mark.slow
@cases("policy", ("postgres-snowflake", "suspend"), ("postgres-mssql", "log"), ("postgres-postgres", "stop"))
def test_a_table_that_is_gone_from_the_target(pipe, policy):
    two_tables(pipe, "id int, v varchar(9)", ontableerror=policy)
    pipe.target.run("DROP TABLE dbo.t")
    pipe.source.run("INSERT INTO dbo.t VALUES (1, 'v'); INSERT INTO dbo.other VALUES (1, 'v')")
    pipe.home.once("capture")
    pipe.home.once("apply", code={"log": 0, "suspend": 65, "stop": 78}[policy])
    assert len(pipe.target.rows("dbo.other")) == len(pipe.exceptions()) == (policy != "stop")
    pipe.home.piste("reload process=capture id=1 table=dbo.t")
    pipe.sync()
    pipe.assert_equal("dbo.t", "dbo.other")


@postgres
def test_a_table_error_skips_its_own_batch_and_not_the_next(pipe):
    # Each transaction is a batch, and the next one is read while it commits.
    two_tables(pipe, "id int PRIMARY KEY, v varchar(9)", ontableerror="log", readbytes=1, flushbytes=0)
    pipe.target.run("""CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE undefined_column; END';
        CREATE TRIGGER fails BEFORE INSERT ON dbo.t FOR EACH ROW WHEN (new.id = 1) EXECUTE FUNCTION fail();
        ALTER TABLE dbo.t ENABLE ALWAYS TRIGGER fails""")
    for id in (1, 2, 3):
        pipe.source.run(f"INSERT INTO dbo.t VALUES ({id}, 'v')")
    pipe.sync()
    assert pipe.target.rows("dbo.t", "id") == [(2,), (3,)]
    assert len(pipe.exceptions()) == 1


@pytest.mark.slow
@postgres
def test_a_lost_connection_retries_the_batch_in_bulk(simple):
    _, apply = simple.start()
    blocker = simple.target.another()
    blocker.run("BEGIN; LOCK dbo.t")
    simple.source.run("INSERT INTO dbo.t SELECT n, 'v' FROM generate_series(2, 101) n")
    waiting = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()"
    wait_for(lambda: simple.target.run(waiting), "the apply to wait")
    blocker.run("COMMIT")
    simple.wait_until_equal()
    assert "trying again" in apply.stop()
    assert simple.home.status("apply")["tables"]["dbo.t"] == {"bulk": 100, "row_by_row": 0, "fallbacks": {}}


@pytest.mark.slow
@on("mssql-postgres", "postgres-snowflake")
def test_reset_skips_a_transaction_and_goes_back_to_it(simple):
    simple.alter("apply", cleanuptrail=-1)
    for id in (2, 3):
        simple.source.run(f"INSERT INTO dbo.t VALUES ({id}, 'v')")
    simple.home.once("capture")
    position = simple.home.dump("change")[0]["position"]
    simple.home.piste(f"reset process=apply id=1 lsn={position} skip=1")
    simple.sync()
    assert simple.target.rows("dbo.t", "id") == [(1,), (3,)]
    simple.home.piste(f"reset process=apply id=1 lsn={position.lower()} skip=0")
    simple.sync()
    simple.assert_equal()
    beyond = "0x" + "F" * (len(position) - 2)
    assert "has not reached" in simple.home.piste(f"reset process=apply id=1 lsn={beyond}", code=78)


@pytest.mark.slow
@postgres
def test_a_reset_leaves_a_suspended_table_its_backlog(pipe):
    two_tables(pipe, "id int PRIMARY KEY, v varchar(3)")
    for values in ("1, 'too long'", "2, 'ok'"):
        pipe.source.run(f"INSERT INTO dbo.t VALUES ({values})")
    pipe.home.once("capture")
    pipe.home.once("apply", code=65)
    pipe.source.run("INSERT INTO dbo.other VALUES (1, 'skipped')")
    pipe.home.once("capture")
    pipe.home.piste(f"reset process=apply id=1 lsn={pipe.home.dump('change')[-1]['position']} skip=1")
    pipe.target.run("ALTER TABLE dbo.t ALTER v TYPE varchar(9)")
    pipe.home.piste("resume id=1 table=dbo.t")
    pipe.sync()
    pipe.assert_equal()
    assert pipe.target.rows("dbo.other") == []


@postgres
def test_a_reset_gets_a_suspended_table_past_the_transaction_that_it_names(pipe):
    two_tables(pipe, "id int PRIMARY KEY, v varchar(3)")
    for values in ("1, 'ok'", "2, 'too long'"):
        pipe.source.run(f"INSERT INTO dbo.t VALUES ({values})")
    pipe.home.once("capture")
    pipe.home.once("apply", code=65)
    pipe.home.piste(f"reset process=apply id=1 lsn={pipe.home.dump('change')[-1]['position']} skip=1")
    pipe.home.piste("resume id=1 table=dbo.t")
    pipe.sync()
    assert pipe.target.rows("dbo.t") == [(1, "ok")]


@pytest.mark.slow
@postgres
def test_a_reload_that_fails_is_never_skipped(pipe):
    two_tables(pipe, "id int PRIMARY KEY, v varchar(9)", ontableerror="log")
    pipe.target.run("ALTER TABLE dbo.t ALTER v TYPE int USING NULL")
    pipe.source.run("INSERT INTO dbo.t VALUES (1, 'a')")
    pipe.home.piste("reload process=capture id=1 table=dbo.t")
    pipe.home.once("capture")
    assert "dbo.t is suspended" in pipe.home.once("apply", code=65)
    pipe.target.run("ALTER TABLE dbo.t ALTER v TYPE varchar(9)")
    pipe.home.piste("resume id=1 table=dbo.t")
    pipe.sync()
    pipe.assert_equal()


REFUSE_DELETES = """CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE check_violation; END';
    CREATE TRIGGER refuses BEFORE DELETE ON dbo.t FOR EACH ROW EXECUTE FUNCTION refuse();
    ALTER TABLE dbo.t ENABLE ALWAYS TRIGGER refuses"""


@postgres
def test_a_refused_delete_of_a_filtered_table_follows_the_policy(simple):
    simple.alter("apply", 'filter=1,rule=(dbo.t;INSERT;"id = 9")')
    simple.target.run(REFUSE_DELETES)
    simple.source.run("DELETE FROM dbo.t")
    simple.home.once("capture")
    assert "dbo.t, row id=1" in simple.home.once("apply", code=65)
