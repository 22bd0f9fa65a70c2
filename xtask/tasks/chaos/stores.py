"""The faults of a trail in object storage, on a real S3 server."""

import contextlib
from collections import Counter
from pathlib import Path

from harness.minio import Minio
from harness.postgres_server import PostgresServer
from harness.store_chaos import StoreChaos
from standins.certificates import Authority

FAULTS = [
    StoreChaos.lost_disk_of_the_capture,
    StoreChaos.lost_disk_of_an_apply,
    StoreChaos.second_capture,
    StoreChaos.outage_of_the_store,
    StoreChaos.lost_disk_during_an_outage,
]


def run(folder: Path, seed: int, count: int, struck: Counter[str]) -> None:
    with contextlib.ExitStack() as ends:
        ends.callback((server := PostgresServer(Authority(folder))).stop)
        ends.callback((minio := Minio(folder / "minio")).stop)
        chaos = StoreChaos(folder, server, minio, seed, ends)
        # Every kind comes once before any comes twice.
        for fault in [*chaos.rng.sample(FAULTS, len(FAULTS)), *chaos.rng.choices(FAULTS, k=count)][:count]:
            fault(chaos)
            struck[fault.__name__.replace("_", " ")] += 1
        print(f"  Every row equals the source, after {chaos.finish()} transactions and no reload.")
