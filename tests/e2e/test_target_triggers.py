"""Triggers of a PostgreSQL target that are set to fire for piste's writes, and that refuse them."""

import pytest

from harness.matrix import postgres

REFUSE_NEGATIVE = """CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF NEW.v < 0 THEN RAISE 'no negative v'; END IF; RETURN NEW;
    END $$;"""
DEFERRED = """CREATE CONSTRAINT TRIGGER refuses AFTER INSERT OR UPDATE ON dbo.t INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION refuse();"""
CLOSED = """CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'closed today'; END $$;
    CREATE TRIGGER refuses BEFORE INSERT ON dbo.t FOR EACH STATEMENT EXECUTE FUNCTION refuse();"""
ALWAYS = "ALTER TABLE dbo.t ENABLE ALWAYS TRIGGER refuses"
CHANGES = """INSERT INTO dbo.t SELECT n, CASE n WHEN 50 THEN -1 ELSE n END FROM generate_series(1, 90) n;
    INSERT INTO dbo.other VALUES (1, 1)"""
SKIPPING = {"onbadvalue": "log", "ontableerror": "log"}


def two_tables(pipe, trigger, **apply):
    for table in ("dbo.t", "dbo.other"):
        pipe.create(table, "id int PRIMARY KEY, v int")
    pipe.prepare(**apply)
    pipe.sync()
    pipe.target.run(trigger + ALWAYS)


def assert_suspended_until_trigger_is_dropped(pipe, message):
    pipe.home.once("capture")
    log = pipe.home.once("apply", code=65)
    assert "dbo.t is suspended" in log and message in log
    pipe.assert_equal("dbo.other")
    assert pipe.target.rows("dbo.t") == []
    pipe.target.run("DROP TRIGGER refuses ON dbo.t")
    pipe.home.piste("resume id=1")
    pipe.sync()
    pipe.assert_equal("dbo.t", "dbo.other")


@postgres
@pytest.mark.parametrize("apply", [{}, SKIPPING, {"maxtxbytes": 1}], ids=["default", "log", "split"])
def test_a_deferred_trigger_that_refuses_a_batch_suspends_only_its_table(pipe, apply):
    two_tables(pipe, REFUSE_NEGATIVE + DEFERRED, **apply)
    pipe.source.run(CHANGES)
    assert_suspended_until_trigger_is_dropped(pipe, "no negative v")


@pytest.mark.slow
@postgres
def test_a_deferred_trigger_that_refuses_a_reload_suspends_only_its_table(pipe):
    two_tables(pipe, REFUSE_NEGATIVE + DEFERRED)
    pipe.source.run("INSERT INTO dbo.t VALUES (1, 1)")
    pipe.sync()
    pipe.target.run("CREATE OR REPLACE" + REFUSE_NEGATIVE.removeprefix("CREATE").replace("< 0", "> 0"))
    pipe.home.piste("reload process=capture id=1 table=dbo.t")
    pipe.home.once("capture")
    assert "dbo.t is suspended" in pipe.home.once("apply", code=65)
    pipe.target.run("DROP TRIGGER refuses ON dbo.t")
    pipe.home.piste("resume id=1")
    pipe.sync()
    pipe.assert_equal()


@pytest.mark.slow
@postgres
def test_a_deferred_trigger_sees_the_whole_batch(pipe):
    needs_other = """CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF NOT EXISTS (SELECT FROM dbo.other) THEN RAISE 'too early'; END IF; RETURN NEW;
    END $$;"""
    two_tables(pipe, needs_other + DEFERRED, batchmode=0, maxtxbytes=1)
    pipe.source.run(CHANGES)
    pipe.sync()
    pipe.assert_equal("dbo.t", "dbo.other")


@postgres
def test_deferred_triggers_fire_in_the_order_of_their_changes(pipe):
    notes = """CREATE TABLE dbo.fired (number serial, operation text);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO dbo.fired (operation) VALUES (TG_OP); RETURN NULL;
        END $$;
        CREATE CONSTRAINT TRIGGER adds AFTER INSERT ON dbo.t INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note();
        CREATE CONSTRAINT TRIGGER refuses AFTER DELETE ON dbo.t INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note();
        ALTER TABLE dbo.t ENABLE ALWAYS TRIGGER adds;"""
    two_tables(pipe, notes, batchmode=1)
    pipe.source.run("INSERT INTO dbo.t VALUES (1, 1); DELETE FROM dbo.t; INSERT INTO dbo.t VALUES (2, 1)")
    pipe.sync()
    assert pipe.target.rows("dbo.fired") == [(1, "INSERT"), (2, "DELETE"), (3, "INSERT")]


@pytest.mark.slow
@postgres
def test_a_deferred_trigger_on_a_table_that_a_trigger_writes_suspends_the_writer(pipe):
    copies = """CREATE TABLE dbo.side (v int);
        CREATE CONSTRAINT TRIGGER checks AFTER INSERT ON dbo.side INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION refuse();
        ALTER TABLE dbo.side ENABLE ALWAYS TRIGGER checks;
        CREATE FUNCTION copy() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO dbo.side VALUES (NEW.v); RETURN NULL;
        END $$;
        CREATE TRIGGER refuses AFTER INSERT ON dbo.t FOR EACH ROW EXECUTE FUNCTION copy();"""
    two_tables(pipe, REFUSE_NEGATIVE + copies)
    pipe.source.run(CHANGES)
    assert_suspended_until_trigger_is_dropped(pipe, "no negative v")


@pytest.mark.slow
@postgres
@pytest.mark.parametrize("trigger", [REFUSE_NEGATIVE + DEFERRED, CLOSED], ids=["deferred", "statement"])
def test_a_trigger_that_is_created_while_the_apply_runs_suspends_its_table(pipe, trigger):
    for table in ("dbo.t", "dbo.other"):
        pipe.create(table, "id int PRIMARY KEY, v int")
    pipe.prepare(**SKIPPING)
    _, apply = pipe.start()
    pipe.source.run("INSERT INTO dbo.t VALUES (0, 0)")
    pipe.wait_until_equal()
    pipe.target.run(trigger + ALWAYS)
    pipe.source.run(CHANGES)
    apply.wait_for_log("dbo.t is suspended")
    pipe.wait_until_equal("dbo.other")
    assert pipe.target.rows("dbo.t") == [(0, 0)]


@postgres
@pytest.mark.parametrize("apply", [SKIPPING, {"onbadvalue": "ignore"}], ids=["log", "ignore"])
def test_no_row_is_skipped_for_a_trigger_that_refuses_the_statement(pipe, apply):
    two_tables(pipe, CLOSED, **apply)
    pipe.source.run(CHANGES)
    assert_suspended_until_trigger_is_dropped(pipe, "closed today")


@postgres
def test_a_statement_trigger_that_looks_at_its_rows_has_only_those_skipped(pipe):
    looks = """CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF EXISTS (SELECT FROM added WHERE v < 0) THEN RAISE 'no negative v'; END IF; RETURN NULL;
        END $$;
        CREATE TRIGGER refuses AFTER INSERT ON dbo.t REFERENCING NEW TABLE added
            FOR EACH STATEMENT EXECUTE FUNCTION refuse();"""
    two_tables(pipe, looks, onbadvalue="log")
    pipe.source.run(CHANGES)
    pipe.sync()
    assert pipe.target.value("SELECT count(*) FROM dbo.t") == 89
    assert pipe.exceptions("row_key") == [("id=50",)]
