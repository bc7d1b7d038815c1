"""Public data sets, split for training and testing.

The folder holds NAME.csv.gz with a header and the column `target`. For sets with standard splits it also holds
splits/NAME_test_indicator.csv.gz, with a column for each split, in which 1 marks a test row. In `Task.train` and
`Task.test`, text columns become integer codes, the same for every library. `Task.frames` keeps them as they are.
"""

import jax
import numpy as np
import pandas as pd
from common import make_data
from sklearn.metrics import log_loss

import jaxens as je

REGRESSIONS = {
    "ames",
    "california",
    "bike_hourly",
    "diamonds",
    "flights",
    "concrete",
    "energy",
    "yacht",
    "power_plant",
    "gbsg2",
}
LEADING_TRAINING_ROWS = {"adult": 32_561, "letter": 16_000}


class Task:
    """Sets without a standard split hold out a random fifth."""

    def __init__(self, folder, name):
        frame = pd.read_csv(folder / f"{name}.csv.gz")
        target, raw = frame.pop("target"), frame.copy()
        for column in frame.select_dtypes(exclude="number"):
            frame[column] = frame[column].astype("category").cat.codes.where(frame[column].notna())
        self.classifies = name not in REGRESSIONS
        X = self.X = frame.to_numpy(np.float32)
        y = self.y = np.unique(target, return_inverse=True)[1] if self.classifies else target.to_numpy(float)
        self.loss = loss_for_classes(y) if self.classifies else je.losses.squared_error()
        if name == "spambase":
            is_test = pd.read_csv(folder / "splits/spambase_test_indicator.csv.gz").iloc[:, 0].to_numpy() == 1
        elif name in LEADING_TRAINING_ROWS:
            is_test = np.arange(len(X)) >= LEADING_TRAINING_ROWS[name]
        else:
            is_test = np.random.default_rng(0).permutation(len(X)) < len(X) // 5
        self.train, self.test = (X[~is_test], y[~is_test]), (X[is_test], y[is_test])
        self.frames = raw[~is_test], raw[is_test]

    def fit(self, learner, seed=0):
        return je.fit(jax.random.key(seed), learner, *self.train, loss=self.loss)

    def error(self, predict):
        predictions, y = predict(self.test[0]), self.test[1]
        return np.mean(predictions != y) if self.classifies else np.sqrt(np.mean((predictions - y) ** 2))

    def test_loss(self, predictions):
        """Log loss, or the root of the mean squared error."""
        y = self.test[1]
        return (
            log_loss(y, predictions, labels=np.unique(self.y))
            if self.classifies
            else np.sqrt(np.mean((predictions - y) ** 2))
        )

    def error_of_ours(self, learner, seed=0):
        model = self.fit(learner, seed)
        return self.error((lambda X: je.predict_labels(model, X)) if self.classifies else model)

    def error_of_peer(self, classifier, regressor, **settings):
        return self.error((classifier if self.classifies else regressor)(**settings).fit(*self.train).predict)


class FrameTask(Task):
    """Any file, as frames alone. A text target is a class, and a random quarter of the rows is held out."""

    def __init__(self, path):
        frame = pd.read_csv(path)
        target = frame.pop("target")
        self.classifies = not pd.api.types.is_numeric_dtype(target)
        y = self.y = np.unique(target, return_inverse=True)[1] if self.classifies else target.to_numpy(float)
        self.loss = loss_for_classes(y) if self.classifies else je.losses.squared_error()
        is_test = np.random.default_rng(0).permutation(len(y)) < len(y) // 4
        self.frames = frame[~is_test], frame[is_test]
        self.train, self.test = (self.frames[0], y[~is_test]), (self.frames[1], y[is_test])


class SyntheticTask(Task):
    def __init__(self, n_rows):
        self.classifies, self.loss = True, je.losses.logistic()
        self.train, self.test = make_data(n_rows), make_data(100_000, seed=1)
        self.y = self.train[1]


class SyntheticTextTask(SyntheticTask):
    """The same as frames, in which 8 columns are cut into 30 levels whose names hide their order."""

    def __init__(self, n_rows):
        super().__init__(n_rows)
        names = np.array([f"level {number}" for number in np.random.default_rng(0).permutation(30)])

        def with_text(X, y):
            frame = pd.DataFrame(X).add_prefix("x")
            levels = names[np.digitize(X[:, :8], np.linspace(-2, 2, 29))]
            return frame.assign(**dict(zip(frame.columns[:8], levels.T, strict=True))), y

        self.train, self.test = with_text(*self.train), with_text(*self.test)


def loss_for_classes(y):
    return je.losses.logistic() if y.max() == 1 else je.losses.softmax(int(y.max()) + 1)


def tenths(n_rows, n_repeats):
    """Each row's fold id in each of several shuffles."""
    return [np.random.default_rng(seed).permutation(n_rows) % 10 for seed in range(n_repeats)]


def cross_validated_error(learner, X, y, n_repeats):
    """The share misclassified when each tenth of the rows is held out in turn."""
    loss, errors = loss_for_classes(y), []
    for seed, ids in enumerate(tenths(len(X), n_repeats)):
        held_out = je.cross_val_predict(jax.random.key(seed), learner, X, y, folds=ids, loss=loss)
        errors.append(np.mean(loss.decide(held_out) != y))
    return np.mean(errors)
