"""Different tables are written at the same time, in one transaction that stays whole."""

import re
import threading

import pytest

from harness.matrix import on
from harness.system import wait_for
from standins.snowflake.errors import HttpStatus, Refusal

pytestmark = on("postgres-snowflake")

TABLES = [f"dbo.t{number}" for number in range(5)]


def pending(pipe, edge, **settings):
    """A batch in the trail that changes five tables of one shape. They have no key, so a repeat would show."""
    for table in TABLES:
        pipe.create(table, "id int, v int", keyless=True)
        pipe.source.run(f"INSERT INTO {table} VALUES (1, 0), (2, 0)")
    pipe.prepare(**settings)
    pipe.sync()
    changes = (f"UPDATE {table} SET v = {number} + 1 WHERE id = 1" for number, table in enumerate(TABLES))
    pipe.source.run("; ".join(changes))
    pipe.home.once("capture")
    edge.statements.clear()


def is_delete(sql, table=""):
    return sql.startswith(f'DELETE FROM "DWH"."DBO"."{table}')


def verbs_after_claim(edge):
    verbs = [sql.split()[0] for sql, _ in edge.statements]
    return verbs[verbs.index("COMMIT") + 1 :]


class Overlap:
    """Holds each table's DELETE until `wanted` run at once, or all have come."""

    def __init__(self, edge, wanted):
        self.wanted, self.running, self.seen, self.most = wanted, 0, 0, 0
        self.changed = threading.Condition()
        edge.before, edge.after = self.before, self.after

    def before(self, sql):
        if is_delete(sql):
            with self.changed:
                self.running, self.seen = self.running + 1, self.seen + 1
                self.most = max(self.most, self.running)
                self.changed.notify_all()
                self.changed.wait_for(lambda: self.most >= self.wanted or self.seen == len(TABLES), 30)

    def after(self, sql):
        with self.changed:
            self.running -= is_delete(sql)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "at_once"), [({}, 5), ({"parallelstatements": 2}, 2), ({"parallelstatements": 1}, 1)]
)
def test_parallelstatements_is_how_many_tables_are_written_at_once(pipe, edge, settings, at_once):
    pending(pipe, edge, **settings)
    overlap = Overlap(edge, at_once)
    pipe.home.once("apply")
    pipe.assert_equal(*TABLES)
    assert overlap.most == at_once and verbs_after_claim(edge).count("COMMIT") == 1
    assert any("CURRENT_TRANSACTION()" in sql for sql, _ in edge.statements) == (at_once > 1)


@pytest.mark.slow
def test_a_failure_waits_for_the_other_statements_and_is_tried_again_serially(pipe, edge):
    pending(pipe, edge)
    slow_has_begun, has_failed = threading.Event(), threading.Event()

    def before(sql):
        if is_delete(sql, "T0") and not slow_has_begun.is_set():
            slow_has_begun.set()
            has_failed.wait(30)
            # A ROLLBACK that did not wait would come before the log shows this statement.
            pipe.home.status("apply")
        elif is_delete(sql, "T1") and not has_failed.is_set():
            slow_has_begun.wait(30)
            has_failed.set()
            raise Refusal("000603", "internal error", "XX000")

    edge.before = before
    assert "one table at a time: writing dbo.t1" in pipe.home.once("apply")
    pipe.assert_equal(*TABLES)
    statements = [sql for sql, _ in edge.statements]
    rollback = statements.index("ROLLBACK")
    assert any(is_delete(sql, "T0") for sql in statements[:rollback])
    assert not any("CURRENT_TRANSACTION()" in sql for sql in statements[rollback:])


@pytest.mark.slow
def test_a_statement_without_an_answer_ends_the_session_and_not_just_the_transaction(pipe, edge):
    pending(pipe, edge)
    once = iter([True])

    def after(sql):
        if is_delete(sql, "T1") and next(once, False):
            raise HttpStatus(200, b"not JSON")

    edge.after = after
    assert "has not answered a statement" in pipe.home.once("apply")
    pipe.assert_equal(*TABLES)
    assert any(path == "/queries/v1/abort-request" for path, _ in edge.requests)


def interrupt(edge, verb):
    """Ends the apply's transaction behind its back, after the last statement for one table."""
    once = iter([True])

    def after(sql):
        if sql.startswith('INSERT INTO "DWH"."DBO"."T2"') and next(once, False):
            for transaction in list(edge.account.transactions.values()):
                transaction.session.run(verb)

    edge.after = after


@pytest.mark.slow
def test_a_transaction_that_was_rolled_back_meanwhile_is_not_committed(pipe, edge):
    pending(pipe, edge)
    interrupt(edge, "ROLLBACK")
    pipe.home.once("apply")
    pipe.assert_equal(*TABLES)
    assert verbs_after_claim(edge).count("BEGIN") > 1


@pytest.mark.slow
def test_a_transaction_that_was_committed_in_part_stops_the_apply_until_a_reload(pipe, edge):
    pending(pipe, edge)
    interrupt(edge, "COMMIT")
    pipe.home.once("apply", code=65)
    log = pipe.home.once("apply", code=65)
    assert "has committed a part of a batch" in log
    pipe.alter("apply", parallelstatements=1)
    pipe.home.piste("reload process=capture id=1 table=%.%")
    pipe.home.once("capture")
    pipe.target.run(re.search(r"UPDATE .*;", log)[0])
    pipe.home.once("apply")
    pipe.assert_equal(*TABLES)


@pytest.mark.slow
def test_a_bad_row_is_blamed_on_its_own_table(pipe, edge):
    pending(pipe, edge)

    def before(sql):
        if sql.startswith('INSERT INTO "DWH"."DBO"."T3"'):
            raise Refusal("100072", "NULL result in a non-nullable column", "22000")

    edge.before = before
    pipe.home.once("apply", code=65)
    assert [table["table"] for table in pipe.home.status("apply")["suspended"]] == ["dbo.t3"]
    pipe.assert_equal(*set(TABLES) - {"dbo.t3"})


@pytest.mark.slow
def test_files_are_uploaded_at_the_same_time_and_removed_while_the_apply_runs(pipe, edge):
    for table in TABLES:
        pipe.source.run(f"CREATE TABLE {table} (id int PRIMARY KEY, v int); INSERT INTO {table} VALUES (1, 0)")
    pipe.prepare(bulkthreshold=1)
    pipe.sync()
    pipe.start()
    together = threading.Barrier(len(TABLES), timeout=30)
    edge.before = lambda sql: sql.startswith("PUT") and together.wait()
    pipe.source.run("; ".join(f"UPDATE {table} SET v = 1" for table in TABLES))
    pipe.wait_until_equal(*TABLES)
    wait_for(lambda: not edge.account.stages["DWH", "PISTE", "FILES"].files, "an empty stage")
    assert not together.broken


def test_parallelstatements_is_refused_for_other_targets(pipe):
    refusal = pipe.home.piste(
        "prepare process=apply id=1 capturename=test parallelstatements=2", code=2, **pipe.source.parameters
    )
    assert "parallelstatements" in refusal
