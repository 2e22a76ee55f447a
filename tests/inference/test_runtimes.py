"""What a runtime leaves behind in its process."""

import subprocess
import sys

import pytest

TWO_MODELS_AND_A_SIGNAL = """
import signal
import onnx.parser
from swin_det.inference.runtimes import open_session

text = '<ir_version: 8, opset_import: ["" : 17]> g (float[1] x) => (float[1] y) { y = Relu(x) }'
graph = onnx.parser.parse_model(text).SerializeToString()
first, second = (open_session(graph, "openvino", "graph") for _ in range(2))
del first, second
signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
signal.raise_signal(signal.SIGUSR1)
"""


@pytest.mark.slow
def test_a_signal_is_handled_after_openvinos_models_are_freed():
    done = subprocess.run([sys.executable, "-c", TWO_MODELS_AND_A_SIGNAL], capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"handled\n"), done.stderr
