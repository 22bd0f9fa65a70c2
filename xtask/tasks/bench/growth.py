"""How time and memory grow with the backlog, the rows, the tables and the size of a transaction."""

from collections.abc import Callable
from pathlib import Path

from .backlog import Backlog
from .measure import Cost, goal
from .rig import ORDERS, Rig, rig


def backlog(own: Rig, size: int) -> None:
    Backlog(own, "orders", size).rewind(target=True)


def rows(own: Rig, size: int) -> None:
    own.source.run(f"{ORDERS} CALL add_orders(1, {1_000_000 * size})")
    own.source.run("VACUUM ANALYZE")
    own.prepare()


def tables(own: Rig, size: int) -> None:
    for number in range(100 * size):
        own.source.run(
            f"CREATE TABLE t{number} (id int PRIMARY KEY, v text); INSERT INTO t{number} SELECT n, n FROM generate_series(1, 100) n"
        )
    own.prepare()


def drain(own: Rig, label: str) -> list[Cost]:
    costs = [own.once("capture"), own.once("apply")]
    own.check_equal()
    print(
        f"  {label:16}"
        + ";".join(
            f" {name} {cost.seconds:6.2f} s, {cost.mib:3.0f} MiB"
            for name, cost in zip(("capture", "apply"), costs, strict=True)
        ),
        flush=True,
    )
    return costs


def run(folder: Path, runs: int) -> bool:
    """Each size runs once."""
    reached = []
    fills: list[tuple[Callable[[Rig, int], None], str]] = [
        (backlog, "1M changes"),
        (rows, "1M rows"),
        (tables, "100 tables"),
    ]
    for fill, unit in fills:
        print(f"Growth from {unit} to ten times that", flush=True)
        costs = []
        for size in (1, 10):
            with rig(folder / f"{fill.__name__}-{size}") as own:
                fill(own, size)
                costs.append(drain(own, f"{size} x {unit}"))
        small, large = (Cost(capture.seconds + apply.seconds, mib=capture.mib + apply.mib) for capture, apply in costs)
        reached.append(goal("Times the time", large.seconds / small.seconds, most=11))
        if fill is tables:
            reached.append(goal("MiB more, in both workers together", large.mib - small.mib, most=35))
        else:
            reached.append(goal("Times the memory", large.mib / small.mib, most=1.5))
            capture, apply = costs[-1]
            reached.append(goal("The capture's MiB", capture.mib, most=45))
            reached.append(goal("The apply's MiB", apply.mib, most=150))
    return all(reached)


def huge_transaction(folder: Path, runs: int) -> bool:
    print("One transaction of 2 GB, in 2,000,000 rows", flush=True)
    with rig(folder) as own:
        own.source.run("CREATE TABLE huge (id int PRIMARY KEY, v text); INSERT INTO huge VALUES (0, '')")
        own.prepare()
        own.once("capture"), own.once("apply")
        own.source.run("INSERT INTO huge SELECT n, repeat(md5(n::text), 32) FROM generate_series(1, 2000000) n")
        return goal("The larger memory in MiB", max(cost.mib for cost in drain(own, "2 GB")), most=400)
