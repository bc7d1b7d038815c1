"""The file format is what the registry says, whatever the code calls its classes and fields."""

import inspect
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jaxens as je
from jaxens.core.pytree import Struct
from jaxens.storage import registry
from jaxens.trees.leaf_sums import LeafRows
from tests.storage.kinds import FRAME, SAVED

# These stand in for another loss or learner while a fit runs.
NEVER_STORED = {"RelativeRisk", "RelativeRelevance", "_QuadraticModel", "_UnknownDistribution", "_RefittingWithin"}
# A fit records the stack that this chose.
NEVER_STORED |= {"Auto"}


def header_of(path):
    return np.load(path)["header"].tobytes().decode()


def test_the_stored_schema_is_the_recorded_one():
    """Renaming or dropping a field edits the registry. Only a new class or field edits the record."""
    recorded = json.loads((Path(__file__).parent / "schema.json").read_text("utf-8"))
    classes = {tag: {*stored.fields, *stored.dropped} for tag, stored in registry.CLASSES.items()}
    assert classes == {tag: set(fields.split()) for tag, fields in recorded["classes"].items()}
    assert set(registry.FUNCTIONS) == set(recorded["functions"])
    assert len(registry.TAGS) == len(registry.CLASSES)


def test_every_learner_loss_and_metric_is_registered_and_has_a_saved_file():
    def descendants(cls):
        return {cls}.union(*map(descendants, cls.__subclasses__()))

    headers = "".join(map(header_of, SAVED.glob("*/*.npz")))
    for cls in descendants(je.Learner) | descendants(je.losses.Loss) | descendants(je.metrics.Metric):
        is_concrete = not inspect.isabstract(cls) and not cls.__subclasses__()
        if cls.__module__.startswith("jaxens.") and is_concrete and cls.__name__ not in NEVER_STORED:
            assert f'"class": "{registry.TAGS[cls]}"' in headers, cls


def test_a_class_can_be_renamed_with_its_fields_and_lose_some(monkeypatch, tmp_path):
    class Line(Struct):
        weights: jnp.ndarray
        bias: jnp.ndarray
        loss: je.losses.Loss
        scratch: None = None

        def scores(self, features):
            return features @ self.weights[:, 0] + self.bias[0]

    path = SAVED / "format_1" / "linear.npz"
    stored = registry.Stored(Line, {"slopes": "weights", "intercept": "bias"}, ("gave_up",), ("scratch",))
    monkeypatch.setitem(registry.CLASSES, "Glm", stored)
    monkeypatch.setitem(registry.TAGS, Line, "Glm")
    model = je.load(path)
    assert isinstance(model.params.glm, Line)
    np.testing.assert_allclose(model(FRAME[:20]), np.loadtxt(path.with_suffix(".txt")), rtol=1e-5)
    je.save(model, tmp_path / "again.npz")
    written = json.loads(header_of(tmp_path / "again.npz"))["model"]["fields"]["params"]["fields"]["glm"]
    assert written["class"] == "Glm" and list(written["fields"]) == ["slopes", "intercept", "loss"]


def test_a_class_that_is_not_registered_is_neither_saved_nor_loaded(tmp_path):
    path = SAVED / "format_1" / "linear.npz"
    with pytest.raises(TypeError, match="cannot save the LeafRows"):
        je.save(je.load(path).replace(params=LeafRows(jnp.zeros(1), jnp.ones(1), 1)), tmp_path / "model.npz")
    header = header_of(path).replace('"Glm"', '"LeafRows"').encode()
    np.savez(tmp_path / "model.npz", **dict(np.load(path)) | {"header": np.frombuffer(header, np.uint8)})
    with pytest.raises(ValueError, match="class 'LeafRows', which this release does not know"):
        je.load(tmp_path / "model.npz")
