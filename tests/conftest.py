"""`source` is SQL Server and `target` Snowflake, unless a test is parametrized with others.

Those two are real servers if the environment names any, unless the test scripts a stand-in.
"""

import contextlib
import gc
import os
import re
import shlex
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from harness import servers
from harness.home import Home
from harness.merging import Merging
from harness.mssql import Mssql
from harness.pipeline import Pipeline
from harness.postgres_server import PostgresServer
from harness.selection import further_cases, uses_postgres
from harness.snowflake import Snowflake
from harness.system import memory_folder
from standins.certificates import Authority

if folder := memory_folder():
    PostgresServer.PARENT_FOLDER = folder
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", str(folder))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Adds the marks by which `cargo xtask conformance` selects tests, before `-m` looks at them.

    Leaves out the slow tests, unless a path, `-k` or `-m` selects what is to run.
    """
    for item in further_cases(items):
        item.add_marker("slow")
    if not any(config.getoption(name) for name in ("file_or_dir", "keyword", "markexpr")):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    for item in items:
        if item.path.parent.name == "conformance":
            item.add_marker("conformance")
        elif uses_postgres(item):
            item.add_marker("uses_postgres")


def pytest_collection_finish():
    """Keeps the garbage collector off the imported modules, and off the stand-ins' short-lived syntax trees."""
    gc.freeze()
    gc.set_threshold(20_000)


def wants_tls(request):
    """Setting TLS up is a large part of what a short run of piste costs, so only marked tests pay for it."""
    return any(map(request.node.get_closest_marker, ("tls", "conformance")))


def real_server(request, variable, standin):
    if variable in os.environ and standin not in request.fixturenames:
        return dict(word.split("=", 1) for word in shlex.split(os.environ[variable]))


def scratch_name():
    return f"PISTE_TEST_{uuid.uuid4().hex[:12].upper()}"


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="session")
def sent_tsql(tmp_path_factory):
    """Every statement that piste sends to a stand-in must also pass Microsoft's parser."""
    statements = {}
    yield statements
    folder = tmp_path_factory.mktemp("tsql")
    for number, sql in enumerate(statements.values()):
        (folder / f"{number}.sql").write_text(sql)
    if statements:
        command = [Path(sys.executable).with_name("maxdop"), "--parser-version", "2016", "--write", folder]
        parsed = subprocess.run(command, capture_output=True, text=True)
        assert parsed.returncode == 0, parsed.stderr


@pytest.fixture
def start_tds(authority, sent_tsql):
    started = []

    def start(platform="own", tls=True):
        started.append(servers.start_mssql(authority if tls else None, platform))
        return started[-1]

    yield start
    for server in started:
        server.stop()
        sent_tsql.update({re.sub(r"\d+", "0", sql): sql for sql in server.statements})


@pytest.fixture
def tds(request, start_tds):
    return start_tds(tls=wants_tls(request))


@pytest.fixture
def snowflake_standin(authority):
    server = servers.start_snowflake(authority)
    yield server
    server.stop()


@pytest.fixture
def edge(snowflake_standin):
    return snowflake_standin.edge


@pytest.fixture(scope="session")
def postgres_server(authority):
    server = PostgresServer(authority)
    yield server
    server.stop()


@pytest.fixture
def own_server(authority):
    """Starts a PostgreSQL server for this test alone. It takes `version`, `environment` and settings."""
    with contextlib.ExitStack() as ends:

        def start(version=None, **settings):
            server = PostgresServer(authority, version, **settings)
            ends.callback(server.stop)
            return server

        yield start


@pytest.fixture
def target_tds(request, start_tds):
    return start_tds(tls=wants_tls(request))


@pytest.fixture
def new_database(request, authority):
    """Gives an empty database of some kind, with a schema dbo."""

    def mssql(standin):
        if not (real := real_server(request, "PISTE_TEST_MSSQL", standin)):
            return Mssql(**servers.mssql_parameters(request.getfixturevalue(standin), authority))
        master, name = Mssql(**real | {"dbname": "master"}), scratch_name()
        master.run(f"CREATE DATABASE {name}")
        ends.callback(
            master.run, f"ALTER DATABASE {name} SET SINGLE_USER WITH ROLLBACK IMMEDIATE; DROP DATABASE {name}"
        )
        return master.another(dbname=name)

    def postgres(_):
        assert any(map(request.node.get_closest_marker, ("uses_postgres", "conformance"))), (
            "Mark this test with `pytest.mark.uses_postgres`, or it will run on one version of PostgreSQL only"
        )
        server, name = request.getfixturevalue("postgres_server"), scratch_name()
        ends.callback(server.drop_database, name)
        return ends.enter_context(contextlib.closing(server.create_database(name, tls=wants_tls(request))))

    def snowflake(_):
        real = real_server(request, "PISTE_TEST_SNOWFLAKE", "snowflake_standin")
        database = Snowflake(**real or servers.snowflake_parameters(request.getfixturevalue("snowflake_standin")))
        ends.callback(database.close)
        if real:
            database.parameters["dbname"] = name = scratch_name()
            database.run(f"CREATE DATABASE {name}")
            database.run(f"USE DATABASE {name}")
            ends.callback(database.run, f"DROP DATABASE {name}")
        return database

    def new(kind, standin="target_tds"):
        database = {"mssql": mssql, "postgres": postgres, "snowflake": snowflake}[kind](standin)
        # It ends before the server that has just been started for it.
        request.addfinalizer(ends.close)
        database.create_schemas("dbo")
        return database

    ends = contextlib.ExitStack()
    return new


@pytest.fixture
def source(request, new_database):
    return new_database(getattr(request, "param", "mssql"), "tds")


@pytest.fixture
def target(request, new_database):
    return new_database(getattr(request, "param", "snowflake"))


@pytest.fixture
def home(tmp_path):
    home = Home(tmp_path)
    yield home
    home.close()
    for worker in home.workers[-8:]:
        print(f"--- {worker.log_file.name}\n{worker.log[-3000:]}")
    assert not any("panicked" in worker.log for worker in home.workers)


@pytest.fixture
def pipe(source, target, home):
    return Pipeline(home, source, target)


@pytest.fixture
def simple(pipe):
    """Table dbo.t with one row, loaded."""
    pipe.create("dbo.t", f"id int PRIMARY KEY, v {'n' * (pipe.source.kind == 'mssql')}varchar(50)")
    pipe.source.run("INSERT INTO dbo.t VALUES (1, 'a')")
    pipe.prepare()
    pipe.sync()
    return pipe


@pytest.fixture
def m(home, target):
    """A merge process, with a table that the test fills."""
    return Merging(home, target)


@pytest.fixture
def clock(snowflake_standin):
    """The scheduler of the stand-in's tasks."""
    return snowflake_standin.scheduler
