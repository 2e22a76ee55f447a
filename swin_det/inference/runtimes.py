"""Run an ONNX graph on the CPU, in onnxruntime or OpenVINO."""

import os
import sys
from collections.abc import Callable, Mapping
from functools import cache
from threading import Lock
from types import ModuleType
from typing import Any

import numpy as np

from swin_det.constants import RUNTIMES
from swin_det.errors import InputError, RunError, import_extra
from swin_det.inference.overlap import cores_at_hand

Session = Callable[[Mapping[str, np.ndarray]], list[np.ndarray]]  # from inputs by name to outputs


def open_session(contents: bytes, runtime: str, name: object) -> Session:
    """Both runtimes get `thread_count()` threads. Messages call the graph `name`."""
    if runtime not in RUNTIMES:
        raise InputError(f"The runtime is one of {', '.join(RUNTIMES)}, not {runtime!r}.")
    try:
        run = _in_openvino(contents) if runtime == "openvino" else _in_onnxruntime(contents)
    except InputError:
        raise
    except Exception as error:  # neither's errors share another base
        remedy = (
            " If an earlier swin_det wrote it, export it again." if runtime == "openvino" else ""
        )
        raise InputError(f"{runtime} cannot load {name}.{remedy} {error}") from error

    def run_or_explain(inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        try:
            return run(inputs)
        except Exception as error:
            raise RunError(f"{runtime} failed on {name}: {error}") from error

    return run_or_explain


def thread_count() -> int:
    """Return as many threads as torch has or, without it, as it would have."""
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    stated = os.environ.get("OMP_NUM_THREADS", "")
    return int(stated) if stated.isdecimal() else cores_at_hand()


def _in_onnxruntime(contents: bytes) -> Session:
    onnxruntime = import_extra("onnxruntime", "onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    # Between images, its idle threads would spin while other work waits for their cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(contents, options, providers=["CPUExecutionProvider"])
    session._model_bytes = None  # a second copy, kept only for changing the provider
    return lambda inputs: session.run(None, inputs)


def _in_openvino(contents: bytes) -> Session:
    core = openvino_core()
    # Where a processor has bf16, OpenVINO would use it, even for coordinates.
    settings = dict(INFERENCE_PRECISION_HINT="f32", INFERENCE_NUM_THREADS=thread_count())
    model, lock = core.compile_model(core.read_model(contents), "CPU", settings), Lock()

    def run(inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        with lock:  # the model has one request for all its calls
            return list(model(dict(inputs)).values())

    return run


@cache
def openvino_core() -> Any:
    """Return the process's one core. Each core installs a stack for signal handlers, and if two are
    freed in the order that they were made, the next signal crashes the process."""
    return import_openvino().Core()


def import_openvino() -> ModuleType:
    """Importing it reports to Intel over the network, unless it finds itself in a CI job."""
    if sys.modules.get("openvino"):
        return sys.modules["openvino"]
    from unittest.mock import patch  # slow to import

    with patch.dict(os.environ, CI="true"):
        return import_extra("openvino", "openvino")
