"""Mapping rules, filters and previews, on every target."""

import hashlib
from decimal import Decimal

import pytest

from harness.matrix import cases, every_source, on, postgres

KEYS = {
    "postgres": "SELECT attname FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY (indkey) WHERE indisprimary AND indrelid = '{}'::regclass",
    "mssql": """SELECT COL_NAME(k.object_id, k.column_id) FROM sys.index_columns AS k JOIN sys.indexes AS i
        ON i.object_id = k.object_id AND i.index_id = k.index_id WHERE i.is_primary_key = 1 AND i.object_id = OBJECT_ID('{}')""",
}
IDENTITIES = {
    "postgres": "SELECT attname FROM pg_attribute WHERE attidentity <> '' AND attrelid = '{}'::regclass",
    "mssql": "SELECT name FROM sys.columns WHERE is_identity = 1 AND object_id = OBJECT_ID('{}')",
}


def key_of(target, table):
    if target.kind == "snowflake":
        return [row[0].lower() for row in target.run(f"DESCRIBE TABLE {table}") if row[5] == "Y"]
    return [name for (name,) in target.run(KEYS[target.kind].format(table))]


def names(target, table):
    return [name.lower() for name in target.columns(table)]


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


def numbered(name, *rules):
    return [f"{name}={id},rule=({rule})" for id, rule in enumerate(rules, 1)]


@cases(
    "place",
    ("postgres-snowflake", "apply"),
    ("postgres-mssql", "apply"),
    ("postgres-postgres", "apply"),
    ("postgres-postgres", "capture"),
)
def test_every_kind_of_rule(pipe, place):
    source, target = pipe.source, pipe.target
    target.create_schemas("hr")
    for table in ("employee", "skipped", "t", '"a.b ]c"'):
        pipe.create(f"dbo.{table}", "id int PRIMARY KEY, secret text, name varchar(9), n int, note varchar(300)")
    pipe.create("dbo.rekeyed", "id serial PRIMARY KEY, code int NOT NULL")
    pipe.prepare()
    rules = numbered(
        "map",
        "dbo.emp%:hr.staff_%",
        "dbo.skipped:NULL",
        "dbo.[a.b ]]c]:dbo.plain",
        "dbo.t.secret:dbo.t.digest,value=hash",
        "dbo.t.n:dbo.t.amount,type=decimal(9,2)",
        "dbo.t.%,type=character varying,length=>100:dbo.t.%,length=3,value=cut",
        "dbo.t.NULL:dbo.t.origin,value='it''s; --'",
        "dbo.t.NULL:dbo.t.again,value=name",
        "dbo.t.NULL:dbo.t.loud,type=varchar(20),value=upper(name)",
        "dbo.rekeyed.%,identity=1:dbo.rekeyed.%,identity=0,key=0",
        "dbo.rekeyed.code:dbo.rekeyed.code,key=1,identity=1",
    )
    pipe.alter(place, *rules)
    for id in (1, 2):
        for table in ("employee", "skipped", "t", '"a.b ]c"'):
            source.run(f"INSERT INTO dbo.{table} VALUES ({id}, 'hidden', 'ann', 5, 'lengthy')")
        source.run(f"INSERT INTO dbo.rekeyed (code) VALUES ({id * 10}); UPDATE dbo.t SET name = 'bo' WHERE id < {id}")
        pipe.sync()
    assert target.tables() == ["dbo.plain", "dbo.rekeyed", "dbo.t", "hr.staff_loyee"]
    assert target.rows("hr.staff_loyee") == target.rows("dbo.plain") == source.rows("dbo.employee")
    assert names(target, "dbo.t") == ["id", "digest", "name", "amount", "note", "origin", "again", "loud"]
    assert target.rows("dbo.t") == [
        (id, sha256("hidden"), name, Decimal("5.00"), "len", "it's; --", name, name.upper())
        for id, name in [(1, "bo"), (2, "ann")]
    ]
    assert (key_of(target, "dbo.rekeyed"), target.rows("dbo.rekeyed")) == (["code"], [(1, 10), (2, 20)])
    if target.kind in IDENTITIES:
        assert target.run(IDENTITIES[target.kind].format("dbo.rekeyed")) == [("code",)]


@on("mssql-mssql", "postgres-snowflake")
def test_rules_match_by_key_and_by_reference_to_an_identity(pipe):
    pipe.create("dbo.p", f"id {'serial' if pipe.source.kind == 'postgres' else 'int IDENTITY'} PRIMARY KEY")
    pipe.create("dbo.t", "id int PRIMARY KEY, p int REFERENCES dbo.p, gone int")
    pipe.prepare()
    pipe.alter("apply", *numbered("map", "%.%.%,identityref=1:%.%.%_ref", "%.t.%,key=1:%.t.key_%", "%.%.gone:NULL"))
    pipe.source.run("INSERT INTO dbo.t VALUES (1, NULL, 3)")
    pipe.sync()
    assert (names(pipe.target, "dbo.t"), pipe.target.rows("dbo.t")) == (["key_id", "p_ref"], [(1, None)])


@postgres
def test_the_lowest_id_wins_and_a_key_or_identity_can_be_left_out(pipe):
    pipe.target.create_schemas("hr")
    for table in ("employee", "t"):
        pipe.create(f"dbo.{table}", "ident serial PRIMARY KEY, a varchar(2), b varchar(3), c varchar(4)")
        pipe.source.run(f"INSERT INTO dbo.{table} (a) VALUES ('a')")
    pipe.prepare()
    rules = numbered(
        "map",
        "dbo.emp%:hr.emp%,key=0,identity=0",
        "dbo.%.ident:dbo.%.id",
        "dbo.%.%,length=3:dbo.%.three",
        "dbo.%.%,length=<3:dbo.%.short",
    )
    pipe.alter("apply", *(f'{rule},description="why, (and) how"' for rule in reversed(rules)))
    assert "hr.employee" in pipe.home.piste("alter process=apply id=1 preview=1")
    pipe.sync()
    pipe.source.run("UPDATE dbo.employee SET b = 'b'")
    pipe.sync()
    assert [
        (names(pipe.target, table), key_of(pipe.target, table), pipe.target.run(IDENTITIES["postgres"].format(table)))
        for table in ("hr.employee", "dbo.t")
    ] == [(["ident", "a", "b", "c"], [], []), (["id", "short", "three", "c"], ["id"], [("id",)])]
    assert pipe.target.rows("hr.employee") == pipe.source.rows("dbo.employee")


@every_source
def test_what_a_capture_excludes_or_hashes_never_reaches_the_trail(pipe):
    pipe.create("dbo.t", "id int PRIMARY KEY, card varchar(20), mail varchar(20)")
    pipe.source.run("INSERT INTO dbo.t VALUES (1, 'secret 1', 'secret 2')")
    pipe.prepare()
    pipe.alter("capture", *numbered("map", "dbo.t.card:NULL", "dbo.t.mail:dbo.t.mail,value=hash"), ddlinclude="%.%")
    pipe.sync()
    pipe.source.run("UPDATE dbo.t SET id = 2, card = 'secret 3', mail = 'secret 4'")
    pipe.sync()
    assert "secret" not in pipe.home.piste("trail dump")
    assert pipe.target.rows("dbo.t") == [(2, sha256("secret 4"))]


@postgres
def test_a_preview_saves_nothing_and_names_idle_rules(simple):
    rules = numbered("map", "dbo.t.v:dbo.t.w,type=text", "dbo.t:dbo.u", "dbo.%:NULL", "no.%:NULL")
    before = simple.home.json("show process=apply id=1")
    preview = simple.home.json("alter process=apply id=1 preview=1", *rules)
    [table] = preview["tables"]
    assert (table["target"], table["rule"]) == ("dbo.u", 2)
    assert table["columns"][1] == {"column": "v", "target": "w", "type": "text", "rule": 1}
    assert preview["notices"] == ["map=3 is shadowed by map=2: the first matching rule wins", "map=4 matches nothing"]
    assert simple.home.json("show process=apply id=1") == before
    warnings = simple.alter("apply", *rules)
    assert "map=4 matches nothing" in warnings and "With ddlprocessing=dictionary" in warnings


@pytest.mark.parametrize(
    "word",
    [
        "map=1,rule=(dbo.t;dbo.u)",
        'filter=1,rule=(dbo.t;UPSERT;"")',
        "mergetables=t",
        "map=1,rule=(a.b:NULL),description=x,map=2,rule=(a.c:NULL)",
    ],
)
def test_a_malformed_rule_is_refused_at_its_place(home, word):
    assert "(at character" in home.piste("prepare process=apply id=1", word, code=2)
    assert home.json("status")["processes"] == []


@cases(
    "one_batch",
    ("postgres-snowflake", True),
    ("postgres-mssql", True),
    ("postgres-postgres", True),
    ("postgres-postgres", False),
)
def test_filters_act_on_the_sources_changes(pipe, one_batch):
    tables = ("logs", "orders", "picked", "frozen", "known")
    for table in tables:
        pipe.create(f"dbo.{table}", "id int PRIMARY KEY, v int", keyless=True)
        pipe.source.run(f"INSERT INTO dbo.{table} VALUES (1, 0), (2, 1)")
    pipe.target.run("CREATE TABLE dbo.banned (id int)")
    pipe.target.run("INSERT INTO dbo.banned VALUES (5)")
    pipe.prepare()
    filters = [
        'dbo.logs;DELETE;""',
        'dbo.orders;DELETE;"v = 1"',
        'dbo.picked;INSERT;"v = 1 -- a comment"',
        'dbo.frozen;UPDATE,DELETE;"id < 3"',
        'dbo.known;INSERT;"id in (select id from dbo.banned)"',
    ]
    pipe.alter("apply", *numbered("filter", *filters))
    pipe.sync()
    for change in (
        "INSERT INTO {} VALUES (3, 0), (4, 1), (5, 1)",
        "UPDATE {} SET v = 2 WHERE id IN (2, 5)",
        "DELETE FROM {} WHERE id IN (1, 3, 4)",
    ):
        for table in tables:
            pipe.source.run(change.format(f"dbo.{table}"))
        if not one_batch:
            pipe.sync()
    pipe.sync()
    assert {table: pipe.target.rows(f"dbo.{table}") for table in tables} == {
        "logs": [(1, 0), (2, 2), (3, 0), (4, 1), (5, 2)],
        "orders": [(2, 2), (4, 1), (5, 2)],
        "picked": [],
        "frozen": [(1, 0), (2, 1), (5, 2)],
        "known": [(2, 2)],
    }
    assert pipe.exceptions() == []


@on("postgres-postgres", "mssql-snowflake")
def test_a_filtered_table_takes_the_changes_that_follow_its_load_in_one_batch(pipe):
    pipe.create("dbo.t", "id int PRIMARY KEY, v int")
    pipe.source.run("INSERT INTO dbo.t VALUES (1, 0), (2, 0)")
    pipe.prepare(filter='1,rule=(dbo.t;INSERT;"id = 9")')
    pipe.home.once("capture")
    pipe.source.run("UPDATE dbo.t SET v = 1 WHERE id = 1; DELETE FROM dbo.t WHERE id = 2")
    pipe.sync()
    pipe.assert_equal()
