"""What DDL did to a PostgreSQL table is read from the catalogue, with the event trigger or without."""

import pytest

from harness.matrix import on, postgres
from harness.pipeline import Pipeline
from harness.postgres_cases import loaded, loads, version, weak_login

TABLE = "CREATE TABLE dbo.t (id int PRIMARY KEY, v int); INSERT INTO dbo.t VALUES (1, 5)"
PARTITIONED = """CREATE TABLE dbo.t (id int PRIMARY KEY, v int NOT NULL) PARTITION BY RANGE (id);
    CREATE TABLE dbo.low PARTITION OF dbo.t FOR VALUES FROM (0) TO (10);
    CREATE TABLE dbo.high PARTITION OF dbo.t FOR VALUES FROM (10) TO (20); INSERT INTO dbo.t VALUES (1, 1), (11, 2)"""
FULL = "; ALTER TABLE dbo.{} REPLICA IDENTITY FULL"
MOOD = "CREATE TYPE dbo.mood AS ENUM ('sad', 'ok')"
RENAME = "ALTER TYPE dbo.mood RENAME VALUE 'sad' TO 'blue'"


def column(types, kind, value):
    return f"{types}; CREATE TABLE dbo.t (id int PRIMARY KEY, v {kind}); INSERT INTO dbo.t VALUES (1, '{value}')"


# Each changes values, and writes no row to the log.
UNLOGGED_CHANGES = {
    "wider": (TABLE, "ALTER TABLE dbo.t ALTER v TYPE bigint USING v * 100"),
    "same type": (TABLE, "ALTER TABLE dbo.t ALTER v TYPE int USING v + 1"),
    "partitioned": (PARTITIONED, "ALTER TABLE dbo.t ALTER v TYPE int USING v + 1"),
    "detached": (
        PARTITIONED,
        "ALTER TABLE dbo.t DETACH PARTITION dbo.low; UPDATE dbo.low SET v = 9; ALTER TABLE dbo.t ATTACH PARTITION dbo.low FOR VALUES FROM (0) TO (10)",
    ),
    "partition dropped": (PARTITIONED, "DROP TABLE dbo.low"),
    "enum": (column(MOOD, "dbo.mood", "sad"), RENAME),
    "domain": (column(f"{MOOD}; CREATE DOMAIN dbo.d AS dbo.mood", "dbo.d", "sad"), RENAME),
    "nested": (
        column(
            f"{MOOD}; CREATE TYPE dbo.span AS RANGE (subtype = dbo.mood); CREATE TYPE dbo.pair AS (s dbo.span[])",
            "dbo.pair",
            '("{""[sad,ok]""}")',
        ),
        RENAME,
    ),
    "field": (
        column("CREATE TYPE dbo.pair AS (a int, b int)", "dbo.pair[]", '{"(1,2)"}'),
        "ALTER TYPE dbo.pair DROP ATTRIBUTE a",
    ),
    "row type": (
        column("CREATE TABLE public.shape (a int)", "public.shape", "(1)"),
        "ALTER TABLE public.shape ADD b int",
    ),
}
# A change of a table, of its partitions and of a type.
ONE_OF_EACH_KIND = ["same type", "detached", "enum"]


def assert_same_text(pipe):
    rows = "SELECT id, v::text FROM dbo.t ORDER BY id"
    assert pipe.target.run(rows) == pipe.source.run(rows)


@postgres
@pytest.mark.parametrize(
    ("trigger", "case"),
    [
        *(("on", case) for case in UNLOGGED_CHANGES),
        *(("missing", case) for case in ONE_OF_EACH_KIND),
        *(
            pytest.param("missing", case, marks=pytest.mark.slow)
            for case in UNLOGGED_CHANGES
            if case not in ONE_OF_EACH_KIND
        ),
    ],
)
def test_a_change_of_values_inside_a_procedure_reloads_its_table(pipe, case, trigger):
    table, change = UNLOGGED_CHANGES[case]
    if trigger == "missing":
        login = weak_login(pipe, "REPLICATION")
        pipe.source.run(f"GRANT ALL ON SCHEMA public TO {login['user']}")
        pipe = Pipeline(pipe.home, pipe.source.another(**login), pipe.target)
    loaded(pipe, f"{table}; CREATE PROCEDURE dbo.migrate() LANGUAGE plpgsql AS $$BEGIN {change}; END$$")
    pipe.source.run("CALL dbo.migrate()")
    assert "ERROR" not in pipe.sync()
    assert_same_text(pipe)
    assert loads(pipe) == 1
    if trigger == "on":
        # The event has stopped the table at its place in the stream, and no survey had to.
        assert any(table["notes"].get("pause") for record in pipe.home.dump("tables") for table in record["defined"])


@postgres
@pytest.mark.short
@pytest.mark.parametrize("then", ["SELECT", "ALTER TABLE dbo.t ADD c int"], ids=["no event", "a later event"])
def test_a_rewrite_while_the_trigger_was_off_is_noticed(pipe, then):
    loaded(pipe, f"{TABLE}; ALTER TABLE dbo.t ADD w int DEFAULT 1")
    triggers = [name for (name,) in pipe.source.run("SELECT evtname FROM pg_event_trigger")]
    off, back = (
        "".join(f"ALTER EVENT TRIGGER {name} {state};" for name in triggers) for state in ("DISABLE", "ENABLE ALWAYS")
    )
    switches = [(off, back, "w")] + [("SET event_triggers = off;", "RESET event_triggers;", "v")] * (
        version(pipe) >= 17
    )
    for off, back, name in switches:
        pipe.source.run(f"{off} ALTER TABLE dbo.t ALTER {name} TYPE int USING {name} + 1; {back}")
        pipe.source.run(f"ALTER TABLE dbo.other SET (fillfactor = 90); {then.replace(' c ', f' c_{name} ')}")
        pipe.sync()
        pipe.assert_equal()
    assert loads(pipe) == len(switches)


@pytest.mark.slow
@postgres
def test_what_changes_no_value_costs_no_reload(pipe):
    loaded(pipe, column(MOOD, "dbo.mood", "sad") + "; ALTER TABLE dbo.t ADD s varchar(5), ADD w int DEFAULT 1")
    for statement in [
        "ALTER TYPE dbo.mood ADD VALUE 'glad'",
        "VACUUM FULL dbo.t",
        "ALTER TABLE dbo.t ALTER s TYPE varchar(9) /* USING, RENAME VALUE */",
        "TRUNCATE dbo.t; INSERT INTO dbo.t VALUES (2, 'glad')",
        "ALTER TABLE dbo.t ALTER w SET STATISTICS 10, ALTER w SET DEFAULT 2",
        "TRUNCATE dbo.t; GRANT SELECT (w) ON dbo.t TO pg_monitor",
        "INSERT INTO dbo.t VALUES (3, 'ok'); CLUSTER dbo.t USING t_pkey",
    ]:
        pipe.source.run(statement)
        pipe.sync()
    pipe.assert_equal()
    assert loads(pipe) == 0


@postgres
def test_a_column_added_to_a_partitioned_table_gets_its_first_default(pipe):
    loaded(pipe, PARTITIONED)
    pipe.source.run("ALTER TABLE dbo.t ADD c int DEFAULT 5, ALTER c SET DEFAULT NULL")
    pipe.source.run("ALTER TABLE dbo.t ADD b box DEFAULT '(1,1),(0,0)', ADD a text[] DEFAULT '{\"x,y\",NULL}'")
    pipe.sync()
    rows = "SELECT t::text FROM dbo.t t ORDER BY id"
    assert pipe.target.run(rows) == pipe.source.run(rows)
    assert loads(pipe) == 0


@postgres
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_partition_with_an_identity_of_its_own_is_refused(pipe, when):
    own = "CREATE UNIQUE INDEX i ON dbo.low (v); ALTER TABLE dbo.low REPLICA IDENTITY USING INDEX i"
    if when == "before":
        pipe.source.run(f"{PARTITIONED}; {own}")
        pipe.prepare()
    else:
        loaded(pipe, PARTITIONED).source.run(own)
    pipe.source.run("UPDATE dbo.t SET id = 3 WHERE id = 1")
    remedy = "ALTER TABLE dbo.low REPLICA IDENTITY FULL;"
    assert remedy in pipe.home.once("capture", code=78)
    pipe.source.run(remedy)
    pipe.sync()
    pipe.source.run("UPDATE dbo.t SET id = 4 WHERE id = 3")
    pipe.sync()
    pipe.assert_equal()


@postgres
@pytest.mark.parametrize(
    "move",
    [
        "CREATE TABLE public.parent (id int NOT NULL, v int) PARTITION BY LIST (id); ALTER TABLE public.parent ATTACH PARTITION dbo.t DEFAULT",
        "CREATE EXTENSION citext; ALTER EXTENSION citext ADD TABLE dbo.t",
    ],
    ids=["partition", "extension"],
)
def test_a_table_that_joins_something_unreplicated_goes_on(pipe, move):
    loaded(pipe, TABLE)
    for change in (move, "INSERT INTO dbo.t VALUES (2, 0)"):
        pipe.source.run(change)
        pipe.sync()
    assert pipe.target.rows("dbo.t") == [(1, 5), (2, 0)]


@postgres
def test_a_table_that_becomes_a_partition_of_a_replicated_one_is_part_of_that(pipe):
    loaded(
        pipe,
        f"{PARTITIONED}; CREATE TABLE dbo.new (id int PRIMARY KEY, v int NOT NULL); INSERT INTO dbo.new VALUES (21, 0)",
    )
    for change in ("ALTER TABLE dbo.t ATTACH PARTITION dbo.new DEFAULT", "INSERT INTO dbo.t VALUES (22, 0)"):
        pipe.source.run(change)
        pipe.sync()
    pipe.assert_equal()
    assert pipe.target.tables() == ["dbo.other", "dbo.t"]


GENERATED = "CREATE TABLE dbo.t (id int PRIMARY KEY, twice int GENERATED ALWAYS AS (v * 2) STORED, v int); INSERT INTO dbo.t (id, v) VALUES (1, 5)"


@pytest.mark.slow
@postgres
@pytest.mark.short
def test_a_copy_computes_generated_columns_through_their_changes(pipe):
    loaded(pipe, GENERATED)
    shape = """SELECT attname, pg_get_expr(adbin, adrelid) FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
        WHERE attrelid = 'dbo.t'::regclass AND attnum > 0 AND NOT attisdropped ORDER BY 1"""
    assert pipe.target.run("SELECT * FROM dbo.t") == [(1, 10, 5)]
    for change in [
        "ALTER TABLE dbo.t RENAME v TO w",
        "ALTER TABLE dbo.t ADD more text GENERATED ALWAYS AS (w::text || '!') STORED",
        "ALTER TABLE dbo.t RENAME more TO shout",
        *["ALTER TABLE dbo.t ALTER twice SET EXPRESSION AS (w * 3)"] * (version(pipe) >= 17),
        "ALTER TABLE dbo.t ALTER twice DROP EXPRESSION",
        "ALTER TABLE dbo.t DROP shout, ALTER w TYPE bigint",
    ]:
        pipe.source.run(f"{change}; UPDATE dbo.t SET w = w + 1")
        pipe.sync()
        assert pipe.target.run(shape) == pipe.source.run(shape), change
        rows = "SELECT to_jsonb(t) FROM dbo.t t"
        assert pipe.target.run(rows) == pipe.source.run(rows), change
    pipe.home.piste("compare id=1")


@postgres
def test_a_column_that_the_copy_cannot_compute_is_copied_where_the_log_has_it(pipe):
    function = "CREATE FUNCTION dbo.f(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT $1 + 1'"
    pipe.source.run(f"{function}; {GENERATED}; ALTER TABLE dbo.t ADD next int GENERATED ALWAYS AS (dbo.f(v)) STORED")
    pipe.prepare()
    assert "column next cannot be computed here" in pipe.sync()
    pipe.source.run("UPDATE dbo.t SET v = 6")
    pipe.sync()
    assert pipe.target.run("SELECT * FROM dbo.t") == [(1, 12, 6, 7) if version(pipe) >= 18 else (1, 12, 6)]


@postgres
def test_a_generated_column_does_not_show_what_a_rule_hides(pipe):
    pipe.source.run(GENERATED)
    pipe.prepare(ddlprocessing="map", map="1,rule=(dbo.t.v:NULL)")
    pipe.sync()
    assert pipe.target.run("SELECT * FROM dbo.t") == [(1, 10) if version(pipe) >= 18 else (1,)]


@on("postgres-snowflake", "postgres-mssql")
def test_stored_generated_columns_reach_other_databases_from_18_on(pipe):
    loaded(pipe, GENERATED)
    pipe.source.run("INSERT INTO dbo.t (id, v) VALUES (2, 6)")
    pipe.sync()
    assert pipe.target.rows("dbo.t") == ([(1, 10, 5), (2, 12, 6)] if version(pipe) >= 18 else [(1, 5), (2, 6)])


@postgres
def test_a_column_is_not_computed_from_a_substitute_type(pipe):
    loaded(
        pipe,
        """CREATE TYPE dbo.size AS ENUM ('small', 'large');
        CREATE TABLE dbo.t (id int PRIMARY KEY, a dbo.size, b dbo.size, less bool GENERATED ALWAYS AS (a < b) STORED);
        INSERT INTO dbo.t VALUES (1, 'small', 'large')""",
    )
    copied = (True,) if version(pipe) >= 18 else ()
    assert pipe.target.run("SELECT * FROM dbo.t") == [(1, "small", "large", *copied)]


@postgres
@pytest.mark.parametrize("default", ["timestamptz DEFAULT now()", "text DEFAULT current_database()"])
def test_a_replayed_default_gives_old_rows_the_values_of_the_source(pipe, default):
    loaded(pipe, TABLE, {"ddlprocessing": "native"})
    pipe.source.run(f"ALTER TABLE dbo.t ADD added {default}")
    assert "replayed the user's statement" in pipe.sync()
    pipe.assert_equal()


@postgres
@pytest.mark.parametrize("trigger", ["ENABLE ALWAYS", "DISABLE"])
def test_a_table_that_is_swapped_in_from_another_schema_replaces_the_rows(pipe, trigger):
    loaded(pipe, f"{TABLE}; CREATE SCHEMA archive; CREATE SCHEMA next; {TABLE.replace('dbo', 'next')}, (2, 6)")
    pipe.source.run(f"ALTER EVENT TRIGGER piste_ddl {trigger}")
    pipe.sync()
    pipe.source.run("ALTER TABLE dbo.t SET SCHEMA archive; ALTER TABLE next.t SET SCHEMA dbo")
    pipe.sync()
    pipe.source.run("INSERT INTO dbo.t VALUES (3, 7); INSERT INTO archive.t VALUES (4, 8)")
    pipe.sync()
    pipe.assert_equal()
    assert pipe.target.tables() == ["dbo.other", "dbo.t"]


@postgres
def test_a_foreign_partition_is_named_as_the_cause(pipe):
    loaded(pipe, PARTITIONED.replace(" PRIMARY KEY", "") + "".join(FULL.format(name) for name in ("low", "high")))
    pipe.source.run("""CREATE FOREIGN DATA WRAPPER nothing; CREATE SERVER nowhere FOREIGN DATA WRAPPER nothing;
        CREATE FOREIGN TABLE dbo.far PARTITION OF dbo.t FOR VALUES FROM (20) TO (30) SERVER nowhere""")
    log = pipe.home.once("capture", code=78)
    assert "the foreign table dbo.far" in log and "SET LOGGED" not in log and "autoreloadrows" not in log
    pipe.source.run("ALTER TABLE dbo.t DETACH PARTITION dbo.far; INSERT INTO dbo.t VALUES (2, 2)")
    pipe.sync()
    pipe.assert_equal()
