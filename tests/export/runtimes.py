"""The real runtimes, called as their users would, and what TensorRT's parser says that it takes."""

import cv2
import numpy as np
import onnx
import onnxruntime

from swin_det.inference.runtimes import openvino_core

RUNTIMES = ("onnxruntime", "openvino", "opencv")

# From docs/operators.md of onnx-tensorrt, for TensorRT 10.15: the types of each operator's data.
_FLOAT = {"FLOAT"}
_NUMBER = _FLOAT | {"INT32", "INT64"}
_ANY = _NUMBER | {"BOOL"}
_TENSORRT = {
    name: types
    for types, names in [
        ({"BOOL"}, "And Not Or"),
        (_ANY | {"UINT8"}, "Cast"),
        (_FLOAT, "BatchNormalization Ceil Clip Conv ConvTranspose Cos CumSum Erf Exp Floor Gemm"),
        (_FLOAT, "InstanceNormalization LayerNormalization Log MatMul MaxPool NonMaxSuppression"),
        (_FLOAT, "NonZero Reciprocal Resize RoiAlign Round Sigmoid Sin Softmax Sqrt"),
        (
            _NUMBER,
            "Abs Add ArgMax Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul",
        ),
        (
            _NUMBER,
            "Neg Pad Pow Range ReduceMax ReduceMin ReduceProd ReduceSum Relu ScatterElements",
        ),
        (_NUMBER, "Sign Sub TopK"),
        (_ANY, "Concat ConstantOfShape Expand Flatten Gather Identity Reshape Shape Slice Split"),
        (_ANY, "Squeeze Tile Transpose Unsqueeze Where"),
    ]
    for name in names.split()
}


def assert_within_tensorrts_list(model):
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {each.name: each.data_type for each in graph.initializer}
    for each in (*graph.input, *graph.value_info, *graph.output):
        types[each.name] = each.type.tensor_type.elem_type
    types = {name: onnx.TensorProto.DataType.Name(kind) for name, kind in types.items()}
    used = {(node.op_type, types[node.input[0]]) for node in graph.node}
    unlisted = {pair for pair in used if pair[1] not in _TENSORRT.get(pair[0], ())}
    assert not unlisted, unlisted
    assert {types[name] for node in graph.node for name in node.output} <= _ANY
    modes = {
        a.s for n in graph.node if n.op_type == "Resize" for a in n.attribute if a.name == "mode"
    }
    assert modes <= {b"nearest", b"linear"}


def session(graph, runtime):
    """Return a function from inputs, by name, to the list of outputs."""
    contents = graph.SerializeToString()
    if runtime == "onnxruntime":
        loaded = onnxruntime.InferenceSession(contents)
        return lambda **inputs: loaded.run(None, inputs)
    if runtime == "openvino":
        core = openvino_core()
        settings = {"INFERENCE_PRECISION_HINT": "f32"}
        compiled = core.compile_model(core.read_model(contents), "CPU", settings)
        return lambda **inputs: list(compiled(inputs).values())
    net = cv2.dnn.readNetFromONNX(np.frombuffer(contents, np.uint8))

    def run(**inputs):
        for name, array in inputs.items():
            net.setInput(cv2.Mat(np.array(array, order="C"), wrap_channels=False), name)
        return net.forward([output.name for output in graph.graph.output])

    return run


def assert_same_outputs(outputs, expected):
    if not len(expected):  # OpenCV gives None for an empty array
        assert all(output is None or not len(output) for output in outputs)
        return
    boxes, scores, labels, *masks = outputs
    assert labels.tolist() == expected.labels.tolist()
    np.testing.assert_allclose(boxes, expected.boxes, atol=1e-2)
    np.testing.assert_allclose(scores, expected.scores, atol=1e-4)
    assert len(masks) == (expected.masks is not None)
    assert not masks or (masks[0] != expected.masks).mean() < 1e-4
