"""Logins, results and uploads, against the scripted edge."""

import subprocess
import time

import jwt
import pytest
from cryptography.hazmat.primitives.serialization import BestAvailableEncryption, Encoding, NoEncryption, PrivateFormat

from harness.system import wait_for
from standins.certificates import new_key
from standins.snowflake.edge import SECOND_FACTOR
from standins.snowflake.errors import HttpStatus
from standins.snowflake.storage import GLOBAL_S3_HOST, MOST_AZURE_BYTES, REGIONAL_S3_HOST


@pytest.fixture(scope="module")
def key():
    return new_key()


def prepare(home, target, code=0, **changes):
    return home.piste("prepare database=target", code=code, **target.parameters | changes)


@pytest.mark.parametrize("form", [PrivateFormat.PKCS8, PrivateFormat.TraditionalOpenSSL])
def test_key_pair_login(home, edge, target, key, form):
    edge.public_key, pem = key.public_key(), key.private_bytes(Encoding.PEM, form, NoEncryption())
    (home.folder / "key.p8").write_bytes(pem)
    (home.folder / "saved.p8").write_bytes(b"\xef\xbb\xbf" + pem.replace(b"\n", b"\r\n"))
    home.environment["KEY"] = pem.decode().replace("\n", "\\n")
    for given in [
        {"privatekeyfile": "key.p8"},
        {"privatekeyfile": "saved.p8"},
        {"privatekey": pem.decode()},
        {"privatekey": "env:KEY"},
    ]:
        assert "Prepared DWH" in prepare(home, target, password="", authtype=1, account="Xy_1.eu-west-1", **given)


@pytest.mark.parametrize("cipher", ["des3", "aes256"])
def test_an_encrypted_key_needs_its_passphrase(home, edge, target, key, cipher):
    edge.public_key, plain = key.public_key(), key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    encrypt = ["openssl", "pkcs8", "-topk8", "-v2", cipher, "-passout", "pass:open sesame"]
    pem = subprocess.run(encrypt, input=plain, capture_output=True, check=True).stdout
    (home.folder / "key.p8").write_bytes(b"\xef\xbb\xbf" + pem.replace(b"\n", b"\r\n"))
    given = {"password": "", "privatekeyfile": "key.p8"}
    assert "Prepared DWH" in prepare(home, target, privatekeypassphrase="open sesame", **given)
    assert "Give privatekeypassphrase" in prepare(home, target, 78, **given)
    error = prepare(home, target, 78, privatekeypassphrase="barley", **given)
    assert "key.p8) cannot be decrypted" in error and "barley" not in error


def test_a_key_in_openssls_old_encrypted_form_is_refused_by_name(home, edge, target, key):
    pem = key.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, BestAvailableEncryption(b"x"))
    (home.folder / "key.p8").write_bytes(pem)
    assert "key.p8) is encrypted in OpenSSL's old form" in prepare(
        home, target, 78, authtype=1, privatekeyfile="key.p8"
    )


def test_the_secret_says_how_to_log_in(home, edge, target):
    assert "Prepared DWH" in prepare(home, target, password="", token=edge.access_token)
    assert "Prepared DWH" in prepare(home, target, password="", oauthtoken=edge.oauth_token)
    assert "may have expired" in prepare(home, target, 78, password="", oauthtoken=edge.access_token)
    assert "two ways to log in" in prepare(home, target, 78, privatekeyfile="key.p8")
    assert "give privatekeyfile or token" in prepare(home, target, 78, password="wrong")


@pytest.mark.parametrize("user", SECOND_FACTOR)
def test_an_account_that_demands_a_second_factor_is_explained_and_asked_once(home, edge, target, user):
    edge.second_factor, logins = SECOND_FACTOR[user], []
    edge.before_login = logins.append
    error = prepare(home, target, 78)
    assert edge.second_factor.message in error and "Give privatekeyfile or token in place of password" in error
    assert "Check account" not in error and len(logins) == 1
    assert "Prepared DWH" in prepare(home, target, password="", token=edge.access_token)


def test_an_account_in_the_form_of_sql_is_told_to_use_a_hyphen(home, snowflake_standin, target):
    home.environment["HTTPS_PROXY"] = snowflake_standin.url
    assert "write acme-prod" in prepare(home, target, 78, account="ACME.PROD", url="")


def test_piste_names_a_supported_driver_unless_clientid_names_another(home, edge, target):
    clients = []
    edge.before_login = lambda data: clients.append((data["CLIENT_APP_ID"], data["CLIENT_APP_VERSION"]))
    prepare(home, target)
    name, version = clients[-1]
    assert name == "Go" and tuple(map(int, version.split("."))) >= (1, 11, 2)
    prepare(home, target, clientid="Go/2.0.1")
    assert clients[-1] == ("Go", "2.0.1")


def test_a_login_that_is_sent_again_is_signed_anew(home, edge, target, key):
    edge.public_key, tokens = key.public_key(), []
    (home.folder / "key.p8").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))

    def stall_once(data):
        tokens.append(data["TOKEN"])
        if len(tokens) == 1:
            issued = jwt.decode(tokens[0], options={"verify_signature": False})["iat"]
            wait_for(lambda: time.time() > issued + 1, "the next second")
            raise HttpStatus(503)

    edge.before_login = stall_once
    prepare(home, target, password="", privatekeyfile="key.p8")
    assert len(set(tokens)) == 2


def test_an_accounts_limit_on_results_hides_no_rows(pipe, edge):
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY); INSERT dbo.t VALUES (1), (2), (3)")
    pipe.prepare()
    pipe.sync()
    edge.default_parameters["ROWS_PER_RESULTSET"] = 1
    assert "Equal: 1, different: 0" in pipe.home.piste("compare id=1")


def test_other_bad_keys_are_named(home, edge, target, key):
    (home.folder / "junk").write_text("not a key")
    (home.folder / "unknown").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    (home.folder / "binary").write_bytes(key.private_bytes(Encoding.DER, PrivateFormat.PKCS8, NoEncryption()))
    (home.folder / "wide").write_bytes((home.folder / "unknown").read_text().encode("utf-16"))
    for file, message in [
        ("junk", "is no RSA private key"),
        ("binary", "openssl pkey -inform DER"),
        ("wide", "Save a PEM key as UTF-8"),
        ("absent", "No such file"),
        ("unknown", "RSA_PUBLIC_KEY of user piste"),
    ]:
        error = prepare(home, target, 78, authtype=1, privatekeyfile=file)
        assert message in error and file in error and error.count("\n") == 1


def test_a_key_in_place_of_its_file_is_never_printed(home, target, key):
    pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()
    given = target.parameters | {"password": ""}
    printed = home.piste("prepare process=merge id=1", code=2, **given, privatekeyfile=pem)
    assert "privatekeyfile must name a file" in printed
    # As a shell passes it without quotes.
    printed += home.piste("prepare process=merge id=1", *f"privatekeyfile={pem}".split(), code=2, **given)

    home.piste("prepare process=merge id=1", **given)
    with home.path("config/merge-1.toml").open("a") as stored:
        stored.write(f"privatekeyfile = '''/home/user/{pem}'''\n")
    for words, code in [("show process=merge id=1", 78), ("run", 78), ("validate", 78), ("status --json", 0)]:
        home.piste(words, code=code)
        assert "merge-1.toml: privatekeyfile must name a file" in home.last_stdout + home.last_stderr
        printed += home.last_stdout + home.last_stderr
    printed += home.once("merge", code=78)
    printed += "".join(file.read_text() for file in home.path("state").rglob("*.json"))
    assert [line for line in pem.splitlines()[1:-1] if line in printed] == []


def test_access_token_login(home, edge, target):
    assert "Prepared DWH" in prepare(home, target, authtype=2, password=edge.access_token)
    assert "Incorrect username or password" in prepare(home, target, 78, authtype=2)


@pytest.mark.slow
@pytest.mark.parametrize(("arrow", "chunk_headers"), [(True, False), (False, True)])
def test_results_come_by_polling_and_in_chunks(simple, edge, arrow, chunk_headers):
    edge.arrow, edge.chunk_headers, edge.chunk_rows, edge.polls = arrow, chunk_headers, 1, 2
    simple.source.run("UPDATE dbo.t SET v = 'b'")
    assert "WARN" not in simple.sync()
    edge.chunk_rows, edge.polls = 100, 0
    simple.assert_equal()


@pytest.mark.parametrize("cloud", ["S3", "AZURE", "GCS", "GCS_PRESIGNED"])
@pytest.mark.parametrize("encryption", ["SNOWFLAKE_SSE", "SNOWFLAKE_FULL"])
def test_uploads_through_a_proxy_to_each_cloud(pipe, snowflake_standin, edge, authority, cloud, encryption):
    edge.storage.cloud, edge.storage.expired_uploads = cloud, 1
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY); INSERT dbo.t VALUES (1), (2)")
    pipe.target.create_schemas("piste")
    pipe.target.run(f"CREATE STAGE piste.files ENCRYPTION = (TYPE = '{encryption}')")
    pipe.home.environment["HTTPS_PROXY"] = snowflake_standin.url
    pipe.prepare(url="acme.snowflake.test", tlsca=authority.file, bulkthreshold=1)
    assert "WARN" not in pipe.home.once("capture").partition("capturing")[2] + pipe.home.once("apply")
    pipe.assert_equal()
    storage = {"S3": ["bucket.s3.test:443"], "AZURE": ["stages.blob.azure.test:443"], "GCS": ["gcs.test:443"]}
    assert snowflake_standin.tunnels == {"acme.snowflake.test:443", *storage.get(cloud, [])}
    assert edge.account.stages["DWH", "PISTE", "FILES"].server_side_encryption == (encryption == "SNOWFLAKE_SSE")


@pytest.fixture
def proxied(pipe, snowflake_standin, authority):
    """Prepares an apply that can log in only through the stand-in's proxy, so its uploads go there too."""

    def prepare_apply():
        pipe.home.environment["HTTPS_PROXY"] = snowflake_standin.url
        pipe.prepare(url="acme.snowflake.test", tlsca=authority.file, bulkthreshold=1)

    return prepare_apply


@pytest.mark.slow
def test_s3_is_reached_in_its_region_and_a_redirect_is_explained(pipe, snowflake_standin, edge, proxied):
    edge.storage.cloud, edge.storage.stage_info = "S3", {"endPoint": None}
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY); INSERT dbo.t VALUES (1)")
    proxied()
    pipe.sync()
    pipe.assert_equal()
    assert snowflake_standin.tunnels == {"acme.snowflake.test:443", f"{REGIONAL_S3_HOST}:443"}

    edge.storage.stage_info["region"] = None
    pipe.source.run("INSERT dbo.t VALUES (2)")
    pipe.home.once("capture")
    redirect = f"403 Forbidden (AccessDenied) after a redirect from {GLOBAL_S3_HOST} to {REGIONAL_S3_HOST}"
    pipe.home.start("apply").wait_for_log(redirect)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["postgres"], indirect=True)
def test_a_load_beyond_azures_limit_for_one_request_goes_in_several_files(pipe, edge, proxied):
    def skip_the_rows(sql):
        """The stand-in would take long to read them."""
        if sql.startswith("COPY INTO"):
            raise HttpStatus(503)

    edge.storage.cloud, edge.before = "AZURE", skip_the_rows
    # Binary values travel as hexadecimal digits, which take twice the room and do not compress.
    noise = "SELECT string_agg(sha512(int4send(n)), '') AS v FROM generate_series(1, 16384) n"
    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY, v bytea)")
    pipe.source.run(f"INSERT INTO dbo.t SELECT id, int4send(id) || v FROM generate_series(1, 34) id, ({noise}) noise")
    proxied()
    pipe.home.once("capture")
    apply = pipe.home.start("apply")
    apply.wait_for_log("answered")
    assert "RequestBodyTooLarge" not in apply.log
    assert sum(size for _, size in edge.storage.uploads) > MOST_AZURE_BYTES


def test_an_unknown_certificate_is_refused_unless_trusted(home, snowflake_standin, target):
    home.environment["HTTPS_PROXY"] = snowflake_standin.url
    assert "tlsca" in prepare(home, target, 78, url="acme.snowflake.test")
    assert "Prepared DWH" in prepare(home, target, url="acme.snowflake.test", tls="trust")


def test_an_idle_session_sends_heartbeats(simple, edge):
    edge.master_seconds = 1
    simple.start()
    wait_for(lambda: any(path == "/session/heartbeat" for path, _ in edge.requests), "a heartbeat")
