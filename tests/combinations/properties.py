"""What must hold of any case."""

import dis
import tempfile
import warnings
from functools import partial
from pathlib import Path

import jax
import numpy as np

import jaxens as je
from jaxens.core.learner import layers
from tests.combinations.cases import N_ROWS, Stretch, log_cosh
from tests.helpers import KEY, signature

MAX_MESSAGE_LENGTH = 300
PACKAGE = Path(je.__file__).parent


class Refused(Exception):
    """The library said clearly that it does not do this."""


def attempt(function, *arguments, **options):
    """The result, or `Refused` if the library itself raised a short error. Any other error passes through."""
    try:
        return function(*arguments, **options)
    except (TypeError, ValueError) as error:
        last = error.__traceback__
        while last.tb_next:
            last = last.tb_next
        code = last.tb_frame.f_code
        is_deliberate = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
        if not (is_deliberate and Path(code.co_filename).is_relative_to(PACKAGE)):
            raise
        assert len(str(error)) <= MAX_MESSAGE_LENGTH, f"a long message: {error}"
        raise Refused(str(error)) from error


def assert_close(found, expected, what):
    scale = np.nanmax(np.abs(expected), initial=1e-3)
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-3 * scale, err_msg=what)


def fit_case(case, train):
    validation = case.validation and tuple(case.validation.values())
    fit = partial(je.fit, learner=case.learner, loss=case.loss, validation=validation, **train)
    model = fit(KEY)
    return fit(jax.random.key(1), init=model) if case.is_warm_start else model


def predict_other(model, case):
    return model(case.other["X"], offset=case.other["offset"])


def sum_of_shap(shap):
    return np.asarray(shap.base_value) + shap.values.sum(1)


def questions(case):
    """Each question's name, and its answer as a function of the model."""
    (X, y, weights, offset, _), train = case.other.values(), case.train
    training_rows = train["X"], train["y"], train["weights"]
    explain = je.explain
    return {
        "predict": lambda model: je.predict(model, X, offset=offset),
        "no offset": lambda model: je.predict(model, X),
        "scores": lambda model: je.predict_scores(model, X, offset=offset),
        "encoded": lambda model: je.predict(model, je.encode(model, X), offset=offset),
        "labels": lambda model: je.predict_labels(model, X, offset=offset),
        "members": lambda model: je.predict_members(model, X),
        "staged": lambda model: je.staged_predict(model, X, offset=offset),
        "leaves": lambda model: je.leaf_indices(model, X),
        "gate": lambda model: je.predict_gate(model, X),
        "evaluate": lambda model: je.evaluate(model, X, y, weights, offset=offset),
        "uncertainty": lambda model: je.uncertainty(model, X, offset=offset).epistemic,
        "quantiles": lambda model: je.predict_quantiles(model, X, [0.1, 0.9]),
        "split": lambda model: je.split_conformal(model, X, y, weights, offset=offset)(X, offset=offset),
        "jackknife": lambda model: je.jackknife_plus(model, *training_rows, offset=train["offset"])(X, offset=offset),
        "oob_predict": lambda model: je.oob_predict(model, train["X"], offset=train["offset"]),
        "oob_evaluate": lambda model: je.oob_evaluate(model, *training_rows, offset=train["offset"]),
        "out_of_fold": je.out_of_fold,
        "replay": lambda model: je.replay_weights(model, *training_rows),
        "shap": lambda model: sum_of_shap(explain.shap_values(model, X)),
        "gain": lambda model: explain.gain_importance(model).values,
        "permutation": lambda model: (
            explain.permutation_importance(KEY, model, X, y, weights, offset=offset, n_repeats=1).values
        ),
        "dependence": lambda model: (
            explain.partial_dependence(model, X, 0, n_points=4, weights=weights, offset=offset).average
        ),
        "correlation": lambda model: explain.error_correlation(model, X, y, weights, offset=offset),
    }


# Rounds that were not run, rows that were never held out, and members with no error to correlate.
MAY_HOLD_NAN = {"members", "oob_predict", "out_of_fold", "replay", "correlation"}


def ask_everything(model, case):
    answers = {}
    for name, question in questions(case).items():
        try:
            answers[name] = attempt(question, model)
        except Refused:
            assert name not in ("predict", "no offset", "scores", "encoded", "evaluate"), name
    return answers


def check_answers(model, case, answers):
    for name in answers.keys() - MAY_HOLD_NAN:
        assert np.isfinite(answers[name]).all(), f"{name} is not finite"
    predictions, scores = answers["predict"], answers["scores"]
    assert predictions.shape == (N_ROWS, *model.loss.score_shape)
    assert_close(model.loss.inverse_link(scores), predictions, "scores")
    assert_close(answers["encoded"], predictions, "encoded")
    y, weights = case.other["y"], np.ones(N_ROWS) if case.other["weights"] is None else case.other["weights"]
    assert_close(answers["evaluate"], jax.jit(type(model.loss).mean)(model.loss, scores, 1.0 * y, weights), "evaluate")
    if "staged" in answers:
        assert_close(answers["staged"][-1], predictions, "the last stage")
    if "split" in answers:
        low, high = answers["split"].T
        assert np.average((low <= y) & (y <= high), weights=weights) >= 0.9, "calibration rows are not covered"
    for name in answers.keys() & {"split", "jackknife", "quantiles"}:
        assert (np.diff(answers[name]) >= 0).all(), f"{name} is out of order"
    # SHAP values add up to a forest's predictions, or to a booster's scores.
    if "shap" in answers and not np.allclose(answers["shap"], answers["no offset"], atol=1e-3):
        assert_close(model.loss.inverse_link(answers["shap"]), answers["no offset"], "SHAP")


def check_saving(model, case, answers):
    with tempfile.TemporaryDirectory() as folder:
        je.save(model, Path(folder, "model"))
        loaded = je.load(Path(folder, "model"), [Stretch, log_cosh])
    np.testing.assert_equal(ask_everything(loaded, case), answers)


def check_refit(model, case):
    refitted = je.refit(KEY, model, **case.other)
    assert signature(refitted) == signature(model)
    assert np.isfinite(refitted(case.train["X"], offset=case.train["offset"])).all(), "a refit is not finite"


def check_jit(case):
    """A frame cannot be traced, but everything else is."""
    X = case.train["X"]
    constants = {} if isinstance(X, np.ndarray) else {"X": X}
    traced = {name: value for name, value in case.train.items() if name not in constants}
    predictions = jax.jit(lambda traced: predict_other(fit_case(case, traced | constants), case))(traced)
    assert_close(predictions, predict_other(fit_case(case, case.train), case), "jit differs from eager")


def check_repeated_rows(case):
    """The copies of a row form a group, so that resampling keeps them together as it does one row of that weight."""
    train = case.train | ({"groups": np.arange(N_ROWS)} if case.train["groups"] is None else {})
    copies = np.repeat(np.arange(N_ROWS), train["weights"].astype(int))
    repeated = {name: value if value is None else value.take(copies, axis=0) for name, value in train.items()}
    expected = predict_other(attempt(fit_case, case, repeated | {"weights": None}), case)
    assert_close(predict_other(fit_case(case, train), case), expected, "weights differ from repeated rows")


def counts_weights_as_rows(case):
    """False where a learner is documented to count rows one by one, whatever their weights and groups."""
    names = {type(layer).__name__ for layer in layers(case.learner)}
    draws_single_rows = bool(names & {"Svm", "MixtureOfExperts"})
    counts_held_out_rows = any(type(layer).__name__ == "Mlp" and layer.patience for layer in layers(case.learner))
    # `n_neighbors` also limits the number of rows, which matters once their weights are fractions.
    counts_neighbors = "Neighbors" in names and bool(names & {"Adaboost", "Bootstrap"})
    return not (draws_single_rows or counts_held_out_rows or counts_neighbors)


def check_case(case):
    """Raises `Refused` if the fit is, and otherwise gives the names of the questions that were answered."""
    with warnings.catch_warnings():
        # Advice about a poor model is expected of random ones.
        warnings.filterwarnings("ignore", category=UserWarning)
        model = attempt(fit_case, case, case.train)
        answers = ask_everything(model, case)
        check_answers(model, case, answers)
        check_saving(model, case, answers)
        check_refit(model, case)
        check_jit(case)
        if case.train["weights"] is not None and counts_weights_as_rows(case):
            check_repeated_rows(case)
    return answers.keys()
