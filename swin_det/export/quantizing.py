"""Eight-bit weights and products, by onnxruntime's tools.

Products have weights of seven bits, as a processor without VNNI adds pairs of them in 16 bits. The
layers that give scores, boxes and masks stay in floats, as do attention, norms and all geometry.
"""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime import quantization

Inputs = dict[str, np.ndarray]

_STAYS_FLOAT = re.compile(
    r"(rpn_cls|rpn_reg|fc_cls|fc_reg|conv_logits|retina_(cls|reg)|atss_[a-z]+|cpb_mlp)[^a-z]"
)
_MIN_STORED_VALUES = 2**12


def quantize(graph: onnx.ModelProto, samples: Iterable[Inputs] | None) -> onnx.ModelProto:
    """With `samples` to calibrate on, linear layers and convolutions compute in eight bits. With
    none, only linear layers do, and find the range of their input each time that they run."""
    options: Any = dict(per_channel=True, reduce_range=True)
    with TemporaryDirectory() as folder, _without_advice():
        source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(graph, source)
        if samples is None:
            # It turns each Gemm into a MatMul of this name.
            names = [f"{node.name}_MatMul" for node in _worth_it(graph) if node.op_type == "Gemm"]
            options |= dict(op_types_to_quantize=["MatMul"], nodes_to_quantize=names)
            quantization.quantize_dynamic(source, target, **options)
        else:
            quantization.quantize_static(
                source,
                target,
                _Samples(samples),
                op_types_to_quantize=["Conv", "Gemm"],
                nodes_to_exclude=_others(graph),
                activation_type=quantization.QuantType.QUInt8,
                extra_options=dict(OpTypesToExcludeOutputQuantization=["Gemm"]),
                **options,
            )
        quantized = onnx.load(target)
    _store_in_eight_bits(quantized.graph)
    del quantized.graph.value_info[:]
    return quantized


def _worth_it(graph: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Yield the linear layers and the 3x3 convolutions, but not a head's last.

    The other convolutions take little time, and with them OpenVINO 2026.5 gave wrong results.
    """
    for node in graph.graph.node:
        kernel = next((list(a.ints) for a in node.attribute if a.name == "kernel_shape"), None)
        is_large = node.op_type == "Gemm" or (node.op_type == "Conv" and kernel == [3, 3])
        if is_large and not _STAYS_FLOAT.search(node.name):
            yield node


def _others(graph: onnx.ModelProto) -> list[str]:
    chosen = {node.name for node in _worth_it(graph)}
    return [node.name for node in graph.graph.node if node.name not in chosen]


class _Samples(quantization.CalibrationDataReader):
    def __init__(self, samples: Iterable[Inputs]) -> None:
        self._remaining = iter(samples)

    def get_next(self) -> Inputs | None:
        return next(self._remaining, None)


@contextmanager
def _without_advice() -> Iterator[None]:
    """The tools ask, in the root log, for a simplification that the graph has already had."""

    def is_news(record: logging.LogRecord) -> bool:
        return "pre-processing before quantization" not in record.getMessage()

    root, quiet = logging.getLogger(), logging.NullHandler()  # or logging would add a handler
    root.addFilter(is_news), root.addHandler(quiet)  # type: ignore[func-returns-value]
    try:
        yield
    finally:
        root.removeFilter(is_news), root.removeHandler(quiet)  # type: ignore[func-returns-value]


def _store_in_eight_bits(graph: onnx.GraphProto) -> None:
    """Shrink the weights of convolutions that still compute in floats. A runtime folds a Cast and
    a Mul when it loads the file, where it would run a DequantizeLinear for each image."""
    layers = (n for n in graph.node if n.op_type in ("Conv", "ConvTranspose"))
    names = {node.input[1] for node in layers if not _STAYS_FLOAT.search(node.name)}
    for tensor in [each for each in graph.initializer if each.name in names]:
        weight, name = numpy_helper.to_array(tensor), tensor.name
        if weight.size < _MIN_STORED_VALUES or weight.shape[1] <= 4:  # the latter sees the pixels
            continue
        scale = np.maximum(np.abs(weight).max((1, 2, 3), keepdims=True) / 127, np.float32(1e-12))
        stored = np.rint(weight / scale).astype(np.int8)
        tensor.CopyFrom(numpy_helper.from_array(stored, f"{name}_int8"))
        graph.initializer.append(numpy_helper.from_array(scale, f"{name}_scale"))
        cast = onnx.helper.make_node(
            "Cast", [tensor.name], [f"{name}_float"], to=onnx.TensorProto.FLOAT
        )
        graph.node.insert(0, onnx.helper.make_node("Mul", [*cast.output, f"{name}_scale"], [name]))
        graph.node.insert(0, cast)
