"""`promote` hands over a copy that the application can use, and `recover` loses nothing."""

import shutil

import pytest

from harness.matrix import every_source, on, postgres
from harness.postgres_cases import SLOT, loaded
from harness.remedies import follow
from harness.system import free_port

SHOP = """CREATE SEQUENCE dbo.ids; CREATE SEQUENCE dbo.invoices; CREATE SEQUENCE dbo.hibernate;
    CREATE TABLE dbo.t (id int PRIMARY KEY DEFAULT nextval('dbo.ids'), own serial,
        invoice text UNIQUE DEFAULT 'INV-' || nextval('dbo.invoices'), v int)"""


@every_source
def test_promote_first_reads_what_the_source_has_committed(simple):
    simple.source.run(f"INSERT INTO dbo.t SELECT n, 'v' FROM {simple.source.numbers(100, 2)}")
    assert simple.home.json("promote id=1")["caught_up"]
    simple.assert_equal()


@postgres
def test_every_sequence_moves_past_what_the_source_has_issued(pipe):
    pipe.target.run(SHOP)
    loaded(pipe, f"{SHOP}; INSERT INTO dbo.t (v) SELECT generate_series(1, 10); SELECT setval('dbo.hibernate', 50)")
    pipe.source.run("""DELETE FROM dbo.t WHERE id > 7; CREATE INDEX by_v ON dbo.t (v); ALTER TABLE dbo.t ALTER v SET DEFAULT 1;
        CREATE VIEW dbo.report AS SELECT 1; ALTER TABLE dbo.t ADD CONSTRAINT positive CHECK (v > 0)""")
    assert pipe.home.json("promote id=1")["lacking"] == [
        "check constraint positive of dbo.t",
        "default v of dbo.t",
        "index by_v of dbo.t",
        "view dbo.report",
    ]
    assert pipe.target.run("INSERT INTO dbo.t DEFAULT VALUES RETURNING id, own, invoice") == [(11, 11, "INV-11")]
    assert pipe.target.value("SELECT nextval('dbo.hibernate')") == 51


@on("mssql-mssql")
def test_so_do_sql_servers_identities_and_sequences(pipe):
    for database in (pipe.source, pipe.target):
        database.run("CREATE SEQUENCE dbo.numbers START WITH 100 INCREMENT BY 10")
    pipe.create("dbo.t", "id int IDENTITY PRIMARY KEY, v bigint")
    pipe.source.run("CREATE INDEX by_v ON dbo.t (v)")
    pipe.prepare()
    pipe.sync()
    for _ in range(3):
        pipe.source.run("INSERT INTO dbo.t (v) VALUES (NEXT VALUE FOR dbo.numbers)")
    pipe.source.run("DELETE FROM dbo.t WHERE id > 1")
    assert pipe.home.json("promote id=1")["lacking"] == ["index by_v of dbo.t"]
    pipe.target.run("INSERT INTO dbo.t (v) VALUES (NEXT VALUE FOR dbo.numbers)")
    assert pipe.target.rows("dbo.t") == [(1, 100), (4, 130)]


@postgres
def test_without_the_source_promote_goes_on_and_says_what_may_be_missing(pipe):
    pipe.target.run(SHOP)
    loaded(pipe, f"{SHOP}; INSERT INTO dbo.t (v) VALUES (1), (2)")
    pipe.alter("capture", port=free_port())
    text = pipe.home.piste("promote id=1")
    assert "Whatever the source committed after that is missing" in text
    assert "sequence dbo.invoices may issue a used value" in text
    assert pipe.target.run("INSERT INTO dbo.t (invoice) VALUES ('x') RETURNING id, own") == [(3, 3)]


@postgres
def test_a_source_that_cannot_be_read_on_needs_force(simple):
    simple.source.run(f"SELECT pg_drop_replication_slot(slot_name) {SLOT}")
    assert "force=1" in simple.home.piste("promote id=1", code=65)
    assert not simple.home.json("promote id=1 force=1")["caught_up"]


def lose_state(pipe):
    shutil.rmtree(pipe.home.path("state"))


@pytest.mark.parametrize(
    ("source", "target", "in_lost_trail", "after_the_loss"),
    [
        ("postgres", "postgres", "CREATE TABLE dbo.n (id int PRIMARY KEY); INSERT INTO dbo.n VALUES (1)", ""),
        ("postgres", "postgres", "ALTER TABLE dbo.t ALTER v TYPE int USING v * 100", ""),
        ("postgres", "postgres", "ALTER TABLE dbo.t ADD w int DEFAULT 5", ""),
        ("postgres", "postgres", "", "ALTER TABLE dbo.t RENAME TO u; INSERT INTO dbo.u VALUES (7, 7)"),
        ("mssql", "postgres", "CREATE TABLE dbo.n (id int PRIMARY KEY); INSERT INTO dbo.n VALUES (1)", ""),
        ("mssql", "postgres", "", "ALTER TABLE dbo.t ADD w int NOT NULL DEFAULT 5"),
    ],
    indirect=["source", "target"],
)
def test_recover_refuses_what_the_targets_may_lack(pipe, in_lost_trail, after_the_loss):
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY, v int); INSERT INTO dbo.t VALUES (1, 10)")
    pipe.prepare({"ddlinclude": "dbo.%"})
    pipe.sync()
    if in_lost_trail:
        pipe.source.run(in_lost_trail)
        pipe.home.once("capture")
    lose_state(pipe)
    if after_the_loss:
        pipe.source.run(after_the_loss)
    follow(pipe.home, pipe.home.piste("recover id=1", code=65), "recover")
    pipe.sync()
    pipe.assert_equal(*pipe.source.tables())


@pytest.mark.slow
@on("mssql-postgres")
@pytest.mark.parametrize("is_after_recover", [False, True])
def test_tables_that_are_swapped_before_the_capture_starts_again_are_reloaded(pipe, is_after_recover):
    for table, id in (("dbo.t", 1), ("dbo.u", 2)):
        pipe.source.run(f"CREATE TABLE {table} (id int PRIMARY KEY); INSERT INTO {table} VALUES ({id})")
    pipe.prepare({"ddlinclude": "dbo.%"})
    pipe.sync()
    lose_state(pipe)
    if is_after_recover:
        pipe.home.piste("recover id=1")
    pipe.source.run("EXEC sp_rename 'dbo.t', 'x'; EXEC sp_rename 'dbo.u', 't'; EXEC sp_rename 'dbo.x', 'u'")
    message = pipe.home.once("capture", code=65) if is_after_recover else pipe.home.piste("recover id=1", code=65)
    follow(pipe.home, message, "recover")
    pipe.sync()
    pipe.assert_equal("dbo.t", "dbo.u")


@pytest.mark.slow
@every_source
def test_recover_goes_on_after_ddl_that_the_target_has(simple):
    simple.alter("capture", ddlinclude="dbo.%")
    simple.sync()
    simple.source.run("ALTER TABLE dbo.t ADD w int")
    simple.sync()
    lose_state(simple)
    simple.source.run("INSERT INTO dbo.t VALUES (2, 'b', 2)")
    simple.home.piste("recover id=1")
    assert "loading" not in simple.sync()
    simple.assert_equal()


@pytest.mark.slow
@postgres
def test_the_advice_for_a_home_that_was_put_back_loses_no_row(simple):
    home = simple.home
    shutil.copytree(home.path("state"), copy := home.folder / "copy")
    simple.source.run("INSERT INTO dbo.t VALUES (3, 'c')")
    simple.sync()
    lose_state(simple)
    shutil.copytree(copy, home.path("state"))
    simple.source.run("INSERT INTO dbo.t VALUES (4, 'd')")
    follow(home, home.once("capture", code=65), "reload")
    home.once("capture")
    log = home.once("apply", code=65)
    shutil.rmtree(home.path("state/capture-1/trail"))
    home.piste("recover id=1", code=65)
    follow(home, log, "recover")
    simple.sync()
    simple.assert_equal()


@postgres
@pytest.mark.parametrize("is_target_down_at_first", [False, True])
def test_an_old_configuration_in_a_new_home_is_led_to_recover(simple, is_target_down_at_first):
    home = simple.home
    lose_state(simple)
    simple.source.run("INSERT INTO dbo.t VALUES (2, 'b')")
    if is_target_down_at_first:
        simple.alter("apply", port=free_port())
        home.once("capture")
        simple.alter("apply", port=simple.target.parameters["port"])
        message = home.once("apply", code=78)
    else:
        assert "piste recover id=1" in home.piste("validate process=capture id=1", code=78)
        assert "would go on holding WAL" in home.piste("remove process=capture id=1", code=78)
        message = home.once("capture", code=78)
    follow(home, message, "recover")
    assert "loading" not in simple.sync()
    simple.assert_equal()
    assert simple.source.value(f"SELECT count(*) {SLOT}") == 1


@pytest.mark.slow
@postgres
@pytest.mark.parametrize(
    ("side", "statement", "message"),
    [
        ("source", "CREATE TABLE dbo.n (v int); INSERT INTO dbo.n VALUES (1)", "REPLICA IDENTITY FULL"),
        ("target", "DROP TABLE dbo.t", "dbo.t is missing in the target"),
        ("target", "ALTER TABLE dbo.t DROP v", "lacks column v"),
    ],
)
def test_promote_refuses_a_copy_that_lacks_a_table_or_column(pipe, side, statement, message):
    loaded(pipe, "CREATE TABLE dbo.t (id int PRIMARY KEY, v int)")
    getattr(pipe, side).run(statement)
    assert message in pipe.home.piste("promote id=1", code=65)
    assert side == "source" or message in pipe.home.piste("validate")
    assert message in pipe.home.piste("promote id=1 force=1")


@postgres
def test_a_restarted_sequence_goes_on_where_the_sources_would(pipe):
    pipe.target.run(SHOP)
    loaded(pipe, f"{SHOP}; ALTER SEQUENCE dbo.hibernate RESTART WITH 1000")
    pipe.home.piste("promote id=1")
    assert pipe.target.value("SELECT nextval('dbo.hibernate')") == 1000


@postgres
def test_recover_does_not_forget_that_new_rules_need_a_reload(simple):
    simple.source.run("INSERT INTO dbo.t VALUES (2, 'b')")
    simple.sync()
    simple.alter("apply", "map=1,rule=(dbo.t.v:dbo.t.v,type=varchar(50),value=id)")
    lose_state(simple)
    follow(simple.home, simple.home.piste("recover id=1", code=78), "recover")
    simple.sync()
    assert simple.target.rows("dbo.t") == [(1, "1"), (2, "2")]
