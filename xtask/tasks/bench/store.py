"""The trail on a local S3 server, against one on the capture's disk."""

import contextlib
import os
import statistics
import time
import uuid
from collections import Counter
from functools import partial
from pathlib import Path

from harness.home import Worker
from harness.hosts import Hosts
from harness.minio import BUCKET, Minio
from harness.postgres import Postgres
from harness.store_relay import StoreRelay
from harness.system import wait_for

from . import latency
from .backlog import Backlog
from .measure import Cost, goal, interleaved
from .rig import Rig, rig

APPLIES, IDLE_SECONDS = 10, 60


def new_store() -> str:
    return f"s3://{BUCKET}/{uuid.uuid4()}"


def backlog(folder: Path, runs: int) -> bool:
    with rig(folder, two_servers=True) as own, contextlib.ExitStack() as ends:
        ends.callback((minio := Minio(folder / "minio")).stop)
        own.home.environment |= minio.variables()
        orders = Backlog(own, "orders")

        def through_store() -> Cost:
            return orders.to_target(False, before=partial(use_store, own))

        local, stored = interleaved(
            {"On disk": partial(orders.to_target, False), "In the store": through_store}, runs
        ).values()
    return goal("Time, against that on disk", stored.seconds / local.seconds, most=1.3)


def use_store(own: Rig) -> None:
    """Each run starts from a trail on disk, which is uploaded within the time that is measured."""
    own.home.piste("alter process=capture id=1", trailstore=(url := new_store()))
    own.home.piste("alter process=apply id=1", trailstore=url)


def delays(folder: Path, runs: int) -> bool:
    print(f"Commit to visible through the store at {latency.RATE * latency.ROWS:,} changes a second", flush=True)
    with rig(folder) as own, contextlib.ExitStack() as ends:
        ends.callback((minio := Minio(folder / "minio")).stop)
        own.home.environment |= minio.variables()
        latency.set_up(own)
        measured = [latency.delays(own, False, before=partial(use_store, own)) for _ in range(runs)]
    p50, p99 = (statistics.median(statistics.quantiles(one, n=100)[at] for one in measured) for at in (49, 98))
    print(f"  p50 {p50:.0f} ms")
    return goal("p99 in ms", p99, most=1500)


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def has_beat(target: Postgres, id: int) -> bool:
    return bool(
        target.value("SELECT to_regclass('public.beats')") and target.run(f"SELECT 1 FROM beats WHERE id = {id}")
    )


def per_minute(requests: Counter[str], seconds: float, processes: int = 1) -> str:
    return ", ".join(f"{60 * count / seconds / processes:.0f} {method}" for method, count in sorted(requests.items()))


def many_applies(folder: Path, runs: int) -> bool:
    """What one apply and ten cost the capture and the source, and the requests that each process makes."""
    with rig(folder) as own, contextlib.ExitStack() as ends:
        ends.callback((minio := Minio(folder / "minio")).stop)
        relays = {name: StoreRelay(minio.port) for name in ("capture", "apply")}
        for relay in relays.values():
            ends.callback(relay.stop)
        hosts = Hosts(folder, {"trailstore": new_store()}, minio.variables(relays["capture"].url), "release")
        ends.callback(hosts.close)
        latency.set_up(own)
        own.source.run(latency.TABLE)
        source = own.server.connect("source", tls=False)
        hosts.prepare_capture(source, dmlinclude="public.%", ddlinclude="public.%", poolingdelay=0.5)
        hosts.variables = minio.variables(relays["apply"].url)
        targets = [own.server.create_database(f"copy_{id}", tls=False) for id in range(1, APPLIES + 1)]
        homes = [hosts.add_apply(id, target) for id, target in enumerate(targets, start=1)]
        capture, applies = hosts.capture.start("capture"), list[Worker]()

        def measure(title: str, count: int, seconds: int, is_busy: bool) -> tuple[float, int]:
            applies.extend(homes[index].start("apply", index + 1) for index in range(len(applies), count))
            newest = own.source.value(latency.BEAT + " RETURNING id")
            wait_for(lambda: all(has_beat(target, newest) for target in targets[:count]), "the applies")
            for relay in relays.values():
                relay.requests.clear()
            cpu = cpu_seconds(capture.process.pid)
            if is_busy:
                own.server.client("pgbench", "-n", "-R100", f"-T{seconds}", "-f", folder / "beat.sql", "source")
            else:
                time.sleep(seconds)
            cpu = cpu_seconds(capture.process.pid) - cpu
            sessions = own.source.value(
                "SELECT count(*) FROM pg_stat_activity WHERE application_name ~ 'piste' AND datname = 'source'"
            )
            print(f"{title}: the capture takes {cpu:.2f} CPU s in {seconds} s, and the source has {sessions} sessions")
            print(f"  Requests a minute of the capture: {per_minute(relays['capture'].requests, seconds)}")
            print(f"  Of each apply: {per_minute(relays['apply'].requests, seconds, count)}", flush=True)
            return cpu, sessions

        one = measure("1,000 changes a second, one apply", 1, 10 * runs, is_busy=True)
        ten = measure("The same, ten applies", APPLIES, 10 * runs, is_busy=True)
        measure("Idle", APPLIES, IDLE_SECONDS, is_busy=False)
    return all(
        [
            goal("The capture's CPU with ten, against one", ten[0] / one[0], most=1.2),
            goal("Further sessions in the source", ten[1] - one[1], most=0),
        ]
    )
