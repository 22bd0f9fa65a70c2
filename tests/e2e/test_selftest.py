"""`piste selftest` passes on a server that behaves, names what is wrong with one that does not, and leaves nothing."""

import re

import pytest

from harness.selftest import Prepared, contents, sources, targets
from standins.mssql.errors import SqlError
from standins.snowflake.errors import Refusal

TYPES = ["numbers", "floats", "times", "text", "other_types"]


@pytest.fixture
def home(home):
    """The self-test's temporary folder is inside the test's own."""
    (home.folder / "tmp").mkdir()
    home.environment["TMPDIR"] = str(home.folder / "tmp")
    return home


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
