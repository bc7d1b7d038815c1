"""The examples of differentiable trees, each of which asserts its own claim."""

import runpy
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("script", ["tree_head", "optimise_input"])
def test_an_example_shows_what_it_claims(script):
    runpy.run_path(str(Path(__file__).parent.parent / f"examples/{script}.py"), run_name="__main__")
