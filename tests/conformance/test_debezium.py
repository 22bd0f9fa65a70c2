"""Debezium's SQL Server connector reads the stand-in, and sees the changes that piste's trail has."""

import pytest

from harness.debezium import SqlServerConnector
from harness.matrix import on

LARGE = "REPLICATE(CAST('x' AS nvarchar(max)), 9000)"
WORKLOAD = [
    f"INSERT dbo.keyed VALUES (2, 20, {LARGE}), (3, 30, NULL); INSERT dbo.keyless VALUES (2, 'b'), (2, 'b')",
    "UPDATE dbo.keyed SET n = n + 1",
    f"UPDATE dbo.keyed SET body = 'y' + {LARGE} WHERE id = 2",
    "UPDATE dbo.keyed SET id = 9 WHERE id = 3",
    "UPDATE dbo.keyless SET v = 'c' WHERE id = 2; DELETE TOP (1) dbo.keyless WHERE id = 2",
    "BEGIN TRAN; INSERT dbo.keyless VALUES (3, NULL); DELETE dbo.keyed WHERE id = 2; INSERT dbo.keyless VALUES (4, 'd'); COMMIT",
]


def debezium_changes(events):
    def change(event):
        source = event["source"]
        operation = {"c": "insert", "u": "update", "d": "delete"}[event["op"]]
        return (
            source["commit_lsn"].replace(":", ""),
            f"dbo.{source['table']}",
            operation,
            event["after"] or event["before"],
        )

    return [change(event) for event in events if event["op"] != "r"]


def trail_changes(home):
    changes = [change for change in home.dump("change") if change["op"] != "before"]
    return [(change["position"][2:].lower(), change["table"], change["op"], change["row"]) for change in changes]


@pytest.mark.short
@on("mssql-mssql")
def test_debezium_and_the_trail_agree(pipe, tds, tmp_path, request):
    source, home = pipe.source, pipe.home
    source.run(
        "CREATE TABLE dbo.keyed (id int PRIMARY KEY, n int, body nvarchar(max)); INSERT dbo.keyed VALUES (1, 10, 'a')"
    )
    source.run("CREATE TABLE dbo.keyless (id int, v varchar(5)); INSERT dbo.keyless VALUES (1, 'a')")
    source.run("EXEC sys.sp_cdc_enable_db")
    for table in ("keyed", "keyless"):
        source.run(f"EXEC sys.sp_cdc_enable_table 'dbo', '{table}', NULL")
    pipe.prepare({"ddlinclude": "dbo.%"}, cleanuptrail=-1)
    pipe.sync()
    debezium = SqlServerConnector(tmp_path / "debezium", source.parameters)
    request.addfinalizer(debezium.stop)
    debezium.wait_for_row("keyed", 1), debezium.wait_for_row("keyless", 1)
    assert sorted(str(event["after"]) for event in debezium.events()) == sorted(
        str(line["row"]) for line in home.dump("load_row")
    )

    for sql in WORKLOAD:
        source.run(sql)
    debezium.wait_for_row("keyless", 4)
    source.run("ALTER TABLE dbo.keyed ADD added int; EXEC sys.sp_cdc_enable_table 'dbo', 'keyed', NULL, 'keyed_2'")
    pipe.sync()
    source.run(
        "INSERT dbo.keyed VALUES (5, 50, 'e', 55); UPDATE dbo.keyed SET added = 1 WHERE id = 1; INSERT dbo.keyless VALUES (5, 'e')"
    )
    debezium.wait_for_row("keyless", 5)
    pipe.sync()

    expected = debezium_changes(debezium.events())
    assert len(expected) == 19 and expected[-2][3]["added"] == 1
    assert trail_changes(home) == expected
    pipe.assert_equal("dbo.keyed", "dbo.keyless")
