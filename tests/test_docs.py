"""The documentation's code, the demo and the benchmarks run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

ROOT = Path(__file__).parent.parent
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]


def run(script, *arguments):
    command = [sys.executable, ROOT / script, *arguments]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=False
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs(page):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(compile(block, page.name, "exec"), names)
    assert "je" in names


def test_the_demos_models_beat_the_mean(tmp_path):
    table = run("examples/quickstart.py", tmp_path / "curves.png")
    mean, *models = (float(error) for error in re.findall(r"^\D+ (\d+\.\d)", table, re.MULTILINE))
    assert len(models) == 3
    assert max(models) < 0.9 * mean
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_accuracy_benchmark_reads_a_table_with_text_and_gaps(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"carat": rng.random(200).round(1), "cut": rng.choice(["fair", "good", None], 200)})
    frame.assign(target=frame.carat + (frame.cut == "good") + rng.normal(0, 0.3, 200)).to_csv(
        tmp_path / "diamonds.csv.gz", index=False
    )
    report = run("benchmarks/accuracy.py", "--data", tmp_path, "--sets", "diamonds", "--seeds", "1")
    ratios = [float(ratio) for ratio in re.findall(r"^\| mean .* (\S+) \|$", report, re.MULTILINE)]
    np.testing.assert_allclose(ratios, [1, 1], atol=0.15)
