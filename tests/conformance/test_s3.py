"""Uploads to a real S3 server, which checks each signature and what the temporary credentials allow."""

import io
import threading

import pyarrow.parquet as pq
import pytest

from harness.minio import BUCKET, DOMAIN, Minio, MinioStorage
from harness.samples import numbers

ROWS = 300


@pytest.fixture(scope="module")
def minio(tmp_path_factory, authority):
    server = Minio(tmp_path_factory.mktemp("minio"), authority)
    yield server
    server.stop()


@pytest.fixture
def storage(minio, pipe, snowflake_standin, edge):
    """piste reaches the bucket by its host name, through the stand-in's proxy."""
    storage = edge.storage = MinioStorage(snowflake_standin.url, minio)
    snowflake_standin.routes[f"{BUCKET}.{DOMAIN}:443"] = minio.port
    pipe.home.environment["HTTPS_PROXY"] = snowflake_standin.url
    one_at_a_time = threading.Lock()

    def collect(sql):
        if "FROM '@" in sql:
            with one_at_a_time:
                storage.collect()

    edge.before = collect
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY, v varchar(20))")
    pipe.source.run(f"INSERT dbo.t SELECT n, 'loaded' FROM {numbers(ROWS)}")
    return storage


@pytest.mark.parametrize("encryption", [pytest.param("SNOWFLAKE_FULL", marks=pytest.mark.short), "SNOWFLAKE_SSE"])
def test_a_load_and_its_changes_arrive_through_the_bucket(pipe, storage, authority, encryption):
    pipe.target.create_schemas("piste")
    pipe.target.run(f"CREATE STAGE piste.files ENCRYPTION = (TYPE = '{encryption}')")
    pipe.prepare(tlsca=authority.file, bulkthreshold=1)
    pipe.home.once("capture")
    log = pipe.home.once("apply")
    pipe.source.run("UPDATE dbo.t SET v = 'changed'")
    pipe.home.once("capture")
    assert "WARN" not in log + pipe.home.once("apply")
    pipe.assert_equal()
    objects = list(storage.objects.values())
    assert len(objects) == 2
    if encryption == "SNOWFLAKE_SSE":
        assert [len(pq.read_table(io.BytesIO(stored))) for stored in objects] == [ROWS, ROWS]
    else:
        assert not any(b"PAR1" in stored for stored in objects)


@pytest.mark.parametrize(
    ("credential", "code"), [("AWS_SECRET_KEY", "SignatureDoesNotMatch"), ("AWS_TOKEN", "InvalidTokenId")]
)
def test_the_server_refuses_other_credentials_and_piste_shows_its_code(pipe, storage, authority, credential, code):
    storage.wrong_credentials = {credential: "not-the-one-that-was-issued"}
    pipe.prepare(tlsca=authority.file, bulkthreshold=1)
    pipe.home.once("capture")
    apply = pipe.home.start("apply")
    apply.wait_for_log("the stage's storage answered")
    assert f"({code})" in apply.log and "not-the-one" not in apply.log
    storage.collect()
    assert storage.objects == {}
