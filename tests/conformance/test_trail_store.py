"""The trail on a real S3 server, with a home for each process."""

import contextlib
import uuid

import pytest

from harness.hosts import Hosts, lose_disk
from harness.minio import BUCKET, Minio
from harness.store_chaos import StoreChaos
from harness.store_relay import StoreRelay
from harness.system import wait_for


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    server = Minio(tmp_path_factory.mktemp("minio"))
    yield server
    server.stop()


@pytest.fixture
def relay(minio):
    relay = StoreRelay(minio.port)
    yield relay
    relay.stop()


@pytest.fixture
def hosts(tmp_path, minio, relay):
    hosts = Hosts(tmp_path, {"trailstore": f"s3://{BUCKET}/a b+é/{uuid.uuid4()}"}, minio.variables(relay.url))
    yield hosts
    hosts.close()


@pytest.fixture
def chaos(tmp_path, own_server, minio):
    with contextlib.ExitStack() as ends:
        yield StoreChaos(tmp_path, own_server(), minio, 1, ends)


@pytest.mark.short
def test_pgbench_outlasts_five_lost_disks_of_the_capture(chaos):
    for _ in range(5):
        chaos.lost_disk_of_the_capture()
    assert chaos.finish() > 0


def test_pgbench_outlasts_a_second_capture_and_outages(chaos):
    chaos.second_capture()
    chaos.outage_of_the_store()
    chaos.second_capture()
    chaos.lost_disk_during_an_outage()
    chaos.lost_disk_of_an_apply()
    assert chaos.finish() > 0


@pytest.mark.short
def test_in_an_outage_the_source_keeps_its_log_and_can_shut_down(hosts, relay, own_server, new_database):
    server = own_server()
    source, target = server.create_database("app"), new_database("postgres")
    source.run("CREATE SCHEMA IF NOT EXISTS dbo; CREATE TABLE dbo.t (id int PRIMARY KEY)")
    hosts.prepare_capture(source, roundbytes=65536)
    hosts.capture.once("capture")
    apply = hosts.add_apply(1, target)
    confirmed = source.value("SELECT confirmed_flush_lsn::text FROM pg_replication_slots")

    relay.is_down = True
    source.run("INSERT INTO dbo.t SELECT generate_series(1, 5000)")
    capture = hosts.capture.start("capture")
    wait_for(lambda: hosts.capture.status("capture")["sequence"] > 5000, "the capture to go on")
    assert "only to its disk" in hosts.capture.piste("status --check", code=1) + hosts.capture.last_stdout
    server.shut_down(seconds=20)
    server.start()
    assert server.value(f"SELECT confirmed_flush_lsn <= '{confirmed}' FROM pg_replication_slots")

    capture.kill()
    lose_disk(hosts.capture)
    relay.is_down = False
    hosts.capture.once("capture")
    apply.once("apply")
    assert len(target.rows("dbo.t")) == 5000


def test_a_standby_takes_over_from_a_capture_that_is_cut_off_from_the_store(hosts, relay, minio, new_database):
    source, target = new_database("postgres"), new_database("postgres")
    source.run("CREATE TABLE dbo.t (id int PRIMARY KEY)")
    hosts.prepare_capture(source)
    hosts.capture.once("capture")
    older = hosts.capture.start("capture")
    older.wait_for_log("capturing")
    relay.is_down = True
    source.run("INSERT INTO dbo.t VALUES (1)")
    older.wait_for_log("only to its disk")
    hosts.variables = minio.variables()
    hosts.add_apply(1, target).start("apply")
    hosts.standby().start("capture")
    wait_for(lambda: target.value("SELECT to_regclass('dbo.t')") and target.rows("dbo.t") == [(1,)], "the row")
    relay.is_down = False
    assert older.process.wait(90) in (65, 78) and "taken over" in older.log


def test_credentials_as_parameters_reach_a_server_with_tls(tmp_path, authority, new_database):
    minio = Minio(tmp_path / "minio", authority)
    login = {"trailaccesskey": minio.user, "trailsecretkey": f"cmd:echo {minio.password}"}
    store = {"trailstore": f"s3://{BUCKET}", "trailendpoint": minio.url, "trailregion": minio.variables()["AWS_REGION"]}
    hosts = Hosts(tmp_path, store | login, {"SSL_CERT_FILE": str(authority.file)})
    try:
        source, target = new_database("postgres"), new_database("postgres")
        source.run("CREATE TABLE dbo.t (id int PRIMARY KEY); INSERT INTO dbo.t VALUES (1)")
        hosts.prepare_capture(source)
        hosts.capture.once("capture")
        (apply := hosts.add_apply(1, target)).once("apply")
        assert target.rows("dbo.t") == [(1,)]

        apply.piste("alter process=apply id=1 trailsecretkey=hush")
        refusal = apply.once("apply", code=78)
        assert "SignatureDoesNotMatch" in refusal and "hush" not in refusal
        apply.piste("alter process=apply id=1 trailstore=s3://no-such-bucket", **login)
        assert "NoSuchBucket" in apply.once("apply", code=78)
        apply.piste("alter process=apply id=1 trailaccesskey= trailsecretkey=")
        assert "has no credentials" in apply.once("apply", code=78)
    finally:
        hosts.close()
        minio.stop()
