"""The bugs that `cargo xtask mutants` plants must keep up with the code."""

import pytest

from harness.system import ROOT
from tasks.mutants import MUTANTS


@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda mutant: mutant.name)
def test_a_patch_fits_in_one_place(mutant):
    assert (ROOT / "crates" / mutant.file).read_text().count(mutant.right) == 1
