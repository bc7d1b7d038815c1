"""A graph as the bytes of an ONNX file."""

from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, helper, numpy_helper

from jaxens import __version__
from jaxens.interop.onnx_graph.graph import Body, Node, Port

# Those of ONNX 1.13. The later tree operator gives a leaf one output, so a forest would need a copy for each class.
_IR_VERSION = 8
_OPSETS = {"": 18, "ai.onnx.ml": 3}
MAX_BYTES = 2**31 - 1
# More than the names, types and lengths that go with any node, attribute or constant.
_OVERHEAD_BYTES = 64


def serialize(body: Body, constants: dict[str, np.ndarray], metadata: dict[str, str]) -> bytes:
    nodes = [each for node in body.nodes for each in node.walk()]
    used = {name for node in nodes for name in node.inputs}
    constants = {name: array for name, array in constants.items() if name in used}
    _check_size(nodes, constants, metadata)
    model = ModelProto(ir_version=_IR_VERSION, producer_name="jaxens", producer_version=__version__)
    model.opset_import.extend(helper.make_opsetid(*each) for each in _OPSETS.items())
    helper.set_model_props(model, metadata)
    _write_body(model.graph, body, "predict")
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
    contents: bytes = model.SerializeToString()
    return contents


def _check_size(nodes: list[Node], constants: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    """From the arrays, since protobuf cannot measure a message that is too large."""
    size = sum(map(len, metadata.values())) + sum(array.nbytes + _OVERHEAD_BYTES for array in constants.values())
    for node in nodes:
        size += _OVERHEAD_BYTES + sum(len(name) + 2 for name in node.inputs + node.outputs)
        size += sum(_OVERHEAD_BYTES + _attribute_bytes(value) for value in node.attributes.values())
    if size > MAX_BYTES:
        raise ValueError(
            f"the model needs about {size / 2**30:.1f} GB as ONNX, and a file holds at most 2 GB: fit fewer members, "
            "or smaller ones"
        )


def _attribute_bytes(value: Any) -> int:
    if isinstance(value, Body):
        return _OVERHEAD_BYTES * (len(value.inputs) + len(value.outputs))
    if not isinstance(value, np.ndarray):
        return 0
    if value.dtype.kind in "ib":
        # A tag, and a byte for every 7 bits.
        return 2 * value.size + sum(int(np.count_nonzero(value >= 2**bits)) for bits in (7, 14, 21, 28))
    return value.nbytes + value.size * (2 if value.dtype.kind == "S" else 1)


def _write_body(proto: GraphProto, body: Body, name: str) -> None:
    """In place, since each of the `onnx` package's helpers would copy all the trees again."""
    proto.name = name
    proto.input.extend(map(_value_info, body.inputs))
    proto.output.extend(map(_value_info, body.outputs))
    for node in body.nodes:
        added = proto.node.add(op_type=node.operator, domain=node.domain, input=node.inputs, output=node.outputs)
        for key, value in node.attributes.items():
            _write_attribute(added.attribute.add(name=key), value)


def _write_attribute(proto: AttributeProto, value: Any) -> None:
    if isinstance(value, Body):
        proto.type = AttributeProto.GRAPH
        _write_body(proto.g, value, "step")
    elif isinstance(value, np.dtype):
        proto.type, proto.i = AttributeProto.INT, helper.np_dtype_to_tensor_dtype(value)
    elif not isinstance(value, np.ndarray):
        proto.type, proto.i = AttributeProto.INT, value
    elif value.dtype == np.float64:
        proto.type = AttributeProto.TENSOR
        proto.t.CopyFrom(numpy_helper.from_array(value))
    elif value.dtype == np.float32:
        proto.type = AttributeProto.FLOATS
        proto.floats.extend(value.tolist())
    elif value.dtype.kind == "S":
        proto.type = AttributeProto.STRINGS
        proto.strings.extend(value.tolist())
    else:
        proto.type = AttributeProto.INTS
        proto.ints.extend(value.astype(np.int64).tolist())


def _value_info(port: Port) -> Any:
    return helper.make_tensor_value_info(port.name, helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype)), port.shape)
