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


@on("postgres-postgres", "mssql-snowflake")
def test_the_schemas_of_tenants_go_into_one_table(pipe):
    rules = []
    for id, tenant in enumerate(("north", "south"), 1):
        pipe.source.create_schemas(tenant)
        pipe.create(f"{tenant}.t", COLUMNS)
        pipe.source.run(f"INSERT INTO {tenant}.t VALUES (1, '{tenant}')")
        rules.append(f"map={id},rule=({tenant}.%.NULL:dbo.%.tenant,type=int,value={id},key=1)")
    pipe.prepare_database("source", pipe.source)
    pipe.home.piste("prepare process=capture id=1 name=test dmlinclude=%.t loadinclude=%.t", **pipe.source.parameters)
    pipe.add_apply(1, pipe.target, *rules)
    pipe.sync()
    pipe.source.run("UPDATE north.t SET v = 'n'; INSERT INTO south.t VALUES (2, 's')")
    pipe.sync()
    pipe.home.piste("reload process=capture id=1 table=north.t option=R")
    pipe.sync()
    assert pipe.target.rows("dbo.t") == [(1, "n", 1), (1, "south", 2), (2, "s", 2)]
    assert "Equal: 2, different: 0" in pipe.home.piste("compare id=1")
