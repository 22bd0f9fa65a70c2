"""Each tuning parameter has its effect, none changes the result, and awkward changes stay in bulk."""

import random
import re

import pytest

from harness.matrix import cases, every_database, every_pair, every_target, on, postgres
from harness.pipeline import Pipeline
from harness.workload import TABLES, TOTAL, Changes
from standins.snowflake.errors import Refusal


def statements(pipe, *starts):
    """What one run of the apply sends. Values are logged only at the highest levels."""
    pipe.alter("apply", debuglevel=14)
    pipe.home.once("capture")
    sent = [line.partition(" TRACE ")[2] for line in pipe.home.once("apply").splitlines()]
    return [sql for sql in sent if sql and (not starts or any(start in sql for start in starts))]


@pytest.mark.slow
@every_pair
def test_random_workloads_under_random_tuning(pipe):
    rng = random.Random(f"{pipe.source.kind} {pipe.target.kind}")
    changes = Changes(pipe, rng.randrange(1000))
    changes.run(8)
    pipe.prepare()
    keyed = "DBO.KEYED" if pipe.target.kind == "snowflake" else "dbo.keyed"
    for batchmode in rng.sample([0, 1, 2], 3):
        tuning = {
            "bulkthreshold": [0, 1, 3, 10],
            "chunkrows": [1, 3, 5000],
            "chunkbytes": [1, 500, 128000],
            "readbytes": [1, 2000, 5242880],
            "flushbytes": [0, 3000, 10**7],
            "mergetables": ["", keyed],
        }
        pipe.alter("apply", batchmode=batchmode, **{name: rng.choice(values) for name, values in tuning.items()})
        pipe.sync()
        pipe.assert_equal(*TABLES)
        changes.run(12 if batchmode == 2 or pipe.target.kind == "postgres" else 4)
        pipe.sync()
    pipe.assert_equal(*TABLES)
    assert (pipe.target.value(TOTAL), pipe.exceptions()) == (0, [])


@pytest.mark.slow
@postgres
def test_a_batch_of_many_read_cycles(pipe):
    """All but the first stay on disk, and are read latest first."""
    changes = Changes(pipe, 5)
    pipe.create("dbo.bulk", "id int PRIMARY KEY, v int")
    pipe.prepare({"segmentbytes": 4096}, readbytes=20_000)
    pipe.sync()
    for step in range(8):
        pipe.source.run(f"""INSERT INTO dbo.bulk SELECT n, {step} FROM generate_series({40 * step}, {40 * step + 299}) n
            ON CONFLICT (id) DO UPDATE SET v = {step}; DELETE FROM dbo.bulk WHERE id % 9 = {step}""")
        changes.run(3)
        pipe.home.once("capture")
    pipe.home.once("apply")
    pipe.assert_equal("dbo.bulk", *TABLES)
    assert pipe.exceptions() == []


@postgres
@pytest.mark.parametrize(("batchmode", "commits", "updates"), [(0, 3, 3), (1, 1, 3), (2, 1, 1)])
def test_batchmode(simple, batchmode, commits, updates):
    simple.target.run("""CREATE TABLE public.seen (xid xid8 DEFAULT pg_current_xact_id());
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.seen DEFAULT VALUES; RETURN new; END';
        CREATE TRIGGER noted AFTER UPDATE ON dbo.t FOR EACH ROW EXECUTE FUNCTION note(); ALTER TABLE dbo.t ENABLE ALWAYS TRIGGER noted""")
    simple.alter("apply", batchmode=batchmode)
    for value in "xyz":
        simple.source.run(f"UPDATE dbo.t SET v = '{value}'")
    simple.sync()
    assert simple.target.run("SELECT count(DISTINCT xid), count(*) FROM public.seen") == [(commits, updates)]


@cases(
    "limit, count",
    ("postgres-postgres", {}, 1),
    ("postgres-postgres", {"chunkrows": 4}, 3),
    ("postgres-postgres", {"chunkbytes": 1}, 12),
    ("postgres-mssql", {"chunkrows": 4}, 3),
    ("postgres-mssql", {"chunkbytes": 1}, 12),
    ("postgres-snowflake", {"chunkrows": 4}, 3),
    ("postgres-snowflake", {"chunkbytes": 1}, 12),
)
def test_chunks_bound_inline_values(simple, limit, count):
    simple.alter("apply", bulkthreshold=0, **limit)
    simple.source.run("INSERT INTO dbo.t SELECT n, 'v' FROM generate_series(2, 13) n")
    assert len([sql for sql in statements(simple, "VALUES") if "piste." not in sql and "INSERT" in sql]) == count
    assert simple.home.status("apply")["tables"]["dbo.t"] == {
        "bulk": 0,
        "row_by_row": 12,
        "fallbacks": {"bulkthreshold=0": 12},
    }
    simple.assert_equal()


@pytest.mark.slow
@postgres
@pytest.mark.parametrize(("maxtxbytes", "parts"), [(0, False), (100_000, True)])
def test_a_large_transaction_goes_in_parts_and_commits_as_one(simple, maxtxbytes, parts):
    simple.alter("apply", maxtxbytes=maxtxbytes)
    simple.source.run("INSERT INTO dbo.t SELECT n, md5(n::text) FROM generate_series(2, 60000) n")
    assert (len(statements(simple, "COPY")) > 1) == parts
    assert simple.target.run("SELECT count(*), count(DISTINCT xmin::text) FROM dbo.t WHERE id > 1") == [(59999, 1)]


@pytest.mark.slow
@every_database
def test_only_maxtxbytes_sends_rows_that_a_large_transaction_deletes_again(pipe):
    changes = Changes(pipe, seed=1)
    pipe.prepare()
    pipe.sync()
    for maxtxbytes in (0, 5000):
        pipe.alter("apply", maxtxbytes=maxtxbytes)
        changes.run_large()
        pipe.source.run("INSERT INTO dbo.twins VALUES (1, 'later')")
        writes = [sql for sql in statements(pipe, "INSERT", "COPY", "DELETE", "MERGE") if "keyed" in sql.lower()]
        assert bool(writes) == bool(maxtxbytes)
        pipe.assert_equal(*TABLES)
    assert pipe.exceptions() == []


@pytest.mark.slow
@on("postgres-snowflake")
def test_what_follows_a_large_transaction_may_write_other_tables(pipe, edge):
    """Snowflake makes its work tables when a transaction begins, and dbo.other needs one of its own."""
    pipe.create("dbo.t", "id int PRIMARY KEY, v text")
    pipe.create("dbo.other", "id bigint PRIMARY KEY, day date")
    pipe.source.run("INSERT INTO dbo.other SELECT generate_series(1, 30)")
    pipe.prepare(maxtxbytes=100_000)
    pipe.sync()
    pipe.source.run("INSERT INTO dbo.t SELECT n, repeat('x', 30000) FROM generate_series(1, 100) n")
    # So that the update is not in the same frame of the trail.
    pipe.home.once("capture")
    pipe.source.run("UPDATE dbo.other SET day = '2024-01-01'")
    pipe.sync()
    assert sum(sql.startswith('COPY INTO "DWH"."DBO"."T"') for sql, _ in edge.statements) > 1, "it went in one part"
    pipe.assert_equal("dbo.t", "dbo.other")
    assert pipe.exceptions() == []


@pytest.mark.slow
@postgres
def test_row_values_are_logged_only_at_the_highest_levels(simple):
    logs = []
    for level in (0, 1, 13, 14):
        simple.alter("apply", debuglevel=level)
        simple.alter("capture", debuglevel=level)
        simple.source.run(f"UPDATE dbo.t SET v = 'private {level}'")
        logs.append(simple.sync())
    assert ["private" in log for log in logs] == [False, False, False, True]
    assert [" DEBUG " in log for log in logs] == [False, True, True, True]
    assert not any(simple.source.parameters["password"] in log for log in logs)


@every_target
def test_mergetables_turns_inserts_into_upserts(simple):
    name = "DBO.T" if simple.target.kind == "snowflake" else "dbo.t"
    assert f"did you mean {name}?" in simple.alter("apply", mergetables=name.swapcase())
    simple.alter("apply", mergetables=name, oninsertconflict="stop")
    simple.target.run("INSERT INTO dbo.t VALUES (2, 'theirs')")
    simple.source.run("INSERT INTO dbo.t VALUES (2, 'ours')")
    simple.sync()
    simple.assert_equal()
    assert simple.exceptions() == []


@postgres
def test_mergetables_turns_load_rows_into_upserts(pipe):
    for table in ("dbo.t", "dbo.plain"):
        pipe.create(table, "id int PRIMARY KEY")
        pipe.source.run(f"INSERT INTO {table} SELECT generate_series(1, 100)")
    pipe.prepare(mergetables="dbo.t", debuglevel=15)
    assert re.findall(r'COPY "dbo"."(\w+)"', pipe.sync()) == ["plain"]
    pipe.assert_equal("dbo.t", "dbo.plain")


@postgres
def test_mergetables_refuses_a_keyless_table(pipe):
    pipe.create("dbo.t", "v int", keyless=True)
    pipe.prepare()
    pipe.sync()
    assert "dbo.t has no key to merge by" in pipe.home.piste("alter process=apply id=1 mergetables=dbo.t", code=78)


WIDE = ", ".join(f"c{n} int" for n in range(300))
# Each case's columns besides id and n, and the change that it makes to every row.
AWKWARD = {
    "no key": ("id int, n int", "n = n + 1"),
    "large objects": ("id int PRIMARY KEY, n int, v LONG", "v = 'changed'"),
    "changed key": ("id int PRIMARY KEY, n int", "id = -id"),
    "very wide": (f"id int PRIMARY KEY, n int, {WIDE}", "c299 = id"),
    "null in the key": ("id int, n int, part int, UNIQUE (id, part)", "n = n + 1"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", AWKWARD)
@pytest.mark.parametrize("target", ["snowflake", "mssql", "postgres"], indirect=True)
def test_awkward_changes_cost_as_many_statements_for_1000_rows_as_for_100(new_database, target, home, case):
    # Only SQL Server has a key that allows NULL.
    pipe = Pipeline(home, new_database("mssql" if "null" in case else "postgres", "tds"), target)
    columns, change = AWKWARD[case]
    pipe.create("dbo.t", columns, keyless="KEY" not in columns)
    pipe.source.run(f"INSERT INTO dbo.t (id, n) SELECT n, 0 FROM {pipe.source.numbers(1100)}")
    # Rows that went inline would then take more statements.
    pipe.prepare(readbytes=10**9, chunkrows=99)
    pipe.sync()
    counts = []
    for condition in ("id <= 100", "id > 100"):
        pipe.source.run(f"UPDATE dbo.t SET {change} WHERE {condition}")
        counts.append(len(statements(pipe)))
    # PostgreSQL takes many new rows with a COPY of their own.
    assert counts[1] - counts[0] in ((0, 1) if target.kind == "postgres" else (0,))
    names = ["id", "n", change.split()[0]]
    assert pipe.target.rows("dbo.t", *names) == pipe.source.rows("dbo.t", *names)
    assert pipe.home.status("apply")["tables"]["dbo.t"]["row_by_row"] == 0


@pytest.mark.slow
@on("postgres-snowflake")
def test_200_tables_with_three_changes_cost_about_a_statement_each(pipe, edge):
    tables = [f"dbo.t{n}" for n in range(200)]
    for table in tables:
        pipe.source.run(f"CREATE TABLE {table} (id int PRIMARY KEY, v int)")
    pipe.prepare({"loadinclude": ""})
    pipe.sync()
    pipe.source.run(
        "; ".join(f"INSERT INTO {t} VALUES (1, 0), (2, 0); UPDATE {t} SET v = 1 WHERE id = 1" for t in tables)
    )
    edge.statements.clear()
    pipe.sync()
    assert len(edge.statements) < 225
    pipe.assert_equal(tables[0], tables[-1])


@on("postgres-snowflake")
def test_a_stage_that_cannot_be_used_falls_back_and_says_why(simple, edge):
    def refuse_uploads(sql):
        if sql.startswith("PUT"):
            raise Refusal("003001", "Insufficient privileges to operate on stage 'FILES'", "42501")

    edge.before = refuse_uploads
    simple.alter("apply", bulkthreshold=10)
    simple.source.run("INSERT INTO dbo.t SELECT n, 'v' FROM generate_series(2, 101) n")
    assert "going row by row" in simple.sync()
    assert "100 row by row (cannot upload to the stage" in simple.home.piste("status")
    simple.assert_equal()
