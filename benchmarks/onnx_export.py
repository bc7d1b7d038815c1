"""The largest difference between onnxruntime and `predict` on each test set, and the size of each ONNX file.

A difference in a regression is relative to the prediction. tasks.py describes the folder of data.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
import onnxruntime
from common import print_header, print_row, print_setup
from tasks import Task

import jaxens as je

SETS = "adult", "letter", "ames"
LEARNERS = {
    "forest": je.random_forest(),
    "booster": je.gradient_boosting(),
    "AdaBoost": je.adaboost(je.tree(max_depth=6), n_rounds=50),
    "linear": je.linear(),
    "mlp": je.mlp(n_epochs=20),
    "stack": je.stacking([je.gradient_boosting(n_rounds=30), je.extra_trees(n_members=10), je.linear()], folds=3),
    "auto": je.auto(),
}


def fitted(task, learner, path):
    if not path.exists():
        je.save(je.fit(jax.random.key(0), learner, task.frames[0], task.train[1], loss=task.loss), path)
    return je.load(path)


def with_missing_values(frame):
    """The rows, and a copy of them in which a tenth of the cells are missing."""
    return frame, frame.mask(np.random.default_rng(0).random(frame.shape) < 0.1)


def largest_difference(task, model, path):
    session = onnxruntime.InferenceSession(path)
    differences = []
    for frame in with_missing_values(task.frames[1]):
        (exported,) = session.run(None, {"X": je.encode(model, frame)})
        expected = je.predict(model, frame)
        differences.append(abs(exported - expected) / (1 if task.classifies else abs(expected)))
    return np.max(differences)


def measure(task, learner, model_path, onnx_path):
    model = fitted(task, learner, model_path)
    je.to_onnx(model, onnx_path)
    return f"{largest_difference(task, model, onnx_path):.1e}", f"{onnx_path.stat().st_size / 1e6:.3g}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of data sets")
    parser.add_argument("--models", type=Path, help="a folder in which to keep the fitted models between runs")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", ".*commonest")
    print_setup("onnx", "onnxruntime")
    tasks = {name: Task(args.data, name) for name in SETS}
    print_header("model", *SETS, *(f"{name}, MB" for name in SETS))
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.models or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for kind, learner in LEARNERS.items():
            results = [
                measure(task, learner, folder / f"{name}_{kind}.npz", Path(scratch, "model.onnx"))
                for name, task in tasks.items()
            ]
            print_row(kind, *(difference for difference, _ in results), *(size for _, size in results))
