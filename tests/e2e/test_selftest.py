"""`piste selftest` passes on a server that behaves, names what is wrong with one that does not, and leaves nothing."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import threading

import pytest

from harness.system import wait_for
from standins.mssql.errors import SqlError
from standins.snowflake.errors import Refusal

TYPES = ["numbers", "floats", "times", "text", "other_types"]
SLOTS = "SELECT slot_name FROM pg_replication_slots WHERE database = current_database()"


def sources(*kinds):
    return pytest.mark.parametrize("source", kinds, indirect=True)


def targets(*kinds):
    return pytest.mark.parametrize("target", kinds, indirect=True)


@pytest.fixture
def home(home):
    """The self-test's temporary folder is inside the test's own."""
    (home.folder / "tmp").mkdir()
    home.environment["TMPDIR"] = str(home.folder / "tmp")
    return home


def contents(database, role):
    """All that the self-test could leave in a prepared database."""
    if database.kind == "snowflake":
        queries = ["SHOW SCHEMAS", "SHOW TABLES IN SCHEMA PISTE"]
        names = [sorted(row[1] for row in database.run(query)) for query in queries]
        return names + [database.run(query) for query in ("LIST @PISTE.FILES", "SELECT * FROM PISTE.EXCEPTIONS")]
    if database.kind == "mssql":
        queries = ["SELECT name FROM sys.schemas", "SELECT name FROM sys.tables"]
        own_tables = ["piste.instances", "piste.marks"]
    else:
        queries = [
            "SELECT nspname FROM pg_namespace WHERE nspname !~ '^pg_'",
            "SELECT tablename FROM pg_tables WHERE schemaname !~ '^pg_'",
            SLOTS,
            "SELECT pubname FROM pg_publication",
        ]
        own_tables = [
            f"piste.{name}" for (name,) in database.run("SELECT tablename FROM pg_tables WHERE schemaname = 'piste'")
        ]
    own_tables = own_tables if role == "source" else ["piste.checkpoints", "piste.exceptions"]
    return [sorted(database.run(query)) for query in queries + [f"SELECT * FROM {name}" for name in own_tables]]


class Prepared:
    """A database that is prepared for its role."""

    def __init__(self, home, database, role):
        self.home, self.database, self.role = home, database, role
        home.piste(f"prepare database={role}", **database.parameters)
        self.before = contents(database, role)

    def selftest(self, *flags, code=0, **changes):
        """Returns what it printed on stdout."""
        self.home.piste(f"selftest database={self.role}", *flags, code=code, **self.database.parameters | changes)
        assert self.database.parameters["password"] not in self.home.last_stdout + self.home.last_stderr
        self.assert_nothing_is_left()
        return self.home.last_stdout

    def checks(self, code, **changes):
        """Each check's result and detail, by its name."""
        report = json.loads(self.selftest("--json", code=code, **changes))
        assert report["passed"] == (code == 0)
        assert (report["database"], report["dbtype"]) == (self.role, self.database.kind)
        assert report["server_version"]
        return {check["name"]: (check["result"], check["detail"]) for check in report["checks"]}

    def failures(self, **changes):
        return {name: detail for name, (result, detail) in self.checks(code=1, **changes).items() if result == "fail"}

    def assert_nothing_is_left(self):
        assert contents(self.database, self.role) == self.before
        assert list((self.home.folder / "tmp").iterdir()) == []
        assert not self.home.path("").exists()


def passed(checks):
    return {name for name, (result, _) in checks.items() if result == "pass"}


def facts(checks):
    return {name: detail for name, (result, detail) in checks.items() if result == "fact"}


def second_role(target):
    """The parameter that names one, on the stand-in. It has only what the manual asks for."""
    if target.kind != "snowflake" or not target.is_standin():
        return {}
    for on in ("DATABASE dwh", "WAREHOUSE load"):
        target.run(f"GRANT USAGE ON {on} TO ROLE reader")
    return {"secondrole": "reader"}


def limited_login(home, target):
    """The parameter that names one on SQL Server. It has only what the manual asks for."""
    if target.kind != "mssql":
        return {}
    user = target.add_limited_login(home, "target")["user"]
    target.run(f"GRANT CREATE SCHEMA TO [{user}]")
    return {"user": user}


@sources("mssql", "postgres")
@pytest.mark.slow
def test_a_source_passes(home, source):
    checks = Prepared(home, source, "source").checks(code=0)
    assert {f"{stage}.{family}" for stage in ("load", "changes") for family in TYPES} <= passed(checks)
    assert {"changes.large_values", "kill.captures_once", "ddl.rename_column", "cleanup"} <= passed(checks)
    assert checks["ddl.convert_column"] == ("pass", "by a reload")
    assert re.match(r"The self-test creates, .* schema piste_selftest_\w{8} ", home.last_stderr)
    if source.kind == "mssql":
        assert {"cdc.command_order", "cdc.unchanged_large_value"} <= passed(checks)
        assert len(facts(checks)) == 4
        assert "not known" not in str(facts(checks))


@targets("snowflake", "mssql", "postgres")
@pytest.mark.slow
def test_a_target_passes(home, target):
    role = second_role(target)
    prepared = Prepared(home, target, "target")
    checks = prepared.checks(code=0, **role, **limited_login(home, target))
    assert {f"{path}.{name}" for path in ("inline", "bulk") for name in [*TYPES, "path"]} <= passed(checks)
    assert {"serial.many_tables", "retype.convert", "tables.drop", "kill.applies_once", "cleanup"} <= passed(checks)
    modes = ("soft", "changelog", "history", "subset")
    assert {f"modes.{mode}{step}" for mode in modes for step in ("", "_reload")} <= passed(checks)
    if target.kind == "snowflake":
        assert {"parallel.many_tables", "merge.view", "merge.task", "snowflake.shared_transaction"} <= passed(checks)
        assert {"merge.outdated_view", "statements.consume_stream", "statements.alter_task"} <= passed(checks)
        assert len(facts(checks)) == 5
        assert "not known" not in str(facts(checks))
    if role:
        assert {"merge.second_role", "second_role.changes_in_view"} <= passed(checks)
        assert "needs more than INSERT" in facts(checks)["second_role.describe"]
        assert target.run("SHOW GRANTS ON SCHEMA piste") == target.run("SHOW GRANTS ON TABLE piste.exceptions") == []


@pytest.mark.slow
def test_snowflake_that_misbehaves_fails_the_right_checks(home, target, edge):
    def rewrite(sql):
        if "$1:" in sql:
            sql = sql.replace("::TIMESTAMP_NTZ(7)", "::TIMESTAMP_NTZ(6)")
        if '"COLUMNS_DROP" DROP COLUMN' in sql:
            return "SELECT 1"
        if re.match(r"BEGIN .*_KILL_", sql):
            return "ALTER SESSION SET AUTOCOMMIT = TRUE"
        if sql.startswith("CREATE VIEW") and "PROBE_" in sql:
            return sql.partition(" CHANGES ")[0]
        if re.match(r"MERGE INTO \S+PROBE_SECOND.*SELECT 2 ", sql):
            return "COMMIT"
        if sql.startswith("SHOW STREAMS LIKE 'SHOWN'"):
            return "COMMIT"
        if re.match(r"INSERT INTO \S+CONSUMED_SINK|CREATE OR ALTER TASK .* VALUES \(2\)", sql):
            return "SELECT 1"
        if sql.startswith("CREATE OR ALTER TASK"):
            sql = sql.replace("OR ALTER", "OR REPLACE", 1)
        if sql.startswith("GRANT SELECT ON VIEW") and "HIDDEN_VIEW" in sql:
            return "SELECT 1"
        if sql.startswith("CREATE OR REPLACE VIEW"):
            sql = sql.partition(" AND NOT EXISTS ")[0]
        return sql.replace("'0.30000000000000004'", "'0.3'")

    passing_faults = [Refusal("000603", "SQL execution internal error.", "XX000")]

    def before(sql):
        if re.match(r'MERGE INTO \S+"PARALLEL_3"', sql) and passing_faults:
            raise passing_faults.pop()
        if sql.startswith("EXECUTE TASK") and "_STAGING" in sql:
            raise Refusal("003001", f"Insufficient privileges, whatever {edge.password} may be.", "42501")

    prepared = Prepared(home, target, "target")
    edge.rewrite, edge.before = rewrite, before
    failures = prepared.failures(**second_role(target))
    # Whether the restart repeats a row depends on how far the killed apply's statements have come.
    failures.pop("kill.applies_once", None)
    assert sorted(failures) == [
        *("bulk.times", "columns.drop", "inline.floats", "kill.shows_no_part"),
        *("merge.outdated_view", "merge.second_role", "merge.task", "parallel.first_try"),
        *("second_role.changes_in_view", "snowflake.changes_in_view", "snowflake.shared_transaction"),
        *("statements.alter_task", "statements.consume_stream", "statements.show_in_transaction"),
    ]
    assert "has lost its grant of MONITOR" in failures["merge.second_role"]
    assert "a stream has 2 until the COMMIT and 2 after it" in failures["statements.consume_stream"]
    assert "has not run the statement" in failures["statements.alter_task"]
    assert "SHOW has ended the transaction" in failures["statements.show_in_transaction"]
    assert 'is "0.3" and not "0.30000000000000004"' in failures["inline.floats"]
    assert "(datetime2(7))" in failures["bulk.times"]
    assert "column NOTE is still there" in failures["columns.drop"]
    assert "one table at a time: " in failures["parallel.first_try"]
    assert "whatever ******** may be" in failures["merge.task"]
    assert "Grant this role EXECUTE TASK" in failures["merge.task"]


def refuse_scratch_tables(edge, but):
    """Makes a run short: every scenario fails at its first table or checkpoint, unless that matches `but`."""

    def before(sql):
        if re.match(r"CREATE [\w ]*TABLE .*SELFTEST_", sql) and not re.search(but, sql):
            raise Refusal("000002", "Unsupported feature 'TABLE'.", "0A000")

    edge.before = before


@pytest.mark.slow
def test_what_a_limited_role_may_not_do_is_named_with_its_statement(home, target, edge):
    target.run_printed_script(home)
    target.run("GRANT CREATE SCHEMA ON DATABASE dwh TO ROLE loader")
    prepared = Prepared(home, target, "target")
    prepared.selftest(code=78, role="loader")
    target.run(re.search("Run (GRANT EXECUTE TASK .*;)", home.last_stderr)[1])
    target.run("INSERT INTO piste.exceptions (apply_id, table_name) VALUES (1, 'dbo.t')")
    prepared.before = contents(target, "target")
    refuse_scratch_tables(edge, but="APPLY_.*_SERIAL")
    home.piste("selftest database=target role=loader", code=1, **target.parameters)
    assert "fact  second_role: not run. Add secondrole=ROLE" in home.last_stdout
    assert len(target.rows("piste.exceptions")) > 1
    advice = re.search(r"FAIL  cleanup: .*Insufficient privileges.* Have the table's owner run (.*;)", home.last_stdout)
    target.run(advice[1])
    prepared.assert_nothing_is_left()


@pytest.mark.slow
def test_a_second_role_that_may_read_everything_proves_nothing(home, target, edge):
    prepared = Prepared(home, target, "target")
    refuse_scratch_tables(edge, but="GRANTED|HIDDEN")
    checks = prepared.checks(code=1, secondrole="accountadmin")
    assert checks["second_role.describe"][1].startswith('not known: "ACCOUNTADMIN" may read')
    result, detail = checks["second_role.changes_in_view"]
    assert result == "fail" and "Give a secondrole that does not inherit" in detail


def test_a_second_role_that_cannot_work_is_refused_before_anything_is_created(home, source, target):
    prepared = Prepared(home, target, "target")
    for role, problem in (("nobody", "Role 'NOBODY'"), ("reader", "this role lacks USAGE")):
        assert prepared.selftest(code=78, secondrole=role) == ""
        assert "secondrole: " in home.last_stderr and problem in home.last_stderr
    assert "for Snowflake only" in home.piste("selftest database=source secondrole=x", code=2, **source.parameters)


@targets("mssql")
@pytest.mark.slow
def test_a_sql_server_target_that_misbehaves_fails_the_right_checks(home, target, target_tds):
    def before(sql):
        if read := re.fullmatch(r"SELECT t\..* FROM (\S+\[bulk_mssql_numbers\]) AS t", sql):
            target.run(f"UPDATE {read[1]} SET c10 = ROUND(c10, 2) WHERE id = 200 AND c10 > 0")
        if "sp_rename" in sql and "tables_rename" in sql:
            raise SqlError(15248, "The name is ambiguous.")

    prepared = Prepared(home, target, "target")
    target_tds.before = before
    failures = prepared.failures()
    assert sorted(failures) == ["bulk.numbers", "tables.apply", "tables.rename"]
    assert '(money) is "922337203685477.5800" and not "922337203685477.5807"' in failures["bulk.numbers"]
    assert "The name is ambiguous" in failures["tables.rename"]
    # The load, the transaction that the kill has cut short, and its repetition.
    assert sum(bool(re.search(r"INSERT INTO \S+\[kill_first\]", sql)) for sql in target_tds.statements) == 3


@pytest.mark.slow
def test_cdc_that_leaves_out_unchanged_large_values_fails_the_right_checks(home, source, tds):
    instance = "SELECT capture_instance FROM cdc.change_tables WHERE OBJECT_NAME(source_object_id) = 'large_values'"
    changes = source.another()

    def before(sql):
        if "__$update_mask" in sql or "sp_executesql" in sql:
            for (name,) in changes.run(instance):
                changes.run(f"UPDATE cdc.{name}_CT SET body = NULL WHERE __$operation = 4")
        if "ADD added int NULL" in sql:
            raise SqlError(50000, "A trigger forbids this.")

    prepared = Prepared(home, source, "source")
    tds.before = before
    failures = prepared.failures()
    assert sorted(failures) == ["cdc.unchanged_large_value", "changes.large_values", "ddl.add_column"]
    assert "body (nvarchar(max)) is NULL and not" in failures["changes.large_values"]
    assert "SQL was refused: A trigger forbids this" in failures["ddl.add_column"]


def trim_updated_text(database, table):
    """Each new table of that name gets a trigger that trims the text which an UPDATE puts in column c4."""
    database.run(f"""
        CREATE FUNCTION dbo.trim_text() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN NEW.c4 := btrim(NEW.c4); RETURN NEW; END';
        CREATE FUNCTION dbo.add_trigger() RETURNS event_trigger LANGUAGE plpgsql AS $$
        DECLARE name text := (SELECT objid::regclass FROM pg_event_trigger_ddl_commands()
                              JOIN pg_class ON oid = objid WHERE object_type = 'table' AND relname = '{table}' LIMIT 1);
        BEGIN
            IF name IS NOT NULL THEN
                EXECUTE format('CREATE TRIGGER trim BEFORE UPDATE ON %s FOR EACH ROW EXECUTE FUNCTION dbo.trim_text()', name);
                EXECUTE format('ALTER TABLE %s ENABLE ALWAYS TRIGGER trim', name);
            END IF;
        END $$;
        CREATE EVENT TRIGGER add_trigger ON ddl_command_end WHEN TAG IN ('CREATE TABLE') EXECUTE FUNCTION dbo.add_trigger();
        ALTER EVENT TRIGGER add_trigger ENABLE ALWAYS""")


@pytest.mark.uses_postgres
@pytest.mark.parametrize(
    ("role", "table", "check"), [("source", "text", "changes.text"), ("target", "inline_postgres_text", "inline.text")]
)
@pytest.mark.slow
def test_postgres_that_trims_text_fails_one_line_of_the_output(home, new_database, role, table, check):
    database = new_database("postgres")
    trim_updated_text(database, table)
    *lines, summary = Prepared(home, database, role).selftest(code=1).splitlines()
    (failure,) = [line for line in lines if not line.startswith("pass  ")]
    assert failure.startswith(f"FAIL  {check}: ")
    assert failure.endswith('in row "301", c4 (character varying(40)) is "a" and not " a "')
    assert summary.startswith(f"{len(lines) - 1} passed, 1 failed, in ")


def arguments(prepared):
    words = (f"{name}={value}" for name, value in prepared.database.parameters.items())
    return ["selftest", f"database={prepared.role}", *words]


def start(prepared):
    return prepared.home.spawn("selftest", "piste", *arguments(prepared))


@pytest.fixture
def blocker(source):
    with contextlib.closing(source.another()) as session:
        yield session


def start_and_hold_at_slot(prepared, blocker):
    """The creation of a slot waits for the blocker's transaction, so the self-test cannot end by itself."""
    blocker.run("BEGIN; SELECT txid_current()")
    selftest = start(prepared)
    ((slot,),) = wait_for(lambda: prepared.database.run(SLOTS), "the slot")
    return selftest, slot


@sources("postgres")
def test_sigint_removes_the_slot_and_the_tables(home, source, blocker):
    prepared = Prepared(home, source, "source")
    selftest, slot = start_and_hold_at_slot(prepared, blocker)
    selftest.process.send_signal(signal.SIGINT)
    log = selftest.wait(75)
    assert f"are named {slot}" in log
    assert "stopped by a signal. Its scratch objects are removed" in log
    assert "FAIL" not in log
    prepared.assert_nothing_is_left()


@sources("postgres")
def test_a_hangup_removes_the_slot_and_the_json_has_the_checks_so_far(home, source, blocker):
    prepared = Prepared(home, source, "source")
    blocker.run("BEGIN; SELECT txid_current()")
    window, terminal = os.openpty()
    command = ["env", "--default-signal=HUP", home.binaries / "piste", *arguments(prepared), "--json"]
    with subprocess.Popen(command, env=home.environment, stdout=subprocess.PIPE, stderr=terminal) as selftest:
        os.close(terminal)
        try:
            wait_for(lambda: source.run(SLOTS), "the slot")
        finally:
            os.close(window)
            selftest.send_signal(signal.SIGHUP)
        report = json.loads(selftest.communicate(timeout=60)[0])
    assert (selftest.returncode, report["passed"], report["interrupted"]) == (75, False, True)
    assert report["checks"] == [{"name": "cleanup", "result": "pass", "detail": ""}]
    prepared.assert_nothing_is_left()


@pytest.mark.slow
def test_a_second_sigint_ends_the_wait_for_a_silent_server_and_names_what_is_left(home, target, edge):
    prepared = Prepared(home, target, "target")
    is_silent, may_answer = threading.Event(), threading.Event()

    def before(sql):
        if "APPLY_" in sql:
            is_silent.set()
        if is_silent.is_set():
            may_answer.wait(60)

    edge.before = before
    selftest = start(prepared)
    try:
        assert is_silent.wait(60)
        selftest.process.send_signal(signal.SIGINT)
        selftest.wait_for_log("Another Ctrl-C exits")
        selftest.process.send_signal(signal.SIGINT)
        log = selftest.wait(75)
    finally:
        may_answer.set()
    for words in re.findall("^Run piste (remove .*)", log, re.MULTILINE):
        home.piste(words)
    for schema in re.findall(r"^Drop the schema (\w+)", log, re.MULTILINE):
        target.run(f"DROP SCHEMA {schema}")
    shutil.rmtree(re.search("^Delete the folder (.*)", log, re.MULTILINE)[1])
    prepared.assert_nothing_is_left()


@sources("postgres")
def test_after_sigkill_the_announced_home_removes_the_slot(home, source, blocker):
    selftest, _ = start_and_hold_at_slot(Prepared(home, source, "source"), blocker)
    selftest.kill()
    folder = re.search(r"Its own files are in (\S+)\.", selftest.log)[1]
    home.piste("stop", "--home", f"{folder}/source")
    home.piste("remove process=capture id=999999", "--home", f"{folder}/source")
    assert source.run(SLOTS) == []


@pytest.mark.slow
def test_sigterm_ends_the_open_transactions_and_removes_the_schemas(home, target, edge):
    prepared = Prepared(home, target, "target")
    is_writing, was_signalled = threading.Event(), threading.Event()

    def after(sql):
        if sql.startswith("UPDATE") and "_KILL" in sql:
            is_writing.set()
            was_signalled.wait(60)

    edge.after = after
    selftest = start(prepared)
    assert is_writing.wait(60)
    selftest.process.send_signal(signal.SIGTERM)
    selftest.wait_for_log("stopping")
    was_signalled.set()
    assert "Its scratch objects are removed" in selftest.wait(75)
    prepared.assert_nothing_is_left()


@targets("mssql")
def test_what_cannot_be_removed_is_named(home, target, target_tds):
    def before(sql):
        if sql.startswith("CREATE SCHEMA"):
            selftest.process.send_signal(signal.SIGINT)
        if sql.startswith("DROP SCHEMA"):
            raise SqlError(50000, "A trigger forbids this.")

    prepared = Prepared(home, target, "target")
    target_tds.before = before
    selftest = start(prepared)
    log = selftest.wait(75)
    left = target.value("SELECT name FROM sys.schemas WHERE name LIKE 'piste_selftest%'")
    assert re.search(f"FAIL  cleanup: A trigger forbids this.* Drop the scratch schema yourself: {left}", log)


@sources("mssql", "postgres")
def test_a_source_is_not_prepared_unasked(home, source):
    schemas = "SELECT name FROM sys.schemas" if source.kind == "mssql" else "SELECT nspname FROM pg_namespace"
    before = source.run(schemas)
    assert "Run piste prepare database=source" in home.piste("selftest database=source", code=78, **source.parameters)
    assert "creates" not in home.last_stderr
    assert source.run(schemas) == before


@pytest.mark.parametrize(
    ("role", "grant"), [("source", "ALTER ROLE db_owner ADD MEMBER"), ("target", "GRANT CREATE SCHEMA TO")]
)
def test_a_missing_privilege_of_sql_server_is_named(home, source, tds, role, grant):
    prepared = Prepared(home, source, role)
    user = source.add_limited_login(home, role)["user"]
    assert prepared.selftest(code=78, user=user) == ""
    assert f"{grant} [{user}];" in home.last_stderr


@targets("postgres")
def test_a_missing_privilege_of_postgres_is_named(home, target):
    prepared, name = Prepared(home, target, "target"), target.parameters["dbname"]
    limited = target.parameters | {"user": name.lower()}
    target.run(f"CREATE ROLE {name} LOGIN PASSWORD '{limited['password']}'")
    target.run(home.piste("prepare database=target script=1", **limited))
    prepared.selftest(code=78, user=limited["user"])
    assert f'Run GRANT CREATE ON DATABASE "{name}" TO "{limited["user"]}";' in home.last_stderr


def test_a_missing_privilege_of_snowflake_is_named(home, target, edge):
    def before(sql):
        if re.match("CREATE SCHEMA .*_STAGING", sql):
            raise Refusal("003001", "Insufficient privileges to operate on database 'DWH'", "42501")

    prepared = Prepared(home, target, "target")
    edge.before = before
    assert prepared.selftest(code=78) == ""
    assert 'Run GRANT CREATE SCHEMA ON DATABASE "DWH" TO ROLE <role>;' in home.last_stderr


def test_a_capture_that_would_replicate_the_scratch_tables_is_named(home, source):
    home.piste("prepare process=capture id=3 name=all dmlinclude=%.% startlsn=now", **source.parameters)
    refusal = home.piste("selftest database=source", code=78, **source.parameters)
    assert "capture 3 may replicate" in refusal
    assert "Add piste_selftest_%.% to its dmlexclude" in refusal
    for masks in ("dmlinclude=%.transactions", "dmlinclude=piste_selftest_%.text", "dmlinclude=%.% dmlexclude=%.t%"):
        home.piste(f"alter process=capture id=3 {masks}")
        assert "capture 3 may replicate" in home.piste("selftest database=source", code=78, **source.parameters)
    home.piste("alter process=capture id=3 dmlexclude=piste_selftest_%.%")
    assert "Run piste prepare database=source" in home.piste("selftest database=source", code=78, **source.parameters)
