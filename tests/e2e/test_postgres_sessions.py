"""piste's PostgreSQL sessions read and write the same, whatever the key's type and the role's settings."""

import threading
from decimal import Decimal

import pytest

from harness.locales import compiled_locales
from harness.matrix import on, postgres
from harness.pipeline import Pipeline
from harness.postgres_cases import loaded, loads, other_table_replicates, weak_login
from harness.system import wait_for

TYPES = """CREATE SCHEMA ext; CREATE EXTENSION citext SCHEMA ext; CREATE EXTENSION ltree SCHEMA ext;
    CREATE TYPE ext.pair AS (a int, b text); CREATE TYPE ext.size AS ENUM ('s', 'm', 'l');
    CREATE DOMAIN ext.mail AS ext.citext; CREATE DOMAIN ext.own_size AS ext.size"""
MIXED_CASE = "CASE WHEN n % 2 = 0 THEN 'a' ELSE 'B' END || n"
# Each key's types, and its values for the number n.
KEYS = {
    ("ext.citext",): [MIXED_CASE],
    ("ext.mail",): [MIXED_CASE],
    ("ext.ltree",): [MIXED_CASE],
    ("int", "ext.citext"): ["n % 3", MIXED_CASE],
    ("ext.own_size", "char(5)"): ["(enum_range(NULL::ext.size))[n % 3 + 1]", "n"],
    ("ext.pair",): ["ROW(n % 3, n::text)"],
    ("int[]",): ["ARRAY[n % 3, n]"],
    ("int4range",): ["int4range(n, n + 1)"],
    ("real",): ["n / 10.0"],
    ("bytea", "bit(3)"): ["int4send(n / 2)", "n"],
    ("cidr",): ["'10.0.0.0'::inet + n"],
    ("money", "jsonb"): ["n % 7", "to_jsonb(n)"],
    ("numeric(9,2)", "timestamptz"): ["CASE WHEN n > 9 THEN 'NaN' ELSE 1.5 END", "to_timestamp(n)"],
}


@pytest.mark.slow
@postgres
@pytest.mark.short
def test_a_key_of_any_type_loads_whole_in_ranges(pipe):
    tables = [f"dbo.t{number}" for number in range(len(KEYS))]
    pipe.source.run(TYPES)
    pipe.target.run(TYPES)
    for table, (types, values) in zip(tables, KEYS.items(), strict=True):
        names = [f"k{place}" for place in range(len(types))]
        columns = ", ".join(f"{name} {kind}" for name, kind in zip(names, types, strict=True))
        cells = ", ".join(f"({value})::{kind}" for value, kind in zip(values, types, strict=True))
        pipe.source.run(f"CREATE TABLE {table} ({columns}, v int, PRIMARY KEY ({', '.join(names)}))")
        pipe.source.run(
            f"INSERT INTO {table} SELECT {cells.replace('(n)::bit', '(n % 2)::bit')}, n FROM generate_series(1, 10100) n"
        )
    pipe.prepare()
    pipe.sync()
    assert all(end["snapshot"] is None for end in pipe.home.dump("load_end"))
    for table in tables:
        pipe.source.run(f"DELETE FROM {table} WHERE v % 1000 = 0; UPDATE {table} SET v = -v WHERE v < 20")
    pipe.sync()
    for table in tables:
        rows = f"SELECT t::text FROM {table} t ORDER BY v"
        assert pipe.target.run(rows) == pipe.source.run(rows), table


@pytest.mark.slow
@postgres
def test_compare_finds_a_row_that_the_keys_index_hides_from_a_load(pipe):
    pipe.source.run(
        "CREATE TABLE dbo.t (id int PRIMARY KEY); INSERT INTO dbo.t SELECT generate_series(1, 50000); ANALYZE"
    )
    # As after corruption, the index lacks a row of the table.
    ready = "UPDATE pg_index SET indisready = {} WHERE indexrelid = 'dbo.t_pkey'::regclass"
    for statement in (ready.format("false"), "INSERT INTO dbo.t VALUES (0)", ready.format("true")):
        pipe.source.run(statement)
    pipe.prepare()
    pipe.sync()
    assert pipe.target.value("SELECT count(*) FROM dbo.t") == 50000
    assert "id=0" in pipe.home.piste("compare id=1", code=1) + pipe.home.last_stdout


ODD_SETTINGS = {
    "quote_all_identifiers": "on",
    "search_path": "decoy, pg_catalog",
    "DateStyle": "'German, DMY'",
    "IntervalStyle": "sql_standard",
    "TimeZone": "'Asia/Kathmandu'",
    "extra_float_digits": "-5",
    "bytea_output": "escape",
    "array_nulls": "off",
    "standard_conforming_strings": "off",
    "backslash_quote": "off",
    "transform_null_equals": "on",
    "xmloption": "document",
    "client_encoding": "LATIN1",
    "default_transaction_read_only": "on",
    "default_transaction_isolation": "serializable",
    "default_transaction_deferrable": "on",
    "exit_on_error": "on",
    "statement_timeout": "5",
    "lock_timeout": "1",
    "idle_in_transaction_session_timeout": "1",
    "idle_session_timeout": "400",
    "wal_sender_timeout": "100",
    "transaction_timeout": "20",
}
DECOY = """CREATE SCHEMA decoy; CREATE FUNCTION decoy.format_type(oid, int) RETURNS text LANGUAGE sql AS 'SELECT ''text''';
    CREATE DOMAIN decoy.text AS pg_catalog.text CHECK (false); CREATE VIEW decoy.pg_class AS SELECT"""


def make_odd(database):
    known = {name.lower() for (name,) in database.run("SELECT name FROM pg_settings")}
    alter = f'''ALTER DATABASE "{database.parameters["dbname"]}" SET'''
    database.run(DECOY)
    database.run(";".join(f"{alter} {name} = {value}" for name, value in ODD_SETTINGS.items() if name.lower() in known))


@pytest.mark.slow
@on("postgres-postgres", "postgres-snowflake")
@pytest.mark.short
def test_the_settings_of_a_database_make_no_difference(pipe):
    source = pipe.source
    columns = "b bytea, d date, z timestamptz, f float8, i interval, a text[], x xml, s text"
    values = r"""'\x00ff', '2024-02-03', '2024-02-03 04:05:06+00', 0.30000000000000004, '1 day -02:00', '{NULL,a}', 'a<b/>', 'ж\'''"""
    source.run(f"CREATE TABLE dbo.t (id int PRIMARY KEY, {columns}); INSERT INTO dbo.t VALUES (1, {values})")
    source.run(
        "CREATE TABLE dbo.bag (n int); ALTER TABLE dbo.bag REPLICA IDENTITY FULL; INSERT INTO dbo.bag SELECT generate_series(1, 20)"
    )
    for database in (source, pipe.target):
        if database.kind == "postgres":
            make_odd(database)
    pipe.prepare({"ddlinclude": "dbo.%", "loadrate": 20})
    capture, apply = pipe.start()
    # The application's session has them too when the trigger runs in it.
    odd = "".join(f"SET LOCAL {name} = {ODD_SETTINGS[name]};" for name in list(ODD_SETTINGS)[:11])
    source.run(f"INSERT INTO dbo.t VALUES (2, {values})")
    with source.connection.transaction():
        source.run(odd)
        source.run("ALTER TABLE dbo.t ADD added timestamptz DEFAULT '2020-01-02 00:00+00'")
    wait_for(lambda: "added" in map(str.lower, pipe.target.columns("dbo.t")), "the new column")
    pipe.home.piste("compare id=1")
    exact = ("b", "z", "f", "x", "s", "added") + ("d", "i", "a") * (pipe.target.kind == "postgres")
    assert pipe.target.rows("dbo.t", *exact) == source.rows("dbo.t", *exact)
    assert pipe.target.columns("dbo.t")["D" if pipe.target.kind == "snowflake" else "d"].lower() == "date"
    assert "trying again" not in capture.stop() + apply.stop() and loads(pipe) == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["snowflake", "mssql", "postgres"])
@pytest.mark.uses_postgres
def test_money_is_the_amount_that_the_database_means(own_server, home, new_database, kind):
    server = own_server(environment={"LOCPATH": compiled_locales("ja_JP.UTF-8", "de_DE.UTF-8")})
    server.create_database("app").run(
        "ALTER DATABASE app SET lc_monetary = 'ja_JP.UTF-8'; ALTER ROLE piste SET lc_monetary = 'de_DE.UTF-8'"
    )
    pipe = Pipeline(home, server.connect("app"), new_database(kind))
    pipe.source.run("SET lc_monetary = 'ja_JP.UTF-8'")
    loaded(pipe, "CREATE TABLE dbo.t (id int PRIMARY KEY, v money); INSERT INTO dbo.t VALUES (1, 1500)")
    pipe.source.run("INSERT INTO dbo.t VALUES (2, -1234567), (3, NULL)")
    pipe.sync()
    if kind == "postgres":
        # A copy gets the stored number, which means the same there under the same setting.
        assert pipe.target.run("SELECT v::numeric * 100 FROM dbo.t ORDER BY id") == [(1500,), (-1234567,), (None,)]
    else:
        assert pipe.target.rows("dbo.t") == [(1, Decimal(1500)), (2, Decimal(-1234567)), (3, None)]
    pipe.home.piste("compare id=1")


@pytest.mark.slow
def test_a_capture_that_could_count_as_the_synchronous_standby_says_so(own_server, home, new_database):
    server = own_server(synchronous_standby_names="ANY 1 (one, *)", synchronous_commit="local")
    pipe = loaded(Pipeline(home, server.create_database("app"), new_database("postgres")), "")
    assert "synchronous_standby_names" in home.piste("validate") and "synchronous_standby_names" in home.piste("status")
    home.piste("prepare database=source", **pipe.source.parameters)
    assert "synchronous_standby_names" in home.last_stderr


@postgres
def test_the_owner_of_a_target_with_foreign_keys_needs_no_superuser(pipe):
    swapped = Pipeline(pipe.home, pipe.target, pipe.source)
    login = weak_login(swapped)
    pipe.target = pipe.target.another(**login)
    tables = "CREATE TABLE dbo.u (id int PRIMARY KEY); CREATE TABLE dbo.t (id int PRIMARY KEY REFERENCES dbo.u)"
    pipe.target.run(tables)
    pipe.source.run(f"{tables}; INSERT INTO dbo.u VALUES (1); INSERT INTO dbo.t VALUES (1)")
    pipe.prepare()
    pipe.home.once("capture")
    pipe.target.run(pipe.home.once("apply", code=78).rpartition("promoted: ")[2].partition(" Once the cause")[0])
    pipe.sync()
    pipe.assert_equal("dbo.t", "dbo.u")


@postgres
def test_a_weak_login_is_given_the_sql_that_removes_piste(pipe, postgres_server):
    loaded(pipe, "")
    pipe.home.piste("remove process=capture id=1")
    login = weak_login(pipe)
    assert "script=1" in pipe.home.piste("remove database=source", code=78, **login)
    postgres_server.psql(login["dbname"], pipe.home.piste("remove database=source script=1", **login))
    assert pipe.source.run("SELECT to_regnamespace('piste'), (SELECT count(*) FROM pg_event_trigger)") == [(None, 0)]


@postgres
def test_a_preview_says_what_the_application_will_notice_and_a_script_that_it_stores(pipe):
    pipe.source.run("CREATE PUBLICATION everything FOR ALL TABLES")
    pipe.home.piste("prepare database=source", **pipe.source.parameters)
    assert "everything is FOR ALL TABLES" in pipe.home.last_stderr
    words = "prepare process=capture id=1 name=test dmlinclude=dbo.%"
    preview = pipe.home.piste(words, preview=1, **pipe.source.parameters)
    assert all(effect in preview for effect in ("SET UNLOGGED", "SET EXPRESSION", "without a superuser"))
    pipe.home.piste(words, script=1, **pipe.source.parameters)
    assert "capture 1 is stored" in pipe.home.last_stderr


@postgres
def test_the_script_leaves_out_what_the_server_has_already(source, target, home):
    script = home.piste("prepare database=source script=1", **source.parameters)
    assert "ALTER SYSTEM" not in script and "ALTER ROLE" not in script
    unknown = home.json("prepare database=source script=1", **source.parameters | {"user": "nobody_yet"})["script"]
    assert unknown[-1] == "ALTER SYSTEM SET wal_level = logical;"


@pytest.mark.slow
def test_a_rebuild_whose_commit_waits_for_a_standby_keeps_the_target_table(own_server, home, new_database):
    server = own_server(synchronous_standby_names="absent", synchronous_commit="local")
    table = "CREATE TABLE dbo.t (id int PRIMARY KEY, v int)"
    pipe = loaded(Pipeline(home, server.create_database("app"), new_database("postgres")), table)
    pipe.target.run("CREATE INDEX own ON dbo.t (v)")
    capture, _ = pipe.start()
    other_table_replicates(pipe)
    rebuild = f"SET synchronous_commit = on; DROP TABLE dbo.t; {table}; INSERT INTO dbo.t VALUES (1, 1)"
    session = threading.Thread(target=pipe.source.another().run, args=[rebuild], daemon=True)
    session.start()
    asks = "SELECT count(*) FROM pg_stat_activity WHERE query LIKE '%transactionid%' AND pid <> pg_backend_pid()"
    wait_for(lambda: pipe.source.value(asks) or "was dropped" in capture.log, "the capture to read the commit")
    pipe.source.run("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'")
    session.join()
    pipe.wait_until_equal()
    assert pipe.target.value("SELECT count(*) FROM pg_indexes WHERE indexname = 'own'") == 1
