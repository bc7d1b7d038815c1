"""A model as an ONNX file. docs/onnx.md describes the graph."""

import os
from functools import partial

import jax
import numpy as np

from jaxens.api.model import Model, checked_model, predictions_of, predictor
from jaxens.core.extras import needing
from jaxens.core.modes import standard_modes
from jaxens.core.pytree import brief, is_staged, is_traced
from jaxens.interop.onnx_graph import schema
from jaxens.interop.onnx_graph.graph import INPUT, OUTPUT, Body, Graph, Port, Tensor, Unsupported, needed_nodes
from jaxens.interop.onnx_graph.stand_ins import with_stand_ins
from jaxens.interop.onnx_graph.translate import translate
from jaxens.storage.archive import replacing


def to_onnx(model: Model, path: str | os.PathLike[str]) -> None:
    """Write a model's `predict` as an ONNX graph, which runs without JAX. It needs the extra `onnx`.

    The graph's input `X` is what `encode` gives, for any number of rows, and its output is `predictions`. The metadata
    under the key `jaxens` is JSON with the input's dtype, the columns' names, levels and date origins, and the classes.

    Args:
        model: A valid model that `fit` returned. It must not be traced. A learner that ONNX cannot express, such as
            `neighbors`, raises a `TypeError` that names it, and a graph of over 2 GB raises `ValueError`.
        path: The exact path to write: no suffix is added. If the export fails, a file already there is left whole.
            A read-only file, or anything but a regular file, raises `OSError`.

    Returns:
        None.

    Example:
        >>> import onnxruntime, tempfile
        >>> X, y = np.arange(4.0)[:, None], np.array([0.0, 0.0, 2.0, 2.0])
        >>> model = je.fit(jax.random.key(0), je.stump(), X, y)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     je.to_onnx(model, f"{folder}/model.onnx")
        ...     session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
        >>> session.run(None, {"X": je.encode(model, X)})[0].tolist()
        [0.0, 0.0, 2.0, 2.0]
    """
    with needing("onnx", "to_onnx"):
        from jaxens.interop.onnx_graph.protobuf import serialize
    _check_model(model)
    graph = Graph()
    with replacing(path) as file, standard_modes():
        try:
            body = _add_predict(graph, model)
        except Unsupported as error:
            learner = error.learner or f"{brief(model.learner)} under {brief(model.loss)}"
            raise TypeError(f"to_onnx cannot export {learner}: it uses {error.what}") from None
        file.write(serialize(body, graph.constants, {"jaxens": schema.metadata(model)}))


def _check_model(model: Model) -> None:
    if is_traced(checked_model(model)) or is_staged():
        raise TypeError("to_onnx cannot run under a trace: return the model from jit, and export it outside")
    if np.ndim(model.valid):
        raise ValueError("this is a stack of models from vmap: export one, jax.tree.map(lambda leaf: leaf[i], model)")
    if not model.valid:
        raise ValueError("the model is not valid, and predicts only NaN: fit it outside jit to see why")


def _add_predict(graph: Graph, model: Model) -> Body:
    row_shape, dtype = model._schema.feature_shift.high.shape, schema.input_type(model._schema)
    row = Tensor(graph.add("Flatten", INPUT), (1, *row_shape), dtype)
    # As on the host, shifts are applied in float64.
    with jax.enable_x64():
        features = translate(graph, partial(schema.features, model._schema), row)
    with jax.enable_x64(model._schema.x64):
        model._schema.check_precision()
        traceable = with_stand_ins(predictor(model))
        predictions = translate(graph, lambda X: predictions_of(traceable, X, None), features)
    with jax.enable_x64():
        predictions = translate(graph, partial(schema.in_target_units, model), predictions)
    shape = predictions.shape[1:]
    graph.add_with_outputs([OUTPUT], "Identity", graph.reshape(graph.matrix(predictions), *shape))
    outputs = [Port(OUTPUT, predictions.dtype, ("n", *shape))]
    return Body([Port(INPUT, dtype, ("n", *row_shape))], needed_nodes(graph.nodes, outputs), outputs)
