"""What piste does without being asked, and the settings that act on every table."""

import pytest

from harness.matrix import every_target, on, postgres


@every_target
def test_missing_schemas_are_created_also_for_a_table_that_moves(pipe):
    home = pipe.home
    pipe.source.run(
        "CREATE SCHEMA a; CREATE SCHEMA b; CREATE TABLE a.t (id int PRIMARY KEY); INSERT INTO a.t VALUES (1)"
    )
    home.piste("prepare database=source", **pipe.source.parameters)
    home.piste("prepare database=target", **pipe.target.parameters)
    home.piste(
        "prepare process=capture id=1 name=c dmlinclude=%.% ddlinclude=%.% loadinclude=%.%", **pipe.source.parameters
    )
    home.piste("prepare process=apply id=1 capturename=c", **pipe.target.parameters)
    home.piste("validate")
    pipe.sync()
    pipe.source.run("ALTER TABLE a.t SET SCHEMA b; INSERT INTO b.t VALUES (2)")
    pipe.sync()
    pipe.assert_equal("b.t")


@on("postgres-snowflake", "postgres-mssql")
def test_a_login_that_may_not_create_a_schema_gets_the_sql(pipe):
    pipe.source.run("CREATE SCHEMA a; CREATE TABLE a.t (id int PRIMARY KEY); INSERT INTO a.t VALUES (1)")
    pipe.prepare({"dmlinclude": "a.%"})
    assert "CREATE SCHEMA" in pipe.home.piste("validate", code=78)
    pipe.home.once("capture")
    refusal = pipe.home.once("apply", code=78)
    assert "CREATE SCHEMA" in refusal and "GRANT" in refusal


@on("postgres-mssql")
def test_public_goes_to_dbo_and_numerictype_gives_a_number(pipe):
    pipe.source.run("CREATE TABLE public.t (id int PRIMARY KEY, n numeric); INSERT INTO public.t VALUES (1, 3 / 2.0)")
    pipe.prepare({"dmlinclude": "public.%"})
    preview = pipe.home.piste("alter process=apply id=1 preview=1")
    assert "dbo.t" in preview and "public.t.n: a numeric that may have over 38 digits becomes text" in preview
    pipe.alter("apply", numerictype="Decimal(38, 9)")
    assert "does not fit in" in pipe.home.piste("alter process=apply id=1 preview=1")
    pipe.sync()
    assert pipe.target.columns("dbo.t")["n"] == "decimal" and pipe.target.rows("dbo.t") == [(1, 1.5)]
    assert pipe.home.json("compare id=1")["equal"]
    pipe.source.run("INSERT INTO public.t VALUES (2, 1 / 3.0)")
    pipe.home.once("capture")
    assert "column n" in pipe.home.once("apply", code=65)


@pytest.mark.slow
@on("mssql-postgres")
def test_lower_identifiers_need_no_quotes_and_follow_ddl(pipe):
    pipe.source.run("CREATE SCHEMA Sales")
    pipe.source.run("CREATE TABLE Sales.[Order Details] (OrderID int PRIMARY KEY, [User] int)")
    pipe.source.run("INSERT Sales.[Order Details] VALUES (1, 2)")
    pipe.prepare({"dmlinclude": "%.%", "ddlinclude": "%.%"}, identifiers="lower")
    pipe.sync()
    pipe.source.run("ALTER TABLE Sales.[Order Details] ADD [Unit Price] int NULL")
    pipe.source.run("UPDATE Sales.[Order Details] SET [Unit Price] = 3")
    pipe.sync()
    assert pipe.target.run("SELECT OrderID, user_, unit_price FROM Sales.order_details") == [(1, 2, 3)]
    assert pipe.home.json("compare id=1")["equal"]
    assert "needs a reload, because its rows were written to sales.order_details" in pipe.alter("apply", identifiers="")


@postgres
def test_names_that_become_one_are_refused_before_the_start(pipe):
    pipe.source.run('CREATE TABLE dbo.t (id int PRIMARY KEY, "a b" int, "A_B" int)')
    pipe.prepare(identifiers="lower")
    assert "a_b" in pipe.home.piste("validate", code=78)


@pytest.mark.slow
@on("mssql-postgres")
def test_cuttimes_mends_a_suspended_table_and_leaves_keys_alone(pipe):
    pipe.create("dbo.t", "id int PRIMARY KEY, a datetime2, b time, c datetimeoffset")
    pipe.create("dbo.k", "id datetime2 PRIMARY KEY")
    pipe.source.run(
        "INSERT dbo.t VALUES (1, '2024-01-01 00:00:00.1234567', '00:00:00.9999999', '2024-01-01 00:00:00.1234567 +00:00')"
    )
    pipe.prepare()
    pipe.source.run("GRANT SELECT ON SCHEMA::dbo TO source_testdb")
    warnings = pipe.home.piste("validate")
    assert "dbo.t.a, dbo.t.b, dbo.t.c: PostgreSQL keeps six digits" in warnings and "dbo.k.id: a key" in warnings
    pipe.home.once("capture")
    assert "piste alter process=apply id=1 cuttimes=1" in pipe.home.once("apply", code=65)
    assert "reload" not in pipe.alter("apply", cuttimes=1)
    pipe.home.piste("resume id=1")
    pipe.sync()
    assert pipe.target.run("SELECT a::text, b::text FROM dbo.t") == [("2024-01-01 00:00:00.123456", "00:00:00.999999")]
    assert pipe.home.json("compare id=1")["equal"]
    pipe.source.run("INSERT dbo.k VALUES ('2024-01-01 00:00:00.1234567'), ('2024-01-01 00:00:00.1234568')")
    pipe.home.once("capture")
    assert "dbo.k is suspended" in pipe.home.once("apply", code=65)


@postgres
def test_a_mask_that_matches_nothing_is_reported_before_the_start(pipe):
    pipe.create("dbo.actor", "id int PRIMARY KEY")
    pipe.prepare()
    expected = "dmlexclude: dbo.actr matches no table: did you mean dbo.actor?"
    assert expected in pipe.alter("capture", dmlexclude="dbo.actr")
    assert expected in pipe.home.piste("alter process=capture id=1 preview=1")
    assert expected in pipe.home.piste("validate")


@postgres
def test_prepare_may_follow_its_own_script_and_alter_keeps_comments(pipe):
    home, given = pipe.home, {"capturename": "nope", **pipe.target.parameters}
    home.piste("prepare process=apply id=1 script=1", **given)
    assert "no capture is named nope" in home.last_stderr
    file = home.path("config/apply-1.toml")
    file.write_text(text := "# The copy for reports\n" + file.read_text() + "flushinterval = 5  # by agreement\n")
    home.piste("prepare process=apply id=1 flushinterval=5", **given)
    assert "exists already" in home.piste("prepare process=apply id=1", code=78, **given)
    pipe.alter("apply", flushinterval="1m")
    assert file.read_text() == text.replace("= 5 ", "= 60 ")
    assert "ddlprocessing" in pipe.alter("apply", "map=1,rule=(a.%:b.%)")
    assert "ddlprocessing" not in pipe.alter("apply", "map=2,rule=(c.%:d.%)")
