"""What piste installs in a PostgreSQL source does the application no harm, and can be upgraded."""

import contextlib

import psycopg
import pytest

from harness.matrix import postgres
from harness.pipeline import Pipeline
from harness.postgres_cases import loaded, loads, other_table_replicates, publication, version, weak_login
from harness.system import ROOT, wait_for

pytestmark = postgres

FIRST_VERSION = (ROOT / "tests/fixtures/v1/postgres-source.sql").read_text()
TABLE = "CREATE TABLE dbo.t (id int PRIMARY KEY, v int); INSERT INTO dbo.t VALUES (1, 5)"
WHO = "RETURNS boolean LANGUAGE plpgsql AS 'BEGIN RAISE NOTICE ''run by %'', current_user; RETURN true; END'"


def partitioned(name, key="PRIMARY KEY"):
    parts = "".join(f"CREATE TABLE {name}{n} PARTITION OF {name} FOR VALUES IN ({n});" for n in (1, 2))
    return f"CREATE TABLE {name} (id int {key}, v int) PARTITION BY LIST (id); {parts}"


def notices(database):
    seen = []
    database.connection.add_notice_handler(lambda notice: seen.append(notice.message_primary))
    return seen


def events_written(source):
    return source.value("SELECT coalesce(pg_sequence_last_value(pg_get_serial_sequence('piste.events', 'id')), 0)")


@pytest.mark.short
def test_a_users_temporary_type_does_not_run_as_the_superuser(pipe):
    loaded(pipe, TABLE)
    login = weak_login(pipe)
    pipe.source.run(f"ALTER TABLE dbo.t OWNER TO {login['user']}")
    user = pipe.source.another(**login)
    seen = notices(user)
    user.run(f"CREATE FUNCTION pg_temp.who() {WHO}")
    for kind in ("text", "oid", "jsonb", "name", "int8", "regclass"):
        user.run(f"CREATE DOMAIN pg_temp.{kind} AS pg_catalog.{kind} CHECK (pg_temp.who())")
    user.run("DISCARD PLANS; CREATE TEMP TABLE x (a int); DROP TABLE x; ALTER TABLE dbo.t ADD c int; DROP TABLE dbo.t")
    assert seen == []


def test_a_role_that_prepared_first_keeps_no_hold_on_what_the_trigger_writes(pipe):
    login = weak_login(pipe, "REPLICATION")
    owner = Pipeline(pipe.home, pipe.source.another(**login), pipe.target)
    loaded(owner, TABLE)
    owner.source.run(f"""CREATE FUNCTION dbo.who() {WHO}; ALTER TABLE piste.events ADD CHECK (dbo.who());
        CREATE FUNCTION piste.record_failure(cause text) RETURNS void LANGUAGE sql AS ''""")
    pipe.home.piste("prepare database=source", **pipe.source.parameters)
    seen = notices(owner.source)
    owner.source.run("ALTER TABLE dbo.t ADD c int DEFAULT 7")
    assert seen == []
    for harm in (
        "DROP FUNCTION piste.record_failure",
        "DROP TABLE piste.events",
        "INSERT INTO piste.events VALUES (DEFAULT, '{}')",
    ):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            owner.source.run(harm)
    owner.sync()
    owner.assert_equal()
    assert loads(owner) == 0
    # It can still make a publication, and dump the database.
    owner.source.run(f"DROP PUBLICATION {publication(owner)}")
    pipe.home.piste("reload process=capture id=1 table=%.%")
    owner.sync()
    owner.source.run("ALTER TABLE dbo.t ADD d int; SELECT FROM piste.events, piste.masks, piste.trails")
    owner.sync()
    owner.assert_equal()
    assert loads(owner) == 2


@pytest.mark.parametrize("schema", ["dbo", "public"], ids=["replicated", "unreplicated"])
def test_the_trigger_locks_no_other_table(pipe, schema):
    loaded(pipe, partitioned(f"{schema}.p") + f"ALTER TABLE {schema}.p ADD g int GENERATED ALWAYS AS (v + 1) STORED")
    locked = f"""SELECT array_agg(DISTINCT relname) FROM pg_locks JOIN pg_class ON oid = relation
        WHERE pid = pg_backend_pid() AND relnamespace = '{schema}'::regnamespace AND relkind IN ('r', 'p')"""
    for statement, own in [
        (f"ALTER TABLE {schema}.p2 SET (fillfactor = 90)", ["p2"]),
        (f"CREATE TABLE {schema}.p3 PARTITION OF {schema}.p FOR VALUES IN (3)", ["p", "p3"]),
        (f"DROP TABLE {schema}.p3", ["p"]),
    ]:
        assert pipe.source.value(f"BEGIN; {statement}; {locked}") == own
        pipe.source.run("COMMIT")


def test_a_parallel_restore_of_partitions_is_complete(pipe, postgres_server, new_database, tmp_path):
    origin = new_database("postgres")
    parts = "".join(
        f"CREATE TABLE public.p{n} PARTITION OF public.p FOR VALUES WITH (MODULUS 12, REMAINDER {n});"
        for n in range(12)
    )
    origin.run(f"CREATE TABLE public.p (id int PRIMARY KEY) PARTITION BY HASH (id); {parts}")
    origin.run("INSERT INTO public.p SELECT generate_series(1, 60000); DROP SCHEMA dbo")
    loaded(pipe, "")
    postgres_server.client("pg_dump", "-Fc", "-f", tmp_path / "dump", origin.parameters["dbname"])
    earlier = len(postgres_server.log)
    postgres_server.client("pg_restore", "-j4", "-d", pipe.source.parameters["dbname"], tmp_path / "dump")
    assert pipe.source.value("SELECT count(*) FROM public.p") == 60000
    assert "deadlock" not in postgres_server.log[earlier:]


def test_nothing_is_recorded_of_temporary_and_unreplicated_objects(pipe):
    loaded(pipe, TABLE, ddlexclude="dbo.scratch%")
    before = events_written(pipe.source)
    pipe.source.run(partitioned("public.p"))
    for table in ("pg_temp.x", "public.x", "dbo.scratch_1"):
        pipe.source.run(f"CREATE TABLE {table} (id int PRIMARY KEY, v int); CREATE INDEX i ON {table} (v)")
        pipe.source.run(
            f"ALTER TABLE {table} ALTER v TYPE bigint; DROP INDEX {table.split('.')[0]}.i; DROP TABLE {table}"
        )
    pipe.source.run("DROP TABLE public.p1; CREATE TYPE dbo.e AS ENUM ('a'); ALTER TYPE dbo.e RENAME VALUE 'a' TO 'b'")
    assert events_written(pipe.source) == before
    pipe.source.run("CREATE TABLE dbo.new (id int PRIMARY KEY)")
    assert events_written(pipe.source) == before + 1


@pytest.mark.parametrize("installed", ["first", "current"])
def test_the_text_of_other_statements_reaches_no_trail(pipe, installed):
    loaded(pipe, TABLE)
    if installed == "first":
        pipe.home.piste("stop")
        pipe.source.run(f"DROP EVENT TRIGGER piste_create; {FIRST_VERSION}")
    pipe.source.run(
        "SELECT pg_create_logical_replication_slot('peek_' || oid, 'pgoutput', true) FROM pg_database WHERE datname = current_database()"
    )
    pipe.source.run("SELECT 'hush-1'; ALTER TABLE dbo.t ADD c int")
    pipe.source.run("ALTER TABLE dbo.t ADD d int; SELECT 'hush-2'")
    pipe.source.run("DO $$BEGIN PERFORM 'hush-3'; ALTER TABLE dbo.t ADD e int; END$$")
    pipe.source.run("ALTER TABLE dbo.t ADD shown int;")
    logged = pipe.source.value(f"""SELECT string_agg(encode(data, 'escape'), '') FROM pg_replication_slots,
        pg_logical_slot_peek_binary_changes(slot_name, NULL, NULL, 'proto_version', '1', 'publication_names', '{publication(pipe)}')
        WHERE active_pid = pg_backend_pid()""")
    assert ("hush" in logged) == (installed == "first")
    pipe.sync()
    pipe.assert_equal()
    trail = pipe.home.piste("trail dump")
    assert "hush" not in trail and "ADD shown int" in trail


@pytest.mark.slow
@pytest.mark.short
@pytest.mark.parametrize("by", ["prepare", "script"])
def test_the_first_version_is_reported_and_upgraded_under_a_running_capture(pipe, postgres_server, by):
    home, source = pipe.home, pipe.source
    source.run(f"{FIRST_VERSION} {TABLE}; CREATE TABLE dbo.other (id int PRIMARY KEY)")
    home.piste("prepare database=target", **pipe.target.parameters)
    home.piste(
        "prepare process=capture id=1 name=test dmlinclude=dbo.% ddlinclude=dbo.% loadinclude=dbo.%",
        **source.parameters,
    )
    home.piste("prepare process=apply id=1 capturename=test", **pipe.target.parameters)
    pipe.start()
    source.run("ALTER TABLE dbo.t ADD a int DEFAULT 1")
    pipe.wait_until_equal()
    assert "old version" in home.piste("validate") and "old version" in home.piste("status --check")
    if by == "prepare":
        assert "upgraded" in home.piste("prepare database=source", **source.parameters)
    else:
        postgres_server.psql(
            source.parameters["dbname"], home.piste("prepare database=source script=1", **source.parameters)
        )
    source.run("ALTER TABLE dbo.t ADD b int DEFAULT 2")
    pipe.wait_until_equal()
    wait_for(lambda: "old version" not in home.piste("status"), "the notice to go")
    assert "Warning" not in home.piste("validate")
    assert home.json("prepare database=source", **source.parameters)["actions"] == []
    home.piste("compare id=1")
    assert loads(pipe) == 0


def test_a_later_version_is_refused_and_left_alone(pipe):
    loaded(pipe, TABLE)
    pipe.source.run("COMMENT ON EVENT TRIGGER piste_ddl IS 'piste, version 99'")
    assert "upgrade piste" in pipe.home.piste("prepare database=source", code=78, **pipe.source.parameters)
    assert "upgrade piste" in pipe.home.once("capture", code=78)


@pytest.mark.parametrize(
    ("table", "harm"),
    [
        (TABLE, "ALTER TABLE dbo.t REPLICA IDENTITY NOTHING"),
        (TABLE, "ALTER TABLE dbo.t DROP id"),
        ("CREATE DOMAIN dbo.d AS int; CREATE TABLE dbo.t (id dbo.d PRIMARY KEY, v int)", "DROP DOMAIN dbo.d CASCADE"),
        (partitioned("dbo.t"), "ALTER TABLE dbo.t1 REPLICA IDENTITY NOTHING"),
        *(
            (f"{TABLE}; CREATE UNIQUE INDEX i ON dbo.t (id); ALTER TABLE dbo.t REPLICA IDENTITY USING INDEX i", drop)
            for drop in ("DROP INDEX dbo.i", "DROP INDEX CONCURRENTLY dbo.i", "DO $$BEGIN DROP INDEX dbo.i; END$$")
        ),
    ],
    ids=["nothing", "column", "cascade", "partition", "index", "concurrently", "block"],
)
def test_a_table_that_loses_its_identity_stays_writable_with_no_capture_running(pipe, table, harm):
    loaded(pipe, table)
    pipe.source.run(harm)
    pipe.source.run("UPDATE dbo.t SET v = 6; DELETE FROM dbo.t")
    assert "replica identity" in pipe.home.once("capture", code=78)


@pytest.mark.short
def test_generated_columns_in_a_full_identity_make_no_write_fail(pipe):
    twice = "GENERATED ALWAYS AS (v * 2)"
    loaded(
        pipe,
        f"CREATE TABLE dbo.t (v int, g int {twice} STORED); ALTER TABLE dbo.t REPLICA IDENTITY FULL; INSERT INTO dbo.t VALUES (1)",
    )
    pipe.source.run(f"UPDATE dbo.t SET v = 3; ALTER TABLE dbo.t ADD h int {twice} STORED; UPDATE dbo.t SET v = 4")
    pipe.sync()
    assert pipe.target.run("SELECT * FROM dbo.t") == [(4, 8, 8)]
    if version(pipe) >= 18:
        pipe.source.run(f"ALTER TABLE dbo.t ADD w int {twice} VIRTUAL; UPDATE dbo.t SET v = 5")
        assert "virtual generated column w" in pipe.home.once("capture", code=78)
        pipe.source.run("UPDATE dbo.t SET v = 6")


@pytest.mark.slow
def test_without_the_trigger_a_running_capture_unpublishes_a_table_that_refuses_writes(pipe):
    owner = Pipeline(pipe.home, pipe.source.another(**weak_login(pipe, "REPLICATION")), pipe.target)
    loaded(owner, TABLE)
    assert "event trigger in the source is missing" in pipe.home.piste("validate")
    owner.start()
    assert "event trigger in the source is missing" in pipe.home.piste("status --check")
    owner.source.run("ALTER TABLE dbo.t DROP CONSTRAINT t_pkey")

    def updates():
        with contextlib.suppress(psycopg.errors.ObjectNotInPrerequisiteState):
            return owner.source.run("UPDATE dbo.t SET v = 6 RETURNING v")

    wait_for(updates, "an UPDATE to succeed")
    other_table_replicates(owner)
    owner.source.run("ALTER TABLE dbo.t ADD PRIMARY KEY (id)")
    owner.wait_until_equal()


def test_a_new_partition_of_a_keyless_table_replicates_at_once(pipe):
    full = "".join(f"ALTER TABLE dbo.t{n} REPLICA IDENTITY FULL;" for n in (1, 2))
    loaded(pipe, partitioned("dbo.t", key="") + full)
    pipe.source.run("CREATE TABLE dbo.t3 PARTITION OF dbo.t FOR VALUES IN (3); INSERT INTO dbo.t VALUES (3, 1), (3, 2)")
    pipe.source.run("UPDATE dbo.t SET v = 5 WHERE v = 1")
    pipe.sync()
    pipe.assert_equal()
    assert loads(pipe) == 0


def test_a_trigger_that_fails_lets_the_statement_pass_and_costs_a_reload(pipe):
    loaded(pipe, f"{TABLE}; ALTER TABLE dbo.t ADD c int DEFAULT 1")
    seen = notices(pipe.source)
    pipe.source.run("ALTER TABLE piste.events ADD CONSTRAINT broken CHECK (false)")
    pipe.source.run("ALTER TABLE dbo.t ALTER c TYPE int USING c + 1")
    assert any("could not record" in notice for notice in seen)
    pipe.sync()
    pipe.assert_equal()


def test_serializable_migrations_of_different_tables_both_commit(pipe):
    loaded(pipe, TABLE)
    with contextlib.closing(pipe.source.another()) as one, contextlib.closing(pipe.source.another()) as other:
        sessions = {"dbo.t": one, "dbo.other": other}
        for statement in ("BEGIN ISOLATION LEVEL SERIALIZABLE", "ALTER TABLE {} ADD a int", "ALTER TABLE {} ADD b int"):
            for table, session in sessions.items():
                session.run(statement.format(table))
        for session in sessions.values():
            session.run("COMMIT")
    pipe.sync()
    assert loads(pipe) == 0 and list(pipe.target.columns("dbo.other")) == ["id", "a", "b"]
