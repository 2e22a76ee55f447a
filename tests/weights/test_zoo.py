"""Published detectors by name. The files are stand-ins, with full-size tensors of one value."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hashlib import sha256
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
import torch
from mmengine import Config

from swin_det import Detector, InputError, train
from swin_det.cli.main import main
from swin_det.config.classes import COCO_NAMES
from swin_det.config.loading import load_config
from swin_det.data.shapes import write_shapes
from swin_det.planning.building import class_layers, weights_outline
from swin_det.weights import zoo
from swin_det.weights.checkpoint import read_checkpoint
from swin_det.weights.layouts import BIAS_TABLE
from tests.detectors import build_detector
from tests.helpers import one_and_sweep
from tests.runs import FROZEN, load

NAME, FILE = "mask_rcnn_swin_t_3x_coco", "mask_rcnn_swin_tiny_patch4_window7.pth"
MMDETS = "mask-rcnn_swin-t-p4-w7_fpn_1x_coco"
PANOPTIC = "mask2former_swin-t-p4-w7-224_8xb2-lsj-50e_coco-panoptic"


class Files(SimpleHTTPRequestHandler):
    def copyfile(self, source, target):
        self.server.requests.append(self.path)
        target.write(source.read(self.server.cut_after))


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A server over `mirror.folder`, and an empty cache."""
    (folder := tmp_path / "mirror").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=folder)) as server:
        server.folder, server.requests, server.cut_after = folder, [], -1
        monkeypatch.setenv("SWIN_DET_MIRROR", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def authors_shapes(config):
    shapes = {}
    for name, weight in weights_outline(load_config(config).model, 80).items():
        shapes[name := name.replace("backbone.stages.", "backbone.layers.")] = list(weight.shape)
        if name.endswith(BIAS_TABLE):
            shapes[name.replace(BIAS_TABLE, "relative_position_index")] = [49, 49]
    return shapes


def write_stand_in(shapes, path):
    """Its heads find class 79, the toothbrush, in every proposal."""
    weights = {name: torch.tensor(1e-4).expand(shape) for name, shape in shapes.items()}
    for name in (name for name in weights if name.endswith("fc_cls.bias")):
        weights[name] = 9.0 * (torch.arange(81) == 79)
    torch.save(
        dict(
            state_dict=weights,
            meta=dict(CLASSES=COCO_NAMES, config="model = dict(type='MaskRCNN')"),
        ),
        path,
    )
    return path


def file_of(name):
    return Path(zoo.find_published(name).url).name


@pytest.fixture
def publish(mirror, monkeypatch):
    """Put a stand-in for a name on the mirror, with its publisher's names and shapes."""

    def publish(name):
        published = zoo.find_published(name)
        if published in zoo.AUTHORS:
            shapes = authors_shapes(published.config)
        else:
            model = load_config(published.config).model
            assert model.backbone.type == "SwinTransformer"
            shapes = {k: v.shape for k, v in build_detector(model).state_dict().items()}
            shapes |= {"data_preprocessor.mean": [3, 1, 1], "data_preprocessor.std": [3, 1, 1]}
            aliased = {k: v for k, v in shapes.items() if ".aux_reg_branches." in k}  # DDQ's
            shapes |= {k.replace("bbox_head.", "decoder."): v for k, v in aliased.items()}
        file = write_stand_in(shapes, mirror.folder / file_of(name))
        stand_in = published._replace(sha256=sha256(file.read_bytes()).hexdigest())
        monkeypatch.setattr(zoo, "AUTHORS", [stand_in])
        return published

    return publish


def test_the_list(capsys):
    assert main(["models", "--json"]) == 0
    models = {each["name"]: each for each in json.loads(capsys.readouterr().out)}
    assert (models[NAME]["box_ap"], models[NAME]["mask_ap"]) == (46.0, 41.6)
    assert models[NAME]["url"].endswith(f"/v1.0.2/{FILE}")
    assert models["dino-5scale_swin-l_8xb2-36e_coco"]["box_ap"] == 58.4
    for family in ("mask2former", "ddq", "rtmdet", "dyhead", "mask-rcnn"):
        assert any(family in name for name in models), family
    assert models["hf://IDEA-Research/grounding-dino-tiny"]["licence"] == "Apache-2.0"
    models = {name: each for name, each in models.items() if not name.startswith("hf://")}
    assert not [name for name in models if "glip" in name or "grounding" in name]
    assert len({file_of(name) for name in models}) == len(models)  # they share one folder
    for config in (m["config"] for m in models.values() if m["config"].startswith(zoo.MMDET)):
        assert (zoo.mmdet_configs() / config.removeprefix(zoo.MMDET)).is_file()
    assert main(["models"]) == 0 and NAME in capsys.readouterr().out


@pytest.mark.parametrize("model", ["mask_rcnn", "cascade"])
def test_the_stand_ins_have_the_authors_tensors(model, real_data):
    expected = json.loads((real_data / "official/keys_full_size.json").read_text())[model]
    assert authors_shapes("cascade_" * (model == "cascade") + "mask_rcnn_swin_t_3x") == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", one_and_sweep(*(each.name for each in zoo.AUTHORS)))
def test_each_of_the_authors_names_predicts(name, publish, shapes, tmp_path):
    publish(name)
    flags = ["--out", str(tmp_path), "--image-size", "8", "8"]
    assert main(["predict", name, str(shapes / "val/0001.png"), *flags]) == 0
    found = json.loads((tmp_path / "results.json").read_text())
    assert {(each["category_id"], each["category_name"]) for each in found} == {(90, "toothbrush")}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    one_and_sweep(PANOPTIC, "rtmdet_l_swin_b_4xb32-100e_coco"),
)
def test_mmdets_names_run_on_our_backbone(name, publish, shapes):
    publish(name)
    detector = Detector.load(name, image_size=(64, 64))
    assert type(detector._predictor.model.backbone).__name__ == "SwinBackbone"
    assert detector.classes == COCO_NAMES
    assert len(detector.predict(shapes / "val/0001.png", score=0)) > 0


@pytest.mark.slow
@pytest.mark.usefixtures("without_report")
@pytest.mark.parametrize(
    "name", one_and_sweep(*dict.fromkeys([MMDETS, *(p.name for p in zoo.published_detectors())]))
)
def test_each_name_starts_a_run_with_its_own_config(name, publish, tmp_path):
    published, data = publish(name), tmp_path / "data"
    write_shapes(data, train_images=1, val_images=1)
    one_step = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=1, val_interval=1)
    options = FROZEN | {"train_cfg": one_step, "log_processor.by_epoch": False}
    options |= {"default_hooks.checkpoint": dict(_delete_=True, by_epoch=False)}
    if "rcnn" in name:  # few regions, to be quick
        options["model.train_cfg.rpn_proposal.max_per_img"] = 8
        options["model.test_cfg.rpn.max_per_img"] = 8
    side = 256 if name.startswith(("ddq", "dino")) else 128  # room for their 900 queries
    flags = dict(
        data=data, image_size=(side, side), batch_size=1, seed=0, work_dir=tmp_path / "run"
    )
    train(published.config, start_from=name, cfg_options=options, **flags)

    saved = load(tmp_path / "run")
    shutil.rmtree(tmp_path / "run")  # gigabytes
    assert saved["meta"]["iter"] == 1 and saved["optimizer"]["state"]
    assert saved["meta"]["run"]["started_from"] == name
    # Every weight is the stand-in's, apart from the rows of the new classes and batch statistics.
    fresh = {key for key, value in saved["state_dict"].items() if (value != 1e-4).any()}
    fresh = {key for key in fresh if not re.search(r"running_|num_batches", key)}
    assert fresh == class_layers(Config(saved["meta"]["cfg_dict"]).model).keys()


@pytest.mark.slow
def test_a_file_needs_no_config_and_a_name_is_scored_beside_its_authors(
    mirror, real_data, tmp_path, capsys, without_report
):
    write_stand_in(authors_shapes("mask_rcnn_swin_t_3x"), mirror.folder / FILE)
    assert main(["convert", NAME, str(tmp_path / "renamed.pth"), "--to", "official"]) == 0
    assert Detector.load(tmp_path / "renamed.pth").classes == COCO_NAMES
    assert "fit mask_rcnn_swin_t_3x" in capsys.readouterr().err
    flags = f"--data {real_data}/tiny_coco --work-dir {tmp_path} --image-size 8 8 --cfg-options"
    assert main(["test", NAME, *flags.split(), "test_dataloader.dataset.indices=2"]) == 0
    assert "box AP 0.0 (authors: 46.0), mask AP 0.0 (authors: 41.6)" in capsys.readouterr().out


def test_many_callers_fetch_it_once(mirror, capsys):
    write_stand_in(dict(w=[3]), mirror.folder / FILE)
    with ThreadPoolExecutor(4) as pool:
        assert all("w" in each.weights for each in pool.map(read_checkpoint, [NAME] * 8))
    assert mirror.requests == [f"/{FILE}"]
    assert capsys.readouterr().err.count("Downloading") == 1


def test_a_cut_off_download_is_not_kept(mirror, tmp_path):
    write_stand_in(dict(w=[3]), mirror.folder / FILE)
    mirror.cut_after = 100
    with pytest.raises(InputError, match=r"Could not download .*more expected") as raised:
        read_checkpoint(NAME)
    place = str(tmp_path / "cache/hub/checkpoints" / FILE)
    assert all(text in str(raised.value) for text in ("github.com", place, "SWIN_DET_MIRROR"))
    assert [path.suffix for path in Path(place).parent.iterdir()] in ([], [".lock"])


@pytest.mark.parametrize("from_a_folder", [False, True])
def test_a_wrong_hash_is_refused(from_a_folder, mirror, tmp_path, monkeypatch):
    write_stand_in(dict(w=[3]), mirror.folder / file_of("mask_rcnn_swin_t_coco"))
    if from_a_folder:
        monkeypatch.setenv("SWIN_DET_MIRROR", str(mirror.folder))
    with pytest.raises(InputError, match=r"SHA-?256 hash.*b67f9d6c"):
        read_checkpoint("mask_rcnn_swin_t_coco")
    assert not list(tmp_path.glob("cache/**/*.pth"))


def test_a_file_that_lacks_the_hash_in_its_name_is_refused(mirror):
    write_stand_in(dict(w=[3]), mirror.folder / file_of(MMDETS))
    with pytest.raises(InputError, match="not the published file's 9d6b7cfa"):
        read_checkpoint(MMDETS)


def test_a_mirror_folder_without_the_file(mirror, monkeypatch):
    monkeypatch.setenv("SWIN_DET_MIRROR", str(mirror.folder))
    with pytest.raises(InputError, match=f"has no {FILE}"):
        read_checkpoint(NAME)


@pytest.mark.parametrize(
    ("line", "mention"),
    [
        (f"train {NAME}", "is a checkpoint, and a config is wanted here. Its config is mask_"),
        ("train best.pth", "is a checkpoint"),
        ("test mask_rcnn_swin_t", "is a config, and a checkpoint is wanted"),
        ("test mask_rcnn_swin_x_coco", "swin-det models"),
    ],
)
def test_one_in_place_of_the_other(line, mention, capsys):
    assert main(line.split()) == 2
    assert mention in capsys.readouterr().err
