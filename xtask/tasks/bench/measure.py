"""Times programs, and prints figures beside their goals."""

import contextlib
import os
import re
import statistics
import subprocess
import threading
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any


@dataclass
class Cost:
    seconds: float
    cpu: float = 0
    mib: float = 0


def timed(command: list[Any], environment: dict[str, str] | None = None, folder: Path | None = None) -> Cost:
    """Its peak memory is sampled, since the kernel's own figure includes that of the parent before exec."""
    start, peak = time.monotonic(), [0]
    with subprocess.Popen(
        command, env=environment, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:

        def sample() -> None:
            with contextlib.suppress(OSError):
                while found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                    peak[0] = int(found[1])
                    time.sleep(0.02)

        threading.Thread(target=sample, daemon=True).start()
        output = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command[0]} failed:\n{output[-3000:]}")
    return Cost(time.monotonic() - start, usage.ru_utime + usage.ru_stime, peak[0] / 1024)


def interleaved(contestants: dict[str, Callable[[], Cost]], runs: int) -> dict[str, Cost]:
    costs: dict[str, list[Cost]] = {name: [] for name in contestants}
    for _ in range(runs):
        for name, contestant in contestants.items():
            costs[name].append(contestant())
    medians = {name: Cost(*map(statistics.median, zip(*map(astuple, own), strict=True))) for name, own in costs.items()}
    for name, median in medians.items():
        times = [cost.seconds for cost in costs[name]]
        usage = f"  {median.cpu:6.2f} CPU s" * bool(median.cpu) + f"  {median.mib:4.0f} MiB" * bool(median.mib)
        print(f"  {name:28} {median.seconds:6.2f} s (from {min(times):.2f} to {max(times):.2f}){usage}", flush=True)
    return medians


def goal(what: str, value: float, least: float = 0, most: float = float("inf")) -> bool:
    reached = least <= value <= most
    print(
        f"  {what}: {value:.2f}; the goal is {f'at least {least}' if least else f'at most {most:.3g}'}{'' if reached else ', MISSED'}",
        flush=True,
    )
    return reached
