"""A few seeds of `cargo xtask differential`."""

import pytest

from harness.matrix import every_pair
from tasks.differential.plans import draw_steps, run_steps, shrink


@every_pair
@pytest.mark.parametrize("seed", [1, 2])
def test_a_seed_ends_with_equal_rows(pipe, seed):
    assert run_steps(pipe, seed, draw_steps(seed)) is None


def test_shrinking_keeps_only_the_steps_that_matter():
    steps = draw_steps(1)
    needed = [steps[3], steps[9]]

    def run(steps):
        return str(steps) if all(step in steps for step in needed) else None

    assert shrink(steps, "", run) == str(needed)
