"""What the view and the merge table hold: against a plain model, and against the source behind an apply."""

import random

import pytest
import snowflake.connector

from harness.matrix import cases, on
from harness.merging import UNCHANGED, Merging
from harness.pipeline import Pipeline
from harness.workload import Changes

SETTINGS = {
    "hard": {},
    "soft": {"delete_type": "soft"},
    "soft shown": {"delete_type": "soft", "show_soft_deletes": True, "update_entire_line": False},
    "soft entire line": {"delete_type": "soft", "show_soft_deletes": True, "update_entire_line": True},
    "cluster": {"cluster_delete": True},
    "cluster soft": {"cluster_delete": True, "delete_type": "soft", "update_entire_line": False},
}


def merged_by_model(table, staged, fresh, settings):
    """`table` maps each key to (second, is a delete, value)."""

    def rank(row):
        return row[0], row[1], row[2] is not None, row[2] or ""

    table, keeps_values = dict(table), not settings.get("update_entire_line", True)
    for key in {row[:2] for row in fresh}:
        # A delete is remembered for as long as it is in staging.
        oldest = min(row[3] for row in fresh)
        rows = fresh + [row for row in staged if row[4] == "D" and row[3] >= oldest]
        events = [(second, flag == "D", value, False) for *own, value, second, flag in rows if tuple(own) == key]
        events = [
            (second, gone, None if gone and keeps_values else value, gone and keeps_values)
            for second, gone, value, _ in events
        ]
        events += [(*table[key], False)] if key in table else []
        best = {event[:2]: event for event in sorted(events, key=lambda event: (rank(event), not event[3]))}
        value = None
        for second, gone, own, inherits in best.values():
            value = value if inherits else own
            table[key] = (second, gone, value)
    if settings.get("cluster_delete"):
        newest = {cluster: max(row[3] for row in staged if row[0] == cluster) for cluster, _ in table}
        table = {key: row for key, row in table.items() if row[0] == newest[key[0]]}
    return {key: row for key, row in table.items() if not row[1] or settings.get("delete_type") == "soft"}


@pytest.mark.slow
@pytest.mark.parametrize("case", SETTINGS)
def test_view_and_merge_table_follow_a_plain_model(home, target, case):
    m, rng, settings = Merging(home, target), random.Random(case), SETTINGS[case]
    m.set("APP", preview_update_entire_line=True, preview_cluster_delete=True)
    fields = [
        {"fieldname": "c", "type": "int", "key": True, "cluster": True},
        {"fieldname": "id", "type": "int", "key": True},
    ]
    m.create("t", [*fields, {"fieldname": "v", "type": "text"}], **{"cluster_delete": False} | settings)

    def read(name):
        return {
            (c, id): (int(time[-2:]), flag == "D", v)
            for c, id, v, time, flag in m.rows(name, "c", "id", "v", "glchangetime", "gldelflag")
        }

    table, staged, fresh = {}, [], []
    for now in range(3, 21):
        # Some are late, tied or repeated.
        rows = [
            (rng.randrange(4), rng.randrange(3), rng.choice([None, *"abc"]), now - rng.randrange(4), rng.choice("IUUD"))
            for _ in range(6)
        ]
        rows += rng.sample(staged, min(2, len(staged)))
        m.stage(*rows)
        staged, fresh = staged + rows, fresh + rows
        expected = merged_by_model(table, staged, fresh, settings)
        shown = {key: row for key, row in expected.items() if not row[1] or settings.get("show_soft_deletes")}
        assert read("t_view") == shown
        if rng.random() < 0.4:
            m.call("merge")
            table, fresh = expected, []
            assert (read("t_merge"), read("t_view")) == (table, shown)


def random_change(rng, live):
    """A change that a source with these keys could make."""
    free = [id for id in range(8) if id not in live]
    n, v = rng.randrange(100), rng.choice([None, *"abc"])
    if rng.random() < 0.06:
        return "T", None, None, None, None
    if not live or (free and rng.random() < 0.35):
        return "I", None, rng.choice(free), n, v
    id = rng.choice(live)
    if rng.random() < 0.25:
        return "D", None, id, None, None
    return "U", id, rng.choice([id, id, *free[:2]]), n, rng.choice([v, UNCHANGED])


@pytest.mark.slow
@pytest.mark.parametrize("case", ["hard", "soft", "soft shown"])
def test_the_view_of_an_apply_is_right_wherever_its_merges_stand(home, target, case):
    m, rng, settings = Merging(home, target), random.Random(case), SETTINGS[case]
    m.set(**settings)
    m.create_as_apply()
    m.look()
    table = {}

    def live():
        return [id for id, row in table.items() if not row[2]]

    def read(name):
        return {id: (n, v, flag == "D") for id, n, v, flag in m.rows(name, "id", "n", "v", "piste_operation")}

    def pending_view_after(order):
        columns = 'ID, N, V, PISTE_OPERATION, PISTE_ORDER, PISTE_COMMITTED, "ID$OLD", "V$UNCHANGED"'
        [comment] = (row[-1] for row in target.run("SHOW VIEWS IN SCHEMA dbo") if row[1] == "A_VIEW$PENDING")
        select = f"SELECT {columns} FROM {m.database}.dbo.a WHERE PISTE_ORDER > {order}"
        target.run(f"CREATE OR REPLACE VIEW dbo.\"A_VIEW$PENDING\" COMMENT = '{comment}' AS {select}")

    for _ in range(10):
        changes = []
        for _ in range(6):
            changes.append(random_change(rng, live()))
            operation, old, id, n, v = changes[-1]
            v = table[old][1] if v == UNCHANGED else v
            for gone in {"T": live(), "D": [id], "U": [old], "I": []}[operation]:
                table[gone] = (*table[gone][:2], True)
            table |= {id: (n, v, False)} if operation in "IU" else {}
        m.append(*changes)
        shown = {id: row for id, row in table.items() if not row[2] or settings.get("show_soft_deletes")}
        assert read("a_view") == shown
        if rng.random() < 0.6:
            before = m.rows("a_view", "id", "piste_order", "piste_committed")
            m.call("merge")
            assert read("a_merge") == (shown if case == "hard" else table)
            assert m.rows("a_view", "id", "piste_order", "piste_committed") == before
            # As when merges were cut short before they could move it.
            pending_view_after(m.order - rng.randrange(20))
            assert read("a_view") == shown


def assert_current(pipe, m, *tables):
    """The view shows the source's rows, and so does the merge table after a merge."""
    pipe.sync()
    m.look()
    for suffix in ("_view", "_merge"):
        for table in tables or ["dbo.t"]:
            names = list(pipe.source.columns(table))
            found = [row[:-1] for row in m.rows(table + suffix, *names, "piste_operation") if row[-1] != "D"]
            assert found == pipe.source.rows(table), table + suffix
        m.call("merge") if suffix == "_view" else None


@pytest.fixture
def fed(pipe):
    """dbo.t, loaded into staging and merged."""
    pipe.create("dbo.t", "id int PRIMARY KEY, n int, v LONG")
    pipe.source.run(f"INSERT INTO dbo.t VALUES (1, 1, '{random.Random(1).randbytes(3000).hex()}'), (2, 2, 'b')")
    pipe.prepare({"ddlinclude": "dbo.%"}, applymode="staging")
    m = Merging(pipe.home, pipe.target)
    assert_current(pipe, m)
    return pipe, m


@pytest.mark.slow
@cases("delete_type", ("mssql-snowflake", "hard"), ("postgres-snowflake", "soft"))
def test_a_random_workload_reaches_view_and_merge_table(pipe, delete_type):
    changes = Changes(pipe, seed=len(delete_type))
    tables = ["dbo.keyed", "dbo.account", *["dbo.nullable"] * (pipe.source.kind == "mssql")]
    pipe.prepare({"dmlinclude": ",".join(tables)}, applymode="staging")
    m = Merging(pipe.home, pipe.target)
    m.set(delete_type=delete_type)
    for count in (30, 60):
        changes.run(count)
        assert_current(pipe, m, *tables)
    pipe.target.run("DROP STREAM dbo.keyed_stream")
    changes.run(20)
    assert_current(pipe, m, *tables)


@pytest.mark.slow
@on("postgres-snowflake")
def test_every_change_is_appended_once_with_what_a_merge_needs(fed):
    pipe, m = fed
    for sql in (
        "UPDATE dbo.t SET id = 3 WHERE id = 1",
        "UPDATE dbo.t SET id = 4, n = 5 WHERE id = 3",
        "DELETE FROM dbo.t WHERE id = 2",
    ):
        pipe.source.run(sql)
    assert_current(pipe, m)
    pipe.source.run("TRUNCATE dbo.t; INSERT INTO dbo.t VALUES (4, 0, NULL)")
    assert_current(pipe, m)
    rows = m.rows("t", "piste_order", "piste_operation", "id", "id$old", "v$unchanged", "piste_committed")
    assert [(*row[1:5], row[5] is not None) for row in rows] == [
        ("I", 1, None, False, False),
        ("I", 2, None, False, False),
        ("U", 3, 1, True, True),
        ("U", 4, 3, True, True),
        ("D", 2, None, False, True),
        ("T", None, None, False, True),
        ("I", 4, None, False, True),
    ]


@pytest.mark.slow
@on("postgres-snowflake")
def test_schema_changes_reach_rows_that_staging_no_longer_has(fed, snowflake_standin):
    pipe, m = fed
    m.set(clean_up_staging=True)
    for _ in range(3):
        snowflake_standin.scheduler.advance(days=11)
    m.home.merge("housekeeping")
    assert m.rows("t") == []
    pipe.source.run(
        "ALTER TABLE dbo.t ADD c int DEFAULT 7, ADD w numeric(9,2) DEFAULT 1.5; UPDATE dbo.t SET c = NULL WHERE id = 2"
    )
    pipe.sync()
    # The old task must not merge the row without its new column.
    snowflake_standin.scheduler.advance(hours=1)
    assert_current(pipe, m)
    pipe.source.run("""UPDATE dbo.t SET n = 9 WHERE id = 2; ALTER TABLE dbo.t RENAME c TO x; ALTER TABLE dbo.t RENAME n TO c;
        ALTER TABLE dbo.t RENAME x TO n; ALTER TABLE dbo.t RENAME id TO k; ALTER TABLE dbo.t ALTER w TYPE numeric(14,2)""")
    assert_current(pipe, m)
    pipe.source.run(
        "ALTER TABLE dbo.t DROP v; ALTER TABLE dbo.t RENAME TO u; CREATE TABLE dbo.t (id int PRIMARY KEY); INSERT INTO dbo.t VALUES (5)"
    )
    assert_current(pipe, m, "dbo.t", "dbo.u")
    assert len(pipe.home.dump("load_begin")) == 2
    pipe.source.run("DROP TABLE dbo.u")
    assert_current(pipe, m)
    assert m.names("VIEWS") == ["T_VIEW", "T_VIEW$PENDING"]


def view_before_the_next_pass(pipe, m):
    """Says whether the view's ID, N and V are "right" or "wrong", or that it "fails". Then the controller catches up."""
    pipe.sync()
    try:
        is_right = m.rows("t_view", "id", "n", "v") == pipe.source.rows("dbo.t", "id", "n", "v")
        outcome = "right" if is_right else "wrong"
    except snowflake.connector.ProgrammingError as error:
        assert "PISTE_" in error.msg
        outcome = "fails"
    m.look()
    assert m.rows("t_view", "id", "n", "v") == pipe.source.rows("dbo.t", "id", "n", "v")
    return outcome


@pytest.mark.slow
@on("postgres-snowflake")
def test_after_ddl_the_view_is_right_or_fails_until_the_next_pass(fed):
    pipe, m = fed
    alter = "ALTER TABLE dbo.t"
    changes = {
        "columns are added": f"{alter} ADD c int DEFAULT 7, ADD w text; UPDATE dbo.t SET n = 3 WHERE id = 1",
        "a column is widened": f"{alter} ALTER n TYPE bigint; INSERT INTO dbo.t VALUES (3, 1e12)",
        "a column is added again": f"{alter} DROP n; {alter} ADD n int DEFAULT 8",
        "names are swapped": f"{alter} RENAME n TO x; {alter} RENAME c TO n; {alter} RENAME x TO c",
        "the key grows": f"{alter} DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id, n); INSERT INTO dbo.t (id, n) VALUES (1, 9)",
    }
    outcomes = {}
    for name, sql in changes.items():
        pipe.source.run(sql)
        outcomes[name] = view_before_the_next_pass(pipe, m)
    pipe.source.run("DELETE FROM dbo.t WHERE id = 2")
    pipe.home.piste("reload process=capture id=1 table=dbo.t option=R")
    outcomes["the table is created anew"] = view_before_the_next_pass(pipe, m)
    assert list(outcomes.values()) == ["right"] * 2 + ["fails"] * 4, outcomes


@pytest.mark.slow
@on("postgres-snowflake")
def test_a_table_of_an_earlier_release_gets_its_view_marker_at_its_first_ddl(fed):
    pipe, m = fed
    [marker] = (name for name in pipe.target.columns("dbo.t") if name.startswith("PISTE_VIEW_"))
    pipe.target.run(f"ALTER TABLE dbo.t DROP COLUMN {marker}")
    m.look()
    # A column of the source's is no marker, whatever its name.
    for column, outcome in (("piste_view_count", "fails"), ("c", "right")):
        pipe.source.run(f"ALTER TABLE dbo.t ADD {column} int")
        assert view_before_the_next_pass(pipe, m) == outcome
    pipe.source.run("ALTER TABLE dbo.t DROP c")
    assert_current(pipe, m)


@pytest.mark.slow
@on("postgres-snowflake")
@pytest.mark.parametrize("option", "TR")
def test_a_reload_replaces_the_rows(fed, option):
    pipe, m = fed
    pipe.source.run("DELETE FROM dbo.t WHERE id = 2")
    pipe.home.piste(f"reload process=capture id=1 table=dbo.t option={option}")
    assert_current(pipe, m)
    assert ("D",) not in m.rows("t", "piste_operation")


@pytest.mark.slow
@on("postgres-snowflake")
def test_a_new_primary_key_is_followed(fed):
    pipe, m = fed
    pipe.source.run(
        "ALTER TABLE dbo.t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id, n); INSERT INTO dbo.t VALUES (1, 2, 'c')"
    )
    assert_current(pipe, m)


@pytest.mark.slow
@on("postgres-snowflake")
def test_the_order_holds_across_a_recreated_trail(fed):
    pipe, m = fed
    for process in ("apply", "capture"):
        pipe.home.piste(f"remove process={process} id=1")
    pipe.source.run("UPDATE dbo.t SET n = 8; DELETE FROM dbo.t WHERE id = 2")
    Pipeline(pipe.home, pipe.source, pipe.target).prepare({"loadinclude": "%.%:T"}, applymode="staging")
    assert_current(pipe, m)


@on("postgres-snowflake")
def test_what_staging_cannot_serve_is_refused_by_name(pipe):
    pipe.create("dbo.loose", "n int", keyless=True)
    pipe.prepare(applymode="staging")
    pipe.home.once("capture")
    assert "dbo.loose has no key" in pipe.home.once("apply", code=78)
    assert "mergetables has no effect" in pipe.home.piste("alter process=apply id=1 mergetables=DBO.T", code=2)


@pytest.mark.slow
@on("postgres-snowflake")
def test_a_negative_zero_keeps_its_sign_in_view_and_merge_table(pipe):
    pipe.create("dbo.t", "id int PRIMARY KEY, v float8")
    pipe.prepare(applymode="staging")
    pipe.sync()
    m = Merging(pipe.home, pipe.target)
    m.look()
    pipe.source.run("INSERT INTO dbo.t VALUES (1, '-0')")
    pipe.sync()
    assert "Equal: 1" in pipe.home.piste("compare id=1")
    m.call("merge")
    assert str(pipe.target.run("SELECT v FROM dbo.t_merge")) == "[(-0.0,)]"
