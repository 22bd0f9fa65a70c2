"""run, stop, validate, report, supervise, notifications, status for scripts, and logs."""

import json
import os
import re
import signal
import urllib.request

import pytest

from harness.inboxes import Mailbox, Webhook
from harness.matrix import every_database, on, postgres
from harness.mssql_cases import grant_job_settings
from harness.remedies import follow
from harness.servers import PASSWORD
from harness.system import wait_for


@pytest.fixture
def mailbox(authority):
    mailbox = Mailbox(authority)
    yield mailbox
    mailbox.server.stop()


@pytest.fixture
def hook(home):
    with Webhook() as hook:
        home.piste("prepare channel id=2 type=webhook", url=hook.url)
        yield hook
        hook.shutdown()


def states(home):
    return [process["state"] for process in home.json("status")["processes"]]


def kill(home, process):
    os.kill(home.status(process)["pid"], signal.SIGKILL)
    wait_for(lambda: home.status(process)["state"] == "dead", "its death")


@pytest.mark.slow
@every_database
@pytest.mark.tls
def test_run_lists_all_that_is_wrong_and_then_starts_what_is_fixed(pipe):
    home = pipe.home
    pipe.source.create_schemas("sales")
    pipe.create("sales.t", "id int PRIMARY KEY")
    home.piste("prepare process=capture id=1 name=test dmlinclude=%.% notification=7", **pipe.source.parameters)
    home.piste("prepare process=apply id=1 capturename=test", **pipe.target.parameters)
    said = home.piste("run", code=78)
    for way_out in (
        "prepare database=source",
        "prepare database=target",
        "prepare channel id=7",
        "3 things",
    ):
        assert way_out in said
    assert states(home) == ["prepared", "prepared"] and "prepare database" in home.piste(
        "validate database=source", code=78, **pipe.source.parameters
    )
    home.piste("prepare database=source", **pipe.source.parameters)
    home.piste("prepare database=target", **pipe.target.parameters)
    pipe.alter("capture", notification="", loadinclude="%.%")
    assert home.piste("validate") == "capture 1: Valid\napply 1: Valid\n"
    assert home.piste("run process=capture") == "capture 1: started\n"
    assert home.piste("run") == "capture 1: already running\napply 1: started\n"
    pipe.wait_until_running()
    pipe.source.run("INSERT INTO sales.t VALUES (1)")
    pipe.wait_until_equal("sales.t")
    home.piste("stop process=apply id=1")
    assert states(home) == ["running", "stopped"] and "Valid, at 0x" in home.piste("validate process=apply")


@pytest.mark.slow
@postgres
def test_a_failure_its_email_a_rotated_password_and_the_recovery(simple, mailbox):
    home, secret, role = simple.home, simple.home.folder / "secret", f'"{simple.target.parameters["dbname"]}"'
    simple.target.run(f"CREATE ROLE {role} SUPERUSER LOGIN PASSWORD 'new'")
    secret.write_text("old\n")
    home.piste("prepare channel id=1", **mailbox.parameters)
    simple.alter(
        "apply", user=role.strip('"'), password=f"file:{secret}", autostart=1, restartattempts=2, notification=1
    )
    logs = []
    for _ in range(5):
        home.piste("supervise --once")
        logs.append(home.last_stderr)
        wait_for(lambda: states(home) == ["stopped", "failed"], "the failure")
    assert ["starting apply 1" in log for log in logs] == [True, True, True, False, False]
    assert mailbox.subjects() == ["apply 1 has failed"] and "password" in mailbox.messages[0].get_content()
    secret.write_text("new\n")
    home.piste("run")
    simple.wait_until_running()
    for _ in range(2):
        home.piste("supervise --once")
    assert mailbox.subjects() == ["apply 1 has failed", "apply 1 has recovered"]
    assert "password" in home.status("apply")["last_error"]["message"]
    kill(home, "apply")
    home.piste("supervise --once")
    assert "restart 1 of 2" in home.last_stderr


@pytest.mark.slow
@postgres
def test_the_supervisor_restarts_failures_and_leaves_what_was_stopped_on_purpose(simple):
    home = simple.home
    for process in ("capture", "apply"):
        simple.alter(process, autostart=1)
    supervisor = home.spawn("supervise", "piste", "supervise", "--period", "0.2", "--listen", "0")
    simple.wait_until_running()
    first = home.status("apply")["pid"]
    os.kill(first, signal.SIGKILL)
    wait_for(lambda: home.status("apply")["pid"] not in (first, None), "a restart")
    simple.wait_until_running()
    address = re.search(r"http://127\.0\.0\.1:\d+/metrics", supervisor.log)[0]
    metrics = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address).read().decode()
    assert 'piste_healthy{id="1",name="test",process="apply"} 1' in metrics
    os.kill(home.status("apply")["pid"], signal.SIGTERM)
    wait_for(lambda: home.status("apply")["stopped_on_purpose"], "the stop")
    supervisor.stop()
    assert states(home) == ["stopped", "stopped"]
    home.piste("supervise --once")
    wait_for(lambda: states(home) == ["running", "stopped"], "the capture alone")
    home.piste("stop")
    home.piste("supervise --once")
    assert states(home) == ["stopped", "stopped"]


@pytest.mark.slow
@postgres
def test_the_command_in_an_alert_brings_the_process_back(simple, mailbox):
    home = simple.home
    home.piste("prepare channel id=1", **mailbox.parameters)
    simple.alter("apply", notification=1)
    home.piste("run")
    kill(home, "apply")
    home.piste("status --check --notify", code=1)
    assert mailbox.subjects() == ["apply 1 has died"]
    follow(home, mailbox.messages[0].get_content(), "run")
    simple.source.run("INSERT INTO dbo.t VALUES (2, 'b')")
    simple.wait_until_equal()


@postgres
def test_with_no_restart_attempts_every_channel_hears_of_the_first_failure(simple, mailbox, hook):
    simple.home.piste("prepare channel id=1", **mailbox.parameters)
    simple.alter("apply", password="wrong", autostart=1, restartattempts=0, notification="1, 2")
    for starts in (True, False):
        simple.home.piste("supervise --once")
        assert ("starting apply 1" in simple.home.last_stderr) == starts
        wait_for(lambda: states(simple.home) == ["stopped", "failed"], "the failure")
    assert mailbox.subjects() == hook.subjects() == ["apply 1 has failed"]


@postgres
def test_trouble_that_kills_no_process_is_told_once_and_again_when_it_is_over(simple, hook):
    home = simple.home
    simple.alter("apply", notification=2)
    simple.target.run("ALTER TABLE dbo.t ADD CONSTRAINT picky CHECK (v <> 'x\ny')")
    simple.start()
    home.piste("status --check --notify --max-lag 5m")
    simple.source.run("INSERT INTO dbo.t VALUES (2, 'x\ny')")
    wait_for(lambda: home.status("apply")["suspended"], "the suspension")
    hook.status = 500
    assert "s3cret" not in (said := home.piste("status --check --notify", code=75)) and "answered 500" in said
    hook.status = 200
    for _ in range(2):
        home.piste("status --check --notify", code=1)
    simple.target.run("ALTER TABLE dbo.t DROP CONSTRAINT picky")
    home.piste("resume id=1")
    wait_for(lambda: home.json("status")["healthy"], "health")
    for _ in range(2):
        home.piste("status --check --notify")
    assert hook.subjects() == ["apply 1 has suspended dbo.t", "apply 1 has recovered"]
    assert [(call["event"], call["process"], call["id"]) for call in hook.calls] == [
        ("trouble", "apply", 1),
        ("recovery", "apply", 1),
    ]


@pytest.mark.slow
@postgres
def test_a_blocked_apply_shows_lag_and_backlog(simple, hook):
    home, blocker = simple.home, simple.target.another()
    simple.alter("apply", notification=2)
    simple.start()
    assert [process["lag_seconds"] for process in home.json("status")["processes"]] == [0, 0]
    blocker.run("BEGIN; LOCK dbo.t")
    simple.source.run("INSERT INTO dbo.t SELECT n, 'v' FROM generate_series(2, 101) n")
    status = wait_for(lambda: (status := home.status("apply"))["handling_lag_seconds"] > 1 and status, "lag")
    assert status["backlog"] >= 100 and status["source_lag_seconds"] == 0
    home.piste("status --check --notify --max-lag 1s", code=1)
    assert hook.subjects() == [
        "apply 1 is behind"
    ] and 'piste_backlog{id="1",name="test",process="apply"} 1' in home.piste("status --prometheus")
    watching = home.spawn("watch", "piste", "status", "--watch")
    blocker.run("COMMIT")
    wait_for(lambda: home.status("apply")["rows_per_second"], "a rate")
    watching.wait_for_log("LAG OVER TIME")
    home.piste("status --check --max-lag 1s")


@pytest.mark.slow
@on("mssql-postgres")
@pytest.mark.parametrize(
    ("trouble", "told"), [("job", "makes no progress"), ("disk", "makes no progress"), ("server", "keeps failing")]
)
def test_a_capture_that_cannot_go_on_is_notified(simple, hook, tds, trouble, told):
    grant_job_settings(simple)
    simple.alter("capture", notification=2, minfreebytes=2**62 if trouble == "disk" else 0)
    simple.source.run("EXEC sys.sp_cdc_stop_job 'capture'" if trouble == "job" else "SELECT 1")
    tds.stop() if trouble == "server" else None
    simple.home.start("capture")
    wait_for(lambda: simple.home.piste("status --notify") and hook.calls, "a notification")
    assert hook.subjects()[0] == f"capture 1 {told}" and simple.home.status("capture")["seconds_until_purge"] > 86_400


def test_an_empty_home_is_not_healthy(home):
    assert "No process" in home.piste("status --check", code=1) and "no such process" in home.piste("run", code=78)


@pytest.mark.parametrize("starttls", [True, False])
def test_channels_can_be_tested_and_hide_their_secrets(home, authority, starttls):
    mailbox = Mailbox(authority, starttls)
    assert "e-mail address" in home.piste(
        "prepare channel id=1", code=2, **mailbox.parameters | {"to": "a@b\nBcc: c@d"}
    )
    assert "no effect" in home.piste("prepare channel id=1 type=webhook url=https://x.test server=y", code=2)
    home.piste("prepare channel id=1", **mailbox.parameters)
    home.piste("test channel id=1")
    assert mailbox.messages[0]["To"] == "a@example.com, b@example.com" and PASSWORD not in home.piste(
        "show channel id=1"
    )
    home.piste("alter channel id=1 password=wrong")
    assert "535" in home.piste("test channel id=1", code=78)
    home.piste("alter channel id=1 tlsca=", password=PASSWORD)
    assert "certificate" in home.piste("test channel id=1", code=75) and mailbox.subjects() == ["a test"]
    home.piste("remove channel id=1")
    assert "no channel 1" in home.piste("show channel id=1", code=78)
    mailbox.server.stop()


@pytest.mark.slow
@postgres
def test_logs_can_be_json_and_are_rotated(simple):
    simple.alter("apply", logformat="json", logbytes=1024, debuglevel=14)
    simple.home.piste("run")
    for number in range(12):
        simple.source.run(f"UPDATE dbo.t SET v = '{number}'")
        simple.wait_until_equal()
    simple.home.piste("stop")
    logs = sorted(simple.home.path("logs").glob("apply-1.log*"))
    assert [log.name for log in logs] == ["apply-1.log", *(f"apply-1.log.{n}" for n in range(1, 6))]
    assert all(
        {"timestamp", "level", "message"} <= json.loads(line).keys()
        for log in logs
        for line in log.read_text().splitlines()
    )


@postgres
def test_report_counts_since_the_start_or_within_a_range(pipe):
    pipe.create("dbo.t", "id int PRIMARY KEY")
    pipe.source.run("INSERT INTO dbo.t VALUES (1), (2)")
    pipe.prepare({"ddlinclude": "dbo.%"}, cleanuptrail=-1)
    pipe.start()
    for sql in (
        "INSERT INTO dbo.t VALUES (3)",
        "ALTER TABLE dbo.t ADD v int",
        "UPDATE dbo.t SET v = 1",
        "DELETE FROM dbo.t WHERE id < 3",
    ):
        pipe.source.run(sql)
    pipe.wait_until_equal()
    pipe.home.piste("stop")

    def counts(*words):
        return [
            list(process["tables"].get("dbo.t", {}).values())
            for process in pipe.home.json("report", *words)["processes"]
        ]

    deleted_at = pipe.home.dump("change")[-1]["position"]
    assert counts() == counts("fromtime=2020/01/01 00:00:00.000") == [[1, 3, 2, 1, 2]] * 2
    assert counts("from", f"lsn={deleted_at}", "until", f"lsn={deleted_at}") == [[0, 0, 2, 0, 0]] * 2
    assert counts("untiltime=2020-01-01") == [[], []] and "must be written" in pipe.home.piste(
        "report fromtime=01/02/20", code=2
    )
