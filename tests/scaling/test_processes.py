"""Two real processes on loopback."""

import os
import pickle
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.helpers import fit

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).parents[2] / "examples" / "several_hosts.py"


@pytest.fixture
def launch(tmp_path):
    started = []

    def launch():
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        options = {"env": environment | {"JAX_PLATFORMS": "cpu"}, "text": True, "stdout": subprocess.PIPE}
        for process in "01":
            command = [sys.executable, SCRIPT, address, "2", process, tmp_path / "model.pickle"]
            started.append(subprocess.Popen(command, stderr=subprocess.STDOUT, **options))
        return started[-2:]

    yield launch
    for process in started:
        with process:
            process.kill()


def test_a_killed_fit_fails_and_its_continuation_equals_one_process(launch, tmp_path):
    survivor, victim = launch()
    assert any(line.startswith("10 rounds") for line in victim.stdout)
    victim.kill()
    assert "error" in survivor.communicate(timeout=120)[0].lower()
    assert survivor.returncode != 0
    assert pickle.loads((tmp_path / "model.pickle").read_bytes()).learner.n_rounds == 10

    for process in launch():
        report = process.communicate(timeout=240)[0]
        assert process.returncode == 0, report
        assert "10 rounds" not in report

    example, model = runpy.run_path(str(SCRIPT)), pickle.loads((tmp_path / "model.pickle").read_bytes())
    X, y = map(np.concatenate, zip(*map(example["rows_of"], (0, 1)), strict=True))
    expected = fit(example["CHUNK"].replace(n_rounds=20), X, y)
    jax.tree.map(np.testing.assert_array_equal, model.params.members.nodes, expected.params.members.nodes)
    np.testing.assert_allclose(model(X), expected(X), atol=1e-5)
