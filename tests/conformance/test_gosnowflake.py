"""piste's requests beside those of gosnowflake, the driver whose protocol it speaks.

Both clients do the same things against the stand-in. Every field of every request must be equal, or be listed here.
"""

import json
import re
from urllib.parse import parse_qsl, urlsplit

import jwt
import pytest
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from harness import peers
from standins.certificates import new_key
from standins.snowflake.errors import HttpStatus

pytestmark = pytest.mark.short
OPTION = "adbc.snowflake.sql."

# Each field that differs in some request, with the reason. A field's name also covers all that is below it.
DIFFERENCES = {
    "header.user-agent": "piste gives its own name",
    "header.accept-encoding": "piste asks for no compressed replies",
    "header.client_app_id": "piste names the client in the login's body alone",
    "header.client_app_version": "the same",
}
LOGIN_DIFFERENCES = {
    "body.data.CLIENT_APP_VERSION": "the setting clientid names an earlier release",
    "body.data.CLIENT_ENVIRONMENT.APPLICATION": "piste gives its own name",
    **{
        f"body.data.CLIENT_ENVIRONMENT.{name}": "it describes the machine, or Go's runtime"
        for name in (
            "APPLICATION_PATH OS_VERSION OS_DETAILS ISA GO_VERSION CERT_REVOCATION_CHECK_MODE PLATFORM "
            "CORE_LOAD_ERROR CORE_FILE_NAME CGO_ENABLED"
        ).split()
    },
    "body.data.SESSION_PARAMETERS": "piste pins its own, and checks database and warehouse in the reply",
}
KEY_PAIR_DIFFERENCES = {
    "body.data.LOGIN_NAME": "piste names the user beside the token, as the Python connector does",
    "body.data.TOKEN.nbf": "gosnowflake gives a fixed day in 2015",
}
RETRY_DIFFERENCES = {
    "query.retry": "piste marks a retry as the SQL API asks",
    "query.retryReason": "gosnowflake reports why it retried",
    "query.clientStartTime": "and when it first tried",
}
POLL_DIFFERENCES = {
    "query.requestId": "piste gives every request its ids",
    "query.request_guid": "the same",
    "header.content-type": "piste gives none without a body",
}
UPLOAD_DIFFERENCES = {
    "header.user-agent": "piste gives its own name",
    "header.accept-encoding": "piste asks for no compressed replies",
    "header.accept": "reqwest accepts anything by default",
    "header.transfer-encoding": "piste gives the length, where gosnowflake sends chunks",
    "header.content-encoding": "gosnowflake repeats the file's type there",
}


def fields(request):
    """A request as one flat dictionary. Values that are new each time give way to their form."""
    url = urlsplit(request.target)
    found = {"method": request.method, "path": re.sub(r"/[0-9a-f]{16,}/.*", "/<id>", url.path)}
    found |= {f"query.{name}": value for name, value in parse_qsl(url.query)}
    found |= {f"header.{name.lower()}": value for name, value in request.headers.items()}
    for name in {"header.x-goog-meta-matdesc", "header.x-goog-meta-encryptiondata"} & set(found):
        found |= flatten(name, json.loads(found.pop(name)))
    if request.method == "POST":
        found |= flatten("body", json.loads(request.body or "{}"))
    if found.get("body.data.AUTHENTICATOR") == "SNOWFLAKE_JWT":
        token = found.pop("body.data.TOKEN")
        claims = jwt.decode(token, options={"verify_signature": False})
        claims["lifetime"] = claims.pop("exp") - claims.pop("iat")
        found |= flatten("body.data.TOKEN", claims | jwt.get_unverified_header(token))
    # Go writes out the fields that it leaves at their zero value.
    unset = {("body.isInternal", False), ("body.data.SVN_REVISION", ""), ("body.data.CLIENT_ENVIRONMENT.OCSP_MODE", "")}
    found = {name: value for name, value in found.items() if not any((name, value) == pair for pair in unset)}
    return {name: form(name, value) for name, value in found.items() if name != "header.content-length"}


def flatten(prefix, value):
    if not isinstance(value, dict):
        return {prefix: value}
    return {name: leaf for key, inner in value.items() for name, leaf in flatten(f"{prefix}.{key}", inner).items()}


def form(name, value):
    if name in ("body.sqlText", "body.sequenceId"):
        return type(value)
    if name in ("query.databaseName", "query.warehouse", "query.roleName", "body.data.ACCOUNT_NAME"):
        return value.strip('"').upper()
    if name.startswith("query.request"):
        return re.sub(r"[0-9a-f]", "x", value)
    if name in ("header.authorization", "body.oldSessionToken", "query.sig"):
        return re.sub(r"[0-9a-f]{32,}", "<secret>", value)
    if name.endswith(("sfc-digest", ".ContentEncryptionIV", ".queryId")):
        return len(value)
    # The stand-in draws the size of each master key.
    return type(value) if name.endswith((".EncryptedKey", ".keySize")) else value


def assert_alike(ours, theirs, *explanations):
    ours, theirs = fields(ours), fields(theirs)
    explained = {name for each in explanations for name in each}
    differing = {
        name: (ours.get(name), theirs.get(name)) for name in ours | theirs if ours.get(name) != theirs.get(name)
    }
    covered = {name: next((e for e in explained if f"{name}.".startswith(f"{e}.")), None) for name in differing}
    assert {name: values for name, values in differing.items() if not covered[name]} == {}
    assert explained - set(covered.values()) == set(), "these no longer differ"


@pytest.fixture
def run_gosnowflake(home, snowflake_standin, target):
    def run(login, *statements):
        given = target.parameters
        place = {"uri.protocol": "http", "uri.host": "127.0.0.1", "uri.port": str(urlsplit(given["url"]).port)}
        names = {"account": given["account"], "db": given["dbname"], "warehouse": given["warehouse"], "role": "LOADER"}
        # The second also turns OCSP checks off.
        offline = {"client_option.disable_telemetry": "true", "client_option.tls_skip_verify": "true"}
        options = {OPTION + name: value for name, value in (place | names | offline).items()}
        script = {"options": options | login | {"username": given["user"]}, "statements": statements}
        return peers.run("run_gosnowflake.py", script, home.folder, HTTPS_PROXY=snowflake_standin.url)

    return run


def record(standin, action, interfere=lambda request: None):
    requests = []
    standin.on_request = lambda request: (requests.append(request), interfere(request))
    action()
    standin.on_request = lambda request: None
    return requests


@pytest.mark.parametrize("way", ["password", "key pair", "access token", "oauth"])
def test_login_and_logout(home, snowflake_standin, edge, target, run_gosnowflake, way):
    key, password = new_key(), target.parameters["password"]
    edge.public_key = key.public_key()
    (home.folder / "key.pem").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    auth_type, token = f"{OPTION}auth_type", f"{OPTION}client_option.auth_token"
    our_login, their_login = {
        "password": ({"password": password}, {"password": password}),
        "key pair": (
            {"privatekeyfile": "key.pem"},
            {auth_type: "auth_jwt", f"{OPTION}client_option.jwt_private_key": "key.pem"},
        ),
        "access token": ({"token": edge.access_token}, {auth_type: "auth_pat", token: edge.access_token}),
        "oauth": ({"oauthtoken": edge.oauth_token}, {auth_type: "auth_oauth", token: edge.oauth_token}),
    }[way]
    parameters = target.add_limited_role(home) | {"password": ""} | our_login
    ours = record(snowflake_standin, lambda: home.piste("validate database=target", **parameters))
    theirs = record(snowflake_standin, lambda: run_gosnowflake(their_login))
    assert fields(theirs[0])["body.data.CLIENT_ENVIRONMENT.PLATFORM"] == ["disabled"]
    assert_alike(ours[0], theirs[0], DIFFERENCES, LOGIN_DIFFERENCES, KEY_PAIR_DIFFERENCES if way == "key pair" else {})
    assert_alike(ours[-1], theirs[-1], DIFFERENCES)


def is_query(request):
    return request.target.startswith("/queries/v1/query-request")


def test_a_query_with_its_retry_renewal_and_poll(home, snowflake_standin, edge, target, run_gosnowflake):
    def troubled(action):
        """The first statement meets a 503, then an expired token, and then has to be polled for."""
        troubles = ["unavailable", "expired"]

        def interfere(request):
            trouble = troubles.pop(0) if is_query(request) and troubles else None
            if trouble == "unavailable":
                raise HttpStatus(503)
            edge.logins[-1].expired |= trouble == "expired"

        _, query, retry, renewal, repeat, poll, *_ = record(snowflake_standin, action, interfere)
        ids = [dict(parse_qsl(urlsplit(request.target).query)) for request in (query, retry, repeat)]
        assert len({each["requestId"] for each in ids}) == 1 and len({each["request_guid"] for each in ids}) == 3
        return query, retry, renewal, repeat, poll

    parameters, edge.polls = target.add_limited_role(home), 1
    ours = troubled(lambda: home.piste("validate database=target", **parameters))
    theirs = troubled(lambda: run_gosnowflake({"password": parameters["password"]}, "SELECT 1"))
    for our, their, more in zip(ours, theirs, [{}, RETRY_DIFFERENCES, {}, {}, POLL_DIFFERENCES], strict=True):
        assert_alike(our, their, DIFFERENCES, more)


def test_put_and_its_encrypted_upload(pipe, snowflake_standin, edge, run_gosnowflake):
    def put_and_upload(action):
        requests = record(snowflake_standin, action)
        put = next(request for request in requests if is_query(request) and b'"PUT ' in request.body)
        return put, next(request for request in requests if request.method == "PUT")

    pipe.source.run("CREATE TABLE dbo.t (id int PRIMARY KEY); INSERT dbo.t VALUES (1)")
    pipe.prepare(bulkthreshold=1)
    (file := pipe.home.folder / "0.parquet").write_bytes(b"some bytes")
    statement = f"PUT 'file://{file}' '@PISTE.FILES/go/' AUTO_COMPRESS = FALSE OVERWRITE = TRUE"
    our_put, our_upload = put_and_upload(pipe.sync)
    login = {"password": pipe.target.parameters["password"]}
    their_put, their_upload = put_and_upload(lambda: run_gosnowflake(login, statement))
    assert edge.account.stages["DWH", "PISTE", "FILES"].files["go/0.parquet"] == b"some bytes"
    assert_alike(our_put, their_put, DIFFERENCES)
    assert_alike(our_upload, their_upload, UPLOAD_DIFFERENCES)


def test_a_difference_that_is_not_listed_fails(home, snowflake_standin, target):
    parameters = target.add_limited_role(home)
    query = record(snowflake_standin, lambda: home.piste("validate database=target", **parameters))[1]
    assert_alike(query, query)
    with pytest.raises(AssertionError, match="asyncExec"):
        assert_alike(query._replace(body=query.body.replace(b'"asyncExec":false', b'"asyncExec":"false"')), query)
