"""The demonstration and the sandbox, as `cargo xtask` starts them."""

import json
import os
import subprocess
import sys
import urllib.request

import pytest

from harness.mssql import Mssql
from harness.pipeline import Pipeline
from harness.snowflake import Snowflake
from harness.system import ROOT, wait_for

ENVIRONMENT = os.environ | {"PYTHONPATH": f"{ROOT}/tests{os.pathsep}{ROOT}/xtask"}

DUMP = """USE [master]
GO
CREATE DATABASE [Zoo] CONTAINMENT = NONE ON PRIMARY (NAME = N'Zoo', FILENAME = N'C:\\Zoo.mdf', SIZE = 8192KB)
GO
ALTER DATABASE [Zoo] SET AUTO_CLOSE OFF
GO
USE [Zoo]
go
SET ANSI_NULLS ON
GO
CREATE TABLE [dbo].[Animal]([Id] [int] IDENTITY(1,1) NOT NULL, [Name] [nvarchar](20) NULL, [Born] [datetime] NULL,
 CONSTRAINT [PK_Animal] PRIMARY KEY CLUSTERED ([Id] ASC) WITH (PAD_INDEX = OFF) ON [PRIMARY]) ON [PRIMARY]
GO
CREATE VIEW [dbo].[Names] AS SELECT [Name] FROM [dbo].[Animal]
GO
SET IDENTITY_INSERT [dbo].[Animal] ON
INSERT [dbo].[Animal] ([Id], [Name], [Born]) VALUES (7, N'Löwe', CAST(N'2020-01-01T00:00:00.000' AS DateTime))
INSERT [dbo].[Animal] ([Id], [Name], [Born]) VALUES (8, N'Gnu', NULL), (9, N'Yak', NULL), (10, NULL, NULL)
SET IDENTITY_INSERT [dbo].[Animal] OFF
"""


def demo(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "tasks.demo", *arguments], env=ENVIRONMENT, capture_output=True, text=True
    )


@pytest.mark.slow
def test_the_demo_survives_its_kills():
    done = demo()
    assert done.returncode == 0, done.stderr
    assert "Killing capture 1" in done.stdout and "Killing apply 1" in done.stdout and "LAG" in done.stdout
    assert "hold the same rows" in done.stdout


@pytest.mark.slow
def test_the_postgres_demo_never_shows_part_of_a_transaction():
    done = demo("postgres")
    assert done.returncode == 0, done.stderr
    assert "had the same sum" in done.stdout and done.stdout.count("hold the same rows") == 2


@pytest.mark.slow
def test_the_demo_takes_a_dump_as_management_studio_saves_it(tmp_path):
    (tmp_path / "zoo.sql").write_text(DUMP, encoding="utf-16", newline="\r\n")
    done = demo("--script", tmp_path / "zoo.sql")
    assert done.returncode == 0, done.stderr
    assert "dbo.Animal" in done.stdout and done.stdout.count("Skipped") == 2


@pytest.mark.slow
def test_the_demo_names_the_place_of_a_bad_statement(tmp_path):
    (tmp_path / "bad.sql").write_text("CREATE TABLE t (a int)\nGO\nINSERT t VALUES ('x')")
    done = demo("--script", tmp_path / "bad.sql")
    assert done.returncode == 1 and "bad.sql, in the batch from line 2: Conversion failed" in done.stderr


@pytest.mark.slow
def test_the_sandbox_serves_until_it_is_terminated(home):
    with subprocess.Popen([sys.executable, "-m", "tasks.sandbox"], env=ENVIRONMENT, stdout=subprocess.PIPE) as sandbox:
        try:
            given = json.loads(sandbox.stdout.readline())
            login = {"user": given["user"], "password": given["password"]}
            source = Mssql(server="127.0.0.1", port=given["mssql_source_port"], dbname="testDB", tls="trust", **login)
            pipe = Pipeline(home, source, Snowflake(account="any", url=given["snowflake_url"], dbname="DWH", **login))
            source.run("CREATE TABLE t (id int IDENTITY PRIMARY KEY); INSERT t DEFAULT VALUES")
            assert source.another(port=given["mssql_target_port"]).tables() == []
            pipe.target.create_schemas("dbo")
            pipe.prepare()
            pipe.sync()
            assert pipe.target.rows("dbo.t") == [(1,)]
            pipe.target.close()
        finally:
            sandbox.terminate()
    assert sandbox.returncode == 0


@pytest.mark.slow
def test_the_demo_stays_running_with_its_dashboard(tmp_path):
    (script := tmp_path / "zoo.sql").write_text(DUMP)
    command = [sys.executable, "-m", "tasks.demo", "--keep", "--script", script]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as running:
        try:
            url = next(line for line in running.stdout if "keep running" in line).split()[-1]
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            wait_for(lambda: json.load(direct.open(f"{url}api/status"))["healthy"], "a healthy pipeline")
        finally:
            running.terminate()
    assert running.returncode == 0
