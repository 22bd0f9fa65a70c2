"""The last change of each key: from a trail to Parquet, against DuckDB from Parquet to Parquet."""

import multiprocessing
import subprocess
import time
from functools import partial
from pathlib import Path

import duckdb

from harness.system import TARGET

from .measure import Cost, goal, interleaved, timed

CHANGES, KEYS = 5_000_000, 1_000_000

# A fifth of the changes visit each key once. Half of the rest fall on one key in a hundred.
GENERATE = f"""
SELECT seq, ['D', 'I', 'I', 'U'][least(r % 10, 3) + 1] AS op,
    CASE seq % 5 WHEN 0 THEN seq // 5 * 7919 % {KEYS} WHEN 1 THEN hot WHEN 2 THEN hot ELSE r // 10 % {KEYS} END AS id,
    (r % 50000)::INT AS customer_id, ['new', 'paid', 'packed', 'shipped', 'returned'][r // 7 % 5 + 1] AS status,
    (r % 20)::INT AS quantity, (r % 1000000 / 100)::DECIMAL(12, 2) AS amount, r % 9973 / 7 AS score, r // 3 % 2 = 0 AS active,
    DATE '2026-01-01' + (r % 365)::INT AS ordered, TIMESTAMP '2026-01-01' + to_microseconds(seq * 1001) AS updated,
    CASE WHEN r // 11 % 10 > 0 THEN sha256(seq::TEXT) END AS note
FROM (SELECT range AS seq, (hash(range) >> 2)::BIGINT AS r, r // 10 % {KEYS // 100} * 100 AS hot FROM range({CHANGES}))"""
PEERS = {
    "DuckDB, window": "SELECT * FROM changes QUALIFY row_number() OVER (PARTITION BY id ORDER BY seq DESC) = 1",
    "DuckDB, semi-join": "SELECT * FROM changes WHERE seq IN (SELECT max(seq) FROM changes GROUP BY id)",
}
VALUES = "id, customer_id, status, quantity, amount, score, active, ordered, updated, note"
AS_VALUES = "C0, C1, C2, C3, C4, C5, C6, C7::DATE, C8::TIMESTAMP, C9"


def _connect(folder: Path) -> duckdb.DuckDBPyConnection:
    duck = duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False, "temp_directory": str(folder)})
    return duck.execute("SET enable_progress_bar = false")


def _timed_query(folder: Path, query: str) -> Cost:
    duck = _connect(folder)
    duck.execute(f"CREATE VIEW changes AS FROM '{folder}/changes.parquet'")
    start, cpu = time.monotonic(), time.process_time()
    duck.execute(f"COPY ({query}) TO '{folder}/peer.parquet' (COMPRESSION snappy)")
    return Cost(time.monotonic() - start, time.process_time() - cpu)


def run(folder: Path, runs: int) -> bool:
    duck = _connect(folder)
    program = TARGET / "release/examples/net_change"
    print(f"Net change of {CHANGES:,} changes over {KEYS:,} keys, as one batch on one thread", flush=True)
    duck.execute(f"COPY ({GENERATE}) TO '{folder}/changes.parquet' (COMPRESSION snappy)")
    subprocess.run([program, "write-trail", folder], check=True)

    def peer(query: str) -> Cost:
        """In a new process, as piste is, so that neither starts with memory that it has touched."""
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            return pool.apply(_timed_query, (folder, query))

    peers = {name: partial(peer, query) for name, query in PEERS.items()}
    piste, *others = interleaved({"piste": lambda: timed([program, "net", folder]), **peers}, runs).values()
    ours, theirs = f"'{folder}/net-*.parquet'", f"'{folder}/peer.parquet'"
    sides = [
        f"SELECT {AS_VALUES} FROM {ours} WHERE C10 <> 'D' UNION ALL BY NAME SELECT C0 FROM {ours} WHERE C10 = 'D'",
        f"SELECT {VALUES} FROM {theirs} WHERE op <> 'D' UNION ALL BY NAME SELECT id FROM {theirs} WHERE op = 'D'",
    ]
    for one, other in (sides, sides[::-1]):
        if duck.execute(f"SELECT count(*) FROM (({one}) EXCEPT ALL ({other}))").fetchall() != [(0,)]:
            raise SystemExit("piste and DuckDB disagree on the net change")
    return goal(
        "Times as fast as DuckDB's better query, in CPU time", min(cost.cpu for cost in others) / piste.cpu, least=1
    )
