"""`export --int8`, with and without data."""

import re

import numpy as np
import onnx
import pytest

from swin_det import InputError, evaluate
from swin_det.cli.main import main
from swin_det.export import on_data, writing
from swin_det.export.writing import export
from swin_det.inference import onnx_predictor
from swin_det.inference.onnx_predictor import load_onnx
from swin_det.inference.torch_predictor.saved_model import load_model
from tests.export.runtimes import session
from tests.helpers import one_and_sweep
from tests.runs import RELEASED

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def few_images(monkeypatch):
    monkeypatch.setattr(on_data, "CALIBRATION_IMAGES", 6)


@pytest.mark.parametrize("has_data", [True, False])
def test_it_is_small_and_nearly_as_good_in_each_runtime(
    has_data, trained, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("swin_det.reporting.results.write_report", lambda *_: None)
    checkpoint, data, file = trained[0] / "best.pth", trained[0] / "shapes", tmp_path / "a.onnx"
    flags = ["--data", str(data)] if has_data else []
    assert main(["export", str(checkpoint), str(file), "--int8", *flags]) == 0
    said = capsys.readouterr().out
    assert file.stat().st_size < 0.4 * checkpoint.stat().st_size  # a narrow model is much graph
    in_opencv = session(graph := onnx.load(file), "opencv")
    for runtime in ("opencv", "openvino", "onnxruntime"):
        with monkeypatch.context() as patch:
            if runtime == "opencv":  # which `test` does not offer
                patch.setattr(onnx_predictor, "open_session", lambda *_: lambda i: in_opencv(**i))
            scores = evaluate(file, data=data, runtime=runtime, work_dir=tmp_path)
        for key in ("coco/bbox_mAP", "coco/segm_mAP"):
            assert scores[key] == pytest.approx(trained[1][key], abs=on_data.MAX_AP_LOSS), runtime
    if has_data:
        figures = re.search(r"box AP ([\d.]+) in fp32 and ([\d.]+) in int8", said).groups()
        assert list(map(float, figures)) == [trained[1]["coco/bbox_mAP"], scores["coco/bbox_mAP"]]
        assert "calibrated on 6 training images" in said and "times as fast" in said
    else:
        assert "The AP lost was not measured" in said

    # Without VNNI, two products of a byte and a weight are added in 16 bits.
    users = {name: node.op_type for node in graph.graph.node for name in node.input}
    weights = [
        onnx.numpy_helper.to_array(each).astype(int)
        for each in graph.graph.initializer
        if each.data_type == onnx.TensorProto.INT8
        and len(each.dims) > 1
        and users[each.name] != "Cast"
    ]
    assert len(weights) > 20 and max(2 * 255 * np.abs(each).max() for each in weights) < 2**15


def test_a_large_loss_gets_a_warning(trained, shapes, tmp_path, capsys):
    """A file with one proposal stands in for one that quantizing has ruined."""
    checkpoint = trained[0] / "best.pth"
    for proposals in (50, 1):
        export(checkpoint, tmp_path / f"{proposals}.onnx", "end-to-end", proposals=proposals)
    good, bad = (load_onnx(tmp_path / f"{proposals}.onnx") for proposals in (50, 1))
    labels = on_data.read_data(shapes, load_model(checkpoint)).validation
    on_data.describe_loss(good, good, labels)
    assert "warning" not in capsys.readouterr().err
    on_data.describe_loss(good, bad, labels)
    assert re.search(r"warning: int8 loses 0\.\d+ box AP", capsys.readouterr().err)


@pytest.mark.parametrize("part", one_and_sweep("backbone", "detector", "end-to-end"))
def test_each_part_calibrates_on_tiles(part, tmp_path, monkeypatch):
    monkeypatch.chdir(RELEASED / "c379106")
    seen, quantize = [], writing.quantize

    def watched(graph, samples):
        seen.extend(samples)
        return quantize(graph, seen)

    monkeypatch.setattr(writing, "quantize", watched)
    said = export("tiled/best.pth", tmp_path / "a.onnx", part, int8=True, data="8_bit")
    assert ("was not measured" in said) == (part != "end-to-end")
    assert {sum(side == 96 for side in next(iter(each.values())).shape) for each in seen} == {2}


def test_data_without_int8(tmp_path):
    with pytest.raises(InputError, match="--data calibrates --int8"):
        export(RELEASED / "format_1.pth", tmp_path / "a.onnx", data=tmp_path)
