"""What `predict` does on the host before and after the learner, as JAX, and the metadata that describes the input."""

import json
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxens.api.model import Model
from jaxens.core.numerics.arrays import count_below, take
from jaxens.core.pytree import snake_case_name
from jaxens.data.schema import Schema
from jaxens.data.spelling import text_of

_METADATA_VERSION = 1


def input_type(schema: Schema) -> np.dtype[Any]:
    """float32, unless the model's precision, a shifted column or a categorical one needs more digits."""
    levels = np.concatenate([[], *map(schema.table.stored_levels, schema.table.categorical)])
    # Past 2**24, an unseen integer could round to a level.
    levels_need_digits = (abs(levels) >= 2**24).any() or (levels.astype(np.float32) != levels).any()
    needs_digits = schema.x64 or schema.feature_shift.origin.any() or levels_need_digits
    return np.dtype(np.float64 if needs_digits else np.float32)


def features(schema: Schema, X: Array) -> Array:
    """From what `encode` gives to what the learner sees. It must be traced under x64."""
    table, origin = schema.table, schema.feature_shift.origin
    dtype = np.float64 if schema.x64 else np.float32
    result = (X - origin[None] if origin.any() else X).astype(dtype)
    # XLA reads subnormal numbers as 0.
    result = jnp.where(abs(result) < np.finfo(dtype).tiny, 0, result)
    n_codes = np.zeros(len(table.levels), X.dtype)
    searched = {}
    for position in table.categorical:
        levels = table.stored_levels(position)
        if len(levels) and np.array_equal(levels, np.arange(len(levels))):
            n_codes[position] = len(levels)
        else:
            searched[position] = _codes(levels, X[:, position].astype(np.float64)).astype(dtype)
    if searched:
        # All at once, since each update copies the matrix.
        result = result.at[:, np.array(list(searched))].set(jnp.stack(list(searched.values()), 1))
    if not n_codes.any():
        return result
    is_code = (X >= 0) & (n_codes[None] > X) & (jnp.floor(X) == X)
    return jnp.where(is_code | (n_codes == 0)[None], result, jnp.nan)


def _codes(levels: np.ndarray, values: Array) -> Array:
    """The position of each value among the `levels`, or NaN."""
    ascending, codes = np.append(np.sort(levels), np.nan), np.append(levels.argsort(), np.nan)
    index = count_below(jnp.asarray(ascending), values)
    return jnp.where(take(ascending, index) == values, take(codes, index), jnp.nan)


def in_target_units(model: Model, predictions: Array) -> Array:
    """With the shift of the targets added back, in float64 if there is one. It must be traced under x64."""
    shift = model._schema.target_shift
    if shift is None or not shift.origin.any():
        return predictions
    return model.loss.translate(predictions.astype(np.float64), shift.origin)


def metadata(model: Model) -> str:
    """JSON, which docs/onnx.md describes."""
    table, classes = model._schema.table, model._schema.classes
    columns = []
    for position, (name, levels, origin) in enumerate(zip(table.labels, table.levels, table.origins, strict=True)):
        column = {"name": _plain(name), "content": table.content(position)}
        if levels is not None:
            column |= {"levels": list(map(_plain, levels)), "values": list(map(_plain, table.stored_levels(position)))}
        if origin is not None:
            column["origin"] = _plain(origin)
        columns.append(column)
    description = {
        "version": _METADATA_VERSION,
        "dtype": input_type(model._schema).name,
        "columns": columns,
        "loss": snake_case_name(model.loss),
        "classes": None if classes is None else list(map(_plain, classes.array)),
    }
    return json.dumps(description, allow_nan=False)


def _plain(value: Any) -> Any:
    """The value if JSON has its type, and otherwise its text."""
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        value = value.item()
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return text_of(value)
