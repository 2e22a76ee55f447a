"""One file from an image to its objects, and the manual's programs for both forms."""

import json
import shutil

import cv2
import numpy as np
import onnx
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from swin_det import Detector, InputError, RunError, evaluate
from swin_det.cli.main import main
from swin_det.config.classes import set_class_count
from swin_det.config.limits import set_proposals
from swin_det.config.loading import load_config
from swin_det.evaluation.comparison import compare
from swin_det.export import resizing
from swin_det.export.tracing import _traced
from swin_det.export.writing import export
from swin_det.inference.base import Options
from swin_det.inference.onnx_file import OnnxFile
from swin_det.inference.onnx_predictor import UNPASTED, load_onnx
from swin_det.inference.pixels import PixelReader
from swin_det.inference.runtimes import import_openvino
from swin_det.weights.checkpoint import write_checkpoint
from tests.detectors import build_detector, tiny_config
from tests.export.runtimes import (
    RUNTIMES,
    assert_same_outputs,
    assert_within_tensorrts_list,
    session,
)
from tests.helpers import one_and_sweep, randomized
from tests.manual import for_each_version
from tests.predictions import assert_same, results
from tests.runs import RELEASED

import mmcv

SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def checkpoint(trained):
    return trained[0] / "best.pth"


@pytest.fixture(scope="module")
def file(checkpoint, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    assert main(["export", str(checkpoint), str(path), "--part", "end-to-end"]) == 0
    return path


@pytest.fixture
def photo(shapes, tmp_path):
    Image.open(shapes / "val/0001.png").resize((331, 250)).save(tmp_path / "photo.jpg")
    return tmp_path / "photo.jpg"


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize(
    ("size", "color_type", "keep_ratio"),
    one_and_sweep(
        ((448, 320), "color", True),
        ((128, 128), "grayscale", True),
        ((1333, 800), "color", True),
        ((96, 160), "color", False),
    ),
)
@pytest.mark.slow
def test_the_graph_resizes_as_mmdet_does_to_the_last_bit(size, color_type, keep_ratio, runtime):
    fit = resizing.Fit(size, PixelReader(color_type), keep_ratio)
    axes = dict(image={0: "H", 1: "W"}, out={0: "h", 1: "w"}, factors={})
    graph = _traced(fit, axes, torch.zeros(50, 60, 3, dtype=torch.uint8))
    run = session(graph, runtime)

    @given(st.integers(8, 1500), st.integers(8, 1500))
    @example(250, 331)
    @example(256, 256)
    @example(425, 640)  # 297.5 rows, which mmcv rounds down
    @example(1500, 9001)
    def compare(height, width):
        image = torch.randint(256, (height, width, 3), dtype=torch.uint8).numpy()
        loaded = image if color_type == "color" else cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
        expected = (mmcv.imrescale if keep_ratio else mmcv.imresize)(loaded, size)
        np.testing.assert_array_equal(run(image=image)[0], np.atleast_3d(expected))

    compare()


@pytest.mark.parametrize("size", [(448, 320), (1333, 800), (128, 128), (50, 50)])
def test_every_size_is_rounded_as_mmcv_does(size):
    long, short = np.mgrid[1:1400, 1:1400]
    long, short = long[long >= short], short[long >= short]
    scale = np.minimum(size[0] / long, size[1] / short)
    is_long_tight = size[0] * short <= size[1] * long
    wanted, own = np.where(is_long_tight, size[0], size[1]), np.where(is_long_tight, long, short)
    is_lower = np.zeros(len(long), bool)
    for side in (long, short):
        is_lower |= (side * scale + 0.5).astype(int) != (2 * side * wanted + own) // (2 * own)
    listed = {pair for pair in resizing._ties_rounded_down(*size) if pair[0] < 1400}
    assert listed == set(zip(long[is_lower].tolist(), short[is_lower].tolist(), strict=True))


@SLOW
@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_it_gives_what_predict_does(runtime, file, checkpoint, shapes):
    shipped, source = Detector.load(file, runtime=runtime), Detector.load(checkpoint)
    assert (shipped.classes, shipped.threshold) == (source.classes, source.threshold)
    picture = Image.open(shapes / "val/0001.png")
    for size in [(128, 128), (256, 256), (701, 613), (77, 90)]:
        for score in (0.01, "auto"):
            image = picture.resize(size)
            assert_same(shipped.predict(image, score=score), source.predict(image, score=score))
    large = picture.resize((200, 200))
    assert_same(shipped.predict(large, tile=128), source.predict(large, tile=128))
    assert shipped.predict(picture.resize((9, 1)), score=1).masks.shape == (0, 1, 9)


@SLOW
def test_the_whole_graph_in_each_runtime(file, checkpoint, shapes):
    graph, source = onnx.load(file), Detector.load(checkpoint)
    assert_within_tensorrts_list(graph)
    assert len(graph.graph.node) < 2000
    picture = Image.open(shapes / "val/0001.png")
    for run in (session(graph, runtime) for runtime in RUNTIMES):
        for size, score in [((331, 250), 0.05), ((77, 90), 0.05), ((128, 128), 1), ((40, 3), 1)]:
            image = np.asarray(picture.resize(size))
            found = run(image=image, score=np.array(score, np.float32))
            assert_same_outputs(found, source.predict(image, score=score))


@SLOW
def test_predict_pastes_each_mask_within_its_box(file, checkpoint, shapes, monkeypatch):
    photo = np.asarray(Image.open(shapes / "val/0001.png").resize((2000, 2000)))
    model, shapes_seen = load_onnx(file), []
    run = model._run

    def watched(inputs):
        outputs = run(inputs)
        shapes_seen.extend(output.shape for output in outputs if output.ndim == 3)
        return outputs

    monkeypatch.setattr(model, "_run", watched)
    (found,) = model.predict([photo], Options(0.3))
    assert shapes_seen == [(len(found) + 1, 28, 28)]
    assert_same(found, Detector.load(checkpoint).predict(photo))


@SLOW
def test_test_and_info_take_it(file, checkpoint, shapes, tmp_path, capsys):
    expected = evaluate(checkpoint, data=shapes, work_dir=tmp_path / "torch")
    for runtime in ("onnxruntime", "openvino"):
        scores = evaluate(file, data=shapes, runtime=runtime, work_dir=tmp_path / runtime)
        assert scores == pytest.approx(expected, abs=2e-3)
    assert {p.name for p in (tmp_path / runtime).iterdir()} >= {"report.html", "mistakes.csv"}
    _, shipped = compare([tmp_path / "torch", tmp_path / runtime])
    assert shipped["settings"]["runtime"] == runtime and "model.type" not in shipped["settings"]

    capsys.readouterr()
    assert main(["info", str(file), "--speed", "--runtime", "openvino", "--json"]) == 0
    described = json.loads(capsys.readouterr().out)
    assert described["parameters"] == shipped["parameters"] and described["latency_ms"] > 0
    assert described["device"].endswith("in openvino")


@SLOW
def test_test_finds_the_held_out_images_of_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(release := RELEASED / "c379106")
    export("held_out/best.pth", tmp_path / "a.onnx", "end-to-end")
    scores = evaluate(tmp_path / "a.onnx", data="12_bit", work_dir=tmp_path)
    expected = json.loads((release / "expected.json").read_text())["held_out"]["test"]
    assert scores == expected["metrics"]
    assert len(json.loads((tmp_path / "detections.json").read_text())) == len(expected["scores"])


@SLOW
def test_proposals_by_every_road(checkpoint, shapes, photo, tmp_path, without_report):
    export(checkpoint, tmp_path / "a.onnx", "end-to-end", proposals=2)
    found = Detector.load(checkpoint).predict(photo, score=0, proposals=2)
    assert 0 < len(found) <= 2 * 3 < len(Detector.load(checkpoint).predict(photo, score=0))
    assert_same(Detector.load(checkpoint, proposals=2).predict(photo, score=0), found)
    assert_same(Detector.load(tmp_path / "a.onnx").predict(photo, score=0), found)
    scores = evaluate(checkpoint, data=shapes, proposals=2, work_dir=tmp_path)
    shipped = evaluate(tmp_path / "a.onnx", data=shapes, work_dir=tmp_path)
    assert scores == pytest.approx(shipped, abs=2e-3)
    with pytest.raises(InputError, match="this model has none"):
        set_proposals(load_config("retinanet_swin_t").model.test_cfg, 2)


@SLOW
def test_the_command_runs_it(file, checkpoint, shapes, tmp_path):
    found = []
    for model in (file, checkpoint):
        assert main(["predict", str(model), str(shapes / "val"), "--out", str(tmp_path)]) == 0
        found.append([(r["file_name"], r["category_id"]) for r in results(tmp_path)])
    assert found[0] == found[1] != []


@pytest.fixture(scope="module")
def files_for_the_manual(file, checkpoint, tmp_path_factory):
    """A checkpoint and its two exported files, by whether it has masks."""
    folders = {has_masks: tmp_path_factory.mktemp("manual") for has_masks in (True, False)}
    contents = torch.load(checkpoint)
    for key in ("mask_head", "mask_roi_extractor"):
        del contents["meta"]["cfg_dict"]["model"]["roi_head"][key]
    contents["state_dict"] = {k: v for k, v in contents["state_dict"].items() if "mask_" not in k}
    torch.save(contents, folders[False] / "best.pth")
    export(folders[False] / "best.pth", folders[False] / "model.onnx", "end-to-end")
    for each in (checkpoint, file):
        shutil.copy(each, folders[True])
    for folder in folders.values():
        export(folder / "best.pth", folder / "detector.onnx")
    return folders


@SLOW
@for_each_version("onnx.md")
@pytest.mark.parametrize("has_masks", [True, False])
def test_the_manuals_programs(page, has_masks, files_for_the_manual, photo, monkeypatch, request):
    if not (has_masks or "current" in request.node.name):
        pytest.skip("that manual's programs were for models with masks")
    import_openvino()  # with its usage reports off
    monkeypatch.chdir(files_for_the_manual[has_masks])
    shutil.copy(photo, "photo.jpg")
    with pytest.raises(InputError, match="--part end-to-end"):
        Detector.load("detector.onnx")
    expected = Detector.load("best.pth").predict(photo)
    programs = [each for each in page["python"] if "swin_det" not in each]
    assert len(programs) == 4
    for program in programs:
        exec(program, names := {})
        assert names["labels"].tolist() == expected.labels.tolist() != []
        np.testing.assert_allclose(names["boxes"], expected.boxes, atol=1e-2)
        np.testing.assert_allclose(names["scores"], expected.scores, atol=1e-4)
        if has_masks:
            tolerance = 0.01 if "detector.onnx" in program else 1e-4
            assert (names["masks"] != expected.masks).mean() < tolerance


@SLOW
def test_what_a_file_cannot_do(file, photo, tmp_path, capsys):
    with pytest.raises(InputError, match="takes no --image-size"):
        Detector.load(file, image_size=(64, 64))
    with pytest.raises(InputError, match="NMS is fixed"):
        Detector.load(file).predict(photo, nms_iou=0.9)
    (tmp_path / "cut.onnx").write_bytes(file.read_bytes()[:999])
    with pytest.raises(InputError, match="is damaged"):
        Detector.load(tmp_path / "cut.onnx")
    with pytest.raises(InputError, match="--tta needs the checkpoint"):
        Detector.load(file).predict(photo, tta=True)
    with pytest.raises(InputError, match="number of proposals is fixed"):
        Detector.load(file).predict(photo, proposals=5)
    with pytest.raises(InputError, match="runs in torch"):
        Detector.load(RELEASED / "format_1.pth", runtime="openvino")
    with pytest.raises(InputError, match="export it again"):
        Detector.load(RELEASED / "c379106/held_out.onnx", runtime="openvino")
    for flags, cause in [([], "Give --data"), (["--amp"], "--amp goes with a checkpoint")]:
        assert main(["test", str(file), *flags]) == 2
        assert cause in capsys.readouterr().err


@SLOW
@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("retinanet_swin_t", "end-to-end"),
        *one_and_sweep(
            ("mask_rcnn_swin_t_lite", "end-to-end"),
            ("atss_swin_t", "end-to-end"),
            ("atss_swin_t", "detector"),
            ("cascade_mask_rcnn_swin_t", "end-to-end"),
            ("faster_rcnn_swin_t", "end-to-end"),
            ("cascade_mask_rcnn_swin_t", "detector"),
        ),
    ],
)
def test_other_detectors(name, part, shapes, tmp_path):
    cfg = tiny_config(name, width=64 if "atss" in name else 32)  # for its norm's 32 groups
    checkpoint = with_random_weights(cfg, tmp_path)
    assert "detections equal" in export(checkpoint, tmp_path / "a.onnx", part)
    assert_within_tensorrts_list(graph := onnx.load(tmp_path / "a.onnx"))
    photo = np.asarray(Image.open(shapes / "val/0001.png").resize((64, 50)))
    expected = Detector.load(checkpoint).predict(photo, score=0.05)
    inputs = dict(image=photo, score=np.array(0.05, np.float32))
    if part == "detector":
        inputs = dict(image=photo.transpose(2, 0, 1)[None].astype(np.float32))
    assert len(expected)
    for runtime in RUNTIMES:
        assert_same_outputs(session(graph, runtime)(**inputs), expected)


def test_the_file_of_an_atss_keeps_the_weak_detections_that_are_scored(shapes, tmp_path):
    cfg = tiny_config("atss_swin_t", width=64)
    cfg.model.test_cfg.update(score_thr=0.5, max_per_img=30)
    checkpoint = with_random_weights(cfg, tmp_path)
    export(checkpoint, tmp_path / "a.onnx", "end-to-end")
    scores = []
    for model in (checkpoint, tmp_path / "a.onnx"):
        evaluate(model, data=shapes, work_dir=(folder := tmp_path / f"of_{model.stem}"))
        found = json.loads((folder / "detections.json").read_text())
        scores.append(sorted(each["score"] for each in found))
    assert min(scores[0]) < 0.5  # centerness lowers a score after the threshold
    assert scores[1] == pytest.approx(scores[0], abs=1e-3)


def with_random_weights(cfg, folder):
    """Unlike those of a short run, they find objects whose scores lie well apart."""
    set_class_count(cfg.model, 3)
    weights = randomized(build_detector(cfg.model)).state_dict()
    for name in weights:
        if "_reg." in name:  # or most boxes would leave the image
            weights[name] = weights[name] / 10
    meta = dict(cfg_dict=cfg.to_dict(), dataset_meta=dict(classes=("disc", "square", "triangle")))
    write_checkpoint(dict(state_dict=weights, meta=meta), folder / "random.pth")
    return folder / "random.pth"


@SLOW
def test_a_pipeline_that_does_not_keep_the_ratio(photo, tmp_path):
    cfg = tiny_config(width=32)
    cfg.test_dataloader.dataset.pipeline[1].update(scale=(48, 80), keep_ratio=False)
    checkpoint = with_random_weights(cfg, tmp_path)
    export(checkpoint, tmp_path / "a.onnx", "end-to-end")
    found = Detector.load(tmp_path / "a.onnx").predict(photo)
    assert_same(found, Detector.load(checkpoint).predict(photo))
    assert "48 wide and 80 high, whatever the ratio" in export(checkpoint, tmp_path / "b.onnx")
    facts = OnnxFile.read(tmp_path / "b.onnx").facts
    assert (facts["image_size"], facts["keep_ratio"]) == ([48, 80], False)

    cfg.test_dataloader.dataset.pipeline[1].update(interpolation="bicubic")
    with pytest.raises(InputError, match=r"This one has a Resize \(bicubic, by cv2\) to 48 wide"):
        export(with_random_weights(cfg, tmp_path), tmp_path / "c.onnx", "end-to-end")


@SLOW
def test_a_wrong_resize_is_caught(checkpoint, tmp_path, monkeypatch):
    right = resizing._taps
    monkeypatch.setattr(resizing, "_taps", lambda before, after: right(before - 2, after))
    with pytest.raises(RunError, match="equal predict's"):
        export(checkpoint, tmp_path / "a.onnx", "end-to-end")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("release", ["c379106", "3d1479f"])
def test_the_outline_of_a_file_is_what_onnx_reads(release):
    graph, file = onnx.load(path := RELEASED / release / "held_out.onnx"), OnnxFile.read(path)
    assert file.facts == {each.key: json.loads(each.value) for each in graph.metadata_props}
    assert file.outputs == [each.name for each in graph.graph.output]
    assert (file.inputs, file.node_count) == (["image", "score"], len(graph.graph.node))
    for size in (0, 1, 99, len(file.contents) // 2):
        with pytest.raises(InputError, match="is damaged"):
            OnnxFile(file.contents[:size], "it")


def test_other_outputs_leave_a_sound_graph():
    file = OnnxFile.read(RELEASED / "3d1479f/held_out.onnx")
    cut = onnx.load_from_string(file.with_last_output(UNPASTED))
    assert [each.name for each in cut.graph.output] == ["boxes", "scores", "labels", *UNPASTED]
    assert cut.graph.output[-1].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    made = {name for node in cut.graph.node for name in node.output}
    given = {each.name for each in (*cut.graph.initializer, *cut.graph.input)}
    used = {name for node in cut.graph.node for name in node.input if name}
    assert used - made == given and "masks" not in made and cut.metadata_props
