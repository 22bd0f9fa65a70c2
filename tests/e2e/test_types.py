"""Values arrive exact, by load and by change stream, inline and in files."""

import json
from datetime import date
from decimal import Decimal

import pytest

from harness.samples import TYPES

both_paths = pytest.mark.parametrize("bulkthreshold", [0, 1], ids=["inline", "files"])


def insert_samples(source, first_id):
    for row in range(5):
        cells = [values[row] if row < len(values) else "NULL" for values in TYPES.values()]
        source.run(f"INSERT dbo.t VALUES ({first_id + row}, {', '.join(cells)})")


@pytest.mark.slow
@both_paths
def test_every_type_is_exact_in_load_insert_and_update(pipe, bulkthreshold):
    pipe.source.run(
        f"CREATE TABLE dbo.t (id int PRIMARY KEY, {', '.join(f'c{i} {kind} NULL' for i, kind in enumerate(TYPES))})"
    )
    insert_samples(pipe.source, 0)
    pipe.prepare(bulkthreshold=bulkthreshold)
    pipe.sync()
    pipe.assert_equal()
    insert_samples(pipe.source, 10)
    pipe.sync()
    rows = pipe.target.rows("dbo.t")
    assert [row[1:] for row in rows[:5]] == [row[1:] for row in rows[5:]]
    first, second = (dict(zip(TYPES, row[1:], strict=True)) for row in rows[:2])
    assert first["decimal(38,10)"] == Decimal("1234567890123456789.0123456789")
    assert first["datetimeoffset(7)"] == "2024-03-01 00:30:00.1234567+05:45"
    assert first["uniqueidentifier"] == "00112233-4455-6677-8899-aabbccddeeff"
    assert first["date"] == date(1, 1, 1)
    assert (second["tinyint"], second["money"]) == (255, Decimal("-922337203685477.5808"))
    assert (second["datetime"], second["datetime2(7)"]) == ("9999-12-31 23:59:59.997", "9999-12-31 23:59:59.9999999")
    assert [row[1 + list(TYPES).index("varchar(20)")] for row in rows[:5]] == ["", "\\N", "NULL", "é€ trailing ", None]

    pipe.source.run("UPDATE dbo.t SET c1 = 7; UPDATE dbo.t SET id = id + 100 WHERE id < 3; DELETE dbo.t WHERE id = 11")
    pipe.sync()
    pipe.assert_equal()


def test_tables_are_created_with_fitting_types(pipe):
    pipe.source.run("CREATE TYPE dbo.phone FROM varchar(12)")
    pipe.source.run("""CREATE TABLE dbo.t (a bigint PRIMARY KEY, b money, c datetime2, d datetimeoffset(3), e nvarchar(40),
        f varchar(max), g rowversion, h real, i dbo.phone, j time(4), k bit NOT NULL)""")
    pipe.prepare()
    pipe.sync()
    assert list(pipe.target.columns("dbo.t").values()) == [
        *("NUMBER(19,0)", "NUMBER(19,4)", "TIMESTAMP_NTZ(7)", "TIMESTAMP_TZ(3)", "VARCHAR(40)", "VARCHAR(134217728)"),
        *("BINARY(8)", "FLOAT", "VARCHAR(12)", "TIME(4)", "BOOLEAN"),
    ]
    assert [row[3] for row in pipe.target.run("DESCRIBE TABLE dbo.t")] == list("NYYYYYNYYYN")


@both_paths
def test_types_without_a_twin_arrive_as_text(pipe, bulkthreshold):
    pipe.source.run(
        "CREATE TABLE dbo.t (id int PRIMARY KEY, v sql_variant, h hierarchyid, g geography, d decimal(38,38))"
    )
    variants = {
        "42": "42",
        "CAST(0.1 AS float)": "1.0000000000000001e-001",
        "CAST(1.2345 AS money)": "1.2345",
        "CAST('2024-01-02 03:04:05.1234567' AS datetime2)": "2024-01-02 03:04:05.1234567",
        "0x00FF": "00FF",
        "N'ж:x'": "ж:x",
    }
    digits = "-0." + "1234567890" * 3 + "12345678"
    pipe.prepare(bulkthreshold=bulkthreshold)
    for first_id in (0, 10):
        for id, variant in enumerate(variants, first_id):
            pipe.source.run(
                f"INSERT dbo.t VALUES ({id}, {variant}, '/1/2/', geography::STGeomFromText('POINT (1 2)', 4326), {digits})"
            )
        pipe.sync()
    expected = [(text, "/1/2/", "SRID=4326;POINT (1 2)", digits) for text in variants.values()]
    assert [row[1:] for row in pipe.target.rows("dbo.t")] == expected * 2


@both_paths
def test_json_and_vector_become_variants(pipe, tds, bulkthreshold):
    pipe.source.run(
        """CREATE TABLE dbo.t (id int PRIMARY KEY, j json, v vector(2)); INSERT dbo.t VALUES (1, N'{"a":["ж"]}', '[1.5,2]')"""
    )
    pipe.prepare(bulkthreshold=bulkthreshold)
    pipe.sync()
    pipe.source.run("UPDATE dbo.t SET v = '[3,4]'")
    pipe.sync()
    assert [json.loads(cell) for cell in pipe.target.run("SELECT j, v FROM dbo.t")[0]] == [{"a": ["ж"]}, [3, 4]]


@pytest.mark.slow
def test_computed_columns_are_left_out_and_reported(pipe):
    pipe.source.run("CREATE TABLE dbo.t (id int IDENTITY PRIMARY KEY, n int, twice AS n * 2 PERSISTED, r rowversion)")
    pipe.source.run("INSERT dbo.t (n) VALUES (1)")
    pipe.prepare()
    assert "left out: twice" in pipe.sync()
    pipe.source.run("INSERT dbo.t (n) VALUES (2); UPDATE dbo.t SET n = n + 5")
    pipe.sync()
    assert list(pipe.target.columns("dbo.t")) == ["ID", "N", "R"]
    pipe.assert_equal()


@pytest.mark.slow
@pytest.mark.parametrize("key", ["PRIMARY KEY", ""], ids=["keyed", "keyless"])
def test_a_large_value_past_the_eighth_column_is_set_kept_and_cleared(pipe, key):
    pipe.source.run(
        f"CREATE TABLE dbo.t (id int {key}, {', '.join(f'c{i} int' for i in range(8))}, lob nvarchar(max), y int, z int)"
    )
    pipe.source.run("INSERT dbo.t (id) VALUES (1)")
    pipe.prepare()
    pipe.sync()
    for change, expected in [("lob = N'set'", "set"), ("c0 = 1", "set"), ("lob = NULL", None)]:
        pipe.source.run(f"UPDATE dbo.t SET {change}")
        pipe.sync()
        assert pipe.target.run("SELECT lob FROM dbo.t") == [(expected,)]


def test_a_delete_needs_no_old_value_of_a_text_column(pipe):
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY, v text NOT NULL); INSERT dbo.t VALUES (1, 'a'), (2, 'b')")
    pipe.prepare()
    pipe.sync()
    pipe.source.run("DELETE dbo.t WHERE id = 1; UPDATE dbo.t SET id = 3")
    pipe.sync()
    assert pipe.target.rows("dbo.t") == [(3, "b")]


@pytest.mark.slow
def test_a_value_of_17_megabytes_arrives_whole(pipe, tds):
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY, v varchar(max))")
    pipe.prepare()
    pipe.sync()
    pipe.source.run(
        "INSERT dbo.t VALUES (1, 'a'), (2, REPLICATE(CAST('0123456789' AS varchar(max)), 1700000)), (3, 'c')"
    )
    pipe.sync()
    pipe.assert_equal()


@pytest.mark.slow
def test_a_value_that_does_not_fit_stops_the_apply_and_loses_nothing(pipe):
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY, v nvarchar(50))")
    pipe.target.run("CREATE TABLE dbo.t (id NUMBER(10,0), v VARCHAR(3))")
    pipe.prepare()
    pipe.sync()
    pipe.source.run("INSERT dbo.t VALUES (1, N'жжж'), (2, 'toolong')")
    pipe.home.once("capture")
    assert "dbo.t, row id=2, column v: the value is too large for VARCHAR(3). Widen" in pipe.home.once("apply", code=65)
    assert pipe.target.rows("dbo.t") == []
    pipe.target.run("ALTER TABLE dbo.t ALTER COLUMN v SET DATA TYPE VARCHAR(50)")
    pipe.home.piste("resume id=1")
    pipe.home.once("apply")
    pipe.assert_equal()


@pytest.mark.slow
def test_half_a_surrogate_pair_is_named_and_a_reload_gets_past_it(simple):
    simple.source.run("INSERT dbo.t VALUES (2, NCHAR(55357))")
    simple.home.once("capture")
    assert "dbo.t, row id=2, column v" in simple.home.once("apply", code=65)
    simple.source.run("UPDATE dbo.t SET v = 'fixed' WHERE id = 2")
    simple.home.piste("reload process=capture id=1 table=dbo.t")
    simple.sync()
    simple.assert_equal()


@pytest.mark.parametrize("declared", ["NUMBER(38,0)", "FLOAT", "VARCHAR"])
def test_a_target_column_that_would_round_is_refused(pipe, declared):
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY, v decimal(12,2)); INSERT dbo.t VALUES (1, 0.25)")
    pipe.target.run(f"CREATE TABLE dbo.t (id NUMBER(10,0), v {declared})")
    pipe.prepare()
    pipe.home.once("capture")
    assert "which would change values that need NUMBER(12,2)" in pipe.home.once("apply", code=78)
    assert pipe.target.rows("dbo.t") == []


@pytest.mark.slow
def test_names_that_snowflake_refuses_for_columns_are_in_lower_case(pipe):
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY, LocalTime int); INSERT dbo.t VALUES (1, 1)")
    pipe.prepare({"ddlinclude": "dbo.%"})
    pipe.sync()
    pipe.source.run("ALTER TABLE dbo.t ADD [CURRENT_USER] int; ALTER TABLE dbo.t ALTER COLUMN LocalTime bigint")
    pipe.source.run("INSERT dbo.t VALUES (2, 2, 2)")
    pipe.sync()
    assert list(pipe.target.columns("dbo.t")) == ["ID", "localtime", "current_user"]
    pipe.assert_equal()
    pipe.home.piste("compare id=1")
