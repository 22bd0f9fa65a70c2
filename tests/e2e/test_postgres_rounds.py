"""A PostgreSQL backlog is read in rounds, and gives the trail that a stream gives."""

import contextlib
import json
import re

import pytest

from harness.matrix import postgres
from harness.pipeline import Pipeline
from harness.postgres_cases import SLOT, loaded, other_table_replicates
from harness.system import wait_for

TABLE = "CREATE TABLE dbo.t (id int PRIMARY KEY, v text)"
SMALL_ROUNDS = {"roundbytes": 65536, "debuglevel": 1}
ROUND = "a round has brought"


@pytest.fixture
def own(own_server, home, new_database):
    """A pipeline whose source's log has nothing from other tests."""
    server = own_server()
    pipe = Pipeline(home, server.create_database("app"), new_database("postgres"))
    pipe.server = server
    return pipe


def write_backlog(source, first=0, transactions=40, rows=500):
    for start in range(first, first + transactions * rows, rows):
        source.run(f"""INSERT INTO dbo.t (id, v) SELECT n, md5(n::text) FROM generate_series({start}, {start + rows - 1}) n;
            UPDATE dbo.t SET v = 'x' WHERE id = {start // 2}; DELETE FROM dbo.t WHERE id = {start // 3}""")


def messages_in_rounds(log):
    return [int(count) for count in re.findall(rf"{ROUND} (\d+)", log)]


@pytest.mark.slow
@pytest.mark.short
def test_rounds_give_the_changes_that_a_stream_gives(own, home):
    loaded(own, TABLE, **SMALL_ROUNDS)
    second = own.source.parameters | {"dmlinclude": "dbo.%", "ddlinclude": "dbo.%", "roundbytes": 0, "debuglevel": 1}
    home.piste("prepare process=capture id=2 name=streamed", **second)
    home.once("capture", 2)
    write_backlog(own.source)
    own.source.run("ALTER TABLE dbo.t ADD w int DEFAULT 7")
    write_backlog(own.source, 20_000, transactions=10)
    own.source.run("TRUNCATE dbo.other")
    write_backlog(own.source, 30_000, transactions=10)

    rounds = messages_in_rounds(own.sync())
    assert len(rounds) > 1 and sum(rounds) > 15_000
    assert ROUND not in home.once("capture", 2)
    own.assert_equal()

    def changes(id):
        lines = map(json.loads, home.piste(f"trail dump id={id}").splitlines())
        return [{k: v for k, v in line.items() if k not in ("seq", "offset")} for line in lines if "op" in line]

    assert len(changes(1)) > 30_000 and changes(1) == changes(2)


@pytest.mark.slow
def test_the_stream_takes_over_and_a_later_backlog_is_read_in_rounds_again(own, home):
    loaded(own, TABLE, **SMALL_ROUNDS)
    write_backlog(own.source)
    capture, _ = own.start()
    capture.wait_for_log(ROUND)
    wait_for(lambda: own.source.run("SELECT 1 FROM pg_stat_replication WHERE state = 'streaming'"), "the stream")
    other_table_replicates(own)
    own.wait_until_equal()
    capture.stop()
    write_backlog(own.source, 20_000)
    assert ROUND in home.once("capture")
    own.wait_until_equal()


@pytest.mark.slow
def test_kills_between_and_within_rounds_lose_and_double_nothing(own, home):
    loaded(
        own, f"{TABLE}; CREATE TABLE dbo.keyless (v int); ALTER TABLE dbo.keyless REPLICA IDENTITY FULL", **SMALL_ROUNDS
    )
    for step in range(4):
        for part in range(10):
            own.source.run("INSERT INTO dbo.keyless SELECT generate_series(1, 500)")
            write_backlog(own.source, step * 20_000 + part * 2_000, transactions=4)
        capture = home.start("capture")
        capture.wait_for_log(ROUND)
        capture.kill()
    own.sync()
    own.assert_equal()


@pytest.mark.slow
@pytest.mark.parametrize("free_slots", [2, 1])
def test_a_round_is_read_in_halves_unless_that_takes_the_last_slot(own, free_slots):
    loaded(own, "CREATE TABLE dbo.t (id int, v text); ALTER TABLE dbo.t REPLICA IDENTITY FULL", **SMALL_ROUNDS)
    others = int(own.source.value("SHOW max_replication_slots")) - 1 - free_slots
    own.source.run(f"SELECT pg_create_physical_replication_slot('other' || n) FROM generate_series(1, {others}) n")
    own.server.configure(log_statement="all")
    write_backlog(own.source, transactions=400, rows=10)
    assert ROUND in own.sync()
    assert ("pg_logical_slot_peek_binary_changes('piste_round_" in own.server.log) == (free_slots == 2)
    own.assert_equal()
    wait_for(lambda: not own.source.run(f"SELECT 1 {SLOT} AND temporary"), "the copies of the slot to be dropped")


@pytest.mark.slow
def test_a_round_is_read_whole_if_the_slot_cannot_be_copied(own):
    loaded(own, TABLE, **SMALL_ROUNDS)
    own.source.run("ALTER FUNCTION pg_copy_logical_replication_slot(name, name, bool) RENAME TO gone")
    write_backlog(own.source)
    log = own.sync()
    assert "without a copy of the slot" in log and ROUND in log and "streamed instead" not in log
    own.assert_equal()


@pytest.mark.slow
def test_a_round_that_the_server_refuses_is_streamed_instead(own, home):
    loaded(own, TABLE, roundbytes=1 << 20)
    own.server.configure(work_mem="64kB", temp_file_limit="100kB")
    write_backlog(own.source)
    assert "It is streamed instead" in own.sync()
    own.assert_equal()


@pytest.mark.slow
def test_an_open_transaction_that_began_before_the_rounds_arrives_whole(own):
    loaded(own, TABLE, **SMALL_ROUNDS)
    with contextlib.closing(own.source.another()) as session:
        session.run("BEGIN; INSERT INTO dbo.other VALUES (1)")
        write_backlog(own.source)
        assert ROUND in own.sync()
        session.run("INSERT INTO dbo.other VALUES (2); COMMIT")
    write_backlog(own.source, 20_000)
    assert ROUND in own.sync()
    own.assert_equal()


@pytest.mark.slow
@postgres
def test_the_slot_stays_where_the_trail_ends_while_the_disk_is_full(pipe):
    loaded(pipe, TABLE, **SMALL_ROUNDS)
    confirmed = f"SELECT confirmed_flush_lsn {SLOT}"
    start = pipe.source.value("SELECT pg_current_wal_lsn()")
    write_backlog(pipe.source)
    pipe.alter("capture", minfreebytes=2**60)
    capture = pipe.home.start("capture")
    capture.wait_for_log("paused")
    capture.stop()
    assert pipe.source.value(f"SELECT ({confirmed}) <= '{start}'")
    pipe.alter("capture", minfreebytes=0)
    pipe.sync()
    pipe.assert_equal()


@postgres
def test_many_inserts_beside_other_changes_go_straight_into_the_table(pipe):
    loaded(pipe, f"{TABLE}; INSERT INTO dbo.t SELECT -n, 'old' FROM generate_series(1, 9) n")
    pipe.alter("apply", debuglevel=15)
    for first in (0, 1000):
        pipe.source.run(
            f"UPDATE dbo.t SET v = '{first}' WHERE id < 0; DELETE FROM dbo.t WHERE id = (SELECT min(id) FROM dbo.t)"
        )
        write_backlog(pipe.source, first, transactions=2)
        assert 'COPY "dbo"."t"' in pipe.sync()
        pipe.assert_equal()
        pipe.target.run("INSERT INTO dbo.t VALUES (1700, 'in the way') ON CONFLICT DO NOTHING")
    assert pipe.exceptions("operation") == [("INSERT",)]
