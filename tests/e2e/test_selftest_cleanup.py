"""`piste selftest` removes its scratch objects when it is interrupted, or names those that are left."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import threading

import pytest

from harness.selftest import SLOTS, Prepared, sources, targets
from harness.system import wait_for
from standins.mssql.errors import SqlError


@pytest.fixture
def home(home):
    """The self-test's temporary folder is inside the test's own."""
    (home.folder / "tmp").mkdir()
    home.environment["TMPDIR"] = str(home.folder / "tmp")
    return home


def arguments(prepared):
    words = (f"{name}={value}" for name, value in prepared.database.parameters.items())
    return ["selftest", f"database={prepared.role}", *words]


def start(prepared):
    return prepared.home.spawn("selftest", "piste", *arguments(prepared))


@pytest.fixture
def blocker(source):
    with contextlib.closing(source.another()) as session:
        yield session


def start_and_hold_at_slot(prepared, blocker):
    """The creation of a slot waits for the blocker's transaction, so the self-test cannot end by itself."""
    blocker.run("BEGIN; SELECT txid_current()")
    selftest = start(prepared)
    ((slot,),) = wait_for(lambda: prepared.database.run(SLOTS), "the slot")
    return selftest, slot


@sources("postgres")
def test_sigint_removes_the_slot_and_the_tables(home, source, blocker):
    prepared = Prepared(home, source, "source")
    selftest, slot = start_and_hold_at_slot(prepared, blocker)
    selftest.process.send_signal(signal.SIGINT)
    log = selftest.wait(75)
    assert f"are named {slot}" in log
    assert "stopped by a signal. Its scratch objects are removed" in log
    assert "FAIL" not in log
    prepared.assert_nothing_is_left()


@sources("postgres")
def test_a_hangup_removes_the_slot_and_the_json_has_the_checks_so_far(home, source, blocker):
    prepared = Prepared(home, source, "source")
    blocker.run("BEGIN; SELECT txid_current()")
    window, terminal = os.openpty()
    command = ["env", "--default-signal=HUP", home.binaries / "piste", *arguments(prepared), "--json"]
    with subprocess.Popen(command, env=home.environment, stdout=subprocess.PIPE, stderr=terminal) as selftest:
        os.close(terminal)
        try:
            wait_for(lambda: source.run(SLOTS), "the slot")
        finally:
            os.close(window)
            selftest.send_signal(signal.SIGHUP)
        report = json.loads(selftest.communicate(timeout=60)[0])
    assert (selftest.returncode, report["passed"], report["interrupted"]) == (75, False, True)
    assert report["checks"] == [{"name": "cleanup", "result": "pass", "detail": ""}]
    prepared.assert_nothing_is_left()


@pytest.mark.slow
def test_a_second_sigint_ends_the_wait_for_a_silent_server_and_names_what_is_left(home, target, edge):
    prepared = Prepared(home, target, "target")
    is_silent, may_answer = threading.Event(), threading.Event()

    def before(sql):
        if "APPLY_" in sql:
            is_silent.set()
        if is_silent.is_set():
            may_answer.wait(60)

    edge.before = before
    selftest = start(prepared)
    try:
        assert is_silent.wait(60)
        selftest.process.send_signal(signal.SIGINT)
        selftest.wait_for_log("Another Ctrl-C exits")
        selftest.process.send_signal(signal.SIGINT)
        log = selftest.wait(75)
    finally:
        may_answer.set()
    for words in re.findall("^Run piste (remove .*)", log, re.MULTILINE):
        home.piste(words)
    for schema in re.findall(r"^Drop the schema (\w+)", log, re.MULTILINE):
        target.run(f"DROP SCHEMA {schema}")
    shutil.rmtree(re.search("^Delete the folder (.*)", log, re.MULTILINE)[1])
    prepared.assert_nothing_is_left()


@sources("postgres")
def test_after_sigkill_the_announced_home_removes_the_slot(home, source, blocker):
    selftest, _ = start_and_hold_at_slot(Prepared(home, source, "source"), blocker)
    selftest.kill()
    folder = re.search(r"Its own files are in (\S+)\.", selftest.log)[1]
    home.piste("stop", "--home", f"{folder}/source")
    home.piste("remove process=capture id=999999", "--home", f"{folder}/source")
    assert source.run(SLOTS) == []


@pytest.mark.slow
def test_sigterm_ends_the_open_transactions_and_removes_the_schemas(home, target, edge):
    prepared = Prepared(home, target, "target")
    is_writing, was_signalled = threading.Event(), threading.Event()

    def after(sql):
        if sql.startswith("UPDATE") and "_KILL" in sql:
            is_writing.set()
            was_signalled.wait(60)

    edge.after = after
    selftest = start(prepared)
    assert is_writing.wait(60)
    selftest.process.send_signal(signal.SIGTERM)
    selftest.wait_for_log("stopping")
    was_signalled.set()
    assert "Its scratch objects are removed" in selftest.wait(75)
    prepared.assert_nothing_is_left()


@targets("mssql")
def test_what_cannot_be_removed_is_named(home, target, target_tds):
    def before(sql):
        if sql.startswith("CREATE SCHEMA"):
            selftest.process.send_signal(signal.SIGINT)
        if sql.startswith("DROP SCHEMA"):
            raise SqlError(50000, "A trigger forbids this.")

    prepared = Prepared(home, target, "target")
    target_tds.before = before
    selftest = start(prepared)
    log = selftest.wait(75)
    left = target.value("SELECT name FROM sys.schemas WHERE name LIKE 'piste_selftest%'")
    assert re.search(f"FAIL  cleanup: A trigger forbids this.* Drop the scratch schema yourself: {left}", log)
