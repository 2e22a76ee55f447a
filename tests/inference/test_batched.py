"""Batched prediction against mmdet's own heads, and its graphs."""

from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from benchmarks import detector
from benchmarks.fake_gpu import as_on_a_gpu
from swin_det.batched import graphs
from swin_det.inference.base import Options
from swin_det.inference.torch_predictor.batched import BatchedHeads
from swin_det.inference.torch_predictor.inputs import packed
from swin_det.inference.torch_predictor.predictor import Running, TorchPredictor
from swin_det.inference.torch_predictor.saved_model import SavedModel
from swin_det.ops.resizing import resize_bytes
from tests.batched.cases import CONFIGS, random_batch, small_config, twins
from tests.helpers import DEVICE
from tests.runs import ON_CPU

pytestmark = pytest.mark.usefixtures("full_precision")
RCNN = "model.test_cfg.rcnn"
QUIET = dict(warns_of_limit=False)
SIZES = st.lists(st.tuples(st.integers(40, 130), st.integers(40, 130)), min_size=1, max_size=3)


def batch_of(sizes, seed, scale=0.6):
    torch.manual_seed(seed)
    batch = random_batch([(*size, 0) for size in sizes])
    for sample, size in zip(batch["data_samples"], sizes, strict=True):
        original = tuple(round(side / scale) for side in size)
        factors = size[1] / original[1], size[0] / original[0]
        sample.set_metainfo(dict(ori_shape=original, scale_factor=factors))
    return batch


def predictors(name, *executions, changes=None, **options):
    """One for each execution, and the same model in mmdet's own classes."""
    # Boxes that are clipped to nothing tie, and it is chance which of them a limit cuts off.
    options["changes"] = {f"{RCNN}.max_per_img": 100} | (changes or {})
    ours, theirs = (model.eval() for model in twins(name, **options))
    saved = SavedModel(ours, small_config(name, **options).model, ("a", "b", "c"))
    return *(TorchPredictor(saved, Running(each)) for each in executions), theirs


def assert_same(ours, theirs):
    """Each is boxes, scores, labels and masks. Objects whose scores tie may come in any order."""
    assert len(ours[0]) == len(theirs[0]) and (ours[3] is None) == (theirs[3] is None)
    rows = [
        np.column_stack([boxes, 100 * scores, labels])
        for boxes, scores, labels, _ in (ours, theirs)
    ]
    distances = np.abs(rows[0][:, None] - rows[1]).max(2)
    pairs = linear_sum_assignment(distances)
    assert (distances[pairs] < 0.01).all()
    if ours[3] is not None and len(ours[3]):
        has_area = (ours[0][:, 2:] > ours[0][:, :2]).all(1)  # mmdet paints a line for the others
        assert ((ours[3] != theirs[3][pairs[1]]).sum((1, 2))[has_area] <= 2).all()


def columns_of(sample):
    found = sample.pred_instances.numpy()
    return found.bboxes, found.scores, found.labels, found.get("masks")


def assert_equals_mmdet(predictor, theirs, sizes, seed=0):
    found = predictor.predict_batch(batch_of(sizes, seed), None)
    with torch.no_grad():
        expected = theirs.test_step(batch_of(sizes, seed))
    for one, other in zip(found, expected, strict=True):
        assert_same(columns_of(one), columns_of(other))
    return [each.pred_instances for each in found]


@pytest.mark.parametrize(
    ("name", "boxes_only"), [*((name, False) for name in CONFIGS), ("cascade", True)]
)
@settings(max_examples=4)
@given(sizes=SIZES, seed=st.integers(0, 99))
@example(sizes=[(97, 120), (64, 50)], seed=0)
def test_each_recipe_equals_mmdet(name, boxes_only, sizes, seed, caplog):
    found = assert_equals_mmdet(*predictors(name, "batched", boxes_only=boxes_only), sizes, seed)
    assert all(map(len, found)) and "mmdet's heads" not in caplog.text


@pytest.mark.parametrize(
    ("changes", "counts"),
    [
        ({f"{RCNN}.score_thr": 0.999}, [0]),
        ({f"{RCNN}.max_per_img": 1, f"{RCNN}.mask_thr_binary": 0.7}, [1]),
        ({f"{RCNN}.max_per_img": 999, f"{RCNN}.nms.iou_threshold": 0.9}, range(31, 91)),
        ({"model.roi_head.bbox_head.reg_class_agnostic": True}, range(1, 91)),
        ({"model.test_cfg.rpn.min_bbox_size": 500}, [0]),
        ({"model.data_preprocessor.pad_size_divisor": 1}, range(1, 91)),
    ],
)
def test_other_settings_equal_mmdet(changes, counts, caplog):
    (found,) = assert_equals_mmdet(*predictors("mask", "batched", changes=changes), [(75, 101)])
    assert len(found) in counts and "mmdet's heads" not in caplog.text


def test_soft_nms_runs_mmdets_heads_and_says_so_once(caplog):
    changes = {f"{RCNN}.nms": dict(type="soft_nms", iou_threshold=0.3, min_score=0.05)}
    predictor, theirs = predictors("faster", "batched", changes=changes)
    for seed in (0, 1):
        assert len(assert_equals_mmdet(predictor, theirs, [(64, 80)], seed)[0])
    assert caplog.text.count("does not implement test_cfg.rcnn.nms") == 1


def photos(count, size=(64, 80)):
    return list(np.random.default_rng(0).integers(256, size=(count, *size, 3), dtype=np.uint8))


def assert_same_detections(ours, theirs):
    assert len(ours)
    assert_same(*((each.boxes, each.scores, each.labels, each.masks) for each in (ours, theirs)))


OPTIONS = [
    Options(**QUIET),
    Options(max_detections=3, **QUIET),
    Options(score=0.26, nms_iou=0.2, proposals=9, **QUIET),
]


@pytest.mark.parametrize("options", OPTIONS)
def test_a_calls_options_reach_the_batched_heads(options):
    batched, stock, _ = predictors("mask", "batched", "stock")
    for pair in zip(*(each.predict(photos(2), options) for each in (batched, stock)), strict=True):
        assert_same_detections(*pair)


SIDES = st.tuples(st.integers(1, 700), st.integers(1, 700))


@given(SIDES, SIDES, st.sampled_from([1, 3, 4]))
@example((480, 640), (320, 427), 3)
def test_enlarging_on_the_device_equals_opencv_to_the_last_bit(size, growth, channels):
    image = torch.randint(256, (*size, channels), dtype=torch.uint8)
    height, width = size[0] + growth[0], size[1] + growth[1]
    found = resize_bytes(image[None].to(DEVICE), (height, width))[0].cpu().numpy()
    assert np.array_equal(found, np.atleast_3d(cv2.resize(image.numpy(), (width, height))))


@pytest.mark.parametrize("keep_ratio", [True, False])
def test_small_photos_are_enlarged_on_the_device(keep_ratio, captured, caplog):
    steps = [dict(type="Resize", scale=(100, 70), keep_ratio=keep_ratio)]
    graphed, stock = (p.with_resizing(steps) for p in predictors("mask", "graphed", "stock")[:2])
    small, large = photos(4, (41, 50)), photos(1, (140, 200))
    assert packed(graphed._saved, small[0], may_defer=True)["inputs"].shape == (3, 41, 50)
    assert packed(graphed._saved, large[0], may_defer=True)["inputs"].shape == (3, 70, 100)
    for images in ([small[0]], [small[1]], [small[2]], [small[3], *large, *small[:2]]):
        for pair in zip(*(p.predict(images, OPTIONS[0]) for p in (graphed, stock)), strict=True):
            assert_same_detections(*pair)
    assert len(captured) == 1 and "CUDA graphs" not in caplog.text


@pytest.fixture
def captured(request, monkeypatch):
    """The graphs that get captured: CUDA's if there is a GPU, and else their stand-ins."""
    if DEVICE == "cpu":
        return request.getfixturevalue("recorder").graphs
    found, capture = [], graphs.CudaRecorder.capture
    monkeypatch.setattr(
        graphs.CudaRecorder, "capture", lambda *given: found.append(capture(*given)) or found[-1]
    )
    return found


@pytest.mark.parametrize("name", ["mask", "cascade", "lite"])
def test_only_a_shape_that_recurs_is_captured_and_its_replays_are_right(name, captured, caplog):
    graphed, stock, _ = predictors(name, "graphed", "stock")
    # The last has another size, within the same padding.
    images = [*photos(1, (40, 40)), *photos(4), *photos(1, (50, 70))]
    for image, count in zip(images, [0, 0, 0, 1, 1, 1], strict=True):
        (found,), (expected,) = (each.predict([image], OPTIONS[0]) for each in (graphed, stock))
        assert_same_detections(found, expected)
        assert len(captured) == count
    assert "CUDA graphs" not in caplog.text


def test_threads_with_different_options_share_a_predictor(captured, caplog, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_PREDICTION_GRAPHS", 2)
    graphed, stock, _ = predictors("mask", "graphed", "stock")
    calls = [([image], options) for image in photos(4) for options in OPTIONS]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda call: graphed.predict(*call), calls))
    for (ours,), call in zip(found, calls, strict=True):
        assert_same_detections(ours, *stock.predict(*call))
    assert len(captured) == 2 and "CUDA graphs" not in caplog.text


def test_a_callers_own_autocast_is_not_captured(captured):
    graphed, _ = predictors("faster", "graphed")
    with torch.autocast(DEVICE, torch.bfloat16):
        assert all(len(graphed.predict([image], OPTIONS[0])[0]) for image in photos(3))
    assert not captured


@ON_CPU
@pytest.mark.slow
@pytest.mark.parametrize("amp", [None, torch.bfloat16])
def test_on_a_gpu_the_captured_pass_never_waits(amp):
    pytest.importorskip("triton")
    model = detector.build_ours(detector.config_for("cascade_mask_rcnn_swin_t", False), "auto")
    heads = BatchedHeads(model.to("meta").eval(), "batched", amp, None)
    images = heads.pack(detector.random_batch(2, (96, 128)))[0].to("meta")
    for size in ((120, 160), (150, 200)):  # the first fills any caches
        with torch.no_grad(), as_on_a_gpu() as counting:
            heads._detect(images, size, heads.settings_of(model)[0], trims=False)
    assert counting.waits == 0 and counting.kernels.total() > 300


@ON_CPU
def test_a_graph_that_replays_wrongly_is_not_used(recorder, monkeypatch, caplog):
    monkeypatch.setattr("tests.engine.recording.Graph.replay", lambda graph: None)
    graphed, stock, _ = predictors("mask", "graphed", "stock")
    for image in photos(4):
        assert_same_detections(*(each.predict([image], OPTIONS[0])[0] for each in (graphed, stock)))
    assert caplog.text.count("goes on without CUDA graphs") == 1


@pytest.mark.parametrize("execution", ["stock", "batched"])
def test_mixed_precision_changes_the_layers_and_leaves_boxes_in_fp32(execution):
    plain, _ = predictors("faster", execution)
    mixed = TorchPredictor(plain._saved, Running(execution, amp=True))
    (found,), (expected,) = (each.predict(photos(1), OPTIONS[0]) for each in (mixed, plain))
    assert 0 < abs(found.scores[0] - expected.scores[0]) < 0.05
    assert (torch.from_numpy(found.boxes).bfloat16().float().numpy() != found.boxes).any()
    assert not any(module._forward_hooks for module in plain.model.modules())
