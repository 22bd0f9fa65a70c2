"""Configuration, status and bad input."""

import os
import pwd
import re
import signal
import socket
import tomllib
from datetime import UTC, datetime

import pytest

from harness import servers
from harness.matrix import postgres
from harness.system import wait_for

CAPTURE = "prepare process=capture id=1 name=c dbtype=mssql server=localhost dbname=d user=u"


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (f"{CAPTURE} dmlinclud=dbo.%", 2, "unknown parameter 'dmlinclud': did you mean dmlinclude?"),
        (f"{CAPTURE} port=x", 2, "port must be a whole number from 1 to 65535, not 'x'"),
        (f"{CAPTURE} dmlinclude=orders", 2, "dmlinclude is malformed"),
        (f"{CAPTURE} loadinclude=dbo.%:X", 2, "write one of A, T, D, C and R"),
        (f"{CAPTURE} flushinterval=5", 2, "flushinterval is a parameter of process=apply only"),
        (f"{CAPTURE} USER=v", 2, "user is given twice"),
        (f"{CAPTURE} password=two words", 2, "the word after password is not of the form name=value"),
        (f"{CAPTURE} tls=off tlsca=x", 2, "tlsca has an effect only with tls=verify"),
        ("prepare process=capture id=1 dbtype=oracle", 2, "dbtype must be"),
        ("prepare process=capture id=one", 2, "id must be a whole number"),
        ("prepare process=apply id=1 cleanuptrail=1000", 2, "from -1 to 999"),
        ("prepare database=source dbtype=mssql server=localhost", 2, "dbname is missing"),
        ("prepare", 2, "say what to prepare"),
        ("show process=apply id=3", 78, "there is no apply 3"),
    ],
)
def test_a_wrong_command_gives_one_line_and_saves_nothing(home, words, code, message):
    error = home.piste(words, code=code)
    assert message in error and error.count("\n") == 1
    assert home.json("status") == {"healthy": False, "processes": []}


def test_prepare_alter_show_and_remove(home):
    home.piste(CAPTURE, "PASSWORD=s3cret", " DmlInclude = dbo.% ", "tlsca=ca.pem", "Port=1444\r")
    file = home.path("config/capture-1.toml")
    assert file.stat().st_mode & 0o777 == 0o600
    assert tomllib.loads(file.read_text())["tlsca"] == str(home.folder / "ca.pem")
    assert "exists already" in home.piste(CAPTURE, code=78)
    assert "already named c" in home.piste("prepare process=capture id=2 name=c", code=78)
    assert "only once" in home.piste("alter process=capture id=1 name=d", code=2)
    home.piste("alter process=capture id=1 port= loadparallel=2")
    shown = home.json("show process=capture id=1")["parameters"]
    assert (shown["port"], shown["loadparallel"], shown["dmlinclude"]) == (1433, 2, "dbo.%")
    assert "s3cret" not in str(shown) + home.piste("show process=capture id=1")
    assert home.status("capture")["state"] == "prepared"
    assert home.json("remove process=capture id=1")["result"] == "Completed"
    assert not file.exists()


def test_a_process_needs_only_an_id_and_gets_its_name_once(home):
    for process, name in (("capture", "name"), ("apply", "capturename")):
        home.piste(f"prepare process={process} id=1")
        home.piste(f"alter process={process} id=1 {name}=late")
        assert "only once" in home.piste(f"alter process={process} id=1 {name}=other", code=2)
        assert home.status(process)["name"] == "late"


@postgres
def test_a_change_to_a_running_process_takes_effect_at_its_next_start(simple):
    _, apply = simple.start()
    simple.alter("apply", 'filter=1,rule=(dbo.t;INSERT;"")')
    simple.source.run("INSERT INTO dbo.t VALUES (2, 'b')")
    simple.wait_until_equal()
    apply.stop()
    simple.home.start("apply")
    simple.source.run("INSERT INTO dbo.t VALUES (3, 'c'); DELETE FROM dbo.t WHERE id = 1")
    wait_for(lambda: simple.target.rows("dbo.t") == [(2, "b")], "the delete alone")


@pytest.mark.slow
def test_status_says_where_each_process_began_and_stands(simple):
    before, began = simple.home.json("status")["processes"], datetime.now(UTC)
    simple.source.run("INSERT dbo.t VALUES (2, 'b')")
    simple.home.once("apply")
    simple.home.once("capture")
    capture, apply = simple.home.json("status")["processes"]
    for field in ("position", "position_time"):
        assert [capture[f"start_{field}"], apply[f"start_{field}"]] == [process[field] for process in before]
        assert apply[field] < apply[f"latest_{field}"] == capture[f"latest_{field}"] == capture[field]
    assert began < datetime.fromisoformat(capture["started"]) < datetime.fromisoformat(capture["last_activity"])
    assert [capture[name] for name in ("server", "port", "dbname")] == [
        simple.source.parameters[name] for name in ("server", "port", "dbname")
    ]
    assert (apply["server"], apply["port"]) == (simple.target.parameters["account"], None)


def test_an_edited_file_reads_like_a_written_one(home):
    home.piste(CAPTURE, "dmlinclude=dbo.a,dbo.b")
    clean, file = home.json("show process=capture id=1"), home.path("config/capture-1.toml")
    edited = (
        file.read_text()
        .replace('"dbo.a,dbo.b"', '["dbo.a", "dbo.b"]')
        .replace("dbtype", "DbType")
        .replace("mssql", " MSSQL")
    )
    file.write_bytes(("\ufeff# a note\n\n" + edited + 'port = "1433"\n').replace("\n", "\r\n").encode())
    assert home.json("show process=capture id=1") == clean
    file.write_text("version = 1\npassword = s3cret\n")
    error = home.once("capture", code=78)
    assert "capture-1.toml: line 2" in error and "s3cret" not in error
    file.write_text("version = 99\n")
    assert "upgrade" in home.once("capture", code=78)


@pytest.mark.tls
def test_wrong_logins_to_sql_server_are_named_and_not_retried(tds, source, home):
    source.run("CREATE LOGIN reader WITH PASSWORD = 'Reader-2-Pw'; CREATE USER reader FOR LOGIN reader")
    for changes, message in [
        ({"password": "wrong-s3cret"}, "Login failed for user 'piste'"),
        ({"password": "env:UNSET"}, "UNSET"),
        ({"dbname": "nope"}, "Check dbname (nope)"),
        ({"tlsca": ""}, "tlsca"),
        ({"tlsca": "absent.pem"}, "absent.pem"),
        ({"user": "reader", "password": "Reader-2-Pw"}, "This needs sysadmin"),
    ]:
        tds.logins.clear()
        error = home.piste("prepare database=source", code=78, **source.parameters | changes)
        assert message in error.splitlines()[-1] and "s3cret" not in error and len(tds.logins) <= 1


def test_tls_modes(start_tds, authority, home):
    secure, plain = (
        servers.mssql_parameters(start_tds(tls=tls), authority) | {"dbtype": "mssql"} for tls in (True, False)
    )
    home.piste("prepare database=source", **secure | {"tlsca": "", "tls": "trust"})
    home.piste("prepare database=source", **plain)
    assert "does not offer TLS" in home.piste("prepare database=source", code=78, **plain | {"tls": "trust"})


@pytest.mark.slow
def test_a_server_that_does_not_answer_is_worth_retrying(home):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        home.piste(
            CAPTURE.replace("localhost", "127.0.0.1"), password="p", dmlinclude="%.%", port=closed.getsockname()[1]
        )
        assert "cannot connect to SQL Server at 127.0.0.1" in (log := home.once("capture", code=75))
    first, _, third = map(float, re.findall(r"trying again in ([\d.]+) s", log))
    assert third > 2 * first


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"password": "wrong-s3cret"}, "Incorrect username or password"),
        ({"dbname": "nope"}, "dbname: nope does not exist"),
        ({"warehouse": "none"}, "warehouse: none does not exist"),
        ({"role": "nope"}, "Role 'NOPE'"),
        ({"capturename": "tets"}, "did you mean test?"),
    ],
)
def test_a_wrong_apply_is_named(simple, edge, changes, message):
    own = {"capturename": "test", "mergetables": "DBO.T"}
    simple.home.piste("prepare process=apply id=2", **own | simple.target.parameters | changes)
    edge.requests.clear()
    error = simple.home.once("apply", 2, code=78)
    assert message in error and error.count("\n") == 1 and "s3cret" not in error
    assert sum("login" in path for path, _ in edge.requests) <= 1


@pytest.mark.slow
def test_what_is_missing_in_a_database_is_named_and_loses_nothing(pipe):
    source, target, home = pipe.source, pipe.target, pipe.home
    source.run("CREATE SCHEMA report")
    source.run("CREATE TABLE report.t (id int PRIMARY KEY); INSERT report.t VALUES (1)")
    home.piste("prepare process=capture id=1 name=c dmlinclude=report.% loadinclude=%.%", **source.parameters)
    home.piste("prepare process=apply id=1 capturename=c", **target.parameters)
    assert "piste prepare database=source" in home.once("capture", code=78)
    home.piste("prepare database=source", **source.parameters)
    home.once("capture")
    assert "piste prepare database=target" in home.once("apply", code=78)
    assert len(home.json("prepare database=target", **target.parameters)["actions"]) == 3
    assert home.json("prepare database=target", **target.parameters)["actions"] == []
    home.once("apply")
    pipe.assert_equal("report.t")


@pytest.mark.slow
def test_a_secret_is_read_anew_at_each_login(simple, tds):
    secret = simple.home.folder / "secret"
    secret.write_text(servers.PASSWORD + " \r\n \r\n")
    simple.home.piste("alter process=capture id=1 password=file:secret")
    simple.start()
    secret.write_text("Rotated-2-Pw\n")
    simple.source.run("ALTER LOGIN source_testdb WITH PASSWORD = 'Rotated-2-Pw'; INSERT dbo.t VALUES (2, 'b')")
    tds.cut_connections()
    simple.source = simple.source.another()
    simple.source.run("INSERT dbo.t VALUES (3, 'c')")
    simple.wait_until_equal()


@pytest.mark.slow
def test_status_follows_the_life_of_the_workers(simple):
    home = simple.home
    capture, apply = simple.start()
    wait_for(lambda: [p["lag_seconds"] for p in home.json("status")["processes"]] == [0, 0], "no lag")
    assert home.json("status")["healthy"] and home.status("capture")["pid"] == capture.process.pid
    assert home.status("apply")["position"] in home.piste("status process=apply")
    assert "already running" in home.once("capture", code=75)
    assert "Stop it first" in home.piste("remove process=apply id=1", code=75)
    apply.stop(signal.SIGINT)
    simple.source.run("INSERT dbo.t VALUES (2, 'b')")
    wait_for(lambda: home.status("apply")["lag_seconds"] > 0, "lag")
    assert home.status("apply")["position"] < home.status("capture")["position"]
    capture.kill()
    assert [(p["state"], p["healthy"]) for p in home.json("status")["processes"]] == [
        ("dead", False),
        ("stopped", False),
    ]


@pytest.mark.parametrize(
    ("dbtype", "server", "refusal"),
    [
        ("postgres", " one:5433 , [::1]:5434,other, ", None),
        ("postgres", "one,5433", "with the port in port="),
        ("postgres", "one:x,other", "with the port in port="),
        ("mssql", "one,other", "only with dbtype=postgres"),
    ],
)
def test_only_postgresql_takes_several_hosts(home, dbtype, server, refusal):
    said = home.piste("prepare process=apply id=1", dbtype=dbtype, server=server, code=2 if refusal else 0)
    assert (refusal or "Prepared") in said


@pytest.mark.skipif(os.getuid() != 0, reason="only root can write in another user's home")
def test_what_root_writes_in_another_users_home_stays_that_users(home):
    owner = pwd.getpwnam("nobody").pw_uid
    home.path("").mkdir()
    os.chown(home.path(""), owner, -1)
    home.piste("prepare process=apply id=1 capturename=test")
    home.piste("alter process=apply id=1 flushinterval=5")
    home.piste("stop")
    made = list(home.path("").rglob("*"))
    assert len(made) > 4 and {path.stat().st_uid for path in made} == {owner}
