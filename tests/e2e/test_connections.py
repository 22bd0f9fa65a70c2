"""Connections as people have them: URLs, variables, password files, sockets, certificates and commands."""

import os
import socket
import subprocess

import pytest

from harness.matrix import on, postgres
from harness.servers import PASSWORD, USER
from harness.system import wait_for


def validate(home, *words, code=0, **parameters):
    """Logs in, and fails with 78 if that is refused."""
    return home.piste("prepare database=target", *words, code=code, **parameters)


@on("mssql-snowflake", "postgres-mssql")
def test_a_url_is_taken_wherever_a_connection_is(pipe):
    home, source, target = pipe.home, pipe.source.url(), pipe.target.url()
    pipe.create("dbo.t", "id int PRIMARY KEY")
    pipe.source.run("INSERT INTO dbo.t VALUES (1)")
    home.piste("prepare database=source", source)
    home.piste("prepare database=target", url=target)
    home.piste("validate database=source", server=source)
    home.piste("prepare process=capture id=1 name=c dmlinclude=dbo.% loadinclude=dbo.%", source=source)
    home.piste("prepare process=apply id=1 capturename=c", pipe.target.url(password="wrong"))
    home.piste("alter process=apply id=1", target)
    pipe.sync()
    pipe.assert_equal()
    assert PASSWORD not in home.piste("show process=capture id=1") + home.piste("status --json")


@pytest.mark.parametrize(
    "words",
    [
        ["status", "postgres://u:hush@db.test/d?sslmode=require"],
        ["postgres://u:hush@db.test/d"],
        ["help", "password=hush"],
        ["supervise", "password=hush"],
        ["dashboard", "--listen", "postgres://u:hush@db.test"],
        ["prepare", "database=source", "postgres://u:hush/x@db.test/d"],
        ["prepare", "database=source", "mysql://u:hush@db.test/d"],
        ["prepare", "database=postgres://u:hush@db.test/d"],
        ["prepare", "database=source", "dbtype=mssql server=db.test password=hush"],
        ["prepare", "database=source", "Server=db.test;User Id=u;Password=hush"],
        ["prepare", "database=source", "dbtype=mssql", "server=u:hush@db.test"],
        ["prepare", "database=source", "dbtype=mssql", "password=a", "hush=b"],
        ["prepare", "database=source", "dbtype=mssql", "password:hush=b"],
        ["prepare", "database=source", "dbtype=mssql", "pasword=hush"],
        ["prepare", "database=source", "dbtype=mssql", "hush=="],
        ["prepare", "database=source", "dbtype=mssql", "x9hush=", "x9hush="],
        ["init", "source=u:hush@db.test/d", "target=postgres://db.test/d"],
    ],
    ids=lambda words: "-".join(word[:9] for word in words),
)
def test_a_secret_in_the_wrong_place_is_not_echoed(home, words):
    assert "hush" not in home.run("piste", *words, code=2) + home.last_stdout


@postgres
def test_pg_variables_and_the_password_file(pipe):
    home, given = pipe.home, pipe.target.parameters
    home.environment |= {"PGHOST": "127.0.0.1", "PGPORT": str(given["port"]), "PGUSER": USER, "PGSSLMODE": "require"}
    home.environment["PGPASSFILE"] = str(file := home.folder / "pgpass")
    url = f"postgresql:///{given['dbname']}"
    assert "Give it in password, PGPASSWORD or ~/.pgpass" in validate(home, url, code=78)
    file.write_text(f"other:*:*:*:wrong\r\n127.0.0.1:{given['port']}:*:{USER}:{PASSWORD}\r\n")
    file.chmod(0o644)
    assert "chmod 600" in validate(home, url, code=78)
    file.chmod(0o600)
    validate(home, url)
    home.environment["PGPASSWORD"] = "wrong"
    assert "PGPASSWORD" in validate(home, url, code=78)

    home.piste("prepare process=apply id=1 capturename=c", url)
    stored = home.path("config/apply-1.toml").read_text()
    assert f"port = {given['port']}" in stored and 'tls = "trust"' in stored and "password" not in stored


@pytest.mark.slow
@postgres
def test_a_command_gives_the_secret_at_each_login_and_a_variable_the_server(simple):
    home = simple.home
    (secret := home.folder / "secret").write_text(PASSWORD)
    home.environment["SHOP_HOST"] = "127.0.0.1"
    simple.alter("apply", password=f"cmd:cat {secret} # hush", host="env:SHOP_HOST")
    _, apply = simple.start()
    secret.unlink()
    simple.target.run(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    )
    simple.source.run("INSERT INTO dbo.t VALUES (2, 'b')")
    wait_for(lambda: "the command for password: it has failed" in home.piste("status"), "the whole error")
    assert "hush" not in apply.log + home.piste("status --json") + home.piste("show process=apply id=1")
    secret.write_text(PASSWORD)
    simple.wait_until_equal()
    wait_for(lambda: home.status("apply")["last_error"]["recovered"], "the recovery")
    [row] = [line for line in home.piste("status").splitlines() if line.startswith("apply 1")]
    assert row.endswith(" -")


class Certificates:
    """Made with OpenSSL, as PostgreSQL's manual has people make them."""

    def __init__(self, folder):
        self.folder = folder
        self.self_signed("root")
        self.self_signed("other_root")

    def openssl(self, words):
        subprocess.run(["openssl", *words.split()], cwd=self.folder, check=True, capture_output=True)

    def self_signed(self, name, common_name=None):
        key = f"-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key"
        self.openssl(f"req -new -x509 -days 9 {key} -out {name}.crt -subj /CN={common_name or name}")
        return self.folder / f"{name}.crt"

    def issued(self, name, common_name, extension=None, root="root"):
        """Without an extension, OpenSSL before 3.2 makes one of X.509 version 1."""
        self.openssl(f"req -new -newkey rsa:2048 -nodes -keyout {name}.key -out {name}.csr -subj /CN={common_name}")
        (self.folder / "extension").write_text(extension or "")
        signing = f"-CA {root}.crt -CAkey {root}.key -CAcreateserial" + (" -extfile extension" if extension else "")
        self.openssl(f"x509 -req -in {name}.csr -days 9 {signing} -out {name}.crt")
        return self.folder / f"{name}.crt"


def use_certificate(server, certificate):
    pem = certificate.read_bytes() + certificate.with_suffix(".key").read_bytes()
    (server.folder / "server.pem").write_bytes(pem)
    server.shut_down()
    server.start()


@pytest.mark.slow
def test_the_certificates_that_libpq_accepts(own_server, home):
    server, made = own_server(), Certificates(home.folder)
    url = server.create_database("app").url(server="localhost", tlsca=None)

    use_certificate(server, made.self_signed("pinned", "snakeoil"))
    validate(home, url, sslrootcert="pinned.crt")
    made.self_signed("twin", "snakeoil")
    assert "the server's own if that is self-signed" in validate(home, url, sslrootcert="twin.crt", code=78)
    validate(home, url, sslmode="require")

    for extension in (None, "basicConstraints=CA:FALSE"):
        use_certificate(server, made.issued("server", "localhost", extension))
        validate(home, url, sslmode="verify-full", sslrootcert="root.crt", channel_binding="require")
        validate(home, url, sslrootcert="other_root.crt", code=78)
        assert "tls=verifyca" in validate(home, url, host="127.0.0.1", sslrootcert="root.crt", code=78)
        validate(home, url, host="127.0.0.1", sslmode="verify-ca", sslrootcert="root.crt")
        validate(home, url, host="127.0.0.1", sslmode="verify-ca", sslrootcert="other_root.crt", code=78)

    use_certificate(server, made.issued("server", "localhost", "subjectAltName=DNS:db.test"))
    validate(home, url, sslrootcert="root.crt", code=78)


@pytest.mark.slow
def test_sockets_client_certificates_and_channel_binding(own_server, home):
    made = Certificates(home.folder)
    server = own_server(unix_socket_directories="..")
    database = server.create_database("app")
    validate(home, database.url(), channel_binding="require")
    validate(home, database.url(tlsca=None), sslmode="prefer", channel_binding="prefer")

    (server.folder / "root.crt").write_bytes((home.folder / "root.crt").read_bytes())
    os.chmod(server.folder / "root.crt", 0o644)
    server.psql("postgres", "CREATE ROLE plain SUPERUSER LOGIN PASSWORD 'hush'")
    rules = ["local all all trust", "host all plain all password", "hostssl all all all cert"]
    (server.data / "pg_hba.conf").write_text("\n".join(rules))
    server.settings["ssl_ca_file"] = "../root.crt"
    server.shut_down()
    server.start()

    validate(home, f"postgres://{USER}@/app?host={server.folder}&port={server.port}")
    validate(home, database.url(user="plain", password="hush"))
    refusal = validate(home, database.url(user="plain", password="hush"), channel_binding="require", code=78)
    assert "no login that is bound to TLS" in refusal

    url = database.url(password=None)
    assert "certificate" in validate(home, url, code=78)
    made.issued("client", USER)
    validate(home, url, sslcert="client.crt", sslkey="client.key")
    made.issued("stranger", USER, root="other_root")
    assert "ssl_ca_file" in validate(home, url, sslcert="stranger.crt", sslkey="stranger.key", code=78)


@pytest.mark.parametrize(
    "url", ["postgres://u:p@{}/d?connect_timeout=1", "sqlserver://{};database=d;user=u;password=p;loginTimeout=1"]
)
def test_a_urls_time_limit_ends_the_wait_for_a_server_that_does_not_answer(home, url):
    # While its one place in the queue is taken, the listener answers no further connection.
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener:
        host, port = listener.getsockname()
        with socket.create_connection((host, port)):
            assert "no answer within 1 s" in validate(home, url.format(f"{host}:{port}"), code=75)
