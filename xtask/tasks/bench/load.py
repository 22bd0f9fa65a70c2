"""An initial load, against COPY TO piped into COPY FROM. Both fill a table that has its primary key."""

import contextlib
from pathlib import Path

from harness.postgres_programs import programs

from .measure import Cost, goal, interleaved, timed
from .rig import ORDERS, Rig, rig

ROWS = 2_000_000


def start_over(own: Rig) -> None:
    for process in own.home.json("status")["processes"]:
        own.home.piste(f"remove process={process['process']} id=1")
    own.source.run("DROP DATABASE IF EXISTS target WITH (FORCE)")
    own.prepare()
    own.source.run("CHECKPOINT")


def run(folder: Path, runs: int) -> bool:
    print(f"The load of {ROWS:,} orders", flush=True)
    with rig(folder) as own:
        own.source.run(f"{ORDERS} CALL add_orders(1, {ROWS})")
        own.source.run("VACUUM ANALYZE")

        def load(by_pipe: bool) -> Cost:
            start_over(own)
            with contextlib.closing(own.server.connect("target")) as target:
                target.run(ORDERS)
                psql = f"{programs()}/psql -X"
                pipe = [
                    "sh",
                    "-c",
                    f"{psql} source -c 'COPY orders TO STDOUT' | {psql} target -c 'COPY orders FROM STDIN'",
                ]
                last = f"SELECT 1 FROM orders WHERE id = {ROWS}"
                cost = (
                    Cost(timed(pipe, own.server.login()).seconds)
                    if by_pipe
                    else own.replicating(lambda: target.run(last))
                )
            own.check_equal()
            return cost

        piste, pipe = interleaved({"piste": lambda: load(False), "COPY to COPY": lambda: load(True)}, runs).values()
    return goal("Time, against the pipe's", piste.seconds / pipe.seconds, most=2)
