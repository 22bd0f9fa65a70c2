"""Two drivers that share no code with piste's agree with the SQL Server stand-in."""

import ctypes
import subprocess
import sys
import threading
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import pytds
import pytest

from harness import servers
from harness.samples import TYPES
from harness.system import unpack_debian_packages, wait_for

# What a driver must make of the first sample of a type. Python's times end at microseconds.
EXPECTED = {
    "bit": False,
    "smallint": -32768,
    "bigint": -(2**63),
    "decimal(38,10)": Decimal("1234567890123456789.0123456789"),
    "money": Decimal("922337203685477.5807"),
    "real": 0.10000000149011612,
    "date": date(1, 1, 1),
    "time(3)": time(12, 34, 56, 789000),
    "smalldatetime": datetime(1900, 1, 1),
    "datetime": datetime(1753, 1, 1),
    "datetime2(6)": datetime(1, 1, 1, 0, 0, 0, 1),
    "datetimeoffset(7)": datetime(2024, 3, 1, 0, 30, 0, 123456, timezone(timedelta(minutes=345))),
    "char(5)": "ab   ",
    "nvarchar(40)": "日本語 😀",
    "nvarchar(max)": "ж" * 20000,
    "ntext": "old ж",
    "binary(4)": b"\x01\0\0\0",
    "image": b"\xde\xad\xbe\xef",
    "uniqueidentifier": UUID("00112233-4455-6677-8899-aabbccddeeff"),
    "xml": '<a b="1">ж</a>',
}


@pytest.fixture
def microsoft(tds):
    try:
        ctypes.CDLL("libltdl.so.7")
    except OSError:
        ctypes.CDLL(str(next(unpack_debian_packages("libltdl7").rglob("libltdl.so.7"))), ctypes.RTLD_GLOBAL)
    import mssql_python

    login = f"Server=127.0.0.1,{tds.port};Database=testDB;UID={servers.USER};PWD={servers.PASSWORD}"
    with mssql_python.connect(f"{login};Encrypt=yes;TrustServerCertificate=yes") as connection:
        yield connection


@pytest.mark.tls
def test_both_drivers_read_every_type_alike(source, microsoft):
    for kind, samples in [*TYPES.items(), ("sql_variant", ["42", "N'ж'", "1.5"])]:
        source.run(f"DROP TABLE IF EXISTS t; CREATE TABLE t (n int IDENTITY, v {kind} NULL)")
        for sample in [*samples, "NULL"]:
            source.run(f"INSERT t VALUES ({sample})")
        one = [value for (value,) in source.run("SELECT v FROM t ORDER BY n")]
        other = [row[0] for row in microsoft.cursor().execute("SELECT v FROM t ORDER BY n").fetchall()]
        microsoft.commit()
        assert (kind, other) == (kind, one)
        assert one[-1] is None and one[0] == EXPECTED.get(kind, one[0]) is not None


@pytest.mark.tls
def test_both_drivers_send_parameters_in_transactions(source, microsoft):
    kinds = [kind for kind in EXPECTED if kind not in ("ntext", "image", "xml", "date", "datetime2(6)")]
    values = [EXPECTED[kind] for kind in kinds]
    source.run(f"CREATE TABLE t ({', '.join(f'c{i} {kind}' for i, kind in enumerate(kinds))})")
    source.run(
        f"INSERT t VALUES ({', '.join(['%s'] * len(kinds))})",
        *(pytds.Binary(v) if isinstance(v, bytes) else v for v in values),
    )
    for end in (microsoft.rollback, microsoft.commit):
        microsoft.cursor().execute(f"INSERT t VALUES ({', '.join('?' * len(kinds))})", *values)
        assert source.value("SELECT COUNT(*) FROM t") == 1
        end()
    assert source.run("SELECT * FROM t") == [tuple(values)] * 2


@pytest.mark.parametrize(
    ("sql", "number"),
    [
        ("INSERT p (id, u) VALUES (5, 'x')", 544),
        ("INSERT p (u) VALUES ('b'), ('A ')", 2601),
        ("INSERT p (u) VALUES ('long')", 2628),
        ("INSERT c VALUES (1, 1)", 2627),
        ("INSERT c VALUES (2, 9)", 547),
        ("INSERT c VALUES (NULL, 1)", 515),
        ("DELETE p", 547),
        ("UPDATE p SET id = 2", 8102),
        ("SELECT nope FROM p", 207),
        ("SELECT u, COUNT(*) FROM p", 8120),
        ("SELECT CAST(256 AS tinyint)", 8115),
        ("SELECT 1 FROM p WHERE", 102),
        ("SELECT SOUNDEX('a')", 50001),
        ("EXEC sp_executesql N'BEGIN TRAN'", 266),
        ("EXEC sp_executesql N'CREATE TABLE #w (a int)'; SELECT * FROM #w", 208),
        ("SET TRANSACTION ISOLATION LEVEL SNAPSHOT; SELECT * FROM p", 3952),
    ],
)
def test_it_refuses_what_the_server_refuses(tds, source, sql, number):
    source.run("""CREATE TABLE p (id int IDENTITY PRIMARY KEY, u varchar(2)); CREATE UNIQUE INDEX pu ON p (u);
        CREATE TABLE c (id int PRIMARY KEY, p int REFERENCES p); INSERT p VALUES ('a'); INSERT c VALUES (1, 1)""")
    with pytest.raises(pytds.Error) as refusal:
        source.run(sql)
    assert refusal.value.number == number
    assert source.another().run("SELECT * FROM p JOIN c ON c.p = p.id") == [(1, "a", 1, 1)]


def test_writers_wait_only_for_each_others_rows(tds, source):
    source.run("CREATE TABLE t (id int PRIMARY KEY, v int); INSERT t VALUES (1, 0), (2, 0)")
    other = source.another()
    other.run("BEGIN TRAN; UPDATE t SET v += 1 WHERE id = 1")
    source.run("UPDATE t SET v += 10 WHERE id = 2")
    waiter = threading.Thread(target=source.run, args=["UPDATE t SET v += 10 WHERE id = 1"])
    waiter.start()
    wait_for(lambda: any(t.waiting_for for t in list(tds.server.store.transactions.values())), "a wait")
    other.run("COMMIT")
    waiter.join()
    assert source.rows("dbo.t") == [(1, 11), (2, 10)]


def test_change_rows_have_the_documented_form(tds, source):
    source.run("CREATE TABLE t (id int PRIMARY KEY, v int, lob varchar(max)); EXEC sys.sp_cdc_enable_db")
    source.run("EXEC sys.sp_cdc_stop_job; EXEC sys.sp_cdc_enable_table 'dbo', 't', NULL")
    source.run("INSERT t VALUES (1, 0, 'x'); UPDATE t SET v = 1; UPDATE t SET v = 1; UPDATE t SET id = 2")
    assert source.run(
        "SELECT sys.fn_cdc_get_max_lsn(), sys.fn_cdc_get_min_lsn('dbo_t'), sys.fn_cdc_get_min_lsn('x')"
    ) == [(None, None, bytes(10))]
    source.run("EXEC sys.sp_cdc_scan")
    assert source.run(
        "SELECT __$operation, __$update_mask, __$command_id, id, lob FROM cdc.dbo_t_CT ORDER BY __$start_lsn, 3, 1"
    ) == [
        (2, b"\x07", 1, 1, "x"),
        (3, b"\x02", 1, 1, None),
        (4, b"\x02", 1, 1, "x"),
        (1, b"\x07", 1, 1, "x"),
        (2, b"\x07", 2, 2, "x"),
    ]


def test_the_parser_that_checks_all_statements_can_fail(tmp_path):
    (tmp_path / "bad.sql").write_text("SELECT TOP (1) FROM t")
    command = [Path(sys.executable).with_name("maxdop"), "--parser-version", "2016", "--write", tmp_path]
    assert subprocess.run(command, capture_output=True).returncode != 0
