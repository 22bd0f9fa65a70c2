"""A few seeds of `cargo xtask differential`."""

import pytest

from harness.matrix import cases, every_pair
from tasks.differential.plans import draw_copy, draw_steps, run_steps, shrink


@every_pair
@pytest.mark.parametrize("seed", [1, 2])
def test_a_seed_ends_with_equal_rows(pipe, seed):
    assert run_steps(pipe, seed, draw_steps(seed)) is None


@pytest.mark.slow
@cases("seed", ("postgres-snowflake", 3), ("mssql-postgres", 4), ("postgres-mssql", 5), ("postgres-postgres", 9))
def test_a_seed_with_a_write_mode_keeps_the_past(pipe, seed):
    assert draw_copy(seed)[0] != "replica"
    assert run_steps(pipe, seed, draw_steps(seed)) is None


def test_shrinking_keeps_only_the_steps_that_matter():
    steps = draw_steps(1)
    needed = [steps[3], steps[9]]

    def run(steps):
        return str(steps) if all(step in steps for step in needed) else None

    assert shrink(steps, "", run) == str(needed)
