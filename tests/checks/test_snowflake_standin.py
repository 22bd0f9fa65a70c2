"""The Snowflake stand-in, as the official connector sees it."""

from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal

import pytest
from snowflake.connector.errors import DatabaseError

from harness.snowflake import Snowflake

VALUES = {
    "NUMBER(38,0)": ("'99999999999999999999999999999999999999'", 10**38 - 1),
    "NUMBER(12,2)": ("'-0.05'", Decimal("-0.05")),
    "FLOAT": ("0.1", 0.1),
    "BOOLEAN": ("TRUE", True),
    "VARCHAR(9)": (r"'$a''\\\u0000'", "$a'\\\0"),
    "BINARY(2)": ("TO_BINARY('00FF', 'HEX')", b"\0\xff"),
    "DATE": ("'0001-01-01'", date(1, 1, 1)),
    "TIME(7)": ("'23:59:59.123456'", time(23, 59, 59, 123456)),
    "TIMESTAMP_NTZ(3)": ("'1969-12-31 23:59:59.997'", datetime(1969, 12, 31, 23, 59, 59, 997000)),
    "TIMESTAMP_NTZ(7)": ("'2024-02-29 01:02:03.5'", datetime(2024, 2, 29, 1, 2, 3, 500000)),
    "TIMESTAMP_TZ(7)": (
        "'2024-03-01 00:30:00 +05:45'",
        datetime(2024, 3, 1, 0, 30, tzinfo=timezone(timedelta(minutes=345))),
    ),
}


def test_the_connector_reads_every_type(edge, target):
    target.run(f"CREATE TABLE dbo.t ({', '.join(f'c{i} {kind}' for i, kind in enumerate(VALUES))})")
    target.run(f"INSERT INTO dbo.t SELECT {', '.join(f'{literal}::{kind}' for kind, (literal, _) in VALUES.items())}")
    target.run("INSERT INTO dbo.t (c0) VALUES (NULL)")
    expected = [tuple(value for _, value in VALUES.values()), (None,) * len(VALUES)]
    assert target.run("SELECT * FROM dbo.t ORDER BY c0") == expected
    assert list(target.columns("dbo.t").values()) == list(VALUES)
    assert target.value("SELECT COUNT(*) FROM dbo.t WHERE c10 = '2024-02-29 18:45:00' AND YEAR(c9) = 2024") == 1
    assert target.value("SELECT data_type FROM information_schema.columns WHERE column_name = 'C10'") == "TIMESTAMP_TZ"


@pytest.mark.parametrize("arrow", [True, False])
def test_the_connector_polls_renews_and_reads_chunks(edge, target, arrow):
    edge.arrow, edge.chunk_rows, edge.polls = arrow, 2, 2
    edge.logins[0].expired = True
    rows = [(n**9, str(n)) for n in range(0, 500, 100)]
    assert target.run(f"SELECT column1::NUMBER, column2 FROM VALUES {str(rows)[1:-1]}") == rows


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        (
            "MERGE INTO dbo.t AS t USING (SELECT 1 AS id UNION ALL SELECT 1) AS s ON t.id = s.id WHEN MATCHED THEN UPDATE SET v = 'x'",
            "Duplicate row",
        ),
        ("INSERT INTO dbo.t VALUES (2, 'long')", "too long"),
        ("SELECT 'long'::VARCHAR(2)", "too long"),
        ("INSERT INTO dbo.t VALUES (NULL, 'a')", "NOT NULL"),
        ("ALTER TABLE dbo.t ALTER COLUMN id SET DATA TYPE VARCHAR", "cannot change column"),
        ("ALTER TABLE dbo.t ALTER COLUMN v SET DATA TYPE VARCHAR(1)", "cannot change column"),
        ("ALTER TABLE dbo.t ALTER COLUMN v SET DATA TYPE VARCHAR(9) COLLATE 'en'", "040053.*incompatible collations"),
        ("""SELECT PARSE_JSON('[{"a": 1, "a": 2}]')""", "100069.*duplicate object attribute"),
        ('CREATE TABLE dbo.u ("LOCALTIME" INT)', "002318"),
        ('SELECT * FROM dbo."t"', "does not exist"),
        ("CREATE TABLE nope.t (a INT)", "Schema 'DWH.NOPE' does not exist"),
    ],
)
def test_it_refuses_what_snowflake_refuses(edge, target, sql, message):
    target.run("CREATE TABLE dbo.t (id INT PRIMARY KEY, v VARCHAR(2))")
    target.run("INSERT INTO dbo.t VALUES (1, 'a')")
    with pytest.raises(DatabaseError, match=message):
        target.run(sql)
    assert target.rows("dbo.t") == [(1, "a")]


def test_keys_are_not_enforced_ddl_commits_and_updates_lock_their_table(edge, target):
    other = Snowflake(**target.parameters)
    other.run("ALTER SESSION SET LOCK_TIMEOUT = 0")
    for sql in [
        "CREATE TABLE dbo.t (id INT PRIMARY KEY)",
        "BEGIN",
        "INSERT INTO dbo.t VALUES (1), (1)",
        "UPDATE dbo.t SET id = 2",
    ]:
        target.run(sql)
    assert other.rows("dbo.t") == []
    with pytest.raises(DatabaseError, match="lock"):
        other.run("DELETE FROM dbo.t")
    target.run("CREATE TEMPORARY TABLE dbo.own (a INT)")
    target.run("ROLLBACK")
    assert other.rows("dbo.t") == [(2,), (2,)]
    with pytest.raises(DatabaseError, match="does not exist"):
        other.rows("dbo.own")
    other.close()


def test_a_table_that_logs_errors_leaves_its_bad_rows_out(edge, target):
    target.run("CREATE TABLE dbo.t (id INT, v VARCHAR(2))")
    target.run("ALTER TABLE dbo.t SET ERROR_LOGGING = TRUE")
    assert target.value("INSERT INTO dbo.t VALUES (1, 'a'), (2, 'bb'), (3, 'long')") == 2
    assert target.value("UPDATE dbo.t SET v = v || 'x'") == 1
    assert target.rows("dbo.t") == [(1, "ax"), (2, "bb")]
    target.run("ALTER SESSION SET OPT_OUT_ERROR_LOGGING = TRUE")
    with pytest.raises(DatabaseError, match="too long"):
        target.run("INSERT INTO dbo.t VALUES (3, 'long')")


def test_a_session_that_is_open_may_not_see_fresh_ddl(edge, target):
    edge.account.ddl_lags = True
    earlier = Snowflake(**target.parameters)
    target.run("CREATE TABLE dbo.t (id INT)")
    later = Snowflake(**target.parameters)
    assert list(target.columns("dbo.t")) == list(later.columns("dbo.t")) == ["ID"]
    with pytest.raises(DatabaseError, match="does not exist"):
        earlier.columns("dbo.t")
    target.run("INSERT INTO dbo.t VALUES (1)")
    assert list(earlier.columns("dbo.t")) == ["ID"]
    earlier.close()
    later.close()
