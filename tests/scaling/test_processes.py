"""Two real processes on loopback."""

import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxens as je
from tests.helpers import fit

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).parents[2] / "examples" / "several_hosts.py"


@pytest.fixture
def launch():
    started = []

    def launch(*checkpoints):
        """A process for each checkpoint."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        options = {"env": environment | {"JAX_PLATFORMS": "cpu"}, "text": True, "stdout": subprocess.PIPE}
        for process, checkpoint in enumerate(checkpoints):
            command = [sys.executable, SCRIPT, address, "2", str(process), checkpoint]
            started.append(subprocess.Popen(command, stderr=subprocess.STDOUT, **options))
        return started[-2:]

    yield launch
    for process in started:
        with process:
            process.kill()


def first_report(process):
    return next((line.split(",")[0] for line in process.stdout if " rounds, loss " in line), None)


def test_a_killed_host_loses_no_finished_rounds(launch, tmp_path):
    checkpoint = tmp_path / "model.npz"
    # Process 0 writes the checkpoint. Each process is killed once, as soon as process 1 reports a chunk.
    for victim, n_rounds in [(1, 10), (0, 20)]:
        processes = launch(checkpoint, checkpoint)
        assert first_report(processes[1]) == f"{n_rounds} rounds"
        processes[victim].kill()
        survivor = processes[1 - victim]
        assert "error" in survivor.communicate(timeout=120)[0].lower()
        assert survivor.returncode != 0
        assert je.load(checkpoint).learner.n_rounds == n_rounds

    for process in launch(checkpoint, checkpoint):
        report = process.communicate(timeout=240)[0]
        assert process.returncode == 0, report
        assert re.findall(r"(\d+) rounds, loss", report) == ["30"]

    example, model = runpy.run_path(str(SCRIPT)), je.load(checkpoint)
    X, y = map(np.concatenate, zip(*map(example["rows_of"], (0, 1)), strict=True))
    expected = fit(example["CHUNK"].replace(n_rounds=30), X, y)
    jax.tree.map(np.testing.assert_array_equal, model.params.members.nodes, expected.params.members.nodes)
    np.testing.assert_allclose(model(X), expected(X), atol=1e-5)

    for process in launch(checkpoint, tmp_path / "other.npz"):
        assert "theirs have [30, 0] rounds" in process.communicate(timeout=120)[0]
        assert process.returncode != 0
