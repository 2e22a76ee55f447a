"""The exported backbone's speed in onnxruntime, on the CPU."""

from functools import partial

import onnxruntime
import torch
from torch import nn

from benchmarks import peers
from benchmarks.backbone import Setup, as_row, step
from benchmarks.timing import Run, in_turn, speed_up
from swin_det.export.tracing import backbone_to_onnx


def in_onnxruntime(setup: Setup) -> dict[str, str]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its idle threads would spin through the next contender's turn.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    graph = backbone_to_onnx(peers.ours(peers.TINY).eval()).SerializeToString()
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    images = setup.images()

    def infer(model: nn.Module, number: int) -> None:
        step(model, images, train=False, dtype=torch.float32)

    runs: dict[str, Run] = {
        name: partial(infer, setup.build(name, peers.TINY)) for name in ("ours", *setup.rivals)
    }
    runs["onnx"] = lambda _: session.run(None, dict(images=images.cpu().numpy()))
    times = in_turn(runs, setup.rounds)
    in_torch, times["ours"] = times["ours"], times.pop("onnx")
    row = as_row(times)
    return row | {"ours": f"{row['ours']}, {speed_up(times['ours'], in_torch)} of ours in torch"}
