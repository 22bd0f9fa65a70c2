"""Several sources in one table, told apart by a constant in the key."""

import pytest

from harness.matrix import cases, every_target, on, postgres

SHARD = "1,rule=(%.%.NULL:%.%.shard,type=varchar(5),value='{}',key=1)".format
COLUMNS = "id int PRIMARY KEY, v varchar(5) NOT NULL"


class Shards:
    """The sources `a` and `b`, whose captures and applies have the ids 1 and 2."""

    def __init__(self, pipe, new_database, columns=COLUMNS, rules_on="apply", **settings):
        self.home, self.target = pipe.home, pipe.target
        self.a, self.b = pipe.source, new_database("postgres")
        login = pipe.prepare_database("target", pipe.target)
        for id, name, source in ((1, "a", self.a), (2, "b", self.b)):
            source.run(f"CREATE TABLE dbo.t ({columns}); INSERT INTO dbo.t VALUES (1, '{name}1'), (2, '{name}2')")
            if "PRIMARY" not in columns:
                source.run("ALTER TABLE dbo.t REPLICA IDENTITY FULL")
            self.home.piste("prepare database=source", **source.parameters)
            rule = {"map": SHARD(name)}
            self.home.piste(
                f"prepare process=capture id={id} name={name} dmlinclude=dbo.% ddlinclude=dbo.% loadinclude=dbo.%:R",
                **source.parameters | (rule if rules_on == "capture" else {}),
            )
            self.home.piste(
                f"prepare process=apply id={id} capturename={name}",
                **login | settings | (rule if rules_on == "apply" else {}),
            )
            self.sync(id)

    def sync(self, id, code=0):
        self.home.once("capture", id)
        return self.home.once("apply", id, code)

    def assert_equal(self):
        for id in (1, 2):
            assert "Equal: 1, different: 0" in self.home.piste(f"compare id={id}")


@pytest.mark.slow
@cases(
    "mode, rules_on",
    ("postgres-postgres", "replica", "capture"),
    ("postgres-mssql", "replica", "apply"),
    ("postgres-snowflake", "replica", "apply"),
    ("postgres-postgres", "changelog", "apply"),
    ("postgres-mssql", "soft", "capture"),
    ("postgres-snowflake", "history", "apply"),
)
def test_truncations_reloads_and_repairs_touch_one_source(pipe, new_database, mode, rules_on):
    shards = Shards(pipe, new_database, rules_on=rules_on, writemode=mode)

    def rows_of_b():
        columns = list(pipe.target.columns("dbo.t"))
        return [row for row in pipe.target.rows("dbo.t", "shard", *columns) if row[0] != "a"]

    before = rows_of_b()
    assert len(before) == 2
    shards.a.run("TRUNCATE dbo.t; INSERT INTO dbo.t VALUES (2, 'new'), (3, 'new')")
    shards.sync(1)
    shards.assert_equal()
    for option in ("", "option=T apply=1", "option=R apply=1"):
        pipe.home.piste(f"reload process=capture id=1 table=dbo.t {option}")
        shards.sync(1)
    pipe.target.run("UPDATE dbo.t SET id = 9 WHERE shard = 'a' AND id = 3")
    pipe.home.piste("compare id=1 --repair")
    shards.assert_equal()
    shards.a.run("DROP TABLE dbo.t")
    shards.sync(1)
    assert rows_of_b() == before
    assert "Equal: 1" in pipe.home.piste("compare id=2")
    if mode == "replica":
        assert pipe.target.rows("dbo.t") == [(1, "b1", "b"), (2, "b2", "b")]


@postgres
def test_a_constant_is_not_the_whole_key_of_a_table_without_one(pipe, new_database):
    shards = Shards(pipe, new_database, "id int, v varchar(5)")
    for id, source in ((1, shards.a), (2, shards.b)):
        source.run("UPDATE dbo.t SET id = 1, v = 'same'")
        shards.sync(id)
    shards.a.run("DELETE FROM dbo.t")
    shards.sync(1)
    assert pipe.target.rows("dbo.t") == [(1, "same", "b")] * 2


@pytest.mark.slow
@every_target
def test_each_source_changes_its_columns_at_its_own_time(pipe, new_database):
    shards = Shards(pipe, new_database)
    shards.a.run("ALTER TABLE dbo.t ADD n int NOT NULL DEFAULT 5, ALTER v TYPE varchar(30)")
    shards.a.run("UPDATE dbo.t SET n = 6, v = 'longer than twenty are' WHERE id = 1")
    shards.sync(1)
    shards.b.run("INSERT INTO dbo.t VALUES (3, 'b3')")
    shards.sync(2)
    assert [n for _, _, n in pipe.target.rows("dbo.t", "shard", "id", "n")] == [6, 5, None, None, None]
    shards.b.run("ALTER TABLE dbo.t ADD n int DEFAULT 7, ALTER v TYPE varchar(20)")
    shards.sync(2)
    shards.assert_equal()
    shards.a.run("ALTER TABLE dbo.t DROP v; INSERT INTO dbo.t VALUES (3, 8)")
    shards.sync(1)
    assert pipe.target.rows("dbo.t", "shard", "id", "v", "n") == [
        *[("a", 1, None, 6), ("a", 2, None, 5), ("a", 3, None, 8)],
        *[("b", id, f"b{id}", 7) for id in (1, 2, 3)],
    ]
    pipe.alter("apply", "map=2,rule=(%.%.NULL:%.%.note,type=int,value=1)")
    shards.sync(1)
    assert pipe.target.rows("dbo.t", "shard", "note") == [("a", 1)] * 3 + [("b", None)] * 3
    shards.assert_equal()


@pytest.mark.slow
@postgres
def test_a_rename_waits_for_all_sources(pipe, new_database):
    shards = Shards(pipe, new_database)
    for id, source in ((1, shards.a), (2, shards.b)):
        source.run("UPDATE dbo.t SET v = 'old'; ALTER TABLE dbo.t RENAME v TO w; INSERT INTO dbo.t VALUES (3, 'new')")
        assert "by renaming column v to w. Wait until each has come to that DDL" in shards.sync(id, code=65)
    pipe.target.run("ALTER TABLE dbo.t RENAME v TO w")
    for id in (1, 2):
        pipe.home.piste(f"resume id={id}")
        shards.sync(id)
    assert pipe.target.rows("dbo.t", "w") == [("new",)] * 2 + [("old",)] * 4


@postgres
def test_a_source_that_is_alone_in_its_table_follows_all_ddl(pipe):
    pipe.create("dbo.t", COLUMNS)
    pipe.prepare({"ddlinclude": "dbo.%"}, map=SHARD("a"))
    pipe.sync()
    pipe.source.run("INSERT INTO dbo.t VALUES (1, 'a'); ALTER TABLE dbo.t RENAME v TO w")
    pipe.sync()
    assert pipe.target.rows("dbo.t", "w", "shard") == [("a", "a")]
    assert "with shard = a, and those stay until you delete them" in pipe.alter("apply", map=SHARD("b"))


def tenants(pipe, with_rows=("north", "south"), **settings):
    """The tables north.t and south.t, which go into dbo.t."""
    rules = []
    for id, tenant in enumerate(("north", "south"), 1):
        pipe.source.create_schemas(tenant)
        pipe.create(f"{tenant}.t", COLUMNS)
        if tenant in with_rows:
            pipe.source.run(f"INSERT INTO {tenant}.t VALUES (1, '{tenant}')")
        rules.append(f"map={id},rule=({tenant}.%.NULL:dbo.%.tenant,type=int,value={id},key=1)")
    pipe.prepare_database("source", pipe.source)
    masks = dict.fromkeys(("dmlinclude", "ddlinclude", "loadinclude"), "north.%,south.%")
    pipe.home.piste("prepare process=capture id=1 name=test", **pipe.source.parameters | masks)
    pipe.add_apply(1, pipe.target, *rules, **settings)


@on("postgres-postgres", "mssql-snowflake")
def test_the_schemas_of_tenants_go_into_one_table(pipe):
    tenants(pipe)
    pipe.sync()
    pipe.source.run("UPDATE north.t SET v = 'n'; INSERT INTO south.t VALUES (2, 's')")
    pipe.sync()
    pipe.home.piste("reload process=capture id=1 table=north.t option=R")
    pipe.sync()
    assert pipe.target.rows("dbo.t") == [(1, "n", 1), (1, "south", 2), (2, "s", 2)]
    assert "Equal: 2, different: 0" in pipe.home.piste("compare id=1")


@postgres
def test_one_tenant_does_not_rename_the_table_of_another_that_is_empty(pipe):
    tenants(pipe, with_rows=("north",))
    pipe.sync()
    pipe.source.run("ALTER TABLE north.t RENAME TO u; INSERT INTO south.t VALUES (1, 's')")
    pipe.home.once("capture")
    assert "keep it here with a rule" in pipe.home.once("apply", code=65)
    assert pipe.target.rows("dbo.t") == [(1, "north", 1), (1, "s", 2)]
    pipe.alter("apply", "map=3,rule=(north.u:dbo.t)")
    pipe.source.run("UPDATE north.u SET v = 'n'")
    pipe.home.piste("resume id=1")
    pipe.sync()
    assert pipe.target.rows("dbo.t") == [(1, "n", 1), (1, "s", 2)]


@postgres
def test_tenants_with_different_modes_are_told_so(pipe):
    with pytest.raises(AssertionError, match="Give them one mode"):
        tenants(pipe, writemode="north.%:history")
        pipe.sync()


@pytest.mark.slow
@postgres
@pytest.mark.parametrize("mode", ["history", "changelog"])
def test_a_source_that_lags_starts_its_past_at_its_own_position(pipe, new_database, mode):
    shards = Shards(pipe, new_database)
    shards.b.run("UPDATE dbo.t SET v = 'new' WHERE id = 1")
    shards.a.run("UPDATE dbo.t SET v = 'new' WHERE id = 1")
    shards.sync(1)
    for id in (1, 2):
        pipe.home.piste(f"alter process=apply id={id} writemode={mode}")
    shards.sync(1)
    shards.sync(2)
    time = "_piste_valid_from" if mode == "history" else "_piste_committed_at"
    assert pipe.target.run(f"SELECT v FROM dbo.t WHERE shard = 'b' AND id = 1 ORDER BY {time}") == [("b1",), ("new",)]
    shards.assert_equal()


@pytest.mark.slow
@postgres
def test_a_reload_that_cannot_fit_the_shared_table_deletes_nothing(pipe, new_database):
    shards = Shards(pipe, new_database, writemode="history")
    shards.a.run("DROP TABLE dbo.t")
    shards.sync(1)
    shards.a.run("CREATE TABLE dbo.t (id int PRIMARY KEY, v date)")
    assert "Alter the table, or change the column with a rule" in shards.sync(1, code=65)
    pipe.home.piste("reload process=capture id=1 table=dbo.t apply=1 option=R")
    shards.sync(1, code=65)
    assert pipe.target.rows("dbo.t", "v") == [("a1",), ("a2",), ("b1",), ("b2",)]


@pytest.mark.slow
@postgres
@pytest.mark.parametrize("mode", ["replica", "soft"])
def test_a_table_that_one_source_rebuilds_gets_back_into_the_shared_one(pipe, new_database, mode):
    shards = Shards(pipe, new_database, writemode=mode)
    shards.a.run(f"CREATE TABLE dbo.new ({COLUMNS}); INSERT INTO dbo.new SELECT * FROM dbo.t")
    shards.sync(1)
    shards.a.run("DROP TABLE dbo.t; ALTER TABLE dbo.new RENAME TO t")
    assert "Drop dbo.new in the target" in shards.sync(1, code=65)
    pipe.target.run("DROP TABLE dbo.new")
    pipe.home.piste("resume id=1")
    pipe.home.piste("reload process=capture id=1 table=dbo.t apply=1")
    shards.sync(1)
    shards.assert_equal()


def add_source(pipe, new_database, rule, code=0):
    """A second source, with the ids 2. Returns what preparing its apply has printed."""
    source = new_database("postgres")
    source.run(f"CREATE TABLE dbo.t ({COLUMNS}); INSERT INTO dbo.t VALUES (1, 'b1')")
    pipe.home.piste("prepare database=source", **source.parameters)
    pipe.home.piste("prepare process=capture id=2 name=b dmlinclude=dbo.% loadinclude=dbo.%", **source.parameters)
    pipe.home.once("capture", 2)
    return pipe.home.piste("prepare process=apply id=2 capturename=b", code=code, map=rule, **pipe.target.parameters)


@pytest.mark.slow
@postgres
def test_a_second_source_waits_until_the_key_has_the_constant(pipe, new_database):
    pipe.create("dbo.t", COLUMNS)
    pipe.source.run("INSERT INTO dbo.t VALUES (1, 'a1')")
    pipe.prepare()
    pipe.sync()
    pipe.alter("apply", map=SHARD("a"))
    add_source(pipe, new_database, SHARD("b"))
    pipe.home.once("apply", 1, code=65)
    assert "first reload the table from its other source" in pipe.home.once("apply", 2, code=78)
    pipe.home.piste("reload process=capture id=1 table=dbo.t apply=1 option=R")
    pipe.sync()
    pipe.home.once("apply", 2)
    assert pipe.target.rows("dbo.t", "shard", "v") == [("a", "a1"), ("b", "b1")]


@postgres
@pytest.mark.parametrize(
    ("kind", "one", "other"), [("int", 1, "01"), ("decimal(5,2)", 1, "1.0"), ("varchar(5)", "'a'", "'A '")]
)
def test_constants_that_differ_only_in_spelling_are_refused(pipe, new_database, kind, one, other):
    rule = f"1,rule=(%.%.NULL:%.%.shard,type={kind},value={{}},key=1)".format
    pipe.create("dbo.t", COLUMNS)
    pipe.prepare(map=rule(one))
    pipe.sync()
    assert "no key column tells their rows apart" in add_source(pipe, new_database, rule(other), code=78)
