"""A primary with a real standby, as source and as target."""

import signal
import subprocess

import pytest

from harness import pgbench
from harness.pgbench import DATABASE, TABLES
from harness.pipeline import Pipeline
from harness.standby import SLOT
from harness.system import wait_for

RELOAD = "reload process=capture id=1 table=%.%"
ROUND = "a round has brought"
STANDBY_SETTINGS = ["sync_replication_slots", "hot_standby_feedback", "primary_slot_name", "synchronized_standby_slots"]

with_failover_slots = pytest.mark.parametrize("version", [17, 18])
short_on_18 = pytest.mark.parametrize("version", [17, pytest.param(18, marks=pytest.mark.short)])


def name_both(database, primary, standby):
    """The standby comes first, so that piste has to look for the primary."""
    database.parameters["server"] = f"{standby.address},{primary.address}"
    del database.parameters["port"]


@pytest.fixture
def replicated(own_server, start_standby, new_database, home):
    """Gives a loaded pipeline from pgbench's tables, its source's primary, and the standby."""

    def start(version, wait_for_standby=False, both=True):
        primary = own_server(version)
        pipe = Pipeline(home, pgbench.create(primary), new_database("postgres"))
        standby = start_standby(primary)
        if wait_for_standby:
            # Set after the base backup, so that the standby, once promoted, does not wait for a slot that it lacks.
            primary.configure(synchronized_standby_slots=SLOT)
        if both:
            name_both(pipe.source, primary, standby)
        pipe.prepare({"dmlinclude": "public.%"})
        pipe.sync()
        return pipe, primary, standby

    return start


def promote(pipe, standby):
    standby.promote()
    pipe.source = standby.connect(DATABASE)


def wait_for_transactions(pipe):
    """Waits until 100 more of pgbench's transactions are in the target."""
    count = "SELECT count(*) FROM pgbench_history"
    wanted = pipe.target.value(count) + 100
    wait_for(lambda: pipe.target.value(count) >= wanted, "transactions in the target")


def assert_equal_without_a_reload(pipe):
    pipe.wait_until_equal(*TABLES)
    assert len(pipe.home.dump("load_begin")) == len(TABLES)
    wait_for(lambda: pipe.home.json("status")["healthy"], "a healthy status")


def write_wal_past(server, position):
    """In another database, as a busy neighbour would. The server's position then no longer shows a loss."""
    server.psql("postgres", "CREATE TABLE IF NOT EXISTS filler (n int)")
    while server.value(f"SELECT pg_current_wal_lsn() - '{position}' < 1e6"):
        server.psql("postgres", "INSERT INTO filler SELECT generate_series(1, 20000)")


def unhealthy_status(home):
    home.piste("status --check", code=1)
    return home.last_stdout + home.last_stderr


@short_on_18
@pytest.mark.parametrize("end", ["shut_down", "crash"], ids=["planned", "forced"])
def test_a_failover_under_writes_needs_no_reload(replicated, version, end):
    pipe, primary, standby = replicated(version, wait_for_standby=True)
    pipe.start()
    with pgbench.running(primary):
        standby.wait_for_synced_slot()
        wait_for_transactions(pipe)
        getattr(primary, end)()
    promote(pipe, standby)
    with pgbench.running(standby):
        wait_for_transactions(pipe)
    assert_equal_without_a_reload(pipe)


@short_on_18
def test_a_backlog_is_read_in_rounds_before_and_after_a_failover(replicated, version, home):
    pipe, primary, standby = replicated(version, wait_for_standby=True)
    pipe.alter("capture", roundbytes=16384, debuglevel=1)
    pgbench.run(primary, 1000)
    capture, _ = pipe.start()
    capture.wait_for_log(ROUND)
    with pgbench.running(primary):
        standby.wait_for_synced_slot()
        capture.kill()
    pgbench.run(primary, 1000)
    standby.wait_until_caught_up()
    primary.crash()
    promote(pipe, standby)
    pgbench.run(standby, 1000)
    home.start("capture").wait_for_log(ROUND)
    assert_equal_without_a_reload(pipe)


@short_on_18
def test_a_backlog_that_the_standby_lacks_is_not_read(replicated, version, home):
    pipe, primary, standby = replicated(version, wait_for_standby=True)
    pipe.alter("capture", roundbytes=16384, debuglevel=1)
    capture, _ = pipe.start()
    with pgbench.running(primary):
        standby.wait_for_synced_slot()
    capture.stop()
    pgbench.run(primary, 1000)
    standby.wait_until_caught_up()
    standby.shut_down()
    pgbench.run(primary, 1000)
    home.start("capture")
    wait_for(lambda: "synchronized_standby_slots" in home.piste("status"), "the wait for the standby")
    primary.crash()
    standby.start()
    promote(pipe, standby)
    pgbench.run(standby, 10)
    assert_equal_without_a_reload(pipe)


@short_on_18
def test_a_standby_that_stops_between_rounds_holds_the_capture_back_until_it_returns(replicated, version, home):
    pipe, primary, standby = replicated(version, wait_for_standby=True)
    pipe.alter("capture", roundbytes=16384, debuglevel=1)
    pgbench.run(primary, 2000)
    standby.wait_until_caught_up()
    capture = home.start("capture")
    capture.wait_for_log(ROUND)
    capture.process.send_signal(signal.SIGSTOP)
    standby.shut_down()
    kept = primary.value("SELECT pg_current_wal_lsn() - '0/0'")
    pgbench.run(primary, 2000)
    capture.process.send_signal(signal.SIGCONT)
    wait_for(lambda: "synchronized_standby_slots" in home.piste("status"), "the wait for the standby")
    assert int(home.status("capture")["position"], 16) <= kept
    standby.start()
    home.start("apply")
    assert_equal_without_a_reload(pipe)


@short_on_18
def test_a_failover_that_loses_captured_changes_is_a_gap_until_the_reload(replicated, version, home):
    pipe, primary, standby = replicated(version)
    capture, apply = pipe.start()
    with pgbench.running(primary):
        standby.wait_for_synced_slot()
        wait_for_transactions(pipe)
        standby.shut_down()
        wait_for_transactions(pipe)
    pipe.wait_until_equal(*TABLES)
    capture.stop()
    apply.stop()
    taken = primary.value("SELECT pg_current_wal_lsn()")
    primary.crash()
    standby.start()
    promote(pipe, standby)
    pgbench.run(standby, 10)
    write_wal_past(standby, taken)
    assert pipe.differences(*TABLES)

    for flags in (["--once"], ["--once"], []):
        assert f"piste {RELOAD}" in home.start("capture", 1, *flags).wait(65)
        pgbench.run(standby, 10)
    assert "reload" in unhealthy_status(home)
    validated = subprocess.run([home.binaries / "piste", "validate"], env=home.environment, capture_output=True)
    assert validated.returncode > 0 and b"reload" in validated.stdout + validated.stderr

    home.piste(RELOAD)
    pipe.sync()
    pipe.assert_equal(*TABLES)
    home.piste("validate")


def test_a_failover_on_14_loses_the_slot_and_is_a_gap(replicated, home):
    pipe, primary, standby = replicated(14)
    capture, apply = pipe.start()
    with pgbench.running(primary):
        wait_for_transactions(pipe)
        primary.crash()
    promote(pipe, standby)
    pgbench.run(standby, 10)
    assert f"piste {RELOAD}" in capture.wait(65)
    apply.stop()
    home.piste(RELOAD)
    pipe.sync()
    pgbench.run(standby, 10)
    pipe.sync()
    pipe.assert_equal(*TABLES)


@with_failover_slots
def test_new_and_existing_slots_are_failover_slots(replicated, version):
    pipe, primary, _ = replicated(version, both=False)
    slots = "SELECT slot_name, failover FROM pg_replication_slots WHERE slot_type = 'logical' AND NOT temporary"
    [(name, failover)] = pipe.source.run(slots)
    assert failover
    primary.psql(f"dbname={DATABASE} replication=database", f"ALTER_REPLICATION_SLOT {name} (FAILOVER false)")
    assert pipe.source.run(slots) == [(name, False)]
    pipe.sync()
    assert pipe.source.run(slots) == [(name, True)]
    assert len(pipe.home.dump("load_begin")) == len(TABLES)


@with_failover_slots
def test_validate_names_each_wrong_setting(replicated, version, home):
    pipe, primary, standby = replicated(version, wait_for_standby=True)
    pipe.start()
    standby.wait_for_synced_slot()

    def named():
        warnings = " ".join(text for process in home.json("validate")["processes"] for text in process["warnings"])
        return {name for name in STANDBY_SETTINGS if name in warnings}

    assert named() == set()
    for server, name, wrong, right in [
        (standby, "sync_replication_slots", "off", "on"),
        (standby, "hot_standby_feedback", "off", "on"),
        (standby, "primary_slot_name", "", SLOT),
        (primary, "synchronized_standby_slots", "", SLOT),
    ]:
        server.configure(**{name: wrong})
        assert name in named()
        server.configure(**{name: right})
        wait_for(lambda: not named(), f"no warning once {name} is right again")


@with_failover_slots
def test_status_says_when_the_stream_waits_for_a_standby_that_is_down(replicated, version, home):
    pipe, primary, standby = replicated(version, wait_for_standby=True)
    pipe.start()
    home.piste("status --check")
    standby.shut_down()
    pgbench.run(primary, 10)
    wait_for(lambda: not home.json("status")["healthy"], "an unhealthy status")
    assert "synchronized_standby_slots" in unhealthy_status(home)
    standby.start()
    assert_equal_without_a_reload(pipe)


@pytest.mark.parametrize("version", [14, 18])
def test_a_capture_that_finds_no_primary_says_so_and_can_go_on(replicated, version, home):
    pipe, primary, standby = replicated(version, both=False)
    pgbench.run(primary, 10)
    standby.wait_until_caught_up()
    pipe.alter("capture", port=standby.port)
    assert "standby" in home.once("capture", code=75)
    pipe.alter("capture", port=primary.port)
    pipe.sync()
    pipe.assert_equal(*TABLES)
    assert len(home.dump("load_begin")) == len(TABLES)


@with_failover_slots
def test_an_apply_follows_its_target_to_the_new_primary(own_server, start_standby, home, version):
    source, primary = own_server(version), own_server(version)
    pipe = Pipeline(home, pgbench.create(source), primary.create_database("copy"))
    standby = start_standby(primary)
    # A host without a port takes the one in `port`.
    pipe.target.parameters["server"] = f"{standby.address},127.0.0.1"
    pipe.prepare({"dmlinclude": "public.%"})
    pipe.sync()
    pipe.start()
    with pgbench.running(source):
        wait_for_transactions(pipe)
        primary.shut_down()
        standby.promote()
        pipe.target = standby.connect("copy")
        wait_for_transactions(pipe)
    assert_equal_without_a_reload(pipe)
