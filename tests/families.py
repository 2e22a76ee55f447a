"""One config of each of mmdet's COCO families, on a narrow Swin: a training step, a validation and
a prediction from the checkpoint. `python -m tests.families [FAMILY ...]` prints a line for each."""

import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from mmengine import Config

from swin_det import Detector, train
from swin_det.config.limits import query_count, set_max_detections
from swin_det.config_dicts import nested_dicts
from swin_det.data.shapes import write_shapes
from swin_det.weights.zoo import mmdet_configs

WIDTHS = [8, 16, 32, 64]
NARROW = dict(type="SwinBackbone", embed_dims=8, depths=(1, 1, 1, 1), num_heads=(1, 1, 2, 2))
# Shared pieces, other data sets, tracking, and another library's models
NOT_COCO_FAMILIES = {"_base_", "common", "dsdl", "misc", "pascal_voc"}
# Where the shortest name would not show what the family adds
CHOSEN = {
    "cascade_rpn": "cascade-rpn_faster-rcnn_r50-caffe_fpn_1x_coco",
    "glip": "glip_atss_swin-t_a_fpn_dyhead_16xb2_ms-2x_funtune_coco",
    "guided_anchoring": "ga-faster-rcnn_r50_fpn_1x_coco",
    "hrnet": "mask-rcnn_hrnetv2p-w18-1x_coco",
    "libra_rcnn": "libra-faster-rcnn_r50_fpn_1x_coco",
    "mm_grounding_dino": "coco/grounding_dino_swin-t_finetune_16xb4_1x_coco",
    "nas_fpn": "retinanet_r50_nasfpn_crop640-50e_coco",
    "pisa": "mask-rcnn_r50_fpn_pisa_1x_coco",
    "res2net": "mask-rcnn_res2net-101_fpn_2x_coco",
    "detectors": "cascade-rcnn_r50-rfp_1x_coco",
}


def families():
    """Each family's config, by the name of its folder."""
    found = {}
    for folder in sorted(mmdet_configs().iterdir()):
        files = sorted(
            folder.glob("*coco*.py"), key=lambda f: ("r50" not in f.name, len(f.name), f)
        )
        if folder.name in CHOSEN:
            found[folder.name] = folder / f"{CHOSEN[folder.name]}.py"
        elif files and folder.name not in NOT_COCO_FAMILIES:
            found[folder.name] = files[0]
    return found


def put_swin_under(model):
    """The neck, or else the head, takes as many maps as before: the coarsest ones."""
    neck = next(nested_dicts(model.get("neck")), None)
    taker = neck or model.get("panoptic_head") or model.get("bbox_head") or model.rpn_head
    key = "in_channels" if "in_channels" in taker else "in_channel"
    before = taker[key]
    stages = [3] if isinstance(before, int) else list(range(4))[-len(before) :]
    if taker["type"] == "SSDNeck":  # it goes on to halve them four times
        stages = [1, 2]
    if model.type == "CornerNet":  # its heads take the finest map
        stages, taker["num_feat_levels"] = [0], 1
    model["backbone"] = dict(NARROW, out_indices=tuple(stages))
    widths = [WIDTHS[stage] for stage in stages]
    is_coarsest_first = taker["type"] == "YOLOV3Neck"
    taker[key] = widths[0] if isinstance(before, int) else widths[:: -1 if is_coarsest_first else 1]
    if taker["type"] == "SSDNeck":  # it passes its first maps on as they are
        taker["out_channels"] = model.bbox_head["in_channels"] = [*widths, *taker.out_channels[2:]]
    for part in nested_dicts(model):
        part.update(dict.fromkeys(part.keys() & {"num_cp"}, 0))  # which needs fairscale
        if "checkpoint" in (part.get("init_cfg") or {}):
            del part["init_cfg"]


def narrowed(file, folder):
    cfg = Config.fromfile(file, import_custom_modules=False)  # those are other backbones
    cfg.pop("custom_imports", None)
    cfg.load_from = None
    model = cfg.model.get("detector") or cfg.model
    put_swin_under(model)
    if "teacher_ckpt" in model:
        model.teacher_ckpt = None
    if "num_queries" in model:  # a small image has too few places for 900
        model.num_queries = min(model.num_queries, 100)
    fewer = dict(num_points=200, num=32, nms_pre=50)
    set_max_detections(cfg.model.get("test_cfg"), 10, query_count(cfg.model))
    for node in nested_dicts([model.get("train_cfg"), model.get("test_cfg")]):
        node.update({key: min(fewer[key], node[key]) for key in node.keys() & fewer.keys()})
        node.update(dict.fromkeys(node.keys() & {"score_thr", "filter_thr"}, 0.0))
    for phase in ("train", "val", "test"):
        loader = cfg[f"{phase}_dataloader"]
        loader.update(batch_size=2 if phase == "train" else 1)
        loader.update(num_workers=0, persistent_workers=False)
    by_steps = dict(type="IterBasedTrainLoop", max_iters=1, val_interval=1)
    if "max_iters" in cfg.train_cfg:
        cfg.train_cfg = by_steps
    cfg.dump(folder / "narrow.py")
    return folder / "narrow.py", None if "max_iters" in cfg.train_cfg else 1


def run_family(file, folder):
    """Raises what a user would meet."""
    write_shapes(folder / "data", train_images=2, val_images=1)
    config, epochs = narrowed(file, folder)
    has_fixed_size = file.parent.name in ("ssd", "yolact", "cornernet", "centripetalnet")
    options = dict(epochs=epochs, image_size=None if has_fixed_size else (128, 128), seed=0)
    scores = train(config, data=folder / "data", work_dir=folder / "run", **options)
    assert any(key.startswith("coco/") for key in scores), scores
    saved = torch.load(folder / "run/last.pth", weights_only=True)
    assert saved["optimizer"]["state"], "no step was taken"
    assert all(weight.isfinite().all() for weight in saved["state_dict"].values())
    model = saved["meta"]["cfg_dict"]["model"]
    if "language_model" in model:  # validation gave it a prompt, and `Detector` takes none
        return None
    has_teacher = "teacher_ckpt" in model  # which a checkpoint alone is not trusted to build
    detector = Detector.load(folder / "run/last.pth", config=config if has_teacher else None)
    return detector.predict(folder / "data/val/0001.png", score=0)


def main(names):
    for name, file in families().items():
        if name in names or not names:
            with TemporaryDirectory() as folder:
                try:
                    with redirect_stdout(StringIO()):
                        found = run_family(file, Path(folder))
                    result = "validates" if found is None else f"predicts {len(found)} objects"
                except Exception as error:
                    if names:
                        raise
                    result = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            print(f"| {name} | {file.stem} | {result} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
