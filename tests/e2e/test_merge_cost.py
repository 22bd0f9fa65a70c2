"""What merges and views read, and that they stay right while rows arrive."""

import itertools
from collections import Counter

import pytest

from harness.matrix import on
from harness.merging import DEFINITION, UNCHANGED, Merging
from standins.snowflake import definitions, scripting
from standins.snowflake.errors import Refusal
from standins.snowflake.pruning import rows_read
from standins.snowflake.results import Result
from standins.snowflake.session import Session


@pytest.fixture
def m(home, target, snowflake_standin):
    return Merging(home, target)


@pytest.fixture
def before_statement(monkeypatch):
    """Takes a function that gets the session and each statement of a merge's script, before that runs."""
    run = scripting.run_statement

    def watch(function):
        def watched(session, sql):
            function(session, sql)
            return run(session, sql)

        monkeypatch.setattr(scripting, "run_statement", watched)

    return watch


@pytest.fixture
def reads(edge, before_statement):
    """Gives the rows, by table, that a read of the view takes and that the next merge takes."""

    def measure(m, table):
        session, of_merge = Session(edge.account, m.database, "DBO", {}), Counter()
        of_view = rows_read(session, f"SELECT * FROM {table}_view")
        session.close()

        def count(session, sql):
            if sql.startswith(("SELECT", "MERGE")):
                of_merge.update(rows_read(session, sql))

        before_statement(count)
        m.call("merge")
        before_statement(lambda *_: None)
        return of_view, of_merge

    return measure


@pytest.mark.slow
@on("postgres-snowflake")
def test_what_is_read_for_an_apply_does_not_grow_with_history(pipe, reads):
    pipe.create("dbo.t", "id int PRIMARY KEY, n int")
    pipe.prepare(applymode="staging")
    m, found = Merging(pipe.home, pipe.target), []
    for first, last in ((1, 100), (101, 5000)):
        pipe.source.run(f"INSERT INTO dbo.t SELECT n, 0 FROM generate_series({first}, {last}) AS n")
        pipe.source.run(f"DELETE FROM dbo.t WHERE id >= {first} AND id % 10 = 0")
        pipe.sync()
        m.call("merge")
        pipe.source.run(f"UPDATE dbo.t SET n = 1 WHERE id BETWEEN {first} AND {first + 4}")
        pipe.sync()
        of_view, of_merge = reads(m, "t")
        found.append((of_view["T"], of_merge))
    assert found == [(5, {"T_STREAM": 5, "T": 10, "T_MERGE": 10})] * 2
    assert m.rows("t_merge", "id", "n") == pipe.source.rows("dbo.t")


@pytest.mark.slow
@pytest.mark.parametrize(("delete_type", "staging_rows"), [("hard", 2), ("soft", 0)])
def test_what_a_merge_reads_for_another_writer_does_not_grow_with_history(m, reads, delete_type, staging_rows):
    m.create(delete_type=delete_type)
    for first, last, second in ((0, 10, 1), (10, 300, 3)):
        m.stage(*((id, "old", second, "ID"[id % 10 == 9]) for id in range(first, last)))
        m.call("merge")
        m.stage((first, "new", second + 1, "U"), (first + 1, None, second + 1, "D"))
        of_view, of_merge = reads(m, "t")
        assert (of_merge["T"], of_merge["T_MERGE"]) == (staging_rows, 4)
        if delete_type == "soft":
            assert of_view["T"] == 2


@pytest.mark.slow
def test_the_view_of_an_apply_needs_no_stream_and_keeps_its_grants(m, edge, snowflake_standin):
    m.create_as_apply()
    m.append(("I", None, 1, 1, "a"), ("I", None, 2, 2, "b"))
    m.look()
    view = edge.account.tables[(m.database, "DBO", "A_VIEW")]
    m.append(("U", 1, 3, 3, UNCHANGED))
    m.call("merge")
    # A view that is replaced loses its policies and tags.
    assert edge.account.tables[(m.database, "DBO", "A_VIEW")] is view
    m.call("suspend-merge")
    m.append(("D", None, 2, None, None))
    snowflake_standin.scheduler.advance(days=30)
    assert m.rows("a_view") == [(3, "a")]


@pytest.mark.slow
def test_dropped_views_stay_dropped_through_a_merge(m):
    m.create_as_apply()
    m.look()
    m.call("drop-views")
    m.append(("I", None, 1, 1, "a"))
    m.call("merge")
    assert m.names("VIEWS") == []
    m.call("deploy")
    assert (m.rows("a_view"), m.rows("A_VIEW$PENDING")) == ([(1, "a")], [])


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["apply", "external"])
def test_the_view_is_current_at_every_step_of_a_merge_under_which_rows_arrive(m, before_statement, writer):
    def write(operation, id):
        if writer == "apply":
            m.append((operation, id if operation == "U" else None, id, 0, operation), table="t")
        else:
            m.stage((id, operation, 1 + (operation == "U"), operation))
        expected[id] = operation

    def write_and_read(*_):
        write("U", next(ids))
        stale.extend([expected.copy()] * (m.rows("t_view") != sorted(expected.items())))

    expected, stale, ids = {}, [], itertools.count()
    m.create_as_apply("t") if writer == "apply" else m.create()
    m.look()
    for id in range(16):
        write("I", id)
    m.call("merge")
    write("U", next(ids))
    before_statement(write_and_read)
    m.call("merge")
    before_statement(lambda *_: None)
    assert next(ids) > 5 and not stale
    m.call("merge")
    assert m.rows("t_merge") == m.rows("t_view") == sorted(expected.items())


@pytest.mark.slow
@pytest.mark.parametrize("step", ["MERGE", "COMMIT", "EXECUTE IMMEDIATE 'CREATE"])
def test_a_merge_that_is_cut_short_loses_nothing(m, before_statement, step):
    def cancel(_, sql):
        if sql.startswith(step):
            raise Refusal("000604", "SQL execution canceled", "57014")

    m.create_as_apply()
    m.append(("I", None, 1, 1, "a"), ("I", None, 2, 2, "b"))
    m.look()
    m.append(("U", 1, 3, 3, UNCHANGED), ("D", None, 2, None, None))
    before_statement(cancel)
    m.call("merge", code=75)
    assert m.rows("a_view") == [(3, "a")]
    before_statement(lambda *_: None)
    m.append(("U", 3, 4, 4, UNCHANGED))
    m.call("merge")
    assert (m.rows("a_merge"), m.rows("A_VIEW$PENDING")) == ([(4, "a")], [])


@pytest.mark.slow
def test_keys_of_any_type_and_null_keys_find_their_rows(m):
    types = {"d": "date", "s": "varchar(9)", "w": "timestamp_ntz(9)", "b": "boolean"}
    m.snowflake.run(
        f"CREATE TABLE dbo.t ({', '.join(f'{name} {kind}' for name, kind in types.items())}, v int, "
        "glchangetime int, gldelflag varchar, UNIQUE (d, s, w, b))"
    )
    keys = ["'2020-01-01', 'it''s;', '2020-01-01 00:00:00.123456789'::timestamp_ntz(9), TRUE", "NULL, NULL, NULL, NULL"]
    for v, key in enumerate(keys * 2):
        m.snowflake.run(f"INSERT INTO dbo.t SELECT {key}, {v}, {v}, 'U'")
        m.call("merge")
    assert m.rows("t_merge", "v") == [(2,), (3,)]


@pytest.mark.slow
def test_rejected_rows_are_added_up_until_a_deploy_counts_them_again(m):
    m.create()
    for id, flag, total in ((1, "X", 1), (2, "I", 1), (3, "X", 2)):
        m.stage((id, "a", 1, flag))
        assert f"{total} rows of" in m.call("merge", code=65)
    m.snowflake.run("DELETE FROM dbo.t WHERE id = 1")
    m.call("deploy")
    assert "1 rows of" in m.call("merge", code=65)


@pytest.mark.slow
def test_a_late_row_does_not_undo_a_delete_from_before_deletes_were_soft(m):
    m.create()
    m.stage((1, "a", 1, "I"), (1, None, 3, "D"))
    m.call("merge")
    m.set(delete_type="soft")
    m.call("deploy")
    m.stage((1, "late", 2, "U"))
    assert m.rows("t_view") == []


@pytest.fixture
def time_travel(monkeypatch):
    """The days of Time Travel that SHOW TABLES gives for every table."""
    show, kept = definitions.show, {"days": 1}

    def with_retention(session, what, *more):
        listing = show(session, what, *more)
        if what != "TABLES":
            return listing
        names = ",".join(name for name, _ in listing.columns)
        return Result.of(f"{names},retention_time", [[*row, str(kept["days"])] for row in listing.rows])

    monkeypatch.setattr(definitions, "show", with_retention)
    return kept


@pytest.mark.slow
def test_a_new_table_whose_view_would_outrun_time_travel_is_refused(m, time_travel):
    m.set(merge_schedule_time=25)
    assert "DATA_RETENTION_TIME_IN_DAYS to at least 2" in m.call("create-table", "t", DEFINITION, code=78)
    assert m.names("TABLES") == []
    m.snowflake.run("CREATE TABLE dbo.t (id int PRIMARY KEY, glchangetime int, gldelflag varchar)")
    m.create_as_apply()
    assert "view of DWH.DBO.T fails" in m.look(code=78)["problems"][0]
    assert m.names("TASKS") == ["A_TASK"]
    time_travel["days"] = 2
    assert (m.look()["notices"], m.names("TASKS")) == ([], ["A_TASK", "T_TASK"])


@pytest.mark.slow
def test_a_running_table_whose_view_would_outrun_time_travel_gets_a_warning(m, time_travel):
    m.create(merge_schedule_time=24)
    assert m.look()["notices"] == []
    m.set(merge_schedule_time=48)
    for verb in ("alter-merge-schedule", "deploy"):
        m.call(verb)
        assert "at least 2" in m.home.last_stderr
    time_travel["days"] = 0
    m.stage((1, "a", 1, "I"))
    m.call("merge")
    assert "Time Travel of 0 days" in m.look()["notices"][0] and m.rows("t_merge") == [(1, "a")]
