"""A config means what it says, through the real commands."""

import json
from copy import deepcopy

import numpy as np
import pytest
import torch
from mmengine.runner import ValLoop
from PIL import Image

from swin_det import Detector, InputError, SwinBackbone, evaluate, train
from swin_det.config.loading import load_config
from swin_det.data.shapes import write_shapes
from swin_det.engine.loops import ResumableEpochLoop
from swin_det.errors import MissingOpError
from swin_det.export.writing import export
from swin_det.inference.predict import predict
from tests.datasets import annotation_file, edited_copy
from tests.detectors import tiny_config, with_channels
from tests.helpers import NARROW

from mmdet.registry import LOOPS

pytestmark = [pytest.mark.usefixtures("without_report"), pytest.mark.slow]
BOX_HEAD = "model.roi_head.bbox_head"


@pytest.fixture
def run(shapes, tmp_path):
    def run(cfg, **options):
        cfg.dump(tmp_path / "config.py")
        usual = dict(data=shapes, epochs=1, seed=0, work_dir=tmp_path / "run")
        return train(tmp_path / "config.py", **usual | options)

    return run


@pytest.fixture
def no_steps(monkeypatch):
    monkeypatch.setattr(ResumableEpochLoop, "_step", lambda *_: pytest.fail("a step was taken"))


def with_paths(cfg, folder):
    for phase, split in dict(train="train", val="val", test="val").items():
        file = str(annotation_file(folder, split))
        cfg[f"{phase}_dataloader"].dataset.update(
            data_root=None, ann_file=file, data_prefix=dict(img=str(folder / split))
        )
        cfg[f"{phase}_dataloader"].dataset.metainfo = dict(classes=("disc", "square", "triangle"))
        if phase != "train":
            cfg[f"{phase}_evaluator"].ann_file = file
    return cfg


@pytest.mark.parametrize("rule", ["greater", "less"])
def test_checkpoint_options_are_honoured_across_a_resume(rule, run, tmp_path, monkeypatch):
    scores = {1: 0.2, 2: 0.5, 3: 0.1, 4: 0.3}

    def scripted(self, size):
        epoch = torch.load(tmp_path / "run/last.pth")["meta"]["epoch"]
        if epoch == 3 and not (tmp_path / "stopped").exists():
            (tmp_path / "stopped").touch()
            raise KeyboardInterrupt
        self.results.clear()
        return {"coco/bbox_mAP": epoch / 10, "coco/segm_mAP": scores[epoch]}

    monkeypatch.setattr("swin_det.plugin.checkpointer.is_users_own", bool)  # no background
    monkeypatch.setattr("swin_det.plugin.metric.NamedCocoMetric.evaluate", scripted)
    cfg, asked = tiny_config(), dict(save_best="coco/segm_mAP", rule=rule, max_keep_ckpts=2)
    cfg.default_hooks.checkpoint = dict(type="CheckpointHook", out_dir=str(tmp_path / "o"), **asked)
    with pytest.raises(KeyboardInterrupt):
        run(cfg, epochs=4)
    run(cfg, epochs=4, resume=True)

    best = 2 if rule == "greater" else 3
    files = {file.name: torch.load(file) for file in (tmp_path / "o/run").iterdir()}
    assert files.keys() == {"epoch_3.pth", "epoch_4.pth", f"best_coco_segm_mAP_epoch_{best}.pth"}
    assert torch.load(tmp_path / "run/best.pth")["meta"]["epoch"] == best
    assert "optimizer" in files["epoch_3.pth"] and files["epoch_3.pth"]["meta"]["iter"] == 12


def test_checkpoint_options_work_as_cfg_options_and_unknown_ones_are_named(run, tmp_path):
    hook = "default_hooks.checkpoint"
    run(tiny_config(), cfg_options={f"{hook}.save_optimizer": False})
    assert "optimizer" not in torch.load(tmp_path / "run/epoch_1.pth")
    assert "optimizer" in torch.load(tmp_path / "run/last.pth")
    with pytest.raises(InputError, match="no option max_keep"):
        run(tiny_config(), cfg_options={f"{hook}.max_keep": 3})


def test_a_hook_switches_the_pipeline_and_a_run_without_labels_stops(run, monkeypatch):
    monkeypatch.setattr("swin_det.engine.label_watch._FEWEST_IMAGES", 0)
    cfg = tiny_config()
    steps = deepcopy(cfg.train_dataloader.dataset.pipeline)
    steps.insert(-1, dict(type="FilterAnnotations", min_gt_bbox_wh=(999, 999), keep_empty=False))
    cfg.custom_hooks = [dict(type="PipelineSwitchHook", switch_epoch=1, switch_pipeline=steps)]
    with pytest.raises(InputError, match="last 16 training images reached the model with no lab"):
        run(cfg, epochs=None)


@pytest.mark.parametrize("mixing", [["Mosaic", "RandomAffine"], ["RandomShift"]])
def test_steps_that_cannot_move_masks_train_boxes_alone(mixing, run, capsys):
    cfg = tiny_config()
    known = dict(Mosaic=dict(img_scale=(64, 64)), RandomAffine=dict(border=(-32, -32)))
    steps = [dict(known.get(name, {}), type=name) for name in [*mixing, "PackDetInputs"]]
    plain = dict(cfg.train_dataloader.dataset, pipeline=cfg.train_dataloader.dataset.pipeline[:2])
    mixed = dict(type="MultiImageMixDataset", dataset=plain, pipeline=steps)
    cfg.train_dataloader.dataset, cfg.train_dataloader.batch_sampler = mixed, None
    scores = run(cfg, image_size=(96, 96))
    assert f"{' and '.join(mixing)} cannot move masks" in "".join(capsys.readouterr())
    assert not any("segm" in key for key in scores)


def test_a_head_that_needs_masks_refuses_a_step_that_cannot_move_them(run, no_steps):
    cfg = load_config("mmdet::rtmdet/rtmdet-ins_tiny_8xb32-300e_coco.py")
    cfg.train_dataloader.dataset.pipeline.insert(-1, dict(type="RandomShift"))
    with pytest.raises(InputError, match=r"RandomShift cannot move masks, and .* cannot train"):
        run(cfg)


def test_a_short_run_that_never_saw_a_label_fails(run):
    cfg = tiny_config()
    cut = dict(type="FilterAnnotations", min_gt_bbox_wh=(999, 999), keep_empty=False)
    cfg.train_dataloader.dataset.pipeline.insert(-1, cut)
    with pytest.raises(InputError, match="no labels"):
        run(cfg)


@pytest.mark.parametrize("has_two_metrics", [False, True])
def test_each_set_gets_its_own_ap(has_two_metrics, trained, shapes, tmp_path):
    write_shapes(other := tmp_path / "b", 1, 3, seed=5)  # with the same ids and file names
    checkpoint, folders = trained[0] / "last.pth", (shapes, other)
    alone = [evaluate(checkpoint, data=folder, work_dir=tmp_path / "w") for folder in folders]
    one, two = (with_paths(load_config("demo"), folder) for folder in folders)
    sets = [cfg.test_dataloader.dataset for cfg in (one, two)]
    one.test_dataloader.dataset = dict(type="ConcatDataset", datasets=sets)
    if has_two_metrics:
        one.test_evaluator = [one.test_evaluator, dict(two.test_evaluator, type="CocoMetric")]
    one.dump(tmp_path / "both.py")
    both = evaluate(tmp_path / "both.py", checkpoint, work_dir=tmp_path / "w")
    assert alone[0] != alone[1]
    assert both == alone[0] | {k.replace("coco/", "coco_2/"): v for k, v in alone[1].items()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.roi_head.bbox_head.num_classes": 2}, "3 classes.*BBoxHead has num_classes=2"),
        ({"model.roi_head.mask_head.num_classes": 80}, "3 classes.*MaskHead has num_classes=80"),
        ({"model.backbone.out_indices": (1, 2, 3)}, r"neck \(FPN\).*gives maps of \[8, 16, 32\]"),
        ({"model.neck.in_channels": [4, 8, 16, 64]}, r"in_channels=\[4, 8, 16, 64\]"),
        (
            {"model.backbone": dict(_delete_=True, type="SwinTransformer", ape=False)},
            "SwinBackbone",
        ),
        ({f"{BOX_HEAD}.loss_cls.class_weight": [1.0] * 3}, "class_weight.*the background"),
        ({f"{BOX_HEAD}.loss_bbox.type": "CrossEntropyLoss"}, "cannot compute its loss"),
        ({"model.test_cfg.rcnn.nms.type": "nms_rotated"}, "nms_rotated needs a compiled"),
        ({"model.roi_head.bbox_roi_extractor.roi_layer.pool_mode": "max"}, "max.* needs a comp"),
    ],
)
def test_a_mistake_is_named_before_the_first_step(change, message, run, no_steps):
    with pytest.raises((InputError, MissingOpError), match=message):
        run(tiny_config(), cfg_options=change)


def test_weights_after_the_last_output_ask_for_no_gradient():
    backbone = SwinBackbone(**NARROW, out_indices=(0, 1))
    sum(maps.sum() for maps in backbone(torch.randn(1, 3, 40, 40))).backward()
    assert all(w.requires_grad == (w.grad is not None) for w in backbone.parameters())
    assert not any(w.requires_grad for w in backbone.stages[2:].parameters())


def test_the_optimizer_still_lists_those_weights(run, tmp_path):
    two = {"model.backbone.out_indices": (0, 1), "model.neck.in_channels": [4, 8]}
    run(tiny_config(), cfg_options=two)
    saved = torch.load(tmp_path / "run/last.pth")
    listed = [weight for group in saved["optimizer"]["param_groups"] for weight in group["params"]]
    assert len(listed) == len(saved["state_dict"])


def test_mmsyncbn_and_mmengines_amp_run_in_one_cpu_process(run, tmp_path):
    norm = {"model.neck.norm_cfg": dict(type="MMSyncBN", stats_mode="N")}
    options = norm | {"optim_wrapper.type": "AmpOptimWrapper"}
    run(tiny_config(), cfg_options=options, device="cpu")
    saved = torch.load(tmp_path / "run/last.pth")
    # Neither the dry run nor the check before a save counts as a batch.
    assert saved["state_dict"]["neck.fpn_convs.0.bn.num_batches_tracked"] == 4
    assert saved["optimizer"]["state"][0]["step"] == 4 and "loss_scaler" not in saved["optimizer"]


def test_a_custom_loop_still_validates_in_tiles(run):
    @LOOPS.register_module(force=True)
    class CountingLoop(ValLoop):
        def run_iter(self, idx, data_batch):
            shapes_seen.append(data_batch["inputs"][0].shape)
            super().run_iter(idx, data_batch)

    shapes_seen, options = [], dict(tile=96, batch_size=16)
    scores = run(tiny_config(), cfg_options={"val_cfg.type": "CountingLoop"}, **options)
    assert shapes_seen == [(128, 128, 3)] * 5 and scores == run(tiny_config(), **options)


@pytest.mark.parametrize(("channels", "color_type"), [(1, "grayscale"), (4, "unchanged")])
def test_other_channels_predict_and_export_as_they_train(
    channels, color_type, run, shapes, tmp_path
):
    data = edited_copy(shapes, tmp_path / "data", lambda _: None)
    for file in data.glob("*/*.png"):
        pixels = np.asarray(Image.open(file))
        Image.fromarray(np.dstack([pixels, 255 - pixels[..., 0]])).save(file)
    cfg = tiny_config()
    with_channels(cfg, channels, color_type)
    cfg.model.test_cfg.rcnn.score_thr = 0.0
    run(cfg, data=data, cfg_options={"val_evaluator.outfile_prefix": str(tmp_path / "val")})

    checkpoint, file = tmp_path / "run/last.pth", data / "val/0001.png"
    validated = json.loads((tmp_path / "val.bbox.json").read_text())
    expected = sorted((item["score"] for item in validated if item["image_id"] == 1), reverse=True)
    detector = Detector.load(checkpoint)
    assert expected
    for image in (file, Image.open(file), np.asarray(Image.open(file))):
        assert detector.predict(image, score=0).scores == pytest.approx(expected, abs=1e-6)
    counts = predict(checkpoint, [file], tmp_path / "out", score=0).counts
    assert sum(counts.values()) == len(expected)
    assert "equal torch's" in export(checkpoint, tmp_path / "model.onnx")
    if channels == 4:
        with pytest.raises(InputError, match="3 channels, and the model takes 4"):
            detector.predict(shapes / "val/0001.png")
