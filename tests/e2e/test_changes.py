"""Keys, order and transactions in the change stream."""

import random

import pytest

from harness.samples import numbers
from harness.system import wait_for

both_paths = pytest.mark.parametrize("bulkthreshold", [0, 1], ids=["inline", "files"])

# A table, its first rows, and changes that are each synced alone.
CASES = {
    "key change": ("id int PRIMARY KEY, v char(1)", "(1, 'a')", ["UPDATE dbo.t SET id = 2"]),
    "keys shift": (
        "id int PRIMARY KEY, v int",
        "(1, 1), (2, 2), (3, 3)",
        ["UPDATE dbo.t SET id = id + 1", "UPDATE dbo.t SET id = 6 - id"],
    ),
    "unique values swap": ("id int PRIMARY KEY, v int UNIQUE", "(1, 1), (2, 2)", ["UPDATE dbo.t SET v = 3 - v"]),
    "null in the key": (
        "a int, b int, v int, UNIQUE (a, b)",
        "(1, NULL, 0), (2, NULL, 0), (NULL, NULL, 0)",
        ["UPDATE dbo.t SET v = 1 WHERE a = 1", "DELETE dbo.t WHERE a IS NULL", "UPDATE dbo.t SET b = 5 WHERE a = 2"],
    ),
    "twins": (
        "v char(1), n int",
        "('p', NULL), ('p', NULL), ('p', NULL)",
        [
            "DELETE TOP (1) dbo.t",
            "UPDATE TOP (1) dbo.t SET n = 1; INSERT dbo.t VALUES ('p', 1), ('P', 1)",
            "DELETE TOP (2) dbo.t WHERE n = 1",
        ],
    ),
    "twins but for their offset": (
        "v datetimeoffset, n int",
        "('2024-01-01 12:00 +00:00', 1), ('2024-01-01 13:00 +01:00', 1)",
        ["DELETE dbo.t WHERE DATEPART(TZOFFSET, v) = 60"],
    ),
    "key changes only its case or padding": (
        "id varchar(5) PRIMARY KEY, v int",
        "('k', 1)",
        ["UPDATE dbo.t SET id = 'K'", "UPDATE dbo.t SET id = 'K '", "DELETE dbo.t; INSERT dbo.t VALUES ('k', 2)"],
    ),
    "key changes only its offset": (
        "id datetimeoffset PRIMARY KEY, v int",
        "('2024-01-01 12:00 +00:00', 1)",
        ["UPDATE dbo.t SET id = '2024-01-01 13:00 +01:00'"],
    ),
    "empty key": (
        "id varchar(5) PRIMARY KEY, v int",
        "('', 1), ('NULL', 2)",
        ["UPDATE dbo.t SET v = v + 1", "DELETE dbo.t WHERE id = ''"],
    ),
    "last version wins": (
        "id int PRIMARY KEY, v int",
        "(1, 0)",
        [
            "BEGIN TRAN; UPDATE dbo.t SET v = 1; UPDATE dbo.t SET v = 2; UPDATE dbo.t SET v = 3; INSERT dbo.t VALUES (2, 0); DELETE dbo.t WHERE id = 2; COMMIT"
        ],
    ),
    "only a key": (
        "a int, b uniqueidentifier, PRIMARY KEY (b, a)",
        "(1, NEWID()), (2, NEWID())",
        ["UPDATE dbo.t SET b = NEWID() WHERE a = 1"],
    ),
    "rollback": (
        "id int PRIMARY KEY, v int",
        "(1, 0)",
        ["BEGIN TRAN; DELETE dbo.t; ROLLBACK; INSERT dbo.t VALUES (2, 0)"],
    ),
}


@pytest.mark.slow
@both_paths
def test_awkward_changes(pipe, bulkthreshold):
    tables = {f"dbo.[{name}]": case for name, case in CASES.items()}
    for table, (columns, rows, _) in tables.items():
        pipe.source.run(f"CREATE TABLE {table} ({columns}); INSERT {table} VALUES {rows}")
    pipe.prepare(bulkthreshold=bulkthreshold)
    for step in range(4):
        assert "exceptions table" not in pipe.sync()
        pipe.assert_equal(*(f"dbo.{name}" for name in CASES))
        for table, (_, _, changes) in tables.items():
            for change in changes[step : step + 1]:
                pipe.source.run(change.replace("dbo.t", table))


def test_a_primary_key_wins_over_a_unique_one(pipe):
    pipe.source.run("CREATE TABLE dbo.t (u int NOT NULL UNIQUE, id int PRIMARY KEY)")
    pipe.prepare()
    pipe.home.once("capture")
    assert pipe.home.dump("tables")[0]["defined"][0]["table"]["key"] == [1]


@pytest.mark.slow
def test_a_case_blind_target_key_is_refused_before_loading(pipe):
    pipe.source.run(
        "CREATE TABLE dbo.t (id varchar(5) COLLATE Latin1_General_BIN2 PRIMARY KEY); INSERT dbo.t VALUES ('k'), ('K')"
    )
    pipe.target.run("CREATE TABLE dbo.t (id VARCHAR(5) COLLATE 'en-ci')")
    pipe.prepare()
    pipe.home.once("capture")
    assert "different keys would pass for one" in pipe.home.once("apply", code=78)
    assert pipe.target.rows("dbo.t") == []


@pytest.mark.slow
def test_the_trail_has_whole_transactions_in_commit_order(pipe):
    source, other = pipe.source, pipe.source.another()
    source.run("CREATE TABLE dbo.a (id int PRIMARY KEY); CREATE TABLE dbo.b (id int PRIMARY KEY)")
    pipe.prepare()
    pipe.home.once("capture")
    other.run("BEGIN TRAN; INSERT dbo.b VALUES (1); INSERT dbo.a VALUES (2)")
    source.run("INSERT dbo.a VALUES (3)")
    pipe.home.once("capture")
    assert [change["row"]["id"] for change in pipe.home.dump("change")] == [3]
    other.run("INSERT dbo.b VALUES (4); COMMIT")
    pipe.home.once("capture")
    changes = pipe.home.dump("change")
    assert [(change["table"], change["row"]["id"]) for change in changes] == [
        ("dbo.a", 3),
        ("dbo.b", 1),
        ("dbo.a", 2),
        ("dbo.b", 4),
    ]
    assert changes[0]["position"] < changes[1]["position"] == changes[3]["position"]


@pytest.mark.slow
def test_a_transaction_larger_than_every_limit_commits_as_one(pipe, edge):
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY, v varchar(max)); CREATE TABLE dbo.u (id int PRIMARY KEY)")
    pipe.prepare({"segmentbytes": 4096}, readbytes=1000, maxtxbytes=100_000, flushbytes=0)
    pipe.sync()
    pipe.source.run(f"""BEGIN TRAN; INSERT dbo.t SELECT n, REPLICATE(CAST(NEWID() AS char(36)), 30) FROM {numbers(3000)};
        INSERT dbo.u VALUES (1); UPDATE dbo.t SET id = id + 1; DELETE dbo.t WHERE id % 3 = 0; COMMIT""")
    seen = set()
    edge.after = lambda sql: seen.add(pipe.target.run("SELECT (SELECT COUNT(*) FROM dbo.t), COUNT(*) FROM dbo.u")[0])
    edge.statements.clear()
    pipe.sync()
    assert seen == {(0, 0), (2000, 1)}
    assert sum("FROM '@" in sql for sql, _ in edge.statements) > 2
    pipe.assert_equal("dbo.t", "dbo.u")


def random_transaction(rng):
    id, other, value = rng.randrange(40), rng.randrange(40), rng.randrange(3)
    changes = [
        f"IF NOT EXISTS (SELECT 1 FROM dbo.t WHERE id = {id}) INSERT dbo.t VALUES ({id}, {value})",
        f"UPDATE dbo.t SET v = v + 1 WHERE id BETWEEN {id} AND {other}",
        f"IF NOT EXISTS (SELECT 1 FROM dbo.t WHERE id = {other}) UPDATE dbo.t SET id = {other} WHERE id = {id}",
        f"DELETE dbo.t WHERE id = {id}",
        f"INSERT dbo.log VALUES ({value}), ({value})",
        f"DELETE TOP (1) dbo.log WHERE v = {value}",
        f"UPDATE TOP (1) dbo.log SET v = {value}",
    ]
    transfer = f"UPDATE dbo.account SET balance = balance + {other} WHERE id = 1; UPDATE dbo.bank SET balance = balance - {other}"
    return f"BEGIN TRAN; {'; '.join(rng.sample(changes, 3))}; {transfer}; COMMIT"


@pytest.mark.slow
def test_kills_under_a_random_workload_lose_and_double_nothing(pipe):
    rng = random.Random(1)
    pipe.source.run("""CREATE TABLE dbo.t (id int PRIMARY KEY, v int); CREATE TABLE dbo.log (v int);
        CREATE TABLE dbo.account (id int PRIMARY KEY, balance int); CREATE TABLE dbo.bank (balance int);
        INSERT dbo.account VALUES (1, 0); INSERT dbo.bank VALUES (0)""")
    tuning = {
        "bulkthreshold": rng.choice([0, 1, 10]),
        "readbytes": rng.choice([1, 2000]),
        "flushbytes": rng.choice([3000, 10**6]),
    }
    pipe.prepare({"segmentbytes": 2048, "poolingdelay": 0.02}, **tuning)
    pipe.sync()
    workers = {kind: pipe.home.start(kind) for kind in ("capture", "apply")}
    for _ in range(12):
        before = pipe.home.status("apply")["sequence"]

        def work_until_it_shows(before=before):
            for _ in range(4):
                pipe.source.run(random_transaction(rng))
            return pipe.home.status("apply")["sequence"] != before

        wait_for(work_until_it_shows, "the apply to move")
        kind = rng.choice(list(workers))
        workers[kind].kill()
        assert pipe.target.value("SELECT (SELECT SUM(balance) FROM dbo.account) + SUM(balance) FROM dbo.bank") == 0
        workers[kind] = pipe.home.start(kind)
    for worker in workers.values():
        worker.kill()
    pipe.sync()
    pipe.assert_equal("dbo.t", "dbo.log", "dbo.account", "dbo.bank")
    assert pipe.exceptions() == []


@pytest.mark.slow
def test_names_and_values_stay_text(pipe):
    table, column = 'dbo.it\'s "a"]; --x', 'a "b"]\'; DROP --'
    pipe.source.run(
        'CREATE TABLE dbo.[it\'s "a"]]; --x] ([select] nvarchar(30) PRIMARY KEY, [a "b"]]\'; DROP --] int, [größe] int)'
    )
    pipe.prepare()
    for value in ("N'''); DELETE --\\'", "N'$1 ?'"):
        pipe.source.run(
            f'INSERT dbo.[it\'s "a"]]; --x] VALUES ({value}, 1, 1); UPDATE dbo.[it\'s "a"]]; --x] SET [größe] += 1'
        )
        pipe.sync()
    assert list(pipe.target.columns(table)) == ["SELECT", column, "größe"]
    pipe.assert_equal(table)


@pytest.mark.slow
def test_identifiers_can_be_preserved(pipe):
    pipe.source.run("CREATE TABLE dbo.Orders (OrderId int PRIMARY KEY); INSERT dbo.Orders VALUES (1)")
    pipe.target.run("DROP SCHEMA dbo")
    pipe.target.run('CREATE SCHEMA "dbo"')
    pipe.prepare(identifiers="preserve")
    pipe.sync()
    assert pipe.target.run('SELECT "OrderId" FROM "dbo"."Orders"') == [(1,)]


@pytest.mark.slow
def test_rows_that_someone_else_changed_are_fixed_and_reported(simple):
    simple.target.run("DELETE FROM dbo.t")
    simple.source.run("UPDATE dbo.t SET v = 'b'")
    assert "dbo.t, row id=1: the row to update is missing" in simple.sync()
    simple.assert_equal()
