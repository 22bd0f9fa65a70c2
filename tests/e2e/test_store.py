"""The trail in a store, here a shared folder, with a home for each process."""

import contextlib
import http.server
import re
import shutil
import textwrap
import threading
from pathlib import Path

import pytest

from harness.dashboard import Dashboard
from harness.database import difference
from harness.hosts import Hosts, lose_disk
from harness.inboxes import Webhook
from harness.matrix import on, postgres
from harness.store_relay import StoreRelay
from harness.system import ROOT, wait_for

SMALL_FILES = {"segmentbytes": 1024}


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def hosts(tmp_path, store, source):
    source.run("CREATE TABLE dbo.t (id int PRIMARY KEY, v varchar(40))")
    source.run("INSERT INTO dbo.t VALUES (0, 'loaded')")
    hosts = Hosts(tmp_path, {"trailstore": store.as_uri()})
    yield hosts
    hosts.close()


def started(hosts, source, target, **capture):
    """Returns the home of apply 1, which has the first load."""
    hosts.prepare_capture(source, **capture)
    apply = hosts.add_apply(1, target)
    hosts.capture.once("capture")
    apply.once("apply")
    return apply


def capture_rows(hosts, source, ids):
    """With small files, each row closes one."""
    for id in ids:
        source.run(f"INSERT INTO dbo.t VALUES ({id}, 'row {id}')")
        hosts.capture.once("capture")


def files(store, folder):
    return sorted((store / folder).glob("*"))


@pytest.mark.slow
@on("postgres-postgres", "mssql-snowflake")
def test_both_ends_go_on_with_only_their_configuration(hosts, source, target):
    apply = started(hosts, source, target, **SMALL_FILES)
    for id, change in enumerate(["UPDATE dbo.t SET v = 'x'", "ALTER TABLE dbo.t ADD w int NULL"], start=1):
        lose_disk(hosts.capture), lose_disk(apply)
        source.run(change)
        source.run(f"INSERT INTO dbo.t (id) VALUES ({id})")
        assert "going on from the trail" in hosts.capture.once("capture")
        apply.once("apply")
        assert not difference(source, target, "dbo.t")
        assert apply.status("apply")["activity"]["dbo.t"]["loaded"] == 0


@pytest.mark.slow
@on("postgres-postgres", "mssql-postgres")
def test_of_two_captures_the_older_exits(hosts, source, target):
    apply = started(hosts, source, target)
    older, standby = hosts.capture.start("capture"), hosts.standby()
    older.wait_for_log("capturing")
    apply.start("apply")
    assert "takes over from" in standby.piste("validate")
    assert "Stop it there" in standby.piste("stop process=capture id=1", code=78)
    assert "running on another host" in standby.piste("stop")
    shutil.rmtree(standby.path("state"))
    standby.piste("alter process=capture id=1 autostart=1")
    standby.piste("supervise --once")
    assert not standby.path("logs").exists()
    standby.start("capture")
    assert "has taken over the trail" in older.wait(78)
    source.run("INSERT INTO dbo.t VALUES (1, 'after')")
    wait_for(lambda: len(target.rows("dbo.t")) == 2, "the row")
    hosts.capture.piste("supervise --once")
    assert hosts.capture.status("capture")["host"] and standby.status("capture")["pid"]
    assert "only this home's files are removed" in hosts.capture.piste("remove process=capture id=1")
    source.run("INSERT INTO dbo.t VALUES (2, 'still')")
    wait_for(lambda: len(target.rows("dbo.t")) == 3, "the next row")


@pytest.mark.slow
@postgres
def test_a_store_is_added_to_a_pipeline_that_is_running(pipe, store, tmp_path, new_database):
    pipe.create("dbo.t", "id int PRIMARY KEY")
    pipe.prepare(SMALL_FILES, cleanuptrail=-1)
    capture, apply = pipe.start()
    pipe.source.run("INSERT INTO dbo.t VALUES (1)")
    pipe.wait_until_equal()
    pipe.alter("capture", trailstore=store)
    capture.stop()
    pipe.home.start("capture")
    apply.wait_for_log("trailstore has changed")
    pipe.source.run("INSERT INTO dbo.t VALUES (2)")
    pipe.wait_until_equal()
    hosts, copy = Hosts(tmp_path, {"trailstore": store.as_uri() + "/"}), new_database("postgres")
    hosts.add_apply(2, copy).once("apply", 2)
    assert copy.rows("dbo.t") == [(1,), (2,)]
    assert pipe.home.json("compare id=1")["equal"]


@pytest.mark.slow
@postgres
def test_an_apply_holds_files_until_it_is_past_them_or_removed(hosts, source, target, store, new_database):
    first = started(hosts, source, target, **SMALL_FILES)
    gone = hosts.add_apply(2, new_database("postgres"))
    assert "has an apply 2 already" in first.piste(
        "prepare process=apply id=2", code=78, **target.parameters | hosts.store
    )
    capture_rows(hosts, source, range(1, 4))
    first.once("apply")
    hosts.capture.once("capture")
    held = len(files(store, "segments"))
    assert held > 1 and len(list(hosts.capture.path("state").rglob("*.trail"))) == 1
    assert first.status("capture")["store"]["held_by"] == "apply 2 (it is behind)"

    shutil.rmtree(gone.folder)
    first.piste("remove process=apply id=2")
    first.once("apply")
    hosts.capture.once("capture")
    assert len(files(store, "segments")) < held
    late = hosts.add_apply(3, copy := new_database("postgres"))
    assert "apply=3" in late.once("apply", 3, code=65)
    late.piste("reload process=capture id=1 table=%.% apply=3")
    hosts.capture.once("capture")
    late.once("apply", 3)
    assert not difference(source, copy, "dbo.t") and not files(store, "requests")

    late.piste("remove process=apply id=3"), first.piste("remove process=apply id=1")
    hosts.capture.piste("remove process=capture id=1")
    assert not [path for path in store.rglob("*") if path.is_file()]


@pytest.mark.slow
@postgres
def test_commands_work_across_hosts_or_say_where_to_run(hosts, source, target):
    apply = started(hosts, source, target)
    source.run("INSERT INTO dbo.t VALUES (1, 'waits')")
    hosts.capture.once("capture")
    for home, remote in ((hosts.capture, "apply"), (apply, "capture")):
        shown = {status["process"]: status for status in home.json("status")["processes"]}
        assert [name for name, status in shown.items() if status["host"]] == [remote]
        assert shown["apply"]["backlog"] > 0 and shown["capture"]["state"] == "stopped"
        assert home.json("trail verify")["changes"] == 1
    for command in ("compare id=1", "promote id=1", "resume id=1", "run process=apply id=1"):
        assert "Run this command there" in hosts.capture.piste(command, code=78)
    assert "Copy its file" in apply.piste("compare id=1", code=78)
    assert "capture 1 is not running" in apply.piste("promote id=1", code=78)

    hosts.capture.start("capture"), apply.start("apply")
    wait_for(
        lambda: apply.json("status")["healthy"] and hosts.capture.json("status")["healthy"], "both hosts to see both"
    )
    hosts.standby(apply)
    target.run("UPDATE dbo.t SET v = 'wrong' WHERE id = 0")
    assert apply.json("compare id=1 --repair")["tables"][0]["repaired"] == 1
    apply.piste("remove process=capture id=1")
    source.run("INSERT INTO dbo.t VALUES (2, 'last')")
    apply.piste("promote id=1")
    assert not difference(source, target, "dbo.t")

    lose_disk(apply)
    source.run("INSERT INTO dbo.t VALUES (3, 'after the promotion')")
    assert "was promoted" in apply.piste("run", code=78)
    assert "was promoted" in apply.once("apply", code=78)
    lose_disk(apply)
    apply.piste("resume id=1")
    apply.start("apply")
    wait_for(lambda: not difference(source, target, "dbo.t"), "the row")


@pytest.mark.slow
@postgres
def test_a_reload_and_a_removal_outlast_the_captures_disk(hosts, source, target):
    apply = started(hosts, source, target)
    target.run("DELETE FROM dbo.t")
    hosts.capture.piste("reload process=capture id=1 table=dbo.t")
    lose_disk(hosts.capture)
    assert "run piste-capture --id 1 --once" in hosts.capture.piste("remove process=capture id=1", code=78)
    hosts.capture.once("capture")
    apply.once("apply")
    assert target.rows("dbo.t") == [(0, "loaded")]
    assert "only this home's files" in hosts.standby().piste("remove process=capture id=1 force=1")
    apply.piste("alter process=apply id=1", trailstore=hosts.folder / "other")
    assert "goes on holding files" in apply.last_stderr
    hosts.capture.piste("remove process=capture id=1")
    assert not source.run("SELECT 1 FROM pg_replication_slots WHERE database = current_database()")


@pytest.mark.slow
@postgres
def test_a_standby_with_another_address_takes_over_only_if_told(hosts, source, target):
    apply, standby = started(hosts, source, target), hosts.standby()
    with contextlib.ExitStack() as ends:
        ends.callback((relay := StoreRelay(source.parameters["port"])).stop)
        words = f"alter process=capture id=1 port={relay.server_address[1]}"
        assert "trailtakeover=1" in standby.piste(words, code=78)
        standby.piste(words, trailtakeover=1)
        source.run("INSERT INTO dbo.t VALUES (1, 'by the standby')")
        standby.once("capture")
    apply.once("apply")
    assert not difference(source, target, "dbo.t")


@pytest.mark.slow
@postgres
@pytest.mark.parametrize("harm", ["delete", "flip"])
def test_a_lost_segment_stops_the_apply_until_a_reload(hosts, source, target, store, harm):
    apply = started(hosts, source, target, **SMALL_FILES)
    capture_rows(hosts, source, range(1, 5))
    lost = files(store, "segments")[-2]
    if harm == "flip":
        lost.write_bytes(bytes(byte ^ (index == 99) for index, byte in enumerate(lost.read_bytes())))
        assert lost.name in apply.once("apply", code=65)
    assert harm == "delete" or lost.name in apply.piste("trail verify", code=65)
    lost.unlink()
    apply.once("apply", code=65)
    assert "piste reload" in apply.once("apply", code=65) and len(target.rows("dbo.t")) < 5
    apply.piste("reload process=capture id=1 table=%.% apply=1")
    hosts.capture.once("capture")
    apply.once("apply")
    assert not difference(source, target, "dbo.t")


@pytest.mark.slow
@postgres
def test_a_lost_piece_is_an_error_until_the_capture_has_stored_it_again(hosts, source, target, store):
    apply = started(hosts, source, target)
    capture_rows(hosts, source, [1])
    (lost := files(store, "pieces")[-2]).unlink()
    assert f"{lost.name}: it is missing" in apply.once("apply", code=65)
    assert f"{lost.name}: it is missing" in hosts.standby().once("capture", code=65)
    hosts.capture.once("capture")
    apply.once("apply")
    assert not difference(source, target, "dbo.t")


@pytest.mark.slow
@postgres
def test_a_lost_store_costs_a_reload_and_says_so(hosts, source, target, store):
    apply = started(hosts, source, target)
    shutil.copy(apply.path("config/apply-1.toml"), hosts.capture.path("config"))
    assert "has the trail" in hosts.capture.piste("recover id=1 reload=1", code=78)
    shutil.rmtree(store), lose_disk(hosts.capture)
    source.run("INSERT INTO dbo.t VALUES (1, 'meanwhile')")
    assert "piste recover id=1" in hosts.capture.once("capture", code=78)
    assert "reload=1" in hosts.capture.piste("recover id=1", code=78)
    hosts.capture.piste("recover id=1 reload=1")
    hosts.capture.once("capture")
    apply.once("apply")
    assert not difference(source, target, "dbo.t")


@pytest.mark.slow
@postgres
def test_keys_encrypt_everything_and_can_be_rotated(hosts, source, target, store, new_database):
    hosts.store["trailkey"] = "hush one"
    apply = started(hosts, source, target)
    removed = hosts.add_apply(2, new_database("postgres"))
    removed.once("apply", 2), removed.piste("remove process=apply id=2")
    for path in (path for path in store.rglob("*") if path.is_file()):
        assert path.read_bytes()[12] == 1 and b"PISTETRL" not in path.read_bytes()
    for home, process in ((apply, "apply"), (hosts.capture, "capture")):
        for key, problem in (("hush two", "another key than trailkey"), ("", "Give its key in trailkey")):
            refusal = home.piste(f"alter process={process} id=1", trailkey=key, code=78)
            assert problem in refusal and "hush" not in refusal
        assert "hush" not in home.piste(f"show process={process} id=1")

    apply.piste("alter process=apply id=1", trailreadkey="hush two")
    hosts.capture.piste("alter process=capture id=1", trailkey="hush two", trailreadkey="hush one", **SMALL_FILES)
    capture_rows(hosts, source, [1])
    apply.piste("alter process=apply id=1", trailkey="hush two", trailreadkey="hush one")
    apply.once("apply")
    hosts.capture.once("capture")
    apply.piste("alter process=apply id=1 trailreadkey=")
    apply.piste("trail verify")
    assert not difference(source, target, "dbo.t")


@postgres
def test_a_store_is_one_captures_alone(hosts, source, target):
    started(hosts, source, target)
    other = hosts.new_home()
    for name, login in (("other", source.parameters), ("test", target.parameters)):
        words = f"prepare process=capture id=1 name={name} dmlinclude=%.%"
        assert "belongs to the capture test" in other.piste(words, code=78, **login | hosts.store)
    assert "not of other" in other.piste(
        "prepare process=apply id=2 capturename=other", code=78, **target.parameters | hosts.store
    )
    other.piste("prepare process=apply id=2", **target.parameters | hosts.store)
    assert 'capturename = "test"' in other.path("config/apply-2.toml").read_text()
    assert "without trailstore" in other.piste("alter process=apply id=2 trailstore= trailkey=x", code=2)


@postgres
def test_a_store_without_conditional_writes_or_with_an_unusable_login_is_refused(hosts, source, target):
    class TakesAll(http.server.BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200), self.send_header("ETag", "1"), self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), TakesAll) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        login = {
            "trailaccesskey": "a",
            "trailsecretkey": "b",
            "trailendpoint": f"http://127.0.0.1:{server.server_port}",
        }
        words = "prepare process=capture id=1 name=test dmlinclude=%.% trailstore=s3://bucket"
        refusal = hosts.capture.piste(words, code=78, **source.parameters | login)
        with_login = login | {"trailendpoint": login["trailendpoint"].replace("//", "//id:hush@")}
        assert "hush" not in hosts.capture.piste(words, code=2, **source.parameters | with_login)
        hosts.capture.environment["KEY"] = "a\nb"
        hosts.capture.piste(words, **source.parameters | login | {"trailaccesskey": "env:KEY"})
        assert "a line break" in hosts.capture.once("capture", code=78)
        server.shutdown()
    assert "does not honour conditional writes" in refusal


@pytest.mark.slow
@postgres
def test_the_captures_host_shows_and_alerts_a_table_that_stops_on_another(hosts, source, target):
    apply = started(hosts, source, target)
    target.run("ALTER TABLE dbo.t ADD CHECK (id < 5)")
    capture_rows(hosts, source, [5])
    apply.once("apply", code=65)
    with Webhook() as hook:
        hosts.capture.piste("prepare channel id=1 type=webhook", url=hook.url)
        hosts.capture.piste("alter process=capture id=1 notification=1")
        for _ in range(2):
            hosts.capture.piste("status --check --notify", code=1)
        hook.shutdown()
    assert sum("has suspended dbo.t" in subject for subject in hook.subjects()) == 1
    dashboard = Dashboard(hosts.capture)
    overview = dashboard.json("/api/overview")
    [pipeline] = overview["pipelines"]
    assert pipeline["capture"]["store"] == hosts.store["trailstore"] and pipeline["applies"][0]["host"]
    assert any(
        problem["table"] == "dbo.t" and "run any command there" in problem["cause"] for problem in overview["problems"]
    )
    assert [(row["apply"], row["state"]) for row in dashboard.json("/api/tables")["tables"]] == [(1, "suspended")]


@pytest.mark.slow
@postgres
def test_a_transaction_that_is_larger_than_the_cache_arrives_whole(hosts, source, target):
    apply = started(hosts, source, target, **SMALL_FILES)
    source.run("INSERT INTO dbo.t SELECT n, md5(n::text) FROM generate_series(1, 150000) n")
    hosts.capture.once("capture")
    stored = hosts.capture.status("capture")["store"]
    apply.piste("alter process=apply id=1 trailcachebytes=0 maxtxbytes=100000")
    worker = apply.start("apply")
    wait_for(lambda: target.value("SELECT count(*) FROM dbo.t") > 1, "the transaction")
    assert target.value("SELECT count(*) FROM dbo.t") == 150001
    descriptors = Path(f"/proc/{worker.process.pid}/fd").iterdir()
    cached = [path.stat().st_size for path in descriptors if "(deleted)" in str(path.resolve())]
    assert stored["files"] > 6 and 0 < sum(cached) < stored["bytes"] / 2


@pytest.mark.uses_postgres
def test_store_format_1_opens_whole(home, new_database, store):
    shutil.copytree(ROOT / "tests/fixtures/store-v1", store)
    target, keys = new_database("postgres"), {"trailkey": "fixture", "trailreadkey": "none"}
    home.piste("prepare database=target", **target.parameters)
    home.piste("prepare process=apply id=3", trailstore=store, **target.parameters | keys)
    home.once("apply", 3)
    assert target.rows("dbo.t") == [(1, "loaded"), (2, "plain"), (3, "encrypted")]
    shown = [(one["process"], one["host"], one["state"], one["sequence"]) for one in home.json("status")["processes"]]
    last = home.json("trail verify")["last_seq"]
    assert shown == [
        ("capture", "example", "stopped", last),
        ("apply", "example", "stopped", last),
        ("apply", None, "stopped", last),
    ]


def test_the_kubernetes_example_has_valid_files(home):
    manifest = (ROOT / "examples/kubernetes/piste.yaml").read_text()
    home.path("config").mkdir(parents=True)
    for name, text in re.findall(r"^  (\S+\.toml): \|\n((?:    .*\n)+)", manifest, re.MULTILINE):
        home.path(f"config/{name}").write_text(textwrap.dedent(text))
    for process in ("capture", "apply"):
        assert "s3://acme-trails/shop" in home.piste(f"show process={process} id=1")
