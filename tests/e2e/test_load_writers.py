"""Loads that are written to PostgreSQL over several connections."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.matrix import postgres
from harness.system import wait_for

pytestmark = [pytest.mark.slow, postgres]

ROWS = 6000
DIGEST = "SELECT count(*), sum(hashtextextended(id || v, 0)) FROM dbo.t"
SESSIONS = "FROM pg_stat_activity WHERE datname = current_database() AND application_name LIKE 'piste\\_1\\_%'"
WAITING = f"{SESSIONS} AND query LIKE '%pg_blocking_pids%'"
# The first row waits in the server until the table `dbo.go` has a row.
HOLD_FIRST_ROW = """CREATE TABLE dbo.go ();
    CREATE FUNCTION dbo.wait_for_go() RETURNS bool LANGUAGE plpgsql AS $$ BEGIN
        WHILE NOT EXISTS (SELECT FROM dbo.go) LOOP PERFORM pg_sleep(0.02); END LOOP;
        RETURN true;
    END $$;
    ALTER TABLE dbo.t ADD CHECK (CASE id WHEN 1 THEN dbo.wait_for_go() ELSE true END)"""


def captured(pipe, key="", **apply):
    """48 MB wait in the trail. The target's table notes which session has written each row."""
    pipe.create("dbo.t", f"id int {key}, v text", keyless=not key)
    pipe.source.run(f"INSERT INTO dbo.t SELECT n, repeat(md5(n::text), 256) FROM generate_series(1, {ROWS}) n")
    pipe.target.run(f"CREATE TABLE dbo.t (id int {key}, v text, session int DEFAULT pg_backend_pid())")
    pipe.prepare(**{"loadwriters": 4} | apply)
    pipe.home.once("capture")


def start_with_later_batches_written(pipe, later=3):
    """Starts the apply, and returns once so many batches wait for the first."""
    pipe.target.run(HOLD_FIRST_ROW)
    apply = pipe.home.start("apply")
    waiting = f"SELECT count(*) {WAITING}"
    wait_for(lambda: pipe.target.value(waiting) == later, "the later batches to be written")
    return apply


def go_on(pipe):
    pipe.target.run("INSERT INTO dbo.go DEFAULT VALUES")


def wait_for_all_rows(pipe):
    wait_for(lambda: pipe.target.value("SELECT count(*) FROM dbo.t") >= ROWS, "the rows")
    assert pipe.target.run(DIGEST) == pipe.source.run(DIGEST)


def sessions_that_wrote(pipe):
    return pipe.target.value("SELECT count(DISTINCT session) FROM dbo.t")


@pytest.mark.short
def test_batches_are_written_side_by_side_and_commit_in_order(pipe):
    captured(pipe, "PRIMARY KEY", loadwriters=3)
    start_with_later_batches_written(pipe, later=2)
    assert pipe.target.value("SELECT count(*) FROM dbo.t") == 0
    go_on(pipe)
    wait_for_all_rows(pipe)
    assert sessions_that_wrote(pipe) == 3
    wait_for(lambda: pipe.target.value(f"SELECT count(*) {SESSIONS}") == 1, "the further connections to end")


def test_the_key_of_a_new_table_is_dropped_in_a_commit_without_rows(pipe):
    """Its lock would keep the other connections from writing beside the first."""
    pipe.create("dbo.t", "id int PRIMARY KEY, v text")
    pipe.source.run(f"INSERT INTO dbo.t SELECT n, repeat(md5(n::text), 256) FROM generate_series(1, {ROWS}) n")
    pipe.prepare(debuglevel=14)
    _, after_drop = pipe.sync().split('ALTER TABLE "dbo"."t" DROP CONSTRAINT')
    assert after_drop.index("; COMMIT") < after_drop.index("COPY")
    assert pipe.target.run(DIGEST) == pipe.source.run(DIGEST)


def test_loadwriters_1_uses_one_connection(pipe):
    captured(pipe, loadwriters=1)
    pipe.home.once("apply")
    assert pipe.target.run(DIGEST) == pipe.source.run(DIGEST)
    assert sessions_that_wrote(pipe) == 1


def test_a_table_whose_trigger_fires_gets_its_rows_in_order(pipe):
    captured(pipe)
    pipe.target.run("""CREATE TABLE dbo.seen (id int, number serial);
        CREATE FUNCTION dbo.note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO dbo.seen VALUES (NEW.id); RETURN NEW;
        END $$;
        CREATE TRIGGER note BEFORE INSERT ON dbo.t FOR EACH ROW EXECUTE FUNCTION dbo.note();
        ALTER TABLE dbo.t ENABLE ALWAYS TRIGGER note""")
    pipe.home.once("apply")
    assert pipe.target.value("SELECT count(*) FROM dbo.seen WHERE id = number") == ROWS
    assert sessions_that_wrote(pipe) == 1


def test_a_kill_doubles_no_row_of_the_batches_that_wait(pipe):
    captured(pipe)
    start_with_later_batches_written(pipe).kill()
    go_on(pipe)
    pipe.home.once("apply")
    assert pipe.target.run(DIGEST) == pipe.source.run(DIGEST)


@pytest.mark.parametrize("order", ["ASC", "DESC"], ids=["second", "last"])
def test_a_batch_that_loses_its_connection_is_written_again_with_those_after_it(pipe, order):
    captured(pipe)
    start_with_later_batches_written(pipe)
    waiting = f"SELECT pid {WAITING} ORDER BY xact_start {order} LIMIT 1"
    assert pipe.target.value(f"SELECT pg_terminate_backend(({waiting}), 10000)")
    go_on(pipe)
    wait_for_all_rows(pipe)


def assert_only_lacks(pipe, apply, refused):
    wait_for(lambda: pipe.target.value(f"SELECT count(*) FROM dbo.t WHERE id = {ROWS}"), "the last row")
    assert pipe.target.run(DIGEST) == pipe.source.run(f"{DIGEST} WHERE id <> {refused}")
    assert len(pipe.exceptions()) == 1
    assert "loads are written over one connection" in apply.log


def test_a_refused_row_rolls_the_later_batches_back(pipe):
    captured(pipe, onbadvalue="log")
    pipe.target.run("ALTER TABLE dbo.t ADD CHECK (id <> 2)")
    apply = start_with_later_batches_written(pipe)
    go_on(pipe)
    assert_only_lacks(pipe, apply, refused=2)


def test_a_row_that_is_refused_early_leaves_the_batch_before_it(pipe):
    captured(pipe, onbadvalue="log")
    refused = ROWS // 3
    pipe.target.run(f"""{HOLD_FIRST_ROW}; CREATE SEQUENCE dbo.refusals;
        ALTER TABLE dbo.t ADD CHECK (CASE id WHEN {refused} THEN nextval('dbo.refusals') < 0 ELSE true END)""")
    apply = pipe.home.start("apply")
    wait_for(lambda: pipe.target.value("SELECT is_called FROM dbo.refusals"), "the refusal")
    go_on(pipe)
    assert_only_lacks(pipe, apply, refused)


def test_a_value_that_two_batches_have_is_named_without_a_wait_for_locktimeout(pipe):
    captured(pipe, "PRIMARY KEY", locktimeout=600)
    pipe.target.run(f"CREATE UNIQUE INDEX ON dbo.t ((CASE id WHEN {ROWS // 3} THEN 2 ELSE id END))")
    apply = start_with_later_batches_written(pipe)
    go_on(pipe)
    apply.wait_for_log("is suspended")
    [(error,)] = pipe.exceptions("error")
    assert "duplicate key value" in error


def test_batches_that_wait_make_way_for_another_session(pipe):
    captured(pipe, locktimeout=600)
    start_with_later_batches_written(pipe)
    with contextlib.closing(pipe.target.another()) as session, ThreadPoolExecutor() as threads:
        index = threads.submit(session.run, "CREATE INDEX ON dbo.t (id)")
        wait_for(lambda: not pipe.target.run(f"SELECT 1 {WAITING}"), "the later batches to be rolled back")
        go_on(pipe)
        index.result()
    wait_for_all_rows(pipe)


def test_a_target_that_gives_no_further_connection_only_slows_the_load(pipe):
    captured(pipe)
    role = f"single_{pipe.target.parameters['dbname'].lower()}"
    pipe.target.run(f"""CREATE ROLE {role} LOGIN PASSWORD 'pw' CONNECTION LIMIT 1;
        GRANT ALL ON SCHEMA dbo, piste TO {role}; GRANT ALL ON ALL TABLES IN SCHEMA dbo, piste TO {role}""")
    pipe.alter("apply", user=role, password="pw")
    wait_for(lambda: not pipe.target.run(f"SELECT 1 FROM pg_stat_activity WHERE usename = '{role}'"), "no session")
    log = pipe.home.once("apply")
    assert log.count("loads are written without a further connection") == 1
    assert pipe.target.run(DIGEST) == pipe.source.run(DIGEST)
