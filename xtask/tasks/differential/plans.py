"""What a seed does, how that is run, and how a failing list of steps is shrunk."""

import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from harness.pipeline import Pipeline

from .application import Application
from .operations import Operator, Violation

STEPS_IN_PLAN = 16
MODES = ["replica", "replica", "replica", "history", "soft", "changelog"]
# Each action, with how often it is drawn.
APPLICATION_ACTIONS: dict[Callable[[Application, Random], None], int] = {
    Application.insert: 8,
    Application.update: 8,
    Application.change_key_value: 4,
    Application.delete: 4,
    Application.transaction: 12,
    Application.truncate: 1,
    Application.create_table: 3,
    Application.drop_table: 2,
    Application.recreate_table: 2,
    Application.rename_table: 3,
    Application.swap_tables: 2,
    Application.add_column: 5,
    Application.drop_column: 3,
    Application.rename_column: 3,
    Application.retype_column: 4,
}
OPERATOR_ACTIONS: dict[Callable[[Operator, Random], None], int] = {
    Operator.run_capture: 4,
    Operator.run_both: 6,
    Operator.start_workers: 4,
    Operator.kill_workers: 2,
    Operator.check: 2,
    Operator.reload: 3,
    Operator.change_rule: 3,
    Operator.exclude_table: 1,
    Operator.refuse_rows: 3,
    Operator.damage_and_repair: 1,
    Operator.lose_state: 1,
}


@dataclass(frozen=True)
class Step:
    """It has a seed of its own, so that it does much the same when earlier steps are left out."""

    action: str
    seed: int


def draw_steps(seed: int) -> list[Step]:
    rng = Random(seed)
    weights = {action.__name__: weight for action, weight in APPLICATION_ACTIONS.items()}
    weights |= {action.__name__: weight for action, weight in OPERATOR_ACTIONS.items()}
    actions = rng.choices(list(weights), list(weights.values()), k=STEPS_IN_PLAN)
    return [Step(action, rng.getrandbits(32)) for action in actions]


def draw_copy(seed: int) -> tuple[str, bool]:
    """The apply's write mode, and whether it has a subset."""
    return MODES[seed % len(MODES)], seed % 5 == 4


def run_steps(pipe: Pipeline, seed: int, steps: list[Step]) -> str | None:
    """Returns what went wrong, if anything did, followed by all that was done."""
    mode, has_subset = draw_copy(seed)
    operator = Operator(pipe, Random(seed), mode, has_subset)
    try:
        for step in [Step("run_both" if mode == "replica" else "check", 0), *steps, Step("check", 0)]:
            actor = operator if hasattr(operator, step.action) else operator.application
            getattr(actor, step.action)(Random(step.seed))
            operator.application.note_rows()
    except (Violation, subprocess.TimeoutExpired) as violation:
        return "\n    ".join([str(violation), *(line[:160] for line in operator.log)])
    return None


def shrink(steps: list[Step], failure: str, run: Callable[[list[Step]], str | None]) -> str:
    """Leaves out every step without which the run still fails, and returns the last failure."""
    for step in reversed(steps):
        fewer = [other for other in steps if other is not step]
        if smaller_failure := run(fewer):
            steps, failure = fewer, smaller_failure
    return failure
