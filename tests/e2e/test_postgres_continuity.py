"""A PostgreSQL capture goes on only where the source's history contains its trail."""

import pytest

from harness.inboxes import Webhook
from harness.matrix import postgres
from harness.pipeline import Pipeline
from harness.postgres_cases import RELOAD_ALL, SLOT, loaded, loads, publication, version
from harness.system import wait_for

TABLE = "CREATE TABLE dbo.t (id int PRIMARY KEY, v int); INSERT INTO dbo.t VALUES (1, 5)"


@pytest.fixture
def server(own_server):
    return own_server()


@pytest.fixture
def own(server, home, new_database):
    """A pipeline whose source has a server to itself."""
    return Pipeline(home, server.create_database("app"), new_database("postgres"))


def write_log(source, segments=2):
    """Moves the end of the log past any earlier position."""
    for _ in range(segments):
        source.run("SELECT pg_logical_emit_message(false, 'filler', 'x'), pg_switch_wal()")


def assert_gap_until_reloaded(pipe, *tables):
    home = pipe.home
    for _ in range(2):
        assert "piste reload process=capture id=1 table=%.%" in home.once("capture", code=65)
        write_log(pipe.source)
    assert "changes were missed" in home.piste("validate", code=65)
    home.piste("status --check", code=1)
    home.piste(RELOAD_ALL)
    home.piste("validate")
    pipe.sync()
    pipe.assert_equal(*tables)
    pipe.source.run("INSERT INTO dbo.other VALUES (99)")
    pipe.sync()
    pipe.assert_equal("dbo.other")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lost", "overtaken"),
    [
        pytest.param("INSERT INTO dbo.t VALUES (2, 0)", True, marks=pytest.mark.short),
        ("INSERT INTO dbo.t VALUES (2, 0)", False),
        ("CREATE TABLE public.idle AS SELECT generate_series(1, 9000)", True),
    ],
    ids=["overtaken", "seen at once", "idle"],
)
def test_a_snapshot_that_is_put_back_is_a_gap(own, server, lost, overtaken):
    loaded(own, TABLE)
    snapshot = server.snapshot()
    server.connect("app").run(lost)
    own.sync()
    server.restore(snapshot)
    own.source = server.connect("app")
    own.source.run("INSERT INTO dbo.t VALUES (3, 0)")
    if overtaken:
        write_log(own.source)
    assert_gap_until_reloaded(own)


@pytest.mark.slow
def test_a_crash_that_takes_the_slot_back_is_no_gap(own, server):
    loaded(own, TABLE)
    for id in (2, 3):
        own.source.run(f"INSERT INTO dbo.t VALUES ({id}, 0)")
        own.sync()
    confirmed = own.source.value(f"SELECT confirmed_flush_lsn {SLOT}")
    server.crash()
    server.start()
    own.source = server.connect("app")
    assert own.source.value(f"SELECT confirmed_flush_lsn < '{confirmed}' {SLOT}")
    own.source.run("INSERT INTO dbo.t VALUES (4, 0)")
    own.sync()
    own.assert_equal()
    assert loads(own) == 0 and len(own.home.dump("change")) == 3


@pytest.mark.slow
def test_an_unfinished_load_starts_again_after_a_restart(own, server):
    own.source.run(
        "CREATE SCHEMA dbo; CREATE TABLE dbo.t (id int PRIMARY KEY); INSERT INTO dbo.t SELECT generate_series(1, 999)"
    )
    own.prepare({"loadrate": 20})
    capture = own.home.start("capture")
    wait_for(lambda: any(load["rows"] for load in own.home.status("capture")["loads"]), "rows in the trail")
    capture.stop()
    server.shut_down()
    server.start()
    own.source = server.connect("app")
    own.alter("capture", loadrate=0)
    assert "starts again" in own.sync()
    own.assert_equal()


@pytest.mark.slow
def test_after_a_restored_dump_tables_go_by_their_names(own, server, own_server):
    names = [f"dbo.t{n}" for n in range(24)]
    # The dump creates them in another order, and without the dropped column.
    create = "CREATE TABLE {0} (gone int, id int PRIMARY KEY, name text); ALTER TABLE {0} DROP gone; INSERT INTO {0} VALUES (1, '{0}');"
    # The large objects use up ids, so that some of the old ones fall on the new ones.
    use_up = "SELECT lo_unlink(lo_create(0)) FROM generate_series(1, {});"
    loaded(own, "".join(create.format(name) + use_up.format(n * n % 7) for n, name in enumerate(reversed(names))))
    own.target.run("".join(f"COMMENT ON TABLE {name} IS '{name}';" for name in names))
    objects = "SELECT oid, relname FROM pg_class WHERE relnamespace = 'dbo'::regnamespace AND relkind = 'r'"
    before = dict(own.source.run(objects))
    restored = own_server()
    own.source = restored.create_database("app")
    restored.psql("app", server.client("pg_dump", "app"))
    own.alter("capture", port=restored.port)
    assert any(before.get(id, name) != name for id, name in own.source.run(objects))
    assert_gap_until_reloaded(own, *names)
    assert [own.target.value(f"SELECT obj_description('{name}'::regclass)") for name in names] == names


@postgres
def test_a_reload_of_some_tables_does_not_clear_a_gap(pipe):
    loaded(pipe, TABLE)
    wait_for(lambda: not pipe.source.value(f"SELECT active {SLOT}"), "the slot to be free")
    pipe.source.run(f"SELECT pg_drop_replication_slot(slot_name) {SLOT}; INSERT INTO dbo.other VALUES (1)")
    assert "is gone" in pipe.home.piste("validate", code=65)
    pipe.home.piste("reload process=capture id=1 table=dbo.t")
    assert "leave out dbo.other" in pipe.home.once("capture", code=65)
    pipe.home.piste("reload process=capture id=1 table=dbo.other")
    pipe.sync()
    pipe.assert_equal("dbo.t", "dbo.other")


@pytest.mark.slow
@postgres
@pytest.mark.parametrize(
    "edit",
    [
        "DROP PUBLICATION {0}; UPDATE dbo.t SET v = 6",
        "DROP PUBLICATION {0}; UPDATE dbo.t SET v = 6; CREATE PUBLICATION {0} FOR TABLE piste.events, dbo.t, dbo.other",
        "ALTER PUBLICATION {0} SET (publish = 'insert'); UPDATE dbo.t SET v = 6",
        "ALTER PUBLICATION {0} SET (publish = 'insert'); UPDATE dbo.t SET v = 6; ALTER PUBLICATION {0} SET (publish = 'insert, update, delete, truncate')",
    ],
    ids=["dropped", "created again", "narrowed", "narrowed for a while"],
)
@pytest.mark.parametrize("running", [False, True], ids=["stopped", "running"])
def test_an_edited_publication_is_a_gap(pipe, edit, running):
    loaded(pipe, TABLE)
    capture = pipe.home.start("capture") if running else None
    if capture:
        wait_for(lambda: pipe.home.status("capture")["state"] == "running", "the capture to run")
    pipe.source.run(edit.format(publication(pipe)))
    if capture:
        assert "publication" in capture.wait(65)
    assert_gap_until_reloaded(pipe)


@pytest.mark.slow
@postgres
def test_a_table_that_was_out_of_the_publication_is_reloaded(pipe):
    loaded(pipe, TABLE)
    alter = f"ALTER PUBLICATION {publication(pipe)}"
    edits = [f"{alter} DROP TABLE dbo.t; UPDATE dbo.t SET v = 6; {alter} ADD TABLE dbo.t; ALTER TABLE dbo.t ADD c int"]
    if version(pipe) >= 15:
        edits.append(f"{alter} DROP TABLE dbo.t; {alter} ADD TABLE dbo.t WHERE (id > 50); UPDATE dbo.t SET v = 7")
    for edit in edits:
        pipe.source.run(edit)
        assert "reloading dbo.t, because it was taken out of the publication" in pipe.sync()
        pipe.assert_equal()
        pipe.source.run("UPDATE dbo.t SET v = v + 10")
        pipe.sync()
        pipe.assert_equal()
    pipe.source.run(f"{alter} OWNER TO pg_monitor")
    pipe.sync()
    assert loads(pipe) == len(edits)


@pytest.mark.slow
@postgres
def test_a_dump_restored_over_a_running_source_is_a_gap(pipe, postgres_server, tmp_path):
    loaded(pipe, TABLE)
    database = pipe.source.parameters["dbname"]
    postgres_server.client("pg_dump", "-Fc", "-f", tmp_path / "dump", database)
    pipe.source.run("INSERT INTO dbo.t VALUES (2, 0)")
    capture, apply = pipe.start()
    postgres_server.client("pg_restore", "--clean", "--if-exists", "-1", "-d", database, tmp_path / "dump")
    capture.wait(65)
    apply.stop()
    assert_gap_until_reloaded(pipe)


@pytest.mark.slow
def test_the_slot_is_in_status_metrics_alerts_and_validate(own_server, home, new_database):
    server = own_server(max_slot_wal_keep_size="64MB")
    pipe = loaded(Pipeline(home, server.create_database("app"), new_database("postgres")), TABLE)
    pipe.alter("capture", minfreebytes=2**60, notification=1)
    capture = home.start("capture")
    write_log(pipe.source, segments=1)
    wait_for(lambda: home.status("capture")["slot"]["retained_bytes"] > 1 << 20, "the slot to hold WAL")
    assert f"slot {publication(pipe)} is reserved" in home.piste("status")
    assert 'piste_slot_safe_bytes{id="1"' in home.piste("status --prometheus")
    capture.stop()
    with Webhook() as hook:
        home.piste("prepare channel id=1 type=webhook", url=hook.url)
        home.piste("supervise --once")
        assert hook.subjects() == []
        write_log(pipe.source, segments=3)
        home.piste("supervise --once")
        assert hook.subjects() == ["capture 1 has trouble with its replication slot"]
        hook.shutdown()
    write_log(pipe.source, segments=4)
    pipe.source.run("CHECKPOINT")
    assert "max_slot_wal_keep_size" in home.piste("validate", code=65)
    home.once("capture", code=65)
    assert 'piste_slot_lost{id="1",name="test",process="capture"} 1' in home.piste("status --prometheus")


@pytest.mark.slow
def test_a_capture_is_not_removed_while_its_slot_is_out_of_reach(own, server):
    loaded(own, TABLE)
    name = publication(own)
    server.shut_down()
    assert name in own.home.piste("remove process=capture id=1", code=75)
    assert own.home.path("config/capture-1.toml").exists()
    assert f"pg_drop_replication_slot('{name}')" in own.home.piste("remove process=capture id=1 force=1")
    assert not own.home.path("config/capture-1.toml").exists()


@postgres
def test_a_source_is_not_removed_while_a_slot_holds_unread_changes(pipe):
    loaded(pipe, TABLE)
    pipe.source.run("UPDATE dbo.t SET v = 6")
    remove = "remove database=source"
    assert publication(pipe) in pipe.home.piste(remove, code=78, **pipe.source.parameters)
    pipe.sync()
    pipe.assert_equal()
    pipe.source.run("UPDATE dbo.t SET v = 7")
    wait_for(lambda: not pipe.source.value(f"SELECT active {SLOT}"), "the slot to be free")
    pipe.home.piste(remove, force=1, **pipe.source.parameters)
    assert pipe.source.run(f"SELECT slot_name {SLOT}") == []


@pytest.mark.slow
def test_a_target_that_is_put_back_catches_up_while_the_source_is_idle(server, home, new_database):
    target = server.create_database("copy")
    target.create_schemas("dbo")
    pipe = loaded(Pipeline(home, new_database("postgres"), target), TABLE, {"cleanuptrail": -1})
    snapshot = server.snapshot()
    pipe.target = server.connect("copy")
    pipe.source.run("INSERT INTO dbo.t VALUES (2, 0)")
    pipe.start()
    pipe.wait_until_equal()
    server.restore(snapshot)
    pipe.target = server.connect("copy")
    pipe.wait_until_equal()


@postgres
@pytest.mark.parametrize("partial", ["table=%.% apply=1", "table=dbo.t"])
def test_a_reload_of_a_part_does_not_make_a_gap_valid(pipe, partial):
    loaded(pipe, TABLE)
    pipe.source.run(f"DROP PUBLICATION {publication(pipe)}")
    pipe.home.once("capture", code=65)
    pipe.home.piste(f"reload process=capture id=1 {partial}")
    assert "changes were missed" in pipe.home.piste("validate", code=65)
