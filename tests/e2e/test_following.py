"""Valid DDL that a target has to follow, and tables that are not piste's to touch."""

import pytest

from harness.matrix import cases, on, postgres
from harness.merging import Merging
from harness.postgres_cases import loaded

KEYED = "CREATE TABLE dbo.t (id int PRIMARY KEY, v int); INSERT INTO dbo.t VALUES (1, 10), (2, 20)"


@postgres
def test_new_enum_labels_are_added_at_their_place(pipe):
    schema = """CREATE TYPE dbo.mood AS ENUM ('sad', 'happy'); CREATE DOMAIN dbo.feeling AS dbo.mood;
        CREATE TABLE dbo.t (id int PRIMARY KEY, v dbo.feeling[])"""
    pipe.target.run(schema)
    loaded(pipe, schema)
    pipe.source.run("ALTER TYPE dbo.mood ADD VALUE 'it''s ok' BEFORE 'happy'")
    pipe.source.run("""INSERT INTO dbo.t VALUES (1, '{"it''s ok"}')""")
    pipe.sync()
    pipe.source.run("ALTER TYPE dbo.mood RENAME VALUE 'it''s ok' TO 'fine'")
    pipe.sync()
    pipe.assert_equal()
    assert pipe.target.value("SELECT enum_range(NULL::dbo.mood)::text") == """{sad,"it's ok",fine,happy}"""


@postgres
@pytest.mark.parametrize(
    "statement",
    [
        "CREATE TABLE dbo.t2 PARTITION OF dbo.t FOR VALUES FROM (10) TO (20)",
        "CREATE TABLE public.t2 (LIKE dbo.t); ALTER TABLE dbo.t ATTACH PARTITION public.t2 FOR VALUES FROM (10) TO (20)",
        """CREATE TABLE dbo.t2 PARTITION OF dbo.t FOR VALUES FROM (10) TO (20) PARTITION BY HASH (id);
           CREATE TABLE dbo.t3 PARTITION OF dbo.t2 FOR VALUES WITH (MODULUS 1, REMAINDER 0)""",
    ],
    ids=["created", "attached", "nested"],
)
def test_new_partitions_are_added(pipe, statement):
    schema = """CREATE TABLE dbo.t (id int PRIMARY KEY) PARTITION BY RANGE (id);
        CREATE TABLE dbo.t1 PARTITION OF dbo.t FOR VALUES FROM (0) TO (10)"""
    pipe.target.run(schema)
    loaded(pipe, schema)
    pipe.source.run(f"{statement}; INSERT INTO dbo.t VALUES (1), (11)")
    pipe.sync()
    where = "SELECT id, tableoid::regclass::text FROM dbo.t ORDER BY 1"
    assert pipe.target.run(where) == pipe.source.run(where)


@pytest.mark.slow
@postgres
def test_a_parent_never_reaches_its_children(pipe):
    schema = (
        "CREATE TABLE dbo.t (id int PRIMARY KEY, v int); CREATE TABLE dbo.child (PRIMARY KEY (id)) INHERITS (dbo.t)"
    )
    pipe.target.run(schema)
    loaded(
        pipe, f"{schema}; INSERT INTO dbo.t VALUES (1, 1), (2, 2); INSERT INTO dbo.child VALUES (1, 7), (2, 8), (3, 9)"
    )
    everything = "SELECT tableoid::regclass::text, * FROM dbo.t ORDER BY 1, 2"
    for statement in (
        "UPDATE ONLY dbo.t SET v = 0; DELETE FROM ONLY dbo.t WHERE id = 2; INSERT INTO dbo.t VALUES (3, 3)",
        "ALTER TABLE dbo.t ADD w int DEFAULT 5",
        "ALTER TABLE dbo.t RENAME w TO x",
        "ALTER TABLE dbo.t ALTER v TYPE bigint",
        "ALTER TABLE dbo.t DROP x",
        "TRUNCATE ONLY dbo.t",
    ):
        pipe.source.run(statement)
        pipe.sync()
        assert pipe.target.run(everything) == pipe.source.run(everything), statement
    pipe.home.piste("reload process=capture id=1 table=dbo.t")
    pipe.sync()
    pipe.source.run("ALTER TABLE ONLY dbo.t DROP v")
    pipe.sync()
    pipe.assert_equal("dbo.child")
    pipe.home.piste("compare id=1")


@postgres
@pytest.mark.parametrize(
    ("before", "statement"),
    [
        (
            "CREATE TABLE dbo.t (id serial PRIMARY KEY); INSERT INTO dbo.t DEFAULT VALUES",
            "ALTER TABLE dbo.t ALTER id DROP DEFAULT, ALTER id TYPE uuid USING md5(id::text)::uuid",
        ),
        (KEYED, "ALTER TABLE dbo.t ADD c box DEFAULT '(1,1),(0,0)'"),
        (
            "CREATE TABLE dbo.t (id int PRIMARY KEY, n smallint NOT NULL); CREATE SEQUENCE dbo.s START 100000 OWNED BY dbo.t.n",
            "INSERT INTO dbo.t VALUES (1, 1)",
        ),
        (
            f"CREATE TABLE dbo.t (id int PRIMARY KEY, {', '.join(f'c{n} bool' for n in range(1599))})",
            "INSERT INTO dbo.t SELECT generate_series(1, 20); UPDATE dbo.t SET c0 = true",
        ),
    ],
    ids=["serial to uuid", "box default", "sequence out of range", "1600 columns"],
)
def test_valid_ddl_goes_through(pipe, before, statement):
    loaded(pipe, before)
    for part in statement.split("; "):
        pipe.source.run(part)
        pipe.sync()
    pipe.assert_equal()


@postgres
def test_a_table_moves_to_a_schema_that_has_the_name_of_its_index(pipe):
    pipe.target.create_schemas("b")
    twin = "CREATE TABLE {}.t (id serial PRIMARY KEY); INSERT INTO {}.t DEFAULT VALUES".replace
    loaded(
        pipe, f"CREATE SCHEMA b; {twin('{}', 'dbo')}; {twin('{}', 'b')}", dmlinclude="dbo.%,b.%", ddlinclude="dbo.%,b.%"
    )
    pipe.source.run("""ALTER TABLE dbo.t RENAME TO u; ALTER INDEX dbo.t_pkey RENAME TO u_pkey;
        ALTER SEQUENCE dbo.t_id_seq RENAME TO u_id_seq; ALTER TABLE dbo.u SET SCHEMA b""")
    pipe.sync()
    pipe.assert_equal("b.t", "b.u")


@pytest.mark.slow
@on("postgres-postgres", "postgres-snowflake")
@pytest.mark.parametrize("is_seen_in_between", [False, True])
def test_a_table_is_swapped_twice_under_exact_masks(pipe, is_seen_in_between):
    loaded(pipe, KEYED, dmlinclude="dbo.t", ddlinclude="dbo.t")
    for id in (3, 4):
        pipe.source.run(f"""CREATE TABLE dbo.t_new (id int PRIMARY KEY, v int); INSERT INTO dbo.t_new VALUES ({id}, 0);
            ALTER TABLE dbo.t RENAME TO t_old""")
        if is_seen_in_between:
            pipe.sync()
        pipe.source.run("ALTER TABLE dbo.t_new RENAME TO t; DROP TABLE dbo.t_old")
        pipe.sync()
        pipe.assert_equal()


@pytest.mark.slow
@postgres
def test_a_reload_does_not_take_the_table_that_has_a_suspended_ones_former_name(pipe):
    loaded(pipe, KEYED)
    pipe.target.run("ALTER TABLE dbo.t ADD CONSTRAINT small CHECK (v < 100)")
    pipe.source.run("INSERT INTO dbo.t VALUES (3, 300)")
    pipe.home.once("capture"), pipe.home.once("apply", code=65)
    pipe.source.run("""ALTER TABLE dbo.t RENAME TO u; ALTER TABLE dbo.u RENAME TO w;
        CREATE TABLE dbo.u (id int PRIMARY KEY, v int); INSERT INTO dbo.u VALUES (7, 7)""")
    pipe.home.once("capture"), pipe.home.once("apply", code=65)
    pipe.target.run("ALTER TABLE dbo.t DROP CONSTRAINT small")
    pipe.home.piste("resume id=1")
    assert "Reload this one" in pipe.home.once("apply", code=65)
    pipe.home.piste("reload process=capture id=1 table=dbo.w")
    pipe.sync()
    pipe.assert_equal("dbo.u", "dbo.w")


@postgres
def test_a_replayed_default_gives_existing_rows_the_sources_values(pipe):
    loaded(pipe, KEYED, {"ddlprocessing": "native"})
    pipe.source.run("SET TimeZone = 'Asia/Tokyo'")
    pipe.source.run("ALTER TABLE dbo.t ADD a timestamptz DEFAULT now()")
    pipe.source.run("ALTER TABLE dbo.t ADD b timestamptz DEFAULT '2020-01-01 00:00'")
    pipe.source.run("SET TimeZone = 'UTC'")
    assert "replayed" in pipe.sync()
    pipe.assert_equal()


@on("postgres-snowflake", "postgres-mssql")
def test_another_scale_of_a_numeric_key_doubles_no_row(pipe):
    loaded(pipe, "CREATE TABLE dbo.t (id numeric PRIMARY KEY, v int); INSERT INTO dbo.t VALUES (2.555, 1)")
    pipe.source.run("ALTER TABLE dbo.t ALTER id TYPE numeric(40, 2); UPDATE dbo.t SET v = 2")
    pipe.sync()
    assert pipe.target.rows("dbo.t") == [("2.56", 2)]


@pytest.mark.slow
@on("postgres-snowflake")
def test_a_staged_key_is_converted_although_an_old_one_cannot_be(pipe):
    loaded(pipe, "CREATE TABLE dbo.t (id text PRIMARY KEY); INSERT INTO dbo.t VALUES ('b')", {"applymode": "staging"})
    pipe.source.run("UPDATE dbo.t SET id = '1'")
    pipe.sync()
    pipe.source.run("ALTER TABLE dbo.t ALTER id TYPE int USING id::int")
    pipe.sync()
    Merging(pipe.home, pipe.target)
    pipe.home.once("merge")
    assert pipe.target.rows("dbo.t_view", "id") == [(1,)]


@cases(
    "columns, first, change, rows",
    ("postgres-snowflake", "id int PRIMARY KEY, v int[]", "1, '{1}'", "v = '[0:1]={7,8}'", [(1, "[7, 8]")]),
    ("postgres-snowflake", "id float8 PRIMARY KEY, v int", "0, 1", "id = '-0', v = 2", [(0.0, 2)]),
)
def test_rare_values(pipe, columns, first, change, rows):
    loaded(pipe, f"CREATE TABLE dbo.t ({columns}); INSERT INTO dbo.t VALUES ({first})")
    pipe.source.run(f"UPDATE dbo.t SET {change}")
    pipe.sync()
    assert pipe.target.rows("dbo.t") == rows


@on("postgres-mssql")
def test_keys_that_sql_server_takes_as_equal_name_the_cause(pipe):
    loaded(pipe, "CREATE TABLE dbo.t (id varchar(9) PRIMARY KEY); INSERT INTO dbo.t VALUES ('a')")
    pipe.source.run("INSERT INTO dbo.t VALUES ('a ')")
    pipe.home.once("capture")
    assert "differ only in trailing spaces" in pipe.home.once("apply", code=65)
    pipe.alter("apply", "map=1,rule=(dbo.t:dbo.t,key=0)")
    pipe.home.piste("reload process=capture id=1 table=dbo.t option=R")
    pipe.sync()
    pipe.source.run("DELETE FROM dbo.t WHERE id = 'a'")
    pipe.sync()
    assert pipe.target.rows("dbo.t") == [("a ",)]


@postgres
@pytest.mark.parametrize("is_suspended_first", [False, True])
def test_a_reload_that_piste_starts_never_takes_a_table_of_the_dbas(pipe, is_suspended_first):
    mine = "CREATE TABLE dbo.mine (id int PRIMARY KEY); INSERT INTO dbo.mine VALUES ({})"
    pipe.target.run(mine.format(99))
    loaded(pipe, KEYED)
    pipe.source.run(mine.format(1))
    pipe.home.once("capture")
    if is_suspended_first:
        pipe.home.once("apply", code=65)
    pipe.source.run("ALTER TABLE dbo.mine ALTER id TYPE bigint")
    pipe.home.once("capture")
    assert "that piste has not written" in pipe.home.once("apply", code=65)
    pipe.source.run("DROP TABLE dbo.mine")
    pipe.sync()
    assert (pipe.target.rows("dbo.mine"), pipe.target.columns("dbo.mine")) == ([(99,)], {"id": "integer"})


@pytest.mark.slow
@postgres
def test_a_detached_partition_is_a_table_of_its_own_in_the_target_too(pipe):
    schema = """CREATE TABLE dbo.t (id int PRIMARY KEY) PARTITION BY RANGE (id);
        CREATE TABLE dbo.t1 PARTITION OF dbo.t FOR VALUES FROM (0) TO (10);
        CREATE TABLE dbo.t2 PARTITION OF dbo.t FOR VALUES FROM (10) TO (20)"""
    pipe.target.run(schema)
    loaded(pipe, f"{schema}; INSERT INTO dbo.t VALUES (1)")
    for statement in (
        "ALTER TABLE dbo.t1 RENAME TO renamed",
        "ALTER TABLE dbo.t DETACH PARTITION dbo.t2",
        "INSERT INTO dbo.t2 VALUES (11)",
        "TRUNCATE dbo.t",
    ):
        pipe.source.run(statement)
        pipe.sync()
        pipe.assert_equal("dbo.t", "dbo.t2")
