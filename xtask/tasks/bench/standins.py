"""What can be measured against stand-ins: piste's own CPU, statements and round trips. Not a real server's time."""

import shutil
import threading
import time
from pathlib import Path
from statistics import median

from harness import servers
from harness.debezium import java_command
from harness.home import Home
from harness.mssql import Mssql
from harness.pipeline import Pipeline
from harness.snowflake import Snowflake
from harness.system import TARGET, wait_for
from standins.certificates import Authority
from standins.snowflake.edge import Edge

from .measure import Cost, goal, interleaved, timed
from .rig import rig

CHANGES, DELAY = 200_000, 0.2
ALTERED_TABLES = 200
# The tables in a batch, the apply's settings, and the most seconds that the delay may add.
SNOWFLAKE_CASES: list[tuple[int, dict[str, int], float | None]] = [
    (1, {}, 1.2),
    (10, {}, None),
    (100, {}, 5),
    (1, {"bulkthreshold": 1}, None),
    (100, {"bulkthreshold": 1}, None),
]


class Debezium:
    """Debezium's SQL Server connector. Each run reads the changes made since this was created."""

    def __init__(self, folder: Path, source: Mssql) -> None:
        self.start_folder, self.folder = folder / "debezium-start", folder / "debezium"
        self.java = java_command(Path(__file__).with_name("Drain.java"))
        self.settings = [
            "connector.class=io.debezium.connector.sqlserver.SqlServerConnector",
            "offset.storage=org.apache.kafka.connect.storage.FileOffsetBackingStore",
            "offset.storage.file.filename=offsets",
            "schema.history.internal=io.debezium.storage.file.history.FileSchemaHistory",
            "schema.history.internal.file.filename=history",
            "include.schema.changes=false",
            "table.include.list=dbo.orders",
            "driver.encrypt=false",
            f"database.port={source.parameters['port']}",
            f"database.names={source.parameters['dbname']}",
            f"database.user={servers.USER}",
            f"database.password={servers.PASSWORD}",
        ]
        self.start_folder.mkdir()
        # It stops at its first heartbeat, which stores the position to start from.
        until_heartbeat = ["1", *self.settings, "heartbeat.interval.ms=100", "offset.flush.interval.ms=0"]
        self.start_cost = timed([*self.java, *until_heartbeat], folder=self.start_folder)

    def run(self) -> Cost:
        shutil.copytree(self.start_folder, self.folder, dirs_exist_ok=True)
        return timed([*self.java, str(CHANGES), *self.settings], folder=self.folder)


def mssql(folder: Path, runs: int) -> bool:
    print(
        f"SQL Server capture of {CHANGES:,} changes. The seconds are the stand-in's; only the CPU is piste's",
        flush=True,
    )
    home, server = Home(folder, "release"), servers.start_mssql(None)
    source = Mssql(**servers.mssql_parameters(server, Authority(folder)))
    source.run("""CREATE TABLE orders (id bigint PRIMARY KEY, customer_id int, status varchar(16), quantity int, amount decimal(12,2),
        score float, active bit, ordered date, updated datetime2, note nvarchar(100))""")
    home.piste("prepare database=source", **source.parameters)
    home.piste("prepare process=capture id=1 name=bench dmlinclude=dbo.%", **source.parameters)
    home.once("capture")
    shutil.copytree(home.path(""), folder / "start")
    debezium = Debezium(folder, source)
    for first in range(0, CHANGES, 1000):
        source.run(f"""INSERT orders SELECT n, n % 50000, 'new', n % 20, n / 100.0, n / 7.0, n % 2, DATEADD(day, n % 365, '20260101'),
            DATEADD(second, n, '20260101'), CONCAT(NEWID(), n) FROM {source.numbers(1000, first)}""")
    table = source.value("SELECT CONCAT('cdc.piste_', OBJECT_ID('orders'), '_1_CT')")
    wait_for(lambda: source.value(f"SELECT COUNT(*) FROM {table}") == CHANGES, "CDC", 600)

    def piste() -> Cost:
        shutil.rmtree(home.path(""))
        shutil.copytree(folder / "start", home.path(""))
        cost = timed([home.binaries / "piste-capture", "--id", "1", "--once"], home.environment)
        if home.status("capture")["activity"]["dbo.orders"]["inserts"] != CHANGES:
            raise SystemExit("piste did not capture every change")
        return cost

    bare = [
        TARGET / "release/examples/bare_driver",
        str(server.port),
        servers.USER,
        servers.PASSWORD,
        table,
        str(CHANGES),
    ]
    contestants = {"piste-capture": piste, "tiberius alone": lambda: timed(bare), "Debezium": debezium.run}
    own, driver, peer = interleaved(contestants, runs).values()
    server.stop()
    print(f"  Debezium takes {debezium.start_cost.cpu:.2f} CPU s to start, which the goal leaves out")
    reached = [
        goal("CPU, against the driver's", own.cpu / driver.cpu, most=1.5),
        goal("CPU, against Debezium's", own.cpu / (peer.cpu - debezium.start_cost.cpu), most=0.1),
    ]
    return all(reached)


def mssql_ddl(folder: Path, _runs: int) -> bool:
    print(
        f"A column is added to each of {ALTERED_TABLES} SQL Server tables, with a capture job that pauses 5 s",
        flush=True,
    )
    authority, source_server, target_server = Authority(folder), servers.start_mssql(None), servers.start_mssql(None)
    source, target = (Mssql(**servers.mssql_parameters(server, authority)) for server in (source_server, target_server))
    source_server.server.polling_interval = 5
    pipe, tables = Pipeline(Home(folder, "release"), source, target), [f"dbo.t{n}" for n in range(ALTERED_TABLES)]
    for table in [*tables, "dbo.other"]:
        source.run(f"CREATE TABLE {table} (id int PRIMARY KEY); INSERT {table} VALUES (0)")
    try:
        pipe.prepare({"ddlinclude": "dbo.%", "loadparallel": 64})
        pipe.sync()
        pipe.start()
        began, longest = time.monotonic(), 0.0
        for table in tables:
            source.run(f"ALTER TABLE {table} ADD added int")
        while target.value("SELECT COUNT(*) FROM sys.columns WHERE name = 'added'") < ALTERED_TABLES:
            written = time.monotonic()
            source.run("INSERT dbo.other SELECT MAX(id) + 1 FROM dbo.other")
            pipe.wait_until_equal("dbo.other")
            longest = max(longest, time.monotonic() - written)
        print(f"  The target has all columns after {time.monotonic() - began:.0f} s")
    finally:
        pipe.home.close()
        source_server.stop()
        target_server.stop()
    return goal("Longest delay of another table's change, in seconds", longest, most=30)


def snowflake(folder: Path, runs: int) -> bool:
    print(
        f"One batch of 100 updates a table to Snowflake, as it is and with {1000 * DELAY:.0f} ms added to each statement",
        flush=True,
    )
    reached: list[bool] = []
    for tables, settings, most_added in SNOWFLAKE_CASES:
        with rig(folder / str(len(reached))) as own:
            server = servers.start_snowflake(Authority(folder))
            target, edge = Snowflake(**servers.snowflake_parameters(server)), server.edge
            names = [f"public.t{number}" for number in range(tables)]
            for name in names:
                own.source.run(
                    f"CREATE TABLE {name} (id int PRIMARY KEY, n int); INSERT INTO {name} SELECT n, 0 FROM generate_series(1, 100) n"
                )
            own.source.parameters = own.parameters("source")
            pipe = Pipeline(own.home, own.source, target)
            pipe.prepare({"dmlinclude": "public.%"}, **settings)
            pipe.start()
            # The first batch also describes the tables and the stage.
            _time_batch(pipe, edge, names, 0)
            plain, delayed = (
                median(_time_batch(pipe, edge, names, delay) for _ in range(runs)) for delay in (0, DELAY)
            )
            time.sleep(1)
            statements = len(edge.statements)
            time.sleep(3)
            idle = len(edge.statements) - statements
            pipe.assert_equal(*names)
            print(
                f"  {tables:3} tables {settings or ''}: {plain:.2f} s and {delayed:.2f} s, "
                f"{statements} statements, {idle} while idle"
            )
            reached.append(idle == 0)
            if most_added:
                reached.append(goal("Seconds added", delayed - plain, most=most_added))
            own.home.close()
            target.close()
            server.stop()
    return all(reached)


def _time_batch(pipe: Pipeline, edge: Edge, tables: list[str], delay: float) -> float:
    """The seconds from a commit in the source to that in Snowflake."""
    committed = threading.Event()
    edge.before = lambda sql: time.sleep(delay)
    edge.after = lambda sql: committed.set() if sql == "COMMIT" else None
    edge.statements.clear()
    pipe.source.run("; ".join(f"UPDATE {name} SET n = n + 1" for name in tables))
    start = time.monotonic()
    if not committed.wait(600):
        raise SystemExit("the batch was not committed")
    return time.monotonic() - start
