"""The package, the help, the examples, and the files for systemd."""

import os
import re
import subprocess
import tarfile

import pytest

from harness.matrix import postgres
from harness.scenarios import SHOP, load_shop, set_up
from harness.system import ROOT, unpack_debian_packages, wait_for
from tasks.dist import PROGRAMS, pack


@pytest.mark.slow
@postgres
def test_the_package_runs_outside_the_checkout(pipe, tmp_path):
    with tarfile.open(pack(pipe.home.binaries, tmp_path, compression=0)) as archive:
        archive.extractall(tmp_path / "opt")
    [root] = (tmp_path / "opt").iterdir()
    for place in ("share/man/man1/{}.1", "share/bash-completion/completions/{}", "share/zsh/site-functions/_{}"):
        assert all(program in (root / place.format(program)).read_text().replace("\\-", "-") for program in PROGRAMS)
    assert len(list(root.glob("lib/systemd/system/*.service"))) == 4
    pipe.home.binaries = root / "bin"
    pipe.create("dbo.t", "id int PRIMARY KEY")
    pipe.source.run("INSERT INTO dbo.t VALUES (1)")
    pipe.prepare()
    pipe.home.piste("run")
    pipe.wait_until_running()
    pipe.assert_equal()


@pytest.mark.parametrize("program", PROGRAMS)
def test_every_help_has_an_example(home, program):
    def check(*words):
        text = home.run(program, *words, "--help")
        assert f"\n  {program} " in text.partition("Example")[2], words
        listed = text.partition("Commands:\n")[2].partition("\n\n")[0]
        return 1 + sum(check(*words, name) for name in re.findall(r"(?m)^  (\S+)", listed) if name != "help")

    assert check() >= (20 if program in ("piste", "piste-merge") else 1)


def test_help_gives_the_page_of_parameters(home):
    assert home.piste("help parameters") == (ROOT / "docs/parameters.md").read_text()
    assert "--max-lag" in home.piste("help status")


def test_systemd_accepts_the_units():
    environment, program = dict(os.environ), "/usr/bin/systemd-analyze"
    if not os.path.exists(program):
        root = unpack_debian_packages("systemd", with_dependencies=True)
        libraries = [*root.glob("**/lib/*-linux-gnu"), *root.glob("**/lib/*-linux-gnu/systemd")]
        environment["LD_LIBRARY_PATH"] = ":".join(map(str, libraries))
        environment["SYSTEMD_UNIT_PATH"] = ":".join(map(str, root.glob("**/lib/systemd/system")))
        program = f"{root}{program}"
    units = sorted((ROOT / "examples/systemd").iterdir())
    done = subprocess.run([program, "verify", *units], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "piste" not in done.stderr, done.stderr
    assert all("RestartPreventExitStatus=65 78" in unit.read_text() for unit in units)


@pytest.mark.slow
def test_the_multi_target_example_with_one_apply_stopped_for_a_while(source, target, new_database, home):
    copy = new_database("mssql")
    load_shop(source)
    for database in (copy, target):
        database.create_schemas("report")
    set_up(home, "multi-target", SRC=source, DR=copy, DWH=target)
    home.piste("run")
    wait_for(lambda: all(process["state"] == "running" for process in home.json("status")["processes"]), "the loads")
    home.piste("stop process=apply id=2")
    source.run("ALTER TABLE report.sales ADD note varchar(9) NULL")
    for _ in range(10):
        source.run((SHOP / "workload.sql").read_text())
    assert home.json("compare id=1")["equal"]
    home.piste("run")
    assert (
        [table["table"] for table in home.json("compare id=2")["tables"]]
        == target.tables()
        == ["report.page_views", "report.sales"]
    )
    assert target.rows("report.sales") == source.rows("report.sales") and copy.rows("dbo.orders") == source.rows(
        "dbo.orders"
    )
    home.piste("promote id=1")
    order = "INSERT dbo.orders (customer_id, status, placed) VALUES (1, 'new', SYSDATETIMEOFFSET()); SELECT SCOPE_IDENTITY()"
    assert copy.value(order) == source.value(order)


@pytest.mark.slow
def test_the_deferred_merge_example(source, target, home, snowflake_standin):
    source.run("CREATE TABLE dbo.orders (id int PRIMARY KEY, v int); INSERT dbo.orders VALUES (1, 1), (2, 2)")
    home.environment["DATABASE"] = target.parameters["dbname"]
    set_up(home, "deferred-merge", SRC=source, DWH=target)
    for sql in ("SELECT 1", "UPDATE dbo.orders SET id = 3 WHERE id = 1; DELETE dbo.orders WHERE id = 2"):
        source.run(sql)
        for process in ("capture", "apply", "merge"):
            home.once(process)
        assert target.rows("dbo.orders_view", "id", "v") == source.rows("dbo.orders")
    assert home.json("compare id=1")["tables"][0]["target"] == "DBO.ORDERS_VIEW"
    assert target.rows("dbo.orders_merge", "id", "v") == [(1, 1), (2, 2)]
    snowflake_standin.scheduler.advance(hours=4)
    assert target.rows("dbo.orders_merge", "id", "v") == [(3, 1)]
